"""Random histories give what the plain-Python model gives, in every configuration."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxreplay._ops import write
from tests.counters import with_counters
from tests.model import CONFIGS, Model, Pure, operations, run

MARKS = dict.fromkeys(CONFIGS, pytest.mark.slow)
MARKS |= dict.fromkeys(("queue, then priorities", "hooks"), (pytest.mark.core, pytest.mark.slow))
MARKS["frames, sequences"] = ()

# Most histories then take the step, rank and frame counters past 2**31 or 2**32.
earlier_steps = st.sampled_from([0, 0, 2**31 - 9, 2**32 - 4, 2**32 - 15])
fewer_examples = settings(max_examples=settings().max_examples * 2 // 3)


def check(config, history, added):
    subject = Pure(config.buffer, config.example)
    subject.state = with_counters(subject.state, added)
    run(subject, Model(config, added), history)


@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS[n]) for n in CONFIGS])
@fewer_examples
@given(history=operations(), added=earlier_steps)
def test_random_histories(name, history, added):
    check(CONFIGS[name], history, added)


@pytest.mark.slow
@fewer_examples
@given(history=operations(), added=earlier_steps)
def test_extend_in_several_blocks(history, added):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(write, "_BLOCK_BYTES", 300)
        # No other test has this length, so no program with one block is at hand.
        config = dataclasses.replace(CONFIGS["frames, sequences"], extend_lengths=(17,))
        check(config, history, added)
