"""Shows the images of a sample."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxreplay import Sample, _arguments
from jaxreplay._sample import is_rows
from jaxreplay._xla import is_key
from jaxreplay.plot import _style
from jaxreplay.plot._data import check_sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LEAST_SIDE = 5  # Shorter axes are colours or stacks.
_MOST_FRAMES = 8
_GAP = 0.03


def frames(sample: Sample, *, rows: int = 4, paths: str | Sequence[str] | None = None) -> "Figure":
    """Shows a sample's images: a line for each row, with its action and reward.

    Each camera has its frames side by side, by time and then by stack, and at most 8 of them,
    evenly spaced. A last axis of 3, or of a multiple of 3, is colour. Other images are grey, or if
    they are floats, such as depth, coloured by value. Padding is hatched.

    Args:
        sample: A batch-major sample of any view.
        rows: How many rows to show, from the first.
        paths: The leaves or subtrees of `data` to show, such as `"obs/wrist"`. By default, all
            that have two neighbouring axes of 5 or more, outside the action.

    Examples:
        >>> import jax
        >>> from jaxreplay import Buffer, Step
        >>> buffer, step = Buffer(8), Step({"camera": np.zeros((16, 16, 3), np.uint8)}, reward=1.0)
        >>> sample = buffer.sample(buffer.add(buffer.init(step), step), jax.random.key(0), 1)
        >>> frames(sample).axes[0].get_title()
        'obs/camera'
    """
    check_sample(sample)
    if sample.anchor.env.ndim != 1 or not len(sample.mask):
        raise ValueError(f"sample must have one or more rows, got a mask of {sample.mask.shape}.")
    count = min(_arguments.integer("rows", rows), len(sample.mask))
    leaves = list(_leaves(sample.data, sample.mask, count))
    cameras = [_Camera.of(leaf) for leaf in _chosen(leaves, paths)]

    widths = [camera.width for camera in cameras]
    side = min(1.6, 15 / sum(widths))  # The height of a frame, in inches.
    size = max(side * sum(widths), 2.5) + 1.2, count * (side + 0.5) + 0.3
    figure, grid = _style.pyplot().subplots(
        count, len(cameras), figsize=size, width_ratios=widths, squeeze=False, layout="constrained"
    )
    told = [leaf for leaf in leaves if leaf.field in ("action", "reward")]
    for row, line in enumerate(grid):
        for ax, camera in zip(line, cameras, strict=True):
            camera.draw(ax, row)
            ax.set_title("" if row else camera.title, size=10)
        env, step = (int(x[row]) for x in sample.anchor)
        line[0].set_ylabel(f"row {row}" + f"\nenv {env}, step {step}" * (env >= 0), size=8)
        if sample.mask.ndim == 1:
            line[0].set_xlabel(_caption(told, row, 0), size=8, loc="left")
        else:
            times, starts = np.unique(cameras[0].times, return_index=True)
            labels = [f"position {t}\n{_caption(told, row, t)}" for t in times]
            line[0].set_xticks(starts * cameras[0].aspect, labels, size=7, ha="left")
    return figure


class _Leaf(NamedTuple):
    """A leaf's first rows, as `[B, L, ...]`, and their `[B, L]` mask. `L` may be 1."""

    path: str
    values: np.ndarray
    mask: np.ndarray
    is_nested: bool

    @property
    def field(self) -> str:
        return self.path.partition("/")[0]

    @property
    def height_axis(self) -> int | None:
        """The first of the two neighbouring axes whose shorter one is longest."""
        shape = self.values.shape
        pairs = [i for i in range(2, len(shape) - 1) if min(shape[i : i + 2]) >= _LEAST_SIDE]
        return max(pairs, key=lambda i: min(shape[i : i + 2]), default=None)


def _leaves(data: Any, mask: Any, count: int, prefix: str = "") -> Iterator[_Leaf]:
    for keys, x in jax.tree.leaves_with_path(data, is_rows):
        path = "/".join(
            filter(None, (prefix, jax.tree_util.keystr(keys, simple=True, separator="/")))
        )
        if is_rows(x):  # Chunks and custom views give each part a mask of its own.
            yield from _leaves(x.data, x.mask, count, path)
        elif not is_key(x):
            values, real = np.asarray(x[:count]), np.asarray(mask[:count])
            if real.ndim == 1:
                values, real = values[:, None], real[:, None]
            yield _Leaf(path or "item", values, real, bool(prefix))


def _chosen(leaves: list[_Leaf], paths: str | Sequence[str] | None) -> list[_Leaf]:
    images = [leaf for leaf in leaves if leaf.height_axis]
    chosen = []
    for path in [paths] if isinstance(paths, str) else paths or ():
        if not (found := [x for x in images if f"{x.path}/".startswith(f"{path}/")]):
            known = ", ".join(leaf.path for leaf in images) or "none"
            raise ValueError(f"paths has {path!r}, which names no image. The images are: {known}.")
        chosen += found
    if not chosen:
        # In a sequence, next_obs would repeat the frames of obs.
        repeated = (
            "next_obs" if any(x.field == "obs" and x.mask.shape[1] > 1 for x in images) else ""
        )
        chosen = [leaf for leaf in images if leaf.field not in ("action", repeated)]
    if not chosen:
        shapes = ", ".join(f"{leaf.path} {list(leaf.values.shape[2:])}" for leaf in leaves)
        raise ValueError(
            f"sample has no image: no leaf has two neighbouring axes of {_LEAST_SIDE} or more. "
            f"It has {shapes or 'no data'}. Try plot.batch."
        )
    return chosen


class _Camera(NamedTuple):
    """`[B, N, H, W, 1 or 3]` frames, their `[B, N]` mask, and each one's position in the row."""

    title: str
    images: np.ndarray
    mask: np.ndarray
    times: np.ndarray
    colouring: dict[str, Any]

    @classmethod
    def of(cls, leaf: _Leaf) -> "_Camera":
        x, axis = leaf.values, leaf.height_axis or 2
        colours = 3 if x.ndim > axis + 2 and x.shape[-1] % 3 == 0 else 1
        x = x.reshape(*x.shape[: axis + 2], -1, colours)
        x = np.moveaxis(x, -2, axis).reshape(len(x), -1, *x.shape[axis : axis + 2], colours)
        length = leaf.mask.shape[1]
        shown = np.linspace(0, x.shape[1] - 1, min(x.shape[1], _MOST_FRAMES)).round().astype(int)
        times = shown // (x.shape[1] // length)
        images, mask = x[:, shown].astype(np.float32), leaf.mask[:, times]

        real = images[mask][np.isfinite(images[mask])]
        low, high = (float(real.min()), float(real.max())) if real.size else (0.0, 1.0)
        title = leaf.path + f", {len(shown)} of {x.shape[1]} frames" * (len(shown) < x.shape[1])
        if colours == 3:
            if low >= 0 and high <= 255:
                low, high = 0, 1 if high <= 1 and x.dtype != np.uint8 else 255
            images = np.nan_to_num((images - low) / (high - low or 1)).clip(0, 1)
            return cls(title, images, mask, times, {})
        is_grey = x.dtype in (bool, np.uint8)
        title += f"\n{low:.4g} to {high:.4g}" * (not is_grey)
        scale = {"cmap": "gray" if is_grey else "viridis", "vmin": low, "vmax": high}
        return cls(title, images, mask, times, scale)

    @property
    def aspect(self) -> float:
        return self.images.shape[3] / self.images.shape[2]

    @property
    def width(self) -> float:
        return len(self.times) * self.aspect

    def draw(self, ax: "Axes", row: int) -> None:
        for i, (image, is_real) in enumerate(zip(self.images[row], self.mask[row], strict=True)):
            left, right = i * self.aspect, (i + 1) * self.aspect - _GAP
            ax.imshow(image, extent=(left, right, 0, 1), **self.colouring)
            if not is_real:
                hatch: Any = {
                    "facecolor": "#ffffff99",
                    "edgecolor": _style.TRUNCATED,
                    "hatch": "//",
                }
                ax.fill_between([left, right], 0, 1, linewidth=0, gid="padding", **hatch)
                box = {"facecolor": "white", "linewidth": 0, "pad": 1.5}
                ax.text((left + right) / 2, 0.5, "padding", ha="center", size=8, bbox=box)
        ax.set(xlim=(0, self.width), ylim=(0, 1), xticks=[], yticks=[])
        ax.tick_params(length=0)
        ax.spines[:].set_visible(False)


def _caption(leaves: list[_Leaf], row: int, time: int) -> str:
    """The first numbers of the action and the reward. Those of a chunk run over its real steps."""
    lines = []
    for field in ("action", "reward"):
        steps = [slice(None) if x.is_nested else slice(time, time + 1) for x in leaves]
        parts = [
            x.values[row, at][x.mask[row, at]].ravel().astype(float)
            for x, at in zip(leaves, steps, strict=True)
            if x.field == field
        ]
        if len(values := np.concatenate([[], *parts])):
            numbers = [f"{x:.0f}" if x.is_integer() else f"{x:.3g}" for x in values[:2]]
            lines.append(f"{field} {', '.join(numbers)}" + ", …" * (len(values) > 2))
    return "\n".join(lines)
