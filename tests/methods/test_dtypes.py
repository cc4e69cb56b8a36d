"""What goes in comes back bit for bit, and harmless casts are made."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay import Buffer, Frames, Normalize, Priority, Step, StepId, Transitions, Windows

NARROW = [
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32"),
    *(jnp.float8_e5m2, jnp.bfloat16, "float16", "float32", "complex64"),
]
WIDE = ["int64", "uint64", "float64", "complex128"]
STEPS = 256
IDS = StepId(np.zeros(STEPS, np.int32), np.arange(STEPS, dtype=np.uint32))

x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64


def random_bits(dtypes, shapes):
    """Any bit pattern at all: NaNs with payloads, subnormal numbers and -0 among them."""
    rng = np.random.default_rng(0)

    def leaf(dtype, shape):
        bits = rng.integers(2 if dtype == "bool" else 256, size=(STEPS, *shape, dtype.itemsize))
        return bits.astype(np.uint8).view(dtype)[..., 0]

    return {f"{d}{list(s)}": leaf(d, s) for d in map(np.dtype, dtypes) for s in shapes}


def assert_same_bits(got, expected):
    wrong = [
        name
        for name, x in expected.items()
        if (got[name].dtype, got[name].shape) != (x.dtype, x.shape)
        or np.asarray(got[name]).tobytes() != x.tobytes()
    ]
    assert not wrong


def stored(items):
    buffer = Buffer(STEPS)
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], items)), items)
    return buffer.read(state, IDS).data


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("shapes", [[(), (3,)], [(3, 171)]], ids=["packed", "over 512 bytes"])
def test_every_bit_comes_back(shapes):
    items = random_bits(NARROW, shapes)
    assert_same_bits(stored(items), items)


@pytest.mark.core
def test_every_bit_comes_back_under_x64():
    items = random_bits([*WIDE, "uint8", "float32"], [(), (65,)])
    with x64(True):
        assert_same_bits(stored(items), items)


def test_large_boolean_leaves_take_a_bit_for_each_value():
    items = random_bits(["bool"], [(31,), (32,), (33,), (3, 13), (4096,), (19, 19, 17)])
    assert_same_bits(stored(items), items)
    go = Step(np.zeros((19, 19, 17), bool), action=0, reward=0.0)
    assert jax.eval_shape(Buffer(10**5).init, go).nbytes < 800 * 10**5


def test_leaves_without_elements_and_at_the_packing_limit():
    items = random_bits(["uint8", "float32"], [(0,), (2, 0), (128,), (512,), (513,)])
    assert_same_bits(stored(items), items)


@pytest.mark.slow
@pytest.mark.parametrize("pad", ["repeat", "zero"])
def test_stacks_and_transitions_keep_every_bit(pad):
    obs = random_bits([jnp.bfloat16, "float16", "float32"], [(2,)])
    steps = Step(obs, reward=np.zeros(STEPS), next_obs=obs, truncated=np.ones(STEPS, bool))
    buffer = Buffer(2 * STEPS, view=Transitions(2), frames=Frames(2, pad=pad))
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    data = jax.device_get(buffer.read(state, IDS).data)
    for stacks in data.obs, data.next_obs:
        assert_same_bits({name: x[:, -1] for name, x in stacks.items()}, obs)


@pytest.mark.core
def test_keys_come_back():
    keys = {
        "one": jax.random.split(jax.random.key(0), STEPS),
        "many": jax.random.split(jax.random.key(1), (STEPS, 65)),
        "rbg": jax.random.split(jax.random.key(2, impl="rbg"), STEPS),
    }
    for name, got in stored(keys).items():
        assert got.dtype == keys[name].dtype
        assert np.array_equal(jax.random.key_data(got), jax.random.key_data(keys[name]))


@pytest.mark.slow
def test_x64_keeps_sums_wide_and_ids_narrow(strict):
    with x64(True):
        buffer = Buffer(
            4,
            view=(Transitions(2, 0.5), Windows(2)),
            priority=Priority(),
            normalize=Normalize(),
            return_to_go=0.5,
        )
        steps = Step(obs=[1e9, 1e9 + 1], reward=[1.0, 2.0**-40], terminated=[False, True])
        state = buffer.extend(buffer.init(Step(0.0, reward=0.0)), steps)
        state = buffer.update_priorities(state, StepId([0], [1]), [1e-300])
        batch = buffer.sample(state, jax.random.key(0), 1)
        assert batch.data.reward.tolist() == batch.return_to_go.tolist() == [1 + 2.0**-41]
        assert batch.data.obs.tolist() == pytest.approx([-(0.5**0.5)], rel=1e-12)
        assert [x.dtype for x in (*batch.id, batch.timestep)] == ["int32", "uint32", "int32"]


@pytest.mark.core
def test_accepted_casts():
    example, given, expected = zip(
        (np.uint8(0), 255, 255),
        (np.zeros(2, np.int16), [-1, 2], [-1, 2]),
        (np.float32(0), np.float64(0.5), 0.5),
        (np.float32(0), np.float16(0.5), 0.5),
        (jnp.bfloat16(0), jnp.float32(0.5), 0.5),
        (np.float16(0), np.inf, np.inf),
        (np.int32(0), np.int64(-(2**31)), -(2**31)),
        (np.uint32(0), np.int64(2**32 - 1), 2**32 - 1),
        (np.int32(0), np.uint8(200), 200),
        (np.int32(0), True, 1),
        (np.float32(0), jnp.int32(3), 3),
        (np.float32(0), np.True_, 1),
        (jax.ShapeDtypeStruct((1,), np.int8), (4,), [4]),
        strict=True,
    )
    buffer = Buffer(1)
    got = buffer.contents(buffer.add(buffer.init(example), given)).data
    assert [x.dtype for x in got] == [x.dtype for x in example]
    assert [x.tolist()[0] for x in got] == list(expected)


def test_integer_examples_of_rewards_store_floats_and_numbers_are_flags():
    buffer = Buffer(2)
    state = buffer.init(Step(0, reward=0, continuation=1, terminated=0))
    steps = Step([0, 1], reward=[0.5, 1], continuation=[0.25, 1], terminated=[0.0, 1.0])
    data = buffer.contents(buffer.extend(state, steps.replace(truncated=jnp.ones(2, int)))).data
    assert (data.reward.tolist(), data.continuation.tolist()) == ([0.5, 1], [0.25, 1])
    assert (data.terminated.tolist(), data.truncated.tolist()) == ([False, True], [True, False])
    assert data.terminated.dtype == data.truncated.dtype == bool
    assert data.action is data.next_obs is data.first is data.extras is None


class Pair(NamedTuple):
    left: int
    right: list


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    pair: Pair
    nothing: None
    label: str = dataclasses.field(metadata={"static": True})


def test_containers_come_back():
    buffer, box = Buffer(1), Box(Pair(1, [2, {"deep": 3}]), None, "label")
    got = buffer.contents(buffer.add(buffer.init(box), box)).data
    assert jax.tree.map(lambda x: x.item(), got) == box
