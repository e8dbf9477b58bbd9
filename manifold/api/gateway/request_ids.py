"""Request ids that clients choose. One is used again only once its last use has its deposit."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from manifold import validation
from manifold.api.gateway import pinning
from manifold.api.gateway.outbox import Outbox
from manifold.api.gateway.request_context import RequestContext
from manifold.engines.vllm import deposits
from manifold.errors import Conflict
from manifold.storage import Storage

_PATIENCE = 15
_ABORT_PATIENCE = 3
_POLL_SECONDS = 0.02


class ClientRequestIds:
    def __init__(self, storage: Storage, outbox: Outbox, captures: Path) -> None:
        self._storage = storage
        self._outbox = outbox
        self._captures = captures
        self._running: set[str] = set()

    @asynccontextmanager
    async def claim(self, passage: RequestContext, header: str | None) -> AsyncIterator[None]:
        """Have the request's id to itself, and note which deposits are not its own."""
        chosen = header or passage.request.get("request_id")
        if not chosen or not isinstance(chosen, str):
            yield
            return
        stem = f"{'chatcmpl' if passage.is_chat else 'cmpl'}-{validation.label(chosen, 'A request id')}"
        deadline = time.monotonic() + _PATIENCE
        while stem in self._running:
            if time.monotonic() > deadline:
                raise _in_use(chosen, "is still running")
            await anyio.sleep(_POLL_SECONDS)
        self._running.add(stem)
        try:
            await run_sync(self._look, passage, stem, chosen)
            yield
        finally:
            with anyio.CancelScope(shield=True):
                if passage.is_unanswered:
                    await run_sync(self._let_abort, stem, passage.earlier_deposits or [])
            self._running.remove(stem)

    def _look(self, passage: RequestContext, stem: str, chosen: str) -> None:
        self._outbox.wait_for_earlier(lambda: not self._outbox.carries(stem))
        if self._outbox.carries(stem) or pinning.is_held(self._storage, stem):
            raise _in_use(chosen, "is known by no other id")
        passage.chosen_id = stem
        passage.earlier_deposits = deposits.named_after(self._captures, stem)
        with self._storage.read():
            passage.repeats_id = bool(
                passage.earlier_deposits or self._storage.turns.captured_states(stem)
            )

    def _let_abort(self, stem: str, earlier: list[str]) -> None:
        """An abandoned request leaves a deposit too, which its retry must not take for its own."""
        deadline = time.monotonic() + _ABORT_PATIENCE
        while time.monotonic() < deadline and deposits.named_after(self._captures, stem) == earlier:
            time.sleep(_POLL_SECONDS)


def _in_use(chosen: str, why: str) -> Conflict:
    return Conflict(
        f"An earlier request with the id {validation.quoted(chosen)} {why}, so the two could not be "
        "told apart. Send a new X-Request-Id or request_id, or none."
    )
