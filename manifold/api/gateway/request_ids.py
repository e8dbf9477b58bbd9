"""Tie each reply of the patched vLLM to its deposit, where the reply's id alone does not.

A client that chooses its ids may repeat one. Only the deposit has the suffix that makes such an id
unique, so the recorder renames an exchange to its deposit's full id as soon as that comes, and the
id is not used again until then. A proxy may change a reply's id, and then the deposit is found by
the id that was sent.
"""

import logging
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.to_thread import run_sync

from manifold import validation
from manifold.api.gateway.outbox import Outbox
from manifold.api.gateway.request_context import RequestContext
from manifold.engines.vllm import deposits
from manifold.engines.vllm.engine import VllmEngine
from manifold.errors import Conflict, Unavailable
from manifold.schemas.exchanges import AWAITED
from manifold.storage import Storage

_log = logging.getLogger("manifold")
_ENGINE_ID = re.compile(r"(chatcmpl-|cmpl-|resp_)[0-9a-f]{16,}")
_WAIT_SECONDS = 15
_ABORT_SECONDS = 3
_POLL_SECONDS = 0.02


class RequestIds:
    """Lets one request at a time use each id that a client chose, and notices a proxy."""

    def __init__(self, storage: Storage, outbox: Outbox, engine: VllmEngine) -> None:
        self._storage = storage
        self._outbox = outbox
        self._engine = engine
        self._running: set[str] = set()
        self.is_behind_proxy = False
        """A reply has come under an id that is not of the engine's making."""
        self._last_sought: dict[str, bool] = {}
        """The ids of the last such reply, and whether each is one that was sent."""
        self._finds_by_sent_id: bool | None = None
        """Which kind of id such replies' deposits have, once one has been seen."""

    @asynccontextmanager
    async def claim(
        self, context: RequestContext, completion_id: str | None
    ) -> AsyncIterator[None]:
        """Reserve the id that a client chose, if any, and note the deposits of its earlier uses.

        Raises Conflict if an earlier use of the id does not end, or get its deposit, in time, and
        Unavailable if the capture folder cannot be read.
        """
        if completion_id is None:
            yield
            return
        deadline = time.monotonic() + _WAIT_SECONDS
        while completion_id in self._running:
            if time.monotonic() > deadline:
                raise _in_use(completion_id, "is still running")
            await anyio.sleep(_POLL_SECONDS)
        self._running.add(completion_id)
        try:
            await run_sync(self._check_earlier_uses, context, completion_id)
            yield
        finally:
            with anyio.CancelScope(shield=True):
                if context.awaits_reply:
                    await run_sync(
                        self._wait_for_aborted_deposit,
                        completion_id,
                        context.earlier_deposits or [],
                    )
            self._running.remove(completion_id)

    async def note_reply(self, context: RequestContext, sent_id: str | None) -> None:
        """Have a deposit sought under the id that was sent too, if its reply came under another.

        Until such a deposit has been seen, the client is warned that it may never be found.
        """
        seen = context.request_ids()
        if not seen or (context.reply.id == sent_id and not context.own_id):
            return
        sent = context.request_ids(sent_id)
        context.sent_ids = {seen[i]: sent[i] for i in seen if seen[i] != sent[i]}
        if not context.own_id and _ENGINE_ID.fullmatch(str(context.reply.id)):
            return  # The engine, or something before it, has merely ignored the id that was sent.
        if self._finds_by_sent_id is None:
            sought = dict.fromkeys(seen.values(), False)
            sought |= dict.fromkeys(sent.values() if sent_id else (), True)
            await run_sync(self._look_for_deposits, sought)
        if self._finds_by_sent_id is False:
            return
        context.own_id = context.own_id or sent_id
        if self._finds_by_sent_id is None:
            context.warnings.append(
                "The reply's id is missing or not the engine's own, as behind a proxy, and no "
                "deposit has been found by the id that was sent yet. Unless X-Request-Id or the "
                "field request_id reaches the engine, replies get no States."
            )
            if not self.is_behind_proxy:
                _log.warning("%s", context.warnings[-1])
        self.is_behind_proxy = True

    def _look_for_deposits(self, sought: dict[str, bool]) -> None:
        """Look for this reply's deposits and the last one's, which may have been late."""
        both, self._last_sought = self._last_sought | sought, sought
        with suppress(Unavailable):  # The recorder names a folder that cannot be read.
            if found := deposits.file_names(self._engine.captures, both):
                self._finds_by_sent_id = any(both[request] for request in found)

    def _check_earlier_uses(self, context: RequestContext, completion_id: str) -> None:
        self._outbox.wait_for_earlier(lambda: not self._outbox.has_pending_id(completion_id))
        if self._outbox.has_pending_id(completion_id) or _is_unresolved(
            self._storage, completion_id
        ):
            raise _in_use(completion_id, "is known by no other id")
        context.client_id = completion_id
        context.earlier_deposits = self._file_names(completion_id)
        with self._storage.read():
            context.repeats_id = bool(
                context.earlier_deposits or self._storage.turns.captured_states(completion_id)
            )

    def _wait_for_aborted_deposit(self, completion_id: str, earlier: list[str]) -> None:
        """Wait for an aborted request's deposit, so that a retry does not take it for its own."""
        deadline = time.monotonic() + _ABORT_SECONDS
        with suppress(Unavailable):
            while time.monotonic() < deadline and self._file_names(completion_id) == earlier:
                time.sleep(_POLL_SECONDS)

    def _file_names(self, completion_id: str) -> list[str]:
        return sorted(deposits.file_names(self._engine.captures, [completion_id])[completion_id])


def _is_unresolved(storage: Storage, completion_id: str) -> bool:
    """Return whether something is stored under this id alone, without its unique suffix."""
    first = [f"{n}{completion_id}{prompt}" for n in ("", "0_") for prompt in ("", "-0")]
    spellings = first + [each + AWAITED for each in first]
    with storage.read():
        return bool(
            storage.turns.replies_for_requests(spellings)
            or storage.receipts.mounted_requests(spellings)
            or any(
                each.request_id in first for each in storage.turns.captured_states(completion_id)
            )
        )


def _in_use(request: str, why: str) -> Conflict:
    return Conflict(
        f"An earlier request with the id {validation.quoted(request)} {why}, so the two could "
        "not be told apart. Send a new X-Request-Id or request_id, or none."
    )
