"""Find the kinds of value that a sentence gives: a name, a count, a day, a place and so on.

The sentence is first rewritten with tags. For a question about a dentist, "My dentist is Dr Patel"
becomes "my X is NAME NAME", where X is a word of the question.
"""

import functools
import re
from collections.abc import Set

from manifold.propositions.patterns import ADVERBS, DETERMINER, Patterns, any_of, gap
from manifold.recall.rules import vocabulary
from manifold.recall.rules.clauses import Clause
from manifold.recall.rules.moods import is_past

VALUE_TAGS = frozenset({"NAME", "NUM", "DAY", "HOUR", "COLOUR", "JOB", "PERSON", "NOUN"})
EXACT_TAGS = VALUE_TAGS - {"PERSON", "NOUN"}
TAGS_BY_PRECISION = (EXACT_TAGS, VALUE_TAGS, frozenset({"ADJ"}))

_DIGIT = re.compile(r"\d")
_HOUR = re.compile(r"\d\d?(?:\.\d\d)?[ap]\.?m")
_DAY = re.compile(r"\d\d?(?:st|nd|rd|th)|(?:19|20)\d\d(?:-\d\d-\d\d)?|\d\d?/\d\d?(?:/\d+)?")
_CUES = frozenset("called named name call calls renamed work works worked working 's".split())
"""Words that the patterns look for, which get no tag."""
_BEFORE_A_CALL = vocabulary.OWN | {"on", "the", "a"}
_KEPT = frozenset(
    """go goes gone old aged turned turning turns ago last next today
    recently lately daily weekly monthly yearly nightly hourly near behind beside inside opposite
    outside going times instead""".split()
)
"""Others, which get one only as words of the question."""

_VALUE = any_of(" ".join(sorted(VALUE_TAGS)))
_A = f"(?:(?:{DETERMINER}|about|around|only) ){{0,2}}(?:ADJ )*"
_IS = f"(?:(?:am|is|are|was|were|be|been|:|=)(?: going to be)? {ADVERBS})"
_X_IS = f"(?:X|it){gap(5)}{_IS}"
_IS_X = f"{_IS}(?:my|our|the|X 's){gap(2)}X"
_AT = "(?:in|at|on|to|from|near|under|behind|beside|inside|into|by|opposite|outside|above|for)"

_REMARK = "(?:ADJ (?:to|for) |an? VERDICT |too |so |very |quite |a bit )"

_DEFINES = Patterns(f"(?:X|name){gap(5)}{_IS}\\S+", _IS_X)
_SETS = Patterns(
    "(?:X|gone|went|down|up) (?:up |down |back )?(?:to|until) (?:the )?(?:NUM|DAY|HOUR)",
    "VERB (?:my|our|the) (?:X )+(?:NUM|COLOUR|NAME)",
)
_NAMING_VERB = (
    f"(?:(?:is|are|was|X|NOUN|PERSON|JOB) {ADVERBS}(?:called|named)"
    f"|(?:goes|go) by|renamed{gap(4)}to)"
)
_NAMED = Patterns(
    f'{_NAMING_VERB} (?:the )?(?:{_VALUE}|ADJ|")',
    f"(?:calls?|called|named?|VERB) (?:(?:my|our|the){gap(1)}X) NAME",
    "(?:calls?|called|named) (?:me|it|him|her|them|X) (?:NAME|NOUN)",
    f"name{gap(4)}{_IS}(?!{_REMARK})\\S+",
)
_KINDS = {
    "naming": Patterns(
        f'{_X_IS}(?:the |" )?NAME',
        f"X {_IS}(?:NOUN$|(?:my|our) PERSON)",
        f"(?:NAME|PERSON|^NOUN) {ADVERBS}(?:will |has )?{_IS_X}",
        "X(?: ,| \\(| -)? NAME",
        f"NAME{gap(4)}as (?:my|our|the){gap(2)}X",
        "NAME (?:is )?X (?:me|us|for)",
        f"NAME (?:, |as |\\( )(?:my|our|the){gap(2)}X",
    ),
    "identity": Patterns(
        f'{_X_IS}(?:" )?{_A}{_VALUE}',
        f"{_VALUE} {ADVERBS}(?:will |has )?{_IS_X}",
        f"{_VALUE} (?:as|for) {DETERMINER}{gap(2)}X",
        f"X (?:to|of|as) {_A}{_VALUE}",
        "(?:NAME|NUM)",
    ),
    "identifier": Patterns(
        f"X (?:now )?(?:to |{_IS})?(?:NOUN |NAME )?(?:NUM|NAME|DAY)", f"NUM {_IS_X}"
    ),
    "sort": Patterns(
        f"{_X_IS}{_A}(?:NAME|NOUN|NUM|COLOUR)",
        "(?:NAME|NOUN|NUM|COLOUR|the ADJ) X",
        f"X (?:,|-) {_A}(?:NAME|NOUN)",
        "X (?:(?:from|by) NAME|NUM of)",
    ),
    "supplier": Patterns(f"(?:{_IS}|(?:with|from|to|by|through|VERB|X) )NAME", f"NAME {_IS_X}"),
    "colour": Patterns("COLOUR"),
    "job": Patterns(
        "JOB",
        f"(?:X|i) {_IS}(?:an?) (?:ADJ )*(?:NOUN|PERSON|NAME)",
        f"(?:works?|worked|working){gap(1)}(?:as|at|for|in) {_A}(?:NOUN|PERSON|NAME)",
        f"X {_IS}NOUN",
        f"X{gap(2)}as an? (?:ADJ )*(?:NOUN|PERSON|NAME)",
    ),
    "count": Patterns("NUM", "no X", "(?:an?|the) UNIT"),
    "age": Patterns(
        f"(?:{_IS}|(?:aged|turned|turning|turns|X) )(?:about |nearly |almost )?NUM",
        "NUM UNIT (?:old|X)",
    ),
    "duration": Patterns("(?:NUM|an?|few|several)(?: ADJ)? UNIT", "(?:since|until) \\S+", "NUM X"),
    "frequency": Patterns(
        "(?:every|each|daily|weekly|monthly|yearly|nightly|hourly|times|DAY)",
        "NUM (?:an?|per) UNIT",
    ),
    "day": Patterns(
        "(?:DAY|ago|today|recently|lately)",
        "(?:last|next|this|every|in NUM|of the) (?:UNIT|HOUR)",
    ),
    "hour": Patterns("HOUR", "NUM(?! (?:NOUN|UNIT|X|PERSON|ADJ))"),
    "place": Patterns(
        f"{_AT} {_A}(?:NAME|NOUN|PERSON|NUM(?! UNIT)|COLOUR|DAY X)",
        "(?<!called )(?<!named )(?<!NAME )NAME",
        "X NUM",
    ),
    "person": Patterns("(?:NAME|PERSON|JOB)"),
    "self": Patterns("^(?:i|we) X"),
    "object": Patterns(f"(?:X|works?) (?:{_IS})?{_A}{_VALUE}"),
    "name": Patterns("NAME"),
    "anything": Patterns(f"(?:{_VALUE}|ADJ|VERB|UNIT)"),
    "description": Patterns(f"X {_IS}(?!VERB |{_REMARK}|in |at |on )\\S+"),
}


def tags(clause: Clause, asked: Set[str]) -> list[str]:
    """Return a tag for each token of a clause. `asked` has the question's terms."""
    return [_tag(clause, place, asked) for place in range(len(clause.tokens))]


def gives(tagged: str, kind: str) -> bool:
    """Return whether tagged text gives a kind of value."""
    return bool(_KINDS[kind](tagged) or (kind in ("naming", "identity") and names(tagged)))


def names(tagged: str) -> bool:
    """Return whether tagged text says in so many words what something is called."""
    return bool(_NAMED(tagged))


def defines(tagged: str) -> bool:
    """Return whether tagged text says what the question's subject is."""
    return bool(_DEFINES(tagged))


def sets(tagged: str) -> bool:
    """Return whether tagged text gives the subject a value, as "tapered the dose to 5 mg" does."""
    return bool(_SETS(tagged))


def _tag(clause: Clause, place: int, asked: Set[str]) -> str:
    token, terms = clause.tokens[place], clause.terms[place]
    if token in _CUES and not (terms & asked and clause.at(place - 1) in _BEFORE_A_CALL):
        return token
    # "cart_v3" is a value, although "cart" is a word of the question.
    if terms & asked and (token.isalpha() or token in asked or terms <= asked):
        return "X"
    if not terms and token not in vocabulary.NUMBERS:
        return token
    tag = _tag_by_spelling(token)
    if tag in ("HOUR", "DAY"):
        return tag
    if token == "may" or (tag == "NUM" and _DAY.fullmatch(token) and _is_date(clause, place)):
        return "DAY"
    # "One" is a pronoun in "the blue one".
    if tag == "NUM" and (token != "one" or vocabulary.terms_of(clause.at(place + 1))):
        return tag
    if token in vocabulary.COLOURS and token not in clause.capitalised:
        return "COLOUR"
    if token in clause.capitalised and clause.is_name(place):
        return "NAME"
    if place == clause.verb and terms and token not in _KEPT:
        return "VERB"
    if token in _KEPT or not clause.is_content(place):
        return token
    return tag if tag and tag != "NUM" else _tag_by_dictionary(clause, place)


def _is_date(clause: Clause, place: int) -> bool:
    """Return whether a token is like "in 1998" or "the 4th", and not "PIN 1998" or "4th floor"."""
    if clause.at(place).isdigit():
        return clause.at(place - 1) in vocabulary.PREPOSITIONS
    return not clause.is_content(place + 1) or bool(clause.terms[place + 1] & vocabulary.DAYS)


@functools.lru_cache(maxsize=2**16)
def _tag_by_spelling(token: str) -> str | None:
    """Return the tag that a word has in most any sentence, if there is one."""
    terms = vocabulary.terms_of(token)
    found = {
        "HOUR": terms & vocabulary.HOURS or _HOUR.fullmatch(token),
        "DAY": terms & vocabulary.DAYS,
        "NUM": token.partition("-")[0] in vocabulary.NUMBERS or _DIGIT.search(token),
        "UNIT": terms & vocabulary.TIME_UNITS,
        "VERDICT": token in vocabulary.VERDICTS,
        "JOB": terms & vocabulary.OCCUPATIONS,
        "PERSON": vocabulary.is_person(token),
    }
    return next((tag for tag, fits in found.items() if fits), None)


def _tag_by_dictionary(clause: Clause, place: int) -> str:
    token, before = clause.tokens[place], clause.at(place - 1)
    parts = vocabulary.parts_of_speech(token)
    is_whole_subject = not place and clause.verb == 1 < len(clause.tokens) and token[-1] != "s"
    if not parts or (is_whole_subject and parts != {"adj"}):
        return "NAME"
    is_gerund = token.endswith("ing") and (clause.is_content(place + 1) or "adj" not in parts)
    if is_gerund and before in vocabulary.BE and clause.terms[place - 2] & vocabulary.ACTIVITIES:
        return "NOUN"
    # A past form straight after a full verb describes its object, as in "I buy smoked fish".
    is_object = place - 1 == clause.verb and is_past(token) and clause.is_content(place + 1)
    in_phrase = before in vocabulary.BEFORE_A_NOUN or (is_object and clause.is_content(place - 1))
    if "verb" in parts and (token.endswith("ing") or is_past(token)) and not in_phrase:
        return "VERB"
    if "verb" in parts and before in ("will", "would", "can", "not", "do"):
        return "VERB"
    ends_phrase = not clause.is_content(place + 1)
    is_led = in_phrase or clause.is_content(place - 1)
    return "NOUN" if "noun" in parts and ("adj" not in parts or (is_led and ends_phrase)) else "ADJ"
