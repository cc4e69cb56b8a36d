"""Plots the rows of a sample."""

from typing import TYPE_CHECKING

import numpy as np

from jaxreplay import Sample
from jaxreplay.plot import _style
from jaxreplay.plot._data import Rows
from jaxreplay.plot._style import EMPTY, EPISODES

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def batch(sample: Sample, *, ax: "Axes | None" = None) -> "Axes":
    """Draws a sample's rows, the episodes in them, how those end, and the padding.

    Up to 16 rows of 32 steps, it writes each step's `id.step`. A transition is shown as the steps
    that it sums.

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
    rows = Rows.of(sample)
    count, length = rows.mask.shape
    ax = _style.axes(ax, _style.height(count))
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
