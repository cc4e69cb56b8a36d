"""The code that only accelerators run gives the model's values."""

import ast
import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreplay
from jaxreplay._arrays import sum_tree
from jaxreplay._samplers import queue
from jaxreplay.custom import locate
from tests.model import CONFIGS, Model, Operation, Pure, run
from tests.xla.arms import arms_of

KINDS = ("extend", "add", "update", "compare", "cut", "write", "extend", "update", "add")


def _places():
    for file in Path(jaxreplay.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and node.attr == "platform_dependent":
                yield str(file), node.lineno


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.slow
def test_a_history_through_every_arm(platform, monkeypatch):
    zeros = sum_tree.zeros
    monkeypatch.setattr(sum_tree, "zeros", lambda _: zeros(5000))  # A tree that keeps two levels.
    config = CONFIGS["frames, sequences"]
    buffer = dataclasses.replace(config.buffer, capacity=45, num_envs=5)  # Enough for a search.
    config = dataclasses.replace(config, buffer=buffer)
    history = [Operation(kind, seed, 0.8) for seed, kind in enumerate(KINDS)]
    with arms_of(platform) as places:
        run(Pure(config.buffer, config.example), Model(config), history)
        config = CONFIGS["weighted queue"]
        takes = [x for operation in history for x in (operation, Operation("take"))]
        run(Pure(config.buffer, config.example), Model(config), takes)
        for groups in (5000, 9000):  # Long searches.
            assert locate(jax.numpy.full(groups, 2), jax.numpy.array([9999]))[0] == 4999
        planes, buffer = np.arange(600).reshape(10, 20, 3) % 7 < 3, jaxreplay.Buffer(1)
        state = buffer.add(buffer.init(planes), planes)
        np.testing.assert_array_equal(buffer.contents(state).data[0], planes)
    assert places == set(_places())


@pytest.mark.parametrize(("envs", "size"), [(1, 3), (5, 1), (7, 20), (40, 33)])
def test_a_gpu_gives_envs_the_same_turns(envs, size):
    waiting = np.random.default_rng(0).integers(size + 1, size=(200, envs), dtype=np.int32)
    waiting[::2] //= envs
    ways = (functools.partial(way, size=size) for way in (queue._by_counting, queue._by_sorting))
    counted, by_sorting = (jax.device_get(jax.jit(jax.vmap(way))(waiting)) for way in ways)
    np.testing.assert_array_equal(counted[0], by_sorting[0])
    served = np.arange(size) < counted[0].sum(1, keepdims=True)
    for got, expected in zip(counted[1:], by_sorting[1:], strict=True):
        np.testing.assert_array_equal(got[served], expected[served])


@pytest.mark.parametrize("groups", [2049, 4096])
def test_a_gpu_finds_every_index_among_thousands_of_groups(groups):
    sizes = np.random.default_rng(0).integers(3, size=groups, dtype=np.int32)
    sizes[:70] = sizes[1000:1200] = 0
    with arms_of("cuda"):
        group, offset = jax.jit(locate)(sizes, np.arange(sizes.sum(), dtype=np.int32))
    assert group.tolist() == np.repeat(np.arange(groups), sizes).tolist()
    assert offset.tolist() == [i for size in sizes for i in range(size)]
