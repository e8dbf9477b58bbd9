"""Split a text into words, each with the spellings by which it can be found.

Boundaries are those of Unicode's UAX 29, as the `regex` package implements them, tailored for
search: a technical term keeps its symbols, operators and emoji are terms, an identifier is split at
its underscores, and scripts without spaces are cut into pairs of characters.
"""

import functools
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import regex

from manifold.codecs import json_text
from manifold.propositions import function_words, segmentation
from manifold.propositions.function_words import ALSO_NOUNS, FUNCTION_WORDS, QUESTION_WORDS
from manifold.schemas import folding


class Word(NamedTuple):
    """One word of a text. Its spellings are case-folded.

    Attributes:
        spellings: What it is found by, and what a query for it looks for.
        parts: What else it is found by, such as "node" for "Node.js".
        is_exact: Whether a query for it must not settle for its parts.
        function_word: The word itself, if it is spelt like a function word. It then has spellings
            only where it is a name.
    """

    spellings: tuple[str, ...]
    parts: tuple[str, ...] = ()
    is_exact: bool = False
    function_word: str = ""


def _compile(pattern: str) -> "regex.Pattern[str]":
    return regex.compile(pattern, regex.V1 | regex.VERBOSE)


_LONGEST_WORD = 64
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[[\p{{L}}\p{{N}}]--[{_UNSPACED}]]"

# A zero-width space, or a raised character such as a footnote's number, may stand inside a word or
# between two. Each becomes a joint, which UAX 29 keeps inside the word.
_JOINT = "\u200c"
_MAY_BE_JOINT = _compile(r"\u200b | (?=\p{Dt=Super}) (?<!\p{Dt=Super})")
_FRACTION = _compile(r"(?=\p{Dt=Fraction})")
_INVISIBLE = _compile(f"[{folding.INVISIBLE}--[{_JOINT}]]")
_IDLE_JOINTS = _compile(
    rf"(?<![{_LETTER}\p{{M}}{_JOINT}]) {_JOINT}++ | (?<!{_JOINT}) {_JOINT}++ (?!{_LETTER})"
)
_TYPED = str.maketrans(
    dict.fromkeys("\u2018\u2019\u02bb\u02bc\u00b4\u05f3", "'")
    | dict.fromkeys("\u2010\u2011\u2013\u2212", "-")
    | {"\u266f": "#", "\u05f4": '"'}
)

_DETACHED = rf"(?<![{_LETTER}\p{{M}}_.)\]%°+\#\-])"
_TOKEN = _compile(
    rf"""(
      [A-Za-z]++ (?= [\ ,!?] | \.\  )  # Most words need no closer look.
    | [{_UNSPACED}]+
    | {_DETACHED} (?: --[A-Za-z][A-Za-z\d\-]* | -[A-Za-z][A-Za-z\d]? ) (?!{_LETTER})  # --force, -f
    | (?: {_DETACHED} - (?=[\p{{Sc}}.]?\d) )?                                       # -5
      (?: \p{{Sc}} (?=\.?\d) )?                                                     # $5
      (?: {_DETACHED} \. )?                                                         # .NET
      (?: \d{{1,9}} (?:\.\d{{1,9}})? [eE][\-+]\d+                                   # 1e-5
        | {_LETTER} \p{{M}}*+ (?: . \p{{M}}*+ )*? (?= (?w:\b) | [_:;\s{_UNSPACED}] | \Z )
      )
      (?: (?<=\d) \ ?[%\p{{Sc}}] (?!{_LETTER})                                      # 5%
        | (?: (?<=[A-Za-z]) (?: \+\+ (?![A-Za-z]) | \+ (?!{_LETTER}) )              # C++
            | (?<=(?<!{_LETTER})[A-Za-z]) \# (?![A-Za-z])                           # F#
            | (?<=(?<!{_LETTER})(?:[a-z]|[A-Z]{{1,4}})) \* (?![{_LETTER}*(])        # A*
            | (?<=(?<!{_LETTER})(?i:[a-fo]|ab|rh)) - (?![{_LETTER}\->=])            # B-
          )
      )?
      (?: 's (?!{_LETTER}) )?
    )"""
)
_SIGN = _compile(
    r"""(?<![=!<>:+\-*/%&|])
        (?: [=!]== | <=> | (?://|\*\*|<<|>>|[=!<>:+\-*/%&|]) =
          | [=\-|<>]> | <[\-<] | && | \|\|
        )
        (?![=<>&|])
      | \p{Regional_Indicator}{2} | [[\p{Extended_Pictographic}\p{Sm}]--\p{ASCII}]"""
)
_MAY_HAVE_SIGN = _compile(r"[=<>&|\P{ASCII}]")
_COMPOUND = _compile(
    rf"(?<![{_LETTER}\p{{M}}\-]) \p{{L}}{_LETTER}*+ (?: -{_LETTER}++ ){{1,2}}+ (?!-{_LETTER})"
)
_SENTENCE_END = _compile(r"[\p{Sentence_Terminal}\n]")
_PAUSE = _compile(r"[\p{Terminal_Punctuation}\n]")

_IS_UNSPACED = _compile(f"[{_UNSPACED}]")
_CLITIC = regex.compile(r"(?i)(?:'(?:s|m|d|re|ve|ll)){1,3}$")
_SYMBOLS = _compile(
    r"(?P<sign>-?) (?P<unit>\p{Sc}?) (?P<dot>\.?) (?P<bare>.+?) \ ?(?P<end>\+\+|[+\-\#*%\p{Sc}]|)"
)
_THOUSANDS = _compile(r"\d{1,3} (?:[,']\d{3})+ (?:\.\d+)? \p{L}*")
_INITIALS = _compile(r"\p{L} (?:\.\p{L})+")
_DOT = _compile(r"(?<!\d)\. | \.(?!\d)")
_DECIMAL = _compile(r"(\p{L}*) (\d+\.\d+) [\d.]* (\p{L}*)")
_APOSTROPHE = _compile("['\"·]")
_HUMP = _compile(r"(?<=[\p{Ll}\d]) (?=\p{Lu})")
_MEASURE = _compile(r"(\d+) (?: (?i:st|nd|rd|th|\p{L}) | (\p{L}+) )")
_NUMBERED = _compile(r"(\p{L}{3,}) (\d+)")
_BARE_NEGATION = _compile(
    "(?: do|does|did|is|are|was|were|ai|has|have|had|ca|wo|could|would|should|must|need ) nt"
)
_BARE_CLITIC = _compile("(?: you|they ) re | (?: i|you|we|they ) ve | (?: that|what|there ) s")


def phrases(text: str) -> list[list[Word]]:
    """Return the words of a text, in runs between punctuation.

    Operators, emoji and joined spellings, such as "wifi" for "Wi-Fi", come last and each by itself.
    """
    text = segmentation.unwrap_emphasis(visible(json_text.readable_within(text)))
    found: list[list[Word]] = []
    for gaps, tokens in _sentences(text):
        found.append([])
        for gap, token, word in zip(gaps, tokens, _words(gaps, tokens), strict=False):
            if token[0] > "\x7f" and _IS_UNSPACED.match(token):
                found += [*([piece] for piece in _character_pairs(token)), []]
            elif gap != " " and _PAUSE.search(gap):
                found.append([word])
            else:
                found[-1].append(word)
    found += [[Word((), (part,))] for part in _signs_and_compounds(text)]
    return [phrase for phrase in found if phrase]


def visible(text: str) -> str:
    """Return a text in NFKC, with plain apostrophes, and with nothing invisible but its joints."""
    if text.isascii():
        return text
    jointed = _MAY_BE_JOINT.sub(_JOINT, _FRACTION.sub(" ", text.translate(_TYPED)))
    return str(_IDLE_JOINTS.sub("", unicodedata.normalize("NFKC", _INVISIBLE.sub("", jointed))))


def _signs_and_compounds(text: str) -> Iterable[str]:
    signs = _SIGN.findall(text) if _MAY_HAVE_SIGN.search(text) else []
    compounds = _COMPOUND.findall(text) if "-" in text else []
    return dict.fromkeys(_meaningful([*signs, *(each.replace("-", "") for each in compounds)]))


def _sentences(text: str) -> Iterator[tuple[list[str], list[str]]]:
    """Yield each sentence's tokens, after the gaps around them, of which there is one more."""
    pieces = _TOKEN.split(f" {text} ")
    gaps, tokens, start = pieces[::2], pieces[1::2], 0
    for end, gap in enumerate(gaps[1:], 1):
        if end == len(tokens) or (gap != " " and _SENTENCE_END.search(gap)):
            yield gaps[start : end + 1], tokens[start:end]
            start = end


def _words(gaps: list[str], tokens: list[str]) -> list[Word]:
    """Read a sentence's tokens, and give spellings to the function words that are names."""
    words = [_cached_word(t) if len(t) <= _LONGEST_WORD else _word(t) for t in tokens]
    places = [place for place, word in enumerate(words) if word.function_word]
    if len(places) > 1 and all(t[0].isupper() or t[0].isdigit() for t in tokens):
        tokens = [token.lower() for token in tokens]  # Where all is capitals, they tell nothing.
    asks = "?" in gaps[-1] or words[0].function_word in QUESTION_WORDS
    for place in places:
        token, left, right = tokens[place], gaps[place], gaps[place + 1]
        in_identifier = "_" in (left, right)
        written, _, clitic = token.partition("'")
        is_ordinary = written.islower() and written not in ALSO_NOUNS and not in_identifier
        if is_ordinary or "n't" in words[place].function_word:
            continue
        before = tokens[place - 1] if place and left == " " else ""
        after = tokens[place + 1] if place + 1 < len(tokens) and right == " " else ""
        # A word that takes a clitic stands where "is" could follow.
        after = "is" if clitic else after
        if in_identifier or function_words.is_name(written, before, after, in_question=asks):
            words[place] = words[place]._replace(spellings=(folding.casefold(written),))
    return words


def _word(token: str) -> Word:
    bare = _CLITIC.sub("", token)
    folded = folding.casefold(bare)
    if _BARE_NEGATION.fullmatch(folded):
        return Word((), function_word=f"{folded[:-1]}'t")
    if folded in FUNCTION_WORDS or folded.endswith("n't") or _BARE_CLITIC.fullmatch(folded):
        return Word((), function_word=folding.casefold(token)[:_LONGEST_WORD])
    if bare.startswith("-") and bare.lstrip("-")[0].isalpha():
        parts = [part for part in bare.split("-") if len(part) > 1]
        return Word(_spelt([bare]), _meaningful(parts), is_exact=True)
    sign, unit, dot, bare, end = _SYMBOLS.fullmatch(bare).groups()
    plain = _plain_word(bare)
    if not (sign or unit or dot or end):
        return plain
    if end and unicodedata.category(end[0]) == "Sc":
        unit, end = end, ""
    if bare[0].isdigit():  # "$5" is found by "5", but "-5" only by "-5".
        parts = [sign + dot + each for each in plain.spellings] if unit or end else []
    elif (end and len(bare) <= 3) or (dot and bare.isupper()):  # C++ is no C, and .NET no net.
        parts = []
    else:
        parts = [*plain.spellings, *plain.parts]
    return Word(
        _spelt([sign + unit + dot + _ungrouped(bare) + end]), _meaningful(parts), is_exact=True
    )


_cached_word = functools.lru_cache(maxsize=2**16)(_word)


def _plain_word(word: str) -> Word:
    """Read a word that has no symbol at either end."""
    word = _ungrouped(word)
    if _INITIALS.fullmatch(word):
        return Word(_spelt([word.replace(".", "")]))
    if "," in word:
        return Word(_spelt(word.split(",")))
    if len(pieces := _DOT.split(word)) > 1:
        # Each link is a spelling, so that "torch.nn" finds "torch.nn.Linear".
        links = _spelt(f"{a}.{b}" for a, b in pairwise(pieces))
        apart = [_word(each) for each in (pieces[0], *(f".{p}" for p in pieces[1:] if p)) if each]
        return Word(links, _meaningful(s for each in apart for s in each.spellings + each.parts))
    if len(pieces := _APOSTROPHE.split(word)) > 1:
        # A short piece is an elided article or a suffix, as in "l'hôtel" and "Ankara'da".
        enough = min(3, max(map(len, pieces)))
        stems = [p for p in pieces if len(p) >= enough or (len(p) > 1 and not p.islower())]
        return Word(_spelt(stems), _spelt(["".join(pieces)]))
    if decimal := _DECIMAL.fullmatch(word):  # "3.11" finds "v3.11.7".
        parts = [part for part in decimal.groups() if len(part) > 1 and part != word]
        return Word(_spelt([word]), _meaningful(parts), is_exact=True)
    if measure := _MEASURE.fullmatch(word):  # "10km" is found by "10 km", and "5th" by "5".
        return Word(_spelt([word]), _meaningful(filter(None, measure.groups())))
    # "getUser" is an identifier, while "JavaScript" is a name that has nothing to do with Java.
    pieces = _HUMP.split(word) if word[0].islower() and _JOINT not in word else word.split(_JOINT)
    if numbered := _NUMBERED.fullmatch(word):  # "covid" finds "covid19", which finds no other.
        pieces += numbered.groups()
    inner = _meaningful(p for p in pieces if 1 < len(p) < len(word))
    return Word(_spelt([word]), inner, is_exact=bool(numbered))


def _ungrouped(word: str) -> str:
    return word.replace(",", "").replace("'", "") if _THOUSANDS.fullmatch(word) else word


def _character_pairs(run: str) -> list[Word]:
    """Cut a run without spaces into overlapping pairs. A Han character is also a word by itself."""
    if len(run) == 1:
        return [Word((run,))]
    first, *rest = [a + b for a, b in pairwise(run)] + regex.findall(r"\p{Han}", run)
    # A Korean noun of one syllable is written together with its particle.
    noun = tuple(regex.findall(r"^\p{Hangul}", run))
    return [Word((first,), noun, is_exact=True), *(Word((piece,)) for piece in rest)]


def _spelt(pieces: Iterable[str]) -> tuple[str, ...]:
    folded = (folding.casefold(piece[: 2 * _LONGEST_WORD])[:_LONGEST_WORD] for piece in pieces)
    return tuple(filter(None, folded))


def _meaningful(pieces: Iterable[str]) -> tuple[str, ...]:
    return tuple(piece for piece in _spelt(pieces) if piece not in FUNCTION_WORDS)
