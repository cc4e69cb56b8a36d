"""HDF5 files that point outside themselves, or back into themselves."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from jaxreplay import datasets
from tests.datasets.toy import d4rl_arrays, held


@pytest.fixture(params=["d4rl", "tianshou"])
def path(request, tmp_path):
    if request.param == "tianshou":
        return shutil.copy(Path(__file__).parent / "fixtures/tianshou_vector.h5", tmp_path)
    with h5py.File(tmp_path / "d4rl.h5", "w") as file:
        file.update(d4rl_arrays())
    return tmp_path / "d4rl.h5"


@pytest.mark.parametrize("kind", ["storage", "link", "virtual"])
def test_values_from_another_file_are_refused(path, tmp_path, kind):
    other = str(tmp_path / "other.h5")
    with h5py.File(other, "w") as file:
        file["x"] = np.arange(12, dtype="u1")
    with h5py.File(path, "a") as file:
        group = file.require_group("_meta")
        if kind == "storage":
            group.create_dataset("x", (12,), "u1", external=other)
        elif kind == "link":
            group["x"] = h5py.ExternalLink(other, "x")
        else:
            layout = h5py.VirtualLayout((12,), "u1")
            layout[:] = h5py.VirtualSource(other, "x", (12,))
            group.create_virtual_dataset("x", layout)
    with pytest.raises(ValueError, match="'_meta/x' takes its values from another place"):
        datasets.load(path)


@pytest.mark.parametrize("kind", ["hard", "soft", "itself", "deep", "doubling"])
def test_groups_without_an_end_are_refused(path, kind):
    with h5py.File(path, "a") as file:
        group = file.require_group("_meta")
        if kind == "deep":
            group.create_group("/".join("a" * 1100))
        elif kind == "doubling":
            for _ in range(40):
                group["b"] = group.create_group("a")
                group = group["a"]
        else:
            soft = {"soft": h5py.SoftLink("/_meta"), "itself": h5py.SoftLink("/_meta/back")}
            group["back"] = soft.get(kind, group)
    with pytest.raises(ValueError, match="cycle"):
        datasets.load(path)


def test_links_within_the_file_are_followed(tmp_path):
    with h5py.File(tmp_path / "d4rl.h5", "w") as file:
        file.update(d4rl_arrays() | {"a/x": np.arange(12), "c": h5py.SoftLink("/a")})
        file["b"], file["broken"] = file["a"], h5py.SoftLink("/absent")
    with pytest.warns(UserWarning, match="broken"):
        extras = held(*datasets.load(tmp_path / "d4rl.h5")).extras
    assert [extras[name]["x"].tolist() for name in "abc"] == [list(range(12))] * 3
