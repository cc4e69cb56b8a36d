"""What goes into a buffer, and how a stored step is named."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

PyTree = Any


class Step(NamedTuple):
    """One step of experience: `action` was taken at `obs`, and led to `reward` and `next_obs`.

    `None` means not recorded. Shapes below are for one step of one env; `Buffer.add` takes them
    behind an env axis.

    Attributes:
        obs: Any pytree of arrays.
        action: Any pytree of arrays.
        reward: A scalar, or an array for several agents or objectives. Stored as floats.
        terminated: `[]`. The episode reached a final state: do not bootstrap.
        truncated: `[]`. The episode was stopped, as by a time limit: do bootstrap.
        next_obs: Like `obs`. At an episode's end, its true final observation.
        first: `[]`. This step opens an episode, and truncates the one before if that is still open.
        continuation: The env's own discount, without gamma. Broadcasts against `reward`.
        extras: Any pytree of arrays.

    Examples:
        >>> Step(obs=0.5, action=1, reward=0.0).replace(reward=1.0).reward
        1.0
    """

    obs: PyTree
    action: PyTree = None
    reward: Any = None
    terminated: Any = None
    truncated: Any = None
    next_obs: PyTree = None
    first: Any = None
    continuation: Any = None
    extras: PyTree = None

    def replace(self, **fields: Any) -> "Step":
        """Returns a copy with the given fields changed."""
        return self._replace(**fields)


class Transition(NamedTuple):
    """Up to `n_step` steps folded into one. The TD target is `reward + discount * V(next_obs)`.

    Attributes:
        obs: `[B, ...]`, of the first step.
        action: `[B, ...]`, of the first step.
        reward: `[B, ...]`, the discounted sum over the steps.
        discount: `[B]`, or shaped like the continuation. Includes gamma; 0 after a termination.
        next_obs: `[B, ...]`, of the last step.
        terminated: `[B]`, of the last step.
        truncated: `[B]`, of the last step.
        steps: `[B]`, how many steps were folded.
        extras: `[B, ...]`, of the first step.

    Examples:
        >>> from jaxreplay import Buffer, Transitions
        >>> buffer = Buffer(8, view=Transitions(gamma=0.5))
        >>> step = Step(obs=0.0, reward=1.0, next_obs=4.0)
        >>> state = buffer.add(buffer.init(step), step)
        >>> data = buffer.sample(state, jax.random.key(0), 1).data
        >>> (data.reward + data.discount * data.next_obs).tolist()
        [3.0]
    """

    obs: PyTree
    action: PyTree
    reward: jax.Array
    discount: jax.Array
    next_obs: PyTree
    terminated: jax.Array
    truncated: jax.Array
    steps: jax.Array
    extras: PyTree = None

    def replace(self, **fields: Any) -> "Transition":
        """Returns a copy with the given fields changed."""
        return self._replace(**fields)


class StepId(NamedTuple):
    """Identifies steps permanently: once a step is evicted, its id is stale and is never reused.

    Attributes:
        env: int32, of any shape. -1 makes the id invalid, as on padding.
        step: uint32, of the same shape. How many steps that env added before, modulo 2**32.

    Examples:
        >>> from jaxreplay import Buffer
        >>> buffer = Buffer(8)
        >>> state = buffer.extend(buffer.init(0), [10, 11, 12])
        >>> buffer.read(state, StepId(env=[0], step=[2])).data.tolist()
        [12]
    """

    env: Any
    step: Any


def moved(id: StepId, offset: Any) -> StepId:
    """The ids `offset` steps later in the same env, whether or not those are stored."""
    step = id.step + jnp.asarray(offset, jnp.int32).astype(jnp.uint32)
    return StepId(jnp.broadcast_to(id.env, step.shape), step)


def around(id: StepId, offset: jax.Array) -> StepId:
    """Like `moved`, for several offsets from each id, on a last axis."""
    return moved(StepId(id.env[..., None], id.step[..., None]), offset)


def run_from(id: StepId, length: int) -> StepId:
    """`[..., length]` consecutive ids that start at `id`."""
    return around(id, jax.lax.broadcasted_iota(jnp.int32, (*id.step.shape, length), id.step.ndim))


def valid_where(mask: jax.Array, id: StepId) -> StepId:
    """Keeps the ids where `mask` holds, and makes the others invalid."""
    return StepId(jnp.where(mask, id.env, -1), jnp.where(mask, id.step, 0))
