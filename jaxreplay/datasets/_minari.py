"""Minari datasets, read through the `minari` package."""

import collections
import importlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.datasets import _hdf5
from jaxreplay.datasets._recording import (
    PADDED_INFOS,
    Arrays,
    Recording,
    Unreadable,
    flatten,
    require,
)

# Minari cuts these out of an env's spec before it parses it.
_OBSOLETE = ('"order_enforce": true,', '"apply_api_compatibility": false,', '"autoreset": false, ')


def folder_of(dataset_id: str) -> Path:
    folder = require("minari.storage").get_dataset_path(dataset_id)
    if not folder.is_dir():
        raise FileNotFoundError(
            f"{dataset_id} is neither a path nor a Minari dataset on this machine. "
            f"If it is a published dataset, run: minari download {dataset_id}"
        )
    return folder


def read_folder(folder: Path, metadata: dict[str, Any]) -> Recording:
    if not {"observation_space", "action_space"} <= metadata.keys():
        _check_env(folder, metadata.get("env_spec"))
    if (folder / "main_data.hdf5").exists():
        with _hdf5.opened(folder / "main_data.hdf5"):
            pass  # Checked here, since Minari follows whatever the file points to.
    try:
        return read(require("minari").MinariDataset(folder))
    except (AssertionError, OSError, KeyError) as error:
        raise ValueError(f"The Minari dataset in {folder} is damaged: {error!r}") from error


def _check_env(folder: Path, spec: Any) -> None:
    """Minari finds a missing space by calling every entry point of the env's spec."""
    try:
        trimmed = spec
        for text in _OBSOLETE:
            trimmed = trimmed.replace(text, "")
        specs = [json.loads(spec), json.loads(trimmed)]
        names = [
            part["entry_point"] for one in specs for part in (one, *one["additional_wrappers"])
        ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"The Minari dataset in {folder} is damaged: it lacks a space, and has no valid "
            "env_spec to take it from."
        ) from error
    for name in names:
        if not _is_env_class(str(name)):
            raise ValueError(
                f"The Minari dataset in {folder} lacks a space, and Minari would call {name!r} to "
                "find it. That is no Gymnasium env class that is registered or imported. If it "
                "is one, import its module first. If you trust the dataset, pass "
                f"minari.MinariDataset({str(folder)!r}) in place of the path."
            )


def _is_env_class(entry_point: str) -> bool:
    gymnasium = require("gymnasium")
    module, _, name = entry_point.partition(":")
    # An import runs code too, so the file's word alone causes none.
    if any(spec.entry_point == entry_point for spec in gymnasium.registry.values()):
        importlib.import_module(module)
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return isinstance(found, type) and issubclass(found, gymnasium.Env)


def read(dataset: Any) -> Recording:
    metadata = dataset.storage.metadata if hasattr(dataset, "storage") else {}
    padded = {f"infos/{name}" for name in metadata.get(PADDED_INFOS, ())}
    columns = collections.defaultdict(list)
    for episode in dataset.iterate_episodes():
        if len(episode.rewards):
            for name, array in _rows(episode, padded).items():
                columns[name].append(array)
    steps = sum(map(len, columns.get("rewards", ())))
    if metadata.get("data_format") in ("arrow", "parquet") and steps != dataset.total_steps:
        raise ValueError(
            f"Minari read {steps:,} of this dataset's {dataset.total_steps:,} steps, as it does "
            "with very long episodes in arrow and parquet. Write it again with data_format='hdf5'."
        )
    episodes = len(columns.get("rewards", ()))
    arrays: Arrays = {}
    for name in list(columns):
        parts = columns.pop(name)
        if len(parts) != episodes or len({part.shape[1:] for part in parts}) > 1:
            arrays[name] = Unreadable("is missing or differently shaped in some episodes")
        else:
            arrays[name] = np.concatenate(parts)
    return Recording(arrays)


def _rows(episode: Any, padded: set[str]) -> dict[str, np.ndarray]:
    """One row for each step. What also has a row for the reset is split in two, to keep both."""
    length = len(episode.rewards)
    names = ("observations", "actions", "rewards", "terminations", "truncations", "infos")
    tree = {name: getattr(episode, name) for name in names}
    rows = {}
    for name, leaf in flatten(tree, lambda x: isinstance(x, list)).items():
        array = np.atleast_1d(leaf)
        if name in padded:
            rows[name] = array[:length]
        elif len(array) == length + 1 and name.startswith(("observations", "infos")):
            rows[name], rows[f"next_{name}"] = array[:-1], array[1:]
        else:
            rows[name] = array
    # A collector that is stopped or reset may leave an episode with no flag.
    rows["truncations"] = np.append(rows["truncations"][:-1], True)
    return rows
