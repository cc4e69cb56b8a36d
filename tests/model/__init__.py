"""A plain-Python model of the buffer, and the means to hold any implementation against it.

    @given(operations())
    def test(history):
        run(Pure(config.buffer, config.example), Model(config), history)

The subject has a buffer's methods without `state` and `key`; `Pure` makes one of anything that has
the pure methods. `run` is `apply` for each operation and `compare` now and then.
"""

from tests.model.comparing import compare
from tests.model.configs import CONFIGS, Config
from tests.model.driving import Operation, Pure, apply, examples, operations, run
from tests.model.store import Model

__all__ = [
    "CONFIGS",
    "Config",
    "Model",
    "Operation",
    "Pure",
    "apply",
    "compare",
    "examples",
    "operations",
    "run",
]
