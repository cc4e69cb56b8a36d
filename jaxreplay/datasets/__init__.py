"""Lists, loads, opens and merges the episodes of datasets, and exports buffers as Minari datasets.

Arrays and `.npz` files need no other package. The other formats need the `datasets` extra.
"""

from jaxreplay.datasets._add_to import add_to
from jaxreplay.datasets._export import to_minari
from jaxreplay.datasets._load import episodes, load, merge, tasks
from jaxreplay.datasets._open import open

__all__ = ["add_to", "episodes", "load", "merge", "open", "tasks", "to_minari"]
