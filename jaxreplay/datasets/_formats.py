"""Tells the formats apart, by what is in the file or folder."""

import json
import os
import re
from pathlib import Path
from typing import Any

from jaxreplay.datasets import _d4rl, _hdf5, _minari, _npz, _tianshou, _vault
from jaxreplay.datasets._recording import MINARI_ID, Recording

_KNOWN = "a Minari dataset, a D4RL or Tianshou HDF5 file, a flashbax Vault or an .npz file"


def read(source: Any) -> Recording:
    if hasattr(source, "iterate_episodes"):
        return _minari.read(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"path must be a path or a Minari dataset id, got {type(source).__name__}.")
    path = Path(source).expanduser()
    if path.is_dir():
        return _read_folder(path)
    if path.exists():
        return _read_file(path)
    if isinstance(source, str) and re.fullmatch(MINARI_ID, source):
        return _read_folder(_minari.folder_of(source))
    raise FileNotFoundError(f"{path} does not exist. Give the path of {_KNOWN}.")


def _read_file(path: Path) -> Recording:
    if path.name == "main_data.hdf5" and (path.parent / "metadata.json").is_file():
        return _read_folder(path.parent)
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(b"PK"):
        return _npz.read(path)
    # HDF5 allows other bytes in front of its signature.
    if start == b"\x89HDF\r\n\x1a\n" or path.suffix.lower() in (".h5", ".hdf5"):
        with _hdf5.opened(path) as file:
            return (_tianshou if _tianshou.recognises(file) else _d4rl).read(file)
    hint = " It looks like a pickle, which is never loaded." if start.startswith(b"\x80") else ""
    raise ValueError(f"{path} is not {_KNOWN}.{hint}")


def _read_folder(folder: Path) -> Recording:
    if _vault.recognises(folder):
        return _vault.read(folder, _metadata(folder))
    for data in (folder, folder / "data"):
        if (data / "metadata.json").is_file() and "minari_version" in _metadata(data):
            return _minari.read_folder(data, _metadata(data))
    # flashbax keeps the runs of a Vault side by side, under its name.
    vaults = sorted(filter(_vault.recognises, folder.iterdir()))
    if len(vaults) == 1:
        return _read_folder(vaults[0])
    if vaults:
        names = [vault.name for vault in vaults]
        raise ValueError(f"{folder} holds the Vaults {names}. Give the path of one of them.")
    raise ValueError(
        f"{folder} is not {_KNOWN}. What jaxreplay.save wrote is read by jaxreplay.load."
    )


def _metadata(folder: Path) -> dict[str, Any]:
    path = folder / "metadata.json"
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
