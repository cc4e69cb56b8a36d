"""Each store of items in a training loop."""

import jax
import jax.numpy as jnp

from jaxreplay import Pool, Ranked, Reservoir, after

ROWS = 8


def items(x):
    wide = jnp.broadcast_to(x[:, None], (len(x), 40))
    return {"wide": wide, "narrow": wide[:, :9].astype(jnp.bfloat16), "walls": wide[:, :7] > 0.5}


def _loss(batch):
    return batch.data["wide"].mean(1)


def _reservoir(store, state, key):
    state = store.add(state, key, items(jax.random.uniform(key, (ROWS,))))
    batch = store.sample(state, key, ROWS)
    return store.add(after(state, batch), key, items(jnp.ones(ROWS))), batch


def _pool(store, state, key):
    scores = jax.random.uniform(key, (ROWS,))
    state, batch = store.take(store.add(state, items(scores), scores), key, ROWS)
    state = store.update(state, batch.id, scores=_loss(batch), items=items(scores))
    return store.remove(state, lambda slots: slots.uses > 3), batch


class Loop:
    def __init__(self, name, capacity):
        ranked = Ranked(0.3, 0.1)
        pool = Pool(capacity, weights=ranked, evict=ranked, unique=lambda item: item["walls"])
        self.store = pool if name == "pool" else Reservoir(capacity)
        self._body = _pool if name == "pool" else _reservoir

    def init(self, _=None):
        return self.store.init(jax.tree.map(lambda x: x[0], items(jnp.zeros(1))))

    def run(self, state, key):
        return jax.lax.scan(lambda *x: self._body(self.store, *x), state, jax.random.split(key, 5))


NAMES = ("reservoir", "pool")
