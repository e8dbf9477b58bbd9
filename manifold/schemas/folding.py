"""Fold text for matching, so that what a reader takes for the same word is the same string."""

import unicodedata
from collections.abc import Collection
from functools import cache
from typing import TYPE_CHECKING

from anyascii import anyascii

if TYPE_CHECKING:
    import regex

# The Arabic tatweel only stretches a word.
INVISIBLE = r"[\p{Default_Ignorable_Code_Point}\u0640]"
# Marks that people leave out when they type: accents, vowel points, and in Cyrillic the dots of yo
# and the stress on a vowel. Any other mark, such as a vowel sign or a voicing mark, spells a word.
_OPTIONAL_MARKS = (
    r"(?<=[\p{Latin}\p{Greek}\p{Arabic}\p{Hebrew}])\p{M}+|(?<=\u0435)\u0308\u0301?"
    r"|(?<=[\u0430\u0435\u0438\u043e\u0443\u044b\u044d-\u044f\u0454\u0456]\u0308?)\u0301"
)
_OFF_THE_KEYBOARD = r"(?V1)[[\p{Latin}\p{Nd}]--\p{ASCII}]+"


def casefold(text: str) -> str:
    """Apply Unicode's NFKC_Casefold, which removes case, width, ligatures and what is invisible."""
    if text.isascii():
        return text.lower()
    folded = unicodedata.normalize("NFKC", text).casefold()
    return unicodedata.normalize("NFKC", _compiled(INVISIBLE).sub("", folded))


def fold(text: str) -> str:
    """Like `casefold`, but also drop accents, and write Latin letters and all digits in ASCII."""
    if text.isascii():
        return text.lower()
    bare = _compiled(_OPTIONAL_MARKS).sub("", unicodedata.normalize("NFD", casefold(text)))
    typed = _compiled(_OFF_THE_KEYBOARD).sub(lambda found: anyascii(found[0]).lower(), bare)
    return unicodedata.normalize("NFC", typed)


def closest(wanted: str, known: Collection[str]) -> set[str]:
    """Return the names that equal `wanted` but for case, or if none does, but for accents too."""
    for form in (casefold, fold):
        key = form(wanted)
        if found := {name for name in known if form(name) == key}:
            return found
    return set()


@cache
def _compiled(pattern: str) -> "regex.Pattern[str]":
    import regex  # On use, since every command that opens a store imports this module.

    return regex.compile(pattern)
