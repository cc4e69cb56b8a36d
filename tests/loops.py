"""Every view and option in a training loop, for the tests of how JAX compiles them."""

import jax
import jax.numpy as jnp
import pytest

from jaxreplay import (
    Buffer,
    Chunks,
    EpisodeHook,
    Episodes,
    Frames,
    Hindsight,
    Normalize,
    Priority,
    Queue,
    Recent,
    Step,
    Steps,
    Tape,
    Transitions,
    Uniform,
    Weighted,
    Windows,
    after,
)

NUM_ENVS, BATCH_SIZE = 4, 8

# For tests that look at the compiled program, this undoes what conftest.py sets.
AS_SHIPPED = {"xla_backend_extra_options": ""} if jax.__version_info__ >= (0, 10) else {}


def _centre(steps, mask):
    return steps.replace(reward=steps.reward - steps.reward.mean(where=mask))


_HINDSIGHT = Transitions(2, hindsight=Hindsight(lambda a, d: -jnp.abs(a - d).sum()))
_HOOKS = (EpisodeHook(_centre, 6),)

# Each name has the buffer's options, and whether next_obs is recorded.
SETTINGS = {
    "steps": ({"view": Steps()}, True),
    "n-step": ({"view": Transitions(3), "normalize": Normalize()}, True),
    "derived next_obs": ({"view": Transitions(), "priority": Priority()}, False),
    "windows": (
        {
            "view": Windows(3, stride=2, include_last=False, before=2, fill="edge"),
            "sampler": Recent(99, last=500),
        },
        False,
    ),
    "cross": ({"view": Windows(3, episodes="cross"), "frames": Frames(2)}, False),
    "queue": ({"view": Transitions(3), "sampler": Queue(Priority(), stride=2)}, False),
    "padded": (
        {"view": Windows(3, episodes="pad"), "return_to_go": 0.9, "priority": Priority()},
        True,
    ),
    "chosen": (
        {"view": Windows(2), "sampler": Uniform(replace=False), "frames": Frames(2, only="image")},
        True,
    ),
    "chunks": (
        {"view": Chunks({"obs": [-1, 0], "action": range(4)}), "priority": Priority()},
        True,
    ),
    "long windows": ({"view": Windows(256, episodes="pad")}, True),
    "episodes": ({"view": Episodes(3, start="balanced"), "priority": Priority()}, True),
    "tape": ({"view": Tape(70), "frames": Frames(), "on_episode_end": _HOOKS}, True),
    "rainbow": ({"view": Transitions(3), "frames": Frames(3), "priority": Priority()}, True),
    "weighted": ({"view": Transitions(2), "sampler": Weighted(lambda row: row.data.reward)}, False),
    "stacked input": ({"view": Transitions(), "frames": Frames(2, stacked_input=True)}, True),
    "hindsight": ({"view": _HINDSIGHT, "priority": Priority(), "frames": Frames()}, True),
}
# These have each option, each sampler with a state, and each loop whose length follows the data.
UNDER_VMAP = ("n-step", "queue", "padded", "long windows", "tape", "weighted", "hindsight")


def settings(names=SETTINGS, core=()):
    """The names as a test's parameters."""
    return [pytest.param(name, marks=[pytest.mark.core] * (name in core)) for name in names]


class Loop:
    def __init__(self, name, capacity=32, wrap=lambda buffer: buffer):
        options, self.recorded = SETTINGS[name]
        self.prioritized, self.name = "priority" in options or name in ("queue", "weighted"), name
        self.fields = ("obs", "action", "reward") if name == "chosen" else None
        self.buffer = wrap(Buffer(capacity, NUM_ENVS, **options))
        self.example = jax.eval_shape(
            lambda: jax.tree.map(lambda x: x[0], self.step(jnp.zeros(NUM_ENVS)))
        )

    def init(self, _=None):
        return self.buffer.init(self.example)

    def step(self, x):
        """Steps made from `[E]` numbers, with a leaf large enough to be stored apart."""
        goal = jnp.stack([x, -x], axis=1)
        image = jnp.broadcast_to(x[:, None], (NUM_ENVS, 600)).astype(jnp.uint8)
        obs = {"achieved_goal": goal, "desired_goal": goal + 1, "image": image}
        if self.name == "long windows":
            obs |= {"vector": image[:, :17].astype(jnp.float32), "planes": image[:, :50] > 0}
        if self.name == "stacked input":
            obs = jax.tree.map(lambda x: jnp.stack([x, x + 1], 1), obs)
        return Step(
            obs=obs,
            action=x.astype(jnp.int32),
            reward=x,
            terminated=x > 0.8,
            truncated=x < 0.1,
            first=jnp.abs(x - 0.5) < 0.05,
            next_obs=obs if self.recorded else None,
        )

    def learn(self, state, key):
        """Samples, updates priorities, and returns a number that depends on the whole batch."""
        state, batch = self.buffer.take(state, key, BATCH_SIZE, fields=self.fields)
        leaves = jax.tree.leaves((batch.data, batch.weight, batch.return_to_go))
        if self.name == "windows":
            goal = self.buffer.future(state, key, batch.anchor, gamma=0.9)
            # A sharded `read` has code to send rows to other devices, which a test forbids.
            read = isinstance(self.buffer, Buffer) and self.buffer.read(state, goal, view=Steps())
            leaves += jax.tree.leaves(read.data if read else goal)
        loss = sum(x.astype(jnp.float32).reshape(BATCH_SIZE, -1).mean(1) for x in leaves)
        if self.prioritized:
            state = self.buffer.update_priorities(state, batch.anchor, loss)
        return state, loss.mean()

    def act(self, state, key):
        state = self.buffer.add(state, self.step(jax.random.uniform(key, (NUM_ENVS,))))
        if self.name == "weighted":
            state = self.buffer.trim(self.buffer.trim(state, last=6), by="action", at_least=0)
        return state

    def add_then_sample(self, state, key):
        return self.learn(self.act(state, key), jax.random.fold_in(key, 1))

    def sample_then_add(self, state, key):
        """The step does not depend on the sample."""
        batch = self.buffer.sample(state, key, BATCH_SIZE, fields=self.fields)
        return self.act(after(state, batch), key), batch

    def warm_up(self, state, key):
        state = self.act(state, key)
        learn, wait = (lambda s: self.learn(s, key)), (lambda s: (s, jnp.float32(0)))
        return jax.lax.cond(self.buffer.can_sample(state), learn, wait, state)

    def run(self, state, key, body=None, steps=20):
        return jax.lax.scan(body or self.add_then_sample, state, jax.random.split(key, steps))
