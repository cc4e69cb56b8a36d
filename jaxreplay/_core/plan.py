"""From a buffer's views and options to the layout of its state and the source of each call."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax

from jaxreplay._core.reading import Source
from jaxreplay._core.state import Layout
from jaxreplay._options.frames import Frames
from jaxreplay._options.normalize import Normalize
from jaxreplay._store.ring import Ring
from jaxreplay._store.rule import WHOLE_EPISODES, Rule
from jaxreplay._store.schema import Schema
from jaxreplay._store.store import Store
from jaxreplay._views.steps import Steps
from jaxreplay._views.transitions import Transitions
from jaxreplay._views.view import Setting, View

# Slots are int32, with room for a dropped write and a frame more; timesteps must outgrow a ring.
MAX_SLOTS, MAX_PER_ENV = 2**31 - 2**24, 2**29


class Plan(NamedTuple):
    """The parts of a buffer's configuration that decide shapes and programs."""

    ring: Ring
    env_axis: bool
    views: tuple[View, ...]
    prioritised: bool
    frames: Frames | None
    normalize: Normalize | None
    has_returns: bool
    has_hooks: bool

    @property
    def _min_timestep(self) -> int:
        return self.frames._history if self.frames and self.frames.pad is None else 0

    def check(self) -> None:
        """Refuses what is wrong whatever the example."""
        ring = self.ring
        if ring.capacity > MAX_PER_ENV or ring.slots + ring.num_envs > MAX_SLOTS:
            raise ValueError(
                f"capacity and num_envs give {ring.slots:,} steps, {ring.capacity:,} for each env. "
                f"32-bit indices address {MAX_SLOTS - ring.num_envs:,}, and {MAX_PER_ENV:,} for "
                "each env. Lower capacity, or use several buffers."
            )
        full_stacks_only = bool(self.frames and self.frames.pad is None)
        for position, view in enumerate(self.views):
            prioritised = self.prioritised and position == 0
            view._check(Setting(ring.capacity, prioritised, full_stacks_only, self.has_returns))

    def doubt(self) -> str | None:
        """Why some view will have few anchors or none, if the configuration alone shows it."""
        capacity, history = self.ring.capacity, self.frames._history if self.frames else 0
        held = f"each env holds only {capacity} steps"
        fix = "Raise capacity, which is shared by all envs."
        if history >= capacity:
            return f"{self.frames!r} stacks {history + 1} steps, but {held}. {fix}"
        for view in self.views:
            if view._steps_held_whole(history) > capacity:
                return f"{view!r} draws what is held whole, but {held}. {fix}"
        return None

    def why_no_anchor(self, view: View, rule: Rule, size: int) -> str:
        if not size:
            return "the buffer is empty."
        needs = {
            "a finished episode": rule.finished_only,
            "an episode's first step": rule.first_only,
            f"{rule.lag + 1} steps in a row{' of one episode' * rule.within_episode}": rule.lag,
            "the step after it, since next_obs is not recorded": rule.needs_successor,
            "all the earlier frames of its stack": self.frames and self.frames._history,
        }
        return (
            f"{view!r} has no anchor among the {size:,} steps held. One needs "
            f"{' and '.join(need for need, applies in needs.items() if applies) or 'more steps'}, "
            f"within the {self.ring.capacity:,} that each env keeps. Add more, or raise capacity."
        )

    def _rule(self, view: View, schema: Schema) -> Rule:
        rule = view._rule(schema)
        return dataclasses.replace(
            rule,
            min_timestep=self._min_timestep,
            finished_only=rule.finished_only or self.has_returns or self.has_hooks,
        )

    def layout(self, given: Schema) -> Layout:
        traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(self.views))
        return (_layout.__wrapped__ if traced else _layout)(self, given)

    def resolve(self, layout: Layout, asked: Any) -> tuple[View, Source]:
        """The view that a call's `view=` stands for, and where it draws from."""
        if asked is not None and not isinstance(asked, View):
            raise TypeError(f"view must be one view, such as Steps(), or None; got {asked!r}.")
        view = self.views[0] if asked is None else asked
        position = next((i for i, own in enumerate(self.views) if _same(own, view)), None)
        if position is None and view._was_passed_in:
            position = self._declared_but_for_values(view)
        if position is None and isinstance(view, Transitions):
            for i, own in enumerate(self.views):
                if isinstance(own, Transitions) and view.hindsight in (None, own.hindsight):
                    view, position = dataclasses.replace(view, hindsight=own.hindsight), i
                    break
        rule = self._rule(view, layout.store.schema)
        free = isinstance(view, Steps) or (isinstance(view, Transitions) and not view.hindsight)
        if position is None and not (free and rule in layout.store.rules):
            raise ValueError(
                f"This state cannot serve {view!r}. Declare it before init: "
                f"Buffer(..., view={(*self.views, view)!r})."
            )
        return view, Source(rule, self.prioritised and position == 0, self.normalize)

    def _declared_but_for_values(self, view: View) -> int | None:
        """The position of a declared view that has become the argument of a jitted function."""
        form: Any = jax.tree.structure(view)
        alike = [i for i, own in enumerate(self.views) if form == jax.tree.structure(own)]
        if self.prioritised and len(alike) > 1 and alike[0] == 0:
            raise ValueError(
                f"view is traced, so it may be {self.views[0]!r}, which has the priorities, or "
                f"{self.views[alike[1]]!r}. Close over it, or list it in jax.jit's static_argnames."
            )
        return alike[0] if alike else None


def _same(a: View, b: View) -> bool:
    """Equality that never has to look at a traced value."""
    xs, ys = jax.tree.leaves(a), jax.tree.leaves(b)
    return len({jax.tree.structure(a), jax.tree.structure(b)}) == 1 and all(
        x is y or (isinstance(x, float) and isinstance(y, float) and x == y)
        for x, y in zip(xs, ys, strict=True)
    )


@functools.lru_cache(maxsize=256)
def _layout(plan: Plan, given: Schema) -> Layout:
    schema = plan.frames._stored(given) if plan.frames else given
    for option, used, field in (
        ("return_to_go", plan.has_returns, "reward"),
        ("on_episode_end", plan.has_hooks, "obs"),
        ("normalize", plan.normalize, "obs"),
    ):
        if used:
            schema.require(option, field)
    rules = [plan._rule(view, schema) for view in (*plan.views, Steps())]
    if any(view._uses_episode_index for view in plan.views):
        rules.append(WHOLE_EPISODES)
    history = plan.frames._history if plan.frames else 0
    env_major = history > 0 or any(view._reads_runs for view in plan.views)
    store = Store(
        schema=schema,
        ring=dataclasses.replace(plan.ring, env_major=env_major),
        rules=tuple(dict.fromkeys(rules)),
        shares_frames=plan.frames is not None and "next_obs" in schema.fields,
        history=history,
        has_returns=plan.has_returns,
    )
    prioritised = rules[0] if plan.prioritised else None
    return Layout(given, store, plan.env_axis, plan.frames, prioritised, plan.normalize is not None)
