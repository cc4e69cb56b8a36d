"""ale-py's vector env and EnvPool, and `Frames` with the stacks of real envs."""

import jax
import numpy as np
import pytest

from jaxreplay import Buffer, Frames, envs

gymnasium = pytest.importorskip("gymnasium")
spaces = gymnasium.spaces

SMALL = {"img_height": 24, "img_width": 24}
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


def play(env, calls, **reset):
    """The adapter's example, and the real steps of the first env, `[T, ...]`."""
    adapter = envs.GymnasiumAdapter(env)
    adapter.reset(**reset)
    steps = [adapter.step(np.ones(adapter.num_envs or (), int)) for _ in range(calls)]
    steps, mask = jax.tree.map(lambda *xs: np.reshape(xs, (calls, *np.shape(xs[0]))), *steps)
    if adapter.num_envs:
        steps, mask = jax.tree.map(lambda x: x[:, 0], (steps, mask))
    return adapter.example, jax.tree.map(lambda x: x[mask], steps)


def check_stacks(example, steps, frames):
    """Every stack that can be drawn is one that the policy saw."""
    buffer = Buffer(2 * len(steps.reward), frames=frames)
    state = buffer.extend(buffer.init(example), steps)
    ids = jax.tree.map(lambda x: x[buffer.contents(state).mask], buffer.contents(state).id)
    batch = jax.device_get(buffer.read(state, ids))
    assert batch.mask.all()
    assert buffer.stats(state).extra_slots <= 4 * (steps.terminated | steps.truncated).sum()
    assert (steps.terminated | steps.truncated)[:-4].any()
    np.testing.assert_array_equal(batch.data.obs[batch.mask], steps.obs[batch.mask])
    np.testing.assert_array_equal(batch.data.next_obs[batch.mask], steps.next_obs[batch.mask])


class Lives(gymnasium.Env):
    """Shows a clock, and loses a life every 8 steps. As in episodic life, a reset plays on."""

    observation_space, action_space, clock = spaces.Box(0, 99, (1,)), spaces.Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        self.clock += 1
        return np.float32([self.clock]), 0.0, self.clock % 9 == 0, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("padding_type", ["reset", "zero"])
def test_gymnasium_frame_stack_around_episodic_life(padding_type):
    env = gymnasium.wrappers.FrameStackObservation(Lives(), 4, padding_type=padding_type)
    check_stacks(*play(env, 24), Frames(4, stacked_input=True))


@pytest.mark.parametrize("frames", [Frames(4, stacked_input=True), Frames()])
def test_a_stack_that_runs_on_through_a_lost_life(frames):
    class PlaysOn(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            return (self.env.step(0)[0], {}) if self.unwrapped.clock else self.env.reset()

    check_stacks(*play(PlaysOn(gymnasium.wrappers.FrameStackObservation(Lives(), 4)), 24), frames)


class AtariVectorEnv(gymnasium.vector.VectorEnv):
    """Imitates `life_loss_info`: a game has 4 steps, and the second ends a life with no reset."""

    single_observation_space, single_action_space = spaces.Discrete(99), spaces.Discrete(2)
    num_envs = batch_size = 1

    def __init__(self, autoreset_mode):
        self.autoreset_mode, self.frame = autoreset_mode, 0

    def info(self):
        return {"frame_number": np.array([self.frame]), "episode_frame_number": np.array([self.t])}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.array([0]), self.info()

    def step(self, action):
        if self.t == 4:
            return self.reset()[0], [0.0], [False], [False], self.info()
        self.t, self.frame = self.t + 1, self.frame + 1
        ended, final = self.t % 2 == 0, 77  # After a lost life, final_obs is stale memory.
        if self.t == 4 and self.autoreset_mode == "SameStep":
            final, self.t = 4, 0
        return np.array([self.t]), [1.0], [ended], [False], self.info() | {"final_obs": [final]}


@pytest.mark.parametrize(("mode", "calls"), [("NextStep", 9), ("SameStep", 8)])
def test_ale_imitated_life_loss_drops_no_step(mode, calls):
    _, steps = play(AtariVectorEnv(mode), calls)
    assert (steps.obs.tolist(), steps.next_obs.tolist()) == ([0, 1, 2, 3] * 2, [1, 2, 3, 4] * 2)
    assert (steps.terminated.tolist(), steps.first.tolist()) == ([0, 1] * 4, [1, 0] * 4)


def test_ale_imitated_misuse():
    env = AtariVectorEnv("NextStep")
    env.info = dict
    with pytest.raises(ValueError, match="frame_number.* is needed"):
        play(env, 1)
    env.num_envs = 2
    with pytest.raises(ValueError, match="batch_size below num_envs"):
        envs.GymnasiumAdapter(env)


def breakout(**options):
    module = pytest.importorskip("ale_py.vector_env")
    return module.AtariVectorEnv("breakout", 2, noop_max=0, **SMALL | options)


@pytest.fixture(autouse=True)
def _own_metadata(monkeypatch):
    """ale-py writes its mode into the dict that all vector envs inherit."""
    monkeypatch.setattr(gymnasium.vector.VectorEnv, "metadata", {})


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ale_life_loss_changes_only_the_flags(mode):
    _, plain = play(breakout(autoreset_mode=mode), 130, seed=0)
    example, steps = play(breakout(autoreset_mode=mode, life_loss_info=True), 130, seed=0)
    assert (plain.terminated.sum(), steps.terminated.sum()) == (1, 5)
    np.testing.assert_array_equal(steps.obs, plain.obs)
    np.testing.assert_array_equal(steps.next_obs, plain.next_obs)
    check_stacks(example, steps, Frames(4, stacked_input=True))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("options", [{"episodic_life": True}, {"max_num_frames_per_episode": 40}])
def test_ale_pads_with_zeros(mode, options):
    example, steps = play(breakout(autoreset_mode=mode, **options), 30, seed=0)
    assert steps.terminated.any() == ("episodic_life" in options) != steps.truncated.any()
    check_stacks(example, steps, Frames(4, stacked_input=True))


def test_ale_partial_reset_behind_listed_infos():
    env = gymnasium.wrappers.vector.DictInfoToList(breakout(max_num_frames_per_episode=4))
    adapter = envs.GymnasiumAdapter(env)
    adapter.reset(seed=0)
    assert adapter.step(np.ones(2, int))[0].truncated.all()
    adapter.reset(options={"reset_mask": np.array([False, True])})
    assert adapter.step(np.ones(2, int))[1].tolist() == [False, True]
    with pytest.raises(ValueError, match="batch_size below num_envs"):
        envs.GymnasiumAdapter(breakout(batch_size=1))


def test_envpool_imitated_dm_api_warns():
    dm_env = pytest.importorskip("dm_env")

    class DMEnvPoolMixin(dm_env.Environment):
        reset = step = None

        def observation_spec(self):
            return dm_env.specs.Array((), float)

        action_spec = observation_spec

    with pytest.raises(ValueError, match="make_gymnasium"):
        envs.dm_env_example(DMEnvPoolMixin())


def test_envpool_imitated_partial_reset():
    class EnvPoolMixin(gymnasium.vector.VectorEnv):
        single_observation_space = single_action_space = spaces.Discrete(99)
        num_envs, is_async, autoreset_mode, resets = 3, False, "NextStep", 0

        def reset(self, *, seed=None, options=None):
            ids = np.flatnonzero(options["reset_mask"]) if options else np.arange(3)
            self.resets += 1
            return 10 * self.resets + ids, {"env_id": ids}

    adapter = envs.GymnasiumAdapter(EnvPoolMixin())
    before = adapter.reset()
    assert adapter.reset(options={"reset_mask": np.array([0, 1, 0], bool)}).tolist() == [10, 21, 12]
    assert before.tolist() == [10, 11, 12]


@pytest.fixture(scope="module")
def envpool():
    return pytest.importorskip("envpool")


@pytest.mark.slow
def test_envpool_tells_the_two_ends_apart(envpool):
    for limit, flag in ((3, "truncated"), (99, "terminated")):
        _, steps = play(
            envpool.make_gymnasium("CartPole-v1", num_envs=2, max_episode_steps=limit), 30
        )
        assert (steps.terminated | steps.truncated).sum() == getattr(steps, flag).sum() >= 2
        np.testing.assert_allclose(steps.next_obs[:, 0], steps.obs[:, :2] @ [1, 0.02], atol=1e-6)


def test_envpool_dm_control_through_the_gymnasium_api(envpool):
    env = envpool.make_gymnasium("CartpoleBalance-v1", max_episode_steps=2)
    adapter, buffer = envs.GymnasiumAdapter(env), Buffer(4, 1)
    state = buffer.init(adapter.example)
    adapter.reset()
    for _ in range(5):
        state = buffer.add(state, *adapter.step(np.zeros((1, 1))))
    data = buffer.contents(state).data
    assert data.truncated.ravel().tolist() == [0, 1, 0, 1] and not data.terminated.any()


def test_envpool_partial_reset_and_partial_batches(envpool):
    adapter = envs.GymnasiumAdapter(envpool.make_gymnasium("CartPole-v1", num_envs=3))
    adapter.reset()
    before = adapter.step(np.ones(3, int))[0].next_obs
    adapter.reset(options={"reset_mask": np.array([False, True, False])})
    step, _ = adapter.step(np.ones(3, int))
    assert step.first.tolist() == (step.obs != before).any(axis=1).tolist() == [0, 1, 0]
    np.testing.assert_allclose(step.next_obs[:, 0], step.obs[:, :2] @ [1, 0.02], atol=1e-6)
    with pytest.raises(ValueError, match="batch_size below num_envs"):
        envs.GymnasiumAdapter(envpool.make_gymnasium("CartPole-v1", num_envs=3, batch_size=2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "frames"),
    [
        ({"max_episode_steps": 10}, Frames(4, stacked_input=True)),
        ({"episodic_life": True}, Frames(4, stacked_input=True)),
        ({"max_episode_steps": 10, "gray_scale": False}, Frames()),
    ],
)
def test_envpool_stacks(envpool, options, frames):
    env = envpool.make_gymnasium("Breakout-v5", noop_max=1, **SMALL | options)
    check_stacks(*play(env, 40), frames)


def test_envpool_dm_api_is_right_only_for_dm_control(envpool):
    def second_step(env):
        action = np.zeros((1, *env.action_spec().shape), env.action_spec().dtype)
        env.reset()
        return envs.dm_env_step(env.step(action), action, env.step(action))[0]

    env = envpool.make_dm("CartpoleBalance-v1", max_episode_steps=2)
    assert envs.dm_env_example(env).next_obs is not None
    assert second_step(env).truncated.all()

    env = envpool.make_dm("Pendulum-v1", max_episode_steps=2)
    with pytest.raises(ValueError, match="make_gymnasium"):
        envs.dm_env_example(env)
    assert second_step(env).continuation == 0  # Once this fails, the refusal can go.
