"""Rebuild the messages that a recorded request was given, from the turns that hold them.

A request is given by the key of its own turn, which is its reply.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile, islice
from typing import NamedTuple

from manifold import validation
from manifold.codecs.chat import TITLE
from manifold.schemas.exchanges import REASONING
from manifold.schemas.scopes import Viewer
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
    is_whole: bool = True
    """Nothing came before these that the store lacks."""

    @property
    def messages(self) -> list[StoredMessage]:
        return self.prompt + self.since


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
    last = storage.exchanges.prompts.newest(turn.key for turn in turns)
    if last is None and turns:
        turns, is_whole = _line(storage, turns)
        if (last := storage.exchanges.prompts.newest(turn.key for turn in turns)) is None:
            return Continuation(None, [], _spoken(turns), is_whole)
    if last is None:
        return Continuation(None, [], [])
    spoken = _spoken(turns)
    if (prompt := rebuild(storage, last)) is not None:
        held = {message.piece.turn for message in prompt}
        later = dropwhile(lambda turn: turn.key != last, turns)
        return Continuation(last, prompt, _spoken(turn for turn in later if turn.key not in held))
    # It branches from a conversation that was forgotten, so its own turns are all that there is.
    if current := [each for each in pinned_messages(storage, last) if each.is_instruction]:
        spoken = current + [each for each in spoken if not each.is_instruction]
    return Continuation(None, [], spoken, is_whole=False)


def up_to(storage: Storage, turn: TurnRow) -> Continuation:
    """Return the messages that end with a turn, across forks."""
    is_prompt = turn.reply != turn.key and storage.exchanges.prompts.get(turn.key) is None
    if is_prompt and turn.reply and storage.exchanges.prompts.get(turn.reply):
        messages, is_whole = _gather(storage, _chain(storage, turn.reply))
        keys = [each.piece.turn for each in messages]
        if turn.key in keys:
            return Continuation(None, [], messages[: keys.index(turn.key) + 1], is_whole)
    turns = storage.turns.of_conversation(turn.conversation)
    return continuation(storage, turns[: turn.position + 1])


def chat_history(storage: Storage, conversation: str, viewer: Viewer | None) -> ChatHistory:
    """Return the `continuation` of the conversation that a caller means, as records."""
    validation.label(conversation, "A conversation")
    with storage.read():
        name = storage.conversations.known_as(conversation, viewer) if viewer else conversation
        turns = storage.turns.of_conversation(name) if name else []
        messages = continuation(storage, turns).messages
    return ChatHistory(messages=[each.turn.record() for each in messages], turns=len(turns))


def load(storage: Storage, pieces: Iterable[Piece]) -> list[StoredMessage]:
    """Read these pieces, leaving out those whose turns were forgotten."""
    listed = list(pieces)
    turns = {turn.key: turn for turn in storage.turns.by_keys([each.turn for each in listed])}
    return [
        StoredMessage(piece, turn._replace(text=turn.text[piece.start : piece.stop]))
        for piece in listed
        if (turn := turns.get(piece.turn))
    ]


def _spoken(turns: Iterable[TurnRow]) -> list[StoredMessage]:
    return [StoredMessage(Piece(t.key), t) for t in turns if t.speaker not in (REASONING, TITLE)]


def _line(storage: Storage, turns: Sequence[TurnRow]) -> tuple[list[TurnRow], bool]:
    """Put the turns of earlier forks before a branch's own. Also says whether those are all."""
    _, *forks = storage.conversations.line(turns[-1].key).items() or [("", 0)]
    parts = [storage.turns.of_conversation(name)[: end + 1] for name, end in reversed(forks)]
    line = [turn for part in (*parts, turns) for turn in part]
    root = storage.conversations.get(line[0].conversation)
    opening = [turn.key for turn in (parts[0] if parts else turns) if turn.parent]
    is_whole = root is not None and root.origin is None
    return line, is_whole and not storage.conversations.loose_forks(opening)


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
