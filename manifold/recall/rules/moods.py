"""Tell a statement from a question, a hypothetical, a quotation and the past, and notice change.

Throughout, `words` is a clause as `patterns.normalize` returns it.
"""

import functools
import re
from collections.abc import Iterator
from typing import Literal

from manifold.propositions.patterns import (
    ADVERBS,
    AUXILIARY,
    DETERMINER,
    PAST,
    SUBJECT,
    WH_WORD,
    Patterns,
    any_of,
    gap,
)

Mood = Literal["stated", "asked", "imagined", "reported", "former", "past", "planned"]
"""How a clause puts its content forward. Only a `stated` one says how things are."""

_PAST = any_of(
    f"{PAST} left met quit swam wore rode slept spoke chose knew thought used died"
    " dyed hid lent put"
)
_IS_PAST = re.compile(f"(?!\\w*eed$|hundred$|shed$){_PAST}")

QUESTION = Patterns(
    f"^(?:(?:so|and|but|also|hey|ok|okay|btw)(?: ,)? )?(?:{AUXILIARY} (?:not )?(?:{SUBJECT}|there)"
    f"|(?:is|are|does|should|would|can|could) {DETERMINER}|any (?:idea|tips)"
    f"|{WH_WORD}(?: (?!{SUBJECT} |{DETERMINER} )\\S+){{0,3}} {AUXILIARY}|what (?:if|about)|how to)"
)
_SUPPOSING = Patterns(
    "^(?:(?:let us |just )?(?:suppose|supposing|imagine|pretend|assume|assuming|say))",
    "(?:hypothetically|in theory|in (?:an ideal world|my dream)|for (?:example|instance))",
)
_CONDITION = Patterns("^(?:(?:and|but|so|even|only) )?(?:if|unless)", "^(?:when|once) .* will")
_IMAGINED = Patterns(
    "(?:would|could(?! not)|might|should|maybe|perhaps|ideally|someday|one day(?! a )|whether)",
    f"(?:may {ADVERBS}(?:be|have|get|go|move|switch|change|try|buy)|(?:almost|nearly) {PAST})",
    "(?:wish(?:es|ed)?(?! list)|(?:i|we) hope|hop(?:es|ing)|hopefully"
    "|dream(?:t|ed|ing)|dreams? of)",
    f"(?:want(?:s|ed|ing)?|nagging|pushing|urging|begging|pestering|trying to get){gap(2)}to",
    "(?:(?:thinking|thought|talking|talked) (?:of|about)|consider(?:ed|ing)|tempted|toying|eyeing"
    "|debating|looking (?:at|into)|wonder(?:ing)?|not sure|"
    "suggest(?:s|ed)|recommend(?:s|ed)|propos(?:es|ed)(?! to))",
    "(?:wanted|evaluat(?:ed|ing)|offered|quoted|floating|floated|(?:asking|asked|aiming|hoping)"
    " for an?|talk of|refus(?:es|ed)|fancy|daydream\\w*|meant to"
    "|supposed to be|applied (?:for|to))",
    "(?:jk|just kidding)(?: lol| haha)?$",
    "^(?:please )?(?:give me|suggest|recommend|make up|come up|invent|convert|translate)",
)
_REPORTING = any_of(
    """says? said saying tells? told telling claims claimed claiming thinks thought believes
    reckons insists insisted assumes assumed assuming dreamt swears joked jokes
    reads lists listed shows states according_to heard rumou?rs?"""
)
_REPORTED = Patterns(f"(?<!is )(?<!needless to )(?<!have to ){_REPORTING}", '"(?: [^ "]+){3,}')
_OPENS_A_REPORT = Patterns(f"{_REPORTING}(?: me| us)?(?: ,)?$", "^according to")
_PASSES_ON = Patterns("(?:says?|said|(?:tells|told) (?:me|us))(?: that)?")
_DOUBT = Patterns(
    '(?:"|wrong|wrongly|mistaken|mistakenly|false|nonsense|rumou?rs?|joke|joked|not true|outdated)'
)
_DISOWNS = Patterns(
    f"(?:that|which|it|this|he|she|they) (?:is|are|was) {ADVERBS}(?:an? )?"
    "(?:wrong|typo|lie|false|nonsense|not true|mistaken|joke|out of date|outdated)$",
    "(?:just kidding|only joking|(?:i|we) (?:said no|declined|refused|decided against))",
    "^but (?:i|we) (?:did not$|do not$|never|passed|ignore\\w*|turned (?:it|them) down)",
    "(?:nothing came of|never happened|fell through|no thanks)",
)
_FORMER = Patterns(
    "(?:(?<!is )(?<!are )(?<!am )(?<!get )(?<!got )used to|formerly|previously|originally)",
    f"^(?:(?:at|in|on|with) )?{DETERMINER} (?:old|previous|former|ex|last|first|childhood)"
    f"{gap(8)}{_PAST}",
)
_LONG_AGO = Patterns(
    f"^(?:last \\w+|in (?:19|20)\\d\\d|before|once|at (?:first|the time)){gap(8)}{_PAST}",
    f"^(?:in|at|during){gap(3)}(?:, )?(?:i|we) {_PAST}",
    f"^for{gap(2)}(?:years?|months?|while|time|ages) (?:, )?(?:i|we) {_PAST}",
    "(?:years ago|back (?:then|when|in (?:\\d+|the day|college|school))|growing up|grew up"
    "|last time|as a (?:kid|child|teenager|student)|when (?:i|we) (?:was|were|lived))",
)
_WAS = Patterns("(?:was|were|had|lived|worked|before|once|ago|last (?:year|month|summer|winter))")
_PRESENT = Patterns("(?:am|is|are|has|have|do|does|will|now)")
_PLANNED = Patterns(
    f"(?:will|going to|planning|plan to|\\w+ing){gap(8)}"
    "(?:next year|eventually|when (?:i|we) retire)"
)
_CHANGE_VERB = any_of(
    """switch(?:ed|ing) chang(?:ed|ing) mov(?:ed|ing) relocated renamed rescheduled postponed
    updated upgraded downgraded migrated replaced swapped traded transferred reassigned rebooked
    increased decreased raised lowered reduced upped bumped dropped doubled halved extended
    shortened shifted pushed brought_forward reset promoted became ported converted corrected
    revised (?:gone|went)_(?:up|down|back) (?:took|taken|taking)_over cut_(?:back|down) renewed dyed
    repainted rebranded dumped announced slipped delayed jumped rose risen fell
    climbed shrunk rewrote downsized upsized resized adjusted amended altered modified refinanced
    renegotiated rearranged retitled relabell?ed redid reverted rolled_back grown_to grew_to
    (?:moves|switches|changes)_to cut_to"""
)
_CHANGED = Patterns(
    _CHANGE_VERB,
    "(?:change|update|switch|move|rename|correct) (?:my|our|the|it|that)",
    f"(?:put|set|cut|knocked|brought|turned) (?:my|our|the|it){gap(3)}(?:up|down|back|forward|to)",
)
_NEWS = Patterns(
    "(?:now|nowadays|these days|instead|as of|from (?:today|next \\w+|this \\w+)|going forward)",
    "^(?:new|update :|from \\w+ (?:i|we|my|our|the))",
    "(?:(?:my|our|the|a|,) new|(?:has|have) been \\w+ed to|ended up|in the end|after all)",
    "(?:a different|(?:is|are|am) (?:up|down) to|officially|turns out|change of"
    "|since (?:the|we|i))",
    "(?:actually|final (?:decision|answer)|changed? (?:my|our) minds?|on second thoughts?)",
    ", not (?:at |on |in |the )?\\S+$",
)
_ENDED = Patterns(
    f"(?:no longer|not{gap(6)}any ?more|stopped|quit|g[ai]ven? up|got rid of|sold|cancell?ed"
    "|ditched)"
)
_NOT_DONE = re.compile(r" (?:can|may|must|(?:has|have|needs?) to)(?: not)? be \S+(?= (?!to ))")
"""What only can or must be done, as in "It can be changed", unless it goes on to a new value."""


def mood_of(words: str) -> Mood:
    """Return the mood that a clause has by itself."""
    if _CONDITION(words) or _SUPPOSING(words) or _IMAGINED(words):
        return "imagined"
    # "The landlord says that the rent is 900 now" passes on news, and doubts nothing.
    if _REPORTED(words) and (_DOUBT(words) or not tells_of_change(words)):
        return "reported"
    if _FORMER(words) and " now " not in words:
        return "former"
    if any(map(is_past, words.split())) and not is_present(words):
        is_over = _LONG_AGO(words) or (_WAS(words) and not tells_of_change(words))
        return "past" if is_over else "stated"
    return "planned" if _PLANNED(words) else "stated"


def imposed(clauses: list[str], *, is_question: bool) -> Iterator[Mood | None]:
    """Yield the mood, if any, that each of a sentence's clauses gets from the rest of it."""
    carried: Mood | None = None
    quotes = 0
    for before, words, after in zip(["", *clauses], clauses, [*clauses[1:], ""], strict=False):
        is_relative = before and not is_question and words.startswith((" which ", " who "))
        if (is_question and not after) or (QUESTION(words) and not is_relative):
            carried = "asked"
        elif words.startswith(" but ") and carried != "asked":
            carried = None
        if carried:
            yield carried
        elif quotes % 2 or _DISOWNS(after):
            yield "reported"
        else:
            yield "imagined" if " will " in words and _CONDITION(before) else None
        quotes += words.count('"')
        if after and not carried:
            carried = (
                "imagined" if _SUPPOSING(words) else "reported" if _OPENS_A_REPORT(words) else None
            )


def end_of_report(words: str) -> int:
    """Return how many tokens lead up to what is reported, as "The letter says that" does."""
    found = _PASSES_ON(words)
    return words.count(" ", 0, found.end()) if found else 0


@functools.lru_cache(maxsize=2**14)
def is_past(word: str) -> bool:
    return bool(_IS_PAST.fullmatch(word))


def is_present(words: str) -> bool:
    return bool(_PRESENT(words))


def has_change_verb(words: str) -> bool:
    return bool(_CHANGED(_NOT_DONE.sub("", words)))


def tells_of_end(words: str) -> bool:
    return bool(_ENDED(_NOT_DONE.sub("", words)))


def tells_of_change(words: str) -> bool:
    is_change = has_change_verb(words) or _NEWS(words)
    return tells_of_end(words) or bool(is_change and " still " not in words)
