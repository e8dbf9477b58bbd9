"""Handing exchanges to the recorder. Nothing here can fail a reply."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import anyio

from manifold.schemas import names
from manifold.schemas.exchanges import Recording
from manifold.storage.spool import Spool

_log = logging.getLogger("manifold")
_PATIENCE = 15
_LOOK_SECONDS = 1.0


class Outbox:
    def __init__(self, root: Path, captures: Path) -> None:
        self._spool = Spool(root, str(captures))
        self._command = [sys.executable, "-P", "-m", "manifold.api.gateway.recorder"]
        self._command += [str(root), str(captures)]
        self._recorder: subprocess.Popen[bytes] | None = None
        self._promised: dict[str, str] = {}
        """The entry that last carried each name."""
        self._chosen: dict[str, str] = {}
        """And each completion id that a client chose, while that entry waits."""

    def put(self, build: Callable[[], Recording], chosen_id: str | None = None) -> None:
        try:
            recording = build()
            if not (recording.exchanges or recording.mounts):
                return
            entry = self._spool.put(recording.model_dump_json().encode())
        except Exception:
            _log.exception("An exchange could not be recorded. Its deposit can still be ingested.")
            return
        self._promised |= {names.name_key(e.name): entry for e in recording.exchanges if e.name}
        if chosen_id:
            waiting = set(self._spool.entries())
            self._chosen = {key: each for key, each in self._chosen.items() if each in waiting}
            self._chosen[chosen_id] = entry
        self.wake()

    def carries(self, chosen_id: str) -> bool:
        entry = self._chosen.get(chosen_id)
        return entry is not None and entry in self._spool.entries()

    def is_promised(self, name: str) -> bool:
        """Whether a State that is on its way to the store is to have this name."""
        entry = self._promised.get(names.name_key(name))
        return entry in self._spool.entries() and self._spool.age(str(entry)) < _PATIENCE

    def wake(self) -> None:
        try:
            if self._recorder is None or self._recorder.poll() is not None:
                self._recorder = self._started()
        except OSError as error:
            _log.error("The recorder could not be started; the exchanges are kept. %s", error)
            return
        assert self._recorder.stdin is not None
        os.set_blocking(self._recorder.stdin.fileno(), False)
        with suppress(BrokenPipeError):
            self._recorder.stdin.write(b".")

    async def keep_watch(self) -> None:
        """Replace a recorder that died with work left."""
        while True:
            await anyio.sleep(_LOOK_SECONDS)
            if self._is_abandoned():
                self.wake()

    def wait_for_earlier(self, is_enough: Callable[[], bool] = lambda: False) -> None:
        """Let a request see the States of the replies before it, unless they are long overdue."""
        earlier = set(self._spool.entries())
        while not is_enough() and any(
            self._spool.age(entry) < _PATIENCE for entry in earlier & set(self._spool.entries())
        ):
            time.sleep(0.02)

    def close(self) -> None:
        """What is not recorded in time stays in the spool, for the next gateway on this store."""
        if self._let_finish() and self._is_abandoned():
            self.wake()
            self._let_finish()

    def _started(self) -> "subprocess.Popen[bytes]":
        if self._recorder and self._recorder.stdin:
            self._recorder.stdin.close()
        # In a group of its own, so that a terminal's Ctrl-C reaches only the gateway.
        return subprocess.Popen(self._command, stdin=subprocess.PIPE, bufsize=0, process_group=0)

    def _is_abandoned(self) -> bool:
        has_died = self._recorder is None or bool(self._recorder.poll())
        return has_died and bool(self._spool.entries())

    def _let_finish(self) -> bool:
        """Returns whether the recorder ended in time."""
        if self._recorder is not None:
            try:
                self._recorder.communicate(timeout=2 * _PATIENCE)
            except subprocess.TimeoutExpired:
                self._recorder.kill()
                self._recorder.wait()
                return False
        return True
