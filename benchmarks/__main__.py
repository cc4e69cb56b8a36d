"""Times jaxreplay beside its peers, on JAX's default device, and writes a table and a plot."""

import argparse
import gc
import importlib.metadata
import json
import os
import platform
import re
from functools import partial
from pathlib import Path

import jax

from benchmarks import programs, report, rows
from benchmarks.timing import Loop, race

PACKAGES = ("jax", "flashbax", "brax", "cpprb", "stable-baselines3", "tianshou", "torchrl")


def hardware():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{os.cpu_count()} cores of {model[1] if model else platform.processor()}"
    return cpu if jax.default_backend() == "cpu" else f"{jax.devices()[0].device_kind}, {cpu}"


def versions():
    installed = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    return ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)


def measure(name, builders, repeats, peer):
    contenders = {}
    for contender, build in builders.items():
        if contender != rows.OURS and peer not in contender:
            continue
        try:
            built = build()
            contenders[contender] = built.contender() if isinstance(built, Loop) else built
        except ModuleNotFoundError as error:
            print(f"{name}: skipping {contender}, since {error.name} is not installed")
        except Exception as error:
            if contender == rows.OURS:
                raise
            print(f"{name}: skipping {contender}, which failed to start: {error!r}")
    results = race(contenders, repeats) if rows.OURS in contenders else {}
    print(name, {who: round(r["microseconds"], 1) for who, r in results.items()}, flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help="run only the rows whose name has one of these")
    parser.add_argument("--capacity", action="store_true", help="time against capacity instead")
    parser.add_argument("--repeats", type=int, default=15, choices=range(2, 20), metavar="2..19")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--peer", default="", help="time only the peers whose name has this")
    parser.add_argument(
        "--compile-for",
        nargs="+",
        choices=programs.TARGETS,
        help="time nothing, and tabulate what the loops compile to for absent accelerators",
    )
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    if args.compile_for:
        return programs.tabulate(args.compile_for, args.only, args.out / "compiled.md")

    works = {v: partial(rows.capacities, v) for v in rows.VIEWS} if args.capacity else rows.ROWS
    chosen = rows.chosen(works, args.only)
    if not chosen:
        parser.error(f"no row matches; the rows are: {'; '.join(works)}")
    results = {}
    for name in chosen:
        if row := measure(name, works[name](), args.repeats, args.peer):
            results[name] = row
        gc.collect()

    backend = jax.default_backend()
    if args.capacity:
        (args.out / f"capacity-{backend}-{jax.__version__}.json").write_text(json.dumps(results))
        files = sorted(args.out.glob("capacity-*.json"), key=lambda file: file.stat().st_mtime)
        runs = {"{1}, JAX {2}".format(*f.stem.split("-")): json.loads(f.read_text()) for f in files}
        plot = partial(report.plot_capacities, runs, args.out / "capacity.png")
    else:
        text = f"{hardware()}. {versions()}.\n\n{report.table(results)}\n"
        print(f"\n{text}")
        (args.out / f"{backend}.md").write_text(text)
        plot = partial(report.plot_speed_ups, results, hardware(), args.out / f"{backend}.png")
    try:
        plot()
    except ModuleNotFoundError as error:
        print(f"skipping the plot, since {error.name} is not installed")
    print(f"written to {args.out}")


if __name__ == "__main__":
    main()
