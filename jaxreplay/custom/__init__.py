"""Views and samplers of your own. The built-in ones are written with these same classes."""

from jaxreplay._parts.reader import Reader
from jaxreplay._parts.sampler import Sampler
from jaxreplay._parts.view import View
from jaxreplay._sample import Rows
from jaxreplay._store.anchors import Anchors, Change
from jaxreplay._store.rule import Rule
from jaxreplay.custom._check import check

__all__ = ["Anchors", "Change", "Reader", "Rows", "Rule", "Sampler", "View", "check"]
