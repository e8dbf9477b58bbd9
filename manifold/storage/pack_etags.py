"""The ETag that each of a backup's packs had when this store last knew it to be sound.

A push reads any pack that the bucket lists under another ETag, or that is not recorded here. So
if this file is lost or damaged, that costs one download and hides nothing.
"""

import os
from contextlib import suppress
from pathlib import Path

from manifold.storage import layout


class PackEtags:
    """One backup's file in `remotes/`, a line for each pack. The last line for a pack counts.

    Lines are only appended, so neither threads nor processes need a lock.
    """

    def __init__(self, root: Path, url: str) -> None:
        self._root = root
        self._path = layout.remote_file(root, url, "etags")

    def load(self) -> dict[str, str]:
        """Return the ETags by pack name."""
        try:
            lines = self._path.read_text("utf-8", "replace").splitlines()
        except OSError:
            return {}
        return {name: etag for name, _, etag in (line.partition(" ") for line in lines)}

    def trust(self, name: str, etag: str) -> None:
        """Record that a pack is sound under this ETag."""
        with suppress(OSError):
            self._append(name, etag, durable=False)

    def distrust(self, name: str) -> None:
        """Record that a pack is damaged, so that a push reads it whatever its ETag."""
        with layout.disk_errors(self._root):
            self._append(name, "", durable=True)

    def _append(self, name: str, etag: str, *, durable: bool) -> None:
        layout.make_folder(self._path.parent)
        with self._path.open("ab", buffering=0) as file:
            file.write(f"\n{name} {etag}".encode())  # The break also ends a line that was cut off.
            if durable:
                os.fsync(file.fileno())
