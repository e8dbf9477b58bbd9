"""Handing exchanges to the recorder. Nothing here can fail a reply."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from manifold.schemas.exchanges import Recording
from manifold.storage.spool import Spool

_log = logging.getLogger("manifold")
_PATIENCE = 15


class Outbox:
    def __init__(self, root: Path, captures: Path) -> None:
        self._spool = Spool(root, str(captures))
        self._command = [sys.executable, "-P", "-m", "manifold.runs.recorder"]
        self._command += [str(root), str(captures)]
        self._recorder: subprocess.Popen[bytes] | None = None

    def put(self, build: Callable[[], Recording]) -> None:
        try:
            recording = build()
            if recording.exchanges or recording.mounts:
                self._spool.put(recording.model_dump_json().encode())
                self.wake()
        except Exception:
            _log.exception("An exchange could not be recorded. Its deposit can still be ingested.")

    def wake(self) -> None:
        if self._recorder is None or self._recorder.poll() is not None:
            self._recorder = subprocess.Popen(self._command, stdin=subprocess.PIPE, bufsize=0)
        assert self._recorder.stdin is not None
        os.set_blocking(self._recorder.stdin.fileno(), False)
        with suppress(BrokenPipeError):
            self._recorder.stdin.write(b".")

    def wait_for_earlier(self, is_enough: Callable[[], bool] = lambda: False) -> None:
        """Let a request see the States of the replies before it, unless they are long overdue."""
        earlier = set(self._spool.entries())
        while not is_enough() and any(
            self._spool.age(entry) < _PATIENCE for entry in earlier & set(self._spool.entries())
        ):
            time.sleep(0.02)

    def close(self) -> None:
        """What is not recorded in time stays in the spool, for the next gateway on this store."""
        if self._recorder is not None:
            try:
                self._recorder.communicate(timeout=2 * _PATIENCE)
            except subprocess.TimeoutExpired:
                self._recorder.kill()
                self._recorder.wait()
