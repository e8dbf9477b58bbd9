"""A call to the patched vLLM, which has one mount for all clients and a folder of deposits."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from anyio.to_thread import run_sync
from starlette.requests import Request

from manifold.api.gateway.engine_calls import EngineCall
from manifold.api.gateway.foreign_mounts import ForeignMountCheck
from manifold.api.gateway.request_context import RESPONSES_ROUTE, RequestContext
from manifold.api.gateway.request_ids import RequestIds
from manifold.api.gateway.upstream import EngineStatus, Upstream
from manifold.engines.protocol import Job, MountCount
from manifold.engines.vllm import deposits
from manifold.engines.vllm.engine import require_supported


class PatchedCall(EngineCall):
    """Holds the engine's lock, alone if it mounts. The recorder finds its deposits later."""

    def __init__(
        self,
        upstream: Upstream,
        context: RequestContext,
        request: Request,
        status: EngineStatus,
        ids: RequestIds,
    ) -> None:
        super().__init__(upstream, context, request)
        self._writes = [mount.write for mount in context.mounts.values()]
        require_supported(Job([], writes=self._writes), status.server)
        self._ids = ids
        self._session = upstream.engine.mount_session()
        self._check = ForeignMountCheck(upstream, context, status)
        self._chosen_id = context.chosen_id(request.headers.get("x-request-id"))
        self._sent_id = self._chosen_id or self._send_own_id()
        context.awaits_deposits = True

    @asynccontextmanager
    async def reserved(self) -> AsyncIterator[None]:
        async with (
            self._ids.claim(self.context, self._chosen_id),
            self._upstream.locked(self._request, exclusive=bool(self._writes)),
        ):
            yield

    async def before(self) -> None:
        if self._writes:
            await run_sync(self._session.mount, self._writes[0], self.context.card.model)
        else:
            await self._check.before()

    async def finish(self, failure: str) -> None:
        context = self.context
        context.ensure_reply_id(self._sent_id or self._new_id())
        await self._ids.note_reply(context, self._sent_id)
        if self._writes:
            await run_sync(self._unmount, failure)
        elif context.request_ids():
            await self._check.after()

    def _send_own_id(self) -> str | None:
        """Choose the id that the deposit will have, in case a proxy changes the reply's."""
        own = self._new_id()
        is_response = self.context.route == RESPONSES_ROUTE
        # vLLM adds its own prefix to a completion's id, and takes a response's only from the body.
        given = own if is_response else own.removeprefix(self.context.id_prefix())
        if self._ids.is_behind_proxy:  # A proxy is likelier to pass the body on than a header.
            self.context.changes["request_id"] = given
        elif is_response:
            return None
        self.headers["x-request-id"] = given
        return own

    def _unmount(self, failure: str) -> None:
        """Count, unmount, and report."""
        context = self.context
        count, warnings = self._session.finish(aborted=not context.is_complete())
        context.warnings += warnings
        if not context.request_ids():
            count = MountCount(count.applied, f"There was no reply. {failure}")
        sampled = context.reply.sampled()
        if self._writes[0].positions == "all" and count.applied not in (None, 0, sampled):
            sampled = self._sampled_by_deposits() or sampled
        context.report_mounts([count], sampled, warnings)
        if not context.is_complete() and not count.doubt and context.reports[0].shortfall():
            doubt = f"The reply was cut short, so the engine's count proves nothing. {failure}"
            context.report_mounts([MountCount(count.applied, doubt)], sampled, warnings)

    def _sampled_by_deposits(self) -> int | None:
        """Count the sampled positions with rejected speculative drafts, as only deposits do."""
        engine, context = self._upstream.engine, self.context
        requests = list(context.request_ids(context.own_id).values())
        earlier = context.earlier_deposits or []
        found, _ = deposits.wait_for(engine.captures, requests, engine.deposit_timeout, earlier)
        counts = [deposit.sampled for each in found.values() for deposit in each]
        return sum(filter(None, counts)) if len(counts) == len(requests) and all(counts) else None
