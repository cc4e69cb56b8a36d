"""Writes episodes as other tools lay them out. Each writer returns the arguments of `load`.

An episode is a `Step` of arrays `[T, ...]` with `next_obs`, whose last step has one flag.
"""

import io
import json

import h5py
import jax
import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet

from jaxreplay import Step

LIMIT = 4


def episode(number, length, terminates, random=None):
    """Its observations say where they came from."""
    random = random or np.random.default_rng(number)
    obs = np.stack([np.full(length + 1, number), np.arange(length + 1)], 1).astype(np.float32)
    last = np.arange(length) == length - 1
    action, reward = (random.integers(1, 9, shape) / 4 for shape in ((length, 3), length))
    step = Step(obs[:-1], action, reward, last & terminates, last & (not terminates), obs[1:])
    return jax.tree.map(lambda x: x.astype(np.float32) if x.dtype == float else x, step)


def join(episodes):
    return jax.tree.map(lambda *xs: np.concatenate(xs), *episodes)


def every_obs(episode):
    return np.concatenate([episode.obs, episode.next_obs[-1:]])


def before(x, value=0):
    return np.concatenate([np.full_like(x[:1], value), x])


def after(x):
    return np.concatenate([x, np.zeros_like(x[:1])])


def departures(steps):
    return {"observations": steps.obs, "actions": steps.action, "rewards": steps.reward}


def transitions(steps):
    return departures(steps) | {"next_observations": steps.next_obs}


def gymnasium_episode(e):
    flags = {"terminations": e.terminated, "truncations": e.truncated}
    return departures(e) | flags | {"observations": every_obs(e)}


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def write_npz(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)
    return path


def write_parquet(path, arrays, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = {n: list(x) if getattr(x, "ndim", 1) == 2 else x for n, x in arrays.items()}
    parquet.write_table(pa.table(columns), path, **options)
    return path


def png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return {"bytes": file.getvalue(), "path": None}


def _groups(path, prefix, episodes, style):
    arrays = {f"{prefix}{i}/{n}": x for i, e in enumerate(episodes) for n, x in style(e).items()}
    return write_hdf5(path, arrays)


def qlearning_dataset(episodes, folder, style):
    steps = join(episodes)
    return style(transitions(steps) | {"terminals": steps.terminated}), {
        "fields": {"terminated": next(iter(style({"terminals": steps.terminated})))}
    }


def jaxrl(episodes, folder, style):
    steps = join(episodes)
    flags = {
        "masks": 1.0 - steps.terminated,
        "dones_float": 1.0 * steps.terminated + steps.truncated,
    }
    return style(transitions(steps) | flags), {}


def td3(episodes, folder, style):
    s = join(episodes)
    arrays = {"state": s.obs, "action": s.action, "next_state": s.next_obs, "reward": s.reward}
    return write_npz(folder / "buffer.npz", style(arrays | {"not_done": ~s.terminated})), {}


def listed(episodes, folder, style):
    return [style(gymnasium_episode(e)) for e in episodes], {}


def generated(episodes, folder, style):
    return (style(gymnasium_episode(e)) for e in episodes), {}


def exorl(episodes, folder, style):
    for i, e in enumerate(episodes):
        arrays = {"observation": every_obs(e), "action": before(e.action)}
        arrays |= {"reward": before(e.reward), "discount": before(1.0 - e.terminated, 1)}
        write_npz(folder / f"episode_{i}_{len(e.obs)}.npz", style(arrays))
    return folder, {"rows": "arrival", "fields": {"alive": list(style(arrays))[-1]}}


def _with_is_flags(e, pad):
    row = np.arange(len(e.obs) + 1)
    arrays = {"observation": every_obs(e), "action": pad(e.action), "reward": pad(e.reward)}
    flags = {"is_first": row == 0, "is_last": row == row[-1], "is_terminal": before(e.terminated)}
    return arrays | flags


def dreamer(episodes, folder, style):
    for i, e in enumerate(episodes):
        name = f"20240101T{i:06}-{99 - i}abc-{len(e.obs)}.npz"
        write_npz(folder / name, style(_with_is_flags(e, before)))
    return folder, {"rows": "arrival"}


def flat_arrivals(episodes, folder, style):
    return style(join([_with_is_flags(e, before) for e in episodes])), {"rows": "arrival"}


def rlds(episodes, folder, style):
    arrays = join([_with_is_flags(e, after) for e in episodes])
    return write_npz(folder / "steps.npz", style(arrays)), {"rows": "final"}


def robomimic(episodes, folder, style):
    def arrays(e):
        pair = {"obs": e.obs, "next_obs": e.next_obs, "actions": e.action, "rewards": e.reward}
        return style(pair | {"dones": (e.terminated | e.truncated).astype(int)})

    path = _groups(folder / "demo.hdf5", "data/demo_", episodes, arrays)
    with h5py.File(path, "a") as file:
        file["mask/train"] = [b"demo_0"]
    return path, {"time_limit": LIMIT}


def maniskill(episodes, folder, style):
    return _groups(folder / "a.h5", "traj_", episodes, lambda e: style(gymnasium_episode(e))), {}


def hdf5_folder(episodes, folder, style):
    for i, e in enumerate(episodes):
        write_hdf5(folder / f"episode_{i}.HDF5", style(gymnasium_episode(e)))
    return folder, {}


def imitation(episodes, folder, style):
    steps = join(episodes)
    arrays = {"obs": join(list(map(every_obs, episodes))), "acts": steps.action}
    arrays |= {"rews": steps.reward, "terminal": np.ones(len(episodes), bool)}
    arrays["indices"] = np.cumsum([len(e.obs) for e in episodes[:-1]])
    return write_npz(folder / "final.npz", arrays), {"time_limit": LIMIT}


def d3rlpy_1(episodes, folder, style):
    s = join(episodes)
    flags = {"terminals": 1.0 * s.terminated, "episode_terminals": 1.0 * s.terminated + s.truncated}
    path = write_hdf5(folder / "a.h5", style(departures(s) | flags) | {"version": "1.0"})
    return path, {"skip": "version"}


def d3rlpy_2(episodes, folder, style):
    parts = [departures(e) | {"terminated": e.terminated[-1]} for e in episodes]
    arrays = {f"{n}_{i}": x for i, part in enumerate(parts) for n, x in style(part).items()}
    about = {"columns": list(parts[0]), "num_episodes": len(parts), "version": "2.1"}
    return write_hdf5(folder / "a.h5", arrays | about), {}


def lerobot(episodes, folder, style):
    """Version 3, whose files hold several episodes."""
    (folder / "meta").mkdir()
    (folder / "meta/info.json").write_text(json.dumps({"features": {"action": {"dtype": "f"}}}))
    write_parquet(folder / "meta/tasks.parquet", {"task_index": np.zeros(1)})
    tables = [
        {"observation.state": e.obs, "action": e.action, "next.reward": e.reward}
        | {"next.done": e.terminated | e.truncated, "episode_index": np.full(len(e.obs), i)}
        for i, e in enumerate(episodes)
    ]
    for i in range(0, len(tables), 3):
        path = folder / f"data/chunk-000/file-{i:03}.parquet"
        write_parquet(path, join(tables[i : i + 3]), row_group_size=2)
    return folder, {"fields": {"obs": "observation.state"}, "time_limit": LIMIT}


def table(episodes, folder, style):
    steps = join(episodes)
    flags = {"terminateds": steps.terminated, "truncateds": steps.truncated}
    return write_parquet(folder / "steps.parquet", style(transitions(steps) | flags)), {}


WITH_NEXT_OBS = [
    *(qlearning_dataset, jaxrl, td3, listed, generated, exorl, dreamer, flat_arrivals, rlds),
    *(robomimic, maniskill, hdf5_folder, imitation, table),
]
WITHOUT_NEXT_OBS = [d3rlpy_1, d3rlpy_2, lerobot]
