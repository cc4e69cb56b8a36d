"""Exports a buffer's episodes as a Minari dataset."""

import functools
import json
import re
import shutil
import uuid
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay import Buffer, State, Step, _arguments
from jaxreplay._methods import executor_of
from jaxreplay._ops import read as ops
from jaxreplay.datasets._columns import joined
from jaxreplay.datasets._infer.ends import has_inner_jumps
from jaxreplay.datasets._recording import (
    MINARI_ID,
    PADDED_INFOS,
    PyTree,
    flatten,
    nest,
    require,
)

# Arrow splits a table into batches of this many rows, and Minari reads each batch as an episode.
_ARROW_ROWS = 2**15


def to_minari(
    dataset_id: str,
    buffer: Buffer,
    state: State,
    *,
    env: Any = None,
    final_obs: Literal["repeat", "drop_step"] | None = None,
    **metadata: Any,
) -> Any:
    """Writes every stored step as a new local Minari dataset, and returns the `MinariDataset`.

    Open episodes are written as truncated. `extras` and `continuation` become Minari's `infos`.
    Observations are written as they were added: not normalized, and not as JPEG.
    The dataset is created atomically, so a call that failed can be retried.

    Args:
        dataset_id: Such as `"cartpole/random-v0"`. Minari keeps it under `MINARI_DATASETS_PATH`.
        buffer: A buffer of `Step`s that have `action` and `reward`.
        state: Its state.
        env: A Gymnasium env, or its id, to take the spaces from. Without it they are boxes as
            wide as the dtypes, unless `observation_space` and `action_space` are given.
        final_obs: Needed without `next_obs`, since Minari wants an observation after each
            episode. `"repeat"` writes the last one twice. `"drop_step"` does so only after a
            termination, and otherwise leaves out the last action and reward.
        **metadata: For `minari.create_dataset_from_buffers`, such as `author` or `data_format`.

    Examples:
        >>> import os, tempfile, warnings
        >>> from unittest import mock
        >>> step = Step(obs=0.0, action=1, reward=2.0, next_obs=1.0)
        >>> buffer = Buffer(8)
        >>> state = buffer.add(buffer.init(step), step)
        >>> with (
        ...     tempfile.TemporaryDirectory() as folder,
        ...     mock.patch.dict(os.environ, MINARI_DATASETS_PATH=folder),
        ...     warnings.catch_warnings(action="ignore"),  # Minari asks for an author and more.
        ... ):
        ...     to_minari("tiny-v0", buffer, state)[0].observations.tolist()
        [0.0, 1.0]
    """
    if not isinstance(dataset_id, str) or not re.fullmatch(MINARI_ID, dataset_id):
        raise ValueError(f"dataset_id must read like 'cartpole/random-v0', got {dataset_id!r}.")
    _arguments.choice("final_obs", final_obs, ("repeat", "drop_step", None))
    minari = require("minari")
    gymnasium = require("gymnasium")
    folder = require("minari.storage").get_dataset_path(dataset_id)
    if folder.exists():
        raise _already_exists(dataset_id, folder)
    steps = _stored_steps(buffer, state)
    if steps.next_obs is None and final_obs is None:
        raise ValueError(
            "Minari needs each episode's final observation, but next_obs is not recorded. Pass "
            "final_obs='drop_step' to drop the last step of episodes that did not terminate, "
            "or final_obs='repeat' to write the last observation twice."
        )
    if has_inner_jumps(jax.tree.map(joined, steps)):
        raise ValueError(
            "Minari stores each observation once, but inside an episode some next_obs is not the "
            "next step's obs. Mark such steps as truncated when you add them."
        )

    if isinstance(env, str | gymnasium.envs.registration.EnvSpec):
        env = gymnasium.make(env)
    for name, tree in (("observation_space", steps.obs), ("action_space", steps.action)):
        space = metadata.get(name, getattr(env, name, None))
        metadata[name] = _widest_space(gymnasium.spaces, tree) if space is None else space
        _check_space(name, metadata[name], tree)

    stops = np.flatnonzero(steps.terminated | steps.truncated) + 1
    episodes = (
        _episode(jax.tree.map(lambda x, rows=slice(start, stop): x[rows], steps), final_obs)
        for start, stop in zip([0, *stops[:-1]], stops, strict=True)
    )
    kept = [episode for episode in episodes if len(episode["rewards"])]
    extra_metadata: dict[str, Any] = {"dataset_id": dataset_id}
    if metadata.get("data_format") in ("arrow", "parquet"):
        extra_metadata[PADDED_INFOS] = sorted(
            {name for episode in kept for name in _as_table(episode)}
        )
    buffers = [require("minari.data_collector").EpisodeBuffer(**episode) for episode in kept]
    metadata = {"jpeg_encoding": False} | metadata

    # Write under a temporary id: Minari leaves a failed write behind, which would block a retry.
    draft_id = f"{dataset_id}-unfinished-{uuid.uuid4().hex[:8]}-v0"
    draft = folder.with_name(draft_id.rpartition("/")[2])
    try:
        minari.create_dataset_from_buffers(draft_id, buffers, env=env, **metadata)
        file = draft / "data" / "metadata.json"
        file.write_text(json.dumps(json.loads(file.read_bytes()) | extra_metadata))
        if folder.exists():
            raise _already_exists(dataset_id, folder)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return minari.MinariDataset(folder / "data")


def _already_exists(dataset_id: str, folder: Path) -> ValueError:
    return ValueError(
        f"The Minari dataset {dataset_id} already exists. Pass another dataset_id, or delete "
        f"{folder}."
    )


def _as_table(episode: dict[str, Any]) -> list[str]:
    """Pads the infos in place to one row per observation, and returns the padded names."""
    length = len(episode["rewards"])
    if episode["rewards"].ndim > 1:
        raise ValueError(
            "Minari's arrow and parquet formats hold one reward per step, but the buffer's "
            f"have the shape {episode['rewards'].shape[1:]}. Pass data_format='hdf5'."
        )
    if length >= _ARROW_ROWS:
        raise ValueError(
            f"Minari's arrow and parquet formats cannot read back an episode of {_ARROW_ROWS:,} "
            f"steps or more, and one has {length:,}. Pass data_format='hdf5'."
        )
    # Minari cannot read back nested infos or arrays of scalars, so use flat names and lists.
    infos = flatten(episode["infos"])
    padded = [name for name, x in infos.items() if len(x) == length]
    infos |= {name: _followed_by(infos[name], np.zeros_like(infos[name][:1])) for name in padded}
    episode["infos"] = {name: list(x) if x.ndim == 1 else x for name, x in infos.items()}
    return padded


def _stored_steps(buffer: Buffer, state: State) -> Step:
    """Returns `[N, ...]` steps in plain dicts and tuples, env by env, truncating open episodes."""
    stored = buffer.contents(state)
    if (
        not isinstance(stored.data, Step)
        or stored.data.action is None
        or stored.data.reward is None
    ):
        raise ValueError("Minari needs Steps with action and reward. Record them in the buffer.")
    if state.layout.takes_stacks:
        read = functools.partial(executor_of(buffer).run, ops.stored, state, stored.id)
        stacks = {x: read(field=x) for x in ("obs", "next_obs") if x in state.layout.given.fields}
        stored = stored._replace(data=stored.data.replace(**stacks))
    mask = np.asarray(stored.mask).reshape(len(stored.mask), -1).T
    if not mask.any():
        raise ValueError("state holds no steps, so there is nothing to write.")

    def rows(x: Any) -> np.ndarray:
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            x = jax.random.key_data(x)
        x = np.asarray(x)
        x = (x[None] if buffer.num_envs is None else x.swapaxes(0, 1))[mask]
        # HDF5 has no bfloat16 or float8, and float32 holds them exactly.
        return x if x.dtype.isbuiltin == 1 else x.astype(np.float32)

    leaves = flatten(jax.tree.map(rows, stored.data))
    for path, _ in jax.tree.leaves_with_path(stored.data):
        for key in (str(x.key) for x in path if hasattr(x, "key")):
            if "/" in key or key == ".":
                raise ValueError(
                    f"The key {key!r} cannot name a group of a Minari file. Rename it."
                )
    steps = Step(**nest(leaves))
    sizes = mask.sum(axis=1)
    newest = np.cumsum(sizes[sizes > 0]) - 1
    steps.truncated[newest] = ~steps.terminated[newest]
    return steps


def _episode(steps: Step, final_obs: str | None) -> dict[str, Any]:
    last = steps.obs if steps.next_obs is None else steps.next_obs
    observations = jax.tree.map(_followed_by, steps.obs, last)
    if steps.next_obs is None and final_obs == "drop_step" and steps.truncated[-1]:
        observations = steps.obs
        steps = jax.tree.map(lambda x: x[:-1], steps)
        steps.truncated[-1:] = True
    return {
        "observations": observations,
        "actions": steps.action,
        "rewards": steps.reward,
        "terminations": steps.terminated,
        "truncations": steps.truncated,
        "infos": _infos(steps),
    }


def _followed_by(rows: np.ndarray, next_rows: np.ndarray) -> np.ndarray:
    return np.concatenate([rows, next_rows[-1:]])


def _infos(steps: Step) -> dict[str, Any]:
    infos = steps.extras if isinstance(steps.extras, dict) else {"extras": steps.extras}
    if infos.keys() == {"infos", "next_infos"}:  # As `load` splits them.
        before, after = flatten(infos["infos"]), flatten(infos["next_infos"])
        if isinstance(infos["infos"], dict) and after.keys() <= before.keys():
            infos = nest(before | {n: _followed_by(before[n], x) for n, x in after.items()})
    elif infos.keys() == {"infos"} and isinstance(infos["infos"], dict):
        infos = infos["infos"]
    if steps.continuation is not None:
        if "continuation" in infos:
            raise ValueError("extras has the key 'continuation', which Step.continuation needs.")
        infos = infos | {"continuation": steps.continuation}
    return {name: x for name, x in infos.items() if x is not None}


def _widest_space(spaces: Any, tree: PyTree) -> Any:
    if isinstance(tree, dict):
        return spaces.Dict({name: _widest_space(spaces, x) for name, x in tree.items()})
    if isinstance(tree, tuple):
        return spaces.Tuple([_widest_space(spaces, x) for x in tree])
    low, high = (0, 1) if tree.dtype == bool else (-np.inf, np.inf)
    if tree.dtype.kind in "iu":
        low, high = np.iinfo(tree.dtype).min, np.iinfo(tree.dtype).max
    return spaces.Box(low, high, tree.shape[1:], tree.dtype)


def _check_space(name: str, space: Any, tree: PyTree) -> None:
    def shapes(space: Any) -> PyTree:
        parts = getattr(space, "spaces", None)
        if parts is None:
            return str(space.shape)
        if isinstance(parts, tuple):
            return tuple(map(shapes, parts))
        return {key: shapes(part) for key, part in parts.items()}

    expected, got = shapes(space), jax.tree.map(lambda x: str(x.shape[1:]), tree)
    if expected != got:
        raise ValueError(
            f"{name} has the shapes {expected}, but the buffer holds {got}. Pass an {name}= "
            "that describes what is stored."
        )
