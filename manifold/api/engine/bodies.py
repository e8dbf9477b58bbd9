"""What completion requests carry. As in vLLM, a field that is not listed here is ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from manifold.engines.protocol import Prompt, Sampling
from manifold.schemas.records import Many

# A length makes pydantic encode the string, which refuses half of a surrogate pair.
Text = Annotated[str, Field(min_length=0)]
Filled = Annotated[str, Field(min_length=1)]


class Body(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_means_omitted(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {field: value for field, value in body.items() if value is not None}


class StreamOptions(Body):
    include_usage: bool = False


class Generation(Body):
    """What the two routes share."""

    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    min_tokens: int = Field(default=0, ge=0)
    temperature: float = Field(default=1.0, ge=0, allow_inf_nan=False)
    top_p: float = Field(default=1.0, gt=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: Filled | Many[Filled] = []
    n: int = Field(default=1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    request_id: str | None = Field(default=None, description="X-Request-Id takes precedence.")

    def sampling(self, choice: int, max_tokens: int) -> Sampling:
        return Sampling(
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            # With one seed for all, the n choices would be one choice n times.
            seed=None if self.seed is None else self.seed + choice,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
        )


class CompletionRequest(Generation):
    prompt: Filled | Annotated[Many[Filled], Field(min_length=1)]

    def prompts(self) -> list[Prompt]:
        return [self.prompt] if isinstance(self.prompt, str) else [*self.prompt]


class TextPart(BaseModel):
    type: Literal["text"]
    text: Text


class Message(Body):
    # The chat template may read `name`, `tool_calls` and the like.
    model_config = ConfigDict(extra="allow")

    role: Filled
    content: Text | Many[TextPart] = ""

    def flattened(self) -> dict[str, Any]:
        parts = self.content
        text = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
        return {**(self.model_extra or {}), "role": self.role, "content": text}


class ChatRequest(Generation):
    messages: Many[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)

    def prompts(self) -> list[Prompt]:
        return [[message.flattened() for message in self.messages]]
