"""The engine server's side of the per-request protocol: a request's job, and its result."""

import time
from collections.abc import Sequence
from dataclasses import replace

from fastapi import APIRouter, Response

from manifold import limits
from manifold.api.engine_server.protocol import Json
from manifold.codecs import wire
from manifold.engines.protocol import Completion, Job, Write
from manifold.errors import NotFound

_HOLD_SECONDS = 60


def with_request(job: Job, request: wire.Request) -> Job:
    """Give a job the captures and mounts that its request carries."""
    writes = [
        Write(
            mount.rows,
            mount.layer,
            mount.mode,
            tuple(mount.positions) if isinstance(mount.positions, list) else mount.positions,
            mount.alpha,
            mount.follows,
        )
        for mount in request.mounts
    ]
    return replace(job, writes=writes, raw_captures=request.captures)


def result_of(request: wire.Request, completions: Sequence[Completion]) -> wire.Result:
    choices = [
        wire.ChoiceResult(
            index=index,
            prompt_tokens=len(done.prompt_token_ids or ()),
            sampled=done.sampled or 0,
            captures=done.raw_captures,
            counts=[count.applied or 0 for count in done.counts],
            warnings=done.warnings,
        )
        for index, done in enumerate(completions)
    ]
    return wire.Result(token=request.token, choices=choices)


def result_field(result: wire.Result) -> Json:
    """Return the field that carries a result in a reply."""
    return {wire.RESULT_FIELD: {wire.KEY: result.model_dump(mode="json")}}


class HeldResults:
    """The results of streams, until their clients fetch them. Use it only on the event loop."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[float, str]] = {}
        """By token, oldest first: when each expires, and its JSON."""
        self._bytes = 0

    def put(self, result: wire.Result) -> None:
        self._remove(result.token)
        self._expire()
        content = result.model_dump_json()
        self._held[result.token] = time.monotonic() + _HOLD_SECONDS, content
        self._bytes += len(content)

    def take(self, token: str) -> str:
        """Return a result's JSON, and forget it."""
        content = self._remove(token)
        self._expire()
        if content is None:
            raise NotFound(
                f"No result has that token. Fetch it once, within {_HOLD_SECONDS} seconds of the "
                "stream's end."
            )
        return content

    def _remove(self, token: str) -> str | None:
        expiry, content = self._held.pop(token, (0, ""))
        self._bytes -= len(content)
        return content if expiry > time.monotonic() else None

    def _expire(self) -> None:
        """Drop the results that are too old, and the oldest of too many."""
        while self._held:
            token, (expiry, _) = next(iter(self._held.items()))
            if expiry > time.monotonic() and self._bytes <= limits.BODIES_BYTES:
                return
            self._remove(token)


def router(description: wire.Description, results: HeldResults) -> APIRouter:
    """Return the protocol's two routes."""
    routes = APIRouter(tags=["per-request"])

    @routes.get(wire.DESCRIPTION_ROUTE)
    async def describe() -> wire.Description:
        """Describe the model, for a client that sends captures and mounts in its requests."""
        return description

    @routes.get(wire.RESULT_ROUTE, response_class=Response)
    async def fetch_result(token: str) -> Response:
        """Give the rows and counts of a stream that has ended, once."""
        return Response(results.take(token), media_type="application/json")

    return routes
