"""Reward-to-go, written into an episode's steps once it finishes."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreplay._arrays.control import for_each_item
from jaxreplay._arrays.indexing import align, take, unsigned
from jaxreplay._arrays.returns import against, discounted_sums, spread
from jaxreplay._parts import Option, Write
from jaxreplay._step import StepId
from jaxreplay._store import GOES_ON, Layout, Rule, Sheets, Store

# Each turn sums its steps from zero, so this also bounds the rounding of a long episode.
_MOST_AT_ONCE = 512


class ReturnToGo(Option):
    """What `Buffer(return_to_go=gamma)` stands for."""

    gamma: Any
    decay: Any  # `1 - gamma`, from before gamma was rounded to float32.

    traced = ("gamma", "decay")

    def _check_view(self, view: Any, rule: Rule) -> None:
        if view._changes_rewards:
            why = "hindsight changes rewards as they are sampled, so return_to_go would be wrong"
            raise ValueError(f"{why}. Drop one of the two.")

    def _arrange(self, layout: Layout) -> Layout:
        layout.schema.require("return_to_go", "reward")
        return layout.replace(has_returns=True, finished_only=True)

    def _settings(self) -> dict[str, Any]:
        return {"return_to_go": self.gamma}

    def _on_write(self, own: None, store: Store, write: Write) -> tuple[None, Store]:
        """On average as many steps finish as are added, so that is how many each turn takes.

        They are walked newest first, one env after another; each env's run starts at an episode's
        end, which stops the sum from leaking between them.
        """
        leaf = store.layout.columns["return_to_go"].leaves[0]
        decay, newest = jnp.asarray(self.decay, leaf.dtype), store.ago(store.open_steps + 1).step

        def visit(carry: Any, env: Array, back: Array, live: Array) -> tuple[Sheets, Array]:
            now, id = store.with_sheets(carry[0]), StepId(env, take(newest, env) - unsigned(back))
            step = now.read(id, ["end", "reward", "continuation"])
            kept = step.get("continuation", jnp.ones_like(live)).astype(leaf.dtype)
            reward = spread(step["reward"].astype(leaf.dtype), kept, 1)
            kept = against(kept, reward, 1)
            lost = jnp.where(align(step["end"] == GOES_ON, kept), (1 - kept) + kept * decay, 1)
            returns = discounted_sums(reward, lost, carry[1])
            return now.overwrite(id, live, {"return_to_go": [returns]}).tables["steps"], returns[-1]

        steps = jnp.maximum(jnp.minimum(write.pending, store.size) - store.open_steps, 0)
        start = (store.tables["steps"], jnp.zeros(leaf.shape, leaf.dtype))
        chunk = min(max(write.live.size, 64), _MOST_AT_ONCE)
        (sheets, _), _ = for_each_item(steps, chunk, visit, start)
        return None, store.with_sheets(sheets)
