"""One request's way through the gateway.

It is prepared from the store, forwarded, counted and spooled. The last two happen whatever becomes
of the engine or the client, and before the client sees the end of its reply, so that its next
request finds the engine clean and the exchange on disk.
"""

import json
import re
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import quote

import anyio
import httpx
from anyio.to_thread import run_sync
from starlette.requests import ClientDisconnect, Request
from starlette.types import Send

from manifold.api.gateway import checkpoints, response_headers, resume
from manifold.api.gateway.engine_calls import EngineCall
from manifold.api.gateway.headers import parse_options, with_user_scope
from manifold.api.gateway.lookups import resolve_options
from manifold.api.gateway.outbox import Outbox
from manifold.api.gateway.reply_reader import ReplyReader
from manifold.api.gateway.request_context import RECORDED_ROUTES, RESPONSES_ROUTE, RequestContext
from manifold.api.gateway.response_headers import Header
from manifold.api.gateway.upstream import EngineStatus, Upstream, relayed_headers
from manifold.codecs import chat, wire
from manifold.codecs.event_stream import Event, EventReader, json_object
from manifold.engines.handoff import SharedEngine
from manifold.errors import InvalidInput, ManifoldError, NotFound, Unverified
from manifold.schemas.responses import ErrorResponse
from manifold.store import Store

_RECORDED = f"JSON to {' or '.join(RECORDED_ROUTES)}, not in the background"
_NOT_RECORDED = f"This is not recorded. Only {_RECORDED}, is."
_STORED_REPLY = re.compile(r"(/v1/+(?:responses|chat/+completions)/+)([^/]+)(.*)", re.DOTALL)


class Relay:
    """Handles one request, from reading its body to sending the last byte of its reply."""

    def __init__(
        self,
        store: Store,
        upstream: Upstream,
        outbox: Outbox,
        call_for: Callable[[EngineStatus, RequestContext, Request], EngineCall],
        shared: SharedEngine | None,
        request: Request,
        send: Send,
    ) -> None:
        self._store = store
        self._upstream = upstream
        self._outbox = outbox
        self._call_for = call_for
        self._shared = shared
        self._request = request
        self._send = send
        self._context: RequestContext | None = None
        self._head: tuple[int, list[Header]] = (200, [])
        """The status and headers of the response."""
        self._is_streaming = False
        self._is_between_events = True
        self._skips_recording = False
        self._sent_headers: list[Header] = []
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
                if last_bytes and not self._is_between_events:
                    last_bytes = b"\n\n" + last_bytes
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
        sent = json_object(body) if is_post else None
        _require_relayable(path, sent or {})
        document = sent if path in RECORDED_ROUTES else None
        is_response = path.startswith(RESPONSES_ROUTE)
        options, warnings = with_user_scope(options, (sent if is_response else document) or {})
        await self._hide_stored_reply(path, options.scope)
        if sent and is_response and await self._hide_previous(sent, options.scope):
            body = json.dumps(sent).encode()
        if document and is_response and document.get("background"):
            document = None  # The engine answers before the model has run.
        if document is None and (options.reads_memory or options.checkpoint) and is_post:
            raise InvalidInput(f"Only {_RECORDED}, can be mounted, recalled for, resumed or saved.")
        if document is None:
            self._skips_recording = is_post
            async with (
                self._upstream.locked(self._request, exclusive=False),
                self._upstream.send(self._request, body) as response,
            ):
                return await self._pass_on(response, None)

        model = document.get("model")
        status = await self._upstream.status(self._request, model, fresh=options.wants_mount)
        options.require_possible(status.server)
        capabilities = status.server.capabilities
        if self._shared:
            capabilities = replace(capabilities, checkpoints=self._shared.checkpoints)
        context = self._context = RequestContext(
            document, path, options, status.card(model), capabilities
        )
        context.warnings += warnings
        if status.returns_token_ids:
            context.ask_for_token_ids()
        may_go_on = options.conversation or context.previous_request() or context.has_history()
        if (
            options.name
            or options.parent
            or options.reads_memory
            or options.checkpoint
            or may_go_on
        ):
            await run_sync(resolve_options, self._store, self._outbox, context)
        call = self._call_for(status, context, self._request)
        if context.changes:
            body = json.dumps(document | context.changes).encode()
        async with call.reserved():
            with self._outbox.admit(context):
                return await self._forward_and_record(call, status, body)

    async def _hide_previous(self, document: dict[str, Any], scope: str | None) -> bool:
        """Replace a `previous_response_id` that is not the scope's. Returns whether it did."""
        if not (previous := document.get("previous_response_id")):
            return False
        known = chat.escape_surrogates(str(previous))
        if stand_in := await self._stand_in_for(known, scope, if_unrecorded=scope is None):
            document["previous_response_id"] = stand_in
        return stand_in is not None

    async def _hide_stored_reply(self, path: str, scope: str | None) -> None:
        """Replace another scope's id in a route to a reply that the engine keeps."""
        if found := _STORED_REPLY.fullmatch(path):
            route, reply, rest = found.groups()
            if stand_in := await self._stand_in_for(reply, scope, if_unrecorded=True):
                self._request.scope["raw_path"] = quote(route + stand_in + rest).encode()

    async def _stand_in_for(
        self, reply: str, scope: str | None, *, if_unrecorded: bool
    ) -> str | None:
        """Return an unknown id to send in place of a reply's that the caller may not use.

        The engine then gives its own answer to an id that it does not have, whatever that is.
        """
        storage, outbox = self._store.storage, self._outbox
        may_use = partial(
            resume.may_use, storage, outbox, reply, scope, if_unrecorded=if_unrecorded
        )
        if await run_sync(may_use):
            return None
        stand_in = f"resp_{uuid.uuid4().hex}"
        self._stand_in = stand_in.encode(), json.dumps(reply)[1:-1].encode()
        return stand_in

    async def _forward_and_record(
        self, call: EngineCall, status: EngineStatus, body: bytes
    ) -> bytes:
        context, failure = call.context, "The client hung up."
        try:
            context.was_sent = True
            await call.before()
            context.awaits_reply = True
            async with self._upstream.send(self._request, body, call.headers) as response:
                reader = None
                if response.is_success:
                    context.warnings += self._upstream.note_success(status, response)
                    reader = ReplyReader(context, call.take_result)
                last_bytes = await self._pass_on(response, reader)
            if reader:
                reader.finish()
            context.awaits_reply = False
            failure = f"The engine answered {response.status_code}, and did not finish."
        except ManifoldError as error:
            failure = str(error)
            raise
        finally:
            with anyio.CancelScope(shield=True):
                try:
                    await call.finish(failure)
                finally:
                    await self._outbox.put(context)
        if reader:
            context.require_verified()
            if context.options.checkpoint:
                await run_sync(checkpoints.save, self._store, self._outbox, context)
        return last_bytes

    async def _pass_on(self, response: httpx.Response, reader: ReplyReader | None) -> bytes:
        """Begin the client's response, and return what is left to send of it."""
        self._head = response.status_code, relayed_headers(response)
        kind = response.headers.get("content-type", "").lower()
        is_expected = reader is not None and reader.expects_stream and "json" not in kind
        if is_expected or kind.startswith("text/event-stream"):
            return await self._stream(response, reader)
        content = await response.aread()
        if self._stand_in:
            content = content.replace(*self._stand_in)
        return reader.read_whole(content) if reader else content

    async def _stream(self, response: httpx.Response, reader: ReplyReader | None) -> bytes:
        """Pass each event on as it comes, but hold back the closing one and return it."""
        self._is_streaming = True
        await self._send_head(None)
        closing = b""
        async for events in _events_by_chunk(response):
            shown = []
            for event in events:
                content = reader.read_event(event) if reader else event.raw
                if closing or (reader and reader.has_ended):
                    closing += content
                else:
                    shown.append(content)
            if body := b"".join(shown):
                self._is_between_events = body.endswith((b"\n\n", b"\r\n\r\n"))
                await self._send({"type": "http.response.body", "body": body, "more_body": True})
        return closing

    async def _send_head(self, length: int | None) -> None:
        status, headers = self._head
        self._sent_headers = self._own_headers(expects_hold=self._is_streaming)
        headers = headers + self._sent_headers
        if length is not None:
            headers.append((b"content-length", b"%d" % length))
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    def _own_headers(self, *, expects_hold: bool = False) -> list[Header]:
        if self._context is None:
            return [response_headers.warning(_NOT_RECORDED)] if self._skips_recording else []
        # A stream's head goes out before it is spooled, so it goes by what became of others.
        is_held = self._context.is_held or (expects_hold and self._outbox.held > 0)
        return response_headers.of(self._context, self._head[0], is_held=is_held)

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


def _require_relayable(path: str, document: dict[str, Any]) -> None:
    """Refuse what would reach the engine's own controls, and so mount without a receipt."""
    if ".." in path.split("/") or path.startswith(wire.DESCRIPTION_ROUTE):
        raise NotFound("The gateway relays only OpenAI's routes under /v1/.")
    arguments = document.get(wire.REQUEST_FIELD)
    if isinstance(arguments, dict) and wire.KEY in arguments:
        raise InvalidInput(
            f"{wire.REQUEST_FIELD}.{wire.KEY} would mount without a receipt. Leave it out, and "
            "send X-Manifold-Mount."
        )


async def _events_by_chunk(response: httpx.Response) -> AsyncIterator[list[Event]]:
    reader = EventReader()
    async for chunk in response.aiter_bytes():
        yield list(reader.feed(chunk))
    yield list(reader.close())
