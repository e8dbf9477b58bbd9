"""Arrays that describe every turn, and the turns that hold each common term, kept in memory.

Both grow with the catalog: a query after a write reads only what that write added.
"""

import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from manifold.codecs import chat
from manifold.propositions import terms, words
from manifold.schemas import folding
from manifold.schemas.exchanges import REASONING
from manifold.schemas.scopes import Viewer
from manifold.schemas.tensors import Array
from manifold.schemas.turns import NOTE_NAME
from manifold.storage import Storage
from manifold.storage.catalog.text_index import IndexState

_MIN_CACHED_POSTINGS = 200
_COLUMNS = {
    "before": np.int64,
    "after": np.int64,
    "conversation": np.int32,
    "scope": np.int32,
    "speaker": np.int32,
    "role": np.int8,
    "words": np.int32,
    "is_note": np.bool_,
    "in_experiment": np.bool_,
}


class Role(IntEnum):
    """What sort of speaker a turn has."""

    PERSON = 1
    MODEL = 2
    TOOL = 3
    BACKSTAGE = 4
    """Instructions, reasoning and titles, which nobody said in the conversation."""


_ROLES = {
    **dict.fromkeys(("user", "human"), Role.PERSON),
    **dict.fromkeys(chat.MODEL_SPEAKERS, Role.MODEL),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), Role.TOOL),
    **dict.fromkeys(("tool_response", "function_response"), Role.TOOL),
    **dict.fromkeys(("system", "developer", REASONING, chat.TITLE), Role.BACKSTAGE),
    **dict.fromkeys(("tool_call", "function_call"), Role.BACKSTAGE),
}


def name_terms(speaker: str) -> frozenset[str]:
    """Return the terms of a speaker's name, in which even a function word is a name.

    A role, such as "model", names nobody.
    """
    if (speaker := folding.casefold(speaker)) in _ROLES:
        return frozenset()
    phrases = words.phrases(speaker)
    spelt_alike = [word.function_word for phrase in phrases for word in phrase]
    return frozenset(terms.term(key) for key in terms.keys_in(phrases) + spelt_alike if key)


@dataclass(eq=False)
class _Tables:
    """What all the layouts share until a turn is deleted or changes scope. It only grows."""

    state: IndexState
    columns: dict[str, Array] = field(
        default_factory=lambda: {name: np.zeros(1, kind) for name, kind in _COLUMNS.items()}
    )
    conversation_codes: dict[str, int] = field(default_factory=dict)
    scope_codes: dict[str | None, int] = field(default_factory=dict)
    speaker_codes: dict[str, int] = field(default_factory=dict)
    speakers_by_term: dict[str, list[int]] = field(default_factory=dict)
    last_turns: dict[int, int] = field(default_factory=dict)
    last_indexed: int = 0
    postings: dict[frozenset[str], tuple[Array, int]] = field(default_factory=dict)
    """For common terms, the turns that hold one, and the last turn that was looked at."""


class TurnLayout:
    """The turns of one catalog read, in arrays indexed by their keys.

    Key 0 is no turn: it stands before each first turn and after each last.

    Attributes:
        before: The key of the previous turn in the conversation.
        conversation: The code of its conversation in `conversation_codes`, or 0 for no turn.
        speaker: The code of its speaker in `speaker_codes`.
        role: Its speaker's `Role`.
        words: How many distinct words it has.
        is_note: Whether `remember` stored it.
        in_experiment: Whether an experiment made it.
    """

    def __init__(self, storage: Storage, tables: _Tables, state: IndexState) -> None:
        self.state = state
        columns = {name: column[: state.last_turn + 1] for name, column in tables.columns.items()}
        self.before, self._after = columns["before"], columns["after"]
        self.conversation, self.words = columns["conversation"], columns["words"]
        self._scope, self._scope_codes = columns["scope"], tables.scope_codes
        self.speaker, self.role = columns["speaker"], columns["role"]
        self.is_note, self.in_experiment = columns["is_note"], columns["in_experiment"]
        self.conversation_codes = tables.conversation_codes
        self.speaker_codes = tables.speaker_codes
        self.speakers_by_term = tables.speakers_by_term
        self._text_index = storage.text_index
        self._last_indexed = tables.last_indexed
        # A read that began before the latest write may not fill in what later ones will trust.
        self._postings = tables.postings if state[1:4] == tables.state[1:4] else {}

    def __len__(self) -> int:
        return len(self.words)

    def after(self, turns: Array) -> Array:
        """Return the key of the next turn in the conversation, for each of these."""
        following = self._after[turns]
        return np.where(following < len(self), following, 0)

    def role_of(self, turn: int) -> Role | None:
        return Role(code) if (code := int(self.role[turn])) else None

    def seen_by(self, viewer: Viewer | None) -> Array:
        """Return a new mask of the turns of a caller's scope, or for None of all the turns."""
        if viewer is None:
            return self.conversation > 0
        return np.asarray(self._scope == self._scope_codes.get(viewer.scope, -1))

    def turns_with(self, any_of: Collection[str]) -> Array:
        """Return the turns that hold any of these terms."""
        key = frozenset(any_of)
        turns, seen = self._postings.get(key, (np.zeros(0, np.int64), 0))
        if seen > self._last_indexed:
            return turns[: np.searchsorted(turns, len(self))]
        if seen < self._last_indexed:
            turns = np.concatenate([turns, self._text_index.turns_with(key, after=seen)])
            if len(turns) >= _MIN_CACHED_POSTINGS:
                self._postings[key] = turns, self._last_indexed
        return turns

    def spoken_by(self, term: str) -> Array:
        """Return the mask of the turns whose speaker's name has this term."""
        return np.isin(self.speaker, self.speakers_by_term.get(term, []))


class LayoutCache:
    """Keeps a store's layout up to date. Thread-safe."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._lock = threading.Lock()
        self._tables: _Tables | None = None

    def current(self) -> TurnLayout:
        """Return the layout as the catalog has it now. Call it inside a catalog read."""
        with self._lock:
            now = self._storage.text_index.state()
            tables, self._tables = self._tables, None  # An error must not leave half an update.
            if tables is None or tables.state.deletions != now.deletions:
                tables = _Tables(now._replace(last_turn=0, last_serial=0))
            if now.last_turn > tables.state.last_turn or now.last_serial > tables.state.last_serial:
                self._add_turns(tables, now.last_turn)
                self._add_word_counts(tables)
                tables.state = now
            self._tables = tables
            return TurnLayout(self._storage, tables, now)

    def _add_turns(self, tables: _Tables, last_turn: int) -> None:
        columns = tables.columns
        if last_turn >= len(columns["words"]):
            room = last_turn + last_turn // 4 + 1 - len(columns["words"])
            columns.update({name: np.pad(column, (0, room)) for name, column in columns.items()})
        conversations = tables.conversation_codes
        new_turns = self._storage.text_index.speakers_after(tables.state.last_turn)
        for turn, conversation, spelt in new_turns:
            code = conversations.setdefault(conversation, len(conversations) + 1)
            speaker = folding.casefold(spelt)
            if speaker not in tables.speaker_codes:
                tables.speaker_codes[speaker] = len(tables.speaker_codes) + 1
                for term in name_terms(speaker):
                    tables.speakers_by_term.setdefault(term, []).append(len(tables.speaker_codes))
            columns["conversation"][turn] = code
            columns["speaker"][turn] = tables.speaker_codes[speaker]
            columns["role"][turn] = _ROLES.get(speaker, Role.PERSON)
            if NOTE_NAME.fullmatch(conversation):
                columns["is_note"][turn] = True
            if last := tables.last_turns.get(code):
                columns["before"][turn], columns["after"][last] = last, turn
            tables.last_turns[code] = turn
        marked = self._storage.experiments.marked_turns(turn for turn, _, _ in new_turns)
        columns["in_experiment"][marked] = True
        scopes = tables.scope_codes
        for turn, scope in self._storage.conversations.scopes_after(tables.state.last_turn):
            columns["scope"][turn] = scopes.setdefault(scope, len(scopes) + 1)

    def _add_word_counts(self, tables: _Tables) -> None:
        counts = self._storage.text_index.word_counts_after(tables.state.last_serial)
        if not counts:
            return
        turns, word_counts = np.array(counts).T
        tables.columns["words"][turns] = word_counts
        if turns.min() <= tables.last_indexed:  # An older turn's terms have changed.
            tables.postings = {}
        tables.last_indexed = max(tables.last_indexed, int(turns.max()))
