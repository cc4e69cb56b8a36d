"""Every Python block of the README and the manual runs."""

import os
import re
import runpy
import subprocess
import sys
import types

import pytest

from tests.datasets import lerobot
from tests.pages import BLOCK, ROOT, run_blocks

RECIPES = sorted(ROOT.glob("docs/recipes*.md"))  # tests/recipes runs those.
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text()) and page not in RECIPES
]
QUICK = ("README.md", "index.md")


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, marks=() if p.name in QUICK else pytest.mark.slow) for p in PAGES],
    ids=lambda page: page.name,
)
def test_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    if page.name == "robots.md":
        lerobot.write(tmp_path / "pick", 3)
        lerobot.write(tmp_path / "wipe", 2, tasks=["wipe the table"] * 3, first=100)
    module = types.ModuleType(page.stem + "_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    run_blocks(page, module)


@pytest.mark.slow
def test_the_page_on_testing_passes_under_pytest(tmp_path):
    file = tmp_path / "test_loop.py"
    file.write_text("\n\n".join(BLOCK.findall((ROOT / "docs/testing.md").read_text())))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(file)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "6 passed" in result.stdout, result.stdout


@pytest.mark.parametrize("page", RECIPES, ids=lambda page: page.name)
def test_every_recipe_has_a_test(page):
    tests = "".join(file.read_text() for file in ROOT.glob("tests/recipes/*.py"))
    sections = re.findall(
        r"^##+ (.*)\n((?:(?!#+ [A-Z].*\n\n).*\n)*)", page.read_text(), re.MULTILINE
    )
    titles = [title for title, text in sections if BLOCK.search(text)]
    assert titles and [title for title in titles if f'block("{title}"' not in tests] == []


def test_the_site_lists_every_page():
    listed = re.findall(r"[\w-]+\.md", (ROOT / "mkdocs.yml").read_text())
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))


def test_the_reference_is_that_of_the_docstrings():
    for name, text in runpy.run_path(str(ROOT / "docs/reference.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text() == text, "Run python docs/reference.py."
