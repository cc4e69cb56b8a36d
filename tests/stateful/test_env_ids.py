"""A call with `env_ids` does what a masked call does, with work for only those envs."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings

import jaxreplay
from jaxreplay import Buffer, Offload, Priority, StatefulBuffer, Step, Transitions, Weighted
from jaxreplay._methods import executor_of
from jaxreplay._ops import write
from tests.model import CONFIGS, Model, examples, operations, run


class ByIds:
    """Makes each masked call as several with `env_ids`, of up to three envs each."""

    def __init__(self, replay):
        self.replay = replay

    def __getattr__(self, name):
        return getattr(self.replay, name)

    def _groups(self):
        envs = np.arange(self.replay.buffer.num_envs)[::-1]
        return np.split(envs, np.arange(1, len(envs), 3))

    def add(self, step, mask):
        for envs in self._groups():
            self.replay.add(*jax.tree.map(lambda x, at=envs: x[at], (step, mask)), env_ids=envs)

    def extend(self, steps, mask):
        for envs in self._groups():
            self.replay.extend(
                *jax.tree.map(lambda x, at=envs: x[:, at], (steps, mask)), env_ids=envs
            )

    def end_episodes(self, mask, terminated):
        for envs in self._groups():
            self.replay.end_episodes(mask[envs], terminated=terminated[envs], env_ids=envs)


# These have each option and sampler that an add must keep up to date.
NAMES = (
    "all options, all views",
    "transitions",
    "hooks",
    "queue, then priorities",
    "weighted hindsight",
    "frames, sequences",
    "some leaves stacked",
)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=examples(2))
@given(history=operations())
def test_random_histories(name, history):
    config = CONFIGS[name]
    capacity = 16 * -(-config.buffer.capacity // config.buffer.num_envs)
    config = dataclasses.replace(
        config, buffer=dataclasses.replace(config.buffer, capacity=capacity, num_envs=16)
    )
    subject = ByIds(StatefulBuffer(config.buffer, config.example, jumps="keep"))
    run(subject, Model(config), history, samples_when_empty=False)


@pytest.mark.slow
@pytest.mark.parametrize("offload", [None, Offload("item")])
def test_adds_of_any_envs_keep_their_order_and_their_ids(offload):
    buffer = Buffer(64, 16, sampler=Weighted(lambda row: row.id.env))
    replay = StatefulBuffer(buffer, 0, offload=offload)
    replay.add([1], env_ids=[5])
    replay.add(np.full(16, 2), np.arange(16) == 5)
    replay.add([7, 3, 7], [True, True, False], env_ids=[0, 5, 1])
    replay.extend([[4, 8]], env_ids=[5, 15])
    stored = replay.contents()
    assert [stored.data[:, env].tolist() for env in (5, 0, 15)] == [
        [1, 2, 3, 4],
        [7, 0, 0, 0],
        [8, 0, 0, 0],
    ]
    assert len(replay) == 6
    np.testing.assert_allclose(stored.probability[0, [0, 5, 15]], [0, 5 / 35, 15 / 35], rtol=1e-6)
    with pytest.raises(ValueError, match="env_ids must be distinct"):
        replay.end_episodes(env_ids=[1, 1])
    with pytest.raises(ValueError, match=r"steps has shape \(1, 2\)"):
        replay.extend([[4, 8]], env_ids=[5])


@pytest.mark.slow
def test_the_compiled_work_does_not_grow_with_the_other_envs():
    steps = Step(obs=np.zeros((5, 2, 4), np.float32), reward=np.zeros((5, 2), np.float32))
    scratch = []
    for num_envs in (1024, 16384):
        buffer = Buffer(64 * num_envs, num_envs, view=Transitions(3), priority=Priority())
        state = jax.eval_shape(buffer.init, Step(obs=np.zeros(4), reward=0.0))
        extend = functools.partial(executor_of(buffer).run, write.ON_SOME_ENVS[write.extend])
        arguments = state, np.int32([7, 3]), steps, None
        compiled = jax.jit(extend, donate_argnums=0).lower(*arguments).compile()
        scratch.append(compiled.memory_analysis().temp_size_in_bytes)
    jaxreplay.assert_in_place(extend, *arguments)
    assert scratch[1] < 2 * scratch[0] < 16384 * 4
