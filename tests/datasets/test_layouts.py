"""Random episodes, written in each layout, load to the same steps."""

import jax
import numpy as np
import pytest

from jaxreplay import datasets
from jaxreplay.datasets import _columns, _placement, _sources
from jaxreplay.datasets._readers import npz, parquet
from tests.datasets import layouts
from tests.datasets.layouts import LIMIT, episode, join
from tests.datasets.toy import assert_same, held

STEPS = 36  # The same for every seed, so that all share their compiled programs.
LAYOUTS = layouts.WITH_NEXT_OBS + layouts.WITHOUT_NEXT_OBS


def random_episodes(seed):
    """Over ten, so that their numbers do not sort as text. Those at the limit are truncated."""
    random, lengths = np.random.default_rng(seed), []
    while sum(lengths) != STEPS:
        lengths = random.integers(1, LIMIT + 1, random.integers(11, 18)).tolist()
    return [episode(i, n, n < LIMIT, random) for i, n in enumerate(lengths)]


def untidy(arrays):
    """Another letter case, 64 bits, and columns `[N, 1]`."""
    wide = {n.upper(): x.astype(float) if x.dtype == np.float32 else x for n, x in arrays.items()}
    return {name: x[:, None] if x.ndim == 1 else x for name, x in wide.items()}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my data").mkdir()
    return tmp_path / "my data"


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Every block and piece then ends inside an episode, or inside a row."""
    monkeypatch.setattr(_placement, "_BLOCK_BYTES", 600)
    monkeypatch.setattr(_columns, "_BLOCK_BYTES", 400)
    monkeypatch.setattr(_sources, "_SPOOL_MEMORY", 50)
    for module in (npz, parquet):
        monkeypatch.setattr(module, "PIECE_BYTES", 16)


def load(layout, episodes, folder, style=dict, /, **options):
    source, arguments = layout(episodes, folder, style)
    arguments["fields"] = arguments.get("fields", {}) | {"extras": None}
    return datasets.load(source, **arguments, **options)


def as_loaded(layout, episodes):
    steps = join(episodes)
    return steps if layout in layouts.WITH_NEXT_OBS else steps.replace(next_obs=None)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_steps(layout, seed, folder, request):
    if seed >= 3:
        request.getfixturevalue("tiny_blocks")
    episodes = random_episodes(seed)
    steps = held(*load(layout, episodes, folder, untidy if seed % 2 else dict))
    assert_same(steps, as_loaded(layout, episodes))
    assert steps.obs.dtype == steps.reward.dtype == np.float32


@pytest.mark.slow
@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_shared_out_over_envs(layout, folder):
    episodes, envs = random_episodes(6), [[], [], []]
    for one in episodes:
        min(envs, key=lambda env: sum(len(e.obs) for e in env)).append(one)
    buffer, state = load(layout, episodes, folder, num_envs=3)
    for env, own in enumerate(envs):
        assert_same(held(buffer, state, env), as_loaded(layout, own))


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("rows", ["departure", "arrival"])
@pytest.mark.parametrize("axes", ["TE", "ET"])
@pytest.mark.parametrize("write", [lambda _, x: x, layouts.write_npz, layouts.write_hdf5])
def test_each_env_of_a_rollout_is_a_stream(write, axes, rows, folder):
    lengths = ([4, 2, 3], [1, 4, 4], [3, 3, 3])
    envs = [
        [episode(10 * e + i, n, n < LIMIT) for i, n in enumerate(x)] for e, x in enumerate(lengths)
    ]
    layout = layouts.jaxrl if rows == "departure" else layouts.flat_arrivals
    streams = [layout(own, folder, dict)[0] for own in envs]
    path = write(
        folder / "rollout", jax.tree.map(lambda *xs: np.stack(xs, axes.index("E")), *streams)
    )
    options = {"axes": axes, "rows": rows, "fields": {"extras": None}}
    buffer, state = datasets.load(path, **options)
    for env, own in enumerate(envs):
        assert_same(held(buffer, state, env), join(own))
    assert_same(held(*datasets.load(path, num_envs=None, **options)), join(map(join, envs)))
