"""Spell out the word that an introduction leaves unsaid, so that a question can find it.

"I'm Priya" tells a name, and "I'm 34" an age.
"""

import re

from manifold.propositions import tables
from manifold.propositions.function_words import FUNCTION_WORDS

_I_AM = r"\bI(?:['\u2019]?m| am)"
_ENDS = r"(?=\s*(?:[,;!(]|\.(?!\d)|$)| (?:-|and|but|so|from|by the way|btw|now|today)\s?)"
_NAME = re.compile(
    rf"(?P<greeting>\b(?:hi|hello|hey)(?: there)?\W+)?(?:{_I_AM}|(?(greeting)this is|(?!)))"
    rf" (?P<name>[^\W\d_]+)(?P<surname>(?-i: [A-Z][\w-]+))?{_ENDS}",
    re.IGNORECASE,
)
_AGE = re.compile(
    rf"{_I_AM} (?:(?:only|just|nearly|almost|now|actually) )?"
    rf"(?:[1-9]\d|(?:twen|thir|for|fif|six|seven|eigh|nine)(?:teen|ty(?:-\w+)?)){_ENDS}",
    re.IGNORECASE,
)
_MAY_INTRODUCE = re.compile(r"[Ii](?:['\u2019]?m| am) |his is ")


def spell_out(sentence: str) -> str:
    """Return a sentence with "My name is" or "years old" put in, or else as it is."""
    if not _MAY_INTRODUCE.search(sentence):
        return sentence
    return _AGE.sub(r"\g<0> years old", _NAME.sub(_with_name, sentence))


def _with_name(found: re.Match[str]) -> str:
    name, greeting = found["name"], found["greeting"] or ""
    if name.lower() in FUNCTION_WORDS or not (name.istitle() or greeting):
        return found[0]
    parts = {part for part, known in tables.dictionary().items() if name.lower() in known}
    if name.istitle():
        is_name = "adj" not in parts or bool(found["surname"] and greeting)  # not "I'm Irish"
    else:
        is_name = not parts and not name.endswith(("ing", "ed"))
    return f"{greeting}my name is {name}{found['surname'] or ''}" if is_name else found[0]
