"""What the full-text index holds for a turn, and what a query looks for in it.

A term is a key, stemmed and without accents. Each is indexed as stated, or as only asked about,
since the answer to a question lies in the next turn; and again under each kind of proposition
that holds it.
"""

import functools
import threading
import unicodedata
from collections.abc import Iterable, Sequence

import regex
import Stemmer

from manifold.propositions import keys
from manifold.schemas.propositions import Proposition

VERSION = 1

_PAIR = "_"
# Marks that people leave out when they type: accents, the dots of Russian's yo, vowel points.
_OPTIONAL_MARK = regex.compile(
    r"(?<=[\p{Latin}\p{Greek}\p{Arabic}\p{Hebrew}]\p{M}*)\p{M}|(?<=\u0435)\u0308"
)
_stemmer = Stemmer.Stemmer("english")
_stemming = threading.Lock()  # A Stemmer keeps state between calls.


@functools.lru_cache(maxsize=2**17)
def term(key: str) -> str:
    bare = _OPTIONAL_MARK.sub("", unicodedata.normalize("NFD", key))
    with _stemming:
        return _PAIR.join(_stemmer.stemWords(unicodedata.normalize("NFC", bare).split()))


def terms_of(text: str) -> list[str]:
    return list(dict.fromkeys(map(term, keys.keys_of(text))))


def is_pair(term: str) -> bool:
    return _PAIR in term


def asked(term: str) -> str:
    return f"¿{term}"


def of_kind(term: str, kind: str) -> str:
    return f"{kind}→{term}"


def entry(text: str, propositions: Sequence[Proposition]) -> tuple[str, int]:
    """A turn's terms, and how many distinct words it has."""
    # An imported pair may come without its two words.
    by_kind = {
        (term(w), p.kind) for p in propositions for key in p.keys for w in (key, *key.split())
    }
    stated = {word for word, kind in by_kind if kind != "unresolved_question"}
    only_asked = {word for word, _ in by_kind} - stated
    # Filler and code yield no proposition, and can still be found.
    everything = stated | only_asked | set(terms_of(text))
    indexed = [asked(word) if word in only_asked else word for word in everything]
    indexed += [of_kind(word, kind) for word, kind in by_kind]
    return " ".join(sorted(indexed)), sum(not is_pair(word) for word in everything)


def matching(propositions: Iterable[Proposition], weights: dict[str, float]) -> list[Proposition]:
    """Those that hold any of these terms, the weightiest first."""
    scored = [(sum(weights.get(word, 0) for word in {*map(term, p.keys)}), p) for p in propositions]
    return [p for weight, p in sorted(scored, key=lambda pair: -pair[0]) if weight > 0]
