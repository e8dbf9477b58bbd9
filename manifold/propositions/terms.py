"""Text analysis for the full-text index: from words to keys, and from keys to index terms.

A key is a lemma that carries meaning, or a pair of neighbouring ones. A term is a key, folded and
stemmed. Each is indexed as stated, or as only asked about, since the answer to a question lies in
the next turn; and again under each kind of proposition that holds it.

Function words give no key. They are indexed apart, as verbatim terms, for the query that has
nothing else.
"""

import functools
import string
import threading
from collections.abc import Sequence
from itertools import pairwise

import regex
import Stemmer

from manifold.propositions import introductions, tables, words
from manifold.propositions.function_words import FUNCTION_WORDS
from manifold.propositions.words import Word
from manifold.schemas import folding
from manifold.schemas.turns import Proposition

# Raise a version whenever the keys or the terms of a text could change, so that stores index again.
KEYS_VERSION = 3
TERMS_VERSION = 3

_PAIR = "_"
# FTS5 would split a term at these. Their full-width forms are free, since folding leaves none.
_ESCAPES = {ord(symbol): ord(symbol) + 0xFEE0 for symbol in string.punctuation if symbol != "."}
_ENGLISH = (Stemmer.Stemmer("english"),)
# The Persian one makes one letter of those that look alike. The Arabic one takes off the article,
# and only in a second pass the ending that the Persian one has respelt.
_ARABIC_SCRIPT = tuple(map(Stemmer.Stemmer, ("persian", "arabic", "arabic")))
_IS_ARABIC_SCRIPT = regex.compile(r"\p{Arabic}")
_STEMMER_LOCK = threading.Lock()  # A Stemmer keeps state between calls.


def keys_of(text: str) -> list[str]:
    """Return a text's lemmas in order, then pairs such as "code word", never across punctuation."""
    return keys_in(words.phrases(text))


def keys_in(phrases: list[list[Word]]) -> list[str]:
    """Like `keys_of`, for a text that is already split."""
    lemmas: list[str] = []
    pairs: list[str] = []
    for phrase in phrases:
        run = [lemma(each) for word in phrase for each in word.spellings]
        lemmas += run + [lemma(each) for word in phrase for each in word.parts]
        pairs += [f"{a} {b}" for a, b in pairwise(run) if a != b]
    return list(dict.fromkeys(lemmas + pairs))


def lemma_phrases(text: str) -> list[list[str]]:
    """Return the meaningful lemmas, in runs between punctuation."""
    runs = ([lemma(s) for word in phrase for s in word.spellings] for phrase in words.phrases(text))
    return [run for run in runs if run]


def given_keys(label: str) -> list[str]:
    """Return the keys for a label that a user gave. A label of one function word is a name."""
    if (folded := folding.casefold(label.strip())) in FUNCTION_WORDS:
        return [folded]
    return [" ".join(run) for run in lemma_phrases(label)]


@functools.lru_cache(maxsize=2**16)
def lemma(word: str) -> str:
    # The table knows no parts of speech, and would take "number" for a form of "numb".
    if word in FUNCTION_WORDS or word.endswith(("er", "est")):
        return word
    found = _lemma_table().get(word, word)
    return word if found in FUNCTION_WORDS else found


@functools.cache
def _lemma_table() -> dict[str, str]:
    table: dict[str, str] = tables.lookup_table("lemma_lookup")
    # Names are listed with their capital. Where both are listed, the common word wins.
    named = {form.casefold(): lemma for form, lemma in table.items() if not form.islower()}
    return {form: lemma.casefold() for form, lemma in (named | table).items()}


@functools.lru_cache(maxsize=2**17)
def term(key: str) -> str:
    """Return a key's index term."""
    return _PAIR.join(map(_stem, folding.fold(key).split()))


@functools.lru_cache(maxsize=2**16)
def _stem(word: str) -> str:
    if not word.isalnum() or word in FUNCTION_WORDS:
        return word.translate(_ESCAPES)
    stem = word
    with _STEMMER_LOCK:
        for stemmer in _ARABIC_SCRIPT if _IS_ARABIC_SCRIPT.match(word) else _ENGLISH:
            stem = stemmer.stemWord(stem) or stem
    # "Willing" must not find Will.
    return f"{stem}'" if stem in FUNCTION_WORDS and word != f"{stem}s" else stem


@functools.lru_cache(maxsize=2**16)
def of_word(word: str) -> frozenset[str]:
    """Return the terms of one word. A function word has none."""
    return frozenset(term(key) for key in keys_of(word) if " " not in key)


def terms_of(proposition: Proposition) -> set[str]:
    """Return the terms of a proposition's keys, and of any word that it leaves unsaid."""
    # An imported pair may come without its two words, and an imported word with its apostrophe.
    joined = " ".join(proposition.keys)
    inner = keys_of(joined.replace(" ", "\n")) if "'" in joined else []
    if (spelt_out := introductions.spell_out(proposition.text)) != proposition.text:
        inner += {"name", "old"}.intersection(keys_of(spelt_out))
    return {*map(term, {*proposition.keys, *joined.split(), *inner})}


def verbatim_terms(phrases: list[list[Word]]) -> tuple[set[str], set[str]]:
    """Return the terms for a text's function words, and those for each two in a row."""
    spelt = [word.function_word for phrase in phrases for word in phrase]
    pairs = {_verbatim(f"{a} {b}") for a, b in pairwise(spelt) if a and b}
    return {_verbatim(word) for word in spelt if word}, pairs


@functools.lru_cache(maxsize=2**14)
def _verbatim(spelt: str) -> str:
    return "'" + spelt.replace("'", "").translate(_ESCAPES).replace(" ", _PAIR)


def is_pair(term: str) -> bool:
    return _PAIR in term


def asked(term: str) -> str:
    """Return the form in which a term is indexed for a turn that only asks about it."""
    return f"¿{term}"


def of_kind(term: str, kind: str) -> str:
    """Return the form in which a term is indexed for a kind of proposition that holds it."""
    return f"{kind}→{term}"


def index_entry(text: str, propositions: Sequence[Proposition]) -> tuple[str, int]:
    """Return the text that the index holds for a turn, and how many distinct words it has."""
    by_kind = {(word, p.kind) for p in propositions for word in terms_of(p)}
    stated = {word for word, kind in by_kind if kind != "unresolved_question"}
    only_asked = {word for word, _ in by_kind} - stated
    # Filler and code yield no proposition, and can still be found.
    phrases = words.phrases(text)
    everything = stated | only_asked | {*map(term, keys_in(phrases))}
    indexed = [asked(word) if word in only_asked else word for word in everything]
    indexed += [of_kind(word, kind) for word, kind in by_kind]
    indexed += set.union(*verbatim_terms(phrases))
    return " ".join(sorted(indexed)), sum(not is_pair(word) for word in everything)
