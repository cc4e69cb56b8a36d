"""Histograms of rewards, and of the returns and lengths of episodes."""

from typing import TYPE_CHECKING

import numpy as np

from jaxreplay import State, Stats
from jaxreplay.plot import _style
from jaxreplay.plot._data import AnyBuffer, StoredSteps, stats

if TYPE_CHECKING:
    from matplotlib.axes import Axes

HEIGHT = 2.3
_BINS = 30


def rewards(buffer: AnyBuffer, state: State | None = None, *, ax: "Axes | None" = None) -> "Axes":
    """Draws `stats(state).reward_histogram`, on a logarithmic scale so that rare rewards show.

    Rewards that are not finite are counted in a note.

    Args:
        buffer: The buffer that made `state`, or a `StatefulBuffer`.
        state: One state, without a batch axis. Leave it out with a `StatefulBuffer`.
        ax: Where to draw; by default in a new figure.

    Examples:
        >>> from jaxreplay import Buffer, Step
        >>> buffer = Buffer(8)
        >>> steps = Step(obs=[0, 1, 2], reward=[0.0, 0.0, 1.0])
        >>> ax = rewards(buffer, buffer.extend(buffer.init(Step(obs=0, reward=0.0)), steps))
        >>> [int(bar.get_height()) for bar in ax.patches]
        [2, 1]
    """
    summary = stats(buffer, state)
    return draw_rewards(_style.axes(ax, HEIGHT), summary)


def returns(buffer: AnyBuffer, state: State | None = None, *, ax: "Axes | None" = None) -> "Axes":
    """Draws a histogram of the returns of the stored whole episodes, split by how they ended.

    A return is the plain sum of the stored rewards. With one reward per agent, each agent's return
    counts once. Returns that are not finite are counted in a note.

    Args:
        buffer: The buffer that made `state`, or a `StatefulBuffer`.
        state: One state, without a batch axis. Leave it out with a `StatefulBuffer`.
        ax: Where to draw; by default in a new figure.

    Examples:
        >>> from jaxreplay import Buffer, Step
        >>> buffer = Buffer(8)
        >>> steps = Step(obs=[0, 1, 2], reward=[1.0, 2.0, 4.0], terminated=[False, True, True])
        >>> returns(buffer, buffer.extend(buffer.init(Step(obs=0, reward=0.0)), steps)).get_xlabel()
        'episode return (mean 3.5)'
    """
    stored = StoredSteps.of(buffer, state)
    return draw_returns(_style.axes(ax, HEIGHT), stored)


def lengths(buffer: AnyBuffer, state: State | None = None, *, ax: "Axes | None" = None) -> "Axes":
    """Draws a histogram of the lengths of the stored whole episodes, split by how they ended.

    A time limit shows as one tall bar of truncated episodes. If that bar is terminated instead, the
    limit was probably recorded as a termination.

    Args:
        buffer: The buffer that made `state`, or a `StatefulBuffer`.
        state: One state, without a batch axis. Leave it out with a `StatefulBuffer`.
        ax: Where to draw; by default in a new figure.

    Examples:
        >>> from jaxreplay import Buffer, Step
        >>> buffer, steps = Buffer(8), Step(obs=[0, 1, 2], terminated=[False, True, True])
        >>> lengths(buffer, buffer.extend(buffer.init(Step(obs=0)), steps)).get_xlabel()
        'episode length (mean 1.5)'
    """
    stored = StoredSteps.of(buffer, state)
    return draw_lengths(_style.axes(ax, HEIGHT), stored)


def draw_rewards(ax: "Axes", summary: Stats) -> "Axes":
    histogram = summary.reward_histogram
    finite = {value: n for value, n in sorted(histogram.items()) if n and np.isfinite(value)}
    ax.set(xlabel="reward", ylabel="count")
    if finite:
        width = _fit_bars(ax, np.array(list(finite)))
        ax.bar(list(finite), list(finite.values()), width, color=_style.BARS, log=True)
        ax.set(ylim=(0.5, max(10, 2 * max(finite.values()))))
    return _finish(ax, sum(finite.values()), sum(histogram.values()), "no rewards")


def draw_returns(ax: "Axes", stored: StoredSteps) -> "Axes":
    if stored.reward is None:
        ax.set(xlabel="episode return")
        return _finish(ax, 0, 0, "no rewards")
    return _draw_sums(ax, stored, stored.reward, "episode return")


def draw_lengths(ax: "Axes", stored: StoredSteps) -> "Axes":
    return _draw_sums(ax, stored, stored.mask, "episode length")


def _draw_sums(ax: "Axes", stored: StoredSteps, per_step: np.ndarray, name: str) -> "Axes":
    """Draws a histogram of the sums of `per_step`, `[E, T, ...]`, over each whole episode."""
    whole = stored.whole
    starts = np.flatnonzero(stored.first[whole])
    with np.errstate(invalid="ignore"):  # Infinities of both signs sum to NaN.
        sums = np.add.reduceat(per_step[whole].astype(np.float64), starts)
    terminated = np.logical_or.reduceat(stored.terminated[whole], starts)
    finite = np.isfinite(sums)
    values = sums[finite]
    terminated = terminated[np.nonzero(finite)[0]]
    ax.set(xlabel=name, ylabel="whole episodes")
    if len(values):
        mean = values.mean()
        ax.set(xlabel=f"{name} (mean {mean:{',.0f' if abs(mean) >= 100 else '.3g'}})")
        centres, bar = _bins(values)
        width = _fit_bars(ax, centres)
        below = np.zeros(len(centres))
        for label, chosen, colour in (
            ("terminated", terminated, _style.INK),
            ("truncated", ~terminated, _style.TRUNCATED),
        ):
            counts = np.bincount(bar[chosen], minlength=len(centres))
            ax.bar(centres, counts, width, bottom=below, color=colour, label=label)
            below = below + counts
        ax.set(ylim=(0, 1.15 * below.max()))
        ax.locator_params(axis="y", integer=True, nbins=4)
        _style.legend(ax)
    return _finish(ax, len(values), sums.size, "no whole episodes")


def _bins(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the centres of the non-empty bars, and the index of each value's bar."""
    low = values.min()
    width = np.ptp(values) / _BINS
    if not width or (values % 1 == 0).all():  # Each bar must cover equally many integers.
        low = low - 0.5
        width = np.floor(width) + 1
    bar = np.minimum((values - low) // width, _BINS - 1)
    return np.unique(low + width * (bar + 0.5), return_inverse=True)


def _fit_bars(ax: "Axes", centres: np.ndarray) -> float:
    """Sets the limits around sorted `centres`, and returns a width for their bars."""
    span = centres[-1] - centres[0] or max(abs(centres[0]), 1.0)
    ax.set(xlim=(centres[0] - span / 10, centres[-1] + span / 10))
    if len(centres) == 1:
        ax.set(xlim=(centres[0] - span / 2, centres[0] + span / 2), xticks=centres)
    return float(np.clip(0.9 * np.diff(centres).min(initial=span), span / 200, span / 20))


def _finish(ax: "Axes", shown: int, total: int, nothing: str) -> "Axes":
    ax.spines[["top", "right"]].set_visible(False)
    if shown < total:
        note = f"{total - shown:,} not finite"
        ax.text(1, 1, note, ha="right", va="top", transform=ax.transAxes)
    elif not total:
        ax.text(0.5, 0.5, nothing, ha="center", va="center", transform=ax.transAxes)
        ax.set(xticks=[], yticks=[])
    return ax
