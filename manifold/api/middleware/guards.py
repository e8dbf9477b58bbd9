"""Access control and request size limits, which stand before every route of every server."""

import asyncio
import functools
import hmac
import ipaddress
import os
import re
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from manifold import limits
from manifold.api.middleware.responses import error_response
from manifold.codecs import json_limits
from manifold.errors import Forbidden, InvalidInput, ManifoldError, TooLarge, Unauthorized

_OPEN_PATHS = {"/healthz", "/openapi.json"}
_PORT = re.compile(r":\d*$")
_SMALL_BODY_BYTES = 2**18  # Bodies up to this size, such as a search's, never wait behind uploads.


@dataclass(frozen=True)
class ApiKeys:
    """A server's bearer keys. False if it has neither."""

    write: str | None = field(default=None, repr=False)
    read: str | None = field(default=None, repr=False)

    def __bool__(self) -> bool:
        return bool(self.write or self.read)


class GuardMiddleware:
    """Refuse callers that may not use the server, and bodies over its limits.

    With keys, a request needs one, and the read key may only read. Without keys, only local callers
    are answered.

    Args:
        app: The application to guard.
        keys: The server's keys.
        reading_posts: POST paths that change nothing, which the read key may call.
        uploads: Paths that may carry large bodies.
        static: Paths of files that hold nothing of the store, and so need no key.
    """

    def __init__(
        self,
        app: ASGIApp,
        keys: ApiKeys,
        reading_posts: Collection[str],
        uploads: Collection[str],
        static: Collection[str] = (),
    ) -> None:
        self._app = app
        self._keys = keys
        self._reading_posts = reading_posts
        self._uploads = uploads
        self._open_paths = {*_OPEN_PATHS, *static}
        self._budget = _BodyBudget()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        is_upload = scope["path"] in self._uploads
        limit = limits.BODY_BYTES if is_upload else limits.JSON_BODY_BYTES
        size = int(headers.get("content-length", 0))
        try:
            if not self._keys:
                _require_local_caller(headers)
            elif scope["path"] not in self._open_paths:
                self._require_key(headers, scope)
            _require_size(size, limit)
        except ManifoldError as error:
            return await error_response(error)(scope, receive, send)
        if not size and "transfer-encoding" not in headers:
            return await self._app(scope, receive, send)
        is_json = not (is_upload or headers.get("content-type", "").startswith("multipart/"))
        async with _limited_receive(receive, self._budget, size, limit, is_json=is_json) as limited:
            return await self._app(scope, limited, send)

    def _require_key(self, headers: Headers, scope: Scope) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        may_write, may_read = (
            scheme.lower() == "bearer"
            and bool(key)
            and hmac.compare_digest(given.strip().encode("latin-1"), os.fsencode(key or ""))
            for key in (self._keys.write, self._keys.read)
        )
        if not (may_write or may_read):
            raise Unauthorized(
                "This server wants a key. Send `Authorization: Bearer <key>`. `manifold.connect` "
                "takes it as `api_key`, and the `manifold` command from MANIFOLD_API_KEY."
            )
        if not (may_write or scope["method"] == "GET" or scope["path"] in self._reading_posts):
            raise Forbidden("That key may only read. Use the server's write key.")


@functools.lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    """Return whether a host name or address means this machine."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _require_local_caller(headers: Headers) -> None:
    """Refuse a request for another host name, or one that another web page made.

    A web page can aim a browser at loopback, directly or by rebinding its own host name.
    """
    host = headers.get("host", "localhost")
    if not is_loopback(_PORT.sub("", host)):
        raise Forbidden(
            "A server without a key answers only to localhost. Use that name, or start the "
            "server with MANIFOLD_API_KEY set."
        )
    # An image or a script comes without Origin. Following a link is the user's own doing.
    is_embedded = (
        headers.get("sec-fetch-site") in ("cross-site", "same-site")
        and headers.get("sec-fetch-dest") != "document"
    )
    if is_embedded or headers.get("origin", f"http://{host}") != f"http://{host}":
        raise Forbidden(
            "A server without a key does not answer other web pages. Start it with "
            "MANIFOLD_API_KEY set."
        )


def _require_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"The body is over this route's limit of {limit:,} bytes. Send it in parts.")


class _BodyBudget:
    """Limits the bytes that large bodies hold at once. The others wait, unread and in order."""

    def __init__(self) -> None:
        self._free = limits.BODIES_BYTES
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    async def acquire(self, size: int) -> None:
        async with self._queue:
            while self._free < size:
                self._freed.clear()
                await self._freed.wait()
            self._free -= size

    def release(self, size: int) -> None:
        self._free += size
        self._freed.set()


@asynccontextmanager
async def _limited_receive(
    receive: Receive, budget: _BodyBudget, announced: int, limit: int, *, is_json: bool
) -> AsyncIterator[Receive]:
    """Wrap `receive` to enforce the limits on one body, and to charge a large one to the budget.

    `announced` is the Content-Length. A chunked body has none, so it is charged `limit` and counted
    as it comes.
    """
    received = held = 0
    is_complete = False
    text = bytearray()

    async def limited_receive() -> Message:
        nonlocal received, held, is_complete
        if is_complete:
            return await receive()  # The caller is only listening for a disconnect.
        if not held and max(announced, received) > _SMALL_BODY_BYTES:
            await budget.acquire(announced or limit)
            held = announced or limit
        message = await (_receive_with_timeout(receive) if held else receive())
        received += len(part := message.get("body", b""))
        _require_size(received, limit)
        is_complete = not message.get("more_body")
        if is_json:
            text.extend(part)
            if is_complete:
                json_limits.require_within_limits(text, "The body")
                text.clear()
        return message

    try:
        yield limited_receive
    finally:
        if held:
            budget.release(held)


async def _receive_with_timeout(receive: Receive) -> Message:
    """Receive a message or give up, so that a silent caller cannot keep its share of the budget."""
    try:
        async with asyncio.timeout(limits.STALL_SECONDS):
            return await receive()
    except TimeoutError:
        raise InvalidInput(
            f"The body stopped coming for {limits.STALL_SECONDS} seconds. Send it again."
        ) from None
