"""Work out which words and which kind of value a direct question needs."""

import re
from collections.abc import Set
from itertools import groupby
from typing import NamedTuple

from manifold.propositions import patterns
from manifold.propositions.function_words import ALSO_NOUNS, QUESTION_WORDS
from manifold.propositions.patterns import Patterns, gap
from manifold.recall.rules import vocabulary
from manifold.recall.rules.clauses import Clause
from manifold.recall.rules.moods import is_past
from manifold.recall.rules.needs import Need
from manifold.recall.rules.vocabulary import ATTRIBUTES, AUXILIARIES, BE, PREPOSITIONS, SUBJECTS

MOST_WORDS = 16

TO_ASSISTANT = Patterns(
    "(?:did|have|had) you(?! know)",
    f"you {patterns.ADVERBS}(?:{patterns.PAST}|recommend|suggest|put)",
    f"your{gap(2)}(?:recommendations?|suggestions?|advice|answer|idea|estimate|pick|tips?)",
)
_FORMERLY = Patterns(
    "(?:(?:my|our|the) (?:old|previous|former|original|first)|before$|used? to(?<!use to)"
    "|originally|previously)"
)
_WISH = Patterns(
    "(?:(?:want|wish|hop|dream|plann?|consider|think|quot|offer)(?:e|s|es|ed|ing)?|would|might)"
)
_WANTED_BY_WORD = {
    "when": ("day", "hour"),
    "where": ("place",),
    "who": ("person",),
    "whom": ("person",),
    "whose": ("person",),
}
_WANTED_BY_HOW = {
    "many": ("count",),
    "much": ("count",),
    "long": ("duration",),
    "often": ("frequency",),
    "old": ("age",),
    **dict.fromkeys("far big tall high heavy large wide fast deep".split(), ("count",)),
}


def phrase_end(clause: Clause, start: int, *, leaves_verb: bool) -> int:
    """Return where the noun phrase from `start` ends. With `leaves_verb`, a verb follows it."""
    end = start
    while clause.is_content(end) or clause.at(end) == "'s":
        end += 1
    verbs = [
        place
        for place in range(start + 1, end)
        if "verb" in vocabulary.parts_of_speech(clause.at(place)) and clause.at(place - 1) != "'s"
    ]
    if leaves_verb and clause.at(end) not in ("do", "have", "be"):
        return next((place for place in reversed(verbs) if clause.at(place)[-1] != "s"), end)
    if end - 1 > start and clause.at(end - 1) == "due":
        return end - 1
    is_participle = verbs[-1:] == [end - 1] and (
        is_past(clause.at(end - 1)) or clause.at(end - 1) in ("going", "turning", "staying", "set")
    )
    return end - 1 if is_participle else end


def terms_at(clause: Clause, places: range) -> list[str]:
    return [t for place in places if clause.is_content(place) for t in sorted(clause.terms[place])]


class _Parse(NamedTuple):
    """The parts of a question such as "Which school does my son go to?", with words as terms.

    Attributes:
        opening: The question word, or "" if it has none.
        auxiliary: The first auxiliary verb after that, or "".
        subject: The token after the auxiliary.
        wants: The kinds of value that the question word asks for.
        category: The words between the question word and the auxiliary.
        topic: The noun phrase after the auxiliary.
        verb: The main verb.
        phrases: All the meaningful words, in groups.
    """

    opening: str
    auxiliary: str
    subject: str
    wants: tuple[str, ...]
    category: list[str]
    topic: list[str]
    verb: str | None
    phrases: list[frozenset[str]]


def need_of(question: Clause, sentence_terms: list[str]) -> Need:
    """Return a question's need. `sentence_terms` has its words as text search spells them."""
    parse = _parse(question, sentence_terms)
    words, topic, wants = frozenset().union(*parse.phrases), parse.topic, parse.wants
    optional = _optional_words(question, parse, words)
    if attribute := _attribute(question, parse, words - optional):
        wants, optional = (ATTRIBUTES[attribute],), optional | {attribute}
    # "How many hives" and "Which sport" name something that the answer must have.
    is_needed = parse.opening == "how" or vocabulary.MEMBERS.keys() & parse.category
    category = frozenset() if is_needed else frozenset(parse.category)
    if words - optional - category:
        optional |= category
    elif category and not topic:  # "Which bank do I use?" is about the bank.
        topic, wants = parse.category, wants or ("sort", "name")
    if words <= optional and not words <= vocabulary.FRAMING:
        optional = frozenset()
    return Need(
        phrases=tuple(filter(None, (phrase - optional for phrase in parse.phrases))),
        topic=tuple(word for word in topic if word in words - optional),
        optional=optional,
        verb=parse.verb,
        category=(optional & category) - vocabulary.FRAMING - {attribute},
        wants=_wants(question, parse, wants),
        moods=_moods(question, parse),
        is_lookup=True,
        is_personal=not vocabulary.FIRST_PERSON.isdisjoint(question.tokens),
        is_of_own_doing=parse.subject in ("i", "we"),
        is_for_assistant=bool(TO_ASSISTANT(question.words)),
    )


def _parse(question: Clause, sentence_terms: list[str]) -> _Parse:
    places = range(len(question.tokens))
    opening = next((p for p in places if question.at(p) in QUESTION_WORDS), -1)
    wants, start = _wanted_by_opening(question, opening)
    auxiliary = next((p for p in places[start:] if question.at(p) in AUXILIARIES), None)
    topic, verb = _topic_and_verb(question, start, auxiliary)
    phrases = _phrases(question, start, verb, sentence_terms)
    return _Parse(
        opening=question.at(opening),
        auxiliary="" if auxiliary is None else question.at(auxiliary),
        subject="" if auxiliary is None else question.at(auxiliary + 1),
        wants=wants,
        category=terms_at(question, places[start:auxiliary]) if auxiliary and opening >= 0 else [],
        topic=topic,
        verb=verb,
        phrases=phrases or [vocabulary.terms_of(question.at(start - 1))],  # "How old am I?"
    )


def _optional_words(question: Clause, parse: _Parse, words: frozenset[str]) -> frozenset[str]:
    idle = vocabulary.FRAMING | (vocabulary.SAYING if TO_ASSISTANT(question.words) else set())
    idle |= vocabulary.LIGHT_VERBS.difference(parse.topic, parse.category)
    if parse.wants == ("age",):
        idle -= vocabulary.terms_of("old")
    return words & (idle | _dates(question).difference(parse.topic))


def _wants(question: Clause, parse: _Parse, wants: tuple[str, ...]) -> tuple[str, ...]:
    """Return the kinds of value that would answer, given those that its words have named."""
    asks_what_it_is = not parse.verb and parse.auxiliary in BE
    if wants == ("person",):
        if asks_what_it_is and PREPOSITIONS.isdisjoint([question.tokens[-1], parse.subject]):
            return ("naming",)
        return wants if parse.subject in ("i", "we") else ("person", "self")
    if wants or not parse.opening:
        return wants
    if parse.topic[-1:] == ["job"]:
        return ("job",)
    if asks_what_it_is and parse.opening in ("what", "which"):
        return ("identity", "sort" if parse.category else "description")
    return ("anything",)


def _wanted_by_opening(question: Clause, opening: int) -> tuple[tuple[str, ...], int]:
    """Return the kinds of value that the question word asks for, and the place after it."""
    if question.at(opening) == "how" and question.at(opening + 1) in _WANTED_BY_HOW:
        return _WANTED_BY_HOW[question.at(opening + 1)], opening + 2
    return _WANTED_BY_WORD.get(question.at(opening), ()), opening + 1


def _topic_and_verb(
    question: Clause, start: int, auxiliary: int | None
) -> tuple[list[str], str | None]:
    """Find the noun phrase that a question is about, and its main verb."""
    topic: list[str]
    if auxiliary is None:  # "Who founded the company?"
        topic, place = [], start
    elif (
        question.at(auxiliary + 1).endswith(("ing", "ed"))
        and question.at(auxiliary) in BE
        and auxiliary
        and may_be_verb(question, auxiliary + 1)
    ):
        topic, place = [], auxiliary + 1  # "What was causing the leak?"
    elif question.at(auxiliary + 1) in SUBJECTS:
        topic, place = [], auxiliary + 2
    else:
        first = auxiliary + 1 + (question.at(auxiliary + 1) in vocabulary.DETERMINERS)
        place = phrase_end(question, first, leaves_verb=question.at(auxiliary) not in BE)
        topic = terms_at(question, range(first, place))
        if question.at(place) == "of" and topic and topic[-1] in ATTRIBUTES:
            first = place + 1 + (question.at(place + 1) in vocabulary.DETERMINERS)
            place = phrase_end(question, first, leaves_verb=False)
            topic = terms_at(question, range(first, place)) + topic
    while question.at(place) in vocabulary.ADVERBS:
        place += 1
    return topic, next(iter(terms_at(question, range(place, place + 1))), None)


def _phrases(
    question: Clause, start: int, verb: str | None, sentence_terms: list[str]
) -> list[frozenset[str]]:
    """Group a question's words into noun phrases and the verb, spelt as text search has them."""
    runs = groupby(
        range(start, min(len(question.tokens), start + 3 * MOST_WORDS)),
        lambda p: verb in question.terms[p] or ("" if question.is_content(p) else None),
    )
    phrases = [
        frozenset(term for p in places for term in question.terms[p] if question.at(p) != "'s")
        for key, places in runs
        if key is not None
    ]
    # "Node.js" has more terms than a query looks for, and "Will" is a term only in its sentence.
    wanted = {*sentence_terms, *vocabulary.terms_of("job")}
    names = [frozenset({token}) for token in ALSO_NOUNS.intersection(question.tokens)]
    return list(filter(None, (phrase & wanted for phrase in phrases + names)))


def _dates(question: Clause) -> frozenset[str]:
    """Return the words of any date, which a turn seldom says of itself."""
    found = re.findall(r" (?:in|on|of|during)((?: \d+\w*| ,| [a-z]+(?= \d))+)(?= )", question.words)
    words = [word for date in found if re.search(r"\d{4}", date) for word in date.split()]
    return frozenset().union(*map(vocabulary.terms_of, words))


def _attribute(question: Clause, parse: _Parse, words: Set[str]) -> str | None:
    """Return the word that only says which kind of value is wanted, if there is one."""
    verb, topic = parse.verb or "", parse.topic
    if parse.opening == "how" and parse.category:  # "How many days ...?" wants no day.
        return None
    candidates = [*parse.category[-1:], *([verb] if ATTRIBUTES.get(verb) == "naming" else [])]
    candidates += parse.category[:1] if question.at(2) == "of" else []  # "Which version of ...?"
    # In "my work day" and "our start time", it is part of the topic's name.
    candidates += [word for word in topic[-1:] if ATTRIBUTES.get(word) not in ("day", "hour")]
    return next((word for word in candidates if word in ATTRIBUTES and words - {word}), None)


def _moods(question: Clause, parse: _Parse) -> frozenset[str]:
    """Return the moods in which it may be answered, as the past is for a question in the past."""
    moods = {"stated"}
    if is_past(parse.auxiliary or question.at(1)) or parse.auxiliary in ("has", "have"):
        moods |= {"past"}
    if _FORMERLY(question.words):
        moods |= {"past", "former"}
    if _WISH(question.words) or re.search(r" (?:will|when|going to|next) ", question.words):
        moods |= {"planned"}
    if _WISH(question.words):
        moods |= {"imagined"}
    if vocabulary.terms_of("say") & frozenset().union(*question.terms):
        moods |= {"reported"}
    return frozenset(moods)


def may_be_verb(clause: Clause, place: int) -> bool:
    return "verb" in vocabulary.parts_of_speech(clause.at(place))
