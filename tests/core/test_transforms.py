"""The methods under JAX's transformations."""

import functools
import pickle
import subprocess
import sys

import chex
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxreplay import Buffer, Step, Transitions, Windows, _state
from jaxreplay._store import layout
from tests.loops import BATCH_SIZE, NUM_ENVS, UNDER_VMAP, Loop, settings

KEY = jax.random.key(0)
CORE = ("n-step", "padded")
assert_close = functools.partial(chex.assert_trees_all_close, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", settings(UNDER_VMAP, core=CORE))
@pytest.mark.slow
def test_vmap_over_seeds_equals_each_seed_alone(name):
    loop, keys = Loop(name), jax.random.split(KEY, 3)
    train = lambda key: loop.run(loop.init(), key)[1]  # noqa: E731
    losses, alone = jax.jit(jax.vmap(train))(keys), jax.jit(train)
    assert_close(losses, jnp.stack([alone(key) for key in keys]))
    assert len(np.unique(losses)) > 20


def _everything(loop, state, key):
    buffer = loop.buffer
    steps = jax.vmap(loop.step)(jax.random.uniform(key, (3, NUM_ENVS)))
    state = buffer.extend(state, steps, mask=steps.reward > 0.2)
    state, loss = loop.add_then_sample(buffer.end_episodes(state), key)
    held = buffer.contents(state)
    state = buffer.write(state, buffer.shift(state, held.id, 1), action=held.data.action)
    counts = buffer.size(state), buffer.can_sample(state), buffer.episode_stats(state)
    return buffer.clear(state), loss, counts


@pytest.mark.parametrize("name", settings(core=CORE))
@pytest.mark.slow
def test_lowers_for_accelerators_with_strict_types_and_no_callback(name, strict):
    loop = Loop(name)
    program = jax.jit(functools.partial(_everything, loop))
    exported = jax.export.export(program, platforms=("cuda", "tpu"))(jax.eval_shape(loop.init), KEY)
    assert exported.platforms == ("cuda", "tpu")
    assert "custom_call" not in exported.mlir_module()


@pytest.mark.slow
@pytest.mark.core
def test_eager_equals_scan_and_keeps_old_states():
    loop = Loop("rainbow")
    states, losses = [loop.init()], []
    for key in jax.random.split(KEY, 6):
        state, loss = loop.add_then_sample(states[-1], key)
        states.append(state)
        losses.append(loss)
    assert_close(
        jnp.stack(losses), jax.jit(functools.partial(loop.run, steps=6))(states[0], KEY)[1]
    )
    assert [int(loop.buffer.stats(state).added) for state in states] == list(range(0, 28, 4))


@pytest.mark.slow
@pytest.mark.core
def test_traces_once_donates_and_makes_no_host_transfer():
    loop = Loop("rainbow")
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(loop.add_then_sample, n=1), donate_argnums=0)
    state, keys = loop.init(), list(jax.random.split(KEY, 4))
    first = state
    with jax.transfer_guard("disallow"):
        for key in keys:
            state, _ = step(state, key)
    assert all(x.is_deleted() for x in first.bulk)
    assert loop.buffer.stats(state).added == 4 * NUM_ENVS


def test_cond_skips_an_add():
    buffer = Buffer(4)
    add_if = jax.jit(lambda s, go: jax.lax.cond(go, lambda: buffer.add(s, 1), lambda: s))
    assert [int(buffer.size(add_if(buffer.init(0), go))) for go in (False, True)] == [0, 1]


@pytest.mark.parametrize(
    ("name", "transform"),
    [
        pytest.param("tape", "shard_map", marks=pytest.mark.core),
        ("padded", "pmap"),
        pytest.param("padded", "shard_map"),
        pytest.param("tape", "pmap"),
    ],
)
@pytest.mark.slow
def test_a_plain_buffer_on_each_device(name, transform):
    loop, keys = Loop(name), jax.random.split(jax.random.PRNGKey(0), jax.device_count())
    states = jax.vmap(loop.init)(keys)
    train = jax.vmap(lambda state, key: loop.run(state, key)[1])
    if transform == "pmap":
        mapped = jax.pmap(lambda state, key: loop.run(state, key)[1])
    else:
        mesh = jax.make_mesh((len(keys),), ("x",), axis_types=(AxisType.Auto,))
        mapped = jax.jit(jax.shard_map(train, mesh=mesh, in_specs=P("x"), out_specs=P("x")))
    assert_close(np.asarray(mapped(states, keys)), np.asarray(jax.jit(train)(states, keys)))


@pytest.mark.slow
def test_init_inside_shard_map_follows_its_example():
    buffer = Buffer(8, return_to_go=0.5)
    mesh = jax.make_mesh((jax.device_count(),), ("x",), axis_types=(AxisType.Auto,))

    def device(x):
        step = Step(obs=x[0], reward=x[0], terminated=True)
        state = jax.lax.fori_loop(0, 3, lambda _, s: buffer.add(s, step), buffer.init(step))
        return buffer.sample(state, KEY, 1).return_to_go

    x = jnp.arange(float(jax.device_count()))
    np.testing.assert_array_equal(
        jax.shard_map(device, mesh=mesh, in_specs=P("x"), out_specs=P("x"))(x), x
    )


def test_gradients_pass_around_a_sample():
    buffer = Buffer(4, view=Transitions(2), return_to_go=0.5)
    step = Step(obs=3.0, reward=1.0, terminated=True)

    def loss(weight):
        state = buffer.add(buffer.init(step), step.replace(reward=jax.lax.stop_gradient(weight)))
        return (weight * buffer.sample(state, KEY, BATCH_SIZE).data.obs).mean()

    assert jax.grad(loss)(2.0) == 3.0


def test_import_needs_only_jax_and_touches_no_device():
    program = """
import sys, jax, numpy
before = {name.split(".")[0] for name in sys.modules}
import jaxreplay
new = {name.split(".")[0] for name in sys.modules} - before - sys.stdlib_module_names
assert new == {"jaxreplay"}, new
jaxreplay.Buffer(8, view=jaxreplay.Transitions(3), priority=jaxreplay.Priority())
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once a backend has started.
assert len(jax.devices("cpu")) == 3
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def _through(tool, tree, target, folder):
    if tool == "flax":
        serialization = pytest.importorskip("flax.serialization")
        return serialization.from_bytes(target, serialization.to_bytes(tree))
    if tool == "equinox":
        equinox = pytest.importorskip("equinox")
        equinox.tree_serialise_leaves(folder / "run", tree)
        return equinox.tree_deserialise_leaves(folder / "run", target)
    with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "run", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "run", target)


class TestRawState:
    """The state goes wherever a train state goes."""

    loop = Loop("rainbow")

    @pytest.fixture(scope="class")
    @classmethod
    def tree(cls):
        return {"params": jnp.ones(2), "replay": jax.jit(cls.loop.run)(cls.loop.init(), KEY)[0]}

    def check(self, restored, tree):
        chex.assert_trees_all_equal(*(self.loop.learn(t["replay"], KEY) for t in (restored, tree)))

    @pytest.mark.slow
    def test_pickle_into_another_process(self, tree, tmp_path):
        (tmp_path / "run").write_bytes(pickle.dumps((self.loop.buffer, tree)))
        self.check(pickle.loads((tmp_path / "run").read_bytes())[1], tree)
        program = (
            "import pickle, sys; b, t = pickle.load(sys.stdin.buffer); print(b.size(t['replay']))"
        )
        with open(tmp_path / "run") as file:
            size = subprocess.check_output([sys.executable, "-c", program], stdin=file)
        assert int(size) == self.loop.buffer.size(tree["replay"])

    @pytest.mark.parametrize("tool", ["flax", "orbax", "equinox"])
    def test_a_checkpoint(self, tool, tree, tmp_path):
        target = {"params": jnp.zeros(2), "replay": self.loop.init()}
        self.check(_through(tool, tree, target, tmp_path), tree)

    @pytest.mark.parametrize("tool", ["flax", "orbax", "equinox"])
    @pytest.mark.parametrize("views", [(Transitions(), Transitions(3)), (Windows(3), Windows(4))])
    def test_another_layout_of_the_same_shapes_is_refused(self, tool, views, tmp_path):
        step = Step(0.0, reward=0.0, next_obs=0.0)
        saved, target = (Buffer(64, 4, view=view).init(step) for view in views)
        chex.assert_trees_all_equal_shapes(*([x.counters, x.bulk] for x in (saved, target)))
        with pytest.raises((ValueError, RuntimeError), match="jaxreplay_layout"):
            _through(tool, saved, target, tmp_path)

    @pytest.mark.parametrize("tool", ["flax", "orbax"])
    def test_a_state_of_version_0_1_is_refused(self, tool, tmp_path):
        old = {"store": {"arrays": (jnp.zeros((8, 3), jnp.uint32),)}, "writes": jnp.zeros(1)}
        with pytest.raises(ValueError, match="arrays"):
            _through(tool, old, Buffer(8).init(0), tmp_path)

    @pytest.mark.parametrize("name", [b"_restore", b"_unpickle"])
    def test_a_pickle_of_an_earlier_release_is_refused(self, name):
        with pytest.raises(ValueError, match="earlier jaxreplay.*jaxreplay.save"):
            pickle.loads(b"cjaxreplay._core.state\n%s\n." % name)

    def test_the_keys_of_layouts_are_pinned(self):
        """A new key refuses every raw state. Change one only together with `REVISION`."""
        keys = {name: Loop(name).init().layout.key for name in ("steps", "queue", "rainbow")}
        assert keys == {
            "steps": "jaxreplay_layout_5_aff483b90f0b",
            "queue": "jaxreplay_layout_5_43e7009853bf",
            "rainbow": "jaxreplay_layout_5_71768c2dd24e",
        }

    def test_a_pickle_is_refused_by_a_later_revision(self, monkeypatch):
        pickled = pickle.dumps(Buffer(8).init(0))
        monkeypatch.setattr(layout, "REVISION", layout.REVISION + 1)
        monkeypatch.setattr(_state, "_state_type", _state._state_type.__wrapped__)  # A new process.
        with pytest.raises(ValueError, match="another layout"):
            Buffer(8).size(pickle.loads(pickled))

    def test_nnx_module(self):
        nnx, buffer = pytest.importorskip("flax.nnx"), Buffer(4)

        class Agent(nnx.Module):
            def __init__(self):
                self.replay = nnx.Variable(buffer.init(0))

        @nnx.jit
        def remember(agent, item):
            agent.replay.set_value(buffer.add(agent.replay.get_value(), item))

        agent = Agent()
        remember(agent, 7)
        remember(agent, 8)
        assert buffer.contents(agent.replay.get_value()).data.tolist() == [7, 8, 0, 0]


def test_any_state_has_a_repr():
    buffer, shown = Buffer(8, 2), []
    state = buffer.add(buffer.init(0.0), [1.0, 2.0])
    both = jax.tree.map(lambda x: np.stack([x, x]), state)
    assert repr(state).startswith("State(2 of 8 steps, 2 envs, ")
    assert repr(both).startswith("State(4 of 16 steps, 2 x 2 envs, ")
    assert "not arrays" in repr(jax.tree.map(np.shape, state))

    jax.jit(lambda state: shown.append(repr(state)))(state)
    donated = jax.tree.map(jnp.array, state)
    jax.jit(lambda state: state, donate_argnums=0)(donated)
    shown += [repr(donated), repr(jax.eval_shape(buffer.init, 0.0))]
    assert shown == 3 * [repr(state).replace("(2 of", "(? of")]
