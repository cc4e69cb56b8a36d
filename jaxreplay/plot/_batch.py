"""Plots the rows of a sample."""

from typing import TYPE_CHECKING

import numpy as np

from jaxreplay import Sample, Step, Transition
from jaxreplay.plot import _style
from jaxreplay.plot._data import DrawnRows
from jaxreplay.plot._style import EMPTY, EPISODES

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def batch(sample: Sample, *, ax: "Axes | None" = None) -> "Axes":
    """Draws a sample's rows, the episodes in them, how those end, and the padding.

    Up to 16 rows of 32 steps, it writes each step's `id.step`. A transition is shown as the steps
    that it sums. If each row is a single step, it draws a table instead: where each row came from,
    its reward, discount and flags, and its weight.

    Args:
        sample: A batch-major sample of any view.
        ax: Where to draw; by default in a new figure.

    Examples:
        >>> import jax
        >>> from jaxreplay import Buffer, Windows
        >>> buffer = Buffer(8, view=Windows(3))
        >>> sample = buffer.sample(buffer.extend(buffer.init(0), [7, 8, 9]), jax.random.key(0), 1)
        >>> [text.get_text() for text in batch(sample).texts]
        ['0', '1', '2']
    """
    rows = DrawnRows.of(sample)
    count, length = rows.mask.shape
    ax = _style.axes(ax, _style.height(count))
    if length == 1:
        return _draw_table(ax, sample)
    begun = np.cumsum(rows.mask, axis=1) > 1
    shade = np.where(rows.mask, np.cumsum(rows.first & begun, axis=1) % 2, 2)
    _style.cells(ax, _style.rgb(*EPISODES, EMPTY)[shade])
    ax.set(xlabel="position in the row", ylabel="row")
    numbered = count <= _style.FEW_BANDS and length <= 32
    label = "id.step" if numbered else "step"
    if (shade == 1).any():
        _style.swatch(ax, f"{label}, shaded by episode", *EPISODES)
    else:
        _style.swatch(ax, label, EPISODES[0])
    _style.swatch(ax, "padding", EMPTY)
    _style.mark_ends(ax, rows.terminated, rows.truncated)
    for row, column in np.argwhere(rows.mask & numbered).tolist():
        ax.text(column, row, str(rows.step[row, column]), ha="center", va="center", size=8)
    _style.legend(ax)
    return ax


def _draw_table(ax: "Axes", sample: Sample) -> "Axes":
    """A column for each number of a row, shaded from its least value to its greatest."""
    names = ("reward", "discount", "terminated", "truncated")
    is_step = isinstance(sample.data, Step | Transition)
    columns = {"env": sample.id.env, "id.step": sample.id.step, "timestep": sample.timestep}
    columns |= {name: getattr(sample.data, name, None) for name in names if is_step}
    columns |= {name: getattr(sample, name) for name in ("return_to_go", "probability", "weight")}
    columns = {name: x for name, x in columns.items() if x is not None}
    mask = np.ravel(sample.mask)
    # Rewards of several agents are averaged.
    table = np.stack(
        [np.asarray(x, float).reshape(len(mask), -1).mean(1) for x in columns.values()], 1
    )
    real = np.ma.masked_invalid(np.where(mask[:, None], table, np.nan))
    low, high = real.min(0), real.max(0)
    scale = _style.pyplot().get_cmap("Blues").with_extremes(bad=EMPTY)
    shade = (real - low) / np.ma.where(high > low, high - low, 1)
    _style.cells(ax, shade, cmap=scale, vmin=-0.15, vmax=1.8)
    ranges = [
        " to ".join(map(_number, sorted({least, greatest} - {None})))
        for least, greatest in zip(low.tolist(), high.tolist(), strict=True)
    ]
    ax.set_xticks(range(len(columns)), map("{}\n{}".format, columns, ranges), size=8)
    ax.set(ylabel="row")
    if len(mask) <= _style.FEW_BANDS:
        for row, column in np.argwhere(np.broadcast_to(mask[:, None], table.shape)).tolist():
            ax.text(column, row, _number(table[row, column]), ha="center", va="center", size=8)
    _style.swatch(ax, "least to greatest", "#e7f1fa", "#4695c8")
    _style.swatch(ax, "padding, or not finite", EMPTY)
    _style.legend(ax)
    return ax


def _number(x: float) -> str:
    return f"{x:,.0f}" if float(x).is_integer() else f"{x:.3g}"
