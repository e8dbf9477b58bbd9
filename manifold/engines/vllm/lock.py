"""The engine has one mount for all its clients, so a mount takes it alone and the rest share it.

The lock is the kernel's, so it holds across processes and goes when its holder dies.
"""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from manifold.errors import Unavailable

POLL_SECONDS = 0.005


class EngineLock:
    """A place in the queue. `is_admitted` never blocks, so threads and coroutines can both poll."""

    def __init__(self, folder: Path, *, alone: bool, patience: float) -> None:
        self._kind = fcntl.LOCK_EX if alone else fcntl.LOCK_SH
        self._folder = folder
        self._deadline = time.monotonic() + patience
        self._files: list[int] = []
        try:
            for name in ("queue.lock", "engine.lock"):
                self._files.append(_opened(folder / name))
        except OSError as error:
            self.release()
            raise unwritable(folder, error) from None

    def is_admitted(self) -> bool:
        queue, engine = self._files
        try:
            # A mount keeps the queue shut while it waits, so that steady traffic cannot starve it.
            fcntl.flock(queue, self._kind | fcntl.LOCK_NB)
            fcntl.flock(engine, self._kind | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > self._deadline:
                raise Unavailable(
                    f"Other requests held the engine's lock in {self._folder} for too long. Try "
                    "again, or allow a longer timeout."
                ) from None
            return False
        except OSError as error:
            raise Unavailable(
                f"Files in {self._folder} cannot be locked ({error.strerror}). Give every client "
                "of this engine a folder on another file system with --exports."
            ) from None
        finally:
            if self._kind == fcntl.LOCK_SH:
                with suppress(OSError):
                    fcntl.flock(queue, fcntl.LOCK_UN)
        return True

    def release(self) -> None:
        while self._files:
            os.close(self._files.pop())

    def __enter__(self) -> Self:
        try:
            while not self.is_admitted():
                time.sleep(POLL_SECONDS)
        except BaseException:
            self.release()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def unwritable(folder: Path, error: OSError) -> Unavailable:
    return Unavailable(
        f"{folder} cannot be written ({error.strerror}). Make it writable, or give every client "
        "of this engine the same other folder with --exports."
    )


def _opened(path: Path) -> int:
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except FileNotFoundError:
        path.parent.mkdir(exist_ok=True)
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
