"""One call's changes to a folder, in an order that keeps a whole save there at every moment.

No file is ever changed and no name is used twice, so a file belongs to the call that wrote it until
a manifest names it. Replacing the manifest commits a save; only then do old files go.
"""

import contextlib
import hashlib
import json
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxreplay._saving.chunk import Tensors
from jaxreplay._saving.folder import FORMAT, MANIFEST, OWN_FILE, VERSION, Entry, Folder, checksum


@contextlib.contextmanager
def drafting(folder: Folder, interrupts: bool) -> Iterator["Draft"]:
    """Gives a draft, and takes its files back if the block fails before the commit."""
    draft = Draft(folder, interrupts)
    with draft.locks:
        try:
            yield draft
        except BaseException:
            draft.discard()
            raise


class Draft:
    """With several processes each has a draft, and only one calls `lock`, `stage` and `commit`.

    A draft that `interrupts` another is a signal handler's, and gets past the other's lock.
    """

    def __init__(self, folder: Folder, interrupts: bool) -> None:
        self._folder, self._storage, self._interrupts = folder, folder.storage, interrupts
        self._written: list[str] = []
        self.locks = contextlib.ExitStack()

    def lock(self) -> None:
        self._folder.check_is_ours()  # Or even the lock's file would be one too many.
        self._storage.create()
        self.locks.enter_context(self._storage.lock())
        self._earlier = set(filter(OWN_FILE.fullmatch, self._storage.sizes()))

    def _put(self, name: str, data: bytes) -> None:
        self._written.append(name)
        self._storage.write(name, data)

    def write(self, stem: str, tensors: Tensors) -> Entry:
        data = self._folder.codec.save({n: np.ascontiguousarray(x) for n, x in tensors.items()})
        self._put(name := f"{stem}-{secrets.token_hex(8)}.safetensors", data)
        return {"name": name, "sha256": hashlib.sha256(data).hexdigest(), "bytes": len(data)}

    def stage(self, manifest: dict[str, Any]) -> None:
        """Does all of the commit that can be taken back."""
        manifest = {"format": FORMAT, "version": VERSION, **manifest}
        self._manifest: dict[str, Any] = manifest | {"sha256": checksum(manifest)}
        self._staged = f"{secrets.token_hex(16)}.part"
        self._put(self._staged, json.dumps(self._manifest, indent=1).encode())
        self._storage.sync()  # The files reach the disk before the manifest that names them.
        sizes = self._storage.sizes()
        for entry in manifest["files"]:
            if sizes.get(entry["name"]) != entry["bytes"]:
                raise FileNotFoundError(
                    f"Nothing was saved: {entry['name']} is not in {self._folder.name}, or not "
                    "whole. Give all processes a folder that they share, and let one run at a "
                    "time save to a URL."
                )

    def keep(self) -> None:
        """Call it before the commit can begin: one that raises may have happened all the same."""
        self._written.clear()

    def commit(self) -> None:
        self._storage.replace(self._staged, MANIFEST)
        self._storage.sync()
        # An interrupted save may go on, and a rival that no lock kept out may have won. Either
        # needs its files, so these are left to the next save.
        if not self._interrupts and self._folder.has_manifest(self._manifest):
            for name in self._earlier - {entry["name"] for entry in self._manifest["files"]}:
                self._storage.remove(name)

    def discard(self) -> None:
        for name in self._written:
            with contextlib.suppress(OSError):  # The error that led here says more.
                self._storage.remove(name)
