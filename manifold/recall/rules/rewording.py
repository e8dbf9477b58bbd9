"""Put other ways of saying a thing into the one form that the rules know."""

import re

from manifold.propositions import introductions
from manifold.propositions.patterns import AUXILIARY

_THE_USER = [
    (r"(?:\bthe |^)user['\u2019]s", "my"),
    (rf"^(?:the )?user(?= (?:{AUXILIARY}|\w+(?:s|ed|ly)(?! {AUXILIARY} )) )", "I"),
    (r"(?<=\bdoes |.\bdid )the user\b", "I"),
    (r"(?<=\bis )the user(?=\?| (?:allergic|from|\w+ing|\w+ed)\b)", "I"),
    (r"(?<=\babout )the user(?! \w)", "me"),
]
_STATEMENTS = [
    (r"(?<=\d) ([ap])\.?m\b", r"\1m"),
    (r"(?: ha(?:s|ve)|['\u2019]ve)(?: got)? an? (?:\w+ )?allergy to\b", " is allergic to"),
    (
        r"(?: ha(?:s|ve)|['\u2019]ve)(?: got)? an? (?:severe |mild |bad |serious )?"
        r"(?!severe|mild|bad|serious)(\w+(?: \w+)?) allergy\b",
        r" is allergic to \1",
    ),
    (r"\b(is|was) (?:en)?titled\b", r"\1 called"),
]
_MAY_NEED_IT = re.compile(r"\d [ap]\.?m|allergy|titled", re.IGNORECASE)


def in_first_person(sentence: str) -> str:
    """Turn an agent's "The user's gym" into "My gym"."""
    return _substituted(sentence, _THE_USER) if "user" in sentence.lower() else sentence


def plainly(sentence: str) -> str:
    """Return a sentence as the rules read it: "has a nut allergy" is "is allergic to nut"."""
    sentence = introductions.spell_out(in_first_person(sentence))
    return _substituted(sentence, _STATEMENTS) if _MAY_NEED_IT.search(sentence) else sentence


def _substituted(sentence: str, rules: list[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        sentence = re.sub(pattern, replacement, sentence, flags=re.IGNORECASE)
    return sentence
