"""The base of every configuration object: buffers, views, rules, samplers and options."""

import dataclasses
import functools
import itertools
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import jax
import numpy as np
from jax.tree_util import GetAttrKey, register_pytree_with_keys

T = TypeVar("T")


@dataclasses.dataclass
class _Public:
    """Stands for one of the package's classes, and pickles as its public name."""

    cls: type

    def __call__(self, **arguments: Any) -> Any:
        return self.cls(**arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        name = self.cls.__name__
        home = "jaxreplay" if hasattr(sys.modules["jaxreplay"], name) else "jaxreplay.custom"
        return pkgutil.resolve_name, (f"{home}:{name}",)


@dataclass_transform(frozen_default=True)
class Config:
    """Makes each subclass a frozen dataclass, and a pytree whose leaves are its traced fields."""

    traced: ClassVar[tuple[str, ...]] = ()
    """Fields that programs take as arguments, so that a new value compiles nothing. A field that
    holds an array always is."""

    _is_pytree: ClassVar[bool] = True
    _was_passed_in = False  # Whether a transformation has put tracers in place of its values.

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, repr=False)(cls)
        del cls.__setattr__, cls.__delattr__  # With them, a second `@dataclass` would raise.
        if cls._is_pytree:
            # Unlike `register_dataclass`, this keeps classes with equal fields apart in jit.
            register_pytree_with_keys(cls, cls._with_keys, cls._unflatten, lambda self: self._flat)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._names:
            raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")
        object.__setattr__(self, name, value)

    def _accept(self, check: Callable[..., Any], *names: str, **limits: Any) -> None:
        """Checks fields, and keeps what `check` makes of them. A default of `None` may stay."""
        for name in names:
            value, classes = getattr(self, name), type(self).__mro__
            if value is not None or all(vars(cls).get(name, 0) is not None for cls in classes):
                vars(self)[name] = check(name, value, **limits)

    @property
    def _names(self) -> list[str]:
        return [field.name for field in dataclasses.fields(self) if field.init]  # type: ignore[arg-type]

    def _is_traced(self, name: str) -> bool:
        leaves = jax.tree.leaves(getattr(self, name))
        return name in self.traced or any(isinstance(x, jax.Array | np.ndarray) for x in leaves)

    @functools.cached_property
    def _flat(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        traced = tuple(filter(self._is_traced, self._names))
        static = tuple((name, getattr(self, name)) for name in self._names if name not in traced)
        for name, value in static:
            if not is_hashable(value):
                raise TypeError(f"{name} of {self!r} must be hashable. Use a tuple or an array.")
        return tuple(getattr(self, name) for name in traced), (traced, static)

    def _with_keys(self) -> tuple[Iterable[Any], tuple[Any, ...]]:
        values, form = self._flat
        return list(zip(map(GetAttrKey, form[0]), values, strict=True)), form

    @classmethod
    def _unflatten(cls, form: tuple[Any, ...], values: Any) -> Self:
        self = object.__new__(cls)
        passed_in = any(isinstance(x, jax.core.Tracer) for x in values)
        vars(self).update(form[1], **dict(zip(form[0], values, strict=True)))
        vars(self).update(_flat=(tuple(values), form), _was_passed_in=passed_in)
        return self

    def _shown(self, names: Iterable[str]) -> str:
        shown, defaults = [], {f.name: f.default for f in dataclasses.fields(self)}  # type: ignore[arg-type]
        for name in names:
            value = getattr(self, name)
            if type(value) is not type(defaults[name]) or value != defaults[name]:
                shown.append(f"{name}={getattr(value, '__qualname__', None) or repr(value)}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def __repr__(self) -> str:
        return self._shown(self._names)

    @property
    def _form(self) -> str:
        """The repr without traced values or addresses, which another process would give too."""
        return re.sub(r" at 0x\w+", "", self._shown(dict(self._flat[1][1])))

    def __reduce__(self) -> tuple[Any, ...]:
        cls: Any = type(self)
        make = _Public(cls) if cls.__module__.startswith("jaxreplay._") else cls
        return functools.partial(make, **{name: getattr(self, name) for name in self._names}), ()


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def cached(fn: Callable[..., T]) -> Callable[..., T]:
    """`lru_cache`, except for a configuration that holds arrays or tracers, which has no hash."""
    kept = functools.lru_cache(256)(fn)
    return lambda *args: kept(*args) if is_hashable(args) else fn(*args)


def same_values(a: Any, b: Any) -> bool:
    """Equality of traced fields that never has to look into an array."""
    pairs = itertools.zip_longest(jax.tree.leaves(a), jax.tree.leaves(b))
    return all(x is y or ({type(x), type(y)} <= {int, float} and x == y) for x, y in pairs)
