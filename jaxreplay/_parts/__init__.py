"""What a view, a sampler and an option each provide, and the reader that they are given."""

from jaxreplay._parts.part import Option, Part, Saved, Write
from jaxreplay._parts.reader import Reader
from jaxreplay._parts.sampler import Sampler
from jaxreplay._parts.view import View, masked
from jaxreplay._sample import Rows
from jaxreplay._store import Anchors, Change, EnvAndAge, Rule
