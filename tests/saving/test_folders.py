"""Where a save goes, and what a failing file system leaves there."""

import errno
import itertools
import os
import shutil
import stat
import sys
import uuid
from pathlib import Path

import fsspec
import jax
import numpy as np
import pytest
from fsspec import AbstractFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import known_implementations

from jaxreplay import Buffer, ShardedBuffer, load, save
from jaxreplay._saving.storage import Disk
from tests.saving.test_loading import counting, files, held_obs

BUFFER = Buffer(8)
OLD, NEW = [0, 1, 2], list(range(5, 13))


def loaded(path):
    return held_obs(BUFFER, load(path, BUFFER))


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    yield f"memory://{uuid.uuid4().hex}/run"
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("name", [".DS_Store", "lost+found", "Thumbs.db"])
def test_litter_is_left_alone(name, tmp_path):
    (tmp_path / name).mkdir() if "+" in name else (tmp_path / name).touch()
    for steps in (3, 13):
        save(tmp_path, BUFFER, counting(BUFFER, steps))
    assert loaded(tmp_path) == NEW
    assert (tmp_path / name).exists()


@pytest.mark.parametrize("failing", range(5))
def test_a_full_disk_removes_only_what_the_call_wrote(failing, tmp_path, monkeypatch):
    save(tmp_path, BUFFER, counting(BUFFER, 3))
    (tmp_path / f"steps-0-7-{'0' * 16}.safetensors").touch()  # As if from another call.
    before, calls = files(tmp_path), itertools.count()

    def fsync(descriptor):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        save(tmp_path, BUFFER, counting(BUFFER, 13))
    assert files(tmp_path) == before
    assert loaded(tmp_path) == OLD


def test_a_kill_at_any_change_leaves_a_whole_save_and_no_lasting_remains(tmp_path, monkeypatch):
    folder, copies = tmp_path / "save", []
    save(folder, BUFFER, counting(BUFFER, 3))

    def after_a_copy(change):
        def changed(*args):
            copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
            change(*args)

        return changed

    with monkeypatch.context() as patch:
        for name in ("write", "replace", "remove"):
            patch.setattr(Disk, name, after_a_copy(getattr(Disk, name)))
        save(folder, BUFFER, counting(BUFFER, 13))
    # Three data files and the manifest are written, it is renamed, and two old files go.
    assert [loaded(copy) for copy in copies] == [OLD] * 5 + [NEW] * 2
    for copy in copies:
        save(copy, BUFFER, counting(BUFFER, 13))
        assert len(files(copy)) == 4


def test_a_folder_that_cannot_be_synced(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    save(tmp_path, BUFFER, counting(BUFFER, 3))
    assert loaded(tmp_path) == OLD


@pytest.mark.parametrize("seen", ["nothing", "the old one"])
def test_a_manifest_that_shows_late(seen, tmp_path, monkeypatch):
    save(tmp_path, BUFFER, counting(BUFFER, 3))
    late = []
    with monkeypatch.context() as patch:

        def replace(source, target):
            late.extend([Path(source).read_bytes(), Path(target)])
            os.remove(source)
            if seen == "nothing":
                os.remove(target)

        patch.setattr(os, "replace", replace)
        save(tmp_path, BUFFER, counting(BUFFER, 13))
    assert seen == "nothing" or loaded(tmp_path) == OLD
    late[1].write_bytes(late[0])
    assert loaded(tmp_path) == NEW


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_a_commit_that_happens_and_then_raises_stands(error, tmp_path, monkeypatch):
    def replace(source, target):
        os.rename(source, target)
        raise error

    monkeypatch.setattr(os, "replace", replace)
    buffer = Buffer(8)
    for steps, expected in ((3, OLD), (13, NEW)):  # The run also knows the save as its own.
        with pytest.raises(error):
            save(tmp_path, buffer, counting(buffer, steps))
        assert loaded(tmp_path) == expected


def test_a_load_writes_nothing(tmp_path):
    save(tmp_path, BUFFER, counting(BUFFER, 3))
    (tmp_path / ".lock").unlink(missing_ok=True)
    before = set(tmp_path.iterdir())
    assert loaded(tmp_path) == OLD
    assert set(tmp_path.iterdir()) == before


@pytest.mark.slow
def test_a_mesh_of_its_own_devices_saves_on_any_process(tmp_path, monkeypatch):
    buffer = ShardedBuffer(Buffer(8, 2), jax.sharding.Mesh(jax.devices("cpu")[:2], "data"), "data")
    state = buffer.add(buffer.init(0), np.int32([4, 5]))
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    save(tmp_path, buffer, state)
    assert Buffer(8, 2).contents(load(tmp_path, Buffer(8, 2))).data[0].tolist() == [4, 5]


def test_a_url_is_saved_to_with_the_manifest_last(url, monkeypatch):
    save(url, BUFFER, counting(BUFFER, 3))
    seen, pipe_file = [], MemoryFileSystem.pipe_file

    def watched(*args, **kwargs):
        pipe_file(*args, **kwargs)
        seen.append(loaded(url))

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", watched)
    save(url, BUFFER, counting(BUFFER, 13))
    assert seen == [OLD] * 4 + [NEW]  # Three data files, the backup, the manifest.
    assert loaded(url + "/") == NEW
    assert len(fsspec.filesystem("memory").ls(url)) == 4


@pytest.mark.parametrize(
    "layers", ["simplecache::", "filecache::", "blockcache::", "dir::simplecache::"]
)
def test_a_cached_url_gives_the_newest_save(layers, url):
    for steps, expected in ((3, OLD), (13, NEW)):
        save(layers + url, BUFFER, counting(BUFFER, steps))
        assert loaded(layers + url) == expected
    uncached = "dir::" + url if "dir" in layers else url
    save(uncached, BUFFER, counting(BUFFER, 3), overwrite=True)
    assert loaded(layers + url) == OLD


@pytest.mark.parametrize("suffix", ["[0]", "*", "?"])
def test_a_url_is_no_glob(suffix, url):
    save(url + "0", BUFFER, counting(BUFFER, 3))
    for steps in (3, 13):
        save(url + suffix, BUFFER, counting(BUFFER, steps))
    assert (loaded(url + suffix), loaded(url + "0")) == (NEW, OLD)
    assert len(fsspec.filesystem("memory").ls(url + suffix)) == 4


def test_a_url_whose_rename_keeps_an_existing_target(url, monkeypatch):
    def mv(self, source, target):
        if not self.exists(target):
            AbstractFileSystem.mv(self, source, target)

    monkeypatch.setattr(MemoryFileSystem, "mv", mv)
    for steps in (3, 13):
        save(url, BUFFER, counting(BUFFER, steps))
    assert loaded(url) == NEW


def test_a_url_that_ignores_an_overwrite_raises(url, monkeypatch):
    pipe_file = MemoryFileSystem.pipe_file
    monkeypatch.setattr(
        MemoryFileSystem, "pipe_file", lambda fs, path, x: fs.exists(path) or pipe_file(fs, path, x)
    )
    save(url, BUFFER, counting(BUFFER, 3))
    with pytest.raises(OSError, match="load would not see this save"):
        save(url, BUFFER, counting(BUFFER, 13))
    assert loaded(url) == OLD


def test_a_url_whose_listings_are_cached(url, monkeypatch):
    """By default, fsspec's files read as many bytes as the cached listing gives."""
    sizes, cat_file = {}, MemoryFileSystem.cat_file

    def cat_listed_size(self, path):
        data = cat_file(self, path)
        return data[: sizes.setdefault(path, len(data))]

    monkeypatch.setattr(MemoryFileSystem, "cat_file", cat_listed_size)
    monkeypatch.setattr(MemoryFileSystem, "invalidate_cache", lambda self: sizes.clear())
    for steps, expected in ((3, OLD), (13, NEW)):
        save(url, BUFFER, counting(BUFFER, steps))
        assert loaded(url) == expected


@pytest.mark.parametrize("torn", ["manifest.json", "manifest.backup.json"])
def test_a_url_keeps_its_save_when_a_write_stops_halfway(torn, url, monkeypatch):
    save(url, BUFFER, counting(BUFFER, 3))
    pipe_file = MemoryFileSystem.pipe_file

    def tear(self, path, data):
        pipe_file(self, path, data[:99] if path.endswith(torn) else data)
        if path.endswith(torn):
            raise ConnectionError

    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "pipe_file", tear)
        for _ in range(2):
            with pytest.raises(ConnectionError):
                save(url, BUFFER, counting(BUFFER, 13))
            assert loaded(url) == OLD
    save(url, BUFFER, counting(BUFFER, 13))
    assert loaded(url) == NEW
    assert len(fsspec.filesystem("memory").ls(url)) == 4


def test_an_old_file_that_is_open_on_windows_is_left_to_the_next_save(tmp_path, monkeypatch):
    def unlink(*args, **kwargs):
        raise PermissionError

    save(tmp_path, BUFFER, counting(BUFFER, 3))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", unlink)
        save(tmp_path, BUFFER, counting(BUFFER, 13))
    assert (loaded(tmp_path), len(files(tmp_path))) == (NEW, 6)
    save(tmp_path, BUFFER, counting(BUFFER, 13))
    assert len(files(tmp_path)) == 4


def test_load_of_a_file_asks_for_the_folder(url, tmp_path_factory):
    for folder in (url, tmp_path_factory.mktemp("save")):
        save(folder, BUFFER, counting(BUFFER, 3))
        with pytest.raises(ValueError, match="manifest.json is a file. Pass the folder"):
            load(f"{folder}/manifest.json", BUFFER)


def test_a_url_has_the_refusals_of_a_folder(url):
    with pytest.raises(FileNotFoundError, match=f"{url} contains no finished save"):
        load(url, BUFFER)
    save(url, BUFFER, counting(BUFFER, 3))
    with pytest.raises(ValueError, match="other values of obs"):
        save(url, BUFFER, counting(BUFFER, 4, start=100))
    with pytest.raises(ValueError, match="other files, such as run"):
        save(url.removesuffix("/run"), BUFFER, counting(BUFFER, 3), overwrite=True)
    with pytest.raises(ValueError, match="is a file"):
        save(f"{url}/manifest.json", BUFFER, counting(BUFFER, 3), overwrite=True)
    assert loaded(url) == OLD


def test_a_file_url_is_a_local_folder(tmp_path):
    save(tmp_path.as_uri(), BUFFER, counting(BUFFER, 3))
    assert loaded(tmp_path) == OLD
    assert (tmp_path / ".lock").exists()


@pytest.mark.usefixtures("url")
@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        ("madeup://bucket/run", ImportError, "madeup://bucket/run.*Install madeup-driver"),
        ("unheardof://bucket/run", ValueError, "unheardof.*install the package"),
        (Path("memory://bucket/run"), ValueError, "Pass a URL as a string"),
        (None, TypeError, "path must be"),
    ],
)
def test_a_path_that_leads_nowhere(path, error, message, monkeypatch):
    driver = {"class": "madeup_driver.FileSystem", "err": "Install madeup-driver"}
    monkeypatch.setitem(known_implementations, "madeup", driver)
    with pytest.raises(error, match=message):
        save(path, BUFFER, counting(BUFFER, 3))
    with pytest.raises(error, match=message):
        load(path, BUFFER)


@pytest.mark.parametrize("module", ["fsspec", "filelock", "safetensors.numpy"])
def test_a_missing_package_is_named(module, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    path = tmp_path.as_uri() if module == "fsspec" else tmp_path
    with pytest.raises(ImportError, match=rf'needs {module.split(".")[0]}\..* install "\.\[save'):
        save(path, BUFFER, counting(BUFFER, 3))
