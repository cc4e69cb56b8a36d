"""Test data and assertions for your own tests. The assertions need chex.

A state stores floats as bits, so chex's float assertions see only integers in it. These read the
stored steps first.
"""

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay import Buffer, Sample, ShardedBuffer, State, Step, _arguments
from jaxreplay._step import PyTree
from jaxreplay._xla import is_key

__all__ = ["assert_contents_close", "assert_contents_finite", "rollout"]

_ENDS = ("terminated", "truncated", "open")


def rollout(
    episodes: Sequence[Sequence[tuple[int, str]]], *, example: PyTree = None
) -> tuple[PyTree, np.ndarray]:
    """Makes steps whose values say where they came from, as arguments for `extend`.

    Each step has the number `10_000 * env + 100 * episode + timestep`. If an env has over 100
    episodes, or one of 100 steps or more, the factors grow by powers of 10. The number fills every
    leaf of `obs`, `action`, `reward` and `extras`, and `next_obs` has the next number. Narrow
    dtypes wrap or round it.

    Args:
        episodes: For each env, a list of `(length, end)`. An `end` is `"terminated"`,
            `"truncated"` or, for the env's last episode, `"open"`.
        example: Gives the fields, shapes and dtypes, as for `Buffer.init`. By default `obs`,
            `reward` and `next_obs` are scalar floats, and `action` is an integer.

    Returns:
        The steps as `[T, E, ...]`, and a `[T, E]` mask that is false after an env's last step.

    Examples:
        >>> steps, mask = rollout([[(2, "terminated"), (1, "open")], [(2, "truncated")]])
        >>> steps.action.T.tolist(), mask[:, 1].tolist()
        ([[0, 1, 100], [10000, 10001, 0]], [True, True, False])
    """
    envs = _checked(episodes)
    example = Step(0.0, 0, 0.0, next_obs=0.0) if example is None else example
    example = jax.eval_shape(Buffer(1).init, example).example
    per_episode = 10 ** max(2, len(str(max(length for env in envs for length, _ in env))))
    per_env = per_episode * 10 ** max(2, len(str(max(map(len, envs)) - 1)))

    shape = max(sum(length for length, _ in env) for env in envs), len(envs)
    number, mask = np.zeros(shape, np.int64), np.zeros(shape, bool)
    ends = {end: np.zeros(shape, bool) for end in _ENDS}
    for env, its_episodes in enumerate(envs):
        stop = 0
        for episode, (length, end) in enumerate(its_episodes):
            start, stop = stop, stop + length
            number[start:stop, env] = per_env * env + per_episode * episode + np.arange(length)
            mask[start:stop, env] = ends[end][stop - 1, env] = True

    steps = _filled(example, number)
    if isinstance(example, Step):
        steps = steps.replace(
            terminated=ends["terminated"],
            truncated=ends["truncated"],
            next_obs=_filled(example.next_obs, number + mask),
            first=_filled(example.first, mask & (number % per_episode == 0)),
            continuation=_filled(example.continuation, mask),
        )
    return steps, mask


def _checked(episodes: Any) -> list[list[tuple[int, str]]]:
    try:
        envs = [[(length, end) for length, end in env] for env in episodes]
    except (TypeError, ValueError):
        envs = []
    if not any(envs):
        raise TypeError(
            "episodes must have a list of (length, end) for each env, as in "
            f'[[(3, "terminated"), (2, "open")]]; got {episodes!r}.'
        )
    for i, env in enumerate(envs):
        for j, (length, end) in enumerate(env):
            _arguments.integer(f"The length of episodes[{i}][{j}]", length)
            allowed = _ENDS if j == len(env) - 1 else _ENDS[:2]
            _arguments.choice(f"The end of episodes[{i}][{j}]", end, allowed)
    return envs


def _filled(example: PyTree, number: np.ndarray) -> PyTree:
    def leaf(like: Any) -> Any:
        x = np.multiply.outer(number, np.ones(like.shape, np.int64))
        if is_key(like):
            return jax.vmap(jax.random.key)(x.ravel()).reshape(x.shape)
        if jnp.issubdtype(like.dtype, jnp.floating):  # A cast would overflow to infinity.
            x = x % (float(jnp.finfo(like.dtype).max) + 1)
        return (x % 2 if like.dtype == bool else x).astype(like.dtype)

    return jax.tree.map(leaf, example)


def assert_contents_close(
    buffer: Buffer | ShardedBuffer, a: State, b: State, **tolerances: float
) -> None:
    """Asserts that two states hold the same steps, with the same returns and probabilities.

    Each env's steps are compared oldest first, and ids are not. Floats must be close, and other
    leaves equal. A failure names the leaf, the env and the step.

    Args:
        buffer: The buffer of both states.
        a: A state without a batch axis.
        b: Another.
        **tolerances: `rtol` and `atol` of `chex.assert_trees_all_close`.

    Examples:
        >>> buffer = Buffer(8)
        >>> a, b = (buffer.add(buffer.init(0.0), x) for x in (1.0, 1.001))
        >>> assert_contents_close(buffer, a, b, atol=0.01)
    """
    import chex

    if unknown := tolerances.keys() - {"rtol", "atol"}:
        raise TypeError(f"The tolerances are rtol and atol, but got {min(unknown)!r}.")
    first, second = buffer.contents(a), buffer.contents(b)
    sizes = [np.atleast_1d(np.sum(x.mask, 0)) for x in (first, second)]
    for env in np.flatnonzero(sizes[0] != sizes[1]):
        raise AssertionError(f"Env {env} has {sizes[0][env]} steps in a, but {sizes[1][env]} in b.")
    ours, theirs = _stored(first), _stored(second)
    for name in ours | theirs:
        kinds = [
            f"{x[name].dtype}{list(x[name].shape[1:])}" if name in x else "missing"
            for x in (ours, theirs)
        ]
        if kinds[0] != kinds[1]:
            raise AssertionError(f"{name} is {kinds[0]} in a, but {kinds[1]} in b.")
        check: Callable[..., None] = chex.assert_trees_all_equal
        if jnp.issubdtype(ours[name].dtype, jnp.inexact):
            check = functools.partial(chex.assert_trees_all_close, **tolerances)
        _assert_steps(check, f"{name} differs", first, ours[name], theirs[name])


def assert_contents_finite(buffer: Buffer | ShardedBuffer, state: State) -> None:
    """Asserts that no stored step has a NaN or an infinity.

    A failure names the leaf, the env and the step.

    Args:
        buffer: The buffer that made `state`.
        state: A state without a batch axis.

    Examples:
        >>> buffer = Buffer(8)
        >>> assert_contents_finite(buffer, buffer.add(buffer.init(Step(0.0)), Step(jnp.nan)))
        Traceback (most recent call last):
        AssertionError: obs is not finite in env 0 at step 0: nan
    """
    import chex

    contents = buffer.contents(state)
    for name, x in _stored(contents).items():
        if name == "return_to_go":  # A return is NaN until the episode has finished.
            x = np.where(np.isnan(x), np.zeros_like(x), x)
        if jnp.issubdtype(x.dtype, jnp.inexact):
            _assert_steps(chex.assert_tree_all_finite, f"{name} is not finite", contents, x)


def _stored(contents: Sample[Any]) -> dict[str, np.ndarray]:
    """Each leaf by its path, as `[N, ...]` without the padding."""
    leaves = {
        jax.tree_util.keystr(path, simple=True, separator="/") or "item": x
        for path, x in jax.tree.leaves_with_path(contents.data)
    }
    for name in ("timestep", "return_to_go", "probability"):
        leaves[f"the sample's {name}" if name in leaves else name] = getattr(contents, name)
    return {
        name: np.asarray(jax.random.key_data(x) if is_key(x) else x)[np.asarray(contents.mask)]
        for name, x in leaves.items()
        if x is not None
    }


def _assert_steps(
    check: Callable[..., None], problem: str, contents: Sample[Any], *leaves: np.ndarray
) -> None:
    """Runs a chex assertion, and finds the first step that fails it by bisection."""

    def fails(count: int) -> bool:
        try:
            check(*(x[:count] for x in leaves))
        except AssertionError:
            return True
        return False

    if fails(count := len(leaves[0])):
        row = bisect.bisect_left(range(1, count + 1), True, key=fails)
        env, step = (np.asarray(x)[np.asarray(contents.mask)][row] for x in contents.id)
        values = " and ".join(np.array2string(np.asarray(x[row]), threshold=16) for x in leaves)
        raise AssertionError(f"{problem} in env {env} at step {step}: {values}")
