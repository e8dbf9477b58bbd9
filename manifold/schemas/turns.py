"""Turns of a conversation."""

from dataclasses import dataclass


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
