"""How many slots observations take under `Frames`, and observations that mostly share frames."""

import jax
import numpy as np


def map_stacked(option, stacked, other, obs, *more):
    """Maps the leaves that are stacked by one function, and the rest by another."""

    def leaf(path, *xs):
        return (stacked if not option.only or path[0].key in option.only else other)(*xs)

    return jax.tree.map_with_path(leaf, obs, *more)


def split(option, stack):
    """The frames of one leaf's stack, as views."""
    frames = np.split(stack, option.stack, option.axis)
    return frames if option.channels else [x.squeeze(option.axis) for x in frames]


def join(option, frames):
    return (np.concatenate if option.channels else np.stack)(frames, option.axis)


def _stack(option, obs):
    """A list of frames, each as the bytes of its stacked leaves."""
    stacks = map_stacked(option, lambda x: np.stack(split(option, x)), lambda _: None, obs)
    leaves = jax.tree.leaves(stacks)
    return [b"".join(x[i].tobytes() for x in leaves) for i in range(option.stack)]


def slots(option, previous, step, timestep):
    """Those that `obs` and `next_obs` take, when the env last added the step `previous`."""
    recorded = bool(option) and step.next_obs is not None
    if not (option and option.stacked_input):
        follows = recorded and previous and timestep and _equal(previous.next_obs, step.obs)
        return int(not follows), int(recorded)
    obs = _stack(option, step.obs)
    is_padded = len(set(obs)) == 1 or not any(b"".join(obs[:-1]))
    fresh = 1 if is_padded else option.stack
    if not recorded:
        return 1 if previous and _stack(option, previous.obs)[1:] == obs[:-1] else fresh, 0
    return (
        0 if previous and _equal(previous.next_obs, step.obs) else fresh,
        1 if obs[1:] == _stack(option, step.next_obs)[:-1] else option.stack,
    )


def _equal(a, b):
    return jax.tree.all(jax.tree.map(lambda x, y: x.tobytes() == y.tobytes(), a, b))


def share(option, previous, steps, env, opens, rng):
    """Edits one env's random observations in place, into those that an env might give.

    Now and then a frame differs in one element only from the frame that it would repeat.
    """
    kinds = ("repeat", "zero", "follow", "any") if opens else ("follow",) * 7 + ("any",)
    kind, next_follows = rng.choice(kinds), rng.random() < 0.9
    stacked = jax.tree.leaves(map_stacked(option, lambda _: True, lambda _: False, steps.obs))
    for i, obs in enumerate(jax.tree.leaves(steps.obs)):
        if kind == "follow" and previous and steps.next_obs is not None:
            obs[env] = jax.tree.leaves(previous.next_obs)[i]
        if not (option.stacked_input and stacked[i]):
            continue
        stack = split(option, obs[env])
        if kind in ("repeat", "zero"):
            _assign(stack[:-1], [stack[-1] if kind == "repeat" else 0] * (option.stack - 1))
        elif kind == "follow" and previous and steps.next_obs is None:
            _assign(stack[:-1], split(option, jax.tree.leaves(previous.obs)[i])[1:])
        if next_follows and steps.next_obs is not None:
            _assign(split(option, jax.tree.leaves(steps.next_obs)[i][env])[:-1], stack[1:])
    if rng.random() < 0.15:
        leaves = jax.tree.leaves((steps.obs, steps.next_obs))
        i = rng.integers(len(leaves))
        _change_one_element(option, leaves[i][env, ...], stacked[i % len(stacked)], rng)


def _assign(frames, values):
    for frame, value in zip(frames, values, strict=True):
        frame[...] = value


def _change_one_element(option, leaf, is_stacked, rng):
    """A comparison by halves or blocks is likeliest to miss an end or the middle."""
    if option.stacked_input and is_stacked:
        leaf = split(option, leaf)[rng.integers(option.stack)]
    at = rng.choice([0, leaf.size // 2, leaf.size // 2, leaf.size - 1, rng.integers(leaf.size)])
    leaf.flat[at] = leaf.flat[at] == 0
