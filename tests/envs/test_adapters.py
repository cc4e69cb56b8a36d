"""The adapters against the real packages, each through a real buffer."""

import collections
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay import Buffer, Transitions, envs

gymnasium = pytest.importorskip("gymnasium")
gymnax = pytest.importorskip("gymnax")
dm_env = pytest.importorskip("dm_env")
spaces, AutoresetMode = gymnasium.spaces, gymnasium.vector.AutoresetMode


def held(buffer, state, env=None):
    """One env's stored steps, oldest first."""
    contents = jax.device_get(buffer.contents(state))
    if env is not None:
        contents = jax.tree.map(lambda x: x[:, env], contents)
    return jax.tree.map(lambda x: x[contents.mask], contents)


@pytest.mark.slow
def test_import_needs_no_env_package():
    code = (
        "import sys, jaxreplay.envs; "
        "print({'gymnax', 'gymnasium', 'dm_env', 'brax', 'jumanji'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


class Counter(gymnasium.Env):
    """Shows `10 * episode + t` in an array that it reuses. Only even episodes terminate."""

    observation_space = spaces.Dict(
        {"at": spaces.Box(0, 1000, (1,)), "rest": spaces.Tuple([spaces.Discrete(9)])}
    )
    action_space = spaces.Discrete(100)

    def __init__(self, length):
        self.length, self.episode, self.at = length, -1, np.zeros(1, np.float32)

    def observe(self):
        self.at[0] = 10 * self.episode + self.t
        return collections.OrderedDict(rest=[self.t], at=self.at)

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {"episode": self.episode}

    def step(self, action):
        self.t += 1
        end, even = self.t == self.length, self.episode % 2 == 0
        obs = self.observe()
        if end:  # Gymnasium keeps a final observation without copying it.
            self.at = self.at.copy()
        return obs, float(action), end and even, end and not even, {"t": self.t}


def counters(mode, cls=gymnasium.vector.SyncVectorEnv, lengths=(1, 3), **options):
    return cls([lambda n=n: Counter(n) for n in lengths], autoreset_mode=mode, **options)


def run(adapter, calls, before_call=lambda t: None):
    buffer = Buffer(32, adapter.num_envs)
    state = buffer.init(adapter.example)
    adapter.reset(seed=0)
    for t in range(calls):
        before_call(t)
        state = buffer.add(state, *adapter.step(adapter.obs["at"][..., 0].astype(int)))
    return buffer, state


def check_counter(stored, length, count):
    episode, t = np.divmod(np.arange(count), length)
    at, end, data = 10 * episode + t, t == length - 1, stored.data
    np.testing.assert_array_equal(data.obs["at"][:, 0], at)
    np.testing.assert_array_equal(data.next_obs["at"][:, 0], at + 1)
    np.testing.assert_array_equal(data.next_obs["rest"][0], t + 1)
    np.testing.assert_array_equal(data.action, at)
    np.testing.assert_array_equal(data.reward, at)
    np.testing.assert_array_equal(data.terminated, end & (episode % 2 == 0))
    np.testing.assert_array_equal(data.truncated, end & (episode % 2 == 1))
    np.testing.assert_array_equal(stored.timestep, t)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_gymnasium_vector_env_stores_the_same_stream_in_every_mode(mode, copy):
    buffer, state = run(envs.GymnasiumAdapter(counters(mode, copy=copy)), 12)
    counts = (6, 9) if mode == AutoresetMode.NEXT_STEP else (12, 12)
    check_counter(held(buffer, state, 0), 1, counts[0])
    check_counter(held(buffer, state, 1), 3, counts[1])


@pytest.mark.parametrize("wrap", [lambda env: env, gymnasium.wrappers.Autoreset])
def test_gymnasium_single_env(wrap):
    adapter = envs.GymnasiumAdapter(wrap(Counter(3)))
    check_counter(held(*run(adapter, 10)), 3, 10)
    assert (adapter.info, adapter.reset_info) == ({"t": 1}, {"episode": 3})


def test_gymnasium_mode_is_the_envs_own_when_another_was_made_since():
    env = counters(AutoresetMode.SAME_STEP)
    counters(AutoresetMode.NEXT_STEP)
    adapter = envs.GymnasiumAdapter(gymnasium.vector.VectorWrapper(env))
    check_counter(held(*run(adapter, 8), 1), 3, 8)


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("partial", [False, True])
def test_gymnasium_forced_reset_cuts_only_the_envs_reset(mode, partial):
    adapter = envs.GymnasiumAdapter(counters(mode, lengths=(5, 5)))
    options = {"reset_mask": np.array([True, False])} if partial else None
    buffer, state = run(adapter, 4, lambda t: t == 2 and adapter.reset(options=options))
    cut, other = held(buffer, state, 0), held(buffer, state, 1)
    assert cut.data.obs["at"][:, 0].tolist() == [0, 1, 10, 11]
    assert cut.data.truncated.tolist() == [False, True, False, False]
    assert other.timestep.tolist() == ([0, 1, 2, 3] if partial else [0, 1, 0, 1])


def test_gymnasium_reset_replaces_a_pending_autoreset():
    adapter = envs.GymnasiumAdapter(counters(AutoresetMode.NEXT_STEP))
    check_counter(held(*run(adapter, 4, lambda t: t and adapter.reset()), 0), 1, 4)


def test_gymnasium_natively_vectorised_env_stores_no_reset():
    adapter = envs.GymnasiumAdapter(gymnasium.make_vec("CartPole-v1", 2))
    buffer = Buffer(64, 2)
    state = buffer.init(adapter.example)
    adapter.reset(seed=0)
    for _ in range(30):
        state = buffer.add(state, *adapter.step(jnp.ones(2, int)))
    data = held(buffer, state, 0).data
    assert data.terminated.sum() >= 2
    # The physics of a real step: the cart moves by its velocity for 0.02 s.
    np.testing.assert_allclose(data.next_obs[:, 0], data.obs[:, :2] @ [1, 0.02], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FrozenLake-v1", "Blackjack-v1", "Pendulum-v1"])
def test_gymnasium_example_fits_the_steps_and_actions_may_be_jax_arrays(name):
    adapter = envs.GymnasiumAdapter(gymnasium.make(name))
    obs, buffer = adapter.reset(seed=0), Buffer(2)
    step, mask = adapter.step(jnp.asarray(adapter.example.action))
    stored = held(buffer, buffer.add(buffer.init(adapter.example), step, mask))
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x[0], y), stored.data.obs, obs)


@pytest.mark.parametrize(
    "space",
    [spaces.Text(5), spaces.Sequence(spaces.Discrete(2)), spaces.OneOf([spaces.Discrete(2)])],
)
def test_gymnasium_space_without_a_fixed_shape_is_named(space):
    env = Counter(1)
    env.observation_space = spaces.Dict({"mission": space})
    with pytest.raises(TypeError, match=r"observation_space\['mission'\] is a .* fixed shape"):
        envs.GymnasiumAdapter(env)


@pytest.mark.parametrize("nested", [dict, tuple])
def test_gymnasium_same_step_final_obs_may_be_batched(nested):
    class Batches(gymnasium.vector.VectorWrapper):
        def step(self, action):
            obs, *rest, info = self.env.step(action)
            final = info.get("final_obs", [None] * 2)
            rows = [self.single_observation_space.sample() if x is None else x for x in final]
            space = self.single_observation_space
            batch = gymnasium.vector.utils.create_empty_array(space, 2)
            info["final_obs"] = gymnasium.vector.utils.concatenate(space, rows, batch)
            return obs, *rest, info

    def counter(length):
        if nested is dict:
            return Counter(length)
        pair = spaces.Tuple([spaces.Discrete(1000), spaces.Discrete(9)])
        return gymnasium.wrappers.TransformObservation(
            Counter(length), lambda obs: (int(obs["at"][0]), obs["rest"][0]), pair
        )

    makers = [lambda: counter(1), lambda: counter(2)]
    vector = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)
    adapter = envs.GymnasiumAdapter(Batches(vector))
    adapter.reset()
    seen = [jax.tree.leaves(adapter.step([0, 0])[0].next_obs) for _ in range(3)]
    assert [at.ravel().tolist() for at, _ in seen] == [[1, 1], [11, 2], [21, 11]]
    assert [t.tolist() for _, t in seen] == [[1, 1], [1, 2], [1, 1]]


def test_gymnasium_final_obs_of_another_shape_is_not_broadcast():
    class Shrinks(gymnasium.vector.VectorWrapper):
        def step(self, action):
            *rest, info = self.env.step(action)
            return *rest, info | {"final_obs": {"at": np.zeros(2), "rest": (np.zeros(2),)}}

    with pytest.raises(ValueError, match=r'info\["final_obs"\] does not match'):
        run(envs.GymnasiumAdapter(Shrinks(counters(AutoresetMode.SAME_STEP))), 1)


def test_gymnasium_misuse():
    with pytest.raises(ValueError, match="reset"):
        envs.GymnasiumAdapter(Counter(1)).step(0)
    unknown = gymnasium.make_vec("CartPole-v1", 2)
    unknown.metadata = {}
    with pytest.raises(ValueError, match="autoreset_mode"):
        envs.GymnasiumAdapter(unknown)
    hidden = gymnasium.wrappers.vector.DictInfoToList(counters(AutoresetMode.SAME_STEP))
    with pytest.raises(ValueError, match="final_obs"):
        run(envs.GymnasiumAdapter(hidden), 1)


def test_gymnax_keeps_final_observations_and_tells_the_two_ends_apart():
    env, params = gymnax.make("CartPole-v1")
    params, buffer = params.replace(max_steps_in_episode=12), Buffer(60, 2)
    keys = jax.random.split(jax.random.key(0), (31, 2))

    def act(carry, keys):
        obs, env_state, state = carry
        action = jnp.array([1, env_state.time[1] % 2])  # Env 0 topples; env 1 lasts.
        result = jax.vmap(env.step, (0, 0, 0, None))(keys, env_state, action, params)
        return (*result[:2], buffer.add(state, envs.gymnax_step(obs, action, result))), None

    start = (*jax.vmap(env.reset)(keys[0]), buffer.init(envs.gymnax_example(env, params)))
    (_, _, state), _ = jax.lax.scan(act, start, keys[1:])
    toppling, lasting = (held(buffer, state, i).data for i in range(2))
    assert toppling.terminated.sum() >= 2 and not toppling.truncated.any()
    assert np.flatnonzero(lasting.truncated).tolist() == [11, 23] and not lasting.terminated.any()
    for data in (toppling, lasting):
        np.testing.assert_allclose(data.next_obs[:, 0], data.obs[:, :2] @ [1, 0.02], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "obs", "action"),
    [("Breakout-MinAtar", (10, 10, 4), ()), ("MountainCarContinuous-v0", (2,), (1,))],
)
def test_gymnax_example(name, obs, action):
    example = envs.gymnax_example(gymnax.make(name)[0])
    assert (example.obs.shape, example.next_obs.shape, example.action.shape) == (obs, obs, action)


class Chain(dm_env.Environment):
    """Two steps an episode, the first with discount 0.5. Only even episodes terminate."""

    def __init__(self, reward_shape):
        self.reward, self.episode, self.t = np.ones(reward_shape), -1, 2

    def observe(self):
        return collections.OrderedDict(at=np.float64(10 * self.episode + self.t))

    def reset(self):
        self.episode, self.t = self.episode + 1, 0
        return dm_env.restart(self.observe())

    def step(self, action):
        if self.t == 2:
            return self.reset()
        self.t += 1
        if self.t == 1:
            return dm_env.transition(self.reward, self.observe(), 0.5)
        end = dm_env.truncation if self.episode % 2 else dm_env.termination
        return end(self.reward, self.observe())

    def observation_spec(self):
        return collections.OrderedDict(at=dm_env.specs.Array((), float))

    def action_spec(self):
        return dm_env.specs.DiscreteArray(2)

    def reward_spec(self):
        return dm_env.specs.Array(self.reward.shape, float)


@pytest.mark.slow
@pytest.mark.parametrize("reward_shape", [(), (2,)])
def test_dm_env(reward_shape):
    env, buffer = Chain(reward_shape), Buffer(6, view=Transitions(gamma=0.5))
    state, timestep = buffer.init(envs.dm_env_example(env)), env.reset()
    for t in range(8):
        if t == 7:
            timestep = env.reset()
        previous, timestep = timestep, env.step(1)
        state = buffer.add(state, *envs.dm_env_step(previous, 1, timestep))
    data = buffer.read(state, buffer.contents(state).id).data
    assert data.obs["at"].tolist() == [0, 1, 10, 11, 20, 30]
    assert data.next_obs["at"].tolist() == [1, 2, 11, 12, 21, 31]
    assert data.discount.ravel().tolist() == [0.25, 0, 0.25, 0.5, 0.25, 0.25]
    assert data.terminated.tolist() == [0, 1, 0, 0, 0, 0]
    assert data.truncated.tolist() == [0, 0, 0, 1, 1, 0]
    np.testing.assert_array_equal(data.reward, np.ones((6, *reward_shape)))


@pytest.mark.parametrize("observe", [lambda x: x, lambda x: {"at": x[:1]}])
def test_dm_env_that_overwrites_its_observation_gets_one_warning(observe):
    memory = np.zeros(2)
    timestep = dm_env.restart(observe(memory))
    with pytest.warns(UserWarning, match="observation.* same memory.*deepcopy") as seen:
        for _ in range(3):
            memory += 1
            previous, timestep = timestep, dm_env.transition(0.0, observe(memory))
            envs.dm_env_step(previous, 0, timestep)
    assert [warning.filename for warning in seen] == [__file__]


def test_dm_env_may_give_equal_observations_and_overlapping_slices():
    series = np.zeros(4)
    for obs, next_obs in ((series, series.copy()), (series[:3], series[1:]), (0, 0)):
        step, _ = envs.dm_env_step(dm_env.restart(obs), 0, dm_env.transition(0.0, next_obs))
        assert step.obs is obs and step.next_obs is next_obs


def test_dm_env_batched_and_traced_with_a_discount_for_each_agent():
    discount = jnp.array([[1.0, 1], [0, 0], [0, 0], [0, 1]])
    before, after = (
        dm_env.TimeStep(jnp.array(kinds), jnp.ones((4, 2)), discount, jnp.zeros(4))
        for kinds in ([2, 0, 1, 1], [0, 1, 2, 2])
    )
    step, mask = jax.jit(envs.dm_env_step)(before, jnp.zeros(4), after)
    assert mask.tolist() == [0, 1, 1, 1]
    assert step.first.tolist() == [0, 1, 0, 0]
    assert step.terminated.tolist() == [0, 0, 1, 0]
    assert step.truncated.tolist() == [0, 0, 0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("obs_mode", ["ndarray", "dict_pixels_state"])
def test_brax(obs_mode):
    brax = pytest.importorskip("brax.envs")

    class Falls(brax.Wrapper):
        def step(self, state, action):
            return self.env.step(state, action).replace(done=(action[0] < 0).astype(float))

    env = brax.training.wrap(Falls(brax.get_environment("fast", obs_mode=obs_mode)), 3)
    buffer, action = Buffer(12, 2, view=Transitions()), jnp.array([[1.0], [-1.0]])

    def act(carry, _):
        before, state = carry
        after = env.step(before, action)
        return (after, buffer.add(state, envs.brax_step(before.obs, action, after))), None

    start = jax.jit(env.reset)(jax.random.split(jax.random.PRNGKey(0), 2))
    (_, state), _ = jax.lax.scan(act, (start, buffer.init(envs.brax_example(env))), length=6)
    contents = buffer.contents(state)
    assert contents.data.truncated.T.tolist() == [[0, 0, 1] * 2, [0] * 6]
    assert contents.data.terminated.T.tolist() == [[0] * 6, [1] * 6]
    # With its final observation lost, a step at the time limit starts no transition.
    assert buffer.read(state, contents.id).mask.T.tolist() == [[1, 1, 0] * 2, [1] * 6]

    bare = envs.brax_step(start.obs, action, start.replace(done=jnp.array([0.0, 1.0]), info={}))
    assert (bare.terminated.tolist(), bare.truncated.tolist()) == ([0, 1], [0, 0])


@pytest.mark.parametrize(
    "fn", [envs.gymnax_example, envs.brax_example, envs.dm_env_example, envs.GymnasiumAdapter]
)
def test_something_else_than_the_env_is_refused(fn):
    with pytest.raises(TypeError, match=f"{fn.__name__} needs .* tuple has no"):
        fn(gymnax.make("CartPole-v1"))


def test_something_else_than_the_envs_result_is_refused():
    with pytest.raises(ValueError, match="all that gymnax's env.step returned"):
        envs.gymnax_step(0.0, 0, (0.0, None, 1.0, False, {}))
    with pytest.raises(TypeError, match="brax_step needs the State"):
        envs.brax_step(0.0, 0, np.zeros(3))
    with pytest.raises(TypeError, match="dm_env_step needs dm_env time steps"):
        envs.dm_env_step(np.zeros(3), 0, dm_env.restart(0.0))
