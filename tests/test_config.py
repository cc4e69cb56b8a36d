"""Buffers are values, and a call may change some of their numbers."""

import copy
import dataclasses
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreplay
from jaxreplay import (
    Buffer,
    EpisodeHook,
    Episodes,
    Frames,
    Hindsight,
    Normalize,
    Priority,
    Queue,
    Step,
    StepId,
    Steps,
    Tape,
    Transitions,
    Windows,
)
from jaxreplay._config import name_in_saves
from jaxreplay.custom import Rule, Sampler
from tests.model import CONFIGS, configs
from tests.pages import ROOT

BUFFERS = {name: config.buffer for name, config in CONFIGS.items()}


@pytest.mark.core
@pytest.mark.parametrize("name", BUFFERS)
def test_repr_pickle_and_copy_give_an_equal_buffer(name):
    buffer = BUFFERS[name]
    rebuilt = eval(repr(buffer), vars(jaxreplay) | vars(configs) | {"array": np.array})
    for twin in rebuilt, pickle.loads(pickle.dumps(buffer)), copy.deepcopy(buffer):
        assert twin == buffer and hash(twin) == hash(buffer)


@pytest.mark.parametrize("name", BUFFERS)
def test_a_pickle_holds_only_public_names(name):
    assert b"jaxreplay._" not in pickle.dumps(BUFFERS[name])


@pytest.mark.parametrize("config", [Rule(after=2, lookahead="episode"), Sampler()])
def test_what_only_custom_names_pickles_under_that_name(config):
    pickled = pickle.dumps(config)
    assert pickle.loads(pickled) == config and b"jaxreplay._" not in pickled


def test_a_rule_keeps_python_values_and_refuses_others():
    assert repr(Rule(after=np.int64(2), first_only=np.True_)) == "Rule(after=2, first_only=True)"
    with pytest.raises(TypeError, match="finished_only must be True or False"):
        Rule(finished_only="no")


@pytest.mark.slow
def test_a_new_process_opens_the_buffers_that_release_0_1_pickled():
    code = """if True:
        import pickle, sys
        many, one = pickle.load(open(sys.argv[1], "rb"))
        from jaxreplay import *
        assert (many.priority, many.frames, many.view[1]) == (Priority(0.5), Frames(2), Windows(3))
        assert eval(repr(one)) == one == Buffer(8, view=Transitions(2), return_to_go=0.5)
        assert one.size(one.init(Step(0, reward=0.0))) == 0
    """
    subprocess.run(
        [sys.executable, "-c", code, ROOT / "tests/fixtures/buffers_0.1.pickle"], check=True
    )


def test_the_names_in_saves_are_pinned():
    parts = Steps(), Transitions(3), Windows(2, stride=2), Episodes(2), Tape(2), Queue(stride=4)
    assert list(map(name_in_saves, parts)) == [
        "Steps()",
        "Transitions(n_step=3)",
        "Windows(length=2, stride=2)",
        "Episodes(length=2)",
        "Tape(length=2)",
        "Queue(stride=4)",
    ]
    renamed = type("Renamed", (Sampler,), {"saved_name": "Earlier"})
    assert [name_in_saves(x()) for x in (renamed, type("Sub", (Queue,), {}))] == [
        "Earlier()",
        "Sub()",
    ]


def test_repr_leaves_out_defaults():
    assert repr(Buffer(8)) == "Buffer(capacity=8)"
    assert repr(Buffer(8, 2, view=Transitions(3), priority=Priority())) == (
        "Buffer(capacity=8, num_envs=2, view=Transitions(n_step=3), priority=Priority())"
    )


def test_every_argument_tells_buffers_apart():
    views = [Steps(), Transitions(), Transitions(2), Transitions(1, 0.5), Windows(2), Episodes(2)]
    views += [Tape(2), Windows(2, stride=2), (Steps(), Tape(2)), (Tape(2), Steps())]
    views += [Transitions(hindsight=Hindsight(fn)) for fn in (min, max)]
    buffers = [Buffer(9), Buffer(8, 1), *(Buffer(8, view=view) for view in views)]
    buffers += [Buffer(8, priority=Priority(alpha)) for alpha in (0.5, 0.6)]
    buffers += [Buffer(8, frames=Frames(stack)) for stack in (None, 1)]
    buffers += [Buffer(8, normalize=Normalize(min_std)) for min_std in (0.1, 0.2)]
    buffers += [Buffer(8, return_to_go=gamma) for gamma in (0.0, 0.5)]
    buffers += [Buffer(8, on_episode_end=(EpisodeHook(min, n),)) for n in (1, 2)]
    assert len(set(buffers)) == len(buffers)


def test_equal_arguments_of_other_types_make_equal_buffers():
    spelled = Buffer(np.int64(8), view=[Transitions(np.int32(2), 1)], on_episode_end=[])
    assert {spelled} == {Buffer(8, view=Transitions(2, 1.0))}


def test_a_subclass_with_another_default_still_takes_none():
    class Prioritized(Buffer):
        priority: Priority | None = Priority()

    assert (Prioritized(8).priority, Prioritized(8, priority=None).priority) == (Priority(), None)
    with pytest.raises(TypeError, match="capacity must be an int"):
        Prioritized(None)


def test_configuration_is_immutable():
    for config, field in (Buffer(8), "capacity"), (Transitions(), "gamma"), (Priority(), "beta"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(config, field, 1)


def test_a_pickled_buffer_serves_the_state_of_the_original():
    buffer = Buffer(2, view=Windows(2))
    state = buffer.extend(buffer.init(0), [7, 8])
    buffer, state = pickle.loads(pickle.dumps((buffer, state)))
    assert buffer.contents(state).data.tolist() == [7, 8]


@pytest.fixture(scope="module")
def prioritised():
    """Rewards of 1, 2 and 4, with priorities to match."""
    buffer = Buffer(3, view=Transitions(3, 0.5), priority=Priority(1.0, 1.0, 0.0))
    steps = Step(obs=[0, 1, 2], reward=[1, 2, 4], next_obs=[1, 2, 3])
    state = buffer.extend(buffer.init(Step(0, reward=0, next_obs=0)), steps)
    return buffer, buffer.update_priorities(state, StepId([0] * 3, [0, 1, 2]), [1, 2, 4])


@pytest.mark.slow
@pytest.mark.core
def test_gamma_and_beta_may_be_traced(prioritised):
    buffer, state = prioritised

    def sample(gamma, beta):
        return buffer.sample(state, jax.random.key(0), 64, view=Transitions(2, gamma), beta=beta)

    gamma, beta = np.float32([[0], [0.5], [1]]), np.float32([[1], [0], [0.5]])
    batch = jax.device_get(jax.jit(jax.vmap(sample))(gamma[:, 0], beta[:, 0]))
    reward, is_newest = 2.0**batch.data.obs, batch.data.obs == 2
    assert_allclose(batch.data.reward, np.where(is_newest, reward, reward * (1 + 2 * gamma)))
    assert_allclose(batch.data.discount, np.where(is_newest, gamma, gamma**2))
    assert_allclose(batch.probability, reward / 7, rtol=1e-6)
    assert_allclose(batch.weight, reward**-beta, rtol=1e-6)


def test_the_gamma_of_return_to_go_may_be_traced():
    def first_return(gamma):
        buffer = Buffer(2, return_to_go=gamma)
        steps = Step([0, 1], reward=[1.0, 4.0], terminated=[False, True])
        return buffer.contents(buffer.extend(buffer.init(Step(0, reward=0.0)), steps)).return_to_go[
            0
        ]

    assert jax.jit(jax.vmap(first_return))(np.float32([0.25, 0.5])).tolist() == [2, 3]


@pytest.mark.core
def test_typed_and_legacy_keys_draw_alike(prioritised):
    buffer, state = prioritised
    keys = jax.random.key(1), jax.random.PRNGKey(1), jax.random.key(2)
    typed, legacy, other = (buffer.sample(state, key, 64).data.obs.tolist() for key in keys)
    assert typed == legacy != other
