"""The programs lowered for a TPU keep the layout rules of docs/programs.md.

Lowering needs no libtpu. Nothing is compiled or run, and no store is allocated.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jaxreplay import Buffer, Priority, ShardedBuffer, Step, Transitions, after
from tests.loops import SETTINGS, Loop

KEY = jax.random.key(0)
LARGE = 2**21  # Elements. Every batch here has fewer.
CAPACITY = 20_000_000  # Two levels of the priorities' tree are then large too.

PARTIAL_ROW = "accesses part of a row, or a slice of a flat array"
BAD_WIDTH = "has a width above 56 words that is no multiple of 128"
UNIT_WIDTH = "has a width of 1"


def _operations(parent):
    for region in parent.regions:
        for block in region.blocks:
            for child in block.operations:
                yield child.operation
                yield from _operations(child.operation)


def _is_large(value):
    return isinstance(value.type, ir.RankedTensorType) and math.prod(value.type.shape) >= LARGE


def _window(op):
    """The shape that `op` reads or writes at each index of its first operand, if it has indices."""
    if op.name in ("stablehlo.gather", "stablehlo.dynamic_slice"):
        return list(op.attributes["slice_sizes"])
    if op.name == "stablehlo.dynamic_update_slice":
        return op.operands[1].type.shape
    if op.name == "stablehlo.scatter":
        axes = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
        updates = op.operands[len(op.operands) - 1].type.shape
        sizes = (updates[axis] for axis in axes.update_window_dims)
        indexed = {*axes.inserted_window_dims, *axes.input_batching_dims}
        return [1 if axis in indexed else next(sizes) for axis in range(op.operands[0].type.rank)]
    return None


def inspect(fn, *args, platform="tpu"):
    """Returns the broken rules, each with an example, and how large arrays are accessed."""
    module = jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).compiler_ir()
    broken, accesses = {}, set()
    for op in _operations(module.operation):
        for value in filter(_is_large, (*op.operands, *op.results)):
            *rows, width = value.type.shape
            is_words = str(value.type.element_type) in ("f32", "i32", "ui32")
            if rows and width == 1:
                broken[UNIT_WIDTH] = f"{op.name} on {value.type}"
            if rows and is_words and width > 56 and width % 128:
                broken[BAD_WIDTH] = f"{op.name} on {value.type}"
        if (window := _window(op)) is not None and _is_large(op.operands[0]):
            accesses.add(op.name.removeprefix("stablehlo."))
            *rows, width = op.operands[0].type.shape
            if math.prod(window) > 1 and not (rows and window[-1] == width):
                broken[PARTIAL_ROW] = f"{op.name} of {window} on {op.operands[0].type}"
    return broken, accesses


def assert_keeps_the_rules(fn, *args):
    broken, accesses = inspect(fn, *args)
    assert broken == {}
    assert {"gather", "scatter"} <= accesses  # Otherwise the check did not see the store.


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.slow
def test_every_view_and_option(name):
    loop = Loop(name, CAPACITY)
    assert_keeps_the_rules(loop.run, jax.eval_shape(loop.init), KEY)


@pytest.mark.slow
def test_vmap_over_seeds():
    loop, keys = Loop("rainbow", CAPACITY), jax.random.split(KEY, 3)
    assert_keeps_the_rules(jax.vmap(loop.run), jax.eval_shape(jax.vmap(loop.init), keys), keys)


@pytest.mark.slow
def test_sharded():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("data",))
    loop = Loop("rainbow", CAPACITY, lambda buffer: ShardedBuffer(buffer, mesh, "data"))
    assert_keeps_the_rules(loop.run, jax.eval_shape(loop.init), KEY)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        (1, "float32"),
        (3, "bool"),
        (31, "float32"),  # With next_obs and the small fields, a step has over 56 words.
        (97, "int16"),
        (200, "float32"),  # This leaf and the next two get arrays of their own.
        (529, "uint8"),
        (700, "bfloat16"),
    ],
)
def test_rows_of_any_width_and_dtype(size, dtype):
    buffer = Buffer(CAPACITY, 2, view=Transitions(2), priority=Priority())
    obs = np.zeros(size, jnp.dtype(dtype))
    example = Step(obs, 0, 0.0, False, False, obs)
    steps = jax.tree.map(lambda x: np.broadcast_to(x, (3, 2, *np.shape(x))), example)

    def step(state, steps, key):
        state = buffer.extend(state, steps)
        batch = buffer.sample(state, key, 32)
        state = buffer.write(after(state, batch), batch.id, action=batch.data.action + 1)
        return state, batch

    assert_keeps_the_rules(step, jax.eval_shape(buffer.init, example), steps, KEY)


def _runs(x, i):
    return jax.vmap(lambda start: lax.dynamic_slice(x, (start,), (4,)))(i)


@pytest.mark.parametrize(
    ("shape", "fn", "rules"),
    [
        ((LARGE, 128), lambda x, i: x.at[i].set(x[i + 1]), []),
        ((LARGE, 56), lambda x, i: x.at[i, i].set(x[i, i + 1]), []),
        ((LARGE,), lambda x, i: x.at[i].set(x[i + 1]), []),
        ((LARGE, 128), lambda x, i: x[i, :17], [PARTIAL_ROW]),
        ((LARGE, 128), lambda x, i: x.at[i, :17].set(1), [PARTIAL_ROW]),
        ((LARGE,), _runs, [PARTIAL_ROW]),
        ((LARGE,), lambda x, i: lax.dynamic_slice(x, i[:1], (4,)), [PARTIAL_ROW]),
        ((LARGE,), lambda x, i: lax.dynamic_update_slice(x, x[:4], i[:1]), [PARTIAL_ROW]),
        *(((LARGE, width), lambda x, i: x[i], [BAD_WIDTH]) for width in (57, 64, 120, 200)),
        ((LARGE, 1), lambda x, i: x[i], [UNIT_WIDTH]),
    ],
)
def test_the_check_finds_each_broken_rule(shape, fn, rules):
    def in_a_loop(x, indices):
        return lax.map(lambda i: fn(x, i), indices)

    store = jax.ShapeDtypeStruct(shape, jnp.uint32)
    broken, _ = inspect(in_a_loop, store, np.zeros((2, 8), np.int32))
    assert list(broken) == rules


def test_the_check_refuses_the_code_path_of_a_cpu():
    loop = Loop("steps", CAPACITY)
    broken, _ = inspect(loop.run, jax.eval_shape(loop.init), KEY, platform="cpu")
    assert list(broken) == [PARTIAL_ROW]
