"""What one step looks like, and the checks of what users give against that."""

from jaxreplay._schema.casting import Leaf, Shape, cast, cast_flag, is_float, leaf_of
from jaxreplay._schema.paths import children, subtrees, unknown_path
from jaxreplay._schema.schema import FLAGS, Field, Schema, check_limits, older_name, split_older
