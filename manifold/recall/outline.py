"""Every turn's place, speaker and length, as arrays indexed by the turn's key."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from manifold.propositions import terms
from manifold.schemas.tensors import Array
from manifold.storage import Storage
from manifold.storage.catalog.texts import IndexState

_LENGTH_POWER = 0.1
_ROLES = {"user", "human", "assistant", "model", "system", "tool"}


def _nothing() -> Array:
    return np.zeros(1, np.int64)


@dataclass(frozen=True, eq=False)
class Outline:
    """Immutable. Key 0 is no turn: it stands before each first turn and after each last."""

    state: IndexState | None = None
    before: Array = field(default_factory=_nothing)
    after: Array = field(default_factory=_nothing)
    conversation: Array = field(default_factory=_nothing)
    speaker: Array = field(default_factory=_nothing)
    words: Array = field(default_factory=_nothing)
    conversation_codes: dict[str, int] = field(default_factory=dict)
    speaker_codes: dict[str, int] = field(default_factory=dict)
    last_turns: dict[int, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.words)

    @cached_property
    def turns(self) -> int:
        return int(np.count_nonzero(self.conversation))

    @cached_property
    def length_favour(self) -> Array:
        """Longer turns hold more to be asked about."""
        relative = (self.words + 1) / (self.words.sum() / max(self.turns, 1) + 1)
        return np.asarray(relative**_LENGTH_POWER, np.float32)

    @cached_property
    def exists(self) -> Array:
        return np.asarray(self.conversation > 0)

    @cached_property
    def postings(self) -> dict[str, tuple[Array, Array]]:
        """The turns that state and that ask about each common term that has been looked up."""
        return {}

    @cached_property
    def speakers_by_term(self) -> dict[str, list[int]]:
        """Which speakers a word in a query may be naming. "The model" names nobody."""
        named: dict[str, list[int]] = {}
        for speaker, code in self.speaker_codes.items():
            for term in [] if speaker in _ROLES else terms.terms_of(speaker):
                named.setdefault(term, []).append(code)
        return named

    def updated(self, storage: Storage) -> "Outline":
        """As the catalog is now. Inside a read."""
        now, old = storage.texts.state(), self.state
        if old is not None and old[1:4] == now[1:4]:
            return self
        if old is not None and not (
            old.deletions == now.deletions
            and old.last_turn <= now.last_turn
            and old.last_serial <= now.last_serial
        ):
            return Outline().updated(storage)
        arrays = ("before", "after", "conversation", "speaker", "words")
        grown = replace(
            self,
            state=now,
            conversation_codes=dict(self.conversation_codes),
            speaker_codes=dict(self.speaker_codes),
            last_turns=dict(self.last_turns),
            **{
                name: np.pad(getattr(self, name), (0, now.last_turn + 1 - len(self)))
                for name in arrays
            },
        )
        for turn, conversation, speaker in storage.texts.outline(old.last_turn if old else 0):
            grown._append(turn, conversation, speaker.casefold())
        for turn, words in storage.texts.lengths(old.last_serial if old else 0):
            grown.words[turn] = words
        return grown

    def _append(self, turn: int, conversation: str, speaker: str) -> None:
        code = self.conversation_codes.setdefault(conversation, len(self.conversation_codes) + 1)
        self.conversation[turn] = code
        self.speaker[turn] = self.speaker_codes.setdefault(speaker, len(self.speaker_codes) + 1)
        if last := self.last_turns.get(code):
            self.before[turn], self.after[last] = last, turn
        self.last_turns[code] = turn
