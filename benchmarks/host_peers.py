"""Buffers that run in a Python loop. Each function imports its own package."""

import itertools
from typing import Any

import jax
import numpy as np

from benchmarks import learner
from benchmarks.data import Fields, Stream
from benchmarks.timing import Runner, looped

_PRIORITY = {"alpha": 0.6, "beta": 0.4}


def _flat(stream: Stream) -> Fields:
    """`[capacity, ...]` arrays that fill a store, one env after another."""
    return {name: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]) for name, x in stream.whole().items()}


def _full_cpprb(steps: Fields, prioritized: bool = False) -> Any:
    import cpprb

    fields = {name: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for name, x in steps.items()}
    kind = cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer
    buffer = kind(len(next(iter(steps.values()))), fields)
    buffer.add(**steps)
    return buffer


def cpprb(stream: Stream, batch_size: int, prioritized: bool = False) -> Runner:
    buffer = _full_cpprb(_flat(stream), prioritized)

    def step(fields: Fields) -> Any:
        buffer.add(**fields)
        batch = buffer.sample(batch_size)
        if prioritized:
            buffer.update_priorities(batch["indexes"], batch["reward"][:, 0])
        return batch

    return looped(stream, step)


def cpprb_learning(stream: Stream, batch_size: int, *, packed: bool = False) -> Runner:
    """If `packed`, a step is one row of floats, so that the learner's call gets one array."""
    names = list(stream.example)
    cuts = np.cumsum([x.size for x in stream.example.values()])[:-1]

    def pack(steps: Fields) -> Fields:
        return {"row": np.column_stack(list(steps.values()))} if packed else steps

    def unpack(batch: Fields) -> Fields:
        if not packed:
            return batch
        return dict(zip(names, jax.numpy.split(batch["row"], cuts, 1), strict=True))

    update = jax.jit(lambda weights, batch: learner.update(weights, unpack(batch)))

    buffer = _full_cpprb(pack(_flat(stream)))

    def step(weights: jax.Array, fields: Fields) -> jax.Array:
        buffer.add(**pack(fields))
        return update(weights, buffer.sample(batch_size))

    return learner.learning(stream, step, lambda: unpack(buffer.sample(batch_size)))


def stable_baselines3(stream: Stream, batch_size: int) -> Runner:
    from gymnasium.spaces import Box
    from stable_baselines3.common.buffers import ReplayBuffer

    obs, action = (Box(0, 1, stream.example[name].shape) for name in ("obs", "action"))
    buffer = ReplayBuffer(
        stream.capacity, obs, action, "cpu", stream.num_envs, handle_timeout_termination=False
    )
    # It has no bulk add, and a million single ones are slow.
    whole, buffer.full = stream.whole(), True
    buffer.observations[:], buffer.next_observations[:] = whole["obs"], whole["next_obs"]
    buffer.actions[:], buffer.rewards[:] = whole["action"], whole["reward"]
    buffer.dones[:] = whole["terminated"]

    def step(s: Fields) -> Any:
        buffer.add(s["obs"], s["next_obs"], s["action"], s["reward"], s["terminated"], [])
        return buffer.sample(batch_size)

    return looped(stream, step)


def torchrl(stream: Stream, batch_size: int, prioritized: bool = False) -> Runner:
    import torch
    from tensordict import TensorDict
    from torchrl import data

    torch.set_num_threads(1)  # At these sizes more threads only cost time.

    def tensors(steps: Fields) -> Any:
        steps = {name: torch.from_numpy(x) for name, x in steps.items()}
        return TensorDict(steps, [len(steps["reward"])])

    options = {"storage": data.LazyTensorStorage(stream.capacity), "batch_size": batch_size}
    if prioritized:
        buffer = data.PrioritizedReplayBuffer(**_PRIORITY, **options)
    else:
        buffer = data.ReplayBuffer(**options)
    buffer.extend(tensors(_flat(stream)))

    def step(fields: Fields) -> Any:
        buffer.extend(tensors(fields))
        batch, info = buffer.sample(return_info=True)
        if prioritized:
            buffer.update_priority(info["index"], batch["reward"])
        return batch

    return looped(stream, step, as_batch=lambda batch: batch.to_dict())


def tianshou(stream: Stream, batch_size: int, prioritized: bool = False, stack: int = 1) -> Runner:
    from tianshou import data

    names = {"obs": "obs", "act": "action", "rew": "reward", "terminated": "terminated"}
    names |= {"obs_next": "next_obs"} if stack == 1 else {}

    def batch(steps: Fields) -> Any:
        fields = {theirs: steps[name] for theirs, name in names.items()}
        return data.Batch(fields, truncated=np.zeros_like(steps["terminated"]))

    options: dict[str, Any] = {"stack_num": stack, "ignore_obs_next": stack > 1}
    options |= _PRIORITY if prioritized else {}
    if single := stream.num_envs == 1:
        kind = data.PrioritizedReplayBuffer if prioritized else data.ReplayBuffer
        buffer = kind(stream.capacity, **options)
    else:
        kind = data.PrioritizedVectorReplayBuffer if prioritized else data.VectorReplayBuffer
        buffer = kind(stream.capacity, stream.num_envs, **options)

    # Adding a million steps takes a minute, so it is filled as its own `from_data` fills one.
    whole = batch(_flat(stream))
    whole.done = whole.terminated.copy()
    buffer.set_batch(whole)
    for part in [buffer] if single else buffer.buffers:
        part._size = part.maxsize
    if prioritized:
        buffer.init_weight(np.arange(stream.capacity))

    def step(fields: Fields) -> Any:
        buffer.add(batch(fields), buffer_ids=[0] if single else None)
        drawn, index = buffer.sample(batch_size)
        if prioritized:
            buffer.update_weight(index, drawn.rew)
        return drawn

    step(next(stream.on_host()))
    if len(buffer) != stream.capacity:
        raise RuntimeError("This version of Tianshou was not filled.")
    return looped(stream, step, as_batch=lambda drawn: {name: drawn[name] for name in names})


def numpy_tape(stream: Stream, length: int) -> Runner:
    """Env-major arrays, and a list of episodes."""
    store = {name: np.ascontiguousarray(x.swapaxes(0, 1)) for name, x in stream.whole().items()}
    episodes = []
    for env, ends in enumerate(store["terminated"]):
        stops = (np.flatnonzero(ends) + 1).tolist()
        episodes += [(env, slice(a, b)) for a, b in itertools.pairwise(stops)]
    rng, slots = np.random.default_rng(0), itertools.cycle(range(stream.length))

    def step(fields: Fields) -> Fields:
        slot = next(slots)
        for name, x in fields.items():
            store[name][:, slot] = x
        drawn, total = [], 0
        while total < length:
            drawn.append(episodes[rng.integers(len(episodes))])
            total += drawn[-1][1].stop - drawn[-1][1].start
        return {name: np.concatenate([x[at] for at in drawn])[:length] for name, x in store.items()}

    runner = looped(stream, step)
    runner.note = "does not keep its list of episodes up to date"
    return runner
