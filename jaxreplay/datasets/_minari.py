"""Minari datasets, read through the `minari` package."""

import errno
import importlib
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.datasets import _hdf5
from jaxreplay.datasets._recording import (
    PADDED_INFOS,
    Arrays,
    Recording,
    flatten,
    require,
    unless_numbers,
)
from jaxreplay.datasets._sources import Lazy, Spool, rows

# Minari cuts these out of an env's spec before it parses it.
_OBSOLETE = ('"order_enforce": true,', '"apply_api_compatibility": false,', '"autoreset": false, ')
_BATCH = 256


def folder_of(dataset_id: str) -> Path:
    folder = require("minari.storage").get_dataset_path(dataset_id)
    if not folder.is_dir():
        fix = f"If it is a published dataset, run: minari download {dataset_id}"
        if "/" not in dataset_id:  # All that Minari publishes have a namespace.
            fix = (
                "If it is a D4RL name, pass D4RL's HDF5 file or d4rl.qlearning_dataset(env). For "
                "the ids of Minari's versions, run: minari list remote"
            )
        raise FileNotFoundError(
            f"{dataset_id} is neither a path nor a Minari dataset on this machine. {fix}"
        )
    return folder


def read_folder(folder: Path, metadata: dict[str, Any]) -> Recording:
    if not {"observation_space", "action_space"} <= metadata.keys():
        _check_env(folder, metadata.get("env_spec"))
    if (folder / "main_data.hdf5").exists():
        with _hdf5.opened(folder / "main_data.hdf5"):
            pass  # Checked here, since Minari follows whatever the file points to.

    def episodes() -> Iterator[Arrays]:
        try:
            yield from _episodes(require("minari").MinariDataset(folder))
        except (AssertionError, OSError, KeyError) as error:
            if getattr(error, "errno", None) == errno.ENOSPC:  # The spool's disk, not the dataset.
                raise
            raise ValueError(f"The Minari dataset in {folder} is damaged: {error!r}") from error

    return Recording(episodes(), axes="T")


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
    return Recording(_episodes(dataset), axes="T")


def _episodes(dataset: Any) -> Iterator[Arrays]:
    metadata = dataset.storage.metadata if hasattr(dataset, "storage") else {}
    padded = {f"infos/{name}" for name in metadata.get(PADDED_INFOS, ())}
    steps, spool = 0, Spool()  # Minari decodes an episode whole, so it is asked for each just once.
    # While Minari keeps its HDF5 file open, it gathers some 30 kB of headers for each episode.
    indices = dataset.episode_indices
    batches = (indices[start : start + _BATCH] for start in range(0, len(indices), _BATCH))
    for episode in itertools.chain.from_iterable(map(dataset.iterate_episodes, batches)):
        if len(episode.rewards):
            steps += len(episode.rewards)
            yield _rows(episode, padded, spool)
    if metadata.get("data_format") in ("arrow", "parquet") and steps != dataset.total_steps:
        raise ValueError(
            f"Minari read {steps:,} of this dataset's {dataset.total_steps:,} steps, as it does "
            "with very long episodes in arrow and parquet. Write it again with data_format='hdf5'."
        )


def _rows(episode: Any, padded: set[str], spool: Spool) -> Arrays:
    """One row per step. What also has a row for the reset is split in two, to keep both."""
    length = len(episode.rewards)
    names = ("observations", "actions", "rewards", "terminations", "truncations", "infos")
    tree = {name: getattr(episode, name) for name in names}
    # A collector that is stopped or reset may leave an episode with no flag.
    tree["truncations"] = np.append(tree["truncations"][:-1], True)
    arrays: Arrays = {}
    for name, leaf in flatten(tree, lambda x: isinstance(x, list)).items():
        array = np.atleast_1d(leaf)[: length if name in padded else None]
        kept = unless_numbers(array.dtype) or spool.keep([array], array.shape, array.dtype)
        arrays[name] = kept
        if len(array) == length + 1 and name.startswith(("observations", "infos")):
            for start, half in enumerate((name, f"next_{name}")):
                arrays[half] = rows(kept, start, start + length) if isinstance(kept, Lazy) else kept
    return arrays
