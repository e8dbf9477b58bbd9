"""The turns of a conversation, with their tokens and their propositions."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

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
    scope: str | None = None
    unknown_fields: frozenset[str] = frozenset()
    omitted: tuple[str, ...] = ()
    """The kind of each part that is not text."""
    branches_from: tuple[str, int] | None = None
    """The conversation of the same file that this one leaves, and how many turns they share."""
    is_split_off: bool = False
    """It is the reasoning of the next turn's message. A store of format 1 has no such turn."""
    format1_text: str | None = None
    format1_conversation: str | None = None
    """Its text and its conversation's name in a store of format 1, where those differ."""


NOTE_NAME = re.compile("note-[0-9a-f]{16}")
"""The name of a conversation that `remember` made."""


class SamplingSettings(Record):
    """The sampling settings of a reply, as the caller gave them.

    A null setting was left to the engine, which by default samples.
    """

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
        default=None, description="Token ids that were forced, not chosen by the model."
    )


class Turn(Record):
    """One message of a conversation.

    Attributes:
        conversation: The conversation's name.
        position: Its place in the conversation, counted from 1.
        id: The id that the transcript gave it, or else `conversation#position`.
        speaker: Who said it: a role such as `user`, or a name.
        text: What was said.
        time: When it was said, as text, if that was recorded.
        parent: What its conversation branches off here: a ref, or a turn such as `chat-1#4`.
        tokenizer: The name of the tokenizer of its tokens, if that was recorded.
        token_count: How many tokens are stored for it, or None if none are.
        sampling: The settings of a reply that `generate` or the gateway recorded.
        finish_reason: Why such a reply ended. It is None for other turns, and for a reply that was
            cut short.
    """

    conversation: str
    position: int
    id: str
    speaker: str
    text: str
    time: str | None
    tokenizer: str | None
    token_count: int | None
    sampling: SamplingSettings | None = None
    finish_reason: str | None = None
    parent: str | None = None


class ChatHistory(Record):
    """What a conversation's next request begins with."""

    messages: list[Turn] = Field(
        description="The messages of its last request, across branches, and the turns since."
    )
    turns: int = Field(description="How many turns the conversation has; 0 if it is new.")


class History(Record):
    """The messages that led to a turn."""

    messages: list[dict[str, Any]] = Field(description="OpenAI chat messages, the turn's last.")
    turn: Turn = Field(description="The turn that they end with.")
    key: int = Field(description="What an exchange that goes on from here gives as `resumes`.")
    scope: str | None = Field(default=None, description="Whose they are.")
    compact: str | None = Field(default=None, description="The compact checkpoint that was named.")


class Conversation(Record):
    """A conversation, or one branch of one.

    Attributes:
        name: Its name, which is unique in the store.
        scope: Whose it is, or None if it has no scope.
        turns: How many turns it has, without those that it shares with the one that it left.
        states: How many States were captured on them.
        started: When its first turn was said, as text, if that was recorded.
        updated: The same for its last turn.
        branched_from: The turn that it goes on from, such as `chat-1#4`, if it is a branch.
        opening: The start of the first thing said in it, other than an instruction, as one line.
        erased: How many of its turns have been erased.
    """

    name: str
    scope: str | None
    turns: int
    states: int
    started: str | None
    updated: str | None
    branched_from: str | None
    opening: str | None
    erased: int


class ConversationList(Record):
    """Conversations, beginning with the one that got a turn last."""

    conversations: list[Conversation]


class ConversationPage(ConversationList):
    """One page of conversations, beginning with the one that got a turn last."""

    total: int = Field(description="How many there are on all pages.")
    next: str | None = Field(description="Pass it as `after` for the next page; null on the last.")


class Tokens(Record):
    """A turn's tokens, as the transcript gave them.

    Attributes:
        tokenizer: The name of their tokenizer, if that was recorded.
        token_ids: The tokens.
        text: Their decoding, or None unless the tokenizer is in the Hugging Face cache.
    """

    tokenizer: str | None
    token_ids: list[int]
    text: str | None


class Proposition(Record):
    """A sentence of a turn that is worth finding again.

    Attributes:
        text: The sentence, verbatim: the source text at `span`, markup included.
        kind: What the sentence does, such as `fact`, `decision` or `unresolved_question`.
        negated: Whether an explicit negator denies or forbids its main clause.
        keys: Its meaningful lemmas, then pairs of neighbouring ones.
        span: Its start and end, in characters of the source text.
        binds: The two sides of a relationship, as lemmas, where the wording shows them.
        extractor: The name of the extractor that found it.
        extractor_version: That extractor's version.
    """

    text: str
    kind: PropositionKind
    negated: bool
    keys: FailFastList[str]
    span: tuple[int, int]
    binds: tuple[str, str] | None = None
    extractor: str
    extractor_version: str


class StoredProposition(Proposition):
    """A `Proposition` with its turn and that turn's States. An export has one on each line.

    Attributes:
        conversation: The turn's conversation.
        position: The turn's place in it, counted from 1.
        states: The ids of the turn's States. An import ignores them and works them out afresh.
    """

    conversation: str
    position: int
    states: FailFastList[str] = Field(default=[])
