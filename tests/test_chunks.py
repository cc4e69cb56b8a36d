"""`Chunks` and paths in `fields=`, beyond what the model compares: what is read, and the errors."""

import pickle

import jax
import numpy as np
import pytest

import jaxreplay
from jaxreplay import Buffer, Chunks, Offload, StatefulBuffer, Step, StepId, datasets
from jaxreplay._external.rings import ArrayRing
from jaxreplay._inplace.hlo import Hlo
from jaxreplay.datasets._readers.video import Decoders
from tests.datasets import lerobot
from tests.datasets.lerobot import CAMERA

STEP = Step({"pixels": np.ones((30, 30), np.uint8), "depth": np.ones(700), "x": 1.0}, 1)
VIEW = Chunks({"obs/pixels": [-1, 0], "action": range(16)})
ID = StepId([0], [6])


@pytest.mark.parametrize("after", [1, 2, 3])
def test_offsets_beyond_after_are_padded_at_the_end(after):
    buffer = Buffer(8, view=Chunks({"obs": range(3)}, after=after))
    state = buffer.extend(buffer.init(Step(0)), Step(np.arange(6), terminated=np.arange(6) == 3))
    chunk = buffer.read(state, StepId([0], [3 - after])).data["obs"]
    assert chunk.data.tolist() == [[min(3 - after + i, 3) for i in range(3)]]
    assert chunk.mask.tolist() == [[i <= after for i in range(3)]]


@pytest.mark.slow
def test_only_the_chosen_steps_of_a_leaf_are_gathered():
    buffer = Buffer(1000, view=VIEW)
    state = jax.eval_shape(buffer.init, STEP)

    def gathered(**arguments):
        sample = jax.jit(lambda state: buffer.sample(state, jax.random.key(0), 3, **arguments))
        program = Hlo(sample.lower(state).compile().as_text())
        inner = (x for computation in program.computations.values() for x in computation.values())
        return {x.results[0].nbytes for x in inner if x.operation == "gather"}

    assert max(gathered()) == 3 * 2 * 900
    assert max(gathered(fields=["action"])) == 3 * 17 * 4
    assert max(gathered(view=jaxreplay.Steps(), fields=["obs/x", "obs/pixels"])) == 3 * 900


def test_only_the_chosen_leaves_are_fetched(monkeypatch):
    replay = StatefulBuffer(
        Buffer(9, view=VIEW), STEP, offload=Offload(["obs/pixels", "obs/depth"])
    )
    for _ in range(9):
        replay.add(STEP)
    fetched, read = [], ArrayRing.read
    monkeypatch.setattr(ArrayRing, "read", lambda *x: fetched.append(read(*x)) or fetched[-1])
    assert replay.read(ID).data["obs/pixels"].data.all()
    obs = replay.contents(fields=["obs/x"]).data.obs
    assert obs["x"].all() and obs["pixels"] is obs["depth"] is None
    assert [x.shape for x in fetched] == [(2, 900)]
    with pytest.raises(ValueError, match="'obs/pixel', which .* 'obs/pixels', 'obs/x', 'action'"):
        replay.contents(fields=["obs/pixel"])


@pytest.mark.slow
def test_only_the_chosen_frames_are_decoded(tmp_path, monkeypatch):
    lerobot.write(tmp_path, 3)
    decoded, frames = [], Decoders.frames
    monkeypatch.setattr(Decoders, "frames", lambda *x: decoded.append(len(x[2])) or frames(*x))
    replay = datasets.open(tmp_path, view=Chunks({"obs": [-1, 0], "action": range(16)}))
    assert replay.contents(fields=["obs/observation.state"]).data.obs[CAMERA] is None
    data = replay.read(ID, fields=["obs/observation.state"]).data
    assert data["obs"].data["observation.state"].ravel().tolist() == [5, 6]
    assert data["action"] is None and not decoded
    assert lerobot.numbers_of(replay.read(ID).data["obs"].data[CAMERA][0]).tolist() == [5, 6]
    assert decoded == [2]


def test_plain_items_saves_and_pickles(tmp_path):
    buffer = Buffer(8, view=Chunks({"item": np.arange(-1, 2)}, fill="zero"))
    assert repr(buffer.view) == "Chunks(offsets={'item': (-1, 0, 1)}, fill='zero')"
    state = buffer.extend(buffer.init(0), range(7))
    assert buffer.read(state, ID).time_major().data["item"].data.tolist() == [[5], [6], [0]]
    jaxreplay.save(tmp_path, buffer, state)
    assert datasets.load(tmp_path, capacity=8)[0] == pickle.loads(pickle.dumps(buffer)) == buffer


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ({"obs/pixel": 0}, "'obs/pixel', which names no leaf.*'obs/depth', 'obs/pixels', 'obs/x'"),
        ({"reward": 0}, "'reward', which names no leaf"),
        ({"obs": []}, r"offsets\['obs'\] is empty"),
        ({"obs": [0.5]}, r"offsets\['obs'\] must be an int"),
        (["obs"], "must map paths to offsets"),
        ({}, "must map paths to offsets"),
    ],
)
def test_wrong_offsets_are_named(offsets, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Buffer(8, view=Chunks(offsets)).init(STEP)
