"""The gateway's async access to the engine: what kind it is, its lock, and streamed replies.

Only the patched vLLM is polled. Any other engine is asked what it is again when something suggests
a restart: a failure, an unknown model, or a reply that does not fit its kind.
"""

import logging
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

import anyio
import httpx
from anyio.to_thread import run_sync
from starlette.requests import Request

from manifold import limits
from manifold.api.gateway.headers import PREFIX
from manifold.codecs import wire
from manifold.engines.protocol import ModelCard
from manifold.engines.vllm.client import Json, ServedModel
from manifold.engines.vllm.engine import Server, VllmEngine
from manifold.engines.vllm.lock import POLL_SECONDS
from manifold.engines.vllm.mounts import foreign_mount
from manifold.engines.vllm.patched import PatchedServer
from manifold.engines.vllm.per_request import PerRequestServer
from manifold.engines.vllm.plain import NO_STATES_WARNING, PlainServer
from manifold.errors import InvalidInput, ManifoldError, Unauthorized
from manifold.schemas import names

_log = logging.getLogger("manifold")
_WATCH_SECONDS = 2.0
_MOUNT_SECONDS = 0.025
_RESTART_SECONDS = 2.0
"""No engine restarts faster, so one that was heard from since is still the same."""
_UNLISTED_NAMES = 1_000
_DOWN = (502, 503)
_HOP_BY_HOP = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"),
    *("host", "content-length", "accept-encoding", "proxy-authorization"),
}
_SET_BY_GATEWAY = {"date", "server", "content-encoding", wire.HEADER}
_RESTARTED_WARNING = "This reply has no State, as the engine was restarted. The next ones have."


@dataclass(frozen=True, slots=True)
class EngineStatus:
    """What the engine last reported. It is cached, so that a plain request need not ask."""

    server: Server
    cards: dict[str, ModelCard]
    """By served name. Only a plain server may list none."""
    returns_token_ids: bool = False
    foreign_mount: str | None = None
    """The source of a mount that Manifold did not make."""
    reports_mounts: bool = False
    """False without dev mode, where nobody can change the mount either."""
    is_guess: bool = False
    """The server would not say what it is. It counts as plain once it answers a request."""

    def card(self, served_name: object) -> ModelCard:
        """Return the named model's card. For a name that the engine will refuse, any will do."""
        if card := self.cards.get(str(served_name)):
            return card
        if self.cards and not (served_name and isinstance(self.server, PlainServer)):
            return next(iter(self.cards.values()))
        # A hosted server takes names that it does not list, such as aliases and fine-tunes.
        model = "unnamed"
        with suppress(InvalidInput):
            model = names.model_string(served_name)
        return self.server.card(ServedModel(model, model, model))


class Upstream:
    """The engine behind the gateway.

    A client's `Authorization` is passed on only if the gateway has no keys of its own, and none
    for the engine.

    Attributes:
        captures: The patched vLLM's folder, if one was given.
    """

    def __init__(self, engine: VllmEngine, *, has_own_keys: bool) -> None:
        self.engine = engine
        self.captures = None
        with suppress(InvalidInput):
            self.captures = engine.captures
        self._client = engine.client
        self._dropped = _HOP_BY_HOP | {"origin"} | ({"authorization"} if has_own_keys else set())
        self._forwards_keys = not has_own_keys and not self._client.headers
        self._status: EngineStatus | None = None
        self._kind: type[Server] | None = None
        """That of the last status, even if that is forgotten."""
        self._unsaid: list[str] = []
        """Warnings for the next successful reply."""
        self._heard = 0.0
        self._unlisted: set[str] = set()
        """The models that a plain server has been asked about in vain."""
        self._foreign_mount: str | None = None
        self._injection: Json | None = None
        self._asked = 0.0
        """When the question was sent that `_injection` answers."""
        self._asking = anyio.Lock()
        pool = httpx.Limits(max_connections=None, keepalive_expiry=2)
        self._transport = httpx.AsyncHTTPTransport(limits=pool, trust_env=False)

    async def close(self) -> None:
        await self._transport.aclose()

    # What the engine is

    async def status(self, request: Request, served_name: object, *, fresh: bool) -> EngineStatus:
        """Return the engine's kind, models and mount, asking it only if `fresh` or in doubt."""
        if self._status and not fresh and self._is_current(self._status, str(served_name or "")):
            return self._status
        async with self.locked(request, exclusive=False):
            status = await run_sync(self._fetch_status)
        if str(served_name) not in status.cards:
            if len(self._unlisted) >= _UNLISTED_NAMES:
                self._unlisted.clear()
            self._unlisted.add(str(served_name)[: limits.LABEL_LENGTH])
        return status

    def note_success(self, status: EngineStatus, response: httpx.Response) -> list[str]:
        """Learn from the head of a successful completion, and return warnings for its client."""
        if isinstance(status.server, PlainServer) and wire.HEADER in response.headers:
            self.forget()
            return [_RESTARTED_WARNING]
        self._heard = time.monotonic()
        if status.is_guess:
            self._keep(replace(status, is_guess=False))
        unsaid, self._unsaid = self._unsaid, []
        return unsaid

    def forget(self) -> None:
        """Have the next request ask the engine what it is."""
        self._status = None

    async def watch(self) -> None:
        """Ask the engine what it is, and keep asking the patched vLLM.

        That notices someone else's mount, and retries a failed undo.
        """
        while True:
            if self._status is None or isinstance(self._status.server, PatchedServer):
                try:
                    async with self.locked(None, exclusive=False):
                        await run_sync(self._fetch_status)
                except ManifoldError:
                    self.forget()
            if self.captures is None:
                return
            await anyio.sleep(_WATCH_SECONDS)

    def _is_current(self, status: EngineStatus, served_name: str) -> bool:
        is_listed = not served_name or served_name in status.cards
        if isinstance(status.server, PlainServer):
            return is_listed or served_name in self._unlisted
        if isinstance(status.server, PerRequestServer):  # Rows must never reach another model.
            return is_listed and time.monotonic() - self._heard < _RESTART_SECONDS
        return is_listed

    def _fetch_status(self) -> EngineStatus:
        client = self._client
        try:
            server = self.engine.detect()
        except Unauthorized:
            if self.captures:
                raise
            # Some hosts answer so for a route that they lack, or take their key in another header.
            return EngineStatus(PlainServer(client), {}, is_guess=True)
        try:
            served = client.models()
        except ManifoldError:
            if not isinstance(server, PlainServer):
                raise
            served = []
        injection = client.injection_status() if isinstance(server, PatchedServer) else {}
        status = EngineStatus(
            server,
            {each.name: server.card(each) for each in served},
            client.returns_token_ids(fresh=type(server) is not self._kind),
            self._note_mount(injection),
            bool(injection),
        )
        self._keep(status)
        return status

    def _keep(self, status: EngineStatus) -> None:
        if type(status.server) is not self._kind:
            self._unsaid = [] if status.server.capabilities.states else [NO_STATES_WARNING]
            for warning in self._unsaid:
                _log.warning("%s", warning)
        self._status, self._kind, self._heard = status, type(status.server), time.monotonic()

    # The patched vLLM's lock and mount

    @asynccontextmanager
    async def locked(self, request: Request | None, *, exclusive: bool) -> AsyncIterator[None]:
        """Hold the engine's lock if it has one, after undoing what an earlier holder left."""
        if self.captures is None:
            self._use_key_of(request)
            yield
            return
        lock = self.engine.lock(exclusive=exclusive)
        try:
            while not lock.try_acquire():
                await anyio.sleep(POLL_SECONDS)
            # Only under the lock, so that a wrong key cannot replace one that must still unmount.
            self._use_key_of(request)
            if self.engine.undo_log.is_pending():
                await run_sync(self.engine.undo_log.undo)
            yield
        finally:
            lock.release()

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

    def _note_mount(self, injection: Json) -> str | None:
        mounted = foreign_mount(injection)
        if mounted and not self._foreign_mount:
            _log.warning("%s", foreign_mount_warning(mounted))
        self._foreign_mount = mounted
        return mounted

    def _use_key_of(self, request: Request | None) -> None:
        if self._forwards_keys and request and (key := request.headers.get("authorization")):
            self._client.use_authorization(key)

    # Requests

    @asynccontextmanager
    async def send(
        self, request: Request, body: bytes, headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[httpx.Response]:
        """Forward a request with some more headers, and yield the response, with its body unread.

        Raises Unavailable if the engine fails to answer, also while the body is read.
        """
        target = (request.scope.get("raw_path") or request.url.path.encode()).decode("latin-1")
        url = httpx.URL(self._client.url + target, query=request.scope["query_string"] or None)
        outgoing = self._outgoing(request, request.method, url, body)
        outgoing.headers.update(headers)
        try:
            async with self._exchange(outgoing) as response:
                if response.status_code in _DOWN:
                    self.forget()
                yield response
        except httpx.HTTPError as error:
            self.forget()
            raise self._client.unreachable(error) from error

    async def fetch(self, request: Request, path: str) -> bytes | None:
        """Get something from the engine on a client's behalf, or return None if that fails."""
        outgoing = self._outgoing(request, "GET", httpx.URL(self._client.url + path), b"")
        with suppress(httpx.HTTPError):
            async with self._exchange(outgoing) as response:
                content = await response.aread()
                return content if response.is_success else None
        return None

    def _outgoing(
        self, request: Request, method: str, url: httpx.URL, body: bytes
    ) -> httpx.Request:
        headers = httpx.Headers(
            [
                (name, value)
                for name, value in request.headers.raw
                if name.decode("latin-1") not in self._dropped
                and not name.startswith(PREFIX.encode())
            ]
        )
        headers.update(self._client.headers)
        timeout = {"timeout": self._client.timeout.as_dict()}
        return httpx.Request(method, url, headers=headers, content=body, extensions=timeout)

    @asynccontextmanager
    async def _exchange(self, outgoing: httpx.Request) -> AsyncIterator[httpx.Response]:
        response = await self._transport.handle_async_request(outgoing)
        response.request = outgoing
        try:
            yield response
        finally:
            with anyio.CancelScope(shield=True):
                await response.aclose()  # This is what tells the engine to stop.


def foreign_mount_warning(source: str) -> str:
    return (
        f"The engine has {source!r} mounted, with no receipt, so no reply counts as a root. Run "
        "`manifold engine reset`."
    )


def relayed_headers(response: httpx.Response) -> list[tuple[bytes, bytes]]:
    """Return the engine's response headers that go on to the client."""
    dropped = _HOP_BY_HOP | _SET_BY_GATEWAY
    return [(n, v) for n, v in response.headers.raw if n.decode("latin-1").lower() not in dropped]
