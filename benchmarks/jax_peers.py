"""flashbax and Brax. Each function imports its package, so a missing one skips only itself."""

import dataclasses
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import checks
from benchmarks.data import Fields, Stream
from benchmarks.dqn import N_STEP
from benchmarks.timing import Loop, Runner, donated, store_arrays
from jaxreplay import Step

Edit = Callable[[Any], Any]

_IGNORES_ENDS = "ignores episode ends"


def _same(x: Any) -> Any:
    return x


def _without_next_obs(step: Fields) -> Fields:
    return {name: x for name, x in step.items() if name != "next_obs"}


def _with_time_axis(step: Fields) -> Fields:
    return jax.tree.map(lambda x: x[:, None], step)


def _flashbax(
    buffer: Any, stream: Stream, pick: Edit = _same, shape: Edit = _same, finish: Edit = _same
) -> Loop:
    """Add and sample. `pick` chooses a step's fields, and `shape` gives them the axes for `add`."""
    example = pick(stream.example)

    def add(state: Any, step: Fields) -> Any:
        return buffer.add(state, shape(pick(step)))

    def body(state: Any, step: Fields, key: jax.Array) -> tuple[Any, Any]:
        state = add(state, step)
        return state, finish(buffer.sample(state, key).experience)

    return Loop(stream, lambda: buffer.init(example), add, body)


def _trajectory(stream: Stream, batch_size: int, length: int) -> Any:
    import flashbax

    return flashbax.make_trajectory_buffer(
        stream.num_envs, batch_size, length, 1, length, max_length_time_axis=stream.length
    )


def flashbax_item(stream: Stream, batch_size: int) -> Loop:
    import flashbax

    buffer = flashbax.make_item_buffer(stream.capacity, 1, batch_size, add_batches=True)
    return _flashbax(buffer, stream)


def flashbax_flat(stream: Stream, batch_size: int) -> Loop:
    import flashbax

    buffer = flashbax.make_flat_buffer(
        stream.capacity, 2 * stream.num_envs, batch_size, add_batch_size=stream.num_envs
    )
    loop = _flashbax(buffer, stream, _without_next_obs, finish=lambda x: (x.first, x.second["obs"]))
    return dataclasses.replace(loop, note="loses an episode's final observation")


def n_step(run: Fields, gamma: float = 0.99) -> Fields:
    """Folds `[B, n]` steps into transitions that stop at an episode's end."""
    ends = run["terminated"] | run.get("truncated", False)
    start: tuple[Any, ...] = 0.0, 1.0, True, 0
    reward, discount, going, last = start
    for k in range(ends.shape[1]):
        reward += jnp.where(going, discount * run["reward"][:, k], 0)
        discount *= jnp.where(going, gamma * ~run["terminated"][:, k], 1)
        last = jnp.where(going, k, last)
        going &= ~ends[:, k]
    next_obs = run["next_obs"][jnp.arange(len(ends)), last]
    first = {name: run[name][:, 0] for name in ("obs", "action")}
    return first | {"reward": reward, "discount": discount, "next_obs": next_obs}


def flashbax_n_step(stream: Stream, batch_size: int, length: int) -> Loop:
    buffer = _trajectory(stream, batch_size, length)
    return _flashbax(buffer, stream, shape=_with_time_axis, finish=n_step)


def flashbax_windows(stream: Stream, batch_size: int, length: int) -> Loop:
    loop = _flashbax(_trajectory(stream, batch_size, length), stream, shape=_with_time_axis)
    return dataclasses.replace(loop, note=_IGNORES_ENDS)


def flashbax_chunks(stream: Stream, batch_size: int) -> Loop:
    """Two observations and 16 actions, from a window of 17 steps."""

    def finish(run: Fields) -> Fields:
        return {"obs": run["obs"][:, :2], "action": run["action"][:, 1:]}

    buffer = _trajectory(stream, batch_size, 17)
    loop = _flashbax(buffer, stream, _without_next_obs, _with_time_axis, finish)
    return dataclasses.replace(loop, note=_IGNORES_ENDS, check=lambda x: checks.chunks(stream, x))


def flashbax_stacks(stream: Stream, batch_size: int) -> Loop:
    """Two stacks of four frames, from a window of five."""

    def finish(run: Fields) -> Fields:
        stacks = {"obs": run["obs"][:, :4], "next_obs": run["obs"][:, 1:]}
        return {name: x[:, 3] for name, x in run.items()} | stacks

    buffer = _trajectory(stream, batch_size, 5)
    loop = _flashbax(buffer, stream, _without_next_obs, _with_time_axis, finish)
    return dataclasses.replace(loop, note=_IGNORES_ENDS)


def flashbax_prioritized(
    stream: Stream,
    batch_size: int,
    length: int = 1,
    *,
    ordered: bool = True,
    platform: str | None = None,
) -> Loop:
    """Items, or n-step transitions. Its tree has a form of its own for CPUs.

    Unless the update is `ordered` after the read of the probabilities, XLA copies the tree. The
    weights cannot give that order: they are infinite where flashbax has drawn an empty slot.
    """
    import flashbax

    device = platform or jax.default_backend()  # "cpu", "gpu" or "tpu", as flashbax names them.
    if length == 1:
        buffer = flashbax.make_prioritised_item_buffer(
            stream.capacity, 1, batch_size, add_batches=True, device=device
        )
    else:
        sizes = stream.num_envs, batch_size, length, 1, length
        buffer = flashbax.make_prioritised_trajectory_buffer(
            *sizes, max_length_time_axis=stream.length, device=device
        )
    shape, finish = (_same, _same) if length == 1 else (_with_time_axis, n_step)

    def body(state: Any, step: Fields, key: jax.Array) -> tuple[Any, Any]:
        state = buffer.add(state, shape(step))
        batch = buffer.sample(state, key)
        data, chance = finish(batch.experience), batch.probabilities
        weight = jnp.where(chance > 0, chance**-0.4, 0)
        weight /= weight.max()
        priorities = data["reward"] + 0 * chance if ordered else data["reward"]
        return buffer.set_priorities(state, batch.indices, priorities), (data, weight)

    return dataclasses.replace(_flashbax(buffer, stream, shape=shape), body=body)


def flashbax_queue(stream: Stream, *, merged: bool = False) -> Loop:
    """Add, and take as many steps. If `merged`, all envs' steps follow each other in one row."""
    import flashbax

    rows, run = (1, stream.num_envs) if merged else (stream.num_envs, 1)
    queue = flashbax.make_trajectory_queue(stream.capacity // rows, rows, run, run)

    def body(state: Any, step: Fields, key: jax.Array | None = None) -> tuple[Any, Any]:
        steps = {name: x.reshape(rows, run, *x.shape[1:]) for name, x in step.items()}
        return queue.sample(queue.add(state, steps))

    return Loop(stream, lambda: queue.init(stream.example), lambda *x: body(*x)[0], body)


def flashbax_extend(stream: Stream) -> Runner:
    """It is given time-major steps. Given them env-major, as it asks, XLA would copy them all."""
    buffer = _trajectory(stream, 256, 1)

    def extend(state: Any, steps: Fields) -> Any:
        return buffer.add(state, {name: x.swapaxes(0, 1) for name, x in steps.items()})

    state, steps = jax.jit(buffer.init)(stream.example), jax.device_put(stream.whole())

    def check(state: Any) -> None:
        checks.batch(stream, buffer.sample(state, jax.random.key(0)).experience)

    return donated(extend, state, steps, steps=1, store=store_arrays(state, stream), check=check)


def brax_queue(stream: Stream, batch_size: int) -> Loop:
    """A full queue rolls all its data at each insert, so it is kept one run short of full."""
    from brax.training.replay_buffers import UniformSamplingQueue

    queue = UniformSamplingQueue(stream.capacity, stream.example, batch_size)

    def init() -> Any:
        state = queue.init(jax.random.PRNGKey(0))
        return queue.insert_internal(state, jax.tree.map(np.concatenate, stream.whole()))

    def rewind(state: Any) -> Any:
        held = stream.capacity - stream.steps * stream.num_envs
        return state.replace(insert_position=jnp.int32(held))

    def body(state: Any, step: Fields, key: jax.Array) -> tuple[Any, Any]:
        return queue.sample_internal(queue.insert_internal(state, step))

    note = "kept short of full, since only a full queue copies"
    return Loop(stream, init, None, body, rewind=rewind, note=note)


class FlashbaxForDqn:
    """The three methods that the DQN example calls, on flashbax's trajectory buffer."""

    def __init__(self, stream: Stream, batch_size: int) -> None:
        self._buffer = _trajectory(stream, batch_size, N_STEP)

    @staticmethod
    def _fields(step: Step) -> Fields:
        return {name: x for name, x in step._asdict().items() if x is not None}

    def init(self, example: Step) -> Any:
        return self._buffer.init(jax.tree.map(jnp.zeros_like, self._fields(example)))

    def add(self, state: Any, step: Step) -> Any:
        return self._buffer.add(state, _with_time_axis(self._fields(step)))

    def sample(self, state: Any, key: jax.Array, batch_size: int) -> Any:
        def draw() -> Fields:
            return self._buffer.sample(state, key).experience

        def zeros() -> Fields:
            return jax.tree.map(jnp.zeros_like, jax.eval_shape(draw))

        # Outside a `cond`, XLA's CPU backend fuses the add into the gather and copies the flags.
        on_cpu = jax.default_backend() == "cpu"
        run = jax.lax.cond(self._buffer.can_sample(state), draw, zeros) if on_cpu else draw()
        return types.SimpleNamespace(data=types.SimpleNamespace(**n_step(run)))
