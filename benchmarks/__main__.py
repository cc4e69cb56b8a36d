"""Times jaxreplay beside its peers, on JAX's default device, and writes a table and a plot."""

import argparse
import gc
import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import jax

from benchmarks import plots, programs, report, rows
from benchmarks.data import MAX_RUNS
from benchmarks.timing import FLOOR, OURS, Outcome, measure

PEERS = ("flashbax", "brax", "jaxued", "cpprb", "stable-baselines3", "tianshou", "torchrl", "torch")


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{os.cpu_count()} cores of {model[1] if model else platform.processor()}"
    return cpu if jax.default_backend() == "cpu" else f"{jax.devices()[0].device_kind}, {cpu}"


def versions() -> str:
    installed = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    return ", ".join(f"{name} {installed[name]}" for name in ("jax", *PEERS) if name in installed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("only", nargs="*", help="run only these rows, or those whose name has one of these")
    add("--list", action="store_true", help="print the names of the rows, and run nothing")
    add("--capacity", action="store_true", help="time against capacity instead")
    add("--repeats", type=int, default=9, choices=range(2, MAX_RUNS), metavar=f"2..{MAX_RUNS - 1}")
    add("--out", type=Path, default=Path(__file__).parent / "results", help="a folder")
    add("--peer", default="", help="time only the peers whose name has this")
    add("--scale", type=float, default=1.0, help="shrink stores and runs by this factor, to try it")
    add(
        "--compile-for",
        nargs="+",
        choices=programs.TARGETS,
        help="time nothing, and tabulate what the loops compile to for absent accelerators",
    )
    return parser


def _run(chosen: dict[str, rows.Row], args: argparse.Namespace, stem: str) -> dict[str, Outcome]:
    """Writes each row as it ends: rounded to a table, and in full to a JSON file."""
    outcomes = {}
    with (args.out / f"{stem}.md").open("w") as table:
        scaled = "" if args.scale == 1 else f" Sizes are scaled by {args.scale:g}."
        report.write_line(table, f"{hardware()}. {versions()}.{scaled}\n\n{report.HEADER}")
        for work, row in chosen.items():
            builders = {
                name: build
                for name, build in row.builders(args.scale).items()
                if name.startswith((OURS, FLOOR)) or args.peer in name
            }
            outcomes[work] = measure(builders, args.repeats)
            report.write_line(table, report.lines(work, outcomes[work]))
            full = {
                work: {name: result._asdict() for name, result in outcome.results.items()}
                for work, outcome in outcomes.items()
            }
            (args.out / f"{stem}.json").write_text(json.dumps(full, indent=1))
            gc.collect()
    return outcomes


def _capacity_runs(folder: Path) -> dict[str, dict[str, list[float]]]:
    """Those of earlier calls too, the oldest first."""
    return {
        "{1}, JAX {2}".format(*file.stem.split("-")): {
            view: [result["microseconds"] for result in results.values()]
            for view, results in json.loads(file.read_text()).items()
        }
        for file in sorted(folder.glob("capacity-*.json"), key=lambda file: file.stat().st_mtime)
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if not 0 < args.scale <= 1:
        parser.error("--scale must be above 0 and at most 1")
    if args.scale != 1 and (args.capacity or args.compile_for):
        parser.error("--scale does not go with --capacity or --compile-for")
    known = rows.CAPACITY_ROWS if args.capacity else rows.ROWS
    names = programs.LOOPS if args.compile_for else known
    for part in args.only:
        if not rows.chosen(names, [part]):
            parser.error(f"no row matches {part!r}; the rows are: {'; '.join(names)}")
    if args.list:
        return print("\n".join(rows.chosen(names, args.only)))
    args.out.mkdir(parents=True, exist_ok=True)
    if args.compile_for:
        return programs.tabulate(args.compile_for, args.only, args.out / "compiled.md")

    backend = jax.default_backend()
    stem = f"capacity-{backend}-{jax.__version__}" if args.capacity else backend
    outcomes = _run({name: known[name] for name in rows.chosen(known, args.only)}, args, stem)
    try:
        if args.capacity:
            plots.capacities(_capacity_runs(args.out), args.out / "capacity.png")
        else:
            plots.speed_ups(outcomes, hardware(), args.out / f"{backend}.png")
    except ModuleNotFoundError as error:
        print(f"\nskipping the plot, since {error.name} is not installed")
    print(f"\nwritten to {args.out}")


if __name__ == "__main__":
    main()
