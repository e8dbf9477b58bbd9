"""Rebuild the messages that a recorded request was given, from the turns that hold them.

A request is given by the key of its own turn, which is its reply.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from manifold import validation
from manifold.schemas.exchanges import REASONING
from manifold.schemas.turns import ChatHistory
from manifold.storage import Storage
from manifold.storage.catalog.prompts import Piece, PromptRow
from manifold.storage.catalog.turns import TurnRow
from manifold.storage.history_digests import is_instruction


class StoredMessage(NamedTuple):
    """A message of a prompt. Its `turn` has only the piece's text, which is empty if erased."""

    piece: Piece
    turn: TurnRow

    @property
    def is_instruction(self) -> bool:
        return is_instruction(self.turn.speaker)


class Continuation(NamedTuple):
    """The messages with which a conversation goes on: a recorded prompt, and the turns since."""

    earlier: int | None
    prompt: list[StoredMessage]
    since: list[StoredMessage]


def rebuild(storage: Storage, turn: int) -> list[StoredMessage] | None:
    """Return a request's messages, without any prefill, or None if some are not in the store."""
    messages, is_whole = _gather(storage, _chain(storage, turn))
    return messages if is_whole else None


def turns_since(storage: Storage, turn: int, first: int) -> set[int]:
    """Return the keys of the turns in a request's prompt, from the key `first` onwards."""
    messages, _ = _gather(storage, _chain(storage, turn, first))
    return {message.piece.turn for message in messages if message.piece.turn >= first}


def pinned_messages(storage: Storage, turn: int) -> list[StoredMessage]:
    """Return a request's system prompts, and the opening messages that it kept when it trimmed."""
    last, appended = _split(_chain(storage, turn))
    pinned = load(storage, (last.pinned or {}).values()) if last else []
    return pinned + [message for message in load(storage, appended) if message.is_instruction]


def dialogue_backwards(storage: Storage, turn: int) -> Iterator[StoredMessage]:
    """Yield the dialogue before a reply, newest first, and on into what its request trimmed."""
    return _dialogue_of(storage, _chain(storage, turn))


def continuation(storage: Storage, turns: Sequence[TurnRow]) -> Continuation:
    """Return what a conversation's next request begins with, given the turns that it has."""
    spoken = [StoredMessage(Piece(turn.key), turn) for turn in turns if turn.speaker != REASONING]
    last = storage.exchanges.prompts.newest(turn.key for turn in turns)
    if last is None:
        return Continuation(None, [], spoken)
    if (prompt := rebuild(storage, last)) is not None:
        held = {message.piece.turn for message in prompt}
        since = [each for each in spoken if each.piece.turn >= last and each.piece.turn not in held]
        return Continuation(last, prompt, since)
    # It branches from a conversation that was forgotten, so its own turns are all that there is.
    if current := [each for each in pinned_messages(storage, last) if each.is_instruction]:
        spoken = current + [each for each in spoken if not each.is_instruction]
    return Continuation(None, [], spoken)


def chat_history(storage: Storage, conversation: str) -> ChatHistory:
    """Return a conversation's `continuation` as records."""
    validation.label(conversation, "A conversation")
    with storage.read():
        turns = storage.turns.of_conversation(conversation)
        _, prompt, since = continuation(storage, turns)
    return ChatHistory(messages=[each.turn.record() for each in prompt + since], turns=len(turns))


def load(storage: Storage, pieces: Iterable[Piece]) -> list[StoredMessage]:
    """Read these pieces, leaving out those whose turns were forgotten."""
    listed = list(pieces)
    turns = {turn.key: turn for turn in storage.turns.by_keys([each.turn for each in listed])}
    return [
        StoredMessage(piece, turn._replace(text=turn.text[piece.start : piece.stop]))
        for piece in listed
        if (turn := turns.get(piece.turn))
    ]


def _chain(storage: Storage, turn: int | None, first: int = 0) -> Iterator[PromptRow]:
    """Yield a request's row, and each earlier one that it builds on, back to the key `first`."""
    while turn is not None and turn >= first and (row := storage.exchanges.prompts.get(turn)):
        yield row
        turn = row.earlier


def _split(chain: Iterator[PromptRow]) -> tuple[PromptRow | None, list[Piece]]:
    """Read a chain up to its first row with pins. Returns that, or its last, and what follows."""
    row, appended = None, list[Piece]()
    for row in chain:
        if row.pinned is not None:
            break
        appended += reversed(row.added)
    return row, appended[::-1]


def _gather(storage: Storage, chain: Iterator[PromptRow]) -> tuple[list[StoredMessage], bool]:
    """Return the messages that a chain of rows still gives, and whether those are all."""
    last, appended = _split(chain)
    later = load(storage, appended)
    if last is None or last.pinned is None:
        return later, last is not None and last.earlier is None and len(later) == len(appended)
    pinned = load(storage, last.pinned.values())
    count = last.length - sum(not message.is_instruction for message in pinned)
    messages = list(islice(_dialogue_of(storage, [last], chain), count))[::-1]
    for index, message in zip(last.pinned, pinned, strict=False):
        messages.insert(index, message)
    messages += later
    return messages, len(messages) == count + len(last.pinned) + len(appended)


def _dialogue_of(storage: Storage, *chains: Iterable[PromptRow]) -> Iterator[StoredMessage]:
    for row in (row for chain in chains for row in chain):
        if len(added := load(storage, row.added)) < len(row.added):
            return
        yield from (message for message in reversed(added) if not message.is_instruction)
