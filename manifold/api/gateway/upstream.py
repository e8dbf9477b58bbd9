"""The gateway's async access to the engine: its lock, its cached status, and streamed replies."""

import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import anyio
import httpx
from anyio.to_thread import run_sync
from starlette.requests import Request

from manifold.api.gateway.headers import PREFIX
from manifold.engines.protocol import ModelCard
from manifold.engines.vllm.client import Json
from manifold.engines.vllm.engine import VllmEngine
from manifold.engines.vllm.lock import POLL_SECONDS
from manifold.engines.vllm.mounts import foreign_mount
from manifold.errors import ManifoldError

_log = logging.getLogger("manifold")
_WATCH_SECONDS = 2.0
_MOUNT_SECONDS = 0.025
_HOP_BY_HOP = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"),
    *("host", "content-length", "accept-encoding", "proxy-authorization"),
}
_SET_BY_GATEWAY = {"date", "server", "content-encoding"}


@dataclass(frozen=True, slots=True)
class EngineStatus:
    """What the engine last reported. It is cached, so that a plain request need not ask."""

    cards: dict[str, ModelCard]
    """By served name."""
    returns_token_ids: bool
    foreign_mount: str | None
    """The source of a mount that Manifold did not make."""
    reports_mounts: bool
    """False without dev mode, where nobody can change the mount either."""

    def card(self, served_name: object) -> ModelCard:
        """Return the named model's card. For a name that the engine will refuse, any will do."""
        return self.cards.get(str(served_name)) or next(iter(self.cards.values()))


class Upstream:
    """The engine behind the gateway.

    A client's `Authorization` is passed on only if the gateway has no keys of its own, and none
    for the engine.
    """

    def __init__(self, engine: VllmEngine, *, has_own_keys: bool) -> None:
        self.engine = engine
        self._client = engine.client
        self._dropped = _HOP_BY_HOP | ({"authorization"} if has_own_keys else set())
        self._forwards_keys = not has_own_keys and not self._client.headers
        self._status: EngineStatus | None = None
        self._foreign_mount: str | None = None
        self._injection: Json | None = None
        self._asked = 0.0
        """When the question was sent that `_injection` answers."""
        self._asking = anyio.Lock()
        limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
        self._transport = httpx.AsyncHTTPTransport(limits=limits, trust_env=False)

    async def close(self) -> None:
        await self._transport.aclose()

    @asynccontextmanager
    async def locked(self, request: Request | None, *, exclusive: bool) -> AsyncIterator[None]:
        """Hold the engine's lock, after undoing any change that an earlier holder left."""
        lock = self.engine.lock(exclusive=exclusive)
        try:
            while not lock.try_acquire():
                await anyio.sleep(POLL_SECONDS)
            # Only under the lock, so that a wrong key cannot replace one that must still unmount.
            if self._forwards_keys and request and (key := request.headers.get("authorization")):
                self._client.use_authorization(key)
            if self.engine.undo_log.is_pending():
                await run_sync(self.engine.undo_log.undo)
            yield
        finally:
            lock.release()

    async def status(self, served_name: object, *, fresh: bool) -> EngineStatus:
        """Return the engine's models and mount. The caller must hold the engine's lock.

        They are fetched again if `fresh` is set or `served_name` is unknown, since the engine may
        have been restarted with another model.
        """
        cached = self._status
        if fresh or cached is None or (served_name and str(served_name) not in cached.cards):
            return await run_sync(self._fetch_status)
        return cached

    async def injection_status(self, *, fresh: bool) -> Json | None:
        """Ask the engine for its mount, or return None if it does not answer.

        A `fresh` answer is to a question that was sent after this call began, and any other may be
        a moment older. Callers share answers, so a busy engine has one question at a time. The
        caller must hold the engine's lock.
        """
        oldest = time.monotonic() - (0 if fresh else _MOUNT_SECONDS)
        if self._asked > oldest:
            return self._injection
        async with self._asking:
            if self._asked <= oldest:
                asked, answer = time.monotonic(), None
                with suppress(ManifoldError):
                    self._note_mount(answer := await run_sync(self._client.injection_status))
                self._asked, self._injection = asked, answer
            return self._injection

    async def watch(self) -> None:
        """Keep refreshing the status, to notice someone else's mount and retry a failed undo."""
        while True:
            try:
                async with self.locked(None, exclusive=False):
                    await run_sync(self._fetch_status)
            except ManifoldError:
                self._status = None
            await anyio.sleep(_WATCH_SECONDS)

    async def send(self, request: Request, body: bytes) -> httpx.Response:
        """Forward a request. The caller must read the response's body, and close it."""
        headers = httpx.Headers(
            [
                (name, value)
                for name, value in request.headers.raw
                if name.decode("latin-1") not in self._dropped
                and not name.startswith(PREFIX.encode())
            ]
        )
        headers.pop("origin", None)
        headers.update(self._client.headers)
        target = (request.scope.get("raw_path") or request.url.path.encode()).decode("latin-1")
        outgoing = httpx.Request(
            request.method,
            httpx.URL(self._client.url + target, query=request.scope["query_string"] or None),
            headers=headers,
            content=body,
            extensions={"timeout": self._client.timeout.as_dict()},
        )
        response = await self._transport.handle_async_request(outgoing)
        response.request = outgoing
        return response

    def _fetch_status(self) -> EngineStatus:
        served = self._client.models()
        mounted = self._note_mount(injection := self._client.injection_status())
        cards = {each.name: self._client.model_card(each) for each in served}
        self._status = EngineStatus(
            cards, self._client.returns_token_ids(), mounted, bool(injection)
        )
        return self._status

    def _note_mount(self, injection: Json) -> str | None:
        mounted = foreign_mount(injection)
        if mounted and not self._foreign_mount:
            _log.warning("%s", foreign_mount_warning(mounted))
        self._foreign_mount = mounted
        return mounted


def foreign_mount_warning(source: str) -> str:
    return (
        f"The engine has {source!r} mounted, with no receipt, so no reply counts as a root. Run "
        "`manifold engine reset`."
    )


def relayed_headers(response: httpx.Response) -> list[tuple[bytes, bytes]]:
    """Return the engine's response headers that go on to the client."""
    dropped = _HOP_BY_HOP | _SET_BY_GATEWAY
    return [(n, v) for n, v in response.headers.raw if n.decode("latin-1").lower() not in dropped]
