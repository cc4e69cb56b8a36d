"""Views and samplers of your own. The built-in ones are written with these same classes."""

from jaxreplay._parts import Anchors, Change, Reader, Rows, Rule, Sampler, View
from jaxreplay.custom._check import check

__all__ = ["Anchors", "Change", "Reader", "Rows", "Rule", "Sampler", "View", "check"]
