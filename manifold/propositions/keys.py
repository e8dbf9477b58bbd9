"""Keys: the lemmas that carry meaning, and pairs of them. Function words never select anything.

This reads spaCy's lemma table without importing spaCy, so that a query need not wait for it.
"""

import functools
import gzip
import importlib.util
import json
import unicodedata
from itertools import pairwise
from pathlib import Path

import regex

VERSION = 1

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


def keys_of(text: str) -> list[str]:
    """Lemmas in order, then pairs such as "code word". A pair never crosses punctuation."""
    phrases = lemma_phrases(text)
    pairs = [f"{a} {b}" for phrase in phrases for a, b in pairwise(phrase) if a != b]
    return list(dict.fromkeys([*(lemma for phrase in phrases for lemma in phrase), *pairs]))


def lemma_phrases(text: str) -> list[list[str]]:
    """The meaningful lemmas, in runs between punctuation."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    phrases: list[list[str]] = [[]]
    for token in _TOKEN.finditer(folded):
        if token.lastgroup == "stop":
            phrases.append([])
        elif token.lastgroup == "unspaced":
            phrases += [[piece] for piece in _pieces(token[0])] + [[]]
        elif lemma := _lemma(token[0][:_LONGEST_WORD]):
            phrases[-1].append(lemma)
    return [phrase for phrase in phrases if phrase]


def _pieces(run: str) -> list[str]:
    """A script without spaces is keyed by overlapping pairs; a Han character is a word too."""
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
    package = importlib.util.find_spec("spacy_lookups_data")
    assert package is not None and package.origin is not None
    path = Path(package.origin).parent / "data" / "en_lemma_lookup.json.gz"
    table: dict[str, str] = json.loads(gzip.decompress(path.read_bytes()))
    # Names are listed with their capital. Where both are listed, the common word wins.
    named = {form.casefold(): lemma for form, lemma in table.items() if not form.islower()}
    return {form: lemma.casefold() for form, lemma in (named | table).items()}
