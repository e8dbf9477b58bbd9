"""Pair States by their stored text, by position, or from a list. No pair is ever guessed."""

import json
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from manifold import limits, validation
from manifold.errors import Conflict, InvalidInput, NotFound, TooLarge
from manifold.schemas import hashing
from manifold.schemas.names import request_id_forms
from manifold.schemas.states import Ref, State
from manifold.storage import Storage, refs
from manifold.storage.catalog.turns import TurnRow
from manifold.validation import counted

ListedPair = tuple[Ref, Ref] | tuple[Ref, Ref, str | int | None]
"""A source, a target and optionally a group, as a user lists them."""


class StatePair(NamedTuple):
    source: State
    target: State
    group: str | None = None

    @property
    def states(self) -> tuple[State, State]:
        return self.source, self.target


@dataclass
class PairedStates:
    """The pairs that were found, with a warning about any States that were left out."""

    pairs: list[StatePair]
    warnings: list[str] = field(default_factory=list)


def by_text(storage: Storage, sources: Sequence[State], targets: Sequence[State]) -> PairedStates:
    """Pair States whose models had read the same conversation, word for word, under no mount."""
    reader = ContextReader(storage)

    def by_history(states: Sequence[State]) -> dict[str, State]:
        # In reverse, so that the first State of each text is the one that stays.
        found = ((reader.context_of(state), state) for state in reversed(states))
        return {each.history_hash: state for each, state in found if each and not each.was_mounted}

    left, right = by_history(sources), by_history(targets)
    pairs = [StatePair(left[history], right[history]) for history in sorted(left.keys() & right)]
    if len(pairs) == len(sources) == len(targets):
        return PairedStates(pairs)
    rule = (
        "A State pairs by text only if it ran under no mount and its stored turns are the other's, "
        "the reply included unless its policy is `first`."
    )
    if not pairs:
        raise InvalidInput(
            f"None of {counted(len(sources), 'source')} has the text of any of "
            f"{counted(len(targets), 'target')}. {rule} List the pairs, or if the selections are "
            "in the same order, say so with --in-order."
        )
    warning = (
        f"Left out {counted(len(sources) - len(pairs), 'source')} and "
        f"{counted(len(targets) - len(pairs), 'target')} that repeat a text or have no "
        f"partner. {rule}"
    )
    return PairedStates(pairs, [warning])


def in_order(sources: Sequence[State], targets: Sequence[State]) -> PairedStates:
    """Pair the first source with the first target, and so on."""
    if len(sources) != len(targets):
        raise InvalidInput(
            f"{counted(len(sources), 'source')} and {counted(len(targets), 'target')} cannot pair "
            "in order. Select equally many, or list the pairs."
        )
    return PairedStates([StatePair(*both) for both in zip(sources, targets, strict=True)])


def from_list(storage: Storage, rows: Iterable[ListedPair]) -> PairedStates:
    """Resolve the refs of listed pairs. Either every pair has a group, or none has."""
    pairs: list[StatePair] = []
    for number, row in enumerate(rows if isinstance(rows, Iterable) else [rows], 1):
        if not isinstance(row, tuple | list) or len(row) not in (2, 3):
            raise InvalidInput(
                f"Pair {number} is {validation.quoted(row)}. Give a source, a target and perhaps a "
                "group."
            )
        if number > limits.SELECTED:
            raise TooLarge(f"That is over {limits.SELECTED:,} pairs. Use fewer.")
        try:
            source, target = (refs.resolve(storage, ref) for ref in row[:2])
            group = None if len(row) == 2 or row[2] is None else group_name(row[2])
        except (NotFound, Conflict, InvalidInput) as error:
            raise type(error)(f"Pair {number}: {error}", error.candidates) from None
        pairs.append(StatePair(source, target, group))
        if (group is None) != (pairs[0].group is None):
            raise InvalidInput(f"Of pairs 1 and {number}, one has a group. Give all one, or none.")
    return PairedStates(pairs)


def group_name(group: object) -> str:
    """Validate a group's label. A whole number is the same group as its digits."""
    return validation.label(str(group) if isinstance(group, numbers.Integral) else group, "A group")


class TextContext(NamedTuple):
    """What a model had read when a State was captured, as far as the stored turns tell."""

    history_hash: str
    """Of every turn up to the State, word for word."""
    exchange_hash: str
    """Of the State's own prompt and reply, ignoring case and spacing."""
    conversations: list[str]
    """The State's own conversation, and then any that it branches from."""
    was_mounted: bool


class ContextReader:
    """Looks up the text behind States, and hashes each conversation only once."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._history_hashes: dict[str, list[str]] = {}

    def context_of(self, state: State) -> TextContext | None:
        """Return a State's context, or None if it has no turns or they were erased."""
        storage, capture = self._storage, original_capture(self._storage, state)
        if (reply := storage.turns.reply_of(capture.id)) is None:
            return None
        turns = storage.turns.of_state(capture.id)
        # The first row depends only on the prompt. Any other may depend on the reply.
        if capture.policy == "first" and len(turns) > 1:
            turns.pop()
        if not (text := fold_text(" ".join(turn.text for turn in turns))):
            return None
        edges = storage.edges.into(capture.id)
        earlier = storage.states.by_ids([edge.parent for edge in edges if edge.kind == "turn"])
        request = capture.request_id
        return TextContext(
            self._history_hash(turns[-1]),
            hashing.content_hash(text.encode()),
            [reply.conversation, *filter(None, (each.conversation for each in earlier))],
            bool(request and storage.receipts.mounted_requests(request_id_forms(request))),
        )

    def _history_hash(self, turn: TurnRow) -> str:
        if turn.conversation not in self._history_hashes:
            chain = self._history_hashes[turn.conversation] = [""]
            for each in self._storage.turns.of_conversation(turn.conversation):
                # A branch's parent stands for what came before, so it matches only its siblings.
                link = json.dumps([chain[-1], each.parent, each.text])
                chain.append(hashing.content_hash(link.encode()))
        return self._history_hashes[turn.conversation][turn.position + 1]


def original_capture(storage: Storage, state: State) -> State:
    """Return the trace that a State was reduced from, or else the State itself."""
    if state.request_id is None and state.policy in ("mean", "first", "last"):
        for edge in storage.edges.into(state.id):
            if edge.kind == "derived" and (trace := storage.states.by_id(edge.parent)):
                return trace
    return state


def fold_text(text: str) -> str:
    """Normalize text, so that texts which differ only in case or spacing are equal."""
    return " ".join(text.casefold().split())
