"""Where the store goes, and how little else is held while it fills."""

import tracemalloc
import zipfile

import h5py
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxreplay import ShardedBuffer, StatefulBuffer, datasets
from jaxreplay.datasets import _columns, _placement, _sources
from jaxreplay.datasets._readers import npz
from tests.datasets import layouts
from tests.datasets.layouts import episode, gymnasium_episode, join
from tests.datasets.toy import assert_same, held

EPISODES = [episode(i, 3, i % 2 == 0) for i in range(4)]
DATA = list(map(gymnasium_episode, EPISODES))


def test_the_store_goes_to_the_device_and_stays_there():
    device = jax.devices()[-1]
    buffer, state = datasets.load(DATA, device=device)
    assert all(x.devices() == {device} and x.committed for x in jax.tree.leaves(state))
    assert_same(held(buffer, state), join(EPISODES))
    assert StatefulBuffer(buffer, state).sample(2).data.obs.devices() == {device}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharding_gives_a_sharded_buffer(kind):
    mesh = jax.make_mesh((2, 2), ("model", "data"), (kind,) * 2, devices=jax.devices("cpu"))
    buffer, state = datasets.load(DATA, device=NamedSharding(mesh, PartitionSpec("data")))
    assert isinstance(buffer, ShardedBuffer) and buffer.axis_name == "data"
    for env in range(2):
        assert_same(held(buffer, state, env), join(EPISODES[env::2]))
    with pytest.raises(ValueError, match=r"PartitionSpec\('model'\)"):
        datasets.load(DATA, device=NamedSharding(mesh, PartitionSpec()))


def test_progress_is_shown_on_request(capsys):
    datasets.load(DATA)
    assert not capsys.readouterr().err
    datasets.load(DATA, progress=True)
    assert "Loading: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "size"), [(10**8, "400,000.0 GB"), (10**12, "4,000,000,000.0 GB")]
)
def test_more_than_memory_could_hold_is_refused_unread(tmp_path, rows, size):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("obs", (rows, 10**6), np.float32, chunks=(1, 1000))
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("obs.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    for path in tmp_path.iterdir():
        with pytest.raises(MemoryError, match=f"{rows:,} steps, or {size}"):
            datasets.load(path)


@pytest.fixture(scope="module")
def wide():
    """A store of 26 MB."""
    episodes = [episode(i, 50, False) for i in range(64)]
    return [
        e.replace(obs=e.obs.repeat(500, 1), next_obs=e.next_obs.repeat(500, 1)) for e in episodes
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [layouts.td3, layouts.dreamer, layouts.maniskill, layouts.generated]
)
def test_the_host_never_holds_a_quarter_of_the_store(layout, wide, tmp_path, monkeypatch):
    for module in (_placement, _columns):
        monkeypatch.setattr(module, "_BLOCK_BYTES", 2**19)
    monkeypatch.setattr(npz, "PIECE_BYTES", 2**17)
    monkeypatch.setattr(_sources, "_SPOOL_MEMORY", 2**19)
    for name in ("compiling", "measured"):
        (tmp_path / name).mkdir()
        source, options = layout(wide, tmp_path / name, dict)
        if name == "measured":
            tracemalloc.start()  # It sees NumPy's arrays, and not the store.
        try:
            _, state = datasets.load(source, num_envs=4, fields={"extras": None}, **options)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert 0 < peak < state.nbytes / 4


def test_a_stream_read_out_of_order_is_not_decoded_again_and_again(tmp_path):
    starts = []

    def pieces(wanted):
        starts.append(0)
        yield from np.arange(100).reshape(20, 5)

    stream = _sources.Stream(
        _sources.File(tmp_path), (50, 2), np.dtype(int), pieces, _sources.Spool()
    )
    for row in reversed(range(49)):
        assert stream[row : row + 2].ravel().tolist() == list(range(2 * row, 2 * row + 4))
    assert len(starts) == 3
