"""The Python blocks of the README and the manual."""

import re
import types
from pathlib import Path

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def run_blocks(page, module, heading=None):
    """Runs a page's blocks in order; with a `heading`, its first block and that section's."""
    text = page.read_text()
    start = text.index(f"# {heading}\n") if heading else 0
    stop = (text + "\n## ").index("\n##", start) if heading else len(text)
    for i, block in enumerate(BLOCK.finditer(text)):
        if i == 0 or start <= block.start() < stop:
            lines_before = "\n" * text.count("\n", 0, block.start(1))  # For tracebacks.
            exec(compile(lines_before + block[1], str(page), "exec"), vars(module))


def recipe(page, heading, **given):
    """The names that a recipe defines. `given` are those that it leaves to the reader."""
    module = types.ModuleType("recipe")
    vars(module).update(given)
    run_blocks(ROOT / "docs" / page, module, heading)
    return module
