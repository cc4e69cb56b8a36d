"""Bad input is refused, with a message that names it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay import (
    Buffer,
    EpisodeHook,
    Episodes,
    Frames,
    Hindsight,
    Normalize,
    Priority,
    Queue,
    Recent,
    Step,
    StepId,
    Steps,
    Tape,
    Transitions,
    Windows,
)

pytestmark = pytest.mark.core

KEY = np.zeros(2, np.uint32)
HINDSIGHT = Transitions(hindsight=Hindsight(jnp.equal))
GOALS = {"achieved_goal": 0.0, "desired_goal": 0.0}
EXAMPLE = Step(
    obs={"image": np.zeros(3, np.uint8), "speed": np.float16(0)},
    action=0,
    reward=0.0,
    terminated=False,
    extras={"value": 0.0},
)
STEP = jax.tree.map(lambda x: np.stack([x, x]), EXAMPLE)
IDS = StepId(np.int32([0, 1]), np.uint32([0, 0]))
BUFFER = Buffer(8, 2, view=Transitions(), priority=Priority())


def refusals(*cases):
    """Parametrises a test by `call` and the `message` that its error must match."""
    return pytest.mark.parametrize(("call", "message"), cases, ids=[text for _, text in cases])


def refused(message):
    return pytest.raises((TypeError, ValueError), match=message)


def abstractly(buffer, example, call=lambda state: None):
    """Traces `init` and `call`, which is all that it takes to be refused."""
    jax.eval_shape(lambda: call(buffer.init(example)))


def obs(**leaves):
    return STEP.replace(obs=STEP.obs | leaves)


@refusals(
    (lambda: Buffer(0), "capacity.*got 0"),
    (lambda: Buffer(-1), "capacity.*got -1"),
    (lambda: Buffer(1e6), r"capacity.*int\(1000000.0\)"),
    (lambda: Buffer(True), "capacity must be an int"),
    (lambda: Buffer(2**31), "capacity"),
    (lambda: Buffer(2**70), "capacity"),
    (lambda: Buffer(2**31 - 1, 64), "capacity.*32-bit"),
    (lambda: Buffer(2**30), "capacity.*for each env"),
    (lambda: Buffer(8, 0), "num_envs"),
    (lambda: Buffer(8, Transitions()), "num_envs"),
    (lambda: Buffer(8, view=Transitions), r"view.*Transitions\(\)"),
    (lambda: Buffer(8, view="steps"), "view"),
    (lambda: Buffer(8, view=()), "view is empty"),
    (lambda: Buffer(8, priority=True), r"priority must be Priority\("),
    (lambda: Buffer(8, frames=4), r"frames must be Frames\("),
    (lambda: Buffer(8, normalize=Normalize), r"normalize must be Normalize\("),
    (lambda: Buffer(8, return_to_go=True), "return_to_go must be one number"),
    (lambda: Buffer(8, return_to_go=1.5), "return_to_go.*0 to 1"),
    (lambda: Buffer(8, on_episode_end=(print,)), "on_episode_end.*EpisodeHook"),
    (lambda: Transitions(n_step=0), "n_step"),
    (lambda: Transitions(0.99), "n_step must be an int"),
    (lambda: Transitions(gamma=1.01), "gamma.*1.01"),
    (lambda: Transitions(gamma=-0.1), "gamma.*-0.1"),
    (lambda: Transitions(gamma=np.nan), "gamma.*nan"),
    (lambda: Transitions(gamma=np.ones(2)), "gamma must be one number"),
    (lambda: Transitions(hindsight=True), "hindsight"),
    (lambda: jax.eval_shape(Transitions, 3), "n_step is traced.*max_n_step"),
    (lambda: jax.eval_shape(lambda x: Transitions(1, x), np.ones(2)), "gamma must be a scalar"),
    (lambda: Windows(0), "length"),
    (lambda: Windows(2, stride=0), "stride"),
    (lambda: Windows(2, episodes="across"), "episodes.*'cross'"),
    (lambda: Windows(2, include_last="no"), "include_last must be True or False"),
    (lambda: Windows(2, episodes="pad", include_last=False), "include_last.*within"),
    (lambda: Episodes(0), "length"),
    (lambda: Episodes(2, start="last"), "start.*'balanced'"),
    (lambda: Tape(0), "length"),
    (lambda: Priority(alpha=-1), "alpha"),
    (lambda: Priority(beta=-1), "beta"),
    (lambda: Priority(eps=np.inf), "eps"),
    (lambda: Buffer(8, priority=Priority(), sampler=Queue()), r"not both.*Queue\(then="),
    (lambda: Buffer(8, sampler=Queue), r"sampler must be a sampler, such as Queue\(\)"),
    (lambda: Buffer(8, view=Tape(4), sampler=Recent(1)), r"Tape.*no sampler but Uniform"),
    (lambda: Recent(), "needs half_life, last or both"),
    (lambda: Recent(0), "half_life must be above 0"),
    (lambda: Recent(last=0), "last must be from 1"),
    (lambda: Queue(Queue()), "then must draw"),
    (lambda: Queue(64), "then must be a sampler"),
    (lambda: Queue(stride=0), "stride"),
    (lambda: Windows(2, before=-1), "before"),
    (lambda: Windows(2, fill="repeat"), "fill.*'edge'"),
    (lambda: Normalize(skip=[0]), "skip takes"),
    (lambda: Frames(0), "stack"),
    (lambda: Frames(2, pad="edge"), "pad.*'repeat'"),
    (lambda: Frames(stacked_input=True), "stacked_input.*Give stack"),
    (lambda: Normalize(min_std=0), "min_std"),
    (lambda: Normalize(min_std=2, max_std=1), "max_std"),
    (lambda: EpisodeHook(None, 4), "fn must be a function"),
    (lambda: EpisodeHook(print, 0), "max_length"),
    (lambda: Hindsight(None), "reward_fn"),
    (lambda: Hindsight(print, terminated_fn=True), "terminated_fn"),
    (lambda: Hindsight(print, strategy="past"), "strategy.*'future'"),
    (lambda: Hindsight(print, fraction=4), "fraction"),
    (lambda: Hindsight(print, horizon=0), "horizon"),
    (lambda: Hindsight(print, achieved="goal", desired="goal"), "achieved and desired"),
    (lambda: Buffer(8, 2, view=Windows(5)), "longer than the 4 steps.*pad"),
    (lambda: Buffer(8, view=(Steps(), Windows(9, episodes="cross"))), "longer than the 8"),
    (lambda: Buffer(8, view=Tape(4), priority=Priority()), "Tape takes no priorities"),
    (lambda: Buffer(8, view=Tape(4), frames=Frames(2, pad=None)), "Tape.*pad=None"),
    (lambda: Buffer(8, view=Episodes(4), frames=Frames(2, pad=None)), "Episodes.*pad=None"),
    (
        lambda: Buffer(8, view=Windows(4, episodes="cross"), frames=Frames(2, pad=None)),
        "cross.*pad=None",
    ),
    (lambda: Buffer(8, view=HINDSIGHT, return_to_go=0.9), "hindsight.*return_to_go"),
)
def test_configuration(call, message):
    with refused(message):
        call()


@pytest.mark.parametrize(
    ("options", "example", "message"),
    [
        ({}, {}, "example has no array"),
        ({}, Step(None, action=0), "example.obs has no array"),
        ({}, {"name": "left"}, r"example\['name'\].*str"),
        ({}, {"x": jax.ShapeDtypeStruct((), jnp.int4)}, r"example\['x'\].*int4"),
        ({}, Step(0, terminated=np.zeros(4, bool)), r"example.terminated.*\(4,\).*no env axis"),
        ({}, Step(0, reward={"a": 0.0}), "example.reward"),
        ({}, Step(0, reward=1j), "example.reward must be real"),
        ({}, Step(np.zeros(2), next_obs=np.zeros(3)), r"example.next_obs.*\[3\].*\[2\]"),
        ({}, Step(0.0, next_obs=0), "example.next_obs.*int32.*float32"),
        ({}, Step({"a": 0}, next_obs={"b": 0}), "example.next_obs.*structure"),
        ({}, Step(0, reward=np.ones(3), continuation=np.ones(2)), "continuation.*broadcast"),
        ({"view": HINDSIGHT}, Step(GOALS, next_obs=GOALS), "Hindsight needs reward"),
        ({"view": Transitions()}, {"reward": 0.0}, "Transitions.*plain item"),
        ({"view": Episodes(2)}, 0, "Episodes.*plain item"),
        ({"view": Tape(2)}, 0, "Tape.*plain item"),
        ({"return_to_go": 0.9}, Step(0), "return_to_go needs reward"),
        ({"normalize": Normalize()}, 0.0, "normalize.*plain item"),
        ({"normalize": Normalize()}, Step(0), "normalize.*float"),
        ({"normalize": Normalize(skip="leg")}, Step({"legal": 0.0}), "skip has 'leg'.*'legal'"),
        ({"normalize": Normalize(skip="legal")}, Step({"legal": 0.0}), "skip has the floats"),
        ({"frames": Frames()}, 0, "Frames.*plain item"),
        ({"frames": Frames(2, axis=2)}, Step(np.zeros(3)), r"example.obs.*axis"),
        ({"frames": Frames(2, stacked_input=True)}, Step({"x": np.zeros(3)}), r"obs\['x'\].*stack"),
        ({"view": HINDSIGHT}, Step(GOALS, reward=0.0), "Hindsight needs next_obs"),
        ({"view": HINDSIGHT}, Step(0, reward=0.0, next_obs=0), "dict.*achieved_goal"),
        (
            {"view": HINDSIGHT},
            Step({"at": 0, "to": 0}, reward=0.0, next_obs={"at": 0, "to": 0}),
            r"achieved_goal.*\['at', 'to'\]",
        ),
        (
            {"view": HINDSIGHT},
            Step(GOALS | {"desired_goal": 0}, reward=0.0, next_obs=GOALS | {"desired_goal": 0}),
            "achieved_goal.*float32.*desired_goal.*int32",
        ),
    ],
)
def test_example(options, example, message):
    with refused(message):
        abstractly(Buffer(8, **options), example)


@refusals(
    (lambda steps, mask: steps.replace(reward=steps.reward[1:]), r"reward.*\(3,\).*\(4,\)"),
    (lambda steps, mask: steps.replace(action=steps.reward), "action.*float32.*int32"),
    (lambda steps, mask: steps.replace(extras={"new": mask}), r"extras\['new'\]"),
    (lambda steps, mask: steps.reward, "result must be a Step"),
)
def test_hook(call, message):
    with refused(message):
        abstractly(Buffer(8, on_episode_end=(EpisodeHook(call, 4),)), EXAMPLE)


@pytest.mark.parametrize("function", ["reward_fn", "terminated_fn"])
def test_hindsight_function_of_the_wrong_shape(function):
    functions = {"reward_fn": jnp.equal, function: lambda *goals: jnp.zeros(3)}
    buffer = Buffer(8, view=Transitions(hindsight=Hindsight(**functions)))
    with refused(rf"{function}.*\(3,\)"):
        abstractly(buffer, Step(GOALS, 0, 0.0, next_obs=GOALS), lambda s: buffer.sample(s, KEY, 1))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (EXAMPLE, r"step.obs\['image'\].*\(3,\).*\(2, 3\).*env"),
        (STEP._asdict(), "step must be a Step"),
        (STEP.replace(reward=0.0), r"step.reward.*\(\).*\(2,\)"),
        (STEP.replace(reward=np.zeros((2, 1))), r"step.reward.*\(2, 1\).*\(2,\)"),
        (STEP.replace(reward=None), "step.reward is None"),
        (STEP.replace(reward=[1j, 1j]), "step.reward.*complex"),
        (STEP.replace(reward=["a", "b"]), "step.reward must be an array"),
        (STEP.replace(reward=[0.0, 1e39]), "step.reward holds 1e.39"),
        (STEP.replace(terminated=None), "step.terminated is None"),
        (STEP.replace(terminated=[0, 2]), "step.terminated.*flag.*2"),
        (STEP.replace(truncated=[0.0, 0.99]), "step.truncated.*flag.*0.99"),
        (STEP.replace(first=np.zeros((2, 3), bool)), r"step.first.*\(2, 3\)"),
        (STEP.replace(next_obs=STEP.obs), "step.next_obs is given.*example lacks"),
        (STEP.replace(action=[0.0, 1.0]), "step.action.*float.*int32"),
        (STEP.replace(action=np.int64([0, 2**31])), "step.action holds 2147483648"),
        (STEP.replace(action=np.uint32([0, 1])), "step.action.*uint32.*int32"),
        (STEP.replace(obs={"image": STEP.obs["image"]}), r"Missing step.obs\['speed'\]"),
        (obs(more=np.zeros(2)), r"step.obs\['more'\]"),
        (obs(speed=None), r"step.obs\['speed'\]"),
        (obs(speed=[0.0, 1e5]), r"step.obs\['speed'\] holds 100000"),
        (obs(image=np.zeros((2, 1), np.uint8)), r"\['image'\].*\(2, 1\).*\(2, 3\)"),
        (obs(image=np.zeros((2, 3), np.int32)), r"\['image'\].*int32.*uint8"),
        (obs(image=np.zeros((2, 3), np.int64)), r"\['image'\].*int64.*uint8"),
        (obs(image=[[0, 0, 256], [0, 0, 0]]), r"\['image'\] holds 256"),
        (obs(image=[[0, 0, -1], [0, 0, 0]]), r"\['image'\] holds -1"),
        (obs(image=[[0, 0, 0], [0]]), r"\['image'\] is not a rectangular"),
    ],
)
def test_step(step, message):
    with refused(message):
        abstractly(BUFFER, EXAMPLE, lambda state: BUFFER.add(state, step))


def test_a_traced_step_is_checked_too():
    state = jax.eval_shape(lambda: BUFFER.init(EXAMPLE))
    with refused("step.action.*float32.*int32"):
        jax.eval_shape(BUFFER.add, state, STEP.replace(action=np.zeros(2)))


THREE_STEPS = jax.tree.map(lambda x: np.stack([x] * 3), STEP)
ENV_MAJOR = jax.tree.map(lambda x: x.swapaxes(0, 1), THREE_STEPS)
TWO_KEYS = np.zeros((2, 2), np.uint32)


@refusals(
    (lambda s: BUFFER.add(STEP, s), "state must come from.*init"),
    (lambda s: Buffer(10, 2).add(s, STEP), "another capacity"),
    (lambda s: BUFFER.size(jax.tree.map(lambda x: x[None], s)), "jax.vmap"),
    (lambda s: BUFFER.add(s, STEP, mask=[True]), r"mask.*\(2,\)"),
    (lambda s: BUFFER.add(s, STEP, mask=2), "mask.*2"),
    (lambda s: BUFFER.add(s, STEP, mask=[0, 5]), "mask.*5"),
    (lambda s: BUFFER.add(s, THREE_STEPS), r"step.obs.*\(3, 2, 3\)"),
    (lambda s: BUFFER.extend(s, STEP), r"steps.obs\['image'\]"),
    (lambda s: BUFFER.extend(s, ENV_MAJOR), r"steps.obs.*\(2, 3, 3\)"),
    (lambda s: BUFFER.extend(s, THREE_STEPS.replace(reward=np.zeros((4, 2)))), "steps.reward"),
    (lambda s: BUFFER.extend(s, THREE_STEPS, mask=[True, True]), r"mask.*\(3, 2\)"),
    (lambda s: BUFFER.end_episodes(s, [True]), r"mask.*\(1,\).*\(2,\)"),
    (lambda s: BUFFER.clear(s, keep_stats=1), "keep_stats"),
    (lambda s: BUFFER.sample(s, 0, 4), "key must be one PRNG key"),
    (lambda s: BUFFER.sample(s, TWO_KEYS, 4), r"key.*\[2, 2\]"),
    (lambda s: BUFFER.sample(s, KEY, -1), "batch_size"),
    (lambda s: jax.jit(BUFFER.sample)(s, KEY, 4), "batch_size.*static_argnames"),
    (lambda s: BUFFER.sample(s, KEY, 4, beta=-1), "beta"),
    (lambda s: BUFFER.sample(s, KEY, 4, view=(Steps(), Steps())), "view must be one view"),
    (lambda s: BUFFER.sample(s, KEY, 4, view=Windows(2)), "Windows.*Declare it"),
    (lambda s: BUFFER.num_anchors(s, view=Episodes(2)), "Episodes.*Declare it"),
    (lambda s: BUFFER.sample(s, KEY, 4, view=HINDSIGHT), "Hindsight"),
    (lambda s: BUFFER.sample(s, KEY, 4, sampler=Priority()), "keeps a state.*sampler=Priority"),
    (lambda s: BUFFER.sample(s, KEY, 4, sampler="recent"), "sampler must be a sampler"),
    (lambda s: BUFFER.waiting(s), r"waiting needs.*Queue\(\)"),
    (lambda s: BUFFER.future(s, KEY, IDS, min_offset=-1), "min_offset must be from 0"),
    (lambda s: BUFFER.future(s, KEY, IDS, gamma=2), "gamma"),
    (lambda s: BUFFER.future(s, IDS, KEY), "key must be one PRNG key"),
    (lambda s: BUFFER.end_episodes(s, terminated=[True]), r"terminated.*\(1,\).*\(2,\)"),
    (lambda s: BUFFER.epoch(s, KEY, 0), "batch_size"),
    (lambda s: BUFFER.read(s, np.arange(2)), "id must be a StepId"),
    (lambda s: BUFFER.read(s, StepId([0], [0, 1])), r"id.step.*\(2,\).*\(1,\)"),
    (lambda s: BUFFER.read(s, StepId([0], [0.5])), "id.step.*float"),
    (lambda s: BUFFER.shift(s, IDS, 0.5), "offset.*float"),
    (lambda s: BUFFER.shift(s, IDS, [1, 2, 3]), "offset.*broadcast"),
    (lambda s: BUFFER.write(s, IDS), "nothing to write"),
    (lambda s: BUFFER.write(s, IDS, reward=1.0), r"reward.*\(2,\)"),
    (lambda s: BUFFER.write(s, IDS, action=[0.5, 0.5]), "action.*float"),
    (lambda s: BUFFER.write(s, IDS, extras={"other": [0, 0]}), r"extras\['other'\].*'value'"),
    (lambda s: BUFFER.update_priorities(s, IDS, np.ones((2, 1))), r"values.*\(2, 1\).*\(2,\)"),
    (lambda s: BUFFER.update_priorities(s, IDS, 1.0), r"values.*\(\).*\(2,\)"),
    (lambda s: BUFFER.update_priorities(s, [0, 1], [1, 1]), "anchor must be a StepId"),
    (lambda s: BUFFER.obs_stats(s), "obs_stats needs.*Normalize"),
    (lambda s: BUFFER.normalize_obs(s, STEP.obs), "normalize_obs needs.*Normalize"),
    (lambda s: BUFFER.stats(s), "stats.*host"),
)
def test_call(call, message):
    with refused(message):
        abstractly(BUFFER, EXAMPLE, call)


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({}, lambda b, s: b.update_priorities(s, IDS, [1, 1]), "update_priorities.*Priority"),
        ({}, lambda b, s: b.sample(s, KEY, 4, beta=0.5), "beta needs.*Priority"),
        ({}, lambda b, s: b.write(s, IDS, action=[0, 0]), "write needs action"),
        ({"return_to_go": 0.9}, lambda b, s: b.write(s, IDS, reward=[0, 0]), "return_to_go"),
        ({"view": Tape(2)}, lambda b, s: b.read(s, IDS, key=KEY), "read.*Tape"),
        ({"view": Tape(2)}, lambda b, s: b.sample(s, KEY, 1, sampler=Recent(1)), "Tape.*Uniform"),
        ({}, lambda b, s: b.reset_largest_priority(s), "reset_largest_priority.*Priority"),
        ({"view": Tape(2)}, lambda b, s: b.epoch(s, KEY, 2), "epoch.*Tape"),
        ({"view": HINDSIGHT}, lambda b, s: b.read(s, IDS), "key="),
        ({"view": Episodes(2, start="uniform")}, lambda b, s: b.read(s, IDS), "key="),
        ({"normalize": Normalize()}, lambda b, s: b.normalize_obs(s, {"x": 0.0}), r"obs\['x'\]"),
    ],
)
def test_call_that_does_not_suit_the_options(options, call, message):
    buffer = Buffer(8, **options)
    with refused(message):
        abstractly(buffer, Step(GOALS, reward=0.0, next_obs=GOALS), lambda s: call(buffer, s))


def test_transitions_without_next_obs_must_be_declared():
    buffer = Buffer(8)
    with refused("Transitions.*Declare it"):
        abstractly(buffer, Step(0, reward=0.0), lambda s: buffer.can_sample(s, view=Transitions()))


def test_normalize_obs_of_the_wrong_shape():
    buffer = Buffer(8, normalize=Normalize())
    with refused(r"obs.*\(3, 1\).*\(3,\)"):
        abstractly(buffer, Step(np.zeros(3)), lambda s: buffer.normalize_obs(s, np.zeros((3, 1))))
