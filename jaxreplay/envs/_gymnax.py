"""The adapter for gymnax's API."""

from typing import Any

import jax

from jaxreplay._step import PyTree, Step
from jaxreplay.envs._common import require, zeros


def gymnax_example(env: Any, params: Any = None) -> Step:
    """Returns one step of zeros, shaped like those of `gymnax_step`, for `Buffer.init`.

    Args:
        env: A gymnax env, not vectorised.
        params: Its parameters, if they are not the default ones.

    Examples:
        >>> import gymnax
        >>> example = gymnax_example(*gymnax.make("Pendulum-v1"))
        >>> example.obs.shape, example.action.shape
        ((3,), (1,))
    """
    require("gymnax_example", env, "a gymnax env", "default_params")
    params = env.default_params if params is None else params
    action = zeros("action_space", env.action_space(params))

    # Trace one step for its shapes, since some envs' spaces do not match their observations.
    def one_step(key: jax.Array, action: PyTree) -> Step:
        obs, state = env.reset(key, params)
        return gymnax_step(obs, action, env.step(key, state, action, params))

    return zeros("step", jax.eval_shape(one_step, jax.random.key(0), action))


def gymnax_step(obs: PyTree, action: PyTree, result: tuple[Any, ...]) -> Step:
    """Returns the step that gymnax just took, with the true final observation at an episode's end.

    Args:
        obs: `[E, ...]`, or without `E` for one env. The observation acted on.
        action: `[E, ...]`. The action taken.
        result: All that `env.step`, or its `vmap`, returned.

    Examples:
        >>> import gymnax
        >>> env, _ = gymnax.make("CartPole-v1")
        >>> obs, state = env.reset(jax.random.key(0))
        >>> float(gymnax_step(obs, 1, env.step(jax.random.key(1), state, 1)).reward)
        1.0
    """
    if not isinstance(result, tuple | list) or len(result) != 6:
        raise ValueError(
            "result must be all that gymnax's env.step returned: (obs, state, reward, terminated, "
            "truncated, info). Before version 1.0 gymnax returns five values; upgrade it."
        )
    _, _, reward, terminated, truncated, info = result
    return Step(obs, action, reward, terminated, truncated, next_obs=info["final_observation"])
