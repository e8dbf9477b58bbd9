"""Text analysis for the full-text index: from text to keys, and from keys to index terms.

A key is a lemma that carries meaning, or a pair of neighbouring ones. Function words give no key,
so they never select anything.

A term is a key, stemmed and without accents. Each is indexed as stated, or as only asked about,
since the answer to a question lies in the next turn; and again under each kind of proposition that
holds it.
"""

import functools
import gzip
import importlib.util
import json
import threading
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path

import regex
import Stemmer

from manifold.schemas.turns import Proposition

# Raise a version whenever the keys or the terms of a text could change, so that stores index again.
KEYS_VERSION = 1
TERMS_VERSION = 1

# spaCy's own stop list is not used, because it drops "name", "call", "first", "show" and numbers.
FUNCTION_WORDS = frozenset(
    """
    a an the this that these those some any each every either neither both all such other another
    i me my mine myself we us our ours ourselves you your yours yourself yourselves he him his
    himself she her hers herself it its itself they them their theirs themselves something
    anything everything nothing someone anyone everyone somebody anybody everybody nobody who whom
    whose what which when where why how whoever whatever whichever whenever wherever be am is are
    was were been being have has had having do does did doing done can cannot could may might must
    shall should will would ought gonna not no nor never none yes and or but so yet if then than
    because since as although though while whether unless until of to in on at by for with from
    into onto about over under between among through during before after above below against
    within without upon toward towards via per across around up down out off there here now again
    also too very just only even ever still quite rather really much many more most less least
    however therefore thus else oh ok okay please
    """.split()
)

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]"
_TOKEN = regex.compile(
    rf"(?P<unspaced>[{_UNSPACED}]+)|(?P<word>\d+(?:\.\d+)+|{_LETTER}+(?:'{_LETTER}+)*)"
    r"|(?P<stop>[.!?;:,\n\u3002\u3001])",
    regex.V1,
)
_CLITIC = regex.compile(r"(?:'(?:s|m|d|re|ve|ll))+$")
_LONGEST_WORD = 64

_PAIR = "_"
# Marks that people leave out when they type: accents, the dots of Russian's yo, vowel points.
_OPTIONAL_MARK = regex.compile(
    r"(?<=[\p{Latin}\p{Greek}\p{Arabic}\p{Hebrew}]\p{M}*)\p{M}|(?<=\u0435)\u0308"
)
_STEMMER = Stemmer.Stemmer("english")
_STEMMER_LOCK = threading.Lock()  # A Stemmer keeps state between calls.


def keys_of(text: str) -> list[str]:
    """Return a text's lemmas in order, then pairs such as "code word", never across punctuation."""
    phrases = lemma_phrases(text)
    pairs = [f"{a} {b}" for phrase in phrases for a, b in pairwise(phrase) if a != b]
    return list(dict.fromkeys([*(lemma for phrase in phrases for lemma in phrase), *pairs]))


def lemma_phrases(text: str) -> list[list[str]]:
    """Return the meaningful lemmas, in runs between punctuation."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    phrases: list[list[str]] = [[]]
    for token in _TOKEN.finditer(folded):
        if token.lastgroup == "stop":
            phrases.append([])
        elif token.lastgroup == "unspaced":
            phrases += [[piece] for piece in _character_pairs(token[0])] + [[]]
        elif lemma := _lemma(token[0][:_LONGEST_WORD]):
            phrases[-1].append(lemma)
    return [phrase for phrase in phrases if phrase]


def _character_pairs(run: str) -> list[str]:
    """Key a script without spaces by overlapping pairs. A Han character is also a key by itself."""
    pairs = [a + b for a, b in pairwise(run)] or [run]
    return pairs + (regex.findall(r"\p{Han}", run) if len(run) > 1 else [])


@functools.lru_cache(maxsize=2**16)
def _lemma(word: str) -> str | None:
    word = _CLITIC.sub("", word)
    if word.endswith("n't") or word in FUNCTION_WORDS:
        return None
    # The table knows no parts of speech, and would take "number" for a form of "numb".
    lemma = word if word.endswith(("er", "est")) else _lemma_table().get(word, word)
    return word if lemma in FUNCTION_WORDS else lemma


@functools.cache
def _lemma_table() -> dict[str, str]:
    """Read spaCy's lemma table without importing spaCy, so that a query need not wait for it."""
    package = importlib.util.find_spec("spacy_lookups_data")
    assert package is not None and package.origin is not None
    path = Path(package.origin).parent / "data" / "en_lemma_lookup.json.gz"
    table: dict[str, str] = json.loads(gzip.decompress(path.read_bytes()))
    # Names are listed with their capital. Where both are listed, the common word wins.
    named = {form.casefold(): lemma for form, lemma in table.items() if not form.islower()}
    return {form: lemma.casefold() for form, lemma in (named | table).items()}


@functools.lru_cache(maxsize=2**17)
def term(key: str) -> str:
    """Return a key's index term."""
    bare = _OPTIONAL_MARK.sub("", unicodedata.normalize("NFD", key))
    with _STEMMER_LOCK:
        return _PAIR.join(_STEMMER.stemWords(unicodedata.normalize("NFC", bare).split()))


def terms_of(text: str) -> list[str]:
    """Return the distinct terms of a text, in the order of its keys."""
    return list(dict.fromkeys(map(term, keys_of(text))))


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
    """Return the propositions that hold any of the weighted terms, heaviest first."""
    scored = [(sum(weights.get(word, 0) for word in {*map(term, p.keys)}), p) for p in propositions]
    return [p for weight, p in sorted(scored, key=lambda pair: -pair[0]) if weight > 0]
