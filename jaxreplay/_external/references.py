"""`Reference`: what the state has in place of a leaf that is kept elsewhere."""

from typing import Any, NoReturn

import jax
import numpy as np
from jax.tree_util import GetAttrKey

_FACTOR = np.uint32(0x9E3779B1)
_INVERSE = np.uint32(pow(int(_FACTOR), -1, 2**32))


@jax.tree_util.register_pytree_with_keys_class
class Reference:
    """A pytree node, so that it can be found again in whatever a view makes of the steps.

    Attributes:
        path: The leaf that it stands for, such as `"obs/pixels"`. `next_obs` has those of `obs`.
        code: uint32 numbers from `encode`. A view's padding is 0, which stands for zeros.
    """

    __slots__ = ("code", "path")
    stands_for_an_array = True  # So users' paths end here.

    def __init__(self, path: str, code: Any) -> None:
        self.path = path
        self.code = code

    def tree_flatten_with_keys(self) -> tuple[Any, str]:
        return ((GetAttrKey("code"), self.code),), self.path

    def tree_flatten(self) -> tuple[Any, str]:
        return (self.code,), self.path

    @classmethod
    def tree_unflatten(cls, path: str, children: Any) -> "Reference":
        return cls(path, *children)

    def __repr__(self) -> str:
        return f"Reference({self.path!r})"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise computed_with(self.path)

    __array__ = __getitem__ = __add__ = __sub__ = __mul__ = __truediv__ = astype = reshape = _refuse


def is_reference(x: Any) -> bool:
    return isinstance(x, Reference)


def computed_with(path: str) -> ValueError:
    return ValueError(
        f"{path!r} is kept outside the state, so a view can only select and arrange its steps. "
        "Compute with it after sampling, or keep it on the device."
    )


def encode(number: np.ndarray) -> np.ndarray:
    """Scrambles numbers, keeping 0, so that a view's arithmetic on codes gives no valid one."""
    x = number.astype(np.uint32) * _FACTOR
    return x ^ (x >> 16)


def decode(code: np.ndarray) -> np.ndarray:
    return ((code ^ (code >> 16)) * _INVERSE).astype(np.int64)
