"""Two ways to run out of room: a small disk of our own, or else a limit on the size of files."""

import os
import resource
import shutil
import subprocess
from contextlib import contextmanager, suppress

_MOST_ROOM = 400_000


class SmallDisk:
    name = "a tmpfs of 8 MB"

    def __init__(self, folder):
        self.folder = folder

    @contextmanager
    def filled(self, share):
        ballast = self.folder / "ballast"
        free = shutil.disk_usage(self.folder).free
        with suppress(OSError):  # Another process may take some of that room first.
            ballast.write_bytes(bytes(free - int(share**3 * _MOST_ROOM)))
        try:
            yield
        finally:
            ballast.unlink()

    def top_up(self):
        """A refused write gives back what it took, and so does closing a store. Take that too."""
        with suppress(OSError), (self.folder / "ballast").open("ab", buffering=0) as ballast:
            while True:
                ballast.write(bytes(2**16))


class SizeLimit:
    name = "RLIMIT_FSIZE"

    def __init__(self, folder):
        self.folder = folder

    @contextmanager
    def filled(self, share):
        # The limit also binds the temporary folder, where search goes when the store has no room.
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**14 + int(share**3 * _MOST_ROOM), before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    def top_up(self):
        """Nothing gives room back under a limit."""


@contextmanager
def small_disk(folder, *, may_mount=True):
    folder.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder]
    if may_mount and shutil.which("mount"):
        subprocess.run(command, capture_output=True)
    if not os.path.ismount(folder):
        yield SizeLimit(folder)
        return
    try:
        yield SmallDisk(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
