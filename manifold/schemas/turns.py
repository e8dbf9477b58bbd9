"""Turns of a conversation, and their tokens."""

from dataclasses import dataclass

from pydantic import Field

from manifold.schemas.records import Record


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


class Tokens(Record):
    """A turn's tokens, as the transcript gave them."""

    tokenizer: str | None
    token_ids: list[int]
    text: str | None = Field(description="Their decoding; null unless the tokenizer is at hand.")
