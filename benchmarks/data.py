"""The steps that every buffer is given."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

POOL = 8
MAX_RUNS = 20  # Of one buffer, its warm-up included.

Fields = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Stream:
    """Random steps as dicts of `[E, ...]` arrays. Episodes have one length, and are staggered.

    The values repeat from a small pool, which stays in the cache as an env's fresh output would.
    The first number of an action is its time, so that a sampled row says which step it is.

    Attributes:
        size: The steps of a store, which `capacity` rounds up to the same number per env.
        image: The shape of an observation that is an image.
        floats: The size of an observation that is not an image.
        stack: If given, each image is a stack of this many frames, as an env's wrapper gives.
        planes: Observations are Go's 19 x 19 x 17 booleans.
        steps: The steps of one timed run of a compiled loop.
        wraps: If false, a store is filled only so far that no run will overwrite a step.
    """

    num_envs: int = 64
    size: int = 1_000_000
    episode: int = 200
    image: tuple[int, ...] | None = None
    floats: int = 17
    steps: int = 1000
    wraps: bool = True
    stack: int | None = None
    planes: bool = False

    def scaled(self, scale: float) -> "Stream":
        """With a smaller or larger store and run. An env keeps room for the longest view."""
        size = max(round(self.size * scale), min(self.length, 128) * self.num_envs)
        return dataclasses.replace(self, size=size, steps=max(round(self.steps * scale), 1))

    def merged(self) -> "Stream":
        """As many steps, from one env."""
        return dataclasses.replace(self, num_envs=1, size=self.capacity)

    @property
    def length(self) -> int:
        return -(-self.size // self.num_envs)

    @property
    def capacity(self) -> int:
        return self.length * self.num_envs

    @functools.cached_property
    def host_pool(self) -> Fields:
        rng, leading = np.random.default_rng(0), (POOL, self.num_envs)
        obs: Any = (
            rng.integers(256, size=(*leading, *self.image), dtype=np.uint8)
            if self.image
            else rng.random((*leading, self.floats), np.float32)
        )
        if self.planes:
            obs = rng.random((*leading, 19, 19, 17)) < 0.5
        if self.stack:
            obs = np.stack([np.roll(obs, back, 0) for back in reversed(range(self.stack))], 2)
        return {
            "obs": obs,
            "action": rng.random((*leading, 6), np.float32),
            "reward": rng.random(leading, np.float32),
            "next_obs": np.roll(obs, -1, 0),
        }

    @functools.cached_property
    def pool(self) -> Fields:
        return jax.device_put(self.host_pool)

    def at(self, pool: Fields, t: Any) -> Fields:
        phase = np.random.default_rng(1).integers(self.episode, size=self.num_envs, dtype=np.int32)
        ends = (phase + t[..., None]) % self.episode == 0
        step = {name: x[t % POOL] for name, x in pool.items()} | {"terminated": ends}
        is_time = np.float32(np.arange(6) == 0)
        time = t[..., None, None].astype(np.float32)
        return step | {"action": step["action"] * (1 - is_time) + time * is_time}

    def on_host(self) -> Iterator[Fields]:
        """NumPy steps without end. They are made in advance, so that making them is not timed."""
        times = np.arange(math.lcm(POOL, self.episode))
        return itertools.cycle([self.at(self.host_pool, t) for t in times])

    @property
    def first(self) -> Fields:
        return self.at(self.host_pool, np.int32(0))

    @property
    def example(self) -> Fields:
        return {name: x[0] for name, x in self.first.items()}

    def whole(self) -> Fields:
        """`[T, E, ...]` NumPy arrays that fill a store."""
        return self.at(self.host_pool, np.arange(-self.length, 0))

    def fill(self, init: Callable[[], Any], add: Callable[[Any, Fields], Any]) -> Any:
        """Fills a compiled buffer through its own `add(state, step)`."""
        count = self.length if self.wraps else self.length - MAX_RUNS * self.steps

        def loop(pool: Fields) -> Any:
            return jax.lax.fori_loop(-count, 0, lambda t, s: add(s, self.at(pool, t)), init())

        return jax.jit(loop)(self.pool)


class UnequalStream(Stream):
    """Its steps have a `mask`. Exactly half of the envs add, each at 1 to 9 steps in 10."""

    def at(self, pool: Fields, t: Any) -> Fields:
        pair = np.arange(self.num_envs // 2)
        first = (t + pair) % 10 <= pair % 5
        return super().at(pool, t) | {"mask": jnp.concatenate([first, ~first])}

    def equal(self) -> Stream:
        """Half of the envs, which add and hold as many steps as these do."""
        whole = Stream(**dataclasses.asdict(self))
        return dataclasses.replace(whole, num_envs=self.num_envs // 2, size=self.capacity // 2)
