"""`add_to`: adds a dataset's episodes to a `StatefulBuffer`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay import StatefulBuffer, Step
from jaxreplay._spec import SHUFFLED
from jaxreplay._stateful.buffer import adds_of, runner_of
from jaxreplay.datasets import _load
from jaxreplay.datasets._dataset import as_leaf
from jaxreplay.datasets._placement import Placement
from jaxreplay.datasets._reading import Reading


def add_to(
    replay: StatefulBuffer,
    source: _load.Source,
    *others: _load.Source,
    episodes: Any = None,
    episode_extras: str | Sequence[str] = (),
    **reading: Any,
) -> None:
    """Adds the episodes of the sources to a buffer, a block at a time. It may have `offload`.

    It ends the open episodes first, and refuses data that the capacity cannot hold. The steps count
    for a `Rate` as those of a starting state do. No other thread may add meanwhile.

    Args:
        replay: Its example must have the structure of the steps that `load` would give.
        source: What `load` takes.
        *others: More sources, as for `merge`.
        episodes: As for `load`, and so is `episode_extras`.
        **reading: `load`'s arguments for reading, such as `fields` and `skip`.

    Examples:
        >>> from jaxreplay import Buffer
        >>> replay = StatefulBuffer(Buffer(8), Step(obs=0))
        >>> add_to(replay, [{"obs": [0, 1, 2]}, {"obs": [7, 8]}])
        >>> len(replay), replay.stats().episodes
        (5, 2)
    """
    if not isinstance(replay, StatefulBuffer):
        raise TypeError(f"replay must be a StatefulBuffer, got {type(replay).__name__}.")
    if any(x is replay for x in (source, *others)):
        raise ValueError("replay cannot be its own source. Use datasets.merge.")
    runner = runner_of(replay)
    runner.leaves.check_call("extend")
    spec, schema = runner.executor.spec, runner.leaves.layout.given
    plain = getattr(replay.buffer, "buffer", replay.buffer)
    with Reading.of("add_to", reading) as opened:
        options = {name: getattr(plain, name) for name in _load.READ_ACROSS_STEPS}
        datasets = _load.read([source, *others], opened, options, None, stores_all=False)
        datasets = _load.prepared(datasets, opened, episodes, episode_extras)
        _load.common_example(datasets)
        is_shuffled = any(dataset.is_shuffled for dataset in datasets)
        if is_shuffled and spec.reads_several_steps:
            raise ValueError(SHUFFLED)
        placement = Placement(spec, plain.num_envs, datasets, is_empty=False)
        if (slots := placement.slots()) > spec.capacity:
            raise ValueError(
                f"capacity={plain.capacity} would drop some of the {placement.total} steps. Give "
                f"the buffer at least {slots * (plain.num_envs or 1)}, or choose fewer episodes=."
            )

        def as_given(steps: Step, mask: np.ndarray) -> Any:
            if "first" in schema.required_flags:
                steps = steps.replace(first=np.zeros_like(mask))
            return steps.extras if schema.plain and steps.obs is None else steps

        columns = datasets[0].steps
        none = jax.tree.map(lambda x: as_leaf(x, np.zeros((0, *x.shape[1:]), x.dtype)), columns)
        schema.check("source", as_given(none, np.zeros(0, bool)), (0,))
        replay.end_episodes()
        try:
            for block in placement.blocks(functools.partial(opened.track, title="Adding")):
                steps = as_given(jax.tree.map(as_leaf, block.columns, block.steps), block.mask)
                adds_of(replay).extend_recorded(steps, block.mask, block.had_hooks, is_shuffled)
        finally:
            replay.end_episodes()  # After a failure, the last one would go on into the next add.
