"""What a model had read when a State was taken, as far as the stored turns tell."""

import json
from typing import NamedTuple

from manifold.schemas import hashing
from manifold.schemas.names import request_id_forms
from manifold.schemas.states import State
from manifold.storage import Storage
from manifold.storage.catalog.turns import TurnRow


class Reading(NamedTuple):
    history: str
    """A hash of every turn up to the State, word for word."""
    exchange: str
    """A hash of its own prompt and reply, without regard to case or spacing."""
    conversations: list[str]
    """Its own, and then any that it branches from."""
    was_mounted: bool


class Readings:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._histories: dict[str, list[str]] = {}

    def of(self, state: State) -> Reading | None:
        """None if it has no turns, or they were erased."""
        storage, capture = self.storage, captured(self.storage, state)
        if (last := storage.turns.reply_of(capture.id)) is None:
            return None
        own = sorted(storage.turns.with_prompts(last.key), key=lambda turn: turn.position)
        # The first row stands on the prompt, and any other may stand on the reply.
        if capture.policy == "first" and len(own) > 1:
            own.pop()
        if not (words := folded(" ".join(turn.text for turn in own))):
            return None
        edges = storage.edges.into(capture.id)
        earlier = storage.states.by_ids([edge.parent for edge in edges if edge.kind == "turn"])
        return Reading(
            self._history(own[-1]),
            hashing.content_hash(words.encode()),
            [last.conversation, *filter(None, (each.conversation for each in earlier))],
            bool(
                capture.request_id
                and storage.receipts.mounted_requests(request_id_forms(capture.request_id))
            ),
        )

    def _history(self, turn: TurnRow) -> str:
        if turn.conversation not in self._histories:
            digests = self._histories[turn.conversation] = [""]
            for each in self.storage.turns.of_conversation(turn.conversation):
                # A branch stands for what came before it, so it matches only its own siblings.
                said = json.dumps([digests[-1], each.parent, each.text])
                digests.append(hashing.content_hash(said.encode()))
        return self._histories[turn.conversation][turn.position + 1]


def folded(text: str) -> str:
    """The form in which texts that differ only in case or spacing are equal."""
    return " ".join(text.casefold().split())


def captured(storage: Storage, state: State) -> State:
    """The trace that a State was reduced from, or else the State itself."""
    if state.request_id is None and state.policy in ("mean", "first", "last"):
        for edge in storage.edges.into(state.id):
            if edge.kind == "derived" and (trace := storage.states.by_id(edge.parent)):
                return trace
    return state
