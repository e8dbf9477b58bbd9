"""Turn a query's text into the index terms to look for."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from manifold.propositions import terms, words
from manifold.propositions.words import Word
from manifold.schemas.turns import Proposition

PHRASE = "<phrase>"
"""Stands among a query's words for its whole `phrase`. No index term is spelt like it."""
_HINT_WEIGHT = 0.25


class QueryTerms(NamedTuple):
    """What a query looks for.

    Attributes:
        words: The terms of which any one is a match.
        hints: The terms that only add to a score, such as those of pairs of words.
        phrase: For a query of only function words, the verbatim terms that a match has all of.
    """

    words: list[str]
    hints: list[str]
    phrase: frozenset[str] = frozenset()

    def weights(self) -> dict[str, float]:
        """Return every term, with what it counts for before its rarity is known."""
        return dict.fromkeys(self.words, 1.0) | dict.fromkeys(self.hints, _HINT_WEIGHT)

    def has_phrase(self, text: str) -> bool:
        """Return whether the query is a phrase, and `text` holds it."""
        return bool(self.phrase) and self.phrase <= set.union(
            *terms.verbatim_terms(words.phrases(text))
        )

    def matching(
        self, propositions: Iterable[Proposition], weights: dict[str, float]
    ) -> list[Proposition]:
        """Return the propositions that hold any of the weighted terms, heaviest first."""
        if self.phrase:
            return [p for p in propositions if self.has_phrase(p.text)]
        scored = [
            (sum(weight for term, weight in weights.items() if term in held), p)
            for p in propositions
            for held in [terms.terms_of(p)]
        ]
        return [p for weight, p in sorted(scored, key=lambda pair: -pair[0]) if weight > 0]


def parse(text: str, is_held: Callable[[str], bool]) -> QueryTerms:
    """Return the terms of a query.

    Args:
        text: The query.
        is_held: Says whether anything that is searched holds a term. Where nothing holds
            "model.generate", its parts are looked for, and where nobody is called Will, the verb.
    """
    phrases = words.phrases(text)
    found = [word for phrase in phrases for word in phrase]
    if found and all(word.function_word for word in found):
        return _only_function_words(text, found, is_held)
    keys = terms.keys_in([[_as_asked(word, is_held) for word in phrase] for phrase in phrases])
    distinct = dict.fromkeys(map(terms.term, keys))
    return QueryTerms(
        words=[term for term in distinct if not terms.is_pair(term)],
        hints=[term for term in distinct if terms.is_pair(term)],
    )


def _as_asked(word: Word, is_held: Callable[[str], bool]) -> Word:
    if not word.parts:
        return word
    if word.is_exact or any(is_held(terms.term(terms.lemma(each))) for each in word.spellings):
        return Word(word.spellings)
    # "Node.js" has "js" for a part as well as ".js", and one of the two is enough.
    return Word(tuple(part for part in word.parts if not part.startswith(".")) or word.parts)


def _only_function_words(
    text: str, found: list[Word], is_held: Callable[[str], bool]
) -> QueryTerms:
    singles, pairs = terms.verbatim_terms([found])
    if len(found) > 1:
        names = [terms.term(key) for key in terms.keys_in([[word] for word in found])]
        if any(map(is_held, names)):
            return QueryTerms(names, [])
        return QueryTerms([PHRASE], [], frozenset(pairs))
    (word,) = found
    name = terms.term(word.spellings[0] if word.spellings else word.function_word)
    # In lower case it may be meant either way, so the name is only favoured.
    if not text.islower() and is_held(name):
        return QueryTerms([name], [])
    return QueryTerms([PHRASE], [name], frozenset(singles))
