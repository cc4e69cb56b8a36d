"""Summaries of a state."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._arrays.indexing import count, iota
from jaxreplay._ops.op import Call, op
from jaxreplay._step import StepId, valid_where
from jaxreplay._store import flags_of

_BINS = 50


class EpisodeStats(NamedTuple):
    """Each env's episodes, also those longer than its ring. Every field is `[E, ...]`.

    Returns are plain sums of the rewards as they were added, and 0 if there are no rewards.

    Attributes:
        newest: The id of the newest step; invalid if none is stored.
        ended: Whether that step finished its episode.
        count: Episodes finished so far, as uint32.
        episode_return: Of the last finished episode, or 0.
        length: Of the last finished episode, or 0.
        start: The id of the last finished episode's first step, or an invalid id.
        running_return: Of the open episode.
        running_length: Of the open episode.

    Examples:
        >>> from jaxreplay import Buffer, Step
        >>> buffer, step = Buffer(8), Step(obs=0, reward=2.0, terminated=True)
        >>> float(buffer.episode_stats(buffer.add(buffer.init(step), step)).episode_return)
        2.0
    """

    newest: StepId
    ended: Array
    count: Array  # type: ignore[assignment]
    episode_return: Array
    length: Array
    start: StepId
    running_return: Array
    running_length: Array


@dataclasses.dataclass(frozen=True)
class Stats:
    """A buffer at a glance, in Python values.

    Attributes:
        size: Steps stored.
        capacity: Steps that can be stored, after rounding up to a whole number per env.
        added: Steps ever added.
        episodes: Whole episodes stored.
        terminated_fraction: The share of the steps stored that terminated; 0 if there are none.
        nbytes: The size of the state.
        reward_histogram: Reward to count for up to 50 distinct finite rewards; beyond that, the
            centres of 50 bins to their counts. NaN and infinities get entries of their own.
        ignored_priorities: Priorities that were not finite, and masses that were NaN or negative.
        ignored_observations: Observations with a leaf that `Normalize` left out of its statistics.
        terminations: Steps stored that ended their episode in a final state.
        truncations: Steps stored that ended their episode otherwise, as by a time limit.
        dropped_anchors: Anchors that were evicted before a `Queue` gave them out.
        extra_slots: With `Frames`, the slots that the steps take beyond one each: for final
            observations, and for observations and stacks that had to be stored whole.

    Examples:
        >>> from jaxreplay import Buffer, Step
        >>> buffer, step = Buffer(8), Step(obs=0, reward=2.0)
        >>> buffer.stats(buffer.add(buffer.init(step), step)).reward_histogram
        {2.0: 1}
    """

    size: int
    capacity: int
    added: int
    episodes: int
    terminated_fraction: float
    nbytes: int
    reward_histogram: dict[float, int]
    ignored_priorities: int
    ignored_observations: int = 0
    terminations: int = 0
    truncations: int = 0
    dropped_anchors: int = 0
    extra_slots: int = 0


@op(writes=False)
def episode_stats(call: Call) -> EpisodeStats:
    store = call.state.store
    progress = store.progress
    stored = store.size > 0
    newest = store.ago(jnp.ones_like(store.size))
    finished = (progress.episodes > 0) | (progress.last_length > 0)
    stats = EpisodeStats(
        newest=call.global_ids(valid_where(stored, newest)),
        ended=stored & ~progress.is_open,
        count=progress.episodes,
        episode_return=progress.last_return,
        length=progress.last_length,
        start=call.global_ids(valid_where(finished, StepId(newest.env, progress.last_start))),
        running_return=progress.running_return.value,
        running_length=progress.running_length,
    )
    return store.layout.without_env_axis(stats)


@op(out=None, writes=False)
def tally(call: Call) -> dict[str, Any]:
    """What `Stats` is made from. Most are arrays whose sums are its fields."""
    store = call.state.store.replace(reading="bulk")
    ago = iota((store.layout.ring.capacity, len(store.size))) + 1
    step = store.read(store.ago(ago), ["timestep", "end", "reward"])
    stored = ago <= store.size[None]
    finished = ago > store.open_steps[None]
    terminated, truncated = flags_of(step["end"])
    tallies = {
        "size": store.size,
        "added": store.cursor.count,
        "wraps": store.wraps,
        "episodes": count(stored & finished & (step["timestep"] == 0), 0),
        "terminations": count(stored & terminated, 0),
        "truncations": count(stored & truncated, 0),
        "stored": stored.T,
        "reward": step["reward"].swapaxes(0, 1) if "reward" in step else None,
    }
    entries = call.state.entries
    if "masses" in entries:
        tallies["ignored_priorities"] = entries["masses"].ignored
    if "normalize" in entries:
        tallies["ignored_observations"] = entries["normalize"].ignored
    if "queue" in entries:
        dropped = call.parts.samplers[0].num_dropped(entries["queue"])
        tallies["dropped_anchors"] = jnp.broadcast_to(dropped, store.size.shape)
    if (frames := store.layout.frames) and frames.has_ring:
        oldest = store.read(store.ago(store.size), ["frame"])
        tallies["extra_slots"] = frames.extra_slots(store.frames, oldest, store.size)
    return call.join(tallies)


def summarize(tallies: dict[str, Any], nbytes: int) -> Stats:
    if isinstance(tallies["size"], jax.core.Tracer):
        fix = "Call it on one state outside jit and vmap, or use size and episode_stats."
        raise TypeError(f"stats gives Python values, so it runs on the host only. {fix}")
    tallies = jax.device_get(tallies)
    stored = tallies.pop("stored")
    reward = tallies.pop("reward")
    sums = {name: int(x.sum(dtype=np.int64)) for name, x in tallies.items()}
    sums["added"] += sums.pop("wraps") << 32
    return Stats(
        capacity=stored.size,
        terminated_fraction=sums["terminations"] / max(sums["size"], 1),
        nbytes=nbytes,
        reward_histogram={} if reward is None else _histogram(reward[stored].astype(np.float64)),
        **{"ignored_priorities": 0} | sums,
    )


def _histogram(rewards: np.ndarray) -> dict[float, int]:
    finite = np.isfinite(rewards)
    values, counts = np.unique(rewards[finite], return_counts=True)
    if len(values) > _BINS:
        counts, edges = np.histogram(values, _BINS, weights=counts)
        values = (edges[:-1] + edges[1:]) / 2
    others = np.unique(rewards[~finite], return_counts=True)
    pairs = [*zip(values, counts, strict=True), *zip(*others, strict=True)]
    return {float(value): int(n) for value, n in pairs}
