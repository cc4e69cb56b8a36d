import re
import runpy
import shlex
import sys
import tomllib
from pathlib import Path

import nbformat
import pytest
from IPython.core.interactiveshell import InteractiveShell
from matplotlib import pyplot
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


def pip_arguments(path):
    """Runs the install cell in IPython, with a `%pip` that only records its arguments."""
    calls, shell = [], InteractiveShell(user_ns={})
    shell.register_magic_function(calls.append, magic_name="pip")
    shell.run_cell(install_cell(path)).raise_error()
    return [argument for call in calls for argument in shlex.split(call)]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.slow
def test_the_install_cell_asks_for_what_the_notebook_imports_only_if_it_is_missing(
    path, monkeypatch, tmp_path
):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it.
    assert pip_arguments(path) == []
    monkeypatch.setitem(sys.modules, "jaxreplay", None)
    install, quiet, source, *packages = pip_arguments(path)
    assert (install, quiet, source[:3]) == ("install", "-q", "..[")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = source[3:-1].split(",")
    brought = [r for extra in extras for r in project["optional-dependencies"][extra]]
    brought, packages = (
        {re.match(r"\w+", requirement)[0] for requirement in requirements}
        for requirements in ([*brought, *project["dependencies"], "jaxreplay"], packages)
    )
    code = "\n".join(cell.source for cell in code_cells(nbformat.read(path, as_version=4)))
    imported = set(re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE))
    assert packages == imported - brought - sys.stdlib_module_names


@pytest.mark.slow
def test_the_gymnasium_notebook_resumes_after_a_stop(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    cells = code_cells(nbformat.read(*RUNNER["find"](["5"]), as_version=4))[1:]
    code = "\n".join(cell.source for cell in cells).replace("UPDATES = 6_000", "UPDATES = 100")
    first_half, second_half = code.split("replay, log = train(until=UPDATES)")
    exec(first_half, names := {})
    learn, held = names["learn"], len(names["replay"])

    def press_stop(*_):
        raise KeyboardInterrupt

    names["learn"] = press_stop
    replay, log = names["train"](until=100)
    assert log["updates"] == 50
    assert len(replay) == held + names["NUM_ENVS"]  # What was added before the stop is kept.

    names["learn"] = learn
    exec("replay, log = train(until=UPDATES)" + second_half, names)
    pyplot.close("all")
    assert (names["log"]["updates"], names["log"]["resumed"]) == (100, [50, 50])
    steps = names["replay"].contents()
    inside = steps.mask[1:] & ~steps.first[1:]
    assert inside.sum() > held
    assert (steps.data.next_obs[:-1] == steps.data.obs[1:])[
        inside
    ].all()  # No episodes were joined.


def test_the_runner_refuses_unknown_names_and_failing_cells(tmp_path):
    with pytest.raises(ValueError, match="Choose from .*1_quickstart"):
        RUNNER["find"](["nothing"])
    broken = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("1 / 0")])
    nbformat.write(broken, tmp_path / "broken.ipynb")
    with pytest.raises(CellExecutionError, match="ZeroDivisionError"):
        RUNNER["run"](tmp_path / "broken.ipynb")
