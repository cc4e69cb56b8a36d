"""Where a step is, whether it is still stored, and which steps are anchors."""

from jaxreplay._store.anchors import AnchorIndex, Change, EnvAndAge, update_spans
from jaxreplay._store.bits import (
    flat_bits,
    leaf_from_bits,
    pack,
    refuse_gradients,
    same_bits,
    unpack,
)
from jaxreplay._store.episodes import Progress
from jaxreplay._store.frames import (
    FrameLayout,
    Frames,
    history_of,
    single_frame_schema,
    stacked_schema,
    stacking_of,
    takes_stacks,
)
from jaxreplay._store.layout import REVISION, Layout
from jaxreplay._store.masses import Masses
from jaxreplay._store.ring import Cursor, Ring
from jaxreplay._store.rule import WHOLE_EPISODES, Rule
from jaxreplay._store.stacking import Stacking
from jaxreplay._store.store import CONTINUES, Store, flags_of
from jaxreplay._store.table import BackingArrays, Columns
