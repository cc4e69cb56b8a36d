"""`load`, `merge` and `episodes`: each reads its sources as datasets, then stores or lists them."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jaxreplay import Buffer, State, Step
from jaxreplay._config import is_hashable, same_values
from jaxreplay._methods import executor_of
from jaxreplay._saving import description
from jaxreplay._schema import Schema
from jaxreplay._spec import MAX_SLOTS
from jaxreplay._warnings import warn
from jaxreplay.datasets import _episodes, _fill, _tasks
from jaxreplay.datasets._dataset import Dataset
from jaxreplay.datasets._infer.interpret import interpret
from jaxreplay.datasets._readers import detect, images
from jaxreplay.datasets._reading import Reading

Source = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any] | Any

READ_ACROSS_STEPS = ("view", "frames", "return_to_go", "on_episode_end")
"""The options of `Buffer` that may depend on which step follows which."""
_SAMPLERS = {"priority", "sampler"}  # Two names for one option.
_PLACEHOLDER = 2**27  # A capacity that views accept, until the episodes are known.


def load(
    path: Source,
    *,
    episodes: Any | Callable[[dict[str, np.ndarray]], Any] = None,
    episode_extras: str | Sequence[str] = (),
    fields: Mapping[str, str | Sequence[str] | None] | None = None,
    skip: str | Sequence[str] = (),
    time_limit: int | None = None,
    jumps: Literal["cut", "keep"] | None = None,
    rows: Literal["departure", "arrival", "final", "dreamer"] | None = None,
    axes: Literal["TE", "ET", "T"] | None = None,
    match: Literal["time", "row"] | None = None,
    encoded: str | Sequence[str] = (),
    progress: bool = False,
    device: Any = None,
    **buffer_options: Any,
) -> tuple[Any, State]:
    """Returns a buffer and its state, storing the episodes of a dataset.

    Episode ends and final observations are kept, and an episode that ends with no flag reads as
    truncated. Arrays that match no field of a `Step` become its `extras`. Nothing is unpickled.

    Args:
        path: The source. A mapping of arrays `[N, ...]`, such as a dict, a zarr group or a
            DataFrame, or an iterable of them with one episode each; an `.npz`, HDF5 or Parquet
            file, or a folder of them; a Minari dataset (its folder, its id or the object), a
            LeRobot dataset or a flashbax Vault. Also a `(buffer, state)` pair, a `StatefulBuffer`
            or a folder that `save` wrote, whose options carry over unless others are given.
        episodes: Which rows of the table of `episodes` to load: indices, a boolean for each, or a
            function from the table to either. They are stored in the source's order.
        episode_extras: Columns of numbers in that table, to repeat in each step's `extras`. An
            extra that had such a name gets `step_` in front.
        fields: The array or group that holds a field of `Step`, where its name is not a usual
            one: `{"obs": "pixels"}`. A list of names gives a dict, and `None` means not recorded.
            `"done"` is an end of either kind, `"alive"` is 0 at a termination, `"valid"` is 0 on
            padding, and `"episode"` holds episode ids. `"ends"`, `"starts"` and `"lengths"` have
            one number for each episode, and an end is the row after the last.
        skip: Arrays or groups to leave out, such as `"infos/qpos"`; also files of a folder.
        time_limit: Episodes that reach this many steps are truncated there.
        jumps: What to do where `next_obs` is not the next row's `obs` although no flag is set:
            `"cut"` ends the episode and `"keep"` does not. By default they are cut, unless most
            rows jump.
        rows: `"departure"` if a row holds an observation and what followed it. `"arrival"` if it
            holds what led to the observation, so that an episode's first row is its reset.
            `"final"` is as departure, but an episode's last row holds only its final observation.
            `"dreamer"` is as arrival, but a row holds the action that followed its observation.
        axes: `"TE"` for arrays `[T, E, ...]` and `"ET"` for `[E, T, ...]`, where each env's last
            row ends an episode. `"T"` says that a second axis, such as agents, belongs to the step.
        match: Which frame of a video a step gets: `"time"`, the nearest to its timestamp, or
            `"row"`, the n-th for the n-th step. By default it goes by time, and raises if a step
            has no frame within a quarter of a step.
        encoded: Arrays or groups whose rows are JPEG or PNG files, padded or not. They become
            `uint8` `[H, W, 3]`.
        progress: Shows a progress bar.
        device: The `jax.Device` for the store. A `NamedSharding` over one axis of a mesh gives a
            `ShardedBuffer` in place of the `Buffer`.
        **buffer_options: For `Buffer`. `capacity` defaults to what the data needs, and less is
            refused. `num_envs` defaults to the file's; other values redistribute whole episodes.

    Raises:
        ValueError: If the file is ambiguous. The message names the argument that resolves it.
        MemoryError: If the device cannot hold the steps. `open` leaves large arrays in the files.

    Examples:
        >>> buffer, state = load({"obs": [0, 1, 7], "rewards": [1, 2, 4], "timeouts": [0, 1, 0]})
        >>> buffer.capacity, buffer.contents(state).data.truncated.tolist()
        (3, [False, True, True])
        >>> buffer, state = load([{"obs": [0, 1, 2], "action": [1, 0], "terminated": [0, 1]}])
        >>> buffer.contents(state).data.next_obs.tolist(), buffer.stats(state).terminations
        ([1, 2], 1)
    """
    with Reading(fields, skip, time_limit, jumps, rows, axes, progress, match, encoded) as reading:
        return _store([path], reading, episodes, episode_extras, device, buffer_options)


def merge(*sources: Source, **load_arguments: Any) -> tuple[Any, State]:
    """Returns one buffer and its state, with the episodes of all sources, none joined.

    Args:
        *sources: What `load` takes. Their steps must have one structure. For a file that needs
            arguments of its own, pass what `load` returns. LeRobot's `task_index` is renumbered;
            see `tasks`.
        **load_arguments: Those of `load`, for all sources. `episodes` and `episode_extras` refer to
            their joint table. An option in which the sources' buffers differ must be given.
            `num_envs` defaults to that of the sources if they agree, and otherwise to `None`.

    Examples:
        >>> first, second = load([{"obs": [0, 1, 2]}]), load([{"obs": [7, 8]}])
        >>> buffer, state = merge(first, second)
        >>> buffer.contents(state).data.truncated.tolist()
        [False, False, True, False, True]
    """
    if not sources:
        raise TypeError("merge needs at least one source, such as (buffer, state) or a path.")
    given = dict(load_arguments)
    choice = given.pop("episodes", None), given.pop("episode_extras", ())
    with Reading.taken_from(given) as reading:
        return _store(sources, reading, *choice, given.pop("device", None), given)


def episodes(source: Source, *others: Source, **reading: Any) -> dict[str, np.ndarray]:
    """Returns a table with a row for each episode: a dict of `[K]` columns, fit for a DataFrame.

    The columns are `index`, `length`, `return` if there are rewards, `terminated`, `name`,
    `source`, and what the file says of each episode, such as `task` or `split/train`. Those of a
    buffer also have `env` and `start`, which make the `StepId` of their first step. No steps are
    stored, and large arrays are read only if nothing else shows where episodes end.

    Args:
        source: What `load` takes.
        *others: More sources, whose episodes follow. `source` is the position of each one's.
        **reading: `load`'s arguments for reading, such as `fields` and `skip`.

    Examples:
        >>> table = episodes({"obs": [0, 1, 7], "rewards": [1, 2, 4], "timeouts": [0, 1, 0]})
        >>> table["length"].tolist(), table["return"].tolist()
        ([2, 1], [3.0, 4.0])
    """
    with Reading.of("episodes", reading) as opened:
        datasets = read([source, *others], opened, {}, None, stores_all=False)
        for dataset in datasets:
            dataset.check_chosen()
        table = _episodes.table_of(datasets)
        _issue_warnings(opened)
        return table


def tasks(source: Source, *others: Source) -> list[str]:
    """Returns the texts of LeRobot's tasks, which a step's `extras["task_index"]` indexes.

    With several sources, they are numbered as `open` and `merge` number them: equal texts, and only
    those, share a number.

    Args:
        source: A LeRobot dataset's folder, or what `load`, `merge` or `open` returned for one.
        *others: More sources.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     (meta := pathlib.Path(folder, "meta")).mkdir()
        ...     _ = (meta / "tasks.jsonl").write_text('{"task_index": 0, "task": "Fold it."}')
        ...     tasks(folder)
        ['Fold it.']
    """
    found = [detect.tasks(x) for x in (source, *others)]
    if None in found:
        raise ValueError(
            f"Source {found.index(None)} has no texts of tasks. Give the folder of a LeRobot "
            "dataset, which has them in meta/tasks.parquet or meta/tasks.jsonl."
        )
    return list(_tasks.joint(found) or ())


def _issue_warnings(reading: Reading) -> None:
    for warning in dict.fromkeys(reading.warnings):
        warn(warning)


def read(
    sources: Sequence[Source],
    reading: Reading,
    given: dict[str, Any],
    device: Any,
    stores_all: bool,
) -> Sequence[Dataset]:
    """`given` has the caller's options for `Buffer`."""
    _fill.mesh_axis(device)
    reading.has_several = len(sources) > 1
    datasets = [_read_one(source, reading, given, device, stores_all) for source in sources]
    reading.check_all_found()
    return datasets


def _read_one(
    source: Source, reading: Reading, given: dict[str, Any], device: Any, stores_all: bool
) -> Dataset:
    found = detect.read(source, reading, given)
    if isinstance(found, Dataset):
        return found
    if reading.encoded:
        found = dataclasses.replace(found, parts=list(images.with_decoded(found.parts, reading)))
        for name in () if reading.has_several else set(reading.encoded) - reading.found_encoded:
            known = [*next((part.arrays for part in found.parts), ())][:20]
            raise ValueError(f"encoded names {name!r}, but the file has only {', '.join(known)}.")

    def buffer(num_envs: int | None, options: dict[str, Any]) -> Buffer:
        return _buffer(num_envs, options | given, device)

    def check_size(columns: Step, num_envs: int | None, options: dict[str, Any]) -> None:
        length = jax.tree.leaves(columns)[0].shape[0]
        if stores_all:
            _fill.check_memory(buffer(num_envs, options), columns, length, device)
        elif length > MAX_SLOTS:
            raise MemoryError(
                f"The dataset declares {length:,} steps, and the limit is {MAX_SLOTS:,}. Give a "
                "part."
            )

    spec = executor_of(buffer(None, found.options)).spec
    return interpret(found, reading, check_size, spec.reads_several_steps or bool(spec.frames))


def prepared(
    datasets: Sequence[Dataset],
    reading: Reading,
    choice: Any,
    extras: Any,
    reads_large: bool = True,
) -> list[Dataset]:
    """Applies `load`'s `episodes` and `episode_extras`. Returns the datasets that have episodes."""
    storable = []
    for dataset in _episodes.choose(datasets, choice):
        storable.append(dataset.storable(reading.warnings, reads_large))
        dataset.close()
    names = [extras] if isinstance(extras, str) else extras
    datasets = _episodes.with_episode_extras(_tasks.renumbered(storable), names)
    _issue_warnings(reading)
    return [dataset for dataset in datasets if len(dataset.chosen)]


def new_buffer(datasets: Sequence[Dataset], given: dict[str, Any], device: Any) -> Buffer:
    """Returns the buffer with the caller's options, and otherwise those that carry over."""
    counts = {dataset.num_envs for dataset in datasets}
    options: dict[str, Any] = {}
    for dataset in datasets:
        for name, value in dataset.options.items():
            if name in given or (name in _SAMPLERS and given.keys() & _SAMPLERS):
                continue
            if isinstance(value, description.Undescribed):
                raise ValueError(
                    f"The save's buffer had {name}={value}, which only your program can rebuild. "
                    f"Pass {name}= with that or another value."
                )
            first = options.setdefault(name, value)
            if not _same_option(first, value):
                raise ValueError(
                    f"The sources differ in {name}: {first!r} and {value!r}. Pass the {name}= that "
                    "the merged buffer should have."
                )
    return _buffer(counts.pop() if len(counts) == 1 else None, options | given, device)


def _same_option(a: Any, b: Any) -> bool:
    if is_hashable((a, b)):
        return a == b
    return len({*map(jax.tree.structure, (a, b))}) == 1 and same_values(a, b)


def _buffer(num_envs: int | None, options: dict[str, Any], device: Any) -> Buffer:
    defaults: dict[str, Any] = {"capacity": _PLACEHOLDER}
    defaults["num_envs"] = _fill.default_num_envs(num_envs, device)
    return Buffer(**defaults | options)


def _store(
    sources: Sequence[Source], reading: Reading, choice: Any, extras: Any, device: Any, given: Any
) -> tuple[Any, State]:
    datasets = read(sources, reading, given, device, stores_all=choice is None)
    datasets = prepared(datasets, reading, choice, extras)
    device = device or datasets[0].device
    buffer, state = _fill.fill(
        new_buffer(datasets, given, device),
        datasets,
        common_example(datasets),
        resize="capacity" not in given,
        device=device,
        track=functools.partial(reading.track, title="Loading"),
    )
    _tasks.remember(buffer, datasets[0].tasks)
    return buffer, state


def common_example(datasets: Sequence[Dataset]) -> Any:
    """An example with only the flags that all sources have, so that it accepts each one's steps."""
    first, *others = (Schema.of(dataset.example) for dataset in datasets)
    for number, schema in enumerate(others, 1):
        if (schema.recorded, schema.plain) != (first.recorded, first.plain):
            ours, theirs = first.leaves, schema.leaves
            leaves = [
                f"{name} is {ours.get(name, 'absent')} and {theirs.get(name, 'absent')}"
                for name in ours | theirs
                if ours.get(name) != theirs.get(name)
            ]
            raise ValueError(
                f"The steps of sources 0 and {number} differ: "
                f"{'; '.join(leaves[:12]) or 'their leaves are in other containers'}. Load them "
                "with one structure; fields={'extras': None} leaves out the extras."
            )
    flags = [x for x in first.required_flags if all(x in y.required_flags for y in others)]
    return dataclasses.replace(first, required_flags=tuple(flags)).example
