"""`/v1/completions` and `/v1/chat/completions`: from a request to its choices and their ids."""

import secrets
from collections.abc import Iterator

from fastapi import APIRouter, Request, Response

from manifold.api.engine.bodies import ChatRequest, CompletionRequest, Generation
from manifold.api.engine.delivery import deliver
from manifold.api.engine.documents import ChatReply, TextReply
from manifold.api.engine.worker import Choice, Worker
from manifold.engines.protocol import Prompt
from manifold.schemas import checks
from manifold.schemas.errors import InvalidInput, NotFound

_TEXT_TOKENS = 16
_CHAT_TOKENS = 256
_MOST_CHOICES = 1024
_LABEL_LENGTH = 512


def router(worker: Worker, served_name: str, model: str) -> APIRouter:
    routes = APIRouter(tags=["openai"])

    def admit(body: Generation, prompts: int) -> None:
        if body.model not in (None, served_name, model):
            raise NotFound(
                f"The model {checks.quoted(body.model)} does not exist. This server has "
                f"{checks.quoted(served_name)}."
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
        reply = TextReply(_label(body, request), served_name, body)
        choices = [
            choice
            for number, prompt in enumerate(prompts)
            for choice in _choices(
                f"{reply.id}-{number}", prompt, body, body.max_tokens, _TEXT_TOKENS
            )
        ]
        return await deliver(worker, choices, reply, body, request)

    @routes.post("/chat/completions")
    async def chat(body: ChatRequest, request: Request) -> Response:
        """Answer a conversation. Each choice leaves a deposit."""
        admit(body, 1)
        reply = ChatReply(_label(body, request), served_name, body)
        limit = body.max_completion_tokens or body.max_tokens
        choices = [*_choices(reply.id, body.prompts()[0], body, limit, _CHAT_TOKENS)]
        return await deliver(worker, choices, reply, body, request)

    return routes


def _label(body: Generation, request: Request) -> str:
    given = request.headers.get("x-request-id") or body.request_id
    if not given:
        return secrets.token_hex(8)
    return checks.label(checks.text(given, "The request id", _LABEL_LENGTH), "The request id")


def _choices(
    stem: str, prompt: Prompt, body: Generation, max_tokens: int | None, default_tokens: int
) -> Iterator[Choice]:
    # The suffix keeps deposits apart when a client repeats a request id.
    request_id = f"{stem}-{secrets.token_hex(4)}"
    for number in range(body.n):
        sampling = body.sampling(number, max_tokens or max(default_tokens, body.min_tokens))
        yield Choice(f"{number}_{request_id}" if body.n > 1 else request_id, prompt, sampling)
