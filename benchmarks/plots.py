"""Results as plots. They need matplotlib."""

from pathlib import Path

from benchmarks import report
from benchmarks.rows import CAPACITIES
from benchmarks.timing import OURS, Outcome


def speed_ups(outcomes: dict[str, Outcome], title: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    fastest = {}
    for work, outcome in outcomes.items():
        peers = [item for item in report.others(outcome) if not item[0].startswith(OURS)]
        for name, peer in peers[:1]:
            fastest[f"{work} ({name})"] = peer.ratio_quartiles
    figure, axes = plt.subplots(figsize=(9, 1.4 + 0.3 * len(fastest)), layout="constrained")
    for label, (low, median, high) in fastest.items():
        color = "tab:blue" if median >= 1 else "tab:red"
        axes.barh(label, median - 1, left=1, color=color, xerr=[[median - low], [high - median]])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="speed-up over the fastest peer: median and quartiles")
    ticks = [0.25, 0.5, 1, 1.5, 2, 3, 5, 10]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.invert_yaxis()
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=110)


def capacities(runs: dict[str, dict[str, list[float]]], path: Path) -> None:
    """One panel for each run, such as each version of JAX, with each view's microseconds."""
    import matplotlib.pyplot as plt

    size = (1.8 + 3.6 * len(runs), 3.8)
    figure, panels = plt.subplots(
        1, len(runs), figsize=size, sharey=True, squeeze=False, layout="constrained"
    )
    for axes, (title, views) in zip(panels[0], runs.items(), strict=True):
        for view, times in views.items():
            axes.loglog(CAPACITIES, times, marker=".", label=view)
        axes.set(title=title, xlabel="capacity, steps", ylim=(3, 1000))
        axes.grid(alpha=0.3)
    panels[0, 0].set_ylabel("add + sample, µs")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=110)
