"""The colours, marks and legends that the plots share."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# There is no green, which many readers cannot tell from red or orange.
EPISODES = ("#a6c8e4", "#d3e4f2")  # Neighbours alternate.
OPEN = "#f3e6c0"
EMPTY = "#eeeeee"
INK = "#222222"
TRUNCATED = "#e66100"
DRAWN = "#7b2fa8"
BARS = "#1769aa"

WIDTH = 9  # inches
# Beyond these, single steps are too small to see.
FEW_BANDS = 16
FEW_COLUMNS = 100


def pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            'jaxreplay.plot needs matplotlib, the "plot" extra: pip install ".[plot]" in a clone.'
        ) from error
    return pyplot


def axes(ax: "Axes | None", height: float) -> "Axes":
    return ax or pyplot().subplots(figsize=(WIDTH, height), layout="constrained")[1]


def height(bands: int) -> float:
    """Returns the height in inches of a plot with one horizontal band per env, or per row."""
    return min(1.4 + 0.45 * bands, 4.5)


def is_small(shape: tuple[int, ...]) -> bool:
    return shape[0] <= FEW_BANDS and shape[1] <= FEW_COLUMNS


def rgb(*colours: str) -> np.ndarray:
    return np.array([list(bytes.fromhex(colour[1:])) for colour in colours], np.float32) / 255


def cells(ax: "Axes", values: np.ndarray, start: int = 0, **colouring: Any) -> Any:
    """Draws the steps as one image, which is fast even for a million of them."""
    bands, columns = values.shape[:2]
    left, right, bottom, top = extent = (start - 0.5, start + columns - 0.5, bands - 0.5, -0.5)
    image = ax.imshow(values, aspect="auto", interpolation="nearest", extent=extent, **colouring)
    if bands <= FEW_BANDS:
        ax.hlines(top + np.arange(1, bands), left, right, "white", linewidth=3)
    if is_small(values.shape):
        ax.vlines(left + np.arange(1, columns), top, bottom, "white", linewidth=0.7)
    ax.set(xlim=(left, right), ylim=(bottom, top))
    ax.locator_params(integer=True, min_n_ticks=1)
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return image


def mark_ends(ax: "Axes", terminated: np.ndarray, truncated: np.ndarray, start: int = 0) -> None:
    """Marks the last steps of episodes, and counts them in the legend."""
    for name, ends, colour, dashes, side in (
        ("terminated", terminated, INK, "-", -1),
        ("truncated", truncated, TRUNCATED, (0, (1.5, 0.7)), 1),
    ):
        band, column = np.nonzero(ends)
        x = start + column + 0.48
        line: dict[str, Any] = {"color": colour, "linewidth": 2.5}
        if is_small(ends.shape):
            line["linestyle"] = dashes
            ax.vlines(x, band - 0.46, band + 0.46, gid=name, **line)
        else:
            _ticks(ax, x, band + 0.22 * side, len(ends), color=colour, gid=name)
        ax.plot([], [], label=f"{name} ({len(band):,})", **line)


def _ticks(ax: "Axes", x: np.ndarray, y: np.ndarray, bands: int, **style: Any) -> None:
    """Draws ticks half a band high. Dense ticks are paler, and sparse ones are drawn on top."""
    # Sizes are in points, roughly.
    width = 72 * WIDTH
    tall = 72 * (height(bands) - 1.2)
    size = max(0.4 * tall / bands, 2.5)
    covered = len(x) * size / (width * tall)
    alpha = float(np.clip(0.1 / max(covered, 0.1), 0.02, 1))
    if len(x) <= 100:
        size = max(size, 6)
    zorder = 2 + 1 / (2 + len(x))
    ax.plot(x, y, "|", markersize=size, markeredgewidth=1.2, alpha=alpha, zorder=zorder, **style)


def swatch(ax: "Axes", label: str, *colours: str) -> None:
    """Adds a legend entry for one colour, or for two that alternate."""
    halves = {"fillstyle": "left", "markerfacecoloralt": colours[-1], "markeredgewidth": 0}
    ax.plot([], [], "s", color=colours[0], markersize=11, label=label, **halves)  # type: ignore[arg-type]


def legend(ax: "Axes", columns: int = 4) -> None:
    spacing = {"columnspacing": 1.2, "handletextpad": 0.4, "handlelength": 1.5, "borderpad": 0}
    ax.legend(
        loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, frameon=False, fontsize=9, **spacing
    )
