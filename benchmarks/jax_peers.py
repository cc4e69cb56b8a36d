"""flashbax and Brax. Each function imports its package, so a missing one skips only itself."""

import contextlib
import io
import types

import jax
import jax.numpy as jnp

from benchmarks.ours import bulk
from benchmarks.timing import Loop
from jaxreplay import _xla


def _flashbax(make, stream, pick=dict, shape=dict):
    import flashbax

    with contextlib.redirect_stdout(io.StringIO()):
        buffer = make(flashbax)

    def add(state, step):
        return buffer.add(state, shape(pick(step)))

    return buffer, add, lambda: buffer.init(pick(stream.example))


def _add_then_sample(buffer, add, init, stream, finish=lambda batch: batch, steps=1000):
    def body(state, step, key):
        state = add(state, step)
        return state, finish(buffer.sample(state, key).experience)

    return Loop(stream, init, add, body, steps)


def _without_next_obs(step):
    return {name: x for name, x in step.items() if name != "next_obs"}


def _with_time_axis(step):
    return jax.tree.map(lambda x: x[:, None], step)


def _trajectory(num_envs, env_capacity, batch_size, length):
    return lambda flashbax: flashbax.make_trajectory_buffer(
        num_envs, batch_size, length, 1, length, max_length_time_axis=env_capacity
    )


def flashbax_item(stream, batch_size, steps=1000):
    def make(flashbax):
        return flashbax.make_item_buffer(stream.capacity, 1, batch_size, add_batches=True)

    return _add_then_sample(*_flashbax(make, stream), stream, steps=steps)


def flashbax_flat(stream, batch_size):
    """It stores each observation once, and so loses an episode's final one."""

    def make(flashbax):
        return flashbax.make_flat_buffer(
            stream.capacity, 2 * stream.num_envs, batch_size, add_batch_size=stream.num_envs
        )

    def finish(pair):
        return pair.first, pair.second["obs"]

    return _add_then_sample(*_flashbax(make, stream, _without_next_obs), stream, finish)


def n_step(run, gamma=0.99):
    """Folds `[B, n]` steps into transitions that stop at an episode's end."""
    ends = run["terminated"] | run.get("truncated", False)
    reward, discount, going, last = 0.0, 1.0, True, 0
    for k in range(ends.shape[1]):
        reward += jnp.where(going, discount * run["reward"][:, k], 0)
        discount *= jnp.where(going, gamma * ~run["terminated"][:, k], 1)
        last = jnp.where(going, k, last)
        going &= ~ends[:, k]
    next_obs = run["next_obs"][jnp.arange(len(ends)), last]
    first = {name: run[name][:, 0] for name in ("obs", "action")}
    return first | {"reward": reward, "discount": discount, "next_obs": next_obs}


def flashbax_windows(stream, batch_size, length, finish=lambda batch: batch, pick=dict, steps=1000):
    make = _trajectory(stream.num_envs, stream.length, batch_size, length)
    return _add_then_sample(*_flashbax(make, stream, pick, _with_time_axis), stream, finish, steps)


def flashbax_stacks(stream, batch_size, steps):
    """Windows of five frames, which ignore episode starts."""

    def finish(run):
        stacks = {"obs": run["obs"][:, :4], "next_obs": run["obs"][:, 1:]}
        return {name: x[:, 3] for name, x in run.items()} | stacks

    return flashbax_windows(stream, batch_size, 5, finish, _without_next_obs, steps)


def flashbax_prioritised(stream, batch_size, length=None, platform=None):
    """Items, or with `length` n-step transitions. Its tree has a form of its own for CPUs."""
    device = "cpu" if (platform or jax.default_backend()) == "cpu" else "gpu"

    def make(flashbax):
        if length is None:
            return flashbax.make_prioritised_item_buffer(
                stream.capacity, 1, batch_size, add_batches=True, device=device
            )
        return flashbax.make_prioritised_trajectory_buffer(
            stream.num_envs,
            batch_size,
            length,
            1,
            length,
            max_length_time_axis=stream.length,
            device=device,
        )

    buffer, add, init = _flashbax(make, stream, shape=_with_time_axis if length else dict)

    def body(state, step, key):
        state = add(state, step)
        batch = buffer.sample(state, key)
        data = n_step(batch.experience) if length else batch.experience
        # Unless its update follows the read of the probabilities, it copies its tree at each step.
        probabilities = jax.lax.optimization_barrier(batch.probabilities)
        indices, weight = _xla.after(batch.indices, probabilities), probabilities**-0.4
        return buffer.set_priorities(state, indices, data["reward"]), (data, weight / weight.max())

    return Loop(stream, init, add, body)


def flashbax_extend(stream):
    """It is given the steps env-major, as it stores them."""
    import flashbax

    buffer = _trajectory(stream.num_envs, stream.length, 1, 1)(flashbax)
    steps = jax.tree.map(lambda x: jnp.asarray(x.swapaxes(0, 1)), stream.whole())
    return bulk(jax.tree.map(jnp.copy, buffer.init(stream.example)), buffer.add, steps)


def brax_queue(stream, batch_size, steps=1000):
    """A full queue rolls all its data at each insert, so it is kept one run short of full."""
    from brax.training.replay_buffers import UniformSamplingQueue

    queue = UniformSamplingQueue(stream.capacity, stream.example, batch_size)
    state = queue.init(jax.random.PRNGKey(0))

    def rewind(state):
        return state.replace(insert_position=jnp.int32(stream.capacity - steps * stream.num_envs))

    def body(state, step, key):
        return queue.sample_internal(queue.insert_internal(state, step))

    return Loop(
        stream, lambda: state.replace(data=state.data + 1), None, body, steps, rewind=rewind
    )


class FlashbaxForDqn:
    """The three methods that the DQN example calls, on flashbax's trajectory buffer."""

    def __init__(self, capacity, num_envs, batch_size):
        import flashbax

        self._buffer = _trajectory(num_envs, capacity // num_envs, batch_size, 5)(flashbax)

    @staticmethod
    def _fields(step):
        return {name: x for name, x in step._asdict().items() if x is not None}

    def init(self, example):
        return self._buffer.init(jax.tree.map(jnp.zeros_like, self._fields(example)))

    def add(self, state, step):
        return self._buffer.add(state, _with_time_axis(self._fields(step)))

    def sample(self, state, key, batch_size):
        batch = n_step(self._buffer.sample(state, key).experience)
        return types.SimpleNamespace(data=types.SimpleNamespace(**batch))
