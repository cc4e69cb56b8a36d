"""Results as a Markdown table."""

from collections.abc import Iterable
from typing import TextIO

from benchmarks.timing import FLOOR, OURS, Outcome, Result

HEADER = (
    "| Work | Ours, µs | Floor, µs | Ours / floor | Against | Its µs | We are (quartiles) "
    "| Compile, s | Note |\n|---|--:|--:|--:|---|--:|--:|--:|---|"
)


def two_digits(x: float) -> str:
    x = float(f"{x:.2g}")
    return f"{x:,.0f}" if x >= 10 else f"{x:#.2g}"


def comparison(quartiles: list[float]) -> str:
    """From the quartiles of another's time over ours."""
    slower = quartiles[1] < 1
    low, median, high = map(two_digits, sorted(1 / x if slower else x for x in quartiles))
    words = "level" if median == "1.0" else f"{median}x {'slower' if slower else 'faster'}"
    return f"{words} ({low}-{high})"


def others(outcome: Outcome) -> list[tuple[str, Result]]:
    """All that ours is compared with, the fastest first."""
    found = [item for item in outcome.results.items() if item[0] not in (OURS, FLOOR)]
    return sorted(found, key=lambda item: item[1].ratio_quartiles[1])


def _notes(result: Result) -> list[str]:
    copies = f"copies of its store or tree: {result.copies}"
    return [note for note in (result.copies and copies, result.note) if note]


def _against(name: str, other: Result, ours: Result) -> list[str]:
    seconds = ours.compile_seconds, other.compile_seconds
    compiling = " : ".join(two_digits(x) for x in seconds if x)
    notes = _notes(other)
    sizes = ours.bytes_per_step or 0, other.bytes_per_step or 0
    if min(sizes) > 1000:  # Only for images does memory decide what fits.
        notes.append("bytes per step {:,.0f} : {:,.0f}".format(*sizes))
    time = two_digits(other.microseconds)
    return [name, time, comparison(other.ratio_quartiles), compiling, "; ".join(notes)]


def lines(work: str, outcome: Outcome) -> str:
    """One piece of work, with a line for each comparison and for each buffer that was skipped."""
    start, ends = [work, "", "", ""], []
    if ours := outcome.results.get(OURS):
        start[1] = two_digits(ours.microseconds)
        if floor := outcome.results.get(FLOOR):
            start[2:] = two_digits(floor.microseconds), two_digits(1 / floor.ratio_quartiles[1])
        ends = [_against(name, other, ours) for name, other in others(outcome)]
        if ours.copies:
            ends.append([OURS, "", "", "", "; ".join(_notes(ours))])
    for name, why in outcome.skipped.items():
        ends.append([name, "", "", "", why[:200].replace("|", "/")])
    first, *rest = ends or [[""] * 5]
    return "\n".join([line(start + first), *(line([""] * 4 + end) for end in rest)])


def line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def write_line(file: TextIO, text: str) -> None:
    """Prints `text` and writes it through, so that a run that is cut short keeps what it has."""
    print(text, flush=True)
    print(text, file=file, flush=True)
