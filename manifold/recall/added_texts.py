"""Search the texts that States were added with. They are no turns, so recall never sees them."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from manifold.propositions import terms
from manifold.recall import query_terms
from manifold.recall.query_terms import PHRASE, QueryTerms
from manifold.schemas.recall import TextHit, TextQuery
from manifold.schemas.scopes import Viewer
from manifold.schemas.states import State
from manifold.schemas.turns import Turn
from manifold.storage import Storage, scopes

SPEAKER = "text"
"""The speaker of the turn that stands for an added text in a hit."""

_TEXTS_PER_READ = 4096


class AddedTexts:
    """An inverted index in memory, which the first search builds and later ones extend.

    Equal texts share an entry, as a sentence is often added at many layers.
    """

    _last_seq: int
    _seq_sum: int

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._lock = threading.Lock()
        self._clear()

    def search(
        self, query: TextQuery, viewer: Viewer | None, within: set[int] | None
    ) -> list[TextHit]:
        """Return the best texts of the States with the seqs `within`. Call it inside a read."""
        with self._lock:
            self._refresh()
            if not self._seqs:
                return []
            wanted = query_terms.parse(query.text, self._postings.__contains__)
            return list(islice(self._hits(wanted, viewer, within), query.k))

    def _refresh(self) -> None:
        """Index the texts that are new, or all of them again if any has gone."""
        labels = self._storage.labels
        if labels.text_seq_sum(self._last_seq) != self._seq_sum:
            self._clear()
        while rows := labels.texts_after(self._last_seq, _TEXTS_PER_READ):
            for seq, text in rows:
                if text not in self._seqs:
                    for term in frozenset[str]().union(*map(terms.of_word, text.split())):
                        self._postings[term].append(text)
                self._seqs[text].append(seq)
                self._last_seq, self._seq_sum = seq, self._seq_sum + seq

    def _hits(
        self, query: QueryTerms, viewer: Viewer | None, within: set[int] | None
    ) -> Iterator[TextHit]:
        """Yield hits by the rarity of the words that they hold. Ties go to the shorter text."""
        scores: defaultdict[str, float] = defaultdict(float)
        held: defaultdict[str, int] = defaultdict(int)
        for term in query.words:
            found = self._with_phrase(query) if term == PHRASE else self._postings.get(term, [])
            rarity = math.log1p((len(self._seqs) - len(found) + 0.5) / (len(found) + 0.5))
            for text in found:
                scores[text] += rarity
                held[text] += 1
        for text in sorted(scores, key=lambda text: (-scores[text], len(text))):
            seqs = [seq for seq in self._seqs[text] if within is None or seq in within]
            states = self._storage.states.by_seqs(seqs) if seqs else []
            if states := scopes.visible(self._storage, states, viewer):
                yield _hit(text, states, scores[text], held[text] / len(query.words))

    def _with_phrase(self, query: QueryTerms) -> list[str]:
        return [text for text in self._seqs if query.has_phrase(text)]

    def _clear(self) -> None:
        self._seqs: defaultdict[str, list[int]] = defaultdict(list)
        self._postings: defaultdict[str, list[str]] = defaultdict(list)
        self._last_seq = self._seq_sum = 0


def _hit(text: str, states: list[State], score: float, coverage: float) -> TextHit:
    states = sorted(states, key=lambda state: -state.layer)
    unknown = {"conversation": "", "time": None, "tokenizer": None, "token_count": None}
    turn = Turn.model_validate(
        unknown | {"position": 1, "id": states[0].id, "speaker": SPEAKER, "text": text}
    )
    return TextHit(
        turn=turn, propositions=[], states=states, score=score, coverage=coverage, direct=True
    )
