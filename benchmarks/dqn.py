"""The training loop of the DQN example, on our buffer or on a peer's. It needs gymnax."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks import checks
from benchmarks.data import MAX_RUNS, Stream
from benchmarks.timing import Runner, donated, store_arrays
from jaxreplay import Buffer, Transitions

N_STEP = 5


def our_buffer(stream: Stream, batch_size: int) -> Buffer:
    return Buffer(stream.capacity, stream.num_envs, view=Transitions(N_STEP))


def training(stream: Stream, make_buffer: Callable[[Stream, int], Any]) -> Runner:
    """Acting, adding, sampling and learning. Evaluation is left out: its time follows the score."""
    import gymnax

    from jaxreplay.examples import dqn

    buffer, env = make_buffer(stream, dqn.BATCH_SIZE), gymnax.make("CartPole-v1")[0]
    given = buffer, env, stream.steps * MAX_RUNS
    run = jax.jit(partial(dqn.start, *given))(jax.random.key(0))
    steps, store = stream.steps * MAX_RUNS // dqn.ROUNDS, store_arrays(run.replay, stream)

    def check(run: Any) -> None:
        obs = buffer.sample(run.replay, run.key, dqn.BATCH_SIZE).data.obs
        checks.finite((run.agent.params, obs))
        checks.distinct(np.asarray(obs), stream.num_envs * stream.steps)

    return donated(partial(dqn.train_round, *given), run, steps=steps, store=store, check=check)
