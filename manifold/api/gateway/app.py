"""The gateway's app, which relays everything under /v1/ to the engine, and nothing else.

A request goes through these steps in order: lock, mount, forward, count, unmount, record. The last
three happen whatever becomes of the engine or the client, and before the client sees the end of its
reply, so that its next request finds the engine clean and the exchange on disk.
"""

import json
import re
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote

import anyio
import httpx
from anyio.to_thread import run_sync
from fastapi import FastAPI, Request
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from manifold.api.gateway import resume
from manifold.api.gateway.foreign_mounts import ForeignMountCheck
from manifold.api.gateway.headers import parse_options, with_user_scope
from manifold.api.gateway.mounts import RequestMount, resolve_options
from manifold.api.gateway.outbox import Outbox
from manifold.api.gateway.request_context import RECORDED_ROUTES, RESPONSES_ROUTE, RequestContext
from manifold.api.gateway.request_ids import ClientRequestIds
from manifold.api.gateway.upstream import EngineStatus, Upstream, relayed_headers
from manifold.api.middleware.guards import ApiKeys, GuardMiddleware
from manifold.api.middleware.monitoring import add_monitoring
from manifold.api.middleware.responses import add_error_handlers
from manifold.codecs import chat
from manifold.engines.vllm.engine import VllmEngine
from manifold.errors import InvalidInput, ManifoldError, NotFound, Unverified
from manifold.schemas.responses import ErrorResponse
from manifold.store import Store

_RECORDED = f"JSON to {' or '.join(RECORDED_ROUTES)}, not in the background"
_NOT_RECORDED = f"This is not recorded. Only {_RECORDED}, is."
_EVENT_DATA = re.compile(rb"^data:([^\r\n]*)", re.MULTILINE)
_EVENT_END = re.compile(rb"\r?\n\r?\n")
_DONE = b"[DONE]"


def create_gateway(store: Store, engine: VllmEngine, keys: ApiKeys) -> FastAPI:
    """Make the app that proxies `engine`, records into `store`, and is guarded by `keys`.

    Once it has stopped, `app.state.outbox` knows whether any exchange was lost.
    """
    upstream = Upstream(engine, has_own_keys=bool(keys))
    outbox = Outbox(store.path, engine.captures)
    ids = ClientRequestIds(store.storage, outbox, engine.captures)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(upstream.watch)
            tasks.start_soon(outbox.watch)
            yield
            tasks.cancel_scope.cancel()
        await upstream.close()
        await outbox.close()

    async def relay(scope: Scope, receive: Receive, send: Send) -> None:
        await Relay(store, upstream, outbox, ids, Request(scope, receive), send).run()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.outbox = outbox

    @app.get("/healthz")
    def health() -> dict[str, str | int]:
        # Always 200, since a supervisor that restarted the gateway would lose what it holds.
        return {"status": "holding", "held": held} if (held := outbox.held) else {"status": "ok"}

    app.mount("/v1", relay)
    add_error_handlers(app)
    app.add_middleware(GuardMiddleware, keys, (), ())
    add_monitoring(app, store, sends_id=False)
    return app


class Relay:
    """Handles one request, from reading its body to sending the last byte of its reply."""

    def __init__(
        self,
        store: Store,
        upstream: Upstream,
        outbox: Outbox,
        ids: ClientRequestIds,
        request: Request,
        send: Send,
    ) -> None:
        self._store = store
        self._upstream = upstream
        self._outbox = outbox
        self._ids = ids
        self._request = request
        self._send = send
        self._context: RequestContext | None = None
        self._mount: RequestMount | None = None
        self._head: tuple[int, list[tuple[bytes, bytes]]] = (200, [])
        """The status and headers of the response."""
        self._is_streaming = False
        self._skips_recording = False
        self._sent_headers: list[tuple[bytes, bytes]] = []
        """Those of the gateway's own that have gone out."""
        self._stand_in: tuple[bytes, bytes] | None = None
        """An id that the engine got in place of the client's, and the client's, as JSON."""

    async def run(self) -> None:
        try:
            body = await self._request.body()
        except ClientDisconnect:
            return
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._cancel_on_disconnect, tasks.cancel_scope)
            try:
                last_bytes = await self._handle(body)
            except ManifoldError as error:
                last_bytes = self._error_body(error)
            if self._is_streaming:
                last_bytes = self._late_headers() + last_bytes
            else:
                await self._send_head(len(last_bytes))
            await self._send({"type": "http.response.body", "body": last_bytes})
            tasks.cancel_scope.cancel()

    async def _cancel_on_disconnect(self, scope: anyio.CancelScope) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        scope.cancel()

    async def _handle(self, body: bytes) -> bytes:
        """Relay the request, and return what is left to send: a whole reply, or a stream's end."""
        path, is_post = self._request.scope["path"], self._request.method == "POST"
        options = parse_options(self._request.headers.raw)
        if ".." in path.split("/"):
            raise NotFound("The gateway relays only what is under /v1/.")
        document = _json_object(body) if is_post and path in RECORDED_ROUTES else None
        options, warnings = with_user_scope(options, document or {})
        if document and path == RESPONSES_ROUTE:
            if stand_in := await self._hide_previous(document, options.scope):
                document["previous_response_id"] = stand_in
                body = json.dumps(document).encode()
            if document.get("background"):
                document = None  # The engine answers before the model has run.
        if document is None and options.reads_memory and is_post:
            raise InvalidInput(f"Only {_RECORDED}, can be mounted or resumed.")
        if document is None:
            self._skips_recording = is_post
            async with self._upstream.locked(self._request, exclusive=False):
                return await self._forward(body)

        async with self._upstream.locked(self._request, exclusive=False):
            model = document.get("model")
            status = await self._upstream.status(model, fresh=options.wants_mount)
        context = self._context = RequestContext(document, path, options, status.card(model))
        context.warnings += warnings
        if status.returns_token_ids and context.can_ask_for_token_ids():
            context.hides_token_ids = True
            context.changes["return_token_ids"] = True
        if options.name or options.parent or options.reads_memory or context.has_history():
            prepared = await run_sync(resolve_options, self._store, self._outbox, context)
            self._mount = RequestMount(self._upstream.engine, prepared) if prepared else None
        if context.changes:
            body = json.dumps(document | context.changes).encode()
        async with (
            self._ids.claim(context, self._request.headers.get("x-request-id")),
            self._upstream.locked(self._request, exclusive=self._mount is not None),
        ):
            with self._outbox.admit(context):
                return await self._forward_and_record(context, body, status)

    async def _hide_previous(self, document: dict[str, Any], scope: str | None) -> str | None:
        """Return an unknown id to send in place of a previous response that is another scope's.

        The engine then gives its own answer to an id that it does not have, whatever that is.
        """
        if not (previous := document.get("previous_response_id")):
            return None
        known = chat.escape_surrogates(str(previous))
        if await run_sync(resume.may_follow, self._store.storage, self._outbox, known, scope):
            return None
        stand_in = f"resp_{uuid.uuid4().hex}"
        self._stand_in = stand_in.encode(), json.dumps(known)[1:-1].encode()
        return stand_in

    async def _forward_and_record(
        self, context: RequestContext, body: bytes, status: EngineStatus
    ) -> bytes:
        mount, failure = self._mount, "The client hung up."
        check = ForeignMountCheck(self._upstream, context, status)
        try:
            await (run_sync(mount.start) if mount else check.before())
            context.awaits_reply = True
            last_bytes = await self._forward(body)
            context.awaits_reply = False
            failure = f"The engine answered {self._head[0]}, and did not finish."
        except ManifoldError as error:
            failure = str(error)
            raise
        finally:
            with anyio.CancelScope(shield=True):
                try:
                    if mount:
                        await run_sync(mount.finish, context, failure)
                    elif context.request_ids():
                        await check.after()
                finally:
                    await self._outbox.put(context)
        if mount and self._head[0] == 200:
            await run_sync(mount.require_verified, context)
        return last_bytes

    async def _forward(self, body: bytes) -> bytes:
        """Send the request to the engine, and return what is left to send to the client."""
        try:
            response = await self._upstream.send(self._request, body)
            try:
                self._head = response.status_code, relayed_headers(response)
                if response.headers.get("content-type", "").startswith("text/event-stream"):
                    return await self._stream(response)
                content = await response.aread()
                if self._stand_in:
                    content = content.replace(*self._stand_in)
                if self._context and response.is_success:
                    return self._context.on_chunk(content)
                return content
            finally:
                with anyio.CancelScope(shield=True):
                    await response.aclose()  # This is what tells the engine to stop.
        except httpx.HTTPError as error:
            raise self._upstream.engine.client.unreachable(error) from error

    async def _stream(self, response: httpx.Response) -> bytes:
        """Pass each event on as it comes, but hold back the closing one and return it."""
        self._is_streaming = True
        await self._send_head(None)
        closing = b""
        async for event in _sse_events(response):
            if found := _EVENT_DATA.search(event):
                data, context = found[1].strip(), self._context
                if data != _DONE and context and (shown := context.on_chunk(data)) != data:
                    event = event[: found.start(1)] + b" " + shown + event[found.end(1) :]
                if data == _DONE or (context and context.reply.has_ended):
                    closing += event
                    continue
            await self._send({"type": "http.response.body", "body": event, "more_body": True})
        return closing

    async def _send_head(self, length: int | None) -> None:
        status, headers = self._head
        self._sent_headers = self._own_headers(expects_hold=self._is_streaming)
        headers = headers + self._sent_headers
        if length is not None:
            headers.append((b"content-length", b"%d" % length))
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    def _own_headers(self, *, expects_hold: bool = False) -> list[tuple[bytes, bytes]]:
        own = self._mount.headers() if self._mount and self._mount.was_attempted else []
        if self._skips_recording:
            own.append(("x-manifold-warning", _NOT_RECORDED))
        if context := self._context:
            own += [("x-manifold-warning", warning) for warning in context.warnings]
            # A stream's head goes out before it is spooled, so it goes by what became of others.
            if context.is_held or (expects_hold and self._outbox.held):
                own.append(("x-manifold-held", "true"))
        return [(name.encode(), _header_text(value)) for name, value in own]

    def _late_headers(self) -> bytes:
        """Encode the headers that came too late for a stream's head as comments in the stream."""
        late = [header for header in self._own_headers() if header not in self._sent_headers]
        return b"".join(b": %s: %s\n\n" % header for header in late)

    def _error_body(self, error: ManifoldError) -> bytes:
        """Encode an error as the reply, or as the last event of a stream that has begun."""
        document = ErrorResponse.of(error).model_dump()
        if isinstance(error, Unverified) and self._context and not self._is_streaming:
            choices = self._context.reply.choices
            document["error"]["replies"] = [choices[index].text for index in sorted(choices)]
        content = json.dumps(document).encode()
        if self._is_streaming:
            return b"data: " + content + b"\n\n"
        # OpenAI's clients would otherwise repeat a 409, and with it the mount.
        retry = b"true" if error.status >= 500 else b"false"
        self._head = (
            error.status,
            [(b"content-type", b"application/json"), (b"x-should-retry", retry)],
        )
        return content


def _json_object(body: bytes) -> dict[str, Any] | None:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


async def _sse_events(response: httpx.Response) -> AsyncIterator[bytes]:
    pending = b""
    async for chunk in response.aiter_bytes():
        pending += chunk
        while end := _EVENT_END.search(pending):
            yield pending[: end.end()]
            pending = pending[end.end() :]
    if pending:
        yield pending


def _header_text(value: object) -> bytes:
    return quote(str(value), safe=" !\"#$&'()*+,/:;<=>?@[]`", errors="replace").strip().encode()
