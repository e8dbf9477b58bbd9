"""Who may reach a server, and how much they may send. Every HTTP face sits behind these."""

import functools
import hmac
import ipaddress
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from manifold.api.serving import intake
from manifold.api.serving.replies import refusal
from manifold.schemas import limits
from manifold.schemas.errors import Forbidden, ManifoldError, Unauthorized

_OPEN_PATHS = {"/healthz", "/docs", "/openapi.json"}
_PORT = re.compile(r":\d*$")


@dataclass(frozen=True)
class Keys:
    write: str | None = field(default=None, repr=False)
    read: str | None = field(default=None, repr=False)

    def __bool__(self) -> bool:
        return bool(self.write or self.read)


@functools.lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guards:
    def __init__(
        self,
        app: ASGIApp,
        keys: Keys,
        reading_posts: Collection[str],
        uploads: Collection[str],
        static: Collection[str] = (),
    ) -> None:
        """`reading_posts` are POST paths that change nothing; `uploads` may carry large bodies.

        `static` are the paths of files that hold nothing of the store, and so need no key.
        """
        self._app = app
        self._keys = keys
        self._reading_posts = reading_posts
        self._uploads = uploads
        self._open_paths = {*_OPEN_PATHS, *static}
        self._room = intake.Room()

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
            intake.require_size(size, limit)
        except ManifoldError as error:
            return await refusal(error)(scope, receive, send)
        if not size and "transfer-encoding" not in headers:
            return await self._app(scope, receive, send)
        is_json = not (is_upload or headers.get("content-type", "").startswith("multipart/"))
        async with intake.limited(receive, self._room, size, limit, is_json=is_json) as limited:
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
                "takes it as `api_key`, and `manifold mcp` from MANIFOLD_API_KEY."
            )
        if not (may_write or scope["method"] == "GET" or scope["path"] in self._reading_posts):
            raise Forbidden("That key may only read. Use the server's write key.")


def _require_local_caller(headers: Headers) -> None:
    """A web page can aim a browser at loopback, directly or by rebinding its own host name."""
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
