"""The OpenAI requests, responses and errors of the engine server, in vLLM's dialect.

As in vLLM, a request field that is not listed here is ignored.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from http import HTTPStatus
from typing import Annotated, Any, ClassVar, Literal

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator
from starlette.exceptions import HTTPException

from manifold.api.middleware.responses import as_invalid_input, json_response
from manifold.codecs import wire
from manifold.engines.protocol import ChatOptions, Completion, Prompt, SamplingParams
from manifold.errors import Incompatible, InvalidInput, ManifoldError
from manifold.schemas.base import FailFastList

Json = dict[str, Any]

# A length makes pydantic encode the string, which refuses half of a surrogate pair.
Text = Annotated[str, Field(min_length=0)]
NonEmptyText = Annotated[str, Field(min_length=1)]


class _OpenAIModel(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_means_omitted(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {field: value for field, value in body.items() if value is not None}


class StreamOptions(_OpenAIModel):
    include_usage: bool = False


class GenerationRequest(_OpenAIModel):
    """The fields that text and chat completions share."""

    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    min_tokens: int = Field(default=0, ge=0)
    temperature: float = Field(default=1.0, ge=0, allow_inf_nan=False)
    top_p: float = Field(default=1.0, gt=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: NonEmptyText | FailFastList[NonEmptyText] = []
    n: int = Field(default=1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    request_id: str | None = Field(default=None, description="X-Request-Id takes precedence.")
    vllm_xargs: dict[str, Any] = Field(
        default={}, description="Its `manifold` is the request's captures and mounts, as JSON text."
    )

    @cached_property
    def attached(self) -> wire.Request | None:
        """The captures and mounts that the request carries."""
        if wire.KEY not in self.vllm_xargs:
            return None
        return wire.parse(wire.Request, self.vllm_xargs[wire.KEY], f"vllm_xargs.{wire.KEY}")

    def chat_options(self) -> ChatOptions | None:
        return None

    def sampling_params(self, choice: int, max_tokens: int) -> SamplingParams:
        """Return the engine's sampling settings for the choice with this number."""
        return SamplingParams(
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            # With one seed for all, the n choices would be one choice n times.
            seed=None if self.seed is None else self.seed + choice,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
        )


class CompletionRequest(GenerationRequest):
    """The body of `POST /v1/completions`."""

    prompt: NonEmptyText | Annotated[FailFastList[NonEmptyText], Field(min_length=1)]

    def prompts(self) -> list[Prompt]:
        return [self.prompt] if isinstance(self.prompt, str) else [*self.prompt]


class OpenAITextPart(BaseModel):
    type: Literal["text"]
    text: Text


class OpenAIMessage(_OpenAIModel):
    # The chat template may read `name`, `tool_calls` and the like.
    model_config = ConfigDict(extra="allow")

    role: NonEmptyText
    content: Text | FailFastList[OpenAITextPart] = ""

    def for_template(self) -> dict[str, Any]:
        """Return the message as a chat template reads it, with its content as one string."""
        parts = self.content
        text = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
        return {**(self.model_extra or {}), "role": self.role, "content": text}


class OpenAIFunction(BaseModel):
    name: NonEmptyText


class OpenAITool(BaseModel):
    type: Literal["function"]
    function: OpenAIFunction


def _checked_tool(tool: Json) -> Json:
    """Check a tool, but keep it as it came, since a template shows its fields in their order."""
    OpenAITool.model_validate(tool)
    return tool


class ChatCompletionRequest(GenerationRequest):
    """The body of `POST /v1/chat/completions`."""

    messages: FailFastList[OpenAIMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    continue_final_message: bool = Field(
        default=False, description="Go on with the last message, and begin no new one."
    )
    add_generation_prompt: bool = Field(
        default=True, description="If false, a last message of the assistant's is continued."
    )
    tools: FailFastList[Annotated[Json, AfterValidator(_checked_tool)]] = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = Field(default=True, description="If false, the first call is kept.")
    chat_template_kwargs: Json = Field(default={}, description="Variables of the chat template.")
    functions: list[Any] = Field(default=[], description="Refused. Send `tools` in its place.")

    def chat_options(self) -> ChatOptions:
        if self.functions:
            raise InvalidInput("This engine does not read `functions`. Send them as `tools`.")
        return ChatOptions(
            self.tools, self.tool_choice, self.parallel_tool_calls, self.chat_template_kwargs
        )

    def prompt(self) -> Prompt:
        messages = [message.for_template() for message in self.messages]
        is_open = not self.add_generation_prompt and self.messages[-1].role == "assistant"
        if self.continue_final_message or is_open:
            messages[-1]["prefix"] = True
        return messages


class ResponseBuilder(ABC):
    """Builds the response to one request, whole or as the chunks of a stream."""

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request_id: str, model: str, request: GenerationRequest) -> None:
        self.id = f"{self.id_prefix}-{request_id}"
        self._common_fields = {"id": self.id, "created": int(time.time()), "model": model}
        self._request = request

    @abstractmethod
    def response(self, completions: Sequence[Completion]) -> Json:
        """Return the response to a request that is not streamed."""

    @abstractmethod
    def chunks(self, index: int, piece: str | Completion) -> list[Json]:
        """Return the chunks that a stream sends for a choice's next piece of text, or its end."""

    def usage_chunk(self, completions: Sequence[Completion]) -> Json:
        """Return a stream's last chunk, which counts the tokens."""
        return self._chunk(usage=self._usage(completions))

    def _response(self, choices: list[Json], completions: Sequence[Completion]) -> Json:
        usage = self._usage(completions)
        return {
            **self._common_fields,
            "object": self.response_object,
            "choices": choices,
            "usage": usage,
        }

    def _chunk(self, *choices: Json, **fields: Any) -> Json:
        return {**self._common_fields, "object": self.chunk_object, "choices": choices, **fields}

    def _choice(self, index: int, completion: Completion | None = None, **fields: Any) -> Json:
        choice = {"index": index, **fields, "logprobs": None, "finish_reason": None}
        if completion is not None:
            choice["finish_reason"] = completion.finish_reason
            choice["token_ids"] = completion.token_ids if self._request.return_token_ids else None
        return choice

    def _prompt_ids(self, completion: Completion) -> Json:
        return {
            "prompt_token_ids": completion.prompt_token_ids
            if self._request.return_token_ids
            else None
        }

    def _usage(self, completions: Sequence[Completion]) -> Json:
        # A prompt counts once, however many choices it has.
        read = sum(len(each.prompt_token_ids or ()) for each in completions[:: self._request.n])
        written = sum(len(each.token_ids or ()) for each in completions)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


class TextResponseBuilder(ResponseBuilder):
    id_prefix = "cmpl"
    response_object = chunk_object = "text_completion"

    def response(self, completions: Sequence[Completion]) -> Json:
        choices = [
            self._choice(index, each, text=each.text, **self._prompt_ids(each))
            for index, each in enumerate(completions)
        ]
        return self._response(choices, completions)

    def chunks(self, index: int, piece: str | Completion) -> list[Json]:
        if isinstance(piece, str):
            return [self._chunk(self._choice(index, text=piece))]
        return [self._chunk(self._choice(index, piece, text="", **self._prompt_ids(piece)))]


class ChatResponseBuilder(ResponseBuilder):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    _current_choice: int | None = None

    def response(self, completions: Sequence[Completion]) -> Json:
        choices = [
            self._choice(index, each, message=_message(each))
            for index, each in enumerate(completions)
        ]
        return self._response(choices, completions) | self._prompt_ids(completions[0])

    def chunks(self, index: int, piece: str | Completion) -> list[Json]:
        if isinstance(piece, str):
            chunk = self._chunk(self._choice(index, delta={"content": piece}))
        else:
            calls = [{"index": number, **call} for number, call in enumerate(piece.tool_calls)]
            rest = {"reasoning": piece.reasoning, "tool_calls": calls}
            last = self._choice(index, piece, delta={"content": ""} | _present(rest))
            chunk = self._chunk(last, **self._prompt_ids(piece))
        if index == self._current_choice:
            return [chunk]
        # Each choice opens with a chunk that gives the role.
        self._current_choice = index
        return [self._chunk(self._choice(index, delta={"role": "assistant", "content": ""})), chunk]


def _message(done: Completion) -> Json:
    content = None if done.tool_calls and not done.text else done.text
    rest = {"reasoning": done.reasoning, "tool_calls": done.tool_calls}
    return {"role": "assistant", "content": content} | _present(rest)


def _present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}


class VllmErrorInfo(BaseModel):
    message: str
    type: str
    param: str | None = None
    code: int


class VllmErrorResponse(BaseModel):
    """An error, in the shape that vLLM gives it."""

    error: VllmErrorInfo

    @classmethod
    def with_status(cls, message: str, status: int) -> "VllmErrorResponse":
        return cls(
            error=VllmErrorInfo(message=message, type=HTTPStatus(status).phrase, code=status)
        )

    @classmethod
    def of(cls, error: ManifoldError) -> "VllmErrorResponse":
        """Convert an error, under the status code that vLLM would give it."""
        # vLLM has no 422, and its 409 means that the server was started without signals.
        is_bad_request = isinstance(error, InvalidInput | Incompatible)
        return cls.with_status(str(error), 400 if is_bad_request else error.status)


def add_vllm_error_handlers(app: FastAPI) -> None:
    """Answer Manifold's, FastAPI's and Starlette's errors with a `VllmErrorResponse`."""

    @app.exception_handler(ManifoldError)
    async def on_manifold_error(request: Request, error: ManifoldError) -> Response:
        body = VllmErrorResponse.of(error)
        return json_response(body, body.error.code)

    @app.exception_handler(RequestValidationError)
    async def on_validation_error(request: Request, error: RequestValidationError) -> Response:
        return json_response(VllmErrorResponse.of(as_invalid_input(error)), 400)

    @app.exception_handler(HTTPException)
    async def on_http_exception(request: Request, error: HTTPException) -> Response:
        message, status = f"{error.detail}. /docs lists the routes.", error.status_code
        if isinstance(error.__cause__, ManifoldError):  # A guard stopped the reading of the body.
            message, status = str(error.__cause__), error.__cause__.status
        return json_response(VllmErrorResponse.with_status(message, status), status, error.headers)
