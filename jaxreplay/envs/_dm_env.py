"""The adapter for dm_env's time steps, which Jumanji uses too."""

import weakref
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._step import PyTree, Step
from jaxreplay._warnings import warn
from jaxreplay.envs._common import as_array, is_a, refuse_jumanji_autoreset, require, zeros

# The arrays that were warned of, by their `id`, so that each env gets one warning.
_REUSED = weakref.WeakValueDictionary[int, np.ndarray]()


def dm_env_example(env: Any) -> Step:
    """Returns one step of zeros, shaped like those of `dm_env_step`, for `Buffer.init`.

    Args:
        env: A `dm_env.Environment` or a Jumanji env, with all its wrappers. Its observation and
            action specs may be nested.

    Raises:
        ValueError: If a wrapper hides how episodes end. The message names what to use.

    Examples:
        >>> import dm_env
        >>> class Walk(dm_env.Environment):
        ...     reset = step = None
        ...     def observation_spec(self): return {"at": dm_env.specs.Array((2,), float)}
        ...     def action_spec(self): return dm_env.specs.DiscreteArray(4)
        >>> dm_env_example(Walk()).obs["at"].shape
        (2,)
    """
    require("dm_env_example", env, "a dm_env.Environment", "observation_spec")
    _check_ends(env)
    if is_a(env, "JumanjiToDMEnvWrapper"):
        env = env.unwrapped  # The wrapper declares dicts, but passes on Jumanji's named tuples.
    if not callable(env.observation_spec):
        return _jumanji_example(env)
    obs = zeros("observation_spec", env.observation_spec())
    return Step(
        obs=obs,
        action=zeros("action_spec", env.action_spec()),
        reward=zeros("reward_spec", env.reward_spec()),
        terminated=False,
        truncated=False,
        next_obs=obs,
        continuation=zeros("discount_spec", env.discount_spec()),
    )


def _jumanji_example(env: Any) -> Step:
    """Traces one step for its shapes, since some envs' specs do not match their time steps."""
    batch = list[int]()
    inner = env
    while inner is not None:
        batch += [1] if type(inner).__name__.startswith("Vmap") else []
        inner = vars(inner).get("_env")

    def one_step(key: jax.Array, action: PyTree) -> Step:
        key, action = jax.tree.map(lambda x: x.reshape((*batch, *x.shape)), (key, action))
        state, timestep = env.reset(key)
        step, _ = dm_env_step(timestep, action, env.step(state, action)[1])
        return jax.tree.map(lambda x: jnp.asarray(x)[(0,) * len(batch)], step.replace(first=None))

    action = zeros("action_spec", env.action_spec)
    return zeros("step", jax.eval_shape(one_step, jax.random.PRNGKey(0), action))


def _check_ends(env: Any) -> None:
    """Refuses envs that hide how episodes end. Their time steps alone would not reveal it."""
    if is_a(env, "JumanjiToDMEnvWrapper"):
        refuse_jumanji_autoreset(env)
    elif getattr(env, "next_obs_in_extras", None) is False:
        raise ValueError(
            "env resets itself and drops each episode's final observation. Pass "
            "next_obs_in_extras=True to Jumanji's AutoResetWrapper or VmapAutoResetWrapper."
        )
    elif is_a(env, "DmEnvWrapper") and is_a(env, "brax"):
        raise ValueError(
            "env is Brax's DmEnvWrapper, whose discount is 1 even at a termination. Use the Brax "
            "env itself, with brax_example and brax_step."
        )
    elif is_a(env, "DMEnvPoolMixin") and not any(
        c.__name__.startswith("_Dmc") for c in type(env).__mro__
    ):
        raise ValueError(
            "EnvPool's dm API gives this env a discount of 0 at its time limit, which looks the "
            "same as a termination. Use envpool.make_gymnasium with GymnasiumAdapter."
        )


def dm_env_step(timestep: Any, action: PyTree, next_timestep: Any) -> tuple[Step, Any]:
    """Returns the step between two time steps, and the mask for `add`.

    The discount becomes `continuation`. A last time step terminates if its discount is 0, and
    truncates otherwise. The mask is false where `next_timestep` is a first one, which follows
    from a reset and not from the action. Time steps may be batched, `[E, ...]`, and traced.
    Behind Jumanji's autoreset, `next_obs` is `next_timestep.extras["next_obs"]`.

    Args:
        timestep: The time step acted on.
        action: The action taken.
        next_timestep: What `env.step` returned.

    Examples:
        >>> import dm_env
        >>> step, mask = dm_env_step(dm_env.restart(0.0), 1, dm_env.truncation(2.0, 0.5))
        >>> bool(step.terminated), bool(step.truncated), bool(mask)
        (False, True, True)
    """
    for given in (timestep, next_timestep):
        require("dm_env_step", given, "dm_env time steps", "step_type")
    # A first time step has no reward or discount. Its step is masked, but needs their shapes.
    source = timestep if next_timestep.reward is None else next_timestep
    reward, discount = (as_array(0.0 if x is None else x) for x in (source.reward, source.discount))
    last = as_array(next_timestep.last())
    final = (discount == 0).all(axis=tuple(range(last.ndim, discount.ndim)))
    extras = getattr(next_timestep, "extras", None)
    has_next_obs = isinstance(extras, Mapping) and "next_obs" in extras
    step = Step(
        obs=timestep.observation,
        action=action,
        reward=reward,
        terminated=last & final,
        truncated=last & ~final,
        next_obs=next_timestep.extras["next_obs"] if has_next_obs else next_timestep.observation,
        first=as_array(timestep.first()),
        continuation=discount,
    )
    if timestep is not next_timestep:
        _warn_if_overwritten(step.obs, step.next_obs)
    return step, ~as_array(next_timestep.first())


def _warn_if_overwritten(obs: PyTree, next_obs: PyTree) -> None:
    """Only warns, since an env may return one constant array at every step."""
    pairs = zip(jax.tree.leaves_with_path(obs), jax.tree.leaves(next_obs), strict=False)
    shared = {
        jax.tree_util.keystr(path): x.base if isinstance(x.base, np.ndarray) else x
        for (path, x), y in pairs
        if isinstance(x, np.ndarray) and isinstance(y, np.ndarray)
        if x.size and x.ctypes.data == y.ctypes.data  # Overlapping slices of a series are sound.
    }
    is_one_dict = obs is next_obs and isinstance(obs, dict) and not shared
    if is_one_dict or any(id(x) not in _REUSED for x in shared.values()):
        _REUSED.update({id(x): x for x in shared.values()})
        warn(
            f"{', '.join(f'observation{path}' for path in shared or [''])} of both time steps is "
            "the same memory, so obs equals next_obs. Unless it is constant, the env overwrites "
            "it: keep timestep = copy.deepcopy(next_timestep) for the next step."
        )
