import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_hex
from PIL import Image

from jaxreplay import (
    Buffer,
    Chunks,
    Frames,
    Priority,
    ShardedBuffer,
    StatefulBuffer,
    Step,
    StepId,
    Transitions,
    Windows,
    plot,
)
from jaxreplay.plot._style import EMPTY, EPISODES, OPEN

KEY = jax.random.key(0)
BUFFER = Buffer(
    16, 2, view=(Windows(3, episodes="pad"), Transitions(3)), priority=Priority(1, 1, 0)
)
EXAMPLE = Step(obs=0, reward=0.0, next_obs=0)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def filled(reward=None):
    """Env 0 holds steps 3..10: 4 terminated and 8 was truncated. Env 1 holds 3 open steps."""
    t = np.arange(11)[:, None] + np.zeros(2, int)
    reward = t % 2 * 1.0 if reward is None else reward
    steps = Step(t, reward=reward, terminated=t == 4, truncated=t == 8, next_obs=t + 1)
    return BUFFER.extend(BUFFER.init(EXAMPLE), steps, mask=t < [11, 3])


def shades(ax):
    """The cells as letters: finished episodes are a or b, open ones o, and empty slots a dot."""
    letters = dict(zip([*EPISODES, OPEN, EMPTY], "abo.", strict=True))
    return ["".join(letters[to_hex(cell)] for cell in row) for row in ax.images[0].get_array().data]


def marks(ax, name):
    """The (band, column) cells that carry the marks of this name."""
    (artist,) = (a for a in ax.get_children() if a.get_gid() == name)
    if artist in ax.lines:
        points = artist.get_xydata() + np.array([0.1 * (name == "write position"), 0])
    elif name == "drawn anchors":
        points = artist.get_offsets()
    else:
        points = [line.mean(0) for line in artist.get_segments()]
    return [(round(y), round(x)) for x, y in points]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().texts]


def bars(ax):
    """For terminated and truncated episodes, the height of the bar at each value."""
    return [
        {round(b.get_center()[0], 2): b.get_height() for b in group if b.get_height()}
        for group in ax.containers
    ]


def test_episodes_are_laid_out_as_rings():
    ax = plot.episodes(BUFFER, filled())
    assert shades(ax) == ["booaabbb", "ooo....."]
    assert marks(ax, "terminated") == [(0, 4)]
    assert marks(ax, "truncated") == [(0, 0)]
    assert marks(ax, "write position") == [(0, 3), (1, 3)]
    assert len(marks(ax, "anchor")) == 11


def test_a_cut_episode_is_finished():
    ax = plot.episodes(BUFFER, BUFFER.end_episodes(filled()))
    assert shades(ax) == ["baaaabbb", "bbb....."]
    assert marks(ax, "truncated") == [(0, 0), (0, 2), (1, 2)]


@pytest.mark.parametrize("view", BUFFER.view)
def test_rows_cover_their_steps_around_the_ring(view):
    state = filled()
    sample = BUFFER.read(state, StepId(env=[0, 1, 0], step=[7, 0, 1]), view=view)
    ax = plot.episodes(BUFFER, state, sample)
    assert marks(ax, "drawn") == [(0, 7), (0, 0), (1, 0), (1, 1), (1, 2)]
    assert marks(ax, "drawn anchors") == [(0, 7), (1, 0)]
    numbers = [(text.get_text(), text.get_position()[0]) for text in ax.texts]
    assert numbers == [("0", 7), ("0", 0), ("1", 0)]

    ax = plot.batch(sample)
    assert [text.get_text() for text in ax.texts] == ["7", "8", "0", "1", "2"]
    assert marks(ax, "truncated") == [(0, 1)]
    padding = [[to_hex(c) == EMPTY for c in row] for row in ax.images[0].get_array().data]
    assert padding == [[False, False, True], [False] * 3, [True] * 3]


def test_steps_overwritten_since_the_draw_are_left_out():
    state = filled()
    sample = BUFFER.read(state, StepId(env=[0], step=[3]))
    state = BUFFER.add(state, Step([0, 0], reward=[0, 0], next_obs=[0, 0]))
    assert marks(plot.episodes(BUFFER, state, sample), "drawn") == [(0, 4)]


def test_priorities_are_in_the_columns_of_their_steps():
    state = BUFFER.update_priorities(filled(), StepId(env=[0], step=[9]), [10.0])
    chance = plot.priorities(BUFFER, state).images[0].get_array().filled(0)
    np.testing.assert_allclose(chance * 20, [[1, 10, 1, 1, 1, 1, 1, 1], [1] * 3 + [0] * 5], 1e-6)


def test_rewards_that_are_not_finite_are_counted_apart():
    reward = np.ones((11, 2))
    reward[:3, 1] = np.nan, np.inf, -2
    ax = plot.rewards(BUFFER, filled(reward))
    assert [(round(b.get_center()[0]), b.get_height()) for b in ax.patches] == [(-2, 1), (1, 8)]
    assert ax.texts[0].get_text() == "2 not finite"


def test_an_empty_state_and_its_sample():
    state = BUFFER.init(EXAMPLE)
    figure = plot.overview(BUFFER, state, BUFFER.sample(state, KEY, 3))
    figure.canvas.draw()
    episodes, priorities, rewards, returns, lengths = figure.axes
    assert shades(episodes) == ["........"] * 2
    assert marks(episodes, "drawn") == []
    assert priorities.images[0].get_array().count() == 0
    assert rewards.texts[0].get_text() == "no rewards"
    assert returns.texts[0].get_text() == lengths.texts[0].get_text() == "no whole episodes"


def test_plain_items_in_one_stream():
    buffer = Buffer(4)
    state = buffer.extend(buffer.init({"x": 0}), {"x": np.arange(3)})
    episodes, _ = plot.overview(buffer, state, buffer.contents(state)).axes
    assert shades(episodes) == ["aaa."]
    assert marks(episodes, "drawn") == [(0, 0), (0, 1), (0, 2)]


def test_a_sharded_state():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "envs")
    buffer = ShardedBuffer(Buffer(6, 2), mesh, "envs")
    state = buffer.add(buffer.init(0), [1, 2], mask=[False, True])
    assert shades(plot.overview(buffer, state).axes[0]) == ["...", "a.."]


@pytest.mark.slow
def test_a_million_steps_take_a_handful_of_artists():
    buffer = Buffer(2**20, 1024)
    t = np.arange(1030)[:, None] + np.arange(1024)
    state = buffer.extend(buffer.init(Step(0)), Step(t, terminated=t % 100 == 0))
    ax = plot.episodes(buffer, state, buffer.sample(state, KEY, 256))
    ax.figure.canvas.draw()
    assert ax.images[0].get_array().shape == (1024, 1024, 3)
    assert marks(ax, "write position") == [(env, 6) for env in range(1024)]
    assert len(marks(ax, "drawn")) == 256
    env, step = np.nonzero(t.T[:, 6:] % 100 == 0)
    assert set(marks(ax, "terminated")) == set(zip(env, (step + 6) % 1024, strict=True))
    assert len(ax.get_children()) < 30


def test_only_the_filled_part_of_a_large_store_is_drawn():
    replay = StatefulBuffer(Buffer(20_000, 2), Step(0))
    t = np.arange(300)[:, None] + np.zeros(2, int)
    steps = Step(t, terminated=t == [99, -1], truncated=t == [-1, 199])
    for start in (0, 300):  # Ids go on counting after a clear.
        replay.clear()
        replay.extend(steps)
        sample = replay.read(StepId(env=[1], step=[start + 7]))
        ax, _, returns, lengths = plot.overview(replay, sample).axes
        assert ax.get_xlim() == (start - 0.5, start + 310.5)
        assert "300 of 10,000" in ax.get_xlabel()
        assert shades(ax)[0][100:] == "o" * 200 + "." * 11
        assert marks(ax, "terminated") == [(0, start + 99)]
        assert marks(ax, "truncated") == [(1, start + 199)]
        assert marks(ax, "drawn") == [(1, start + 7)]
        assert marks(ax, "write position") == [(0, start + 300), (1, start + 300)]
        assert returns.texts[0].get_text() == "no rewards"
    assert lengths.texts[0].get_text() == "no whole episodes"  # They began before the clear.


def test_returns_and_lengths_are_those_of_whole_episodes():
    state = BUFFER.end_episodes(filled(np.arange(22.0).reshape(11, 2)), np.array([False, True]))
    # Env 0's steps 5..8 and env 1's 0..2. Its steps 3..4 lost their start, and 9..10 are open.
    ax = plot.returns(BUFFER, state)
    assert ax.get_xlabel() == f"episode return (mean {(10 + 12 + 14 + 16 + 1 + 3 + 5) / 2})"
    assert bars(plot.lengths(BUFFER, state)) == [{}, {3: 1, 4: 1}]


def test_each_agent_has_a_return_and_nan_spoils_only_its_own():
    buffer = Buffer(8)
    reward = np.array([[np.nan, 1], [1, 1], [3, 2], [np.inf, 5], [-np.inf, 0]])
    t = np.arange(5)
    steps = Step(t, reward=reward, terminated=(t == 1) | (t == 2), truncated=t == 4)
    ax = plot.returns(buffer, buffer.extend(buffer.init(Step(0, reward=reward[0])), steps))
    assert bars(ax) == [{2: 2, 3: 1}, {5: 1}]
    assert ax.texts[0].get_text() == "2 not finite"


def test_a_stateful_buffer_stands_for_a_buffer_and_its_state():
    replay = StatefulBuffer(BUFFER, filled(), jumps="keep")
    replay.add(Step([0, 0], reward=[0, 0], next_obs=[0, 0], terminated=[False, True]))
    sample = replay.read(StepId(env=[1], step=[3]))
    for ax in (plot.episodes(replay, sample), plot.episodes(replay, sample=sample)):
        assert shades(ax) == ["boooabbb", "bbbb...."]
        assert marks(ax, "drawn") == [(1, 3)]
    assert bars(plot.lengths(replay)) == [{4: 1}, {4: 1}]
    assert plot.priorities(replay).images[0].get_array().count() == 12
    assert sum(bar.get_height() for bar in plot.rewards(replay).patches) == 12


def test_the_legend_explains_every_colour_and_counts_the_ends():
    state = filled()
    sample = BUFFER.read(state, StepId(env=[0, 1, 0], step=[7, 0, 1]))
    for ax, counts in (
        (plot.episodes(BUFFER, state, sample), {"terminated (1)", "truncated (1)"}),
        (plot.batch(sample), {"terminated (0)", "truncated (1)"}),
    ):
        keys = ax.get_legend().legend_handles
        explained = {c for key in keys for c in (key.get_color(), key.get_markerfacecoloralt())}
        used = [*ax.images[0].get_array().data.reshape(-1, 3)]
        used += [c for lines in ax.collections for c in lines.get_edgecolor()]
        assert {to_hex(colour) for colour in used} - {"#ffffff"} <= explained
        assert counts <= set(legend(ax))


@pytest.mark.slow
def test_the_manuals_pictures_say_what_the_library_does_now(tmp_path):
    """Their words and numbers are compared, since pixels change with matplotlib's version."""
    folder = Path(__file__).parent.parent / "docs" / "images"
    runpy.run_path(str(folder / "draw.py"))["main"](tmp_path)
    drawn = list(tmp_path.iterdir())
    assert len(drawn) == 5
    for path in drawn:
        with Image.open(path) as new, Image.open(folder / path.name) as shipped:
            assert new.info["Text"] == shipped.info["Text"], "Run python docs/images/draw.py."


def test_bad_input():
    state = filled()
    sample = BUFFER.read(state, StepId(env=[1], step=[0]))
    with pytest.raises(TypeError, match="a Buffer and its State"):
        plot.overview(state, BUFFER)
    with pytest.raises(TypeError, match="or a StatefulBuffer alone"):
        plot.returns(BUFFER)
    with pytest.raises(TypeError, match="Leave the argument state out"):
        plot.episodes(StatefulBuffer(BUFFER, EXAMPLE), state)
    with pytest.raises(TypeError, match="must be a Sample"):
        plot.batch(sample.data)
    with pytest.raises(ValueError, match="before calling time_major"):
        plot.batch(sample.time_major())
    with pytest.raises(ValueError, match="buffer that it was drawn from"):
        plot.episodes(Buffer(4), Buffer(4).init({"x": 0}), sample)
    with pytest.raises(ValueError, match="batch of states"):
        plot.episodes(BUFFER, jax.tree.map(lambda x: np.stack([x, x]), state))


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"\[plot\]"):
        plot.rewards(BUFFER, filled())


def test_single_transitions_are_a_table_of_their_numbers():
    sample = BUFFER.read(filled(), StepId([0, 0, 0], [4, 7, 1]), view=Transitions(1, 0.5))
    ax = plot.batch(sample)
    names = [label.get_text().split("\n")[0] for label in ax.get_xticklabels()]
    rows = np.reshape([text.get_text() for text in ax.texts], (2, -1))  # Step 1 was overwritten.
    table = dict(zip(names, rows.T.tolist(), strict=True))
    assert table["id.step"] == ["4", "7"] and table["timestep"] == ["4", "2"]
    assert table["reward"] == ["0", "1"] and table["discount"] == ["0", "0.5"]
    assert table["terminated"] == ["1", "0"] and ax.images[0].get_array().mask[2].all()


def _camera_sample(frame, anchors, **options):
    """Each image of step `t` is `frame + t`. An episode ends at step 2."""
    t = np.arange(5)
    obs = {"camera": np.add.outer(t, frame).astype(frame.dtype), "joints": np.ones((5, 7))}
    steps = Step(obs, action=10 + t, reward=t / 2, terminated=t == 2, next_obs=obs)
    buffer = Buffer(16, **options)
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    return buffer.read(state, StepId([0] * len(anchors), anchors))


def _shown(ax):
    """The value of each image's first pixel, in the units of the data."""
    arrays = [image.get_array() for image in ax.images]
    return [round(float(x[0, 0, 0] * 255 if x.ndim == 3 else x[0, 0])) for x in arrays]


def _padded(ax):
    return [int(text.get_position()[0]) for text in ax.texts]


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, -1])
def test_frames_shows_stacks_oldest_first_with_the_action_and_reward(axis):
    options = {"view": Transitions(), "frames": Frames(4, axis=axis, only="camera")}
    figure = plot.frames(_camera_sample(np.zeros((6, 6), np.uint8), [2, 4], **options))
    assert [ax.get_title() for ax in figure.axes[:2]] == ["obs/camera", "next_obs/camera"]
    assert [_shown(ax) for ax in figure.axes[::2]] == [[0, 0, 1, 2], [3, 3, 3, 4]]
    assert [ax.get_xlabel() for ax in figure.axes[::2]] == [
        "action 12\nreward 1",
        "action 14\nreward 2",
    ]


def test_frames_shows_time_and_marks_padding():
    sample = _camera_sample(np.zeros((6, 6, 3), np.uint8), [1], view=Windows(3, episodes="pad"))
    (ax,) = plot.frames(sample).axes
    assert _shown(ax) == [1, 2, 0] and _padded(ax) == [2]
    labels = [label.get_text() for label in ax.get_xticklabels()]
    assert labels[1:] == ["position 1\naction 12\nreward 1", "position 2\n"]


def test_frames_shows_chunks_of_depth_with_their_own_padding():
    view = Chunks({"obs": [-1, 0], "action": range(4)})
    sample = _camera_sample(np.full((6, 6, 1), 500, np.float32), [3, 2], view=view)
    first, second = plot.frames(sample, paths="obs").axes
    assert (_shown(first), _padded(first), _padded(second)) == ([503, 503], [0], [])
    assert first.get_title() == "obs/camera\n501 to 503"
    assert (first.get_xlabel(), second.get_xlabel()) == ("action 13, 14", "action 12")


def test_frames_splits_joined_colour_frames_and_thins_long_rows():
    buffer, item = (
        Buffer(1),
        np.repeat(np.arange(15, dtype=np.uint8), 3) + np.zeros((6, 6, 1), "u1"),
    )
    (ax,) = plot.frames(buffer.sample(buffer.add(buffer.init(item), item), KEY, 1)).axes
    assert _shown(ax) == list(range(0, 15, 2)) and ax.get_title() == "item, 8 of 15 frames"


def test_frames_names_what_it_cannot_show():
    with pytest.raises(ValueError, match=r"no image.*It has obs \[\]"):
        plot.frames(BUFFER.sample(filled(), KEY, 2))
    sample = _camera_sample(np.zeros((6, 6)), [0, 1, 2], view=Chunks({"obs": [0, 1]}))
    with pytest.raises(ValueError, match="'obs/joints', which names no image.*obs/camera"):
        plot.frames(sample, paths="obs/joints")
    with pytest.raises(ValueError, match="before calling time_major"):
        plot.frames(sample.time_major())
