"""Tell apart the requests of a client that chooses its ids, and so may repeat one.

Only the deposit has the suffix that makes such an id unique. The recorder therefore renames an
exchange to its deposit's full id as soon as that comes, and the id is not used again until then.
"""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from manifold import validation
from manifold.api.gateway.outbox import Outbox
from manifold.api.gateway.request_context import RequestContext
from manifold.engines.vllm import deposits
from manifold.errors import Conflict, Unavailable
from manifold.schemas.exchanges import AWAITED
from manifold.storage import Storage

_WAIT_SECONDS = 15
_ABORT_SECONDS = 3
_POLL_SECONDS = 0.02


class ClientRequestIds:
    """Lets one request at a time use each id that a client chose."""

    def __init__(self, storage: Storage, outbox: Outbox, captures: Path) -> None:
        self._storage = storage
        self._outbox = outbox
        self._captures = captures
        self._running: set[str] = set()

    @asynccontextmanager
    async def claim(self, context: RequestContext, header: str | None) -> AsyncIterator[None]:
        """Reserve the request's id, if it has one, and note the deposits of its earlier uses.

        `header` is the value of `X-Request-Id`. Raises Conflict if an earlier use of the id does
        not end, or get its deposit, in time, and Unavailable if the capture folder cannot be read.
        """
        prefix, chosen = context.chosen_id(header)
        if not chosen or not isinstance(chosen, str):
            yield
            return
        completion_id = prefix + validation.label(chosen, "A request id")
        deadline = time.monotonic() + _WAIT_SECONDS
        while completion_id in self._running:
            if time.monotonic() > deadline:
                raise _in_use(chosen, "is still running")
            await anyio.sleep(_POLL_SECONDS)
        self._running.add(completion_id)
        try:
            await run_sync(self._check_earlier_uses, context, completion_id, chosen)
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

    def _check_earlier_uses(self, context: RequestContext, completion_id: str, chosen: str) -> None:
        self._outbox.wait_for_earlier(lambda: not self._outbox.has_pending_id(completion_id))
        if self._outbox.has_pending_id(completion_id) or _is_unresolved(
            self._storage, completion_id
        ):
            raise _in_use(chosen, "is known by no other id")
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
        return sorted(deposits.file_names(self._captures, [completion_id])[completion_id])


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


def _in_use(chosen: str, why: str) -> Conflict:
    return Conflict(
        f"An earlier request with the id {validation.quoted(chosen)} {why}, so the two could not "
        "be told apart. Send a new X-Request-Id or request_id, or none."
    )
