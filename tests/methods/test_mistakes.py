"""Slips that users make: each works, or gets an error that names it and its fix."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay import (
    Buffer,
    EpisodeHook,
    Hindsight,
    Normalize,
    Priority,
    StatefulBuffer,
    Step,
    StepId,
    Transitions,
)

KEY = jax.random.key(0)
ONE, FOUR = Buffer(8), Buffer(8, 4)
STEP = Step(np.zeros(3), reward=0.0)


def _steps(*leading):
    return Step(np.zeros((*leading, 3)), reward=np.zeros(leading))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FOUR.extend(FOUR.init(STEP), _steps(4, 9)), r"\[E, T, ...\], swap"),
        (lambda: ONE.add(ONE.init(STEP), _steps(4)), "give the Buffer num_envs"),
        (lambda: FOUR.add(FOUR.init(_steps(4)), _steps(4)), "kept its env axis"),
        (lambda: ONE.init(STEP.replace(terminated={"a": False})), "terminated is a dict.*team"),
        (lambda: ONE.init(STEP.replace(terminated=np.zeros(2))), "terminated has shape.*team"),
        (
            lambda: FOUR.add(FOUR.init(STEP), _steps(4).replace(truncated=np.zeros((4, 2)))),
            "step.truncated.*team's flag.*continuation",
        ),
        (lambda: Buffer(8, view=Transitions()).init({"reward": 0.0}), "a Step instead"),
        (lambda: ONE.sample(ONE.init(0), 4, KEY), "swapped"),
        (lambda: ONE.epoch(ONE.init(0), 4, KEY), "swapped"),
        (lambda: StatefulBuffer(ONE, STEP).add((0, 0.0, False, False, {})), "jaxreplay.envs"),
        (lambda: StatefulBuffer(ONE, STEP).add((STEP, True)), r"add\(\*env.step"),
        (lambda: ONE.init(ONE.init(0)), "state.example"),
        (lambda: Buffer(5 * 10**8).init(np.zeros(10**5)), r"takes 200,1\d\d.\d GB.*Lower capacity"),
    ],
)
def test_the_error_names_the_mistake(call, message):
    with pytest.raises((TypeError, ValueError, MemoryError), match=message):
        call()


def _aligned(size):
    """JAX on a CPU uses such an array as it is, and reads it after the call has returned."""
    raw = np.zeros(4 * size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][: 4 * size].view(np.float32)


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_an_array_may_be_reused_after_each_call(transform):
    buffer, x = Buffer(2000), _aligned(1024)

    def fill(state):
        for t in range(0, 12, 3):
            x[...] = t
            state = buffer.add(buffer.add(state, x), x)
            x[...] = t + 1
            state = buffer.write(state, StepId([0], [t + 1]), extras=x[None])
            x[...] = t + 2
            state = buffer.extend(state, x[None])
        x[...] = -1
        return state

    held = buffer.contents(transform(fill)(buffer.init(x))).data[:12]
    np.testing.assert_array_equal(held, np.broadcast_to(np.arange(12)[:, None], held.shape))


@pytest.mark.parametrize("hooks", [(), (EpisodeHook(lambda steps, mask: steps, 2),)])
@pytest.mark.slow
def test_numpy_arrays_with_jit_disabled(hooks):
    buffer = Buffer(8, 2, priority=Priority(), normalize=Normalize(), on_episode_end=hooks)
    obs = np.float32(np.arange(4).reshape(2, 2, 1) * np.ones(150_000))  # More than one block.
    with jax.disable_jit():
        replay = StatefulBuffer(buffer, Step(obs[0, 0]))
        replay.extend(Step(obs, terminated=np.ones((2, 2), bool)))
        replay.update_priorities(StepId(np.int32([0]), np.uint32([0])), np.ones(1))
        assert replay.contents().data.obs[:2, :, 0].tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize("impl", ["philox2x32", "philox4x32", "threefry4x32", "unsafe_rbg"])
def test_every_kind_of_key(impl):
    try:
        keys = jax.random.split(jax.random.key(0, impl=impl))
    except ValueError:
        pytest.skip(f"This JAX has no {impl}.")
    state = ONE.extend(ONE.init(0), np.arange(8))
    first, second = (ONE.sample(state, key, 256).data.tolist() for key in keys)
    assert first != second and set(first) == set(range(8))


class TestAViewPassedToJit:
    hindsight = Transitions(hindsight=Hindsight(lambda achieved, desired: 5.0, fraction=1.0))
    obs = {"achieved_goal": 0, "desired_goal": 9}  # noqa: RUF012
    step = Step(obs, reward=0.0, next_obs=obs)

    def sample(self, *views):
        buffer = Buffer(8, view=views, priority=Priority())
        state = buffer.add(buffer.add(buffer.init(self.step), self.step), self.step)
        state = buffer.update_priorities(state, StepId([0], [0]), [9.0])
        return lambda view: buffer.sample(state, KEY, 8, view=view)

    def test_is_the_declared_one(self):
        sample = self.sample(self.hindsight, Transitions())
        for view, reward in ((self.hindsight, 5), (Transitions(), 0)):
            chex.assert_trees_all_close(jax.jit(sample)(view), sample(view))
            assert (sample(view).data.reward == reward).all()
        annealed = jax.jit(lambda gamma: sample(Transitions(gamma=gamma)))(0.5)
        chex.assert_trees_all_close(annealed, sample(Transitions(gamma=0.5)))

    def test_is_refused_where_only_gamma_could_tell(self):
        with pytest.raises(ValueError, match="static_argnames"):
            jax.jit(self.sample(Transitions(1, 0.9), Transitions(1, 0.5)))(Transitions(1, 0.5))


def test_no_gradient_passes_through_the_store():
    def stored(x):
        return ONE.sample(ONE.add(ONE.init(0.0), x), KEY, 1).data.sum() + x

    assert jax.value_and_grad(stored)(jnp.float32(2)) == (4, 1)
