"""Plots of a state, with one band per env."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxreplay import Sample, State
from jaxreplay.plot import _style
from jaxreplay.plot._data import AnyBuffer, DrawnRows, StoredSteps, stored_and_rows
from jaxreplay.plot._style import DRAWN, EMPTY, EPISODES, INK, OPEN

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FEWEST_COLUMNS = 20
_NUMBERED_ROWS = 6


def episodes(
    buffer: AnyBuffer,
    state: State | Sample | None = None,
    sample: Sample | None = None,
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draws each env's episodes, how they ended and the write position, under a sample's rows.

    Each env is a ring of `T` slots, with a step in column `id.step % T`. The newest step is
    therefore just left of the write position, and in a full ring the oldest is just right of it.
    While the steps fit in half of the columns, only the filled part is drawn, by `id.step`.

    Up to 16 envs of 100 columns, dots mark the steps that the default view can draw as anchors.
    Beyond that, terminations are ticks in the upper half of an env's band and truncations in the
    lower half, and ticks that crowd are paler.

    Args:
        buffer: The buffer that made `state`, or a `StatefulBuffer`.
        state: One state, without a batch axis. Leave it out with a `StatefulBuffer`.
        sample: A batch-major sample. Each row is a line over the steps that it holds or sums,
            with a dot on its anchor. Up to six rows are numbered, as in `batch`. Steps that are
            no longer stored are left out.
        ax: Where to draw; by default in a new figure.

    Returns:
        The axes. Their legend is `ax.get_legend()`.

    Examples:
        >>> from jaxreplay import Buffer, StatefulBuffer
        >>> replay = StatefulBuffer(Buffer(8), example=0)
        >>> replay.extend(np.arange(11))
        >>> episodes(replay, replay.sample(2)).get_xlabel()
        'id.step modulo 8'
    """
    stored, rows, _ = stored_and_rows(buffer, state, sample)
    return draw_episodes(_style.axes(ax, _style.height(len(stored.size))), stored, rows)


def priorities(
    buffer: AnyBuffer, state: State | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Draws each step's chance of being the default view's anchor, laid out as in `episodes`.

    The colour scale is logarithmic, and steps that cannot be drawn are grey.

    Args:
        buffer: The buffer that made `state`, or a `StatefulBuffer`.
        state: One state, without a batch axis. Leave it out with a `StatefulBuffer`.
        ax: Where to draw; by default in a new figure.

    Examples:
        >>> from jaxreplay import Buffer
        >>> buffer = Buffer(4)
        >>> ax = priorities(buffer, buffer.extend(buffer.init(0), [10, 11]))
        >>> ax.images[0].get_array().tolist()
        [[0.5, 0.5, None, None]]
    """
    stored = StoredSteps.of(buffer, state)
    return draw_priorities(_style.axes(ax, _style.height(len(stored.size))), stored)


def draw_episodes(ax: "Axes", stored: StoredSteps, rows: DrawnRows | None) -> "Axes":
    columns = _Columns.of(stored)
    shade = columns.arrange(np.where(stored.open, 2, np.cumsum(stored.first, axis=1) % 2))
    shade[~columns.arrange(stored.mask)] = 3
    columns.draw(ax, _style.rgb(*EPISODES, EPISODES[0] if stored.plain else OPEN, EMPTY)[shade])
    if stored.plain:
        _style.swatch(ax, "stored", EPISODES[0])
    else:
        _style.swatch(ax, "finished episodes, in alternating shades", *EPISODES)
        _style.swatch(ax, "open episode", OPEN)
        ends = columns.arrange(stored.terminated), columns.arrange(stored.truncated)
        _style.mark_ends(ax, *ends, columns.start)
    _style.swatch(ax, "empty", EMPTY)
    _mark_write_position(ax, columns)
    if _style.is_small(shade.shape):
        env, column = np.nonzero(columns.arrange(stored.probability > 0))
        x, y = columns.start + column, env + 0.36
        ax.plot(x, y, ".", color=INK, markersize=4, label="anchor", gid="anchor")
    if rows is not None:
        _overlay_sample(ax, columns, rows)
    _style.legend(ax)
    return ax


def draw_priorities(ax: "Axes", stored: StoredSteps) -> "Axes":
    columns = _Columns.of(stored)
    chance = np.ma.masked_equal(columns.arrange(stored.probability), 0)
    low, high = (float(chance.min()), float(chance.max())) if chance.count() else (1.0, 1.0)
    if high < 10 * low:  # A narrower scale would exaggerate rounding errors.
        low, high = np.sqrt(low * high / 10), np.sqrt(low * high * 10)
    colours = _style.pyplot().get_cmap("BuPu")(np.linspace(0.25, 1, 64))  # Paler would look grey.
    scale = _style.pyplot().matplotlib.colors.ListedColormap(colours).with_extremes(bad=EMPTY)
    image = columns.draw(ax, chance, cmap=scale, norm="log", vmin=low, vmax=high)
    bar = ax.figure.colorbar(image, cax=ax.inset_axes((1.015, 0, 0.015, 1)), label="chance per row")
    bar.ax.tick_params(which="minor", labelright=False)
    _style.swatch(ax, "empty, or cannot be drawn", EMPTY)
    _mark_write_position(ax, columns)
    _style.legend(ax)
    return ax


class _Columns(NamedTuple):
    """Maps steps to `width` plot columns, numbered from `start`."""

    stored: StoredSteps
    start: int
    width: int

    @classmethod
    def of(cls, stored: StoredSteps) -> "_Columns":
        slots = stored.mask.shape[1]
        used = stored.size > 0
        start = int(stored.oldest[used].min()) if used.any() else 0
        filled = int((stored.oldest + stored.size)[used].max(initial=start)) - start
        width = max(filled + filled // 30 + 1, _FEWEST_COLUMNS)
        if 2 * filled > slots or width >= slots:
            return cls(stored, 0, slots)
        return cls(stored, start, width)

    def x(self, env: np.ndarray, position: np.ndarray) -> np.ndarray:
        """Returns the column of the step that comes `position` steps after an env's oldest."""
        offset = self.stored.oldest[env] + position - self.start
        return self.start + offset % self.stored.mask.shape[1]

    def arrange(self, field: np.ndarray) -> np.ndarray:
        """Turns `[E, T]`, oldest first, into `[E, width]`."""
        position = self.start + np.arange(self.width) - self.stored.oldest[:, None]
        return np.take_along_axis(field, position % field.shape[1], axis=1)

    def draw(self, ax: "Axes", values: np.ndarray, **colouring: Any) -> Any:
        slots = self.stored.mask.shape[1]
        most = self.stored.size.max()
        part = f"id.step (only the filled part: {most:,} of {slots:,} slots per env)"
        ax.set(xlabel=part if self.width < slots else f"id.step modulo {slots:,}", ylabel="env")
        return _style.cells(ax, values, self.start, **colouring)


def _mark_write_position(ax: "Axes", columns: _Columns) -> None:
    size = columns.stored.size
    env = np.flatnonzero(size)
    few = len(size) <= _style.FEW_BANDS
    x, y = columns.x(env, size[env]) - 0.5, env - 0.42 * few
    style: dict[str, Any] = {"color": "white", "markeredgecolor": INK, "markersize": 7}
    ax.plot([], [], "v", label="write position", **style)
    if not few:
        style |= {"markersize": 2, "markeredgewidth": 0.3}
    ax.plot(x, y, "v", gid="write position", clip_on=False, in_layout=False, zorder=4, **style)


def _overlay_sample(ax: "Axes", columns: _Columns, rows: DrawnRows) -> None:
    stored = columns.stored

    def place(env: np.ndarray, step: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        position = (step - stored.oldest[env]) % 2**32
        return columns.x(env, position), (env >= 0) & (position < stored.size[env])

    count = len(rows.mask)
    small = _style.is_small((len(stored.size), columns.width))
    offset = 0.68 * ((np.arange(count) + 0.5) / count - 0.5) - 0.06  # Keeps rows apart in a band.
    x, shown = place(*rows.anchor)
    y = rows.anchor.env + offset
    size = 30 if small else 12
    ax.scatter(x[shown], y[shown], size, DRAWN, linewidths=0, zorder=3, gid="drawn anchors")

    x, shown = place(rows.env, rows.step)
    y = rows.env + offset[:, None]
    shown = shown & rows.mask
    line: dict[str, Any] = {"color": DRAWN, "linewidth": 2.5 if small else 1.5, "zorder": 3}
    ax.hlines(y[shown], x[shown] - 0.5, x[shown] + 0.5, gid="drawn", **line)
    numbered = count <= _NUMBERED_ROWS
    label = "drawn row, with its number" if numbered else "drawn row"
    ax.plot([], [], "o-", markersize=5, label=label, **line)
    if numbered:  # Number each contiguous piece, since a row may jump or wrap.
        continues = shown[:, :-1] & (np.diff(x) == 1) & (np.diff(rows.env) == 0)
        disc = {"boxstyle": "circle,pad=0.12", "color": DRAWN}
        text: dict[str, Any] = {"ha": "center", "va": "center", "size": 7, "weight": "bold"}
        for row, at in np.argwhere(shown & ~np.pad(continues, ((0, 0), (1, 0)))):
            ax.text(x[row, at], y[row, at], str(row), color="white", bbox=disc, zorder=5, **text)
