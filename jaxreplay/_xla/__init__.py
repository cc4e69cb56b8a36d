"""Workarounds for the compiler. None changes a value; each says what XLA does without it."""

from jaxreplay._xla.backing import (
    ROW,
    STORE_SCOPE,
    Access,
    Repeats,
    gather,
    padded_rows,
    scatter,
    written_once_more,
)
from jaxreplay._xla.loops import as_needed, either, most_under_vmap, prefixes, shortcut, vary_like
from jaxreplay._xla.ordering import (
    Reads,
    after,
    flat_first,
    for_each_row,
    materialized,
    once,
    once_unless_on_gpu,
    ordering_options,
)
from jaxreplay._xla.values import (
    any_bit,
    as_bits,
    from_bits,
    in_this_precision,
    is_key,
    threefry,
    to_numpy,
)
