"""The private names under which release 0.1 pickled a `Buffer`, and which have moved since."""

import sys
import types

from jaxreplay._samplers.priority import Priority


class Plan:
    """What such a buffer had cached. It is not used."""

    def __new__(cls, *_: object) -> "Plan":
        return super().__new__(cls)


def _alias(module: str, **names: type) -> None:
    sys.modules[module] = types.ModuleType(module)
    vars(sys.modules[module]).update(names, __path__=[])


_alias("jaxreplay._core.plan", Plan=Plan)
_alias("jaxreplay._drawing")
_alias("jaxreplay._drawing.prioritised", Priority=Priority)
