"""Converts a schema and options to and from JSON, and leaves to and from safetensors' dtypes."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._config import Config, changed_fields, without_addresses
from jaxreplay._schema import Leaf, Schema
from jaxreplay._step import PyTree, Step
from jaxreplay._xla import is_key, to_numpy


def key_impl(leaf: Leaf) -> str:
    return str(jax.random.key_impl(jnp.zeros((), leaf.dtype)))


def _describe(node: PyTree) -> Any:
    if node is None:
        return None
    if isinstance(node, Leaf):
        return "leaf"
    if type(node) is dict and all(type(key) in (str, int) for key in node):
        return {"dict": [[key, _describe(node[key])] for key in sorted(node)]}
    if type(node) in (list, tuple):
        return {type(node).__name__: [_describe(child) for child in node]}
    return {"class": type(node).__qualname__}


def describe(schema: Schema) -> dict[str, Any]:
    return {
        "plain": schema.plain,
        "required_flags": list(schema.required_flags),
        "structure": {name: _describe(field.tree) for name, field in schema.recorded},
        "leaves": {
            name: [f"key:{key_impl(leaf)}" if is_key(leaf) else leaf.dtype.name, list(leaf.shape)]
            for name, leaf in schema.leaves.items()
        },
    }


def rebuild(description: dict[str, Any], fix: str) -> Schema:
    leaves = iter(description["leaves"].values())

    def build(node: Any, field: str) -> PyTree:
        if node is None:
            return None
        if node == "leaf":
            name, shape = next(leaves)
            dtype = (
                jax.random.key(0, impl=name[4:]).dtype if name[:4] == "key:" else jnp.dtype(name)
            )
            return jax.ShapeDtypeStruct(tuple(shape), dtype)
        ((kind, children),) = node.items()
        if kind == "class":
            raise ValueError(
                f"The save's {field} contains the class {children}, which only your program can "
                f"rebuild. {fix}"
            )
        if kind == "dict":
            return {key: build(child, field) for key, child in children}
        return (list if kind == "list" else tuple)(build(child, field) for child in children)

    fields = {name: build(node, name) for name, node in description["structure"].items()}
    flags = dict.fromkeys(description["required_flags"], False)
    return Schema.of(fields["extras"] if description["plain"] else Step(**fields, **flags))


class Undescribed(str):
    """The `repr` of an option that holds a function, an array or a class of the user's."""


def describe_options(buffer: Any) -> dict[str, Any]:
    """Describes the options of a `Buffer` that are not defaults, other than its capacity."""

    def of(value: Any) -> Any:
        if isinstance(value, Config) and type(value).__module__.startswith("jaxreplay."):
            arguments = {name: of(getattr(value, name)) for name in changed_fields(value)}
            return {"class": type(value).__name__, "arguments": arguments}
        if type(value) is tuple:
            return [of(x) for x in value]
        if value is None or type(value) in (bool, int, float, str):
            return value
        raise TypeError

    described = {}
    for name in changed_fields(buffer)[1:]:
        try:
            described[name] = of(getattr(buffer, name))
        except TypeError:
            described[name] = {"repr": without_addresses(repr(getattr(buffer, name)))}
    return described


def rebuild_option(classes: Mapping[str, Any], node: Any) -> Any:
    """Undoes `describe_options` for one option, using only this package's public `classes`."""
    if isinstance(node, list):
        return tuple(rebuild_option(classes, x) for x in node)
    if not isinstance(node, dict):
        return node
    kind = classes.get(node.get("class", ""))
    if not (isinstance(kind, type) and issubclass(kind, Config)):
        return Undescribed(node.get("repr", node))
    return kind(**{name: rebuild_option(classes, x) for name, x in node["arguments"].items()})


def difference(saved: dict[str, Any], schema: Schema, source: str = "the save") -> str | None:
    """Describes the first leaf in which `saved` differs from `schema`, if there is one."""
    theirs = saved["leaves"]
    ours = describe(schema)["leaves"]
    for name in theirs | ours:
        if theirs.get(name) != ours.get(name):
            was, now = (
                f"{d[name][0]}{d[name][1]}" if name in d else "absent" for d in (theirs, ours)
            )
            hint = " (64 bits need jax_enable_x64)" if "64" in was and "32" in now else ""
            return f"{name} is {was} in {source} but {now} here{hint}"
    return None


def _is_standard(dtype: Any) -> bool:
    return dtype.kind in "biu" or dtype in (np.float16, np.float32, np.float64)


def to_tensor(x: Any) -> np.ndarray:
    """Converts PRNG keys to their data, and nonstandard dtypes to bytes on a last axis."""
    x = to_numpy(x)
    return x if _is_standard(x.dtype) else np.ascontiguousarray(x)[..., None].view(np.uint8)


def from_tensor(x: np.ndarray, leaf: Leaf) -> Any:
    if is_key(leaf):
        return jax.random.wrap_key_data(jnp.asarray(x), impl=key_impl(leaf))
    return x if _is_standard(leaf.dtype) else x.view(leaf.dtype)[..., 0]
