"""Other tools' datasets as buffers, and buffers as Minari datasets.

Arrays and `.npz` files need nothing more. The other formats need the extra `datasets`.
"""

from jaxreplay.datasets._export import to_minari
from jaxreplay.datasets._load import load

__all__ = ["load", "to_minari"]
