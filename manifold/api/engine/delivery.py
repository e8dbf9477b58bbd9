"""Sending a reply, whole or as server-sent events, for as long as the client listens."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Sequence

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from manifold.api.engine.bodies import Generation
from manifold.api.engine.documents import Json, Reply
from manifold.api.engine.errors import Failure
from manifold.api.engine.worker import Choice, Event, Worker
from manifold.engines.protocol import Completion
from manifold.schemas.errors import ManifoldError

_CLIENT_CLOSED_REQUEST = 499


async def deliver(
    worker: Worker, choices: Sequence[Choice], reply: Reply, asked: Generation, request: Request
) -> Response:
    events = _while_connected(worker, choices, request)
    # No status is sent until the engine has taken the job, so that its refusal can be a 400.
    first = await anext(events, None)
    if first is None:
        return Response(status_code=_CLIENT_CLOSED_REQUEST)
    events = _chain(first, events)
    if asked.stream:
        lines = _event_stream(events, reply, asked.stream_options.include_usage)
        return StreamingResponse(lines, media_type="text/event-stream")
    completions = [piece async for _, piece in events if isinstance(piece, Completion)]
    return JSONResponse(reply.whole(completions))


async def _while_connected(
    worker: Worker, choices: Sequence[Choice], request: Request
) -> AsyncIterator[Event]:
    abandoned = threading.Event()
    # The body has been read, so the only message still to come is that the client has gone.
    hang_up = asyncio.ensure_future(request.receive())
    hang_up.add_done_callback(lambda _: abandoned.set())
    try:
        async for event in worker.generate(choices, abandoned):
            yield event
    finally:
        hang_up.cancel()


async def _chain(first: Event, rest: AsyncIterator[Event]) -> AsyncIterator[Event]:
    yield first
    async for event in rest:
        yield event


async def _event_stream(
    events: AsyncIterator[Event], reply: Reply, include_usage: bool
) -> AsyncIterator[str]:
    completions = []
    try:
        async for index, piece in events:
            if isinstance(piece, Completion):
                completions.append(piece)
            for chunk in reply.chunks(index, piece):
                yield _data(chunk)
        if include_usage:
            yield _data(reply.usage_chunk(completions))
    except ManifoldError as error:
        yield _data(Failure.of(error).model_dump())
    yield "data: [DONE]\n\n"


def _data(document: Json) -> str:
    return f"data: {json.dumps(document)}\n\n"
