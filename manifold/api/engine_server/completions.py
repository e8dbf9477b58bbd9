"""The routes `/v1/completions` and `/v1/chat/completions`, streamed or not."""

import asyncio
import json
import secrets
import threading
from collections.abc import AsyncIterator, Iterator, Sequence

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from manifold import validation
from manifold.api.engine_server import per_request
from manifold.api.engine_server.per_request import HeldResults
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
from manifold.api.engine_server.worker import ChoiceEvent, ChoiceJob, ModelWorker
from manifold.codecs import wire
from manifold.engines.protocol import Completion, Job, Prompt
from manifold.errors import InvalidInput, ManifoldError, NotFound

_CLIENT_CLOSED_REQUEST = 499
_DEFAULT_TEXT_TOKENS = 16
_DEFAULT_CHAT_TOKENS = 256
_MAX_CHOICES = 1024
_MAX_ID_LENGTH = 512
_HEADERS = {wire.HEADER: str(wire.VERSION)}


def router(worker: ModelWorker, results: HeldResults, served_name: str, model: str) -> APIRouter:
    """Return the routes. A request may call the model `served_name` or `model`."""
    routes = APIRouter(tags=["openai"])

    def check_request(body: GenerationRequest, prompts: int) -> None:
        if body.model not in (None, served_name, model):
            raise NotFound(
                f"The model {validation.quoted(body.model)} does not exist. This server has "
                f"{validation.quoted(served_name)}."
            )
        if prompts * body.n > _MAX_CHOICES:
            raise InvalidInput(
                f"That is {prompts * body.n:,} choices, and one request may ask for "
                f"{_MAX_CHOICES:,}. Lower n, or send fewer prompts."
            )

    @routes.post("/completions")
    async def complete(body: CompletionRequest, request: Request) -> Response:
        """Continue one prompt or several."""
        prompts = body.prompts()
        check_request(body, len(prompts))
        builder = TextResponseBuilder(_request_id(body, request), served_name, body)
        choices = [
            choice
            for number, prompt in enumerate(prompts)
            for choice in _choices(
                f"{builder.id}-{number}", prompt, body, body.max_tokens, _DEFAULT_TEXT_TOKENS
            )
        ]
        return await _respond(worker, results, choices, builder, body, request)

    @routes.post("/chat/completions")
    async def chat(body: ChatCompletionRequest, request: Request) -> Response:
        """Answer a conversation."""
        check_request(body, 1)
        builder = ChatResponseBuilder(_request_id(body, request), served_name, body)
        limit = body.max_completion_tokens or body.max_tokens
        choices = [*_choices(builder.id, body.prompt(), body, limit, _DEFAULT_CHAT_TOKENS)]
        return await _respond(worker, results, choices, builder, body, request)

    @routes.post("/responses", include_in_schema=False)
    async def refuse_responses() -> Response:
        raise NotFound(
            "The built-in engine does not take the Responses API. Use /v1/chat/completions, which "
            "in the openai client is chat.completions.create."
        )

    return routes


def _request_id(body: GenerationRequest, request: Request) -> str:
    """Return the id that the client gave, or else a random one."""
    given = request.headers.get("x-request-id") or body.request_id
    if not given:
        return secrets.token_hex(8)
    return validation.label(
        validation.text(given, "The request id", _MAX_ID_LENGTH), "The request id"
    )


def _choices(
    id_prefix: str,
    prompt: Prompt,
    body: GenerationRequest,
    max_tokens: int | None,
    default_tokens: int,
) -> Iterator[ChoiceJob]:
    """Yield the `n` choices of one prompt, each under the id that vLLM would give it."""
    # The suffix keeps deposits apart when a client repeats a request id.
    request_id = f"{id_prefix}-{secrets.token_hex(4)}"
    for number in range(body.n):
        sampling = body.sampling_params(number, max_tokens or max(default_tokens, body.min_tokens))
        job = Job([prompt], sampling, capture=None, chat=body.chat_options())
        yield ChoiceJob(
            f"{number}_{request_id}" if body.n > 1 else request_id,
            per_request.with_request(job, body.attached) if body.attached else job,
            token=body.attached.token if body.attached else None,
        )


async def _respond(
    worker: ModelWorker,
    results: HeldResults,
    choices: Sequence[ChoiceJob],
    builder: ResponseBuilder,
    body: GenerationRequest,
    request: Request,
) -> Response:
    """Run the choices, and send their output as one document or as server-sent events."""
    events = _generate_while_connected(worker, choices, request)
    # No status is sent until the engine has taken the job, so that its refusal can be a 400.
    first = await anext(events, None)
    if first is None:
        return Response(status_code=_CLIENT_CLOSED_REQUEST)
    events = _chain(first, events)
    if body.stream:
        if body.attached:
            events = _holding_result(events, len(choices), body.attached, results)
        lines = _event_stream(events, builder, body.stream_options.include_usage)
        return StreamingResponse(lines, headers=_HEADERS, media_type="text/event-stream")
    completions = [piece async for _, piece in events if isinstance(piece, Completion)]
    document = builder.response(completions)
    if body.attached:
        document |= per_request.result_field(per_request.result_of(body.attached, completions))
    return JSONResponse(document, headers=_HEADERS)


async def _holding_result(
    events: AsyncIterator[ChoiceEvent], choices: int, attached: wire.Request, results: HeldResults
) -> AsyncIterator[ChoiceEvent]:
    """Pass the events on, and hold the result before the last choice ends, unless it was cut."""
    completions = []
    async for index, piece in events:
        if isinstance(piece, Completion) and piece.finish_reason != "abort":
            completions.append(piece)
            if len(completions) == choices:
                results.put(per_request.result_of(attached, completions))
        yield index, piece


async def _generate_while_connected(
    worker: ModelWorker, choices: Sequence[ChoiceJob], request: Request
) -> AsyncIterator[ChoiceEvent]:
    cancel = threading.Event()
    # The body has been read, so the only message still to come is that the client has gone.
    disconnect = asyncio.ensure_future(request.receive())
    disconnect.add_done_callback(lambda _: cancel.set())
    try:
        async for event in worker.generate(choices, cancel):
            yield event
    finally:
        disconnect.cancel()


async def _chain(
    first: ChoiceEvent, rest: AsyncIterator[ChoiceEvent]
) -> AsyncIterator[ChoiceEvent]:
    yield first
    async for event in rest:
        yield event


async def _event_stream(
    events: AsyncIterator[ChoiceEvent], builder: ResponseBuilder, include_usage: bool
) -> AsyncIterator[str]:
    completions = []
    try:
        async for index, piece in events:
            if isinstance(piece, Completion):
                completions.append(piece)
            for chunk in builder.chunks(index, piece):
                yield _sse_line(chunk)
        if include_usage:
            yield _sse_line(builder.usage_chunk(completions))
    except ManifoldError as error:
        yield _sse_line(VllmErrorResponse.of(error).model_dump())
    yield "data: [DONE]\n\n"


def _sse_line(document: Json) -> str:
    return f"data: {json.dumps(document)}\n\n"
