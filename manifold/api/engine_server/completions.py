"""`/v1/completions` and `/v1/chat/completions`: from a request to its choices and their ids."""

import asyncio
import json
import secrets
import threading
from collections.abc import AsyncIterator, Iterator, Sequence

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from manifold import validation
from manifold.api.engine_server.protocol import (
    ChatCompletionRequest,
    ChatResponseBuilder,
    CompletionRequest,
    GenerationRequest,
    Json,
    ResponseBuilder,
    TextResponseBuilder,
    VllmErrorResponse,
)
from manifold.api.engine_server.worker import ChoiceJob, Event, ModelWorker
from manifold.engines.protocol import Completion, Prompt
from manifold.errors import InvalidInput, ManifoldError, NotFound

_TEXT_TOKENS = 16
_CHAT_TOKENS = 256
_MOST_CHOICES = 1024
_LABEL_LENGTH = 512


def router(worker: ModelWorker, served_name: str, model: str) -> APIRouter:
    routes = APIRouter(tags=["openai"])

    def admit(body: GenerationRequest, prompts: int) -> None:
        if body.model not in (None, served_name, model):
            raise NotFound(
                f"The model {validation.quoted(body.model)} does not exist. This server has "
                f"{validation.quoted(served_name)}."
            )
        if prompts * body.n > _MOST_CHOICES:
            raise InvalidInput(
                f"That is {prompts * body.n:,} choices, and one request may ask for "
                f"{_MOST_CHOICES:,}. Lower n, or send fewer prompts."
            )

    @routes.post("/completions")
    async def complete(body: CompletionRequest, request: Request) -> Response:
        """Continue one prompt or several. Each choice leaves a deposit."""
        prompts = body.prompts()
        admit(body, len(prompts))
        reply = TextResponseBuilder(_label(body, request), served_name, body)
        choices = [
            choice
            for number, prompt in enumerate(prompts)
            for choice in _choices(
                f"{reply.id}-{number}", prompt, body, body.max_tokens, _TEXT_TOKENS
            )
        ]
        return await _respond(worker, choices, reply, body, request)

    @routes.post("/chat/completions")
    async def chat(body: ChatCompletionRequest, request: Request) -> Response:
        """Answer a conversation. Each choice leaves a deposit."""
        admit(body, 1)
        reply = ChatResponseBuilder(_label(body, request), served_name, body)
        limit = body.max_completion_tokens or body.max_tokens
        choices = [*_choices(reply.id, body.prompts()[0], body, limit, _CHAT_TOKENS)]
        return await _respond(worker, choices, reply, body, request)

    return routes


def _label(body: GenerationRequest, request: Request) -> str:
    given = request.headers.get("x-request-id") or body.request_id
    if not given:
        return secrets.token_hex(8)
    return validation.label(
        validation.text(given, "The request id", _LABEL_LENGTH), "The request id"
    )


def _choices(
    stem: str, prompt: Prompt, body: GenerationRequest, max_tokens: int | None, default_tokens: int
) -> Iterator[ChoiceJob]:
    # The suffix keeps deposits apart when a client repeats a request id.
    request_id = f"{stem}-{secrets.token_hex(4)}"
    for number in range(body.n):
        sampling = body.sampling(number, max_tokens or max(default_tokens, body.min_tokens))
        yield ChoiceJob(f"{number}_{request_id}" if body.n > 1 else request_id, prompt, sampling)


# MERGED: Sending a reply, whole or as server-sent events, for as long as the client listens.


_CLIENT_CLOSED_REQUEST = 499


async def _respond(
    worker: ModelWorker,
    choices: Sequence[ChoiceJob],
    reply: ResponseBuilder,
    asked: GenerationRequest,
    request: Request,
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
    worker: ModelWorker, choices: Sequence[ChoiceJob], request: Request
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
    events: AsyncIterator[Event], reply: ResponseBuilder, include_usage: bool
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
        yield _data(VllmErrorResponse.of(error).model_dump())
    yield "data: [DONE]\n\n"


def _data(document: Json) -> str:
    return f"data: {json.dumps(document)}\n\n"
