"""Results as a Markdown table and as plots."""

from benchmarks.rows import CAPACITIES
from benchmarks.timing import FLOOR, OURS


def _number(x):
    return "" if x is None else f"{x:,.0f}" if x >= 100 else f"{x:.3g}"


def _peers(row):
    return {name: result for name, result in row.items() if name not in (OURS, FLOOR)}


def table(results):
    lines = [
        "| Work | Ours, µs | Floor, µs | Peer | Peer, µs | Speed-up (quartiles) | Compile, s |",
        "|---|--:|--:|---|--:|--:|--:|",
    ]
    for work, row in results.items():
        floor = row.get(FLOOR, {}).get("microseconds")
        start = [work, _number(row[OURS]["microseconds"]), _number(floor)]
        for name, peer in _peers(row).items():
            low, median, high = peer["ratio_quartiles"]
            seconds = row[OURS]["compile_seconds"], peer["compile_seconds"]
            compiling = "{:.2f} : {:.2f}".format(*seconds) if all(seconds) else ""
            speed_up = f"{median:.2f} ({low:.2f}-{high:.2f})"
            lines.append(line([*start, name, _number(peer["microseconds"]), speed_up, compiling]))
            start = [""] * 3
        if start[0]:
            lines.append(line(start + [""] * 4))
    if stacks := results.get("frame stacks"):
        sizes = [
            f"{n} {r['bytes_per_step']:,.0f}" for n, r in stacks.items() if r["bytes_per_step"]
        ]
        lines += ["", f"Bytes for each step, frame stacks: {', '.join(sizes)}."]
    return "\n".join(lines)


def line(cells):
    return f"| {' | '.join(cells)} |"


def plot_speed_ups(results, title, path):
    import matplotlib.pyplot as plt

    fastest = {}
    for work, row in results.items():
        if _peers(row) and not work.startswith("return-to-go"):
            name, peer = min(_peers(row).items(), key=lambda item: item[1]["ratio_quartiles"][1])
            fastest[f"{work} ({name})"] = peer["ratio_quartiles"]
    figure, axes = plt.subplots(figsize=(8, 1.4 + 0.3 * len(fastest)), layout="constrained")
    for label, (low, median, high) in fastest.items():
        colour = "tab:blue" if median >= 1 else "tab:red"
        axes.barh(label, median - 1, left=1, color=colour, xerr=[[median - low], [high - median]])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="speed-up over the fastest peer: median and quartiles")
    ticks = [0.25, 0.5, 1, 1.5, 2, 3, 5, 10]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.invert_yaxis()
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=110)


def plot_capacities(runs, path):
    """One panel for each run, such as each version of JAX."""
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(
        1,
        len(runs),
        figsize=(1.8 + 3.6 * len(runs), 3.8),
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    for axes, (title, results) in zip(panels[0], runs.items(), strict=True):
        for view, row in results.items():
            axes.loglog(
                CAPACITIES, [r["microseconds"] for r in row.values()], marker=".", label=view
            )
        axes.set(title=title, xlabel="capacity, steps", ylim=(3, 1000))
        axes.grid(alpha=0.3)
    panels[0, 0].set_ylabel("add + sample, µs")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=110)


def write_line(file, text):
    """Prints `text` and writes it through, so that a run that is cut short keeps what it has."""
    print(text, flush=True)
    print(text, file=file, flush=True)
