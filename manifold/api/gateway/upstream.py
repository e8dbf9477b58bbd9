"""The engine as the gateway sees it: its lock, what it serves, and a connection that streams."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio
import httpx
from anyio.to_thread import run_sync
from starlette.requests import Request

from manifold.api.gateway.headers import PREFIX
from manifold.engines.protocol import ModelCard
from manifold.engines.vllm import lock
from manifold.engines.vllm.engine import VllmEngine
from manifold.engines.vllm.mounts import foreign_source
from manifold.errors import ManifoldError

_log = logging.getLogger("manifold")
_LOOK_SECONDS = 2.0
_ONE_HOP = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"),
    *("host", "content-length", "accept-encoding", "proxy-authorization"),
}
_OUR_OWN = {"date", "server", "content-encoding"}


@dataclass(frozen=True, slots=True)
class EngineStatus:
    """What the engine last said of itself, so that a plain request need not ask."""

    cards: dict[str, ModelCard]
    gives_tokens: bool
    foreign_mount: str | None

    def card(self, served_name: object) -> ModelCard:
        """A name that the engine does not list is left for the engine to refuse."""
        return self.cards.get(str(served_name)) or next(iter(self.cards.values()))


class Upstream:
    def __init__(self, engine: VllmEngine, *, keeps_clients_key: bool) -> None:
        self.engine = engine
        self.custody = engine._custody
        self.routes = engine._routes
        self._dropped = _ONE_HOP | ({"authorization"} if keeps_clients_key else set())
        self._passes_keys = not keeps_clients_key and not self.routes.headers
        self._sighting: EngineStatus | None = None
        limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
        self._transport = httpx.AsyncHTTPTransport(limits=limits, trust_env=False)

    async def close(self) -> None:
        await self._transport.aclose()

    @asynccontextmanager
    async def turn(self, request: Request | None, *, alone: bool) -> AsyncIterator[None]:
        """The engine, with no mount of ours left on it."""
        ticket = self.engine._ticket(alone=alone)
        try:
            while not ticket.is_admitted():
                await anyio.sleep(lock.POLL_SECONDS)
            # Only now, so that a wrong key cannot take the place of one that must still unmount.
            if self._passes_keys and request and (key := request.headers.get("authorization")):
                self.routes.borrow_key(key)
            if self.custody.is_owed():
                await run_sync(self.custody.undo)
            yield
        finally:
            ticket.release()

    async def sighting(self, served_name: object, *, fresh: bool) -> EngineStatus:
        """Needs a turn. The engine may have been restarted with another model since the last."""
        seen = self._sighting
        if fresh or seen is None or (served_name and str(served_name) not in seen.cards):
            return await run_sync(self._look)
        return seen

    async def keep_watch(self) -> None:
        """Clear a mount that could not be cleared at the time, and notice someone else's."""
        while True:
            try:
                async with self.turn(None, alone=False):
                    await run_sync(self._look)
            except ManifoldError:
                self._sighting = None
            await anyio.sleep(_LOOK_SECONDS)

    async def send(self, request: Request, body: bytes) -> httpx.Response:
        """The reply's body is still to be read, and the reply to be closed."""
        headers = httpx.Headers(
            [
                (name, value)
                for name, value in request.headers.raw
                if name.decode("latin-1") not in self._dropped
                and not name.startswith(PREFIX.encode())
            ]
        )
        headers.pop("origin", None)
        headers.update(self.routes.headers)
        target = (request.scope.get("raw_path") or request.url.path.encode()).decode("latin-1")
        outgoing = httpx.Request(
            request.method,
            httpx.URL(self.routes.url + target, query=request.scope["query_string"] or None),
            headers=headers,
            content=body,
            extensions={"timeout": self.routes.timeout.as_dict()},
        )
        response = await self._transport.handle_async_request(outgoing)
        response.request = outgoing
        return response

    def _look(self) -> EngineStatus:
        served = self.routes.models()
        mounted = foreign_source(self.routes.injection_status())
        if mounted and not (self._sighting and self._sighting.foreign_mount):
            _log.warning("%s", foreign_mount_warning(mounted))
        cards = {each.name: self.engine._card(each) for each in served}
        self._sighting = EngineStatus(cards, self.routes.gives_tokens(), mounted)
        return self._sighting


def foreign_mount_warning(source: str) -> str:
    return (
        f"The engine has {source!r} mounted, with no receipt, so no reply counts as a root. Run "
        "`manifold engine reset`."
    )


def relayed_headers(response: httpx.Response) -> list[tuple[bytes, bytes]]:
    dropped = _ONE_HOP | _OUR_OWN
    return [(n, v) for n, v in response.headers.raw if n.decode("latin-1").lower() not in dropped]
