"""Adapters that turn what an env returns into `Step`s, masks and the example for `init`.

They rely only on each package's protocol, so importing this module imports none of the packages.
"""

from jaxreplay.envs._brax import brax_example, brax_step
from jaxreplay.envs._dm_env import dm_env_example, dm_env_step
from jaxreplay.envs._gymnasium import GymnasiumAdapter
from jaxreplay.envs._gymnax import gymnax_example, gymnax_step

__all__ = [
    "GymnasiumAdapter",
    "brax_example",
    "brax_step",
    "dm_env_example",
    "dm_env_step",
    "gymnax_example",
    "gymnax_step",
]
