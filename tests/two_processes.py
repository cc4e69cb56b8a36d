"""One of the two processes of `test_two_processes`. Each has two CPU devices."""

import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreplay
from jaxreplay._arrays import memory


def main(address, folder, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    mesh = jax.make_mesh((4,), ("data",))
    plain = jaxreplay.Buffer(16, 4, priority=jaxreplay.Priority(1.0, 1.0, 0.0))
    buffer, key = jaxreplay.ShardedBuffer(plain, mesh, "data"), jax.random.key(0)

    def add(state, t):
        own = np.int32([10 * t + 2 * rank, 10 * t + 2 * rank + 1])
        sharding = NamedSharding(mesh, P("data"))
        return buffer.add(state, jax.make_array_from_process_local_data(sharding, own))

    state = early = buffer.init(0)
    for t in range(6):
        state = add(state, t)
    batch = buffer.sample(state, key, 256)
    state = buffer.update_priorities(state, batch.anchor, batch.data)
    jaxreplay.save(folder, buffer, state)
    with pytest.raises(ValueError, match="more steps added"):
        jaxreplay.save(folder, buffer, early)

    with tempfile.TemporaryDirectory() as own:
        with pytest.raises((FileNotFoundError, RuntimeError), match="a folder that they share"):
            jaxreplay.save(own, buffer, state)
        assert not Path(own, "manifest.json").exists()

        # A mesh of this process's own devices involves no other process.
        alone = jaxreplay.ShardedBuffer(plain, Mesh(jax.local_devices(), "data"), "data")
        jaxreplay.save(own, alone, alone.add(alone.init(0), np.arange(4) + rank))
        assert plain.contents(jaxreplay.load(own, plain)).data[0].tolist()[0] == rank

    states = state, jaxreplay.load(folder, buffer)
    before, after = (process_allgather(buffer.sample(s, key, 64), tiled=True) for s in states)
    jax.tree.map(np.testing.assert_array_equal, before, after)
    assert (after.data == 10 * after.id.step + after.id.env).all()
    np.testing.assert_allclose(after.probability, after.data / (140 + 4 * after.id.env) / 4, 1e-6)
    assert buffer.size(state) == buffer.stats(state).size == 16

    asked = []  # A device of another process cannot tell its memory.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "require", lambda device, *_: asked.append(device.process_index))
        arrays = {"obs": np.arange(8), "episode_ends": [2, 4, 6, 8]}
        loaded, state = jaxreplay.datasets.load(arrays, device=NamedSharding(mesh, P("data")))
    assert set(asked) == {rank} and loaded.size(state) == 8
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
