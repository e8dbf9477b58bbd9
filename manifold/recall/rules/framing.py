"""Find the stretches of a turn that its speaker does not assert, whatever each sentence says.

They are pasted text, a text to work on, a supposition, a role-play, and a joke that is taken back.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from manifold.propositions.patterns import any_of
from manifold.recall.rules import vocabulary

Span = tuple[int, int]


class Frame(NamedTuple):
    """A stretch of a turn. A sentence is in it if it starts there.

    Attributes:
        kind: `fiction` is untrue. In `borrowed` words, "I" is somebody else. What is `unsure` may
            be true of the speaker, as a text to translate may be.
        span: Where it is.
        introduction: Where the words are that say what it is, if the turn has any.
    """

    kind: Literal["fiction", "borrowed", "unsure"]
    span: Span
    introduction: Span | None = None


PLAY_CUES = vocabulary.terms_in("role roleplay")
"""A turn that begins a role-play has one of these terms."""
JOKE_CUES = vocabulary.terms_in("kidding joking jk lied")
"""And one that takes back the turn before has one of these."""


def _pattern(source: str) -> re.Pattern[str]:
    return re.compile(source.replace("'", "['\u2019]"), re.IGNORECASE)


_OPENS = (
    r"(?:^|(?<=[.!?,;]) +|(?<=\n))(?:(?:ok|okay|so|now|hey|hi|no|nah|lol|ha(?:ha)*|please|just"
    r"|(?:can|could|would|will) (?:you|we)|how (?:do|should) i|help me|i (?:want|need) (?:you )?to"
    r")[ ,]+){0,4}"
)
_REST = r"[^.!?:\n]{0,100}"
_ROLE_PLAY = r"(?:(?:let'?s|let us|we're|we are|time to) (?:do |a |some ){0,2})?role[- ]?play"
_PLAYS = _pattern(f"{_OPENS}{_ROLE_PLAY}")
_IMAGINES = _pattern(
    rf"{_OPENS}(?:(?P<fiction>{_ROLE_PLAY}|(?:let'?s |let us )?pretend(?! you| to)"
    r"|in (?:this|my|our) (?:story|novel|scene|role[- ]?play)\b)"
    r"|(?:let'?s |let us )?(?:suppose|supposing|imagine|assume)\b(?! you| my surprise)"
    r"|let'?s say|say (?:i|we|my)\b|(?:here's a |here is a )?(?:hypothetical|thought experiment))"
    f"{_REST}.?"
)
_BACK_TO_EARTH = _pattern(
    r"\b(?:in (?:reality|real life|fact)|for real|irl|seriously|actually|currently|right now"
    r"|at the moment|anyway|by the way|btw|out of character|ooc|back to (?:reality|work|normal)"
    r"|(?:stop|end|enough|done)\b[^.!?]{0,20}(?:role[- ]?play|game|pretending))"
)
_TAKES_BACK = _pattern(
    rf"{_OPENS}(?:(?:i'm |i am |i was )?(?:just |only )?(?:kidding|joking)\b|j/?k\b"
    r"|that was a (?:joke|lie)|i made that up|(?:i lied|not really|i wish|in my dreams)(?! \w))"
)

_ON_A_TEXT = any_of(
    "summari[sz]e translate proofread rewrite rephrase reword paraphrase tl;?dr how_do_you_say"
)
_ON_ANYTHING = any_of(
    """fix correct edit polish improve shorten check review read reply respond answer analy[sz]e
    classify extract explain make continue complete finish draft write look what is does"""
)
_WRITING = any_of(
    """e-?mail message letter text sms dm note_from post review article document cv resume bio essay
    paragraph passage sentence transcript story excerpt template lyrics grammar spelling typo tweet
    comment voicemail listing"""
)
_A_TEXT = rf"(?:this|these|the|an?|his|her|their|\w+'s|for) (?:\w+ ){{0,2}}{_WRITING}s?\b"
_TASK = (
    rf"(?:{_ON_A_TEXT}\b|(?:reply|respond) to this\b"
    rf"|{_ON_ANYTHING}\b{_REST}?\b(?:{_A_TEXT}|my (?:grammar|essay|story)))"
)
_POINTS = rf"(?={_REST}\b(?:this|these|following|below|above)\b)"
_INTRODUCES = _pattern(
    rf"(?:{_OPENS}(?:{_TASK}{_REST}:|{_POINTS}{_TASK}{_REST}[.?!\n])"
    # On the same line and in no quotes, "Got a text: my flight is at 9" is the speaker's own.
    rf"|\b(?:{_A_TEXT}|wrote|writes|sent|forwarded|posted|replied){_REST}:(?= *[\n\"\u201c])"
    r"|(?:^|(?<=\n))(?:from: .*\n(?=(?:to|sent|date|subject): )|dear .{1,40}\n)|forwarded message)"
    r"(?=\s*\S+\s+\S+\s+\S)"
)
_MAY_HOLD_A_TEXT = _pattern(
    r"[:\n]|forwarded|(?:this|these|following|below|above)\b[^.?!]{0,100}[.?!] "
)
_FOLLOWS = _pattern(rf"\n{_OPENS}{_POINTS}{_TASK}{_REST}[.?!]?\s*\Z")
_CORRESPONDENCE = _pattern(r"mail|message|letter|sms|\bfrom:|'s|(?<!i )(?:wrote|sent)|reply|post")
_REVISES = _pattern(r"proofread|re(?:write|phrase|word)|polish|improve|shorten|fix|correct|edit")
_QUOTATION = re.compile(r'(?<!\w)["\u201c][^"\u201c\u201d]*+["\u201d]|^>.*', re.MULTILINE)
_SENTENCE_END = re.compile(r"[.!?]\s+|\n")


def frames(text: str, earlier: Sequence[str] = (), following: str = "") -> Iterator[Frame]:
    """Yield the frames of a turn. Where they overlap, the first counts.

    Args:
        text: The turn.
        earlier: Its speaker's last few turns, in order, one of which may have begun a role-play.
        following: Its speaker's next turn, which may take a joke back.
    """
    yield from _texts(text)
    yield from _jokes(text, following)
    if _is_playing(earlier):
        yield Frame("fiction", (0, _end_of_imagining(text, 0)))
    if found := _IMAGINES.search(text):
        end = _end_of_imagining(text, found.end())
        if not found["fiction"]:  # A supposition lasts until the question that it is made for.
            end = min(end, text.find("?", found.start()) + 1 or end)
        yield Frame("fiction" if found["fiction"] else "unsure", (found.start(), end), found.span())


def _texts(text: str) -> Iterator[Frame]:
    if _MAY_HOLD_A_TEXT.search(text) and (found := _INTRODUCES.search(text)):
        start = _sentence_start(text, found.end() - len(found[0].lstrip()))
        quoted = _QUOTATION.match(text, len(text) - len(text[found.end() :].lstrip()))
        end = quoted.end() if quoted and quoted[0][0] != ">" else len(text)
        yield Frame(_whose(text[start : found.end()]), (start, end), (start, found.end()))
    elif "\n" in text and (found := _FOLLOWS.search(text)):
        yield Frame(_whose(found[0]), (0, found.start()), (found.start() + 1, found.end()))
    for found in _QUOTATION.finditer(text):
        yield Frame("borrowed", (found.start() + 1, found.end()))


def _whose(introduction: str) -> Literal["borrowed", "unsure"]:
    is_anothers = _CORRESPONDENCE.search(introduction) and not _REVISES.search(introduction)
    return "borrowed" if is_anothers else "unsure"


def _jokes(text: str, following: str) -> Iterator[Frame]:
    """Yield the sentence before each "Just kidding", unless the truth follows in the same one."""
    ends = [
        found.start()
        for found in _TAKES_BACK.finditer(text)
        if text[found.start() - 1] not in ",;" or text[found.end() : found.end() + 1] in ".!"
    ]
    for end in ends + ([len(text.rstrip())] if _TAKES_BACK.match(following) else []):
        yield Frame("fiction", (_sentence_start(text, max(end - 2, 0)), end))


def _is_playing(earlier: Sequence[str]) -> bool:
    for text in reversed(earlier):
        if _BACK_TO_EARTH.search(text):
            return False
        if _PLAYS.search(text):
            return True
    return False


def _end_of_imagining(text: str, start: int) -> int:
    found = _BACK_TO_EARTH.search(text, start)
    return _sentence_start(text, found.start()) if found else len(text)


def _sentence_start(text: str, place: int) -> int:
    nearby = max(place - 1_000, 0)
    return max((end.end() for end in _SENTENCE_END.finditer(text, nearby, place)), default=nearby)
