"""Turns of a conversation, and their tokens."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, FiniteFloat

from manifold.schemas.records import Many, Record


@dataclass(frozen=True, slots=True)
class TurnDraft:
    """One line of a transcript, checked but not yet stored."""

    line: int
    conversation: str
    speaker: str
    text: str
    id: str | None = None
    time: str | None = None
    request_ids: tuple[str, ...] = ()
    parent: str | None = None
    tokenizer: str | None = None
    tokens: bytes | None = None
    """Token ids as U24."""
    unknown_fields: frozenset[str] = frozenset()


class SamplingSettings(Record):
    """As the caller gave them. Null leaves one to the engine, which by default samples."""

    temperature: FiniteFloat | None = None
    top_p: FiniteFloat | None = None
    seed: int | None = None
    # A length makes pydantic encode the string, which refuses half of a surrogate pair.
    stop: Many[Annotated[str, Field(min_length=0)]] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    top_k: int | None = None
    min_p: FiniteFloat | None = None
    presence_penalty: FiniteFloat | None = None
    frequency_penalty: FiniteFloat | None = None
    repetition_penalty: FiniteFloat | None = None
    forced: Many[int] | None = Field(default=None, description="Not the model's own choice.")


class Turn(Record):
    """One message of a conversation."""

    conversation: str
    position: int = Field(description="From 1.")
    id: str = Field(description="The transcript's own, else `conversation#position`.")
    speaker: str
    text: str
    time: str | None
    tokenizer: str | None
    token_count: int | None
    sampling: SamplingSettings | None = Field(
        default=None, description="On a reply that `generate` or the gateway recorded."
    )
    finish_reason: str | None = Field(default=None, description="Null if it was cut short, too.")


class Tokens(Record):
    """A turn's tokens, as the transcript gave them."""

    tokenizer: str | None
    token_ids: list[int]
    text: str | None = Field(description="Their decoding; null unless the tokenizer is at hand.")
