"""JAX envs behind wrappers that hide or move how an episode ended."""

from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay import Buffer, Transitions, envs

gymnasium = pytest.importorskip("gymnasium")
gymnax = pytest.importorskip("gymnax")
dm_env = pytest.importorskip("dm_env")


def stored(example, steps, num_envs=None):
    """What a buffer holds of `(step, mask)` pairs, `[T, ...]`."""
    buffer = Buffer(len(steps), num_envs)
    state = buffer.init(example)
    for step, mask in steps:
        state = buffer.add(state, step, mask)
    return jax.device_get(buffer.contents(state))


# gymnax's wrappers


@pytest.fixture(scope="module")
def cartpole():
    env, params = gymnax.make("CartPole-v1")
    return env, params.replace(max_steps_in_episode=3)


def gym_wrapper(cartpole):
    return pytest.importorskip("gymnax.wrappers.gym").GymnaxToGymWrapper(*cartpole)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["single", "own vector", "NextStep", "SameStep", "Disabled"])
def test_gymnax_gym_wrappers_keep_the_final_observation(cartpole, kind):
    if kind == "single":
        env = gymnasium.wrappers.RecordEpisodeStatistics(gym_wrapper(cartpole))
    elif kind == "own vector":
        module = pytest.importorskip("gymnax.wrappers.gym")
        env = module.GymnaxToVectorGymWrapper(cartpole[0], 2, cartpole[1])
    else:
        one = gym_wrapper(cartpole)
        env = gymnasium.vector.SyncVectorEnv([lambda: one], autoreset_mode=kind)
    adapter = envs.GymnasiumAdapter(env)
    adapter.reset(seed=0)
    action = np.ones(adapter.num_envs or (), int)
    held = stored(adapter.example, [adapter.step(action) for _ in range(8)], adapter.num_envs)
    data = jax.tree.map(lambda x: x[held.mask], held.data)
    np.testing.assert_array_equal(data.truncated, held.timestep[held.mask] == 2)
    assert data.truncated.sum() >= 2 and not data.terminated.any()
    # The physics of a real step: the cart moves by its velocity for 0.02 s.
    np.testing.assert_allclose(data.next_obs[:, 0], data.obs[:, :2] @ [1, 0.02], atol=1e-6)
    if kind == "own vector":
        with pytest.raises(ValueError, match="cannot reset only some"):
            adapter.reset(options={"reset_mask": np.array([True, False])})


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: gymnasium.wrappers.TransformObservation(env, lambda x: 2 * x, None),
        lambda env: gymnasium.wrappers.FrameStackObservation(env, 2),
    ],
)
def test_gymnax_gym_wrapper_whose_observations_are_changed_is_refused(cartpole, wrap):
    adapter = envs.GymnasiumAdapter(wrap(gym_wrapper(cartpole)))
    adapter.reset(seed=0)
    with pytest.raises(ValueError, match="final_observation.* does not match"):
        adapter.step(1)


def test_gymnax_flags_in_a_brax_state():
    info = {"terminated": np.array([0, 1, 0, 1]), "truncated": np.array([0, 0, 1, 1])}
    step = envs.brax_step(0, 0, SimpleNamespace(reward=0, done=np.array([0, 1, 1, 1]), info=info))
    assert (step.terminated.tolist(), step.truncated.tolist()) == ([0, 1, 0, 1], [0, 0, 1, 0])


@pytest.mark.slow
def test_gymnax_brax_wrapper(cartpole):
    pytest.importorskip("brax")
    env = pytest.importorskip("gymnax.wrappers.brax").GymnaxToBraxWrapper(cartpole[0])
    before, steps = env.reset(jax.random.key(0), cartpole[1]), []
    for _ in range(6):
        after = env.step(before, 1)
        step = envs.brax_step(before.obs, 1, after)
        steps.append((step.replace(next_obs=after.info["final_observation"]), None))
        before = after
    example = envs.brax_example(env)
    data = stored(example.replace(next_obs=example.obs), steps).data
    assert data.truncated.tolist() == [0, 0, 1] * 2 and not data.terminated.any()
    np.testing.assert_allclose(data.next_obs[:, 0], data.obs[:, :2] @ [1, 0.02], atol=1e-6)


@pytest.mark.slow
def test_brax_dm_env_wrapper_is_refused():
    brax = pytest.importorskip("brax.envs")
    env = brax.get_environment("fast")
    env.action_spec = lambda: dm_env.specs.Array((1,), float)
    with pytest.raises(ValueError, match="discount is 1 even at a termination"):
        envs.dm_env_example(pytest.importorskip("brax.envs.wrappers.dm_env").DmEnvWrapper(env))


# MuJoCo Playground


def test_playground_imitated_full_reset_needs_the_time_limit():
    env = SimpleNamespace(observation_size=1, action_size=1, episode_length=3, _full_reset=True)
    with pytest.raises(ValueError, match="time_limit=3 to both"):
        envs.brax_example(env)
    with pytest.raises(ValueError, match="episode_length is 3"):
        envs.brax_example(env, time_limit=4)
    info = {
        "AutoResetWrapper_done_count": np.array([0, 1, 1]),
        "episode_metrics": {"length": np.array([2, 0, 0])},
        "steps": np.array([2, 2, 3]),
        "truncation": np.zeros(3),
    }
    state = SimpleNamespace(reward=np.zeros(3), done=np.array([0, 1, 1]), info=info)
    with pytest.raises(ValueError, match="full_reset=True.*time_limit"):
        envs.brax_step(0, 0, state)
    with pytest.raises(TypeError, match="time_limit must be an int"):
        envs.brax_step(0, 0, state, time_limit="3")
    step = envs.brax_step(0, 0, state, time_limit=3)
    assert (step.terminated.tolist(), step.truncated.tolist()) == ([0, 1, 0], [0, 0, 1])


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_playground_imitated_state_is_refused_while_tracing_without_the_time_limit(transform):
    def truncated(steps, **options):
        info = {
            "AutoResetWrapper_done_count": steps,
            "episode_metrics": {"length": 0 * steps},
            "steps": steps,
            "truncation": 0 * steps,
        }
        state = SimpleNamespace(reward=steps, done=steps > 0, info=info)
        return envs.brax_step(0, 0, state, **options).truncated

    steps = jnp.array([2, 3])
    with pytest.raises(ValueError, match="traced.*episode_length to brax_step as time_limit"):
        transform(truncated)(steps)
    assert transform(lambda x: truncated(x, time_limit=3))(steps).tolist() == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("full_reset", [False, True])
def test_playground(full_reset):
    playground = pytest.importorskip("mujoco_playground")

    class Falls(playground.MjxEnv):
        """Counts its steps, and terminates when the count reaches the action."""

        action_size, xml_path, mj_model, mjx_model = 1, None, None, None

        def __init__(self):
            pass

        def reset(self, rng):
            zero = jnp.zeros(())
            return playground.State(zero, {"state": zero[None]}, zero, zero, {}, {})

        def step(self, state, action):
            t = state.data + 1
            return state.replace(data=t, obs={"state": t[None]}, done=(t == action[0]) * 1.0)

    env = playground.wrapper.wrap_for_brax_training(Falls(), 3, full_reset=full_reset)
    buffer, action = Buffer(18, 3), jnp.array([[9.0], [2.0], [3.0]])

    def act(carry, _):
        before, state = carry
        after = env.step(before, action)
        step = envs.brax_step(before.obs, action, after, time_limit=3)
        return (after, buffer.add(state, step)), None

    start = jax.jit(env.reset)(jax.random.split(jax.random.PRNGKey(0), 3))
    state = buffer.init(envs.brax_example(env, time_limit=3))
    (_, state), _ = jax.lax.scan(act, (start, state), length=6)
    data, third, never = buffer.contents(state).data, [0, 0, 1] * 2, [0] * 6
    # The last env terminates just at the limit, which only the flag can tell.
    assert data.truncated.T.tolist() == [third, never, third if full_reset else never]
    assert data.terminated.T.tolist() == [never, [0, 1] * 3, never if full_reset else third]
    with pytest.raises(ValueError, match="traced.*time_limit"):
        jax.jit(lambda state: envs.brax_step(state.obs, action, env.step(state, action)))(start)
    if full_reset:
        with pytest.raises(ValueError, match="time_limit=3 to both"):
            envs.brax_example(env)
        with pytest.raises(ValueError, match="time_limit"):
            envs.brax_step(start.obs, action, jax.jit(env.step)(start, jnp.ones((3, 1))))


# Jumanji


class Seen(NamedTuple):
    t: jax.Array


class ImitatedJumanji:
    """Two steps an episode, behind an autoreset. Specs are attributes, and state comes first."""

    observation_spec = SimpleNamespace(generate_value=lambda: Seen(jnp.zeros((), int)))
    action_spec = dm_env.specs.DiscreteArray(2)

    def __init__(self, next_obs_in_extras):
        self.next_obs_in_extras = next_obs_in_extras

    def timestep(self, t):
        return SimpleNamespace(
            step_type=t,
            first=lambda: t == 0,
            last=lambda: t == 2,
            reward=jnp.ones(()),
            discount=jnp.ones(()),
            observation=Seen(t % 2),
            extras={"next_obs": Seen(t)},
        )

    def reset(self, key):
        return jnp.zeros((), int), self.timestep(jnp.zeros((), int))

    def step(self, state, action):
        return (state + 1) % 2, self.timestep(state + 1)


def play(env, key, action, count):
    (state, timestep), steps = env.reset(key), []
    for _ in range(count):
        state, after = env.step(state, action)
        steps.append(envs.dm_env_step(timestep, action, after))
        timestep = after
    return steps


def test_jumanji_imitated_autoreset():
    with pytest.raises(ValueError, match="next_obs_in_extras=True"):
        envs.dm_env_example(ImitatedJumanji(False))
    env = ImitatedJumanji(True)
    data = stored(envs.dm_env_example(env), play(env, None, 0, 4)).data
    assert (data.obs.t.tolist(), data.next_obs.t.tolist()) == ([0, 1] * 2, [1, 2] * 2)
    assert data.truncated.tolist() == [0, 1] * 2


def test_jumanji_imitated_specs_in_a_dm_env():
    class Adapted(dm_env.Environment):
        reset = step = None

        def observation_spec(self):
            return {"inner": ImitatedJumanji.observation_spec}

        def action_spec(self):
            return ImitatedJumanji.action_spec

    assert envs.dm_env_example(Adapted()).obs == {"inner": Seen(0)}


@pytest.fixture(scope="module")
def jumanji():
    pytest.importorskip("jumanji.wrappers")
    return pytest.importorskip("jumanji")


def compiled(env):
    return SimpleNamespace(reset=jax.jit(env.reset), step=jax.jit(env.step))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bare", "AutoResetWrapper", "VmapAutoResetWrapper"])
def test_jumanji(jumanji, kind):
    env, key, action = jumanji.make("Maze-v0", time_limit=2), jax.random.PRNGKey(0), jnp.array(0)
    num_envs, count = (2 if kind.startswith("Vmap") else None), (2 if kind == "bare" else 4)
    if kind != "bare":
        wrap = getattr(jumanji.wrappers, kind)
        with pytest.raises(ValueError, match="next_obs_in_extras=True"):
            envs.dm_env_example(wrap(env))
        env = wrap(env, next_obs_in_extras=True)
    if num_envs:
        key, action = jax.random.split(key), jnp.zeros(2, int)
    held = stored(envs.dm_env_example(env), play(compiled(env), key, action, count), num_envs)
    assert held.mask.all() and held.timestep.max() == 1
    np.testing.assert_array_equal(held.data.obs.step_count, held.timestep)
    np.testing.assert_array_equal(held.data.next_obs.step_count, held.timestep + 1)
    # Maze itself calls its time limit a termination.
    np.testing.assert_array_equal(held.data.terminated, held.timestep == 1)


@pytest.mark.slow
def test_jumanji_time_limit_with_several_agents(jumanji):
    env = jumanji.make("LevelBasedForaging-v0", time_limit=2)
    example, buffer = envs.dm_env_example(env), Buffer(2, view=Transitions(gamma=0.5))
    state = buffer.init(example)
    for step, mask in play(compiled(env), jax.random.PRNGKey(0), jnp.asarray(example.action), 2):
        state = buffer.add(state, step, mask)
    data = buffer.read(state, buffer.contents(state).id).data
    assert (data.truncated.tolist(), data.discount.tolist()) == ([0, 1], [[0.5, 0.5]] * 2)


@pytest.mark.slow
def test_jumanji_example_has_the_true_shapes_where_a_spec_has_not(jumanji):
    example = envs.dm_env_example(jumanji.make("SearchAndRescue-v0"))
    assert example.continuation.shape == example.reward.shape == (2,)


@pytest.mark.slow
def test_jumanji_dm_env_and_gym_wrappers(jumanji):
    maze, wrappers = jumanji.make("Maze-v0", time_limit=2), jumanji.wrappers
    env = wrappers.JumanjiToDMEnvWrapper(maze)
    timesteps = [env.reset(), env.step(0), env.step(0)]
    steps = [envs.dm_env_step(timesteps[t], 0, timesteps[t + 1]) for t in range(2)]
    assert stored(envs.dm_env_example(env), steps).data.next_obs.step_count.tolist() == [1, 2]

    adapter = envs.GymnasiumAdapter(wrappers.JumanjiToGymWrapper(maze))
    adapter.reset(seed=0)
    data = stored(adapter.example, [adapter.step(0) for _ in range(3)]).data
    assert data.next_obs["step_count"].tolist() == [1, 2, 1]

    resetting = wrappers.AutoResetWrapper(maze, next_obs_in_extras=True)
    with pytest.raises(ValueError, match="Remove the AutoResetWrapper"):
        envs.dm_env_example(wrappers.JumanjiToDMEnvWrapper(resetting))
    with pytest.raises(ValueError, match="Remove the AutoResetWrapper"):
        envs.GymnasiumAdapter(wrappers.JumanjiToGymWrapper(resetting))
