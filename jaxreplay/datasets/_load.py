"""`load`: from a format's arrays, to columns, to steps in episodes, to a buffer."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from jaxreplay import Buffer, State, Steps, Transitions
from jaxreplay.datasets import _ends, _fields, _fill, _formats, _meaning, _names, _table
from jaxreplay.datasets._columns import Column
from jaxreplay.datasets._names import Names
from jaxreplay.datasets._recording import Recording, check_choice, require
from jaxreplay.datasets._table import Table


def load(
    path: str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]],
    *,
    fields: Mapping[str, str | Sequence[str] | None] | None = None,
    skip: str | Sequence[str] = (),
    time_limit: int | None = None,
    jumps: Literal["cut", "keep"] | None = None,
    rows: Literal["departure", "arrival", "final"] | None = None,
    axes: Literal["TE", "ET", "T"] | None = None,
    progress: bool = False,
    device: Any = None,
    **buffer_options: Any,
) -> tuple[Any, State]:
    """Returns a buffer and its state, holding every step of another tool's dataset.

    Episode ends and final observations are kept, and an episode that ends with no flag reads as
    truncated. Arrays that are no field of a `Step` become its `extras`. Nothing is unpickled.

    Args:
        path: A mapping of arrays `[N, ...]`, or an iterable of them with one episode each; an
            `.npz`, HDF5 or Parquet file, or a folder of them; a Minari dataset (its folder, its id
            or the object), a LeRobot dataset or a flashbax Vault.
        fields: The array or group that holds a field of `Step`, where its name is not a usual
            one: `{"obs": "pixels"}`. A list of names gives a dict, and `None` means not recorded.
            `"done"` is an end of either kind, `"alive"` is 0 at a termination, and `"episode"`
            holds episode ids.
        skip: Arrays or groups to leave out, such as `"infos/qpos"`.
        time_limit: Episodes that reach this many steps are truncated there.
        jumps: What to do where `next_obs` is not the next row's `obs` although no flag is set:
            `"cut"` ends the episode and `"keep"` does not. By default they are cut, unless most
            rows jump.
        rows: `"departure"` if a row holds an observation and what followed it. `"arrival"` if it
            holds what led to the observation, so that an episode's first row is its reset.
            `"final"` is as departure, but an episode's last row holds only its final observation.
        axes: `"TE"` for arrays `[T, E, ...]` and `"ET"` for `[E, T, ...]`, where each env's last
            row ends an episode. `"T"` says that a second axis, such as agents, belongs to the step.
        progress: Shows a progress bar.
        device: The `jax.Device` for the store. A `NamedSharding` over one axis of a mesh gives a
            `ShardedBuffer` in place of the `Buffer`.
        **buffer_options: For `Buffer`. `capacity` defaults to what the data needs, and less is
            refused. `num_envs` defaults to the file's; another shares out whole episodes.

    Raises:
        ValueError: If the file is ambiguous. The message names the argument that settles it, as
            does the warning about a reading that is only likely.
        MemoryError: If the file declares more than the device could hold.

    Examples:
        >>> buffer, state = load({"obs": [0, 1, 7], "rewards": [1, 2, 4], "timeouts": [0, 1, 0]})
        >>> buffer.capacity, buffer.contents(state).data.truncated.tolist()
        (3, [False, True, True])
        >>> buffer, state = load([{"obs": [0, 1, 2], "action": [1, 0], "terminated": [0, 1]}])
        >>> buffer.contents(state).data.next_obs.tolist(), buffer.stats(state).terminations
        ([1, 2], 1)
    """
    _check(fields, time_limit, progress)
    check_choice("jumps", jumps, "cut", "keep")
    check_choice("rows", rows, "departure", "arrival", "final")
    check_choice("axes", axes, "TE", "ET", "T")
    _fill.mesh_axis(device)
    fields, skip = fields or {}, [skip] if isinstance(skip, str) else skip
    bar = functools.partial(_bar, progress)

    with contextlib.ExitStack() as files:
        named = [name for value in fields.values() for name in _names.listed(value)]
        recording = _formats.read(path, named, files)
        table, names = _tabulate(recording, bar(recording.parts, "Opening"), fields, skip, axes)
        defaults: dict[str, Any] = {
            "capacity": 2**27,  # Until the episodes are known, any that the views accept will do.
            "num_envs": _fill.default_num_envs(table.envs, device),
            "frames": recording.frames,
        }
        buffer = Buffer(**defaults | buffer_options)
        data, others = _fields.steps(table, names), _fields.others(table, names)
        declared = [data.extras, [x for x in others.values() if isinstance(x, Column)]]
        _fill.require_room(buffer, data.replace(extras=declared), device)

        doubts: list[str] = []
        if extras := _fields.extras(others, doubts):
            data = data.replace(extras=extras)
        steps, env_stops = _meaning.interpret(
            data,
            table,
            names,
            doubts,
            time_limit=time_limit and int(time_limit),
            jumps=jumps,
            rows=rows,
            axes=axes or recording.axes,
            reads_across_steps=_reads_across_steps(buffer),
        )
        if jumps == "keep" and buffer.frames is not None and _ends.has_inner_jumps(steps):
            raise ValueError(
                "frames stores each observation once, so with jumps='keep' some next_obs would be "
                "lost. Pass jumps='cut' or frames=None."
            )
        for doubt in doubts:
            warnings.warn(doubt, stacklevel=2)
        return _fill.fill(
            buffer,
            steps,
            env_stops,
            resize="capacity" not in buffer_options,
            device=device,
            track=lambda blocks: bar(blocks, "Loading"),
        )


def _check(fields: Any, time_limit: Any, progress: Any) -> None:
    if not isinstance(fields, Mapping | None):
        raise TypeError(f"fields must be a dict such as {{'obs': 'pixels'}}, got {fields!r}.")
    if not isinstance(progress, bool):
        raise TypeError(f"progress must be True or False, got {progress!r}.")
    if time_limit is not None:
        if np.shape(time_limit) or np.asarray(time_limit).dtype.kind not in "iu":
            raise TypeError(f"time_limit must be an int, got {time_limit!r}.")
        if time_limit < 1:
            raise ValueError(f"time_limit must be at least 1, got {time_limit}.")


def _bar(progress: bool, items: Iterable[Any], title: str) -> Iterable[Any]:
    return require("tqdm.auto").tqdm(items, title, unit=" parts") if progress else items


def _tabulate(
    recording: Recording,
    unread: Iterable[Any],
    fields: _names.Fields,
    skip: Sequence[str],
    axes: str | None,
) -> tuple[Table, Names]:
    parts = list(unread)
    examples = {name: x for part in parts for name, x in part.items()}
    if not examples:
        raise ValueError("The dataset holds no steps.")
    has_axes = axes in ("TE", "ET")
    if has_axes and (recording.axes or recording.are_episodes or len(parts) > 1):
        raise ValueError(
            f"axes={axes!r} is for one set of arrays, but this dataset comes in episodes or keeps "
            "its envs itself. Leave axes out, or join the arrays and pass them in one dict."
        )
    names = _names.choose(examples, fields, skip, recording.fields, leading=1 + has_axes)
    return _table.tabulate(recording, parts, names, axes), names


def _reads_across_steps(buffer: Buffer) -> bool:
    """Whether what the buffer returns depends on which step follows which."""
    views = buffer.view if isinstance(buffer.view, tuple) else (buffer.view,)
    single = all(
        isinstance(view, Steps)
        or (isinstance(view, Transitions) and view.n_step == 1 and view.hindsight is None)
        for view in views
    )
    options = (buffer.frames, buffer.return_to_go, *buffer.on_episode_end)
    return not single or any(option is not None for option in options)
