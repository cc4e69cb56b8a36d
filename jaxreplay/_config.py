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
class PublicName:
    """Pickles as the object that has this public name, so that private modules can move."""

    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return pkgutil.resolve_name(self.name)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)


@dataclass_transform(frozen_default=True)
class Config:
    """Makes each subclass a frozen dataclass, and a pytree whose leaves are its traced fields."""

    traced: ClassVar[tuple[str, ...]] = ()
    """Fields that are arguments of compiled code, so that a new value compiles nothing. A field
    that holds an array always is."""

    _is_pytree: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, repr=False)(cls)
        del cls.__setattr__, cls.__delattr__  # With them, a second `@dataclass` would raise.
        if cls._is_pytree:
            # Unlike `register_dataclass`, this keeps classes with equal fields apart in jit.
            register_pytree_with_keys(cls, cls._with_keys, cls._unflatten, lambda self: self._flat)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _fields(self):
            raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")
        object.__setattr__(self, name, value)

    def _validate(self, check: Callable[..., Any], *names: str, **limits: Any) -> None:
        """Replaces each field by `check(name, value)`. `None` passes where it is a default."""
        for name in names:
            value = getattr(self, name)
            is_optional = any(vars(cls).get(name, 0) is None for cls in type(self).__mro__)
            if value is not None or not is_optional:
                vars(self)[name] = check(name, value, **limits)

    def _is_traced(self, name: str) -> bool:
        leaves = jax.tree.leaves(getattr(self, name))
        return name in self.traced or any(isinstance(x, jax.Array | np.ndarray) for x in leaves)

    @functools.cached_property
    def _flat(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        traced = tuple(filter(self._is_traced, _fields(self)))
        static = tuple((name, getattr(self, name)) for name in _fields(self) if name not in traced)
        for name, value in static:
            if not is_hashable(value):
                raise TypeError(f"{name} of {self!r} must be hashable. Use a tuple or an array.")
        return tuple(getattr(self, name) for name in traced), (traced, static)

    def _with_keys(self) -> tuple[Iterable[Any], tuple[Any, ...]]:
        values, structure = self._flat
        return list(zip(map(GetAttrKey, structure[0]), values, strict=True)), structure

    @classmethod
    def _unflatten(cls, structure: tuple[Any, ...], values: Any) -> Self:
        self = object.__new__(cls)
        traced, static = structure
        vars(self).update(static, **dict(zip(traced, values, strict=True)))
        vars(self)["_flat"] = tuple(values), structure
        vars(self)[_JIT_ARGUMENT] = any(isinstance(x, jax.core.Tracer) for x in values)
        return self

    def __repr__(self) -> str:
        return _as_call(type(self).__name__, self, _fields(self))

    def __reduce__(self) -> tuple[Any, ...]:
        make: Any = type(self)
        if make.__module__.startswith("jaxreplay."):
            is_top_level = hasattr(sys.modules["jaxreplay"], make.__name__)
            make = PublicName(f"jaxreplay{'' if is_top_level else '.custom'}:{make.__name__}")
        return functools.partial(make, **{name: getattr(self, name) for name in _fields(self)}), ()


_JIT_ARGUMENT = "_is_jit_argument"


def is_jit_argument(config: Config) -> bool:
    """Whether a transformation has replaced the values of its traced fields by tracers."""
    return vars(config).get(_JIT_ARGUMENT, False)


def _fields(config: Any) -> dict[str, Any]:
    """The default of each field."""
    return {field.name: field.default for field in dataclasses.fields(config) if field.init}


def changed_fields(config: Config) -> list[str]:
    """The fields that do not have their default values."""
    values = ((name, getattr(config, name), x) for name, x in _fields(config).items())
    return [name for name, x, default in values if type(x) is not type(default) or x != default]


def _as_call(name: str, config: Config, fields: Iterable[str]) -> str:
    values = {field: getattr(config, field) for field in changed_fields(config) if field in fields}
    shown = (f"{n}={getattr(x, '__qualname__', None) or repr(x)}" for n, x in values.items())
    return f"{name}({', '.join(shown)})"


def without_addresses(text: str) -> str:
    return re.sub(r" at 0x\w+", "", text)


def name_in_saves(part: Any) -> str:
    """A view's or sampler's `saved_name` and static fields, such as `Queue(stride=4)`."""
    name = vars(type(part)).get("saved_name", type(part).__name__)
    _, static = part._flat[1]  # noqa: SLF001
    return without_addresses(_as_call(name, part, dict(static)))


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def cached(fn: Callable[..., T]) -> Callable[..., T]:
    """`lru_cache`, except for a configuration that holds arrays or tracers, which has no hash."""
    with_cache = functools.lru_cache(256)(fn)
    return lambda *args: with_cache(*args) if is_hashable(args) else fn(*args)


def same_values(a: Any, b: Any) -> bool:
    """Compares traced fields without reading any array: arrays must be the same object."""
    pairs = itertools.zip_longest(jax.tree.leaves(a), jax.tree.leaves(b))
    return all(x is y or ({type(x), type(y)} <= {int, float} and x == y) for x, y in pairs)
