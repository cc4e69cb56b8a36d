"""Draws the manual's explanatory pictures: python docs/images/draw.py

Every cell shows what the library returned. Beside this file, hindsight.png comes from
`python -m jaxreplay.examples.hindsight`, and speed.png from `python -m benchmarks`.
"""

import io
from pathlib import Path

import gymnasium
import jax
import matplotlib.pyplot as plt
import numpy as np
from PIL import Image, PngImagePlugin

from jaxreplay import (
    Buffer,
    Episodes,
    StatefulBuffer,
    Step,
    StepId,
    Tape,
    Transitions,
    Windows,
    plot,
)
from jaxreplay.envs import GymnasiumAdapter

KEY = jax.random.key(0)
COLOURS = ["#a6c8e4", "#f6c98d", "#cdb7e3", "#f3e6c0"]  # One per episode, beside its letter.
PADDING, INK = "#eeeeee", "#222222"


def store(view, *lengths):
    """One env's finished episodes. A step's `obs` is 100 * its episode + its timestep."""
    obs = np.concatenate([100 * episode + np.arange(n) for episode, n in enumerate(lengths)])
    last = np.isin(np.arange(len(obs)) + 1, np.cumsum(lengths))
    buffer = Buffer(len(obs), view=view)
    steps = Step(obs, reward=np.ones(len(obs)), terminated=last, next_obs=obs + 1)
    return buffer, buffer.extend(buffer.init(Step(0, reward=0.0, next_obs=0)), steps)


def read(buffer, state, step, view):
    """The row whose anchor is this step."""
    return jax.device_get(buffer.read(state, StepId(env=0, step=step), view=view))


def canvas(left, right, lines):
    """Axes in which a cell is 1 wide, and lines count downwards from 0."""
    figure = plt.figure(figsize=(0.42 * (right - left), 0.42 * (lines + 0.6)))
    ax = figure.add_axes((0, 0, 1, 1), xlim=(left, right), ylim=(lines - 0.2, -0.8))
    ax.set_axis_off()
    return ax


def name(obs):
    return f"{'ABCD'[obs // 100]}{obs % 100}"


def cells(ax, x, y, obs, mask=True):
    for i, (value, real) in enumerate(np.broadcast(obs, mask)):
        colour = COLOURS[value // 100] if real else PADDING
        ax.add_patch(plt.Rectangle((x + i + 0.03, y - 0.42), 0.94, 0.84, color=colour, lw=0))
        text, ink = (name(value), INK) if real else ("pad", "#666666")
        ax.text(x + i + 0.5, y, text, ha="center", va="center", size=10 if real else 8, color=ink)


def label(ax, y, title, note):
    ax.text(-0.3, y - 0.04, title, ha="right", va="bottom", size=10, weight="bold")
    ax.text(-0.3, y + 0.06, note, ha="right", va="top", size=9, color="#555555")


def stored(ax, buffer, state, note):
    cells(ax, 0, 0, np.asarray(buffer.contents(state).data.obs))
    label(ax, 0, "Stored once", note)
    ax.axhline(0.85, 0.02, 0.98, color="#bbbbbb", linewidth=0.8)


def views():
    transitions, windows, episodes, tape = every = Transitions(3), Windows(4), Episodes(5), Tape(12)
    buffer, state = store(every, 4, 5, 3)
    ax = canvas(-7, 14.3, 6.5)
    stored(ax, buffer, state, "three episodes: A, B and C")
    ax.text(14, 1.0, "one sampled row from each view", ha="right", va="top", size=9, style="italic")

    row = read(buffer, state, 0, transitions).data
    label(ax, 1.7, "Transitions(n_step=3)", f"{row.steps} steps folded into one")
    ax.add_patch(plt.Rectangle((0.03, 1.28), row.steps - 0.06, 0.84, color=COLOURS[0], lw=0))
    folded = " + ".join(name(obs) for obs in range(row.obs, row.next_obs))
    ax.text(row.steps / 2, 1.7, folded, ha="center", va="center", size=10)
    for y, step, view, title, note in (
        (3.0, 5, windows, "Windows(4)", "4 steps inside an episode"),
        (4.3, 9, episodes, "Episodes(5)", "a whole episode, padded"),
    ):
        row = read(buffer, state, step, view)
        label(ax, y, title, note)
        cells(ax, step, y, row.data.obs, row.mask)

    # A tape has no fixed row. Of many, take the last in order that has all three episodes.
    tapes = np.unique(buffer.sample(state, KEY, 1000, view=tape).data.obs, axis=0)
    label(ax, 5.6, "Tape(12)", "whole episodes in random order")
    cells(ax, 0, 5.6, [row for row in tapes if len(set(row)) == len(row)][-1])
    return ax.figure


def ending(terminated, truncated):
    return "terminated" if terminated else "truncated" if truncated else ""


def windows():
    modes = {"within": "stays inside an episode", "pad": "pads after its end"}
    modes["cross"] = "runs on into the next"
    every = [Windows(4, episodes=mode) for mode in modes]
    buffer, state = store(tuple(every), 6, 5)
    ax = canvas(-8, 11.3, 7.9)
    stored(ax, buffer, state, "two episodes: A and B")
    for y, view, (mode, note) in zip((1.9, 3.9, 5.9), every, modes.items(), strict=True):
        anchors = np.flatnonzero(
            buffer.read(state, buffer.contents(state).id, view=view).mask[:, 0]
        )
        ax.plot(anchors + 0.5, np.full(len(anchors), y - 0.65), "o", color=INK, markersize=4)
        step = anchors[anchors <= 4].max()
        row = read(buffer, state, step, view)
        label(ax, y, f'Windows(4, episodes="{mode}")', f"{note}: {len(anchors)} anchors")
        cells(ax, step, y, row.data.obs, row.mask)
    ax.text(
        0, 7.1, "● an anchor: a row can start here. One row of each is shown.", size=9, va="center"
    )
    return ax.figure


def balanced():
    starts, length, rows = ("first", "uniform", "balanced"), 24, 200_000
    every = [Episodes(4, start=start) for start in starts]
    buffer, state = store(tuple(every), length)
    figure, axes = plt.subplots(1, 3, figsize=(8.6, 2.4), sharey=True, layout="constrained")
    for ax, start, view in zip(axes, starts, every, strict=True):
        obs = buffer.sample(state, KEY, rows, view=view).data.obs
        share = np.bincount(np.ravel(obs), minlength=length) / rows
        ax.bar(range(length), share, color=COLOURS[0])
        ax.set(xlabel=f"step of an episode of {length}", xticks=[0, 8, 16, length - 1])
        ax.set_title(f'Episodes(4, start="{start}")', size=10, weight="bold")
        note, arrow = f"last step: {share[-1]:.0%}", {"arrowstyle": "->", "relpos": (0.9, 0)}
        ax.annotate(note, (length - 1, share[-1]), (length, 0.6), ha="right", arrowprops=arrow)
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("rows that hold the step")
    axes[0].yaxis.set_major_formatter("{x:.0%}")
    return figure


def episodes():
    replay = StatefulBuffer(Buffer(14, view=Episodes(4)), Step(0))
    added = []
    for episode, (length, end) in enumerate(
        [(5, "terminated"), (4, "truncated"), (4, "cut"), (3, "")]
    ):
        for t in range(length):
            flags = {flag: flag == end and t == length - 1 for flag in ("terminated", "truncated")}
            added.append(Step(100 * episode + t, **flags))
            replay.add(added[-1])
        if end == "cut":
            replay.end_episodes()
    held = jax.device_get(replay.contents())
    lost, obs = len(added) - len(replay), held.data.obs

    ax = canvas(-5.2, len(added) + 0.3, 6.2)
    label(ax, 0, "Steps added", "to a buffer that holds 14")
    ax.add_patch(plt.Rectangle((0.03, -0.42), lost - 0.06, 0.84, fill=False, ls=":", color=INK))
    ax.text(lost / 2, 0, "overwritten", ha="center", va="center", size=8)
    cells(ax, lost, 0, obs)
    label(ax, 1.2, "Ended by", "what you passed or called")
    label(ax, 2.5, "Last step reads as", "in a sample")
    label(ax, 3.8, "Finished", "ended, or cut")
    label(ax, 5.1, "Whole", "finished, first step held")
    for episode in np.unique(obs // 100):
        (at,) = np.nonzero(obs // 100 == episode)
        last, given = at[-1], added[lost + at[-1]]
        reads = ending(held.data.terminated[last], held.data.truncated[last])
        flag = ending(given.terminated, given.truncated)
        how = f"{flag}=True" if flag else "a cut: end_episodes()" if reads else "nothing yet"
        whole = held.probability[at[0]] > 0  # Episodes draws exactly the whole ones.
        texts = how, reads or "neither", "yes" if reads else "no: open", "yes" if whole else "no"
        for y, text in zip((1.2, 2.5, 3.8, 5.1), texts, strict=True):
            ax.text(lost + at.mean() + 0.5, y, text, ha="center", va="center", size=9)
        ax.axvspan(
            lost + at[0] + 0.03,
            lost + last + 0.97,
            0.04,
            0.8,
            color=COLOURS[episode],
            alpha=0.3,
            lw=0,
        )
    return ax.figure


def overview():
    env = GymnasiumAdapter(gymnasium.make_vec("CartPole-v1", 8, max_episode_steps=80))
    replay = StatefulBuffer(Buffer(1_000_000, env.num_envs, view=Transitions()), env.example)
    rng = np.random.default_rng(0)
    env.reset(seed=0)
    for _ in range(600):
        careful = env.obs[:, 2] + env.obs[:, 3] > 0
        careless = rng.random(env.num_envs) < 0.65
        replay.add(*env.step(np.where(careless, rng.integers(2, size=env.num_envs), careful)))
    return plot.overview(replay)


def save(figure, path):
    """With few colours, for a small file, and with its text, which the tests compare."""
    figure.savefig(png := io.BytesIO(), dpi=110)
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Text", " | ".join(t.get_text() for ax in figure.axes for t in ax.texts))
    image = (
        Image.open(png)
        .convert("RGB")
        .quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    )
    image.save(path, optimize=True, pnginfo=notes)
    plt.close(figure)


def main(folder):
    for draw in (views, windows, balanced, episodes, overview):
        save(draw(), folder / f"{draw.__name__}.png")


if __name__ == "__main__":
    main(Path(__file__).parent)
