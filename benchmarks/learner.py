"""The learner that Python loops share: a linear critic, with one gradient step at each add."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.data import Fields, Stream
from benchmarks.timing import Runner, looped

OUTPUTS = 8


def update(weights: jax.Array, batch: Fields) -> jax.Array:
    """One step of Q-learning. It reads every field, so that no buffer can leave one out."""
    reward, terminated = batch["reward"].ravel(), batch["terminated"].ravel()
    target = reward + jnp.where(terminated, 0, 0.99) * (batch["next_obs"] @ weights).max(-1)
    chosen = jax.nn.one_hot(batch["action"].argmax(-1), OUTPUTS)

    def loss(weights: jax.Array) -> jax.Array:
        return jnp.mean(((batch["obs"] @ weights * chosen).sum(-1) - target) ** 2)

    return weights - 1e-3 * jax.grad(loss)(weights)


def learning(
    stream: Stream, step: Callable[[jax.Array, Fields], jax.Array], sample: Callable[[], Any]
) -> Runner:
    """Runs `weights = step(weights, fields)`, and waits for them each time, as an actor must.

    The weights are checked, beside one more batch from `sample`.
    """
    weights = jnp.zeros((stream.floats, OUTPUTS))

    def one(fields: Fields) -> None:
        nonlocal weights
        weights = step(weights, fields).block_until_ready()

    return looped(stream, one, as_batch=lambda _: (sample(), weights / abs(weights).max()))
