"""English function words, and how to tell when one is a name: Will, May, the US, IT."""

import re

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
QUESTION_WORDS = frozenset("who whom whose what which when where why how".split())
ALSO_NOUNS = frozenset("will may can must might mine us it who".split())
"""The function words that are common as nouns or names, even in lower case."""

_FIRST_NAMES = ("will", "may")
_ALWAYS_CAPITALS = ("I", "OK")
_ARTICLES = frozenset("a an the my your our their".split())
# A modal verb does not follow these words, nor come before those.
_BEFORE_A_NOUN = frozenset(
    """
    am is are was were do does did has have had will would can could should of to in on at by for
    with from about since until during last next early late named called
    """.split()
)
_AFTER_A_NOUN = frozenset("is was has had does did will would can could should".split())
_AFTER_A_MODAL = frozenset("be have not".split())
_AFTER_A_SUBJECT = frozenset("and or also still never just only really from in".split())
_THIRD_PERSON = re.compile(r"(?!always|perhaps|sometimes)[a-z]+[^isu]s")


def is_name(word: str, before: str, after: str, *, in_question: bool) -> bool:
    """Return whether a function word is used as a name or a noun.

    Args:
        word: The word as written, without a clitic.
        before: The word before it, or "" if it opens a clause.
        after: The word after it, or "" if it ends one.
        in_question: Whether its sentence asks something.
    """
    lower = word.lower()
    if word in _ALWAYS_CAPITALS:
        return False
    if (word.isupper() and len(word) > 1) or (lower in ALSO_NOUNS and before.lower() in _ARTICLES):
        return True
    if lower in _FIRST_NAMES:
        return _is_first_name(word, before.lower(), after, in_question)
    # Before another capital it is the small word of a title, as in "Lord Of The Rings".
    return word != lower and bool(before) and not after[:1].isupper()


def _is_first_name(word: str, before: str, after: str, in_question: bool) -> bool:
    following = after.lower()
    if following in _AFTER_A_NOUN or after[:1].isdigit() or not (before or after):
        return True
    if word.islower():
        if before in _BEFORE_A_NOUN:
            return following not in _AFTER_A_MODAL
        is_verb = following not in FUNCTION_WORDS and _THIRD_PERSON.fullmatch(after)
        return bool(is_verb) and not in_question
    if before or following in _AFTER_A_SUBJECT:
        return True
    return not in_question and following not in FUNCTION_WORDS
