import base64
import re
import runpy
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient.exceptions import CellExecutionError

ROOT = Path(__file__).parent.parent
RUNNER = runpy.run_path(str(ROOT / "notebooks" / "run.py"))
NOTEBOOKS = RUNNER["find"]([])


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


def install_cell(path):
    return code_cells(nbformat.read(path, as_version=4))[0].source


@pytest.mark.slow
def test_the_quickstart_runs_and_its_agents_learn(monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # Most of its time is compiling.
    notebook = RUNNER["run"](NOTEBOOKS[0])
    printed = "".join(o.text for o in outputs(notebook) if o.get("name") == "stdout")
    returns = [int(n) for line in re.findall("final returns?:(.*)", printed) for n in line.split()]
    assert len(returns) == 5
    assert sorted(returns)[2] > 250  # Random play gets about 22.


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_saved_outputs_are_those_of_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert any("image/png" in output.get("data", {}) for output in outputs(notebook))
    for output in outputs(notebook):
        assert output.output_type != "error" and output.get("name") != "stderr"
        text = output.get("text") or output.data.get("text/plain", "")
        assert not re.search(r"(?<![\w.])/[\w.-]+/[\w.-]+", text), "an absolute path"
    assert install_cell(path) == install_cell(NOTEBOOKS[0])


def test_the_manuals_picture_is_the_tours():
    cells = nbformat.read(*RUNNER["find"](["2"]), as_version=4).cells
    (cell,) = (cell for cell in cells if "picture" in cell.metadata)
    png = base64.b64decode(cell.outputs[-1].data["image/png"])
    assert (ROOT / cell.metadata.picture).read_bytes() == png


@pytest.mark.parametrize(
    ("source", "wanted"),
    [("..", "..[notebooks]"), ("git+file:///clone", "jaxreplay[notebooks] @ git+file:///clone")],
)
def test_the_install_cell_calls_pip_only_if_it_must(monkeypatch, source, wanted):
    calls = []

    def failing_pip(command, **_):
        calls.append(command)
        return subprocess.CompletedProcess(command, 1, stderr=b"what pip said")

    monkeypatch.setattr(subprocess, "run", failing_pip)
    cell = install_cell(NOTEBOOKS[0]).replace('SOURCE = ".."', f"SOURCE = {source!r}")
    exec(cell, {})
    assert calls == []

    monkeypatch.setitem(sys.modules, "jaxreplay", None)
    with pytest.raises(RuntimeError, match="SOURCE=.*\nwhat pip said"):
        exec(cell, {})
    assert calls == [[sys.executable, "-m", "pip", "install", wanted]]


def test_the_runner_refuses_unknown_names_and_failing_cells(tmp_path):
    with pytest.raises(ValueError, match="Choose from .*1_quickstart"):
        RUNNER["find"](["nothing"])
    broken = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("1 / 0")])
    nbformat.write(broken, tmp_path / "broken.ipynb")
    with pytest.raises(CellExecutionError, match="ZeroDivisionError"):
        RUNNER["run"](tmp_path / "broken.ipynb")
