"""The readers-writer lock that all of an engine's clients share.

The engine has one mount for all its clients, so a mount holds the lock exclusively and other
requests share it. It is an `flock`, so it holds across processes and ends when its holder dies.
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
    """One attempt to hold the lock. Use it in `with`, or poll `try_acquire` and then `release`."""

    def __init__(self, folder: Path, *, exclusive: bool, timeout: float) -> None:
        self._mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
        self._folder = folder
        self._deadline = time.monotonic() + timeout
        self._descriptors: list[int] = []
        try:
            for name in ("queue.lock", "engine.lock"):
                self._descriptors.append(_open_lock_file(folder / name))
        except OSError as error:
            self.release()
            raise unwritable(folder, error) from None

    def try_acquire(self) -> bool:
        """Take the lock if it is free, without blocking. Raises Unavailable after the timeout."""
        queue, engine = self._descriptors
        try:
            # A mount keeps the queue shut while it waits, so that steady traffic cannot starve it.
            fcntl.flock(queue, self._mode | fcntl.LOCK_NB)
            fcntl.flock(engine, self._mode | fcntl.LOCK_NB)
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
            if self._mode == fcntl.LOCK_SH:
                with suppress(OSError):
                    fcntl.flock(queue, fcntl.LOCK_UN)
        return True

    def release(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def __enter__(self) -> Self:
        try:
            while not self.try_acquire():
                time.sleep(POLL_SECONDS)
        except BaseException:
            self.release()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def unwritable(folder: Path, error: OSError) -> Unavailable:
    """Return the error for a lock folder that cannot be written."""
    return Unavailable(
        f"{folder} cannot be written ({error.strerror}). Make it writable, or give every client "
        "of this engine the same other folder with --exports."
    )


def _open_lock_file(path: Path) -> int:
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except FileNotFoundError:
        path.parent.mkdir(exist_ok=True)
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
