"""Configurations that between them cover every pair of view, sampler and option."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxreplay import (
    Buffer,
    Chunks,
    EpisodeHook,
    Episodes,
    Frames,
    Hindsight,
    Normalize,
    Priority,
    Queue,
    Recent,
    Step,
    Steps,
    Tape,
    Transitions,
    Uniform,
    Weighted,
    Windows,
)


@dataclasses.dataclass(frozen=True, eq=False)
class Config:
    """A buffer, and how it is used. Shapes are fixed, so that each program compiles once."""

    buffer: Buffer
    example: Any
    extend_lengths: tuple[int, ...]
    undeclared: tuple = ()  # Further views, given to each call.
    flags: tuple[str, ...] = ("terminated", "truncated", "first")  # Those that adds give.
    samplers: tuple = ()  # Given to single calls.
    fields: tuple | None = None  # Also chosen when the default view is read.
    neighbours: bool = False  # Whether to compare `future`, `steps_left` and `shift(clip=False)`.
    trimmed_by: str | None = None  # The path for `trim(by=)`. Its values rise and fall.

    @property
    def declared(self):
        return self.buffer.view if isinstance(self.buffer.view, tuple) else (self.buffer.view,)

    @property
    def writable(self):
        """An example of the arguments of `write`: for dicts, a sub-tree."""
        plain = not isinstance(self.example, Step)
        fields = {"extras": self.example if plain else self.example.extras}
        if isinstance(fields["extras"], dict):
            fields["extras"] = dict([min(fields["extras"].items())])
        if not plain:
            fields["action"] = self.example.action
            fields["reward"] = self.example.reward if self.buffer.return_to_go is None else None
        return {name: value for name, value in fields.items() if value is not None}


def _floats(*shape):
    return np.zeros(shape, np.float32)


def _step(obs, *, recorded=True, **fields):
    no = np.False_
    usual = {"action": np.int32(0), "reward": _floats(), "terminated": no, "truncated": no}
    return Step(obs, next_obs=obs if recorded else None, **usual | fields)


_VECTOR = _floats(2)
_NESTED = {"image": np.zeros((2, 3), np.uint8), "joints": (_floats(2), _floats())}
_LARGE = np.zeros((23, 23), np.uint8)  # Leaves over 512 bytes are stored apart.
_GOALS = {"achieved_goal": _floats(2), "desired_goal": _floats(2), "observation": _floats()}
_EXTRAS = {"latent": _floats(2), "rank": np.int32(0), "seen": np.False_}


# These use only methods that NumPy and JAX share, so that the model can call them too.
def _closeness(achieved, desired):
    return -abs(achieved - desired).sum()


def _with_cost(achieved, desired, step):
    return _closeness(achieved, desired) - step.action + step.obs["desired_goal"].sum()


def _reached(achieved, desired):
    return abs(achieved - desired).ravel()[-1] < 2


def _share_reward(steps, mask):
    """Each step gets something of every other, so that a missing or extra step shows."""
    reward = steps.reward + steps.reward.sum(0) + steps.truncated.sum() + steps.obs.sum()
    return steps.replace(reward=reward, action=mask.cumsum() + 100 * mask.sum())


def _note_reward(steps, mask):
    latent = steps.extras["latent"] + steps.reward.cumsum()[:, None] + steps.next_obs
    return steps.replace(extras=steps.extras | {"latent": latent, "seen": mask})


def _count_steps(steps, mask):
    return steps.replace(reward=steps.reward + mask.sum(), action=mask.cumsum())


def _hindsight(strategy, n_step=3, **options):
    return Transitions(n_step, 0.5, hindsight=Hindsight(_closeness, strategy=strategy, **options))


_PRIORITY = Priority(alpha=0.7, beta=0.5, eps=0.01)

_STATS = {"depth": np.float32([1, 2, -3]), "x": 4.0}, {"depth": np.float32([2, 0, 4]), "x": 8.0}

CONFIGS = {
    "transitions": Config(
        Buffer(19, 4, view=Transitions(3, 0.5)),
        _step(_VECTOR, extras=_EXTRAS),
        (3, 12),
        undeclared=(Steps(), Transitions(1, 0.9)),
        trimmed_by="extras/rank",
    ),
    "derived next_obs, vector rewards": Config(
        Buffer(12, 2, view=Transitions(3, 0.9), normalize=Normalize(0.5, 4.5)),
        _step(_NESTED, recorded=False, reward=_floats(2), continuation=_floats(2)),
        (8,),
    ),
    "one slot, no env axis": Config(
        Buffer(1, view=(Transitions(2, 0.5), Tape(3)), priority=_PRIORITY, return_to_go=0.5),
        _step(_floats(), recorded=False, terminated=None, truncated=None),
        (3,),
    ),
    "plain items": Config(
        Buffer(14, 2, view=(Steps(), Windows(3, stride=2)), priority=Priority(0.0, 1.0, 0.0)),
        {"a": _floats(2), "age": np.int32(0), "b": _LARGE},
        (9,),
        trimmed_by="age",
    ),
    "windows": Config(
        Buffer(
            24,
            3,
            view=(
                Windows(3),
                Windows(2, stride=2, include_last=False),
                Windows(4, episodes="cross", stride=3),
                Windows(10, episodes="pad", before=3),
            ),
        ),
        _step(_floats(), recorded=False, action=None, reward=None, first=np.False_),
        (19,),
    ),
    "long windows, boolean planes": Config(
        Buffer(10, 2, view=Windows(16, episodes="pad")),
        _step({"planes": np.zeros((5, 7), bool), "x": _floats(8)}, extras=np.zeros(33, bool)),
        (7,),
    ),
    "episodes": Config(
        Buffer(18, 2, view=(Episodes(3, start="balanced"), Episodes(2, start="uniform"), Tape(7))),
        _step(_floats()),
        (11,),
        undeclared=(Transitions(2, 1.0),),
        neighbours=True,
    ),
    "return_to_go": Config(
        Buffer(
            14,
            2,
            view=(Transitions(2, 0.9), Windows(3, episodes="cross"), Windows(2)),
            return_to_go=0.75,
        ),
        _step(_floats(), recorded=False, reward=_floats(2), continuation=_floats()),
        (16,),
    ),
    "hooks": Config(
        Buffer(
            12,
            2,
            view=Episodes(4),
            priority=_PRIORITY,
            normalize=Normalize(),
            return_to_go=0.5,
            on_episode_end=(EpisodeHook(_share_reward, 4), EpisodeHook(_note_reward, 8)),
        ),
        _step(_VECTOR, extras=_EXTRAS),
        (14,),
    ),
    "hooks, frames": Config(
        Buffer(
            7,
            view=Windows(2, episodes="pad", stride=2),
            frames=Frames(2),
            priority=_PRIORITY,
            on_episode_end=(EpisodeHook(_note_reward, 5),),
        ),
        _step(_VECTOR, extras=_EXTRAS),
        (9,),
    ),
    "prioritized frames": Config(
        Buffer(28, 4, view=Transitions(3, 0.5), frames=Frames(3), priority=_PRIORITY),
        _step(_floats(3)),
        (10,),
        undeclared=(Steps(),),
        trimmed_by="action",
    ),
    "prioritized frames, derived next_obs": Config(
        Buffer(
            14,
            2,
            view=Transitions(2, 0.5),
            frames=Frames(3, pad="zero", axis=-1),
            priority=_PRIORITY,
            normalize=Normalize(),
        ),
        _step(_NESTED, recorded=False),
        (9,),
        undeclared=(Transitions(3, 0.9, max_n_step=4),),
        trimmed_by="obs/joints/1",
    ),
    "stacked input": Config(
        Buffer(
            18,
            2,
            view=(Windows(2, stride=2, include_last=False), Transitions(2, 0.5)),
            frames=Frames(3, pad=None, axis=1, stacked_input=True),
            priority=_PRIORITY,
        ),
        _step(_floats(2, 3)),
        (11,),
    ),
    "joined channels, fixed statistics": Config(
        Buffer(
            18,
            2,
            view=Transitions(2, 0.5),
            frames=Frames(2, axis=-1, stacked_input=True, only=("depth", "image"), channels=3),
            normalize=Normalize(0.5, stats=_STATS),
        ),
        _step({"depth": _floats(6), "image": np.zeros((3, 6), np.uint8), "x": _floats()}),
        (11,),
        trimmed_by="obs/x",
    ),
    "frames, sequences": Config(
        Buffer(
            18,
            2,
            view=(
                Windows(3, episodes="cross", stride=2, before=2),
                Tape(5),
                Episodes(2, start="uniform"),
            ),
            frames=Frames(3, pad="zero"),
            priority=_PRIORITY,
            return_to_go=1.0,
        ),
        _step(_floats()),
        (12,),
    ),
    "large frames, unstacked": Config(
        Buffer(4, view=Steps(), frames=Frames(), priority=Priority(1.0, 1.0, 0.0)),
        _step(_LARGE, truncated=None),
        (6,),
        flags=("terminated",),
    ),
    "hindsight": Config(
        Buffer(
            14,
            2,
            view=(
                _hindsight("future", terminated_fn=_reached),
                _hindsight("final", 1, fraction=1.0),
                Transitions(
                    2,
                    0.5,
                    hindsight=Hindsight(
                        _with_cost, strategy="episode", fraction=0.5, with_step=True
                    ),
                ),
                _hindsight("geometric", 2),
            ),
        ),
        _step(_GOALS, continuation=_floats()),
        (9,),
    ),
    "prioritized hindsight, frames": Config(
        Buffer(
            16,
            2,
            view=(
                _hindsight("geometric", horizon=3, terminated_fn=_reached),
                _hindsight("episode", 1, horizon=2),
            ),
            frames=Frames(),
            priority=_PRIORITY,
            normalize=Normalize(),
        ),
        _step(_GOALS),
        (10,),
        undeclared=(Transitions(2, 1.0),),
    ),
    "hindsight, stacked frames": Config(
        Buffer(
            8,
            view=(_hindsight("future", 2, horizon=3), _hindsight("final", 1, horizon=2)),
            frames=Frames(2),
        ),
        _step(_GOALS),
        (5,),
    ),
    "queue, no reward": Config(
        Buffer(18, 3, view=Transitions(3, 0.5), sampler=Queue()),
        _step(_floats(), recorded=False, reward=None),
        (14,),
        neighbours=True,
    ),
    "queue, then priorities": Config(
        Buffer(
            32,
            4,
            view=Windows(2, include_last=False, before=2, fill="edge"),
            frames=Frames(2, pad=None),
            sampler=Queue(_PRIORITY, stride=2),
        ),
        _step(_floats()),
        (13,),
        samplers=(Uniform(),),
        trimmed_by="reward",
    ),
    "recent, one reward for two agents": Config(
        Buffer(
            14,
            2,
            view=(Windows(3, episodes="pad", before=2, fill="edge"), Transitions(2, 0.5)),
            sampler=Recent(1.5, last=4),
            normalize=Normalize(skip=("sensors/legal",)),
            return_to_go=0.5,
        ),
        _step({"sensors": {"legal": _floats(2), "speed": _floats()}}, continuation=_floats(2)),
        (9,),
        samplers=(Recent(last=2),),
    ),
    "queue of padded windows, then recent": Config(
        Buffer(10, 2, view=Windows(3, episodes="pad"), sampler=Queue(Recent(2.0), stride=3)),
        _step(_floats(), recorded=False),
        (12,),
    ),
    "queue of streams": Config(
        Buffer(7, view=Windows(3, episodes="cross", stride=2), sampler=Queue(Uniform(), stride=2)),
        _step(_floats()),
        (16,),
    ),
    "queue of episodes": Config(
        Buffer(12, 2, view=Episodes(3), frames=Frames(2), sampler=Queue()),
        _step(_floats()),
        (9,),
    ),
    "all options, all views": Config(
        Buffer(
            16,
            2,
            view=(
                Steps(),
                Transitions(2, 0.5),
                Windows(2),
                Windows(2, episodes="cross"),
                Windows(3, episodes="pad"),
                Episodes(2),
                Tape(3),
            ),
            sampler=Queue(Recent(2.0)),
            frames=Frames(2, stacked_input=True, only="stack"),
            normalize=Normalize(),
            return_to_go=0.5,
            on_episode_end=(EpisodeHook(_count_steps, 4),),
        ),
        _step({"stack": _floats(2), "x": _floats()}, recorded=False),
        (9,),
        samplers=(Recent(1.5, last=3), Uniform(), Uniform(replace=False)),
        fields=("action", "truncated"),
    ),
    "some leaves stacked": Config(
        Buffer(
            14,
            2,
            view=(Transitions(2, 0.5), Windows(2)),
            frames=Frames(3, pad="zero", axis=2, only="image"),
            normalize=Normalize(),
            sampler=Uniform(replace=False),
        ),
        _step(_NESTED),
        (9,),
        fields=("reward", "next_obs", "obs/joints/1"),
    ),
    "some leaves stacked by the env": Config(
        Buffer(
            16,
            2,
            view=_hindsight("future", 2),
            frames=Frames(3, axis=-1, stacked_input=True, only="observation"),
            normalize=Normalize(),
            sampler=Queue(_PRIORITY),
        ),
        _step(_GOALS | {"observation": _floats(2, 3)}),
        (9,),
        samplers=(Uniform(replace=False),),
        fields=("discount", "obs"),
    ),
    "chunks": Config(
        Buffer(
            18,
            2,
            view=Chunks({"obs": [-2, 0], "action": [3, 0, 1], "obs/joints/0": 1}, after=1),
            sampler=Queue(_PRIORITY),
            frames=Frames(2, only="image"),
            normalize=Normalize(),
        ),
        _step(_NESTED, recorded=False),
        (9,),
        undeclared=(Chunks({"terminated": [-40, -1, 1, 40]}, fill="zero"),),
        samplers=(Uniform(), Uniform(replace=False), Recent(1.5)),
        fields=("obs/image", "action"),
    ),
    "all options, hindsight": Config(
        Buffer(
            16,
            2,
            view=_hindsight("future", 2),
            sampler=Queue(Recent(2.0)),
            frames=Frames(2, stacked_input=True),
            on_episode_end=(EpisodeHook(_count_steps, 4),),
        ),
        _step({"achieved_goal": _floats(2), "desired_goal": _floats(2)}),
        (9,),
    ),
}


def _score(row):
    """From -1 to about 3, and often 0. It depends on everything that the row has."""
    total = sum(x.astype("float32").sum() for x in jax.tree.leaves(row.data))
    score = (
        abs(total) // 1 + row.timestep + row.id.env + (row.id.step % 3).astype("int32")
    ) % 5 - 1
    return score if row.return_to_go is None else score * (1 + abs(row.return_to_go).sum() / 1000)


def _with_sampler(name, sampler, **options):
    """The default view of that configuration, drawn by another sampler."""
    config = CONFIGS[name]
    options = {"view": config.declared[0], "priority": None, "sampler": sampler} | options
    buffer = dataclasses.replace(config.buffer, **options)
    return dataclasses.replace(config, buffer=buffer, undeclared=(), neighbours=False)


_WEIGHTED = Weighted(_score)
_HOOK = {"on_episode_end": (EpisodeHook(_count_steps, 4),)}

CONFIGS |= {
    "weighted steps": _with_sampler("plain items", _WEIGHTED),
    "weighted transitions": _with_sampler(
        "prioritized frames, derived next_obs", _WEIGHTED, frames=Frames(3, only="joints")
    ),
    "weighted hindsight": _with_sampler("prioritized hindsight, frames", _WEIGHTED),
    "weighted windows": _with_sampler("stacked input", _WEIGHTED),
    "weighted streams": _with_sampler("frames, sequences", _WEIGHTED, **_HOOK),
    "weighted queue": _with_sampler("queue of padded windows, then recent", Queue(_WEIGHTED)),
    "weighted episodes": _with_sampler("hooks", _WEIGHTED),
    "weighted chunks": _with_sampler(
        "stacked input",
        _WEIGHTED,
        view=Chunks({"next_obs": -1, "reward": [0, 2]}),
        return_to_go=0.5,
        **_HOOK,
    ),
    "initial priorities": _with_sampler("windows", Priority(0.7, 0.5, 0.01, initial=_score)),
}
