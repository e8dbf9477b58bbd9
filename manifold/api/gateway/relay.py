"""Relaying one request: lock, mount, forward, count, unmount, record, in that order.

The last three happen whatever becomes of the engine or the client, and before the client sees the
end of its reply, so that its next request finds the engine clean and the exchange queued.
"""

import json
import re
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

import anyio
import httpx
from anyio.to_thread import run_sync
from starlette.requests import ClientDisconnect, Request
from starlette.types import Send

from manifold.api.gateway import headers, mounts
from manifold.api.gateway.mounts import RequestMount
from manifold.api.gateway.outbox import Outbox
from manifold.api.gateway.request_context import RequestContext
from manifold.api.gateway.request_ids import ClientRequestIds
from manifold.api.gateway.upstream import Upstream, foreign_mount_warning, relayed_headers
from manifold.errors import InvalidInput, ManifoldError, NotFound, Unverified
from manifold.schemas.responses import ErrorResponse
from manifold.store import Store

_RECORDED = {"/v1/chat/completions": True, "/v1/completions": False}
_EVENT_END = re.compile(rb"\r?\n\r?\n")
_DONE = b"[DONE]"


class Relay:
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
        self._passage: RequestContext | None = None
        self._proof: RequestMount | None = None
        self._head: tuple[int, list[tuple[bytes, bytes]]] = (200, [])
        self._is_streaming = False

    async def run(self) -> None:
        try:
            body = await self._request.body()
        except ClientDisconnect:
            return
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._cancel_on_hang_up, tasks.cancel_scope)
            try:
                last_bytes = await self._exchange(body)
            except ManifoldError as error:
                last_bytes = self._refusal(error)
            if not self._is_streaming:
                await self._start(len(last_bytes))
            await self._send({"type": "http.response.body", "body": last_bytes})
            tasks.cancel_scope.cancel()

    async def _cancel_on_hang_up(self, scope: anyio.CancelScope) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        scope.cancel()

    async def _exchange(self, body: bytes) -> bytes:
        """Returns what is still to be sent: a whole reply, or the end of a stream."""
        path, asked = self._request.scope["path"], headers.parse_options(self._request.headers.raw)
        if ".." in path.split("/"):
            raise NotFound("The gateway relays only what is under /v1/.")
        document = _parsed(body) if self._request.method == "POST" and path in _RECORDED else None
        if document is None and asked.wants_mount and self._request.method == "POST":
            raise InvalidInput(f"Only a JSON request to {' or '.join(_RECORDED)} can be mounted.")
        if document is None:
            async with self._upstream.turn(self._request, alone=False):
                return await self._forward(body)

        async with self._upstream.turn(self._request, alone=False):
            model = document.get("model")
            seen = await self._upstream.sighting(model, fresh=asked.wants_mount)
        passage = self._passage = RequestContext(document, _RECORDED[path], asked, seen.card(model))
        if seen.gives_tokens and "return_token_ids" not in document:
            passage.hides_tokens = True
            body = json.dumps(document | {"return_token_ids": True}).encode()
        if asked.name or asked.parent or asked.wants_mount:
            prepared = await run_sync(mounts.plan, self._store, self._outbox, passage)
            self._proof = RequestMount(self._upstream, prepared) if prepared else None
        if seen.foreign_mount and not self._proof:
            passage.tainted = True
            passage.warnings.append(foreign_mount_warning(seen.foreign_mount))
        async with (
            self._ids.claim(passage, self._request.headers.get("x-request-id")),
            self._upstream.turn(self._request, alone=self._proof is not None),
        ):
            return await self._forward_and_record(passage, body)

    async def _forward_and_record(self, passage: RequestContext, body: bytes) -> bytes:
        proof, failure = self._proof, "The client hung up."
        try:
            if proof:
                await run_sync(proof.mount)
            passage.is_unanswered = True
            last_bytes = await self._forward(body)
            passage.is_unanswered = False
            failure = f"The engine answered {self._head[0]}, and did not finish."
        except ManifoldError as error:
            failure = str(error)
            raise
        finally:
            with anyio.CancelScope(shield=True):
                try:
                    if proof:
                        await run_sync(proof.conclude, passage, failure)
                finally:
                    self._outbox.put(passage.recording, passage.chosen_id)
        if proof and self._head[0] == 200:
            await run_sync(proof.require_verified, passage)
        return last_bytes

    async def _forward(self, body: bytes) -> bytes:
        try:
            response = await self._upstream.send(self._request, body)
            try:
                self._head = response.status_code, relayed_headers(response)
                if response.headers.get("content-type", "").startswith("text/event-stream"):
                    return await self._stream(response)
                content = await response.aread()
                return (
                    self._passage.heard(content)
                    if self._passage and response.is_success
                    else content
                )
            finally:
                with anyio.CancelScope(shield=True):
                    await response.aclose()  # Which is what tells the engine to stop.
        except httpx.HTTPError as error:
            raise self._upstream.routes.unreachable(error) from error

    async def _stream(self, response: httpx.Response) -> bytes:
        """Everything goes out as it comes, but for the closing event."""
        self._is_streaming = True
        await self._start(None)
        closing = b""
        async for event in _events(response):
            field, _, data = event.strip().partition(b":")
            if field == b"data" and data.strip() == _DONE:
                closing = event
                continue
            if field == b"data" and self._passage and (shown := self._passage.heard(data)) != data:
                event = b"data: " + shown + b"\n\n"
            await self._send({"type": "http.response.body", "body": event, "more_body": True})
        return closing

    async def _start(self, length: int | None) -> None:
        status, headers = self._head
        told: list[tuple[str, object]] = [] if length is None else [("content-length", length)]
        if self._proof and self._proof.was_tried:
            told += self._proof.headers()
        if self._passage:
            told += [("x-manifold-warning", warning) for warning in self._passage.warnings]
        encoded = [(name.encode(), _header_text(value)) for name, value in told]
        await self._send(
            {"type": "http.response.start", "status": status, "headers": headers + encoded}
        )

    def _refusal(self, error: ManifoldError) -> bytes:
        document = ErrorResponse.of(error).model_dump()
        if isinstance(error, Unverified) and self._passage and not self._is_streaming:
            choices = self._passage.reply.choices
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


def _parsed(body: bytes) -> dict[str, Any] | None:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


async def _events(response: httpx.Response) -> AsyncIterator[bytes]:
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
