"""Where a step is, whether it is still there, and where its episode begins and ends."""

from jaxreplay._store.anchors import Anchors, Change, EnvAndAge, change, oldest_position, refresh
from jaxreplay._store.bits import leaf_from_bits, pack, unpack
from jaxreplay._store.episodes import Progress
from jaxreplay._store.layout import Layout
from jaxreplay._store.ring import Cursor, Ring
from jaxreplay._store.rule import WHOLE_EPISODES, Rule, has_holes
from jaxreplay._store.store import GOES_ON, Store, flags_of
from jaxreplay._store.table import Columns, Sheets
