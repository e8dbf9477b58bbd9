"""Turns of a conversation, and their tokens."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, FiniteFloat

from manifold.schemas.base import FailFastList, Record
from manifold.schemas.literals import PropositionKind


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
    stop: FailFastList[Annotated[str, Field(min_length=0)]] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    top_k: int | None = None
    min_p: FiniteFloat | None = None
    presence_penalty: FiniteFloat | None = None
    frequency_penalty: FiniteFloat | None = None
    repetition_penalty: FiniteFloat | None = None
    forced: FailFastList[int] | None = Field(
        default=None, description="Not the model's own choice."
    )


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


# MERGED: Propositions: the sentences of a turn that are worth finding again.


class Proposition(Record):
    text: str = Field(description="Verbatim: the source text at `span`.")
    kind: PropositionKind
    negated: bool
    keys: FailFastList[str] = Field(description="Meaningful lemmas, and pairs of them.")
    span: tuple[int, int] = Field(description="Start and end, in characters of the source text.")
    binds: tuple[str, str] | None = Field(
        default=None, description="The two sides of a relationship, where they are plain to see."
    )
    extractor: str
    extractor_version: str


class StoredProposition(Proposition):
    """A proposition with its turn and that turn's States. One of these is a line of an export."""

    conversation: str
    position: int
    states: FailFastList[str] = Field(
        default=[], description="Ids. An import works them out afresh."
    )
