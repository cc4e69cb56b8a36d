"""What `Pool` and `Reservoir` share: their states, transformations and errors."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from jaxreplay import Buffer, Pool, Ranked, Reservoir, Step, assert_in_place, mix
from tests.items.loops import NAMES, Loop
from tests.loops import AS_SHIPPED

KEY = jax.random.key(0)
STORES = pytest.mark.parametrize("store", [Reservoir(4), Pool(4)], ids=repr)


def add(store, state, items, count=2):
    if isinstance(store, Pool):
        return store.add(state, items, np.ones(count))
    return store.add(state, KEY, items)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_loop_is_in_place(name):
    loop = Loop(name, 50_000)
    state = jax.eval_shape(loop.init)
    assert_in_place(jax.jit(loop.run, donate_argnums=0, compiler_options=AS_SHIPPED), state, KEY)
    with pytest.raises(AssertionError, match="Donate"):
        assert_in_place(jax.jit(loop.run), state, KEY)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_vmap_and_shard_map_give_what_a_loop_gives(name, strict):
    loop, keys = Loop(name, 6), jax.random.split(KEY, 2)

    def run(key):
        return loop.run(loop.init(), key)

    want = jax.tree.map(lambda *x: jnp.stack(x), *map(jax.jit(run), keys))
    chex.assert_trees_all_equal(jax.jit(jax.vmap(run))(keys), want)
    mesh, spec = Mesh(np.array(jax.devices("cpu")[:2]), ("data",)), PartitionSpec("data")
    sharded = jax.shard_map(jax.vmap(loop.run), mesh=mesh, in_specs=spec, out_specs=spec)
    got = jax.jit(sharded)(jax.vmap(loop.init)(keys), keys)
    chex.assert_trees_all_equal(*jax.device_get((got, want)))


@pytest.mark.slow
@STORES
def test_every_dtype_comes_back_also_from_a_pickle(store):
    nan = np.uint16([0x7F81, 1]).view(jnp.bfloat16)
    items = Step({"key": jax.random.split(KEY), "nan": nan}, np.int8([1, -1]), np.float32([0.5, 2]))
    state = add(store, store.init(jax.tree.map(lambda x: x[0], items)), items)
    assert (state.data.obs["nan"].dtype, state.data.reward.dtype) == (np.uint16, np.float32)
    pickled = pickle.dumps((store, state))
    assert b"_items" not in pickled
    store, state = pickle.loads(pickled)
    batch = store.sample(state, KEY, 9)
    for got, want in zip(jax.tree.leaves(batch.data), jax.tree.leaves(items), strict=True):
        want = want[np.asarray(batch.id.env)]
        assert got.dtype == want.dtype
        assert (got.view("u2") == want.view("u2") if got.dtype == nan.dtype else got == want).all()


@pytest.mark.slow
@STORES
def test_orbax_restores_a_state_and_mix_takes_its_sample(store, tmp_path):
    checkpoint = pytest.importorskip("orbax.checkpoint")
    state = add(store, store.init(jnp.float16(0)), [7, 7])
    with checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "a", state)
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "a", store.init(jnp.float16(0)))
    plain = Buffer(1).sample(Buffer(1).add(Buffer(1).init(jnp.float16(0)), 8), KEY, 1)
    assert mix(store.sample(state, KEY, 1), plain)[0].data.tolist() == [7, 8]


@STORES
@pytest.mark.parametrize(
    ("items", "message"),
    [
        ({"x": np.ones((2, 4), int)}, r"items\['x'\] has shape \(2, 4\), expected \(2, 3\)"),
        ({"x": np.ones((2, 3))}, r"items\['x'\] has dtype float64, expected int32"),
        ({"y": np.ones((2, 3), int)}, r"items\['y'\] is not a leaf"),
    ],
)
def test_wrong_items_are_named(store, items, message):
    with pytest.raises((TypeError, ValueError), match=message):
        add(store, store.init({"x": np.zeros(3, int)}), items)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: Pool(4).add(s, [1, 2], [1.0]), r"scores has shape \(1,\), expected \(2,\)"),
        (lambda s: Pool(4).add(s, [1], [1.0], [True, False]), "mask has shape"),
        (lambda s: Pool(4, evict=lambda x: 1.0).add(s, [1], [1.0]), "result of evict has shape"),
        (lambda s: Pool(4, unique=lambda x: None).add(s, [1], [1.0]), "unique must return"),
        (lambda s: Pool(4).sample(s, KEY, 1, weights=lambda x: x.score[1:]), "result of weights"),
        (lambda s: Pool(4).sample(s, KEY, 1, weights=np.ones(4)), "weights must be a function"),
        (lambda s: Pool(4).remove(s, [True]), "where has shape"),
        (lambda s: Pool(4).update(s, Pool(4).contents(s).id), "nothing to write"),
        (lambda s: Pool(4).update(s, [0], scores=[1.0]), "id must be a StepId"),
        (lambda s: Pool(5).size(s), "capacity of 5"),
        (lambda s: Reservoir(4).size(s), "must come from Reservoir.init"),
        (lambda s: Ranked(staleness=2), "staleness must be from 0 to 1"),
    ],
)
def test_mistakes_are_named_while_tracing(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(call, Pool(4).init(0))
