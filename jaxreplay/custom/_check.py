"""The conformance check of a view or a sampler."""

import copy
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._arrays.indexing import align
from jaxreplay._buffer import Buffer
from jaxreplay._core.state import State
from jaxreplay._in_place import assert_in_place
from jaxreplay._parts import Reader, Rule, Sampler, View
from jaxreplay._sample import Rows, map_ids
from jaxreplay._step import PyTree, Step, StepId
from jaxreplay._xla import is_key

_ENVS, _DRAWS = 3, 2**14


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
      `lookahead`. The ids under their `mask` must be held.
    - A sampler's chances must sum to 1, and be those with which it draws. Its state must be the
      same after `extend` as after single adds.
    - Both must give the same under `vmap`, and leave the store in place.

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
    empty, key = buffer.init(example), jax.random.key(0)
    steps = _random_steps(empty.example, 3 * steps_per_env, steps_per_env)
    time = np.arange(3 * steps_per_env)[:, None]
    mask = time < np.array([len(time), steps_per_env // 2, 0])
    state = buffer.extend(empty, steps, mask)
    _require(part, buffer.can_sample(state), "has no anchor in the check. Raise steps_per_env")

    def train(buffer: Buffer, state: State, key: jax.Array) -> Any:
        return buffer.take(buffer.add(state, jax.tree.map(lambda x: x[0], steps)), key, 8)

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
            _same(added.own(part), state.own(part)),
            "has another state after extend than after as many adds. In observe, "
            "the counts of a change may be above 1",
        )


def _require(part: Any, holds: Any, otherwise: str) -> None:
    if not holds:
        raise AssertionError(f"{part!r} {otherwise}.")


def _same(a: PyTree, b: PyTree, where: Any = ...) -> bool:
    def same(x: Any, y: Any) -> bool:
        x, y = (np.asarray(jax.random.key_data(z) if is_key(z) else z)[where] for z in (x, y))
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
    held = jax.device_get(buffer.contents(state))
    chance = held.probability.astype(float)
    _require(
        sampler,
        abs(chance.sum() - 1) < 1e-4,
        f"has chances that sum to {chance.sum():.5g}. total must be the sum of mass "
        "over all anchors",
    )
    drawn = jax.device_get(buffer.sample(state, jax.random.key(1), _DRAWS)).anchor
    _require(sampler, (drawn.env >= 0).all(), "draws what is no anchor, or has a mass of 0")
    counts = np.zeros_like(chance)
    np.add.at(counts, (drawn.step - held.id.step[0, drawn.env], drawn.env), 1)
    error = abs(counts - chance * _DRAWS) / np.sqrt(chance * (1 - chance) * _DRAWS + 4)
    worst = np.unravel_index(error.argmax(), error.shape)
    _require(
        sampler,
        error[worst] < 6,
        f"drew step {held.id.step[worst]} of env {worst[1]} {counts[worst]:.0f} times "
        f"in {_DRAWS:,}, but its mass gives {chance[worst] * _DRAWS:.0f}. draw and mass must agree",
    )


def _check_view(view: View, buffer: Buffer, state: State, earlier: State) -> None:
    key, held, keys = jax.random.key(1), buffer.contents(state), list[Any]()
    # The same key for the same anchors, with other values wherever the reader's mask is false.
    plain, spoiled = (
        buffer.read(state, held.id, view=_Probe(view, spoil, keys.append), key=key)
        for spoil in (False, True)
    )
    _require(
        view,
        _same(plain, spoiled),
        "uses steps where the reader's mask is false, which may be any others. "
        "Keep that mask in the rows, or ask for those steps in the Rule",
    )

    def is_held(id: StepId) -> StepId:
        found = (id.env < 0) | (buffer.steps_left(state, id) >= 0)
        _require(view, found.all(), "gives ids that are not held where its mask is true")
        return id

    map_ids(is_held, plain)

    rule = view.rule()
    if keys or buffer.normalize or rule.lookahead is None:
        return
    before = buffer.read(earlier, held.id, view=_Probe(view, False, keys.append), key=key)
    left, later = (buffer.steps_left(s, held.id) for s in (earlier, state))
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


class _Spoiling(Reader):
    def at(self, id: StepId, *args: Any, **kwargs: Any) -> Rows:
        rows = super().at(id, *args, **kwargs)
        return _spoiled(rows, self.holds(id) if kwargs.get("raw") else rows.mask)

    def run(self, *args: Any, **kwargs: Any) -> Rows:
        rows = super().run(*args, **kwargs)
        return rows if kwargs.get("raw") else _spoiled(rows, rows.mask, 2)


def _spoiled(rows: Rows, real: jax.Array, by: int = 1) -> Rows:
    def spoil(x: jax.Array) -> jax.Array:
        return x if is_key(x) else jnp.where(align(real, x), x, ~x if x.dtype == bool else x + by)

    return rows.replace(data=jax.tree.map(spoil, rows.data))


class _Probe(View):
    """Stands for a declared view, and watches what that does with its reader."""

    view: View
    spoil: bool
    on_key: Any

    def rule(self) -> Rule:
        return self.view.rule()

    def rows(self, reader: Reader, anchor: StepId) -> Rows:
        watched = copy.copy(reader)
        watched.__class__ = _Spoiling if self.spoil else Reader
        watched._keys = (self.on_key(True) or key for key in reader._keys)
        return self.view.rows(watched, anchor)

    @property
    def zeroes_padding(self) -> bool:
        return self.view.zeroes_padding
