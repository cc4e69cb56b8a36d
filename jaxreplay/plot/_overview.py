"""Combines all plots of a state in one figure."""

from typing import TYPE_CHECKING

from jaxreplay import Buffer, Sample, State
from jaxreplay.plot import _histograms, _rings, _style
from jaxreplay.plot._data import AnyBuffer, stats, stored_and_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def overview(
    buffer: AnyBuffer, state: State | Sample | None = None, sample: Sample | None = None
) -> "Figure":
    """Draws `episodes`, `priorities`, `rewards`, `returns` and `lengths` in one new figure.

    `priorities` is left out if the buffer has none and all anchors are equally likely. `returns`
    and `lengths` are left out for plain items, which have no episodes.

    Args:
        buffer: The buffer that made `state`, or a `StatefulBuffer`.
        state: One state, without a batch axis. Leave it out with a `StatefulBuffer`.
        sample: A batch-major sample to lay over the episodes.

    Examples:
        >>> from jaxreplay import StatefulBuffer
        >>> replay = StatefulBuffer(Buffer(8), example=0)
        >>> replay.add(7)
        >>> overview(replay).get_suptitle()
        '1 of 8 steps stored, 1 added, 0 whole episodes'
    """
    stored, rows, resolved_state = stored_and_rows(buffer, state, sample)
    summary = stats(buffer, resolved_state)
    while not isinstance(buffer, Buffer):
        buffer = buffer.buffer
    chance = stored.probability[stored.probability > 0]
    uneven = buffer.priority is not None or (chance != chance[:1]).any()

    heights = [_style.height(len(stored.size))] * (2 if uneven else 1) + [_histograms.HEIGHT]
    figure = _style.pyplot().figure(figsize=(_style.WIDTH, sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(heights), 1 if stored.plain else 3, height_ratios=heights)
    _rings.draw_episodes(figure.add_subplot(grid[0, :]), stored, rows)
    if uneven:
        _rings.draw_priorities(figure.add_subplot(grid[1, :]), stored)
    _histograms.draw_rewards(figure.add_subplot(grid[-1, 0]), summary)
    if not stored.plain:
        _histograms.draw_returns(figure.add_subplot(grid[-1, 1]), stored)
        _histograms.draw_lengths(figure.add_subplot(grid[-1, 2]), stored)
    figure.suptitle(
        f"{summary.size:,} of {summary.capacity:,} steps stored, {summary.added:,} added, "
        f"{summary.episodes:,} whole episodes"
    )
    return figure
