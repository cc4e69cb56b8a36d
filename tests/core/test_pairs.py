"""Every pair of view, sampler and option is held against the model, or is refused by name."""

import pytest

from jaxreplay import (
    Buffer,
    Hindsight,
    Priority,
    Queue,
    Recent,
    Step,
    Tape,
    Transitions,
    Uniform,
    Weighted,
)
from tests.model import CONFIGS
from tests.model.features import PAIRS, pairs

_HINDSIGHT = Transitions(hindsight=Hindsight(lambda achieved, desired: achieved == desired))
_GOALS = {"achieved_goal": 0.0, "desired_goal": 0.0}

REFUSED = {
    ("Hindsight", "return_to_go"): lambda: Buffer(8, view=_HINDSIGHT, return_to_go=0.9),
    ("Hindsight", "no next_obs"): lambda: Buffer(8, view=_HINDSIGHT).init(Step(_GOALS, reward=0.0)),
    ("Tape", "Priority"): lambda: Buffer(8, view=Tape(4), sampler=Priority()),
    ("Tape", "Recent"): lambda: Buffer(8, view=Tape(4), sampler=Recent(2.0)),
    ("Tape", "Weighted"): lambda: Buffer(8, view=Tape(4), sampler=Weighted(abs)),
    ("Tape", "replace"): lambda: Buffer(8, view=Tape(4), sampler=Uniform(replace=False)),
    ("Queue", "replace"): lambda: Queue(Uniform(replace=False)),
    ("Tape", "Queue"): lambda: Buffer(8, view=Tape(4), sampler=Queue()),
}


def test_the_model_meets_every_pair_that_is_not_refused():
    met = set().union(*map(pairs, CONFIGS.values()))
    assert PAIRS - met == set(REFUSED)


@pytest.mark.parametrize("pair", REFUSED, ids=" with ".join)
def test_a_refusal_names_both(pair):
    with pytest.raises(ValueError) as refusal:
        REFUSED[pair]()
    assert all(name.split()[-1].lower() in str(refusal.value).lower() for name in pair)
