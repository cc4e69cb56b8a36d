import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay import Buffer, Frames, Priority, ShardedBuffer, Step, StepId, testing

EPISODES = [[(2, "terminated"), (1, "truncated"), (2, "open")], [(3, "truncated")]]
EXAMPLE = Step(
    obs={"x": jnp.zeros(2, jnp.bfloat16), "image": np.zeros((2, 2), np.uint8)},
    action=0,
    reward=0.0,
    extras={"key": jax.random.key(0), "flag": False},
)
BUFFER = Buffer(8, 2, return_to_go=0.5, sampler=Priority())


def filled(edit=None, buffer=BUFFER):
    """Env 0 has overwritten its step 0."""
    steps, mask = testing.rollout(EPISODES, example=EXAMPLE)
    if edit:
        edit(steps)
    return buffer.extend(buffer.init(EXAMPLE), steps, mask)


def test_a_rollout_says_where_each_step_came_from():
    steps, mask = testing.rollout(EPISODES)
    assert mask.T.tolist() == [[True] * 5, [True] * 3 + [False] * 2]
    assert steps.obs.T.tolist() == [[0, 1, 100, 200, 201], [10000, 10001, 10002, 0, 0]]
    assert np.argwhere(steps.terminated).tolist() == [[1, 0]]
    assert np.argwhere(steps.truncated).tolist() == [[2, 0], [2, 1]]
    assert (steps.action == steps.obs).all() and (steps.reward == steps.obs).all()
    assert (steps.next_obs == steps.obs + 1)[mask].all()


def test_long_and_many_episodes_keep_distinct_numbers():
    steps, mask = testing.rollout([[(100, "truncated"), *[(1, "terminated")] * 100], [(1, "open")]])
    assert steps.obs[[99, 100, 199], 0].tolist() == [99, 1000, 100_000] and steps.obs[0, 1] == 10**6
    assert len({*steps.obs[mask], *steps.next_obs[mask]}) == mask.sum() + 102


def test_a_rollout_has_the_examples_structure_and_follows_on():
    example = Step(np.zeros(3, np.float16), next_obs=np.zeros(3, np.float16), first=False)
    example = example.replace(reward=np.zeros(2), continuation=1.0)
    steps, mask = testing.rollout([[(2, "terminated"), (2, "open")]] * 8, example=example)
    assert (
        steps.action is None and steps.obs.dtype == np.float16 and steps.reward.shape == (4, 8, 2)
    )
    assert steps.first[:, 7].tolist() == [True, False, True, False] and steps.continuation.all()
    buffer = Buffer(64, 8, frames=Frames())
    state = buffer.extend(buffer.init(example), steps, mask)
    assert buffer.stats(state).extra_slots == 8  # Only each env's one final observation.
    testing.assert_contents_finite(buffer, state)  # 70,000 is beyond float16.
    assert testing.rollout([[(2, "open")]], example={"x": 0})[0]["x"].tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([(3, "terminated")], "a list of .length, end. for each env"),
        ([[], []], "for each env"),
        ([[(0, "open")]], r"length of episodes\[0\]\[0\]"),
        ([[(1, "done")]], "terminated"),
        ([[(1, "open"), (1, "open")]], r"end of episodes\[0\]\[0\]"),
    ],
)
def test_a_bad_description_is_named(episodes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        testing.rollout(episodes)


@pytest.mark.slow
@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize(("step", "env"), [(1, 0), (4, 0), (2, 1)])
def test_finite_sees_what_chex_misses_on_a_state(value, step, env):
    state = filled(lambda steps: steps.obs["x"].__setitem__((step, env, 1), value))
    chex.assert_tree_all_finite(state.bulk)
    with pytest.raises(AssertionError, match=f"obs/x is not finite in env {env} at step {step}"):
        testing.assert_contents_finite(BUFFER, state)


def test_steps_that_are_not_stored_do_not_count():
    def edit(steps):
        steps.obs["x"][0, 0] = steps.obs["x"][4, 1] = np.nan

    testing.assert_contents_finite(BUFFER, filled(edit))
    testing.assert_contents_close(BUFFER, filled(edit), filled())


def test_floats_are_close_and_the_rest_is_equal():
    a, b = filled(), filled(lambda steps: steps.reward.__setitem__((1, 1), 10_002))
    testing.assert_contents_close(BUFFER, a, b, atol=1.0)
    with pytest.raises(
        AssertionError, match="reward differs in env 1 at step 1: 10001. and 10002."
    ):
        testing.assert_contents_close(BUFFER, a, b)
    b = filled(lambda steps: steps.action.__setitem__((4, 0), 202))
    with pytest.raises(AssertionError, match="action differs in env 0 at step 4"):
        testing.assert_contents_close(BUFFER, a, b, atol=10.0)
    with pytest.raises(AssertionError, match="probability differs in env 0 at step 1"):
        testing.assert_contents_close(
            BUFFER, a, BUFFER.update_priorities(a, StepId([1], [0]), [9.0])
        )
    with pytest.raises(AssertionError, match="Env 0 has 4 steps in a, but 3 in b"):
        testing.assert_contents_close(BUFFER, a, BUFFER.trim(a, last=3))
    with pytest.raises(TypeError, match="rtol and atol, but got 'tol'"):
        testing.assert_contents_close(BUFFER, a, a, tol=1)


def test_other_leaves_are_named_and_ids_are_not_compared():
    buffer = Buffer(1)
    a = buffer.add(buffer.init(Step(0.0)), Step(1.0, terminated=True))
    testing.assert_contents_close(buffer, a, buffer.add(a, Step(1.0, terminated=True)))
    later = buffer.add(buffer.add(a, Step(0.0)), Step(1.0, terminated=True))
    with pytest.raises(AssertionError, match="timestep differs in env 0 at step 0: 0 and 1"):
        testing.assert_contents_close(buffer, a, later)
    with pytest.raises(AssertionError, match=r"obs is float32\[\] in a, but int32\[\] in b"):
        testing.assert_contents_close(buffer, a, buffer.add(buffer.init(Step(0)), Step(1)))


def test_a_sharded_state():
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])
    buffer = ShardedBuffer(Buffer(8, 2), mesh, "data")
    state = filled(lambda steps: steps.reward.__setitem__((2, 1), np.inf), buffer)
    with pytest.raises(AssertionError, match="reward is not finite in env 1 at step 2"):
        testing.assert_contents_finite(buffer, state)
