"""The conformance check of a view or a sampler."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._arrays.indexing import align
from jaxreplay._buffer import Buffer
from jaxreplay._inplace.tools import assert_in_place
from jaxreplay._sample import Rows, map_ids
from jaxreplay._state import State
from jaxreplay._step import PyTree, Step, StepId
from jaxreplay._xla import is_key, to_numpy
from jaxreplay.custom import Reader, Rule, Sampler, View

_ENVS = 3
_DRAWS = 2**14


def check(
    part: View | Sampler,
    example: PyTree = None,
    *,
    steps_per_env: int = 32,
    target: str | jax.Device | None = None,
    **buffer_options: Any,
) -> None:
    """Fails if a view or a sampler breaks its contract. Call it from a test.

    It fills a small buffer with random episodes, in envs that are wrapped, half full and empty.

    - A view's rows must not depend on steps that the reader masks, nor change after its
      `lookahead`. The ids under their `mask` must be stored.
    - A sampler's chances must sum to 1, and be those with which it draws the rows that are not
      masked. Its state must be the same after `extend` as after single adds.
    - Both must give the same under `vmap`, and pass `assert_in_place`.

    Args:
        part: The view or sampler.
        example: As for `Buffer.init`; by default a `Step` with vector observations.
        steps_per_env: The capacity of each env. Episodes last a quarter of it on average.
        target: As for `assert_in_place`.
        **buffer_options: More arguments of `Buffer`, such as `frames=` or, for a sampler, `view=`.

    Raises:
        AssertionError: With the rule that is broken.

    Examples:
        >>> from jaxreplay import Uniform
        >>> check(Uniform(), example=0.0)
    """
    if not isinstance(part, View | Sampler):
        raise TypeError(f"part must be a view or a sampler, such as Steps(); got {part!r}.")
    obs = np.zeros(2, np.float32)
    example = Step(obs, 0, 0.0, False, False, obs) if example is None else example
    options: Any = buffer_options | {"view" if isinstance(part, View) else "sampler": part}
    buffer = Buffer(_ENVS * steps_per_env, _ENVS, **options)
    empty = buffer.init(example)
    key = jax.random.key(0)
    steps = _random_steps(empty.example, 3 * steps_per_env, steps_per_env)
    time = np.arange(3 * steps_per_env)[:, None]
    mask = time < np.array([len(time), steps_per_env // 2, 0])
    state = buffer.extend(empty, steps, mask)
    _require(part, buffer.can_sample(state), "has no anchor in the check. Raise steps_per_env")

    def train(buffer: Buffer, state: State, key: jax.Array) -> Any:
        state, batch = buffer.take(buffer.add(state, jax.tree.map(lambda x: x[0], steps)), key, 8)
        if "masses" in state.entries:
            state = buffer.update_priorities(state, batch.anchor, batch.probability)
        return state, batch

    both = jax.tree.map(lambda *x: jnp.stack(x), (state, key), (empty, key))
    together = jax.tree.map(
        lambda x: x[0], jax.jit(jax.vmap(functools.partial(train, buffer)))(*both)[1]
    )
    alone = jax.jit(functools.partial(train, buffer))(state, key)[1]
    _require(part, _same(together, alone), "gives other rows under vmap")
    large = Buffer(_ENVS * max(steps_per_env, 100_000), _ENVS, **options)
    assert_in_place(
        functools.partial(train, large), jax.eval_shape(large.init, example), key, target=target
    )

    if isinstance(part, View):
        _check_view(
            part,
            buffer,
            state,
            buffer.extend(empty, steps, time < np.array([len(time), steps_per_env // 4, 0])),
        )
    else:
        _check_sampler(part, buffer, state)
        added = jax.lax.scan(lambda s, x: (buffer.add(s, *x), None), empty, (steps, mask))[0]
        _require(
            part,
            _same(
                *([x.entries.get(name) for name in ("queue", "sampler")] for x in (added, state))
            ),
            "has another state after extend than after as many adds. In observe, "
            "the counts of a change may be above 1",
        )


def _require(part: Any, holds: Any, otherwise: str) -> None:
    if not holds:
        raise AssertionError(f"{part!r} {otherwise}.")


def _same(a: PyTree, b: PyTree, where: Any = ...) -> bool:
    def same(x: Any, y: Any) -> bool:
        x, y = (to_numpy(z)[where] for z in (x, y))
        return np.allclose(
            x.astype(complex), y.astype(complex), rtol=1e-4, atol=1e-5, equal_nan=True
        )

    return jax.tree.all(jax.tree.map(same, a, b))


def _random_steps(example: PyTree, length: int, steps_per_env: int) -> PyTree:
    rng = np.random.default_rng(0)

    def leaf(x: jax.ShapeDtypeStruct) -> Any:
        shape = (length + 1, _ENVS, *x.shape)
        if is_key(x):
            return jnp.zeros(shape, x.dtype)
        return rng.integers(2 if x.dtype == bool else 100, size=shape).astype(x.dtype)

    steps = jax.tree.map(leaf, example)
    if isinstance(steps, Step):
        terminated, truncated = rng.random((2, length + 1, _ENVS)) < 2 / steps_per_env
        steps = steps.replace(
            terminated=terminated,
            truncated=truncated,
            first=jax.tree.map(np.zeros_like, steps.first),
            continuation=jax.tree.map(lambda x: x / 100, steps.continuation),
            next_obs=None
            if steps.next_obs is None
            else jax.tree.map(lambda x: jnp.roll(x, -1, 0), steps.obs),
        )
    return jax.tree.map(lambda x: x[:length], steps)


def _check_sampler(sampler: Sampler, buffer: Buffer, state: State) -> None:
    stored = jax.device_get(buffer.contents(state))
    chance = stored.probability.astype(float)
    _require(
        sampler,
        abs(chance.sum() - 1) < 1e-4,
        f"has chances that sum to {chance.sum():.5g}. total must be the sum of mass "
        "over all anchors",
    )
    drawn = jax.device_get(buffer.sample(state, jax.random.key(1), _DRAWS)).anchor
    # A sampler may draw non-anchors. Those rows are masked, and the others must be right.
    drawn = jax.tree.map(lambda x: x[drawn.env >= 0], drawn)
    draws = len(drawn.env)
    _require(sampler, draws, "draws no anchor with a positive mass")
    counts = np.zeros_like(chance)
    np.add.at(counts, (drawn.step - stored.id.step[0, drawn.env], drawn.env), 1)
    error = abs(counts - chance * draws) / np.sqrt(chance * (1 - chance) * draws + 4)
    worst = np.unravel_index(error.argmax(), error.shape)
    _require(
        sampler,
        error[worst] < 6,
        f"drew step {stored.id.step[worst]} of env {worst[1]} {counts[worst]:.0f} times "
        f"in {draws:,}, but its mass gives {chance[worst] * draws:.0f}. draw and mass must agree",
    )


def _check_view(view: View, buffer: Buffer, state: State, earlier: State) -> None:
    key = jax.random.key(1)
    stored = buffer.contents(state)
    keys = list[Any]()
    # Reads again with the same key and anchors, but other values wherever the mask is false.
    plain, spoiled = (
        buffer.read(state, stored.id, view=_Probe(view, spoil, keys.append), key=key)
        for spoil in (False, True)
    )
    _require(
        view,
        _same(plain, spoiled),
        "uses steps where the reader's mask is false, which may be any others. "
        "Keep that mask in the rows, or ask for those steps in the Rule",
    )

    def is_stored(id: StepId) -> StepId:
        found = (id.env < 0) | (buffer.steps_left(state, id) >= 0)
        _require(view, found.all(), "gives ids that are not stored where its mask is true")
        return id

    map_ids(is_stored, plain)

    rule = view.rule()
    if keys or buffer.normalize or rule.lookahead is None:
        return
    before = buffer.read(earlier, stored.id, view=_Probe(view, False, keys.append), key=key)
    left, later = (buffer.steps_left(s, stored.id) for s in (earlier, state))
    grown = (
        left == later
        if rule.lookahead == "episode"
        else (left == later) | (left >= rule.lookahead + rule.needs_next_obs)
    )
    complete = np.asarray(
        (before.anchor.env >= 0)
        & (plain.anchor.env >= 0)
        & (grown if rule.within_episode else True)
    )
    _require(
        view,
        _same((before.data, before.mask), (plain.data, plain.mask), complete),
        f"has rows that still change after its lookahead of {rule.lookahead}. Raise it",
    )


class _WatchedReader:
    """Reports each use of a key, and with `spoil` changes the values that the reader masks."""

    def __init__(self, reader: Reader, spoil: bool, on_key: Any) -> None:
        self._reader = reader
        self._spoil = spoil
        self._on_key = on_key

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def key(self) -> jax.Array:
        self._on_key(True)
        return self._reader.key()

    def at(self, *args: Any, **kwargs: Any) -> Rows:
        return self._watched(self._reader.at(*args, **kwargs), kwargs.get("raw"))

    def run(self, *args: Any, **kwargs: Any) -> Rows:
        return self._watched(self._reader.run(*args, **kwargs), kwargs.get("raw"))

    def _watched(self, rows: Rows, raw: Any) -> Rows:
        real = self._reader.holds(rows.id) if raw else rows.mask

        def spoiled(x: jax.Array) -> jax.Array:
            return (
                x if is_key(x) else jnp.where(align(real, x), x, ~x if x.dtype == bool else x + 1)
            )

        return rows.replace(data=jax.tree.map(spoiled, rows.data)) if self._spoil else rows


class _Probe(View):
    """Wraps a declared view, and gives it a `_WatchedReader`."""

    view: View
    spoil: bool
    on_key: Any

    def rule(self) -> Rule:
        return self.view.rule()

    def rows(self, reader: Reader, anchor: StepId) -> Rows:
        watched: Any = _WatchedReader(reader, self.spoil, self.on_key)
        return self.view.rows(watched, anchor)

    @property
    def zeroes_padding(self) -> bool:
        return self.view.zeroes_padding
