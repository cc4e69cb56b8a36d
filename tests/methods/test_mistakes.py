"""Slips that users make: each works, or gets an error that names it and its fix."""

import functools

import chex
import jax
import numpy as np
import pytest

import jaxreplay
from jaxreplay import (
    Buffer,
    EpisodeHook,
    Hindsight,
    Normalize,
    Priority,
    Queue,
    StatefulBuffer,
    Step,
    StepId,
    Steps,
    Transitions,
    Windows,
    datasets,
)
from jaxreplay._arrays import memory
from tests.loops import SETTINGS, Loop

KEY = jax.random.key(0)
ONE, FOUR = Buffer(8), Buffer(8, 4)
STEP = Step(np.zeros(3), reward=0.0)


def _steps(*leading):
    return Step(np.zeros((*leading, 3)), reward=np.zeros(leading))


def _seeds(buffer):
    return jax.vmap(lambda: buffer.init(0), axis_size=3)()


def _nested(depth):
    return functools.reduce(lambda inner, _: {"a": inner}, range(depth), 0.0)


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
        (
            lambda: Buffer(8, view=Transitions()).init({"reward": 0.0}),
            r"Step\(obs=..., terminated=...\)",
        ),
        (lambda: Buffer(8, return_to_go=1.0).init({"a": 0}), r"Step\(obs=..., reward=..., termi"),
        (lambda: ONE.sample(ONE.init(0), KEY, 4, veiw=None), r"^Buffer.sample\(\) got an unexp"),
        (
            lambda: FOUR.size(_seeds(FOUR)),
            r"\(3, 4\).*Index one.*or call the method under jax.vmap",
        ),
        (lambda: FOUR.stats(_seeds(FOUR)), r"Index one.*x\[0\], state\)\.$"),
        (lambda: jaxreplay.save("memory://unused", FOUR, _seeds(FOUR)), r"x\[0\], state\)\.$"),
        (lambda: StatefulBuffer(FOUR, _seeds(FOUR)), r"x\[0\], state\)\.$"),
        (lambda: ONE.sample(ONE.init(0), 4, KEY), "swapped"),
        (lambda: ONE.epoch(ONE.init(0), 4, KEY), "swapped"),
        (lambda: StatefulBuffer(ONE, STEP).add((0, 0.0, False, False, {})), "jaxreplay.envs"),
        (lambda: StatefulBuffer(ONE, STEP).add((STEP, True)), r"add\(\*env.step"),
        (lambda: ONE.init(ONE.init(0)), "state.example"),
        (lambda: Buffer(5 * 10**8).init(np.zeros(10**5)), r"takes 200,1\d\d.\d GB.*Lower capacity"),
        (lambda: ONE.init(STEP.replace(reward={"a": 0.0})), "example.reward is a dict.*Stack"),
        (lambda: ONE.add(ONE.init(STEP), STEP.replace(reward={"a": 0.0})), "step.reward is a dict"),
        (lambda: ONE.add(ONE.init(STEP), STEP.replace(obs=np.zeros(5))), "step.obs.*Pad.*graph"),
        (lambda: FOUR.add(FOUR.init([0]), [[[1], [1, 2], [], []]]), "rectangular.*Pad.*graph"),
        (lambda: ONE.init({"x": np.array([[1], [1, 2]], object)}), r"\['x'\].*Pad.*graph"),
        (lambda: ONE.init({"x": np.ma.zeros(3)}), r"\['x'\] is a NumPy masked array"),
        (lambda: ONE.add(ONE.init(STEP), STEP.replace(obs=np.ma.zeros(3))), "step.obs.*masked"),
        (lambda: StatefulBuffer(ONE, 0.0).extend([np.ma.masked]), "steps.*masked"),
        (lambda: ONE.init({"x": np.timedelta64(1, "s")}), r"\['x'\].*timedelta64.*as a number"),
        (lambda: ONE.add(ONE.init(0), np.zeros((), "m8[s]")), "step.*timedelta64"),
        (lambda: ONE.init([0.0] * 5000), "5,000 leaves, and the limit is 1,024"),
        (lambda: ONE.init(_nested(65)), "more than 64 levels"),
        (lambda: ONE.init(_nested(2000)), "more than 64 levels"),
        (lambda: ONE.sample(ONE.init(np.zeros(10**4)), KEY, 10**9), "000 rows.*Lower batch_size"),
        (
            lambda: Buffer(8, sampler=Queue()).take(
                Buffer(8, sampler=Queue()).init(np.zeros(10**4)), KEY, 10**9
            ),
            "000 rows.*Lower batch_size",
        ),
        (lambda: datasets.load({"obs": np.zeros((2, 10**4))}, num_envs=10**9), "Lower num_envs"),
    ],
)
def test_the_error_names_the_mistake(call, message):
    with pytest.raises((TypeError, ValueError, MemoryError), match=message):
        call()


def test_a_step_at_the_depth_limit_is_saved(tmp_path):
    jaxreplay.save(tmp_path, ONE, ONE.add(ONE.init(_nested(64)), _nested(64)))
    assert ONE.size(jaxreplay.load(tmp_path, ONE)) == 1


def _aligned(size):
    """JAX on a CPU uses such an array as it is, and reads it after the call has returned."""
    raw = np.zeros(4 * size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][: 4 * size].view(np.float32)


@pytest.mark.slow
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

    @pytest.mark.slow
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


class TestGradients:
    step = Step(1.0, 1.0, 1.0, terminated=True, extras=1.0)

    def loss(self, write, **options):
        def loss(w):
            buffer = Buffer(8, **{name: make(w) for name, make in options.items()})
            state = write(buffer, buffer.add(buffer.init(self.step), self.step), w)
            return w * buffer.sample(state, KEY, 1).data.obs.sum()

        return loss

    @pytest.mark.core
    @pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd])
    @pytest.mark.parametrize(
        "write",
        [
            lambda b, s, w: b.add(s, Step(3 * w, 1.0, 1.0, True, extras=1.0)),
            lambda b, s, w: b.extend(s, Step([1.0], [1.0], w[None], [True], extras=[1.0])),
            lambda b, s, w: b.write(s, StepId([0], [0]), extras=w[None]),
        ],
    )
    def test_a_differentiated_value_is_not_stored(self, transform, write):
        with pytest.raises(TypeError, match="stop_gradient"):
            jax.eval_shape(transform(self.loss(write)), 2.0)

    @pytest.mark.parametrize(
        "option",
        [
            {"return_to_go": lambda w: w / 4},
            {
                "on_episode_end": lambda w: EpisodeHook(
                    lambda x, _: x.replace(reward=x.reward * w), 2
                )
            },
        ],
    )
    def test_nor_is_one_that_an_option_computes(self, option):
        with pytest.raises(TypeError, match="stop_gradient"):
            jax.eval_shape(jax.grad(self.loss(lambda b, s, w: s, **option)), 2.0)

    @pytest.mark.core
    def test_other_gradients_pass(self):
        def write(buffer, state, w):
            state = buffer.add(state, self.step.replace(action=jax.lax.stop_gradient(w)))
            return buffer.update_priorities(state, StepId([0], [0]), w[None])

        assert jax.jit(jax.grad(self.loss(write, priority=lambda _: Priority())))(2.0) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_a_batch_of_no_rows(name):
    loop = Loop(name)
    state = jax.eval_shape(loop.init)

    def draw(state, size):
        state, batch = loop.buffer.take(state, KEY, size)
        if loop.prioritized:
            state = loop.buffer.update_priorities(state, batch.anchor, batch.weight)
        return batch

    none, one = (jax.eval_shape(functools.partial(draw, size=size), state) for size in (0, 1))
    assert jax.tree.map(np.shape, none) == jax.tree.map(lambda x: (0, *x.shape[1:]), one)


def test_taking_no_rows_leaves_the_queue():
    buffer = Buffer(8, sampler=Queue())
    state, batch = buffer.take(buffer.add(buffer.init(0), 7), KEY, 0)
    assert batch.data.tolist() == [] and buffer.waiting(state) == 1


@pytest.mark.slow
@pytest.mark.parametrize("go", [True, False])
def test_one_mask_stands_for_all(go):
    buffer, ids = Buffer(8, 2, sampler=Priority(1.0, eps=0.0)), StepId([0, 1], [0, 0])
    start = buffer.add(buffer.init(0), [1, 2])
    calls = {
        (2,): [
            lambda mask: buffer.add(start, [3, 4], mask),
            lambda mask: buffer.end_episodes(start, mask),
            lambda mask: buffer.write(start, ids, extras=[5, 6], mask=mask),
            lambda mask: buffer.update_priorities(start, ids, [2.0, 3.0], mask=mask),
        ],
        (1, 2): [lambda mask: buffer.extend(start, [[3, 4]], mask)],
    }
    for shape, alike in calls.items():
        for call in alike:
            chex.assert_trees_all_equal(call(go), call(np.full(shape, go)))
    chex.assert_trees_all_equal(jax.jit(calls[2,][0])(go), calls[2,][0](go))
    replay = StatefulBuffer(buffer, 0)
    replay.add([1, 2], mask=go)
    replay.add([3], mask=go, env_ids=[1])
    assert len(replay) == 3 * go


@pytest.mark.parametrize("flag", ["done", "terminated", "truncated"])
@pytest.mark.parametrize("view", [Windows(3), Windows(3, episodes="pad"), (Steps(), Windows(2))])
def test_a_flag_in_a_plain_item_gets_one_warning(flag, view):
    buffer, item = Buffer(8, view=view), {"x": 0.0, "info": {flag: False}}
    for make in (buffer.init, functools.partial(StatefulBuffer, buffer)):
        with pytest.warns(UserWarning, match=rf"'info/{flag}'.*Step\(.*episodes=\"cross\"") as seen:
            make(item)
        assert [warning.filename for warning in seen] == [__file__]
    for harmless in (Steps(), Windows(3, episodes="cross")):
        Buffer(8, view=harmless).init(item)
    buffer.init(Step(0.0, extras={flag: False}))


@pytest.mark.parametrize(
    ("own", "file"),
    [
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max"),
        ("5:cpu:/x\n4:cpuset,memory:/slurm/job_7", "memory/slurm/job_7/memory.limit_in_bytes"),
        ("0::/outside/of/the/container", "memory.max"),
    ],
)
def test_the_limit_of_any_cgroup_around_the_process_counts(own, file, tmp_path, monkeypatch):
    for name, text in {"slurm/job_7/step_0/memory.max": "max", file: "2000000", "own": own}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    assert ONE.size(ONE.init(0)) == 0
    with pytest.raises(MemoryError, match="Lower capacity"):
        Buffer(10**6).init(0)
