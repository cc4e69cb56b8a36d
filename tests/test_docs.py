"""Every Python block of the README and the manual runs."""

import os
import runpy
import sys
import types

import pytest

from tests.pages import BLOCK, ROOT

PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(p.read_text())
]


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, marks=pytest.mark.slow if "recipes" in p.name else ()) for p in PAGES],
    ids=lambda page: page.name,
)
def test_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    module, text = types.ModuleType(page.stem + "_page"), page.read_text()
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))  # Tracebacks point at the page.
        exec(compile(lines_before + block[1], str(page), "exec"), vars(module))


def test_the_reference_is_that_of_the_docstrings():
    for name, text in runpy.run_path(str(ROOT / "docs/reference.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text() == text, "Run python docs/reference.py."
