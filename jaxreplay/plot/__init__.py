"""Plots of a buffer's state and of its samples. They need matplotlib.

A function that takes a buffer and its state also takes a `StatefulBuffer` in place of the two.
Each copies a few numbers per step to the host. Only `frames` copies observations.
"""

from jaxreplay.plot._batch import batch
from jaxreplay.plot._frames import frames
from jaxreplay.plot._histograms import lengths, returns, rewards
from jaxreplay.plot._overview import overview
from jaxreplay.plot._rings import episodes, priorities

__all__ = ["batch", "episodes", "frames", "lengths", "overview", "priorities", "returns", "rewards"]
