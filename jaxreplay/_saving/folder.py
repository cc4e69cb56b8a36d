"""The files of a save: their names, their checksums and the manifest that lists them."""

import hashlib
import json
import os
import re
from typing import Any

from jaxreplay._saving.chunk import Tensors
from jaxreplay._saving.extra import require
from jaxreplay._saving.storage import LOCK, storage_at

FORMAT, VERSION, MANIFEST = "jaxreplay", 2, "manifest.json"
OWN_FILE = re.compile(
    r"(steps|priorities|envs)-[\d-]+-[0-9a-f]{16}\.safetensors|[0-9a-f]{32}\.part"
)
# What file systems, file browsers and version control leave in a folder that is otherwise empty.
_LITTER = re.compile(
    r"lost\+found|\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|\.directory|\.nfs\w+|\.fuse_hidden\w+"
    r"|\.Trash.*|\.snapshots?|\.ipynb_checkpoints|\.gitkeep|\.gitignore|\.keep"
)

Entry = dict[str, Any]
"""What the manifest says of one file."""


def checksum(manifest: dict[str, Any]) -> str:
    body = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.storage, self.codec = storage_at(path), require("safetensors.numpy")
        self.name = self.storage.name

    def _shown(self, file: str) -> str:
        return f"{self.name.rstrip('/')}/{file}"

    def _parse(self) -> Any:
        try:
            return json.loads(self.storage.read(MANIFEST))
        except (ValueError, IsADirectoryError):
            return None

    def manifest(self) -> dict[str, Any]:
        file = self._shown(MANIFEST)
        try:
            manifest = self._parse()
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(
                f"{file} is missing, so {self.name} holds no finished save."
            ) from None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise ValueError(f"{file} is damaged, or is not the manifest of a jaxreplay save.")
        if isinstance(version := manifest.get("version"), int) and version > VERSION:
            raise ValueError(
                f"{file} has format version {version}, newer than the {VERSION} that this release "
                "reads. Upgrade jaxreplay."
            )
        intact = manifest.get("sha256") == checksum(manifest)
        if not intact or not all(OWN_FILE.fullmatch(entry["name"]) for entry in manifest["files"]):
            raise ValueError(f"{file} is damaged: it does not match its checksum.")
        return manifest

    def has_manifest(self, manifest: dict[str, Any]) -> bool:
        """Whether the save that a reader would find now is this one."""
        try:
            return self.manifest()["sha256"] == manifest["sha256"]
        except (FileNotFoundError, ValueError):
            return False

    def check_is_ours(self) -> None:
        """Refuses a path that holds anything but a save or its remains."""
        if self.storage.is_file():
            raise ValueError(f"{self.name} is a file, and a save is a folder. Choose another path.")
        names = {name for name in self.storage.sizes() if not _LITTER.fullmatch(name)} - {LOCK}
        own = set(filter(OWN_FILE.fullmatch, names))
        if MANIFEST in names:
            manifest = self._parse()
            if manifest.get("format") == FORMAT if isinstance(manifest, dict) else own:
                return
        if others := sorted(names - own):
            raise ValueError(
                f"{self.name} holds other files, such as {others[0]}, and is never overwritten. "
                "Choose a new or empty folder."
            )

    def read(self, entry: Entry) -> Tensors:
        file = self._shown(entry["name"])
        try:
            data = self.storage.read(entry["name"])
        except FileNotFoundError:
            raise FileNotFoundError(f"{file} is missing from the save.") from None
        if hashlib.sha256(data).hexdigest() != entry["sha256"]:
            raise ValueError(f"{file} is damaged: it does not match its checksum.")
        return self.codec.load(data)
