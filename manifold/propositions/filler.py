"""Recognise filler: greetings, thanks, praise, assent and stalling, which leave nothing to keep."""

import re

from manifold.propositions.function_words import FUNCTION_WORDS
from manifold.propositions.patterns import (
    AUXILIARY,
    BE,
    PAST,
    SUBJECT,
    WH_WORD,
    WORD,
    Patterns,
    any_of,
    gap,
)

_PRAISE = """
    good great nice cool awesome amazing wonderful fantastic incredible excellent perfect lovely
    beautiful gorgeous stunning brilliant super superb terrific fabulous impressive inspiring neat
    interesting exciting fascinating fun funny cute adorable sweet fine fair
    sharp smart clever helpful useful kind thoughtful special sad terrible awful
    weird strange crazy wild tough rough delicious yummy peaceful relaxing spot-on insightful
"""
_INTERJECTIONS = """
    ah aha aw aww oh ooh oops ouch uh um er erm eh hm hmm mm mmm mm-hmm uh-huh huh ha haha lol wow
    whoa woah woohoo yay phew gosh god yeah yea yep yup yes nope nah okay ok kay alright well anyway
    anyways hey hi hello bye goodbye cheers thanks congrats sorry please wait sure indeed actually
    basically exactly absolutely definitely totally certainly honestly seriously
"""
_SMALL_TALK = """
    thank congratulations welcome glad happy proud appreciate appreciated pardon excuse morning
    afternoon evening night luck see hear know think guess suppose mean say said agree agreed bet
    doubt understand understood noted got get go going let look looks sound sounds seem seems like
    make makes sense course problem worries worry thing things stuff idea point question job lot
    bit one way pretty truly maybe perhaps probably always soon later moment second sec hang hold
    man dude guys folks buddy friend everyone enough pleasure blast catch kidding long time
    true right correct clear best bad
"""
_EMPTY_WORDS = FUNCTION_WORDS | frozenset(
    f"{_PRAISE} {_INTERJECTIONS} {_SMALL_TALK} \" ( 's".split()
)

_VERY = "(?:(?:so|such|really|very|pretty|super|just|quite|truly|absolutely|totally|a|an) ){0,4}"
_GOOD = any_of(_PRAISE)
_FORMULA = Patterns(
    "^(?:many |and |but )?(?:thanks(?! to)|thank you|congrats|congratulations|kudos)",
    f"^(?:hi|hey|hello|bye|goodbye|dear|good (?:morning|evening|night)|wow|yeah)(?: {WORD})?$",
    f"^(?:i am |we are )?{_VERY}(?:glad|sorry|proud of you|happy (?:to|for you|you))",
    f"^(?:it is |it was )?(?:always )?{_VERY}{_GOOD} (?:to )?(?:hear|see|meet|talk|chat|catch)\\w*",
    f"^(?:that|this|it|those|these|they|you) (?:\\w+ly )?(?:is|are|sounds?|looks?|must (?:be|have"
    f" been)) (?:like )?{_VERY}{_GOOD}(?: {WORD}){{0,2}}$",
    f"^that is {_VERY}{_GOOD} (?:about|to hear|that you)",
    f"^(?:(?:that|it) )?(?:sounds|looks) (?:like )?{_VERY}{_GOOD}",
    f"^(?:(?:what|such) an?(?: {WORD})?|how {_GOOD}|{_VERY}{_GOOD})(?: {WORD})?$",
    f"^your{gap(3)}(?:(?:is|are|looks?|sounds?) {_VERY}{_GOOD}$|means? (?:a lot|so much))",
    "^(?:i |we )?(?:really )?(?:appreciate|hope (?:you|this|that|it|all)|can not wait)",
    f"^{_VERY}{_GOOD} (?:work|job|point|question|idea|catch|stuff)(?! {AUXILIARY} )",
    f"^(?:you are|you have) {_VERY}(?:doing|done|welcome|rock|inspiration|the best)",
    "^(?:i|we) (?:am|are|will be) (?:always )?(?:here|there|rooting|cheering) (?:for|to|if)",
    "^(?:good luck|best of luck|best wishes|take care$|see (?:you|ya)|fingers crossed|love (?:the"
    "|your)|talk (?:to you|soon|later)|i could not agree|let us (?:move on|get started|begin$)"
    "|have (?:fun|a (?:good|great|nice|safe))|keep (?:it up|up the|going$)"
    "|well done|way to go|enjoy$"
    "|you (?:got|can do) (?:this|it)|hang in there|my (?:bad|apologies)|never mind|me too|same here"
    "|(?:i )?love (?:it|that)$|looking forward|bear with|give me a (?:sec|second|moment|minute)"
    "|no (?:worries|problem)|let me (?:think|see)|(?:it has|it is) been (?:a while|ages))",
    f"^(?:let me know|feel free){gap(5)}(?:questions?|anything|more|help|else)",
    f"^(?:here|below) (?:is|are){gap(12)}:$",
)
_RHETORICAL = Patterns(
    "^(?:who (?:does|would|could) not|who (?:knew|cares|would have)|guess what|why not$)",
    "^(?:you know what|what (?:do you know|else is new)|how about that|who knows)$",
    "^(?:what can (?:you|i) (?:do|say)|what (?:is not to|could be better|more could))",
    f"^(?:is not|is|are not) (?:it|that|this|they) (?:not )?(?:just )?{_VERY}{_GOOD}",
    f"^(?:how {_GOOD} is|can you (?:believe|imagine)|are you (?:kidding|serious))",
    "^how (?:are you|have you been|is it going|are things|is everything)(?: doing| today)?$",
    "^what is (?:up|new)$",
    "^(?:how (?:can|may) i (?:help|assist)|(?:is there )?anything else(?:$| i can))",
)
_NO_CLAIM = Patterns("hope|if|believe|imagine")
_REPORTED = re.compile(
    rf"(?: that(?= (?!you|(?:it|this|that|{AUXILIARY}|{PAST}) ))"
    r"|(?: glad| sorry| say| hear| know| report)(?= (?:i|we|he|she|they|the|my|our|his|her) ))"
    rf"(?={gap(6)}(?:{BE}|{PAST}|am|has|have|does|do|will) )"
)
_CLAUSE_END = re.compile(r"(?<= )[,;:\-](?= .)")
_OPENERS = re.compile(
    rf"(?: (?:{any_of(_INTERJECTIONS)}|so|and|but|now(?! that)|then|also|plus|i mean)"
    "(?= (?!to |for |until ).))*"
)
# Made of empty words, yet an answer, a question, a promise or a refusal.
_MEANINGFUL = Patterns(
    "^(?:one|second|morning|afternoon|evening|night)$",
    f"^{WH_WORD} {AUXILIARY} {WORD}",
    f"^{SUBJECT} (?:(?:can|could|did|do|does) not|will|must|should) (?!know|doubt|think|see)\\w+",
    "^let us (?:go (?:with|for)|do|not)",
)


def strip_filler(words: str) -> str:
    """Return a normalised sentence from its first clause that is not filler, or "" if none is."""
    if not words.strip():
        return ""
    start, only_names = 0, True
    for clause in _CLAUSE_END.split(words):
        if _is_filler(clause):
            if (reported := _start_of_report(clause)) is not None:
                return words[start + reported :]
            only_names = False
        elif len(clause.split()) > 1:
            return _strip_openers(words[start:])
        elif words.startswith(":", start + len(clause)):
            return words[start:]
        start += len(clause) + 1
    # One word beside filler is a name ("Wow, John"). With no filler it is an answer or a list.
    return words if only_names else ""


def _is_filler(clause: str) -> bool:
    rest = _strip_openers(clause)
    if _EMPTY_WORDS.issuperset(clause.split()) and not _MEANINGFUL(rest):
        return True
    return bool(_FORMULA(clause) or _RHETORICAL(rest) or (rest != clause and _FORMULA(rest)))


def _start_of_report(clause: str) -> int | None:
    """Find the statement inside a courtesy, as in "I am glad that the code word is walnut"."""
    found = None if _NO_CLAIM(_strip_openers(clause)) else _REPORTED.search(clause)
    return found.end() if found and not _is_filler(clause[found.end() :]) else None


def _strip_openers(words: str) -> str:
    return _OPENERS.sub("", words, count=1)
