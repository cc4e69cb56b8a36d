"""The steps that every contender is given."""

import jax
import jax.numpy as jnp
import numpy as np

POOL = 8


class Stream:
    """Random steps as dicts of `[E, ...]` arrays. Episodes have one length, and are staggered.

    The values repeat from a small pool, which stays in the cache as an env's fresh output would.
    """

    def __init__(self, num_envs=64, capacity=1_000_000, episode=200, image=False, size=17):
        self.num_envs, self.episode = num_envs, episode
        self.length = -(-capacity // num_envs)
        self.capacity = self.length * num_envs
        rng = np.random.default_rng(0)

        def floats(*shape):
            return rng.random((POOL, num_envs, *shape), np.float32)

        obs = (
            rng.integers(256, size=(POOL, num_envs, 84, 84), dtype=np.uint8)
            if image
            else floats(size)
        )
        self._host = {
            "obs": obs,
            "action": floats(6),
            "reward": floats(),
            "next_obs": np.roll(obs, -1, 0),
        }
        self._phase = rng.integers(episode, size=num_envs, dtype=np.int32)
        self.pool = jax.device_put(self._host)

    def at(self, pool, t):
        ends = (self._phase + t) % self.episode == 0
        return {name: x[t % POOL] for name, x in pool.items()} | {"terminated": ends}

    def on_host(self, t):
        return self.at(self._host, t)

    @property
    def example(self):
        return jax.tree.map(lambda x: x[0], self.at(self.pool, 0))

    def whole(self):
        """`[T, E, ...]` NumPy arrays that fill a store."""
        t = np.arange(-self.length, 0)
        steps = {name: x[t % POOL] for name, x in self._host.items()}
        return steps | {"terminated": (self._phase + t[:, None]) % self.episode == 0}

    def fill(self, state, add):
        """Fills a compiled buffer through its own `add(state, step)`."""

        def loop(state, pool):
            return jax.lax.fori_loop(-self.length, 0, lambda t, s: add(s, self.at(pool, t)), state)

        return jax.jit(loop, donate_argnums=0)(jax.tree.map(jnp.copy, state), self.pool)
