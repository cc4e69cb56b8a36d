"""`Frames` never changes a value, in the store or through a save."""

import json

import chex
import jax
import numpy as np
import pytest

from jaxreplay import Buffer, Frames, StatefulBuffer, Step, Steps, datasets, load, save

STACKED = Frames(3, stacked_input=True)


def filled(buffer, steps, mask=None):
    return buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps, mask)


def drawable(buffer, state):
    """The anchors' steps, oldest first, and env by env within a time."""
    rows = jax.device_get(buffer.read(state, buffer.contents(state).id, view=Steps()))
    return jax.tree.map(lambda x: x[rows.mask], rows.data)


@pytest.mark.slow
def test_a_step_after_masked_ones_keeps_its_observation():
    buffer, t = Buffer(16, frames=Frames()), np.arange(7)
    state = filled(buffer, Step(t, next_obs=t + 1), (t < 2) | (t > 4))
    steps = drawable(buffer, state)
    assert (steps.obs.tolist(), steps.next_obs.tolist()) == ([0, 1, 5, 6], [1, 2, 6, 7])
    assert buffer.stats(state).extra_slots == 1


@pytest.mark.slow
@pytest.mark.parametrize("pad", ["repeat", "zero", None])
@pytest.mark.parametrize(
    ("opening", "extra"), [([0, 0, 9], 0), ([9, 9, 9], 0), ([1, 2, 9], 0), ([10, 20, 9], 2)]
)
def test_stacks_come_back_as_they_were_added(pad, opening, extra):
    buffer = Buffer(16, frames=Frames(3, pad=pad, stacked_input=True))
    obs = np.array([[1, 1, 1], [1, 1, 2], opening, [*opening[1:], 8]])
    state = filled(buffer, Step(obs, terminated=np.array([False, True, False, False])))
    assert drawable(buffer, state).obs.tolist() == obs.tolist()
    assert buffer.stats(state).extra_slots == extra


def test_a_leaf_that_is_no_stack_and_floats_that_only_look_equal():
    nan = np.array([0x7FC00001, 0x7FC00002], np.uint32).view(np.float32)
    obs = np.float32([[10, 20, 30], [0.0, 0.0, -0.0], [nan[0], nan[1], nan[0]]])
    buffer = Buffer(32, frames=STACKED)
    steps = drawable(buffer, filled(buffer, Step(obs, next_obs=obs[::-1])))
    assert (steps.obs.tobytes(), steps.next_obs.tobytes()) == (obs.tobytes(), obs[::-1].tobytes())


@pytest.mark.slow
@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("capacity", [8, 32])
def test_rollouts_with_clear_between_them_keep_their_stacks(capacity, recorded, tmp_path):
    buffer = Buffer(capacity, 2, frames=Frames(3))
    replay = StatefulBuffer(buffer, Step(0, next_obs=0 if recorded else None))
    for start in (0, 4, 8):
        obs = start + np.arange(4)[:, None] + [0, 100]
        replay.extend(Step(obs, next_obs=obs + 1 if recorded else None))
        stacks = np.maximum(obs[..., None] + [-2, -1, 0], np.array([0, 100])[:, None])
        assert drawable(buffer, replay.state).obs.tolist() == stacks.reshape(8, 3).tolist()
        replay.clear()
        replay.save(tmp_path)
        with pytest.raises(FileNotFoundError):
            replay.load(tmp_path / "none")
        if start:
            replay.load(tmp_path)


@pytest.mark.slow
def test_a_save_has_the_frames_of_trimmed_steps_that_are_needed_and_no_more(tmp_path):
    from safetensors.numpy import load_file

    buffer, t = Buffer(16, frames=Frames(3)), np.arange(1000, 1008)
    save(tmp_path, buffer, buffer.trim(filled(buffer, Step(t, action=t + 100)), last=2))
    assert drawable(buffer, load(tmp_path, buffer)).obs.tolist() == [
        [1004, 1005, 1006],
        [1005, 1006, 1007],
    ]
    saved = {
        x for f in tmp_path.glob("*.safetensors") for a in load_file(f).values() for x in a.flat
    }
    assert {x for x in saved if x >= 1000} == {1004, 1005, 1006, 1007, 1106, 1107}


@pytest.mark.slow
@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("pad", ["repeat", "zero"])
def test_single_frames_load_into_stacked_input_as_the_same_stacks(pad, recorded, tmp_path):
    single, stacked = (Buffer(8, frames=Frames(3, pad=pad, stacked_input=x)) for x in (False, True))
    t = np.arange(1, 12)
    state = filled(single, Step(t, truncated=t == 8, next_obs=t + 1 if recorded else None))
    save(tmp_path / "single", single, state)
    save(tmp_path / "stacked", stacked, load(tmp_path / "single", stacked))
    for folder in ("single", "stacked"):
        loaded = load(tmp_path / folder, stacked)
        chex.assert_trees_all_equal(drawable(stacked, loaded), drawable(single, state))
    assert stacked.num_anchors(loaded) == stacked.size(loaded) - 2  # Their frames were overwritten.
    for evicted in (1, 2, 3):
        left = stacked.size(loaded) - evicted
        assert stacked.num_anchors(stacked.trim(loaded, last=left)) == left - max(2 - evicted, 0)


def test_single_frames_with_no_padding_run_on_through_a_lost_life(tmp_path):
    t = np.arange(1, 6)
    save(tmp_path, plain := Buffer(8), filled(plain, Step(t, terminated=t == 3, next_obs=t + 1)))
    buffer = Buffer(8, frames=Frames(3, pad=None, stacked_input=True))
    with pytest.warns(UserWarning, match="single frames"):
        state = load(tmp_path, buffer)
    assert drawable(buffer, state).obs[2:].tolist() == [[1, 2, 3], [2, 3, 4], [3, 4, 5]]


@pytest.mark.slow
def test_a_save_has_each_frame_of_a_stack_about_once(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(103, 1000), dtype=np.uint8)
    stacks = np.stack([frames[:-2], frames[1:-1], frames[2:]], 1)
    buffer = Buffer(100, frames=STACKED)
    save(tmp_path, buffer, filled(buffer, Step(stacks[:-1], next_obs=stacks[1:])))
    files = json.loads((tmp_path / "manifest.json").read_text())["files"]
    assert sum(file["bytes"] for file in files) < 1.5 * frames.nbytes
    assert np.array_equal(drawable(buffer, load(tmp_path, buffer)).next_obs, stacks[1:])


@pytest.mark.slow
def test_a_dataset_gets_the_slots_that_its_observations_need():
    obs = np.arange(60.0).reshape(20, 3)
    arrays = {"obs": obs, "next_obs": -obs, "terminated": np.arange(20) == 19}
    for frames in (Frames(), STACKED):
        buffer, state = datasets.load(arrays, frames=frames, jumps="keep", view=Steps())
        steps = drawable(buffer, state)
        assert np.array_equal(steps.obs, obs) and np.array_equal(steps.next_obs, -obs)
    with pytest.raises(ValueError, match="capacity=25 would drop some of the 20 steps"):
        datasets.load(arrays, frames=STACKED, jumps="keep", view=Steps(), capacity=25)


@pytest.mark.slow
def test_colour_frames_that_are_joined_along_their_channels(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(25, 2, 5, 3), dtype=np.uint8)
    stacks = np.concatenate([frames[i : i + 22] for i in range(4)], axis=-1)
    steps = Step(stacks[:-1], next_obs=stacks[1:])
    with pytest.raises(ValueError, match=r"obs is uint8\[2, 5, 12\].*axis -1 .* give channels=3"):
        filled(Buffer(40, frames=Frames(4, axis=-1, stacked_input=True)), steps)
    buffer = Buffer(40, frames=Frames(4, axis=-1, stacked_input=True, channels=3))
    state = filled(buffer, steps)
    save(tmp_path, buffer, state)
    assert buffer.stats(state).extra_slots == 0
    for pair in ((buffer, state), (buffer, load(tmp_path, buffer)), datasets.load(tmp_path)):
        kept = drawable(*pair)
        chex.assert_trees_all_equal((kept.obs, kept.next_obs), (steps.obs, steps.next_obs))
    batch = datasets.open(tmp_path, lazy="obs").sample(16)
    chex.assert_trees_all_equal(batch.data.next_obs, steps.next_obs[batch.id.step])
    with pytest.raises(ValueError, match="stacked_input=True too"):
        Frames(4, channels=3)
