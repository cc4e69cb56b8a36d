"""The pieces of work. Each row names the buffers that do it, which are built only when it runs.

Compiled loops meet only compiled loops, and Python loops only Python loops.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from benchmarks import dqn, host_peers, items, jax_peers, ours
from benchmarks.data import Stream, UnequalStream
from benchmarks.floor import floor
from benchmarks.timing import FLOOR, OURS, Builders
from jaxreplay import (
    Episodes,
    Frames,
    Priority,
    Recent,
    Steps,
    Tape,
    Transitions,
    Uniform,
    Weighted,
    Windows,
)

BATCH = 256
PREFETCH = 8
TRAP = "flashbax, copying its tree"

_BY_REWARD = Weighted(lambda row: row.data.reward)


class Row(NamedTuple):
    work: Callable[[Any], Builders]
    stream: Stream = Stream()

    def builders(self, scale: float = 1.0) -> Builders:
        return self.work(self.stream.scaled(scale))


def _transitions(stream: Stream, batch_size: int = BATCH) -> Builders:
    builders: Builders = {
        OURS: partial(ours.compiled, stream, batch_size, view=Transitions()),
        FLOOR: partial(floor, stream, batch_size),
        "flashbax item": partial(jax_peers.flashbax_item, stream, batch_size),
    }
    if stream.num_envs <= 1024:
        builders["flashbax flat"] = partial(jax_peers.flashbax_flat, stream, batch_size)
    if stream.num_envs <= 64:  # With more, one run would add most of what the queue holds.
        builders["Brax"] = partial(jax_peers.brax_queue, stream, batch_size)
    return builders


def _unequal(stream: UnequalStream) -> Builders:
    return {
        OURS: partial(ours.compiled, stream, BATCH, view=Transitions()),
        FLOOR: partial(floor, stream.equal(), BATCH),
        "flashbax item, equal envs": partial(jax_peers.flashbax_item, stream.equal(), BATCH),
    }


def _n_step(stream: Stream) -> Builders:
    return {
        OURS: partial(ours.compiled, stream, BATCH, view=Transitions(3)),
        FLOOR: partial(floor, stream, BATCH, 3),
        "flashbax": partial(jax_peers.flashbax_n_step, stream, BATCH, 3),
    }


def _windows(view: Windows, stream: Stream) -> Builders:
    return {
        OURS: partial(ours.compiled, stream, 32, view=view),
        FLOOR: partial(floor, stream, 32, view.length),
        "flashbax": partial(jax_peers.flashbax_windows, stream, 32, view.length),
    }


def _prioritized(n_step: int, stream: Stream) -> Builders:
    builders: Builders = {
        OURS: partial(ours.compiled, stream, BATCH, view=Transitions(n_step), priority=Priority()),
        FLOOR: partial(floor, stream, BATCH, n_step),
        "flashbax": partial(jax_peers.flashbax_prioritized, stream, BATCH, n_step),
    }
    if n_step == 1:
        builders[TRAP] = partial(jax_peers.flashbax_prioritized, stream, BATCH, ordered=False)
    return builders


def _weighted(stream: Stream) -> Builders:
    plain = partial(ours.compiled, stream, BATCH, view=Transitions())
    return {
        OURS: partial(plain, sampler=_BY_REWARD),
        f"{OURS}, prioritized": partial(plain, priority=Priority()),
    }


def _beside_uniform(sampler: Any, stream: Stream) -> Builders:
    uniform = partial(ours.compiled, stream, BATCH, view=Transitions())
    return {OURS: partial(uniform, sampler=sampler), f"{OURS}, uniform": uniform}


def _queue(stream: Stream) -> Builders:
    return {
        OURS: partial(ours.queue, stream),
        f"{OURS}, uniform": partial(ours.compiled, stream, stream.num_envs, view=Transitions()),
        "flashbax": partial(jax_peers.flashbax_queue, stream),
        "flashbax, envs merged": partial(jax_peers.flashbax_queue, stream, merged=True),
    }


def _tape(stream: Stream) -> Builders:
    return {
        OURS: partial(ours.compiled, stream, 1, view=Tape(1000)),
        FLOOR: partial(floor, stream, 20, 50),
    }


def _stacks(stream: Stream) -> Builders:
    return {
        OURS: partial(ours.compiled, stream, 32, view=Transitions(), frames=Frames(4)),
        FLOOR: partial(floor, stream, 64, 4, fields=["obs"]),
        "flashbax": partial(jax_peers.flashbax_stacks, stream, 32),
    }


def _chunks(stream: Stream) -> Builders:
    return {
        OURS: partial(ours.chunks, stream, 32),
        "flashbax": partial(jax_peers.flashbax_chunks, stream, 32),
    }


def _reservoir(stream: Stream) -> Builders:
    return {
        OURS: partial(items.reservoir, stream, BATCH),
        f"{OURS}, uniform": partial(ours.compiled, stream, BATCH, view=Steps()),
    }


def _level_replay(stream: Stream) -> Builders:
    return {OURS: partial(items.pool, stream), "jaxued": partial(items.jaxued, stream)}


def _stacked_input(stream: Stream) -> Builders:
    stacked = dataclasses.replace(stream, stack=4)
    frames = Frames(4, stacked_input=True)
    return {
        OURS: partial(ours.compiled, stacked, 32, view=Transitions(), frames=frames),
        f"{OURS}, single frames": _stacks(stream)[OURS],
    }


def _planes(stream: Stream) -> Builders:
    return {name: _transitions(stream)[name] for name in (OURS, "flashbax item")}


def _extend(stream: Stream) -> Builders:
    return {
        OURS: partial(ours.extend, stream),
        "flashbax": partial(jax_peers.flashbax_extend, stream),
        "flashbax, envs merged": partial(jax_peers.flashbax_extend, stream.merged()),
    }


def _dqn(stream: Stream) -> Builders:
    return {
        OURS: partial(dqn.training, stream, dqn.our_buffer),
        "flashbax": partial(dqn.training, stream, jax_peers.FlashbaxForDqn),
    }


def _return_to_go(stream: Stream) -> Builders:
    plain = partial(ours.compiled, stream, BATCH, view=Transitions())
    return {OURS: partial(plain, return_to_go=0.99), f"{OURS} without it": plain}


def _python_loop(stream: Stream, prioritized: bool = False) -> Builders:
    priority = Priority() if prioritized else None
    builders: Builders = {
        OURS: partial(ours.stateful, stream, BATCH, view=Transitions(), priority=priority),
        "cpprb": partial(host_peers.cpprb, stream, BATCH, prioritized),
        "Tianshou": partial(host_peers.tianshou, stream, BATCH, prioritized),
        "TorchRL": partial(host_peers.torchrl, stream, BATCH, prioritized),
    }
    if not prioritized:
        builders["Stable-Baselines3"] = partial(host_peers.stable_baselines3, stream, BATCH)
    return builders


def _python_learner(stream: Stream) -> Builders:
    return {
        OURS: partial(ours.learning, stream, BATCH),
        f"{OURS}, separate calls": partial(ours.learning, stream, BATCH, one_call=False),
        "cpprb": partial(host_peers.cpprb_learning, stream, BATCH),
        "cpprb, packed rows": partial(host_peers.cpprb_learning, stream, BATCH, packed=True),
    }


def _python_prefetch(stream: Stream) -> Builders:
    return {
        OURS: partial(ours.stateful, stream, BATCH, view=Transitions(), prefetch=PREFETCH),
        "cpprb": partial(host_peers.cpprb, stream, BATCH),
        "Stable-Baselines3": partial(host_peers.stable_baselines3, stream, BATCH),
    }


def _python_learner_prefetch(stream: Stream) -> Builders:
    return {
        OURS: partial(ours.learning, stream, BATCH, one_call=False, prefetch=PREFETCH),
        "cpprb, packed rows": partial(host_peers.cpprb_learning, stream, BATCH, packed=True),
    }


def _python_tape(stream: Stream) -> Builders:
    return {
        OURS: partial(ours.stateful, stream, 1, view=Tape(1000)),
        "NumPy": partial(host_peers.numpy_tape, stream, 1000),
    }


def _python_stacks(stream: Stream) -> Builders:
    return {
        OURS: partial(ours.stateful, stream, 32, view=Transitions(), frames=Frames(4)),
        "Tianshou": partial(host_peers.tianshou, stream, 32, stack=4),
    }


_IMAGES, _SHORT_EPISODES = Stream(size=100_000, image=(84, 84), steps=200), Stream(episode=50)
_python_prioritized = partial(_python_loop, prioritized=True)

ROWS = {
    "transitions, 1 env": Row(_transitions, Stream(1)),
    "transitions, 64 envs": Row(_transitions),
    "transitions, 1,024 envs": Row(_transitions, Stream(1024)),
    # Half of the envs add at each step, so this holds 1M steps when the timing starts.
    "transitions, unequal envs": Row(
        _unequal, UnequalStream(size=2_256_000, steps=200, wraps=False)
    ),
    "4,096 envs, batch of 32,768": Row(
        partial(_transitions, batch_size=32768), Stream(4096, floats=100, steps=20)
    ),
    "3-step transitions": Row(_n_step),
    "windows inside episodes": Row(partial(_windows, Windows(64))),
    "windows across episodes": Row(partial(_windows, Windows(64, episodes="cross"))),
    "prioritized": Row(partial(_prioritized, 1)),
    "prioritized 3-step": Row(partial(_prioritized, 3)),
    "weighted": Row(_weighted),
    "recent": Row(partial(_beside_uniform, Recent(half_life=1000))),
    "without replacement": Row(partial(_beside_uniform, Uniform(replace=False))),
    "queue": Row(_queue, Stream(BATCH)),
    "tape": Row(_tape, _SHORT_EPISODES),
    "frame stacks": Row(_stacks, _IMAGES),
    "stacked input": Row(_stacked_input, _IMAGES),
    "boolean planes": Row(_planes, Stream(size=100_000, planes=True, steps=200)),
    "chunks": Row(_chunks, Stream(8, 20_000, image=(96, 96, 3), steps=50)),
    "reservoir": Row(_reservoir),
    "level replay": Row(_level_replay, Stream(32, 4000, steps=5)),
    "extend": Row(_extend),
    "DQN example": Row(_dqn, Stream(16, 200_000)),
    "Python loop with a learner, 1 env": Row(_python_learner, Stream(1)),
    "Python loop with a learner, 64 envs": Row(_python_learner),
    "Python loop with a learner and prefetch, 1 env": Row(_python_learner_prefetch, Stream(1)),
    "Python loop with a learner and prefetch, 64 envs": Row(_python_learner_prefetch),
    "Python loop, 1 env": Row(_python_loop, Stream(1)),
    "Python loop, 64 envs": Row(_python_loop),
    "Python loop with prefetch, 1 env": Row(_python_prefetch, Stream(1)),
    "Python loop with prefetch, 64 envs": Row(_python_prefetch),
    "Python loop, prioritized, 1 env": Row(_python_prioritized, Stream(1)),
    "Python loop, prioritized, 64 envs": Row(_python_prioritized),
    "Python loop, tape": Row(_python_tape, _SHORT_EPISODES),
    "Python loop, frame stacks": Row(_python_stacks, _IMAGES),
} | {
    f"return-to-go, {num_envs:,} envs, episodes of {episode:,}": Row(
        _return_to_go, Stream(num_envs, episode=episode)
    )
    for num_envs, episode in ((64, 100), (64, 1000), (1024, 100))
}


CAPACITIES = (10**4, 10**5, 10**6, 10**7)


def _capacities(batch_size: int, stream: Stream, **options: Any) -> Builders:
    """Ratios refer to the smallest store."""
    return {
        OURS if size == CAPACITIES[0] else f"{OURS}, {size:,}": partial(
            ours.compiled, dataclasses.replace(stream, size=size), batch_size, **options
        )
        for size in CAPACITIES
    }


CAPACITY_ROWS = {
    name: Row(work, _SHORT_EPISODES)
    for name, work in {
        "Steps": partial(_capacities, BATCH, view=Steps()),
        "Transitions(3)": partial(_capacities, BATCH, view=Transitions(3)),
        "Windows(16)": partial(_capacities, 32, view=Windows(16)),
        "Episodes(50)": partial(_capacities, 16, view=Episodes(50)),
        "Tape(1000)": partial(_capacities, 1, view=Tape(1000)),
        "priority": partial(_capacities, BATCH, view=Transitions(), priority=Priority()),
        "Weighted": partial(_capacities, BATCH, view=Transitions(), sampler=_BY_REWARD),
        "replace=False": partial(_capacities, BATCH, sampler=Uniform(replace=False)),
        "trim of a step": partial(_capacities, BATCH, trim=1, priority=Priority()),
        "trim of none": partial(_capacities, BATCH, trim=0, priority=Priority()),
        "frames": partial(_capacities, BATCH, view=Transitions(), frames=Frames(4)),
        "return_to_go": partial(_capacities, BATCH, view=Steps(), return_to_go=0.99),
    }.items()
}


def chosen(names: Collection[str], parts: Sequence[str]) -> list[str]:
    """The names that are among `parts`, or have a part that is no name itself."""
    pieces = [part for part in parts or [""] if part not in names]
    return [name for name in names if name in parts or any(piece in name for piece in pieces)]
