"""What the relay does around one request, for each kind of engine."""

import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from anyio.to_thread import run_sync
from starlette.requests import Request

from manifold.api.gateway.request_context import RequestContext
from manifold.api.gateway.upstream import Upstream
from manifold.codecs import wire
from manifold.engines.handoff import Handoff, SharedEngine
from manifold.engines.protocol import CaptureParams, MountCount
from manifold.engines.vllm.attachment import Attachment, ChoiceOutcome

_log = logging.getLogger("manifold")


class EngineCall:
    """A call to a server that only generates. Those that do more override its steps.

    Making one may add to the context's `changes`. The relay then enters `reserved`, calls `before`,
    forwards the request with `headers`, and calls `finish` whatever has happened.
    """

    def __init__(self, upstream: Upstream, context: RequestContext, request: Request) -> None:
        self.context = context
        self.headers: dict[str, str] = {}
        self._upstream = upstream
        self._request = request

    @asynccontextmanager
    async def reserved(self) -> AsyncIterator[None]:
        """Wait until the engine is free for the request, and keep it so."""
        yield

    async def before(self) -> None:
        """Set the engine up for the request."""

    def take_result(self, document: dict[str, Any]) -> bool:
        """Move rows and counts out of the reply or one of its events, and say if it had any."""
        return False

    async def finish(self, failure: str) -> None:
        """Complete the context for the record. `failure` explains a reply that is incomplete."""
        self.context.ensure_reply_id(self._new_id())

    def _new_id(self) -> str:
        return self.context.id_prefix() + secrets.token_hex(8)


class PerRequestCall(EngineCall):
    """A call that carries its own captures and mounts, and gets its rows back with the reply."""

    def __init__(
        self,
        upstream: Upstream,
        context: RequestContext,
        request: Request,
        description: wire.Description,
        capture: CaptureParams,
        shared: SharedEngine | None,
    ) -> None:
        super().__init__(upstream, context, request)
        self._attachment = Attachment(description, context.card, context.job(capture))
        own = {wire.REQUEST_FIELD: context.request.get(wire.REQUEST_FIELD)}
        context.changes |= self._attachment.add_to(own)
        self._handoffs = shared.handoffs if shared else {}
        if shared and context.start:
            context.handoff = Handoff(context.start.segments, context.options.checkpoint)

    async def before(self) -> None:
        if self.context.handoff:
            self._handoffs[self._attachment.token] = self.context.handoff

    def take_result(self, document: dict[str, Any]) -> bool:
        return self._attachment.take_from(document)

    async def finish(self, failure: str) -> None:
        self._handoffs.pop(self._attachment.token, None)
        await super().finish(failure)
        attachment, context = self._attachment, self.context
        if attachment.result is None and context.is_complete():
            if held := await self._upstream.fetch(self._request, attachment.result_path):
                await run_sync(attachment.take_result, held)
            if attachment.result is None:
                self._upstream.forget()  # It may have been restarted as another kind.
        outcomes = await run_sync(self._keep_outcomes)
        if attachment.result or context.is_complete():
            warnings = list(dict.fromkeys(text for each in outcomes for text in each.warnings))
            counts = [_total(each) for each in zip(*(o.counts for o in outcomes), strict=True)]
        else:
            cause = f"The reply {'was cut short' if outcomes else 'never came'}. {failure}"
            warnings = [f"There is no State. {cause}"] if outcomes else []
            counts = [MountCount(None, cause)] * len(context.mounts)
        if attachment.result is None and context.is_complete():
            _log.warning("%s", " ".join(warnings))
        context.warnings += warnings
        context.report_mounts(counts, sum(each.sampled or 0 for each in outcomes) or None)

    def _keep_outcomes(self) -> list[ChoiceOutcome]:
        """Give the context each choice's id and deposits."""
        context, outcomes = self.context, []
        for index in sorted(context.reply.choices):
            outcome = self._attachment.outcome(context.reply, index, **context.shape())
            context.full_ids[index] = outcome.request_id
            if deposits := [each for each in (outcome.deposit, outcome.memory_deposit) if each]:
                context.deposits[outcome.request_id] = deposits
            outcomes.append(outcome)
        return outcomes


def _total(counts: tuple[MountCount, ...]) -> MountCount:
    """Add up one mount's counts in all choices. If any is in doubt, so is the sum."""
    doubted = next((count for count in counts if count.applied is None), None)
    return doubted or MountCount(sum(count.applied or 0 for count in counts))
