"""What a buffer's arguments imply on one device: the layout of a state, and each call's view."""

import dataclasses
from typing import Any

import jax

from jaxreplay import _arguments
from jaxreplay._config import cached, is_jit_argument, name_in_saves, same_values
from jaxreplay._ops import inputs
from jaxreplay._ops.op import Parts
from jaxreplay._ops.read import Choice
from jaxreplay._ops.sampling import consumes, initial_masses, keeps_state
from jaxreplay._ops.write import initial_entries
from jaxreplay._options.hooks import EpisodeHook, run_hook
from jaxreplay._options.normalize import Normalize, fixed_mean_and_std, scale_sources
from jaxreplay._samplers.uniform import Uniform
from jaxreplay._schema import Schema
from jaxreplay._store import (
    WHOLE_EPISODES,
    FrameLayout,
    Frames,
    Layout,
    Ring,
    Rule,
    Store,
    history_of,
    single_frame_schema,
)
from jaxreplay._views.episodes import Episodes
from jaxreplay._views.steps import Steps
from jaxreplay._views.tape import Tape
from jaxreplay._views.transitions import Transitions
from jaxreplay.custom import Sampler, View
from jaxreplay.custom._sampler import overrides

# Slots are int32, with room for a dropped write and a frame more; timesteps must outgrow a ring.
MAX_SLOTS = 2**31 - 2**24
MAX_PER_ENV = 2**29

_LONG_RUN = 16
_END_FLAGS = ("done", "dones", "terminated", "truncated", "terminal", "terminals", "is_last")

UNIFORM = Uniform()

SHUFFLED = (
    "These steps came from a file in which most rows do not follow on from the row before, so "
    "several steps cannot be read together. Give the file, the buffer or its save to datasets.load "
    "with jumps='cut' if the rows are shuffled, or with jumps='keep' if they are in time order."
)


def _reads_several(view: View) -> bool:
    """Whether a row may have more steps than its anchor. A view's own `before` is in no rule."""
    rule = view.rule()
    return bool(rule.before or rule.after or rule.lookahead != 0 or getattr(view, "before", 0))


@dataclasses.dataclass(frozen=True)
class Spec:
    capacity: int
    """For each env."""
    num_envs: int | None
    views: tuple[View, ...]
    sampler: Sampler
    frames: Frames | None
    normalize: Normalize | None
    return_to_go: Any
    hooks: tuple[EpisodeHook, ...]
    parts: Parts = dataclasses.field(init=False, compare=False)

    def __post_init__(self) -> None:
        then = getattr(self.sampler, "then", None) if consumes(self.sampler) else None
        samplers = (self.sampler, then) if then else (self.sampler,)
        decay = None if self.return_to_go is None else 1 - self.return_to_go
        object.__setattr__(self, "parts", Parts(samplers, self.normalize, self.hooks, decay))

    @property
    def finished_only(self) -> bool:
        return self.return_to_go is not None or bool(self.hooks)

    @property
    def reads_several_steps(self) -> bool:
        """Whether a declared view or an option depends on which step follows which."""
        views = any(map(_reads_several, self.views))
        return views or self.finished_only or bool(history_of(self.frames))

    @property
    def needs_episode_starts(self) -> bool:
        """Whether a stack or an anchor depends on where its episode started."""
        rules = [view.rule() for view in self.views]
        by_timestep = (x.min_timestep or (x.stride > 1 and x.within_episode) for x in rules)
        return bool(history_of(self.frames)) or any(x.first_only for x in rules) or any(by_timestep)

    @property
    def goals(self) -> list[tuple[Any, Any]]:
        """The keys of the achieved and the desired goal of each `Hindsight` in the views."""
        hindsights = [view.hindsight for view in self.views if isinstance(view, Transitions)]
        return [(hindsight.achieved, hindsight.desired) for hindsight in hindsights if hindsight]

    def check(self) -> str | None:
        """Raises if the arguments cannot work. Returns a warning if anchors will be rare."""
        envs = self.num_envs or 1
        spare = 2 * self.frames.stack if self.frames and self.frames.stack else 1
        if self.capacity > MAX_PER_ENV or (self.capacity + spare) * envs > MAX_SLOTS:
            raise ValueError(
                f"capacity and num_envs give {self.capacity * envs:,} steps, {self.capacity:,} per "
                f"env. 32-bit indices address {MAX_SLOTS - spare * envs:,}, and {MAX_PER_ENV:,} "
                "for each env. Lower capacity, or use several buffers."
            )
        for position, view in enumerate(self.views):
            self._check_view(view, UNIFORM if position else self.sampler)
        for part, steps in self.steps_needed():
            if steps > self.capacity:
                return (
                    f"{part!r} needs {steps} steps per env, but each env stores {self.capacity}. "
                    "Raise capacity, which is shared by all envs."
                )
        return None

    def check_flags(self, given: Schema) -> str | None:
        """Returns a warning if a view needs episodes, which a plain item's flag seems to end."""
        flags = [
            path
            for path, _, _, leaf in given.slash_paths()
            if given.plain and leaf.dtype == bool and path.rpartition("/")[2] in _END_FLAGS
        ]
        for view in self.views if flags else ():
            if view.rule().within_episode and _reads_several(view):
                return (
                    f"The example is a plain item, so its {flags[0]!r} ends no episode, and rows "
                    f"of {view!r} will cross it. Give init and add a Step(obs=..., terminated=...) "
                    'instead. If rows may cross, use Windows(..., episodes="cross").'
                )
        return None

    def steps_needed(self) -> list[tuple[Any, int]]:
        """The frames and each view, with the steps that an env must store for a whole row."""
        history = history_of(self.frames)
        needs: list[tuple[Any, Any]] = [(self.frames, history + 1)]
        for view in self.views:
            steps = history + view.rule().before + 1 + view.rule().after
            needs.append((view, view.length if isinstance(view, Episodes) else steps))
        return needs

    def _check_view(self, view: View, sampler: Sampler) -> None:
        """Refuses a view that cannot work here, whatever the example."""
        if not isinstance(rule := view.rule(), Rule):
            raise TypeError(f"{view!r}.rule must return a Rule, got {rule!r}.")
        if rule.before + 1 + rule.after > self.capacity:
            raise ValueError(
                f"{view!r} is longer than the {self.capacity} steps that each env stores. "
                'Raise capacity, shorten it, or for Windows use episodes="pad".'
            )
        unpadded = self.frames and self.frames.pad is None and not self.frames.stacked_input
        if unpadded and (rule.first_only or not rule.within_episode):
            fix = 'Frames(pad=None) leaves those out. Use pad="repeat" or pad="zero".'
            raise ValueError(f"{view!r} contains the first steps of episodes. {fix}")
        if self.return_to_go is not None and isinstance(view, Transitions) and view.hindsight:
            why = "hindsight changes rewards as they are sampled, so return_to_go would be wrong"
            raise ValueError(f"{why}. Drop one of the two.")
        if consumes(sampler) and rule.lookahead is None:
            fix = "Give its Rule a lookahead: how many later steps a row reads."
            raise ValueError(f"{sampler!r} must know when a row of {view!r} is complete. {fix}")
        if isinstance(view, Tape) and sampler != UNIFORM:
            raise ValueError(
                f"Tape takes no priorities, and no sampler but Uniform(); got {sampler!r}. Drop "
                "it, or declare another view first."
            )

    @cached
    def layout_for(self, given: Schema) -> Layout:
        """Raises if an option or a view cannot serve steps like `given`."""
        if given.is_shuffled and self.reads_several_steps:
            raise ValueError(SHUFFLED)
        schema = single_frame_schema(self.frames, given) if self.frames else given
        if self.normalize:
            schema.require("normalize", "obs")
        if self.hooks:
            schema.require("on_episode_end", "obs")
        if self.return_to_go is not None:
            schema.require("return_to_go", "reward")
        for view in self.views:
            view.check(schema.example)
        sources = scale_sources(self.normalize, schema, self.goals) if self.normalize else ()

        rules = [view.rule() for view in (*self.views, Steps())]
        stacks = bool(self.frames and (self.frames.stack or 1) > 1)
        reads_runs = stacks or any(map(_reads_several, self.views))
        ring = Ring(self.capacity, self.num_envs or 1, reads_runs, history_of(self.frames))
        frames: Any = self.frames and FrameLayout(
            self.frames, schema.fields["obs"], "next_obs" in schema.fields, ring
        )
        layout = Layout(
            given,
            schema,
            ring,
            self.num_envs is not None,
            frames,
            self.finished_only,
            self.return_to_go is not None,
            sources,
        )
        resolved = [layout.resolve(rule) for rule in rules]
        resolved += [WHOLE_EPISODES for rule in rules if rule.lookahead == "episode"]
        reach = rules[0].lookahead if isinstance(rules[0].lookahead, int) else rules[0].after
        long_runs = reach + 1 >= _LONG_RUN
        layout = layout.replace(rules=tuple(dict.fromkeys(resolved)), long_runs=long_runs)
        if consumes(self.sampler) and (ahead := rules[0].lookahead):
            # Without a recorded next_obs, the last step of a row needs the one after it.
            ahead = MAX_PER_ENV if ahead == "episode" else ahead + resolved[0].needs_next_obs
            layout = layout.replace(lookahead=min(ahead, MAX_PER_ENV))
        return self._with_parts(layout)

    def _with_parts(self, layout: Layout) -> Layout:
        """Traces options and samplers, so that a wrong one fails now, and adds what they need."""

        def trace() -> tuple[dict[str, Any], Any]:
            store = Store.zeros(layout)
            for hook in self.hooks:
                run_hook(hook, store, store.size)
            if self.normalize and self.normalize.stats is not None:
                fixed_mean_and_std(self.normalize, layout)
            entries = initial_entries(self.parts, store)
            if "masses" not in entries:
                return entries, None
            return entries, initial_masses(self.parts.samplers[-1], store, store.ago(store.size))

        entries, masses = jax.eval_shape(trace)
        rule = layout.rules[0]
        observes = "queue" in entries or "sampler" in entries
        if self.hooks or (observes and rule.finished_only):
            layout = layout.replace(
                longest_write=1
            )  # Hooks must see an episode before its eviction.
        elif observes or masses is not None:
            # In a longer write, an anchor could enter and be evicted without the sampler seeing it.
            stored = self.capacity // layout.slots_per_step
            room = stored - rule.before - rule.after - rule.needs_next_obs - layout.history
            layout = layout.replace(longest_write=max(room, 1))
        names = [
            name_in_saves(sampler) for sampler in self.parts.samplers if overrides(sampler, "init")
        ]
        arrays = [
            f"{jax.tree_util.keystr(path)}: {_arguments.described(x)}"
            for path, x in jax.tree.leaves_with_path(entries)
        ]
        return layout.replace(masses_from_rows=masses is not None, other_arrays=(*names, *arrays))

    def choose(
        self, layout: Layout, view: Any, sampler: Any = None, beta: Any = None, fields: Any = None
    ) -> Choice:
        """Validates a call's `view=`, `sampler=`, `beta=` and `fields=`, and fills in defaults."""
        view, declared = (self.views[0], [0]) if view is None else self._find(layout, view)
        if layout.given.is_shuffled and _reads_several(view):
            raise ValueError(SHUFFLED)
        if sampler is None:
            sampler = self.parts.samplers[-1] if 0 in declared else UNIFORM
            if sampler != UNIFORM and len(declared) > 1:
                raise ValueError(
                    f"view matches both {self.views[0]!r}, which is drawn by {sampler!r}, and "
                    f"{self.views[declared[1]]!r}, which is drawn uniformly. Pass one of those "
                    "two (under jit, close over it or list it in static_argnames), or declare only "
                    "the first and pass sampler=Uniform() where you want uniform draws."
                )
        elif keeps_state(_arguments.instance("sampler", sampler, Sampler, "Uniform()")):
            raise ValueError(
                f"{sampler!r} keeps a state, so it cannot be given to one call. Declare it before "
                f"init: Buffer(..., sampler={sampler!r})."
            )
        else:
            self._check_view(view, sampler)
        return Choice(view, sampler, self.beta(sampler, beta), inputs.fields(fields))

    def beta(self, sampler: Sampler, beta: Any) -> Any:
        default = getattr(sampler, "beta", None)
        if beta is None:
            return default
        if default is None and not hasattr(self.parts.samplers[-1], "beta"):
            raise ValueError("beta needs Buffer(..., sampler=Priority()).")
        beta = _arguments.traceable_number("beta", beta)
        return None if default is None else beta

    def _find(self, layout: Layout, view: Any) -> tuple[View, list[int]]:
        """The view to use, and the positions of the declared views that it matches."""
        if not isinstance(view, View):
            raise TypeError(f"view must be one view, such as Steps(), or None; got {view!r}.")
        views = dict(enumerate(self.views))
        alike = [i for i in views if {jax.tree.structure(view)} == {jax.tree.structure(views[i])}]
        if equal := [i for i in alike if same_values(views[i], view)]:
            return view, equal[:1]
        if alike and is_jit_argument(
            view
        ):  # The view's gamma is traced, so only its other fields count.
            return view, alike
        if isinstance(view, Transitions) and not view.hindsight:
            for i, declared in views.items():  # So that n_step and gamma can be annealed.
                if isinstance(declared, Transitions):
                    return dataclasses.replace(view, hindsight=declared.hindsight), [i]
        self._check_view(view, UNIFORM)
        view.check(layout.schema.example)
        if (rule := layout.resolve(view.rule())) not in layout.rules:
            fix = f"Declare it before init: Buffer(..., view={(*self.views, view)!r})."
            raise ValueError(f"This state cannot serve {view!r}. {fix}")
        same_class = [i for i in views if type(views[i]) is type(view)]
        return view, [i for i in same_class if layout.resolve(views[i].rule()) == rule]
