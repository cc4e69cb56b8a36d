"""The adapter for Gymnasium's API, including the variants of ale-py, EnvPool and gymnax."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxreplay._step import PyTree, Step
from jaxreplay.envs._common import is_a, refuse_jumanji_autoreset, require, zeros


class GymnasiumAdapter:
    """Steps a Gymnasium env, single or vector, and returns `Step`s and masks.

    The same loop is right in every autoreset mode. Envs that do not reset themselves are reset
    here when their episode ends. The results are copies, so an env may reuse its arrays.

    Args:
        env: A `gymnasium.Env` or `gymnasium.vector.VectorEnv`, which includes those of ale-py,
            EnvPool and gymnax. From now on, step and reset it only through the adapter.

    Attributes:
        env: The env.
        num_envs: `E`, for `Buffer`; `None` for a single env, whose values have no env axis.
        example: One step of zeros, for `init`.
        obs: `[E, ...]`. The observation to act on; `None` before `reset`.
        info: The info of the latest `env.step`.
        reset_info: The info of the latest `env.reset`.

    Examples:
        >>> import gymnasium
        >>> from jaxreplay import Buffer
        >>> env = GymnasiumAdapter(gymnasium.make_vec("CartPole-v1", 2))
        >>> buffer = Buffer(100, env.num_envs)
        >>> obs = env.reset(seed=0)
        >>> step, mask = env.step([0, 1])
        >>> int(buffer.size(buffer.add(buffer.init(env.example), step, mask)))
        2
    """

    def __init__(self, env: Any) -> None:
        require("GymnasiumAdapter", env, "a Gymnasium env", "metadata")
        vector = hasattr(env, "single_observation_space")
        refuse_jumanji_autoreset(env)
        if vector:
            _refuse_partial_batches(env)
        self.env = env
        self.num_envs: int | None = env.num_envs if vector else None
        obs, action = (
            zeros(name, getattr(env, f"single_{name}" if vector else name))
            for name in ("observation_space", "action_space")
        )
        self.example = Step(obs, action, 0.0, terminated=False, truncated=False, next_obs=obs)
        self.obs: PyTree = None
        self.info: Any = {}
        self.reset_info: Any = {}
        self._mode = _autoreset_mode(env) if vector else "Disabled"
        self._first = np.ones((env.num_envs,) if vector else (), bool)
        self._resets_next = ~self._first
        self._is_ale = vector and is_a(env.unwrapped, "AtariVectorEnv")
        self._game_start = np.zeros(self._first.shape, int)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> PyTree:
        """Resets the env and returns `obs`. The next step's `first` truncates open episodes."""
        chosen = np.asarray((options or {}).get("reset_mask", True), bool)
        if not chosen.all() and _is_gymnax_vector(self.env):
            raise ValueError(
                "gymnax's vector wrapper cannot reset only some of its envs. Leave "
                'out options["reset_mask"].'
            )
        # Gymnasium removes reset_mask from the dict that it is given.
        obs, self.reset_info = self.env.reset(seed=seed, options=options and dict(options))
        obs = _copy(self.example.obs, obs)
        if not chosen.all() and self.obs is not None and is_a(self.env.unwrapped, "EnvPoolMixin"):
            # EnvPool returns only the envs that it reset.
            fresh = obs
            obs = _copy(self.example.obs, self.obs)
            for batch, rows in zip(jax.tree.leaves(obs), jax.tree.leaves(fresh), strict=True):
                batch[_info_column(self.reset_info, "env_id")] = rows
        if self._is_ale:
            self._game_start = _game_start(self.reset_info)
        self.obs = obs
        self._first = self._first | chosen
        self._resets_next = self._resets_next & ~chosen
        return self.obs

    def step(self, action: PyTree) -> tuple[Step, Any]:
        """Takes `[E, ...]` actions at `obs`. Returns the step and the `[E]` mask for `add`.

        The mask is false where an env in next-step mode spent the call on its reset.
        """
        if self.obs is None:
            raise ValueError("Call the adapter's reset() before its first step().")
        action = _copy(self.example.action, action)
        obs, reward, terminated, truncated, self.info = self.env.step(action)
        terminated = np.array(terminated, bool)
        truncated = np.array(truncated, bool)
        ended = terminated | truncated
        restarted = self._restarted()
        mask = ~(self._resets_next & restarted)
        next_obs = self._next_obs(_copy(self.example.obs, obs), ended & restarted, mask)
        step = Step(
            self.obs, action, np.array(reward), terminated, truncated, next_obs, self._first
        )
        self.obs = _copy(self.example.obs, obs)
        self._first = ended | ~mask
        if self._mode == "NextStep":
            self._resets_next = ended
        elif self._mode == "Disabled" and ended.any():
            self.reset(options=None if self.num_envs is None else {"reset_mask": ended})
        return step, mask

    def _restarted(self) -> Any:
        """Returns which envs really reset: ale-py's `life_loss_info` terminates without a reset."""
        if not self._is_ale:
            return np.True_
        before = self._game_start
        self._game_start = _game_start(self.info)
        return before != self._game_start

    def _next_obs(self, obs: PyTree, ended: np.ndarray, mask: np.ndarray) -> PyTree:
        """Returns `obs`, with the final observation restored wherever an autoreset replaced it."""
        info = self.info if isinstance(self.info, Mapping) else {}
        if _from_gymnax(info):
            self._check_gymnax_obs(obs, info, ~ended & mask)
        if not ended.any():
            return obs
        # A same-step vector of single envs moves the infos of those that ended.
        for source in (info.get("final_info"), info):
            if _from_gymnax(source):
                return self._with_rows(obs, source, "final_observation", ended)
        if self._mode != "SameStep":
            return obs
        if "final_obs" not in info:
            raise ValueError(
                'An episode ended in same-step mode, but there is no info["final_obs"]. Remove '
                "the wrapper that hides it, or use another autoreset mode."
            )
        return self._with_rows(obs, info, "final_obs", ended)

    def _check_gymnax_obs(self, obs: PyTree, info: Any, continuing: np.ndarray) -> None:
        """Checks that no wrapper changed `obs`, against the copy that gymnax puts in the info."""
        one = continuing & (np.cumsum(continuing) == 1)  # A wrapper changes all envs alike.
        from_info = self._with_rows(_copy(self.example.obs, obs), info, "final_observation", one)
        for got, same in zip(jax.tree.leaves(obs), jax.tree.leaves(from_info), strict=True):
            if not np.array_equal(got, np.asarray(same, got.dtype), equal_nan=True):
                raise ValueError(_mismatch_message("final_observation"))

    def _with_rows(self, obs: PyTree, info: Any, key: str, chosen: np.ndarray) -> PyTree:
        """Writes `info[key]` into the chosen envs of `obs`."""
        like = self.example.obs
        given = jax.device_get(info[key])
        if self.num_envs is None:
            return _copy_final_obs(like, given, key) if chosen else obs
        # Gymnasium lists one observation per env. Others batch them as they do `obs`.
        layout: Any = jax.tree.structure(like)
        batched = isinstance(given, Mapping) or (
            isinstance(given, tuple) and layout == jax.tree.structure(given)
        )
        for i in np.flatnonzero(chosen):
            final = (
                _copy_final_obs(like, given, key, i)
                if batched
                else _copy_final_obs(like, given[i], key)
            )
            for batch, leaf in zip(jax.tree.leaves(obs), jax.tree.leaves(final), strict=True):
                batch[i] = leaf
        return obs


def _copy_final_obs(like: PyTree, given: PyTree, key: str, row: Any = None) -> PyTree:
    try:
        final = _copy(like, given, row)
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise ValueError(_mismatch_message(key)) from error
    if jax.tree.map(np.shape, final) != jax.tree.map(np.shape, like):
        raise ValueError(_mismatch_message(key))
    return final


def _mismatch_message(key: str) -> str:
    return (
        f"info[\"{key}\"] does not match the env's observations, so an episode's final "
        "observation is unknown. Move wrappers that change observations inside the env that "
        "resets itself."
    )


def _from_gymnax(info: Any) -> bool:
    return isinstance(info, Mapping) and "final_observation" in info and "terminated" in info


def _is_gymnax_vector(env: Any) -> bool:
    return is_a(env.unwrapped, "GymnaxToVectorGymWrapper")


def _info_column(info: Any, key: str) -> np.ndarray:
    """Returns `info[key]` as `[E]` values, also behind Gymnasium's `DictInfoToList`."""
    try:
        return np.array(info[key] if isinstance(info, Mapping) else [one[key] for one in info])
    except KeyError:
        raise ValueError(
            f'info["{key}"] is needed to tell which envs were reset. Remove the wrapper that '
            "hides it."
        ) from None


def _game_start(info: Any) -> np.ndarray:
    """Returns the emulator frame at which each of ale-py's games began."""
    return _info_column(info, "frame_number") - _info_column(info, "episode_frame_number")


def _refuse_partial_batches(env: Any) -> None:
    inner = env.unwrapped
    if is_a(inner, "EnvPoolMixin"):
        partial = inner.is_async
    else:
        partial = is_a(inner, "AtariVectorEnv") and inner.batch_size != inner.num_envs
    if partial:
        raise ValueError(
            "env has a batch_size below num_envs, so each call steps other envs. Make it without "
            "batch_size, or add its steps yourself with StatefulBuffer.add(step, env_ids=...)."
        )


def _autoreset_mode(env: Any) -> str:
    if _is_gymnax_vector(env):
        return "SameStep"  # This wrapper declares no mode.
    # The attribute comes first: vector envs of one env class share and overwrite their metadata.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    name = getattr(mode, "value", mode)
    if name not in ("NextStep", "SameStep", "Disabled"):
        raise ValueError(
            f'env.metadata["autoreset_mode"] is {mode!r}, so it is unknown how this env resets. '
            "Set it to the gymnasium.vector.AutoresetMode that the env follows."
        )
    return str(name)


def _copy(like: PyTree, value: PyTree, row: Any = None) -> PyTree:
    """Copies `value` to NumPy arrays in the containers of `like`, whichever the env used."""
    if isinstance(like, dict):
        return {key: _copy(part, value[key], row) for key, part in like.items()}
    if isinstance(like, tuple):
        return tuple(_copy(part, given, row) for part, given in zip(like, value, strict=True))
    # Turn 0-d arrays into scalars, since some envs use actions as dict keys.
    return np.array(value if row is None else value[row])[()]
