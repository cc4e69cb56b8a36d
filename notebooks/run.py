"""Runs the notebooks, each in a fresh kernel and an empty folder.

python notebooks/run.py              # all of them
python notebooks/run.py 1 2_tour     # those whose names start like this
python notebooks/run.py --save 1     # and store the new outputs in the file
"""

import argparse
import base64
import io
import os
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

FOLDER = Path(__file__).resolve().parent


def find(names: list[str]) -> list[Path]:
    """The notebooks whose file names start with the given ones; with none given, all."""
    every = sorted(FOLDER.glob("*.ipynb"))
    chosen = []
    for name in names or [""]:
        matches = [path for path in every if path.name.startswith(Path(name).name)]
        if not matches:
            raise ValueError(
                f"No notebook is named {name!r}. Choose from {[p.stem for p in every]}."
            )
        chosen += matches
    return chosen


def run(path: Path) -> nbformat.NotebookNode:
    """Returns the notebook with new outputs. A cell that fails raises `CellExecutionError`."""
    notebook = nbformat.read(path, as_version=4)
    env = os.environ | {
        # The notebooks of a clone test that clone, whatever else is installed.
        "PYTHONPATH": os.pathsep.join(filter(None, [str(FOLDER.parent), os.getenv("PYTHONPATH")])),
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
    }
    client = NotebookClient(notebook, timeout=900, record_timing=False, coalesce_streams=True)
    with tempfile.TemporaryDirectory() as folder:
        return client.execute(cwd=folder, env=env)


def save(notebook: nbformat.NotebookNode, path: Path) -> None:
    """Stores the outputs. Pictures are reduced to 256 colours, which more than halves them."""
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if png := output.get("data", {}).get("image/png"):
                image = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
                image = image.quantize(256, Image.Quantize.MAXCOVERAGE)
                image.save(small := io.BytesIO(), "png", optimize=True)
                output.data["image/png"] = base64.b64encode(small.getvalue()).decode()
    nbformat.write(notebook, path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="notebooks to run (default: all)")
    parser.add_argument("--save", action="store_true", help="store the outputs in the notebooks")
    arguments = parser.parse_args()
    try:
        paths = find(arguments.names)
    except ValueError as error:
        parser.error(str(error))
    for path in paths:
        print(f"Running {path.name}", flush=True)
        notebook = run(path)
        if arguments.save:
            save(notebook, path)


if __name__ == "__main__":
    main()
