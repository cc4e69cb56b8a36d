"""Checks values on JAX's default device, and times the main rows there beside flashbax.

Each item runs in a process of its own, since a TPU serves one at a time and one that hangs must not
hold up the rest. Results are written as they come.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import jax

from benchmarks import report, rows

ROOT = Path(__file__).parent.parent


def _tests(*names: str) -> list[str]:
    # If a test stalls, its stack is printed before its process is ended.
    options = ["--as-shipped", "-q", "--tb=short", "-o", "faulthandler_timeout=60"]
    return ["pytest", *options, "-m", "slow or not slow", *(f"tests/{name}" for name in names)]


def _row(name: str) -> list[str]:
    return ["benchmarks", name, "--peer", "flashbax", "--repeats", "5"]


_HISTORIES = "core/test_model.py::test_random_histories"

# The most telling come first, in case time runs out.
ITEMS = {
    "values: n-step transitions": _tests(f"{_HISTORIES}[transitions]"),
    "time: transitions": _row("transitions, 64 envs"),
    "values: every dtype, bit for bit": _tests("methods/test_dtypes.py"),
    "time: 4,096 envs, batch of 32,768": _row("4,096 envs, batch of 32,768"),
    "values: StatefulBuffer": _tests(
        "stateful/test_buffer.py::test_random_histories[hooks, frames]"
    ),
    "time: prioritized 3-step": _row("prioritized 3-step"),
    "values: storage of every width, masked writes": _tests("xla/test_storage.py"),
    "values: priorities and frames": _tests(f"{_HISTORIES}[prioritized frames]"),
    "time: 3-step transitions": _row("3-step transitions"),
    "time: windows": _row("windows inside episodes"),
    "time: frame stacks": _row("frame stacks"),
    "values: returns, tapes": _tests(f"{_HISTORIES}[frames, sequences]"),
    "time: queue": _row("queue"),
    "time: recent": _row("recent"),
}


def _run(command: list[str], seconds: float) -> tuple[str, str]:
    """The outcome, and what the command printed that is worth keeping."""
    with tempfile.TemporaryDirectory() as folder:
        timed = command[0] == "benchmarks"
        command = [sys.executable, "-u", "-m", *command, *(["--out", folder] if timed else [])]
        try:
            done = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=seconds)
        except subprocess.TimeoutExpired as stopped:
            return "STOPPED", _tail((stopped.stdout or b"") + (stopped.stderr or b""))
        if done.returncode:
            return "FAILED", _tail(done.stdout + done.stderr)
        tables = [file.read_text() for file in Path(folder).glob("*.md")]
        return "ok", "".join(tables) or done.stdout.decode().splitlines()[-1]


def _backend(seconds: float) -> tuple[str, str]:
    """The default backend and its device, asked in a process that then lets go of the device."""
    code = "import jax; print(jax.default_backend(), jax.devices()[0].device_kind, sep='\\n')"
    done = subprocess.run(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, timeout=seconds, check=True
    )
    backend, device = done.stdout.splitlines()[-2:]
    return backend, device


def _tail(output: bytes) -> str:
    return "\n".join(["```", *output.decode(errors="replace").splitlines()[-60:], "```"])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("only", nargs="*", help="run only the items whose name has one of these")
    parser.add_argument("--minutes", type=float, default=7.8, help="when to stop")
    parser.add_argument("--cpu", action="store_true", help="run even if JAX finds only a CPU")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results/device.md")
    args = parser.parse_args(argv)
    names = rows.chosen(ITEMS, args.only)
    if not names:
        parser.error(f"no item matches; the items are: {'; '.join(ITEMS)}")

    deadline = time.monotonic() + 60 * args.minutes
    backend, device = _backend(120)
    if backend == "cpu" and not args.cpu:
        parser.error("JAX found only a CPU. Install JAX for your accelerator, or pass --cpu.")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    outcomes = []
    with args.out.open("w") as file:
        report.write_line(file, f"# Backend {backend}, device {device}, JAX {jax.__version__}\n")
        for name in names:
            start = time.monotonic()
            seconds = min(deadline - start, 15 * args.minutes)
            outcome, text = _run(ITEMS[name], seconds) if seconds > 5 else ("NOT RUN", "")
            report.write_line(
                file, f"## {name}: {outcome}, {time.monotonic() - start:.0f} s\n\n{text}\n"
            )
            outcomes.append(outcome)
    print(f"{outcomes.count('ok')} of {len(names)} items are ok; written to {args.out}")
    sys.exit(set(outcomes) != {"ok"})


if __name__ == "__main__":
    main()
