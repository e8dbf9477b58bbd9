"""Read a message for what it asks of memory.

A question that looks something up needs a sentence that answers it. Any other message, such as a
request or a few keywords, needs only sentences that bear on it.
"""

import re
from collections.abc import Callable, Iterable, Iterator

from manifold.propositions import filler, patterns
from manifold.propositions.function_words import ALSO_NOUNS, FUNCTION_WORDS, QUESTION_WORDS
from manifold.propositions.patterns import AUXILIARY, WH_WORD, Patterns
from manifold.recall import query_terms
from manifold.recall.rules import clauses, rewording, vocabulary
from manifold.recall.rules.clauses import Clause
from manifold.recall.rules.lookups import (
    MOST_WORDS,
    TO_ASSISTANT,
    may_be_verb,
    need_of,
    phrase_end,
    terms_at,
)
from manifold.recall.rules.needs import Need
from manifold.recall.rules.vocabulary import AUXILIARIES, BE, OWN

_MOST_NEEDS = 6
_MOST_ASIDES = 3
_READ_SENTENCES = 6
"""A long message is read at each of its ends, and for its last questions between them."""
_SENTENCE = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[DM]r\.)\s+|\s*\n\s*")

_LEAD_IN = re.compile(
    r"^(?: (?:so|and|but|also|hey|hi|ok|okay|please|sorry|quick question|again|btw|wait|[,:]))*"
    r"(?P<frame>(?: (?:can|could|would|will|do) you(?: please| still| happen to)?)?"
    r" (?:remind me(?! to )(?: of| about)?|tell me(?! an? | about )|remember(?! that | to )|recall"
    r"|know|i (?:forgot|forget|can not remember))(?: again)?(?: [,:])?)?(?= )"
)
ADVICE = Patterns(
    "(?:should|shall|could|would|can(?! not)|ought|recommend|suggest|advice|tips?|ideas?|how to)",
    "(?:an?|any|some) (?:good|nice|quick|better|easy|cheap|decent)",
    "(?:the best|is it (?:ok|okay|safe|normal|worth|better)|help)",
)
"""What asks for something new, and not for something known."""
_ABOUT_ONESELF = Patterns(
    "(?:know|remember|recall|learn\\w+|tell me|told you)(?: \\w+)? "
    "about (?:me|myself)(?: so far)?$",
    "(?:who am i|describe me|what do you remember|what have i told you(?: so far)?)$",
)
_PROFILE = """What is my name? How old am I? Where do I live? What is my job? Where do I work?
    What am I allergic to? What is my diet? What pets do I have?"""
_ONLY_ENGLISH = QUESTION_WORDS | OWN | {"the", "you", "your"}
_WHERE_ONE_IS = re.compile(r"\w where (?:i|we) (live|work) ")
_FOR_A_LIVING = re.compile(
    r" what (?:do|does|did) (.+?) (?:do(?: for (?:a living|work))?|work as) $"
)


def read(
    message: str, is_held: Callable[[str], bool], is_speaker: Callable[[str], bool]
) -> list[Need]:
    """Return what a message asks of memory, the most pressing first. Small talk asks nothing.

    Args:
        message: A question, a request, a statement or some keywords, of any length.
        is_held: Says whether any visible turn holds a term.
        is_speaker: Says whether a term is part of a speaker's name.
    """
    sentences = list(filter(None, _SENTENCE.split(message)))
    if len(sentences) > 2 * _READ_SENTENCES:
        middle = slice(_READ_SENTENCES, -_READ_SENTENCES)
        sentences[middle] = [each for each in sentences[middle] if "?" in each][-_READ_SENTENCES:]
    needs = [
        need.with_speakers(frozenset(filter(is_speaker, need.required)))
        for sentence in reversed(sentences)
        for need in _needs_of_sentence(rewording.in_first_person(sentence[-1_000:]), is_held)
    ]
    distinct = [need for need in dict.fromkeys(needs) if need.required]
    lookups = [need for need in distinct if need.is_lookup]
    # Of the sentences that look nothing up, the last is the one that a reply takes up.
    keywords = [need for need in distinct if need.is_keywords][: 0 if lookups else 1]
    asides = [need for need in distinct if need.is_aside][:_MOST_ASIDES]
    return (lookups + keywords + asides)[:_MOST_NEEDS]


def asks_about_oneself(message: str) -> bool:
    """Return whether a message is like "What do you know about me?", which names no topic."""
    return bool(_ABOUT_ONESELF(patterns.normalize(rewording.in_first_person(message[-200:]))))


def about_oneself(said: Iterable[Clause]) -> list[Need]:
    """Return needs for the main facts about a person, and for the things that they call theirs."""
    main = [
        need
        for question in _SENTENCE.split(_PROFILE)
        for need in _needs_of_sentence(question, lambda _: True)
    ]
    things = (need for clause in said if clause.mood == "stated" for need in _asides(clause))
    return main + [*dict.fromkeys(need for need in things if need.is_personal)][:_MOST_NEEDS]


def _needs_of_sentence(sentence: str, is_held: Callable[[str], bool]) -> Iterator[Need]:
    wanted = query_terms.parse(sentence, is_held)
    normalized = patterns.normalize(sentence)
    is_small_talk = not filler.strip_filler(normalized)
    if wanted.phrase or (is_small_talk and not ALSO_NOUNS.intersection(wanted.words)):
        return
    if clauses.is_question(sentence) and _is_foreign(normalized.split()):
        idle = vocabulary.terms_in(" ".join(vocabulary.FOREIGN))
        words = [word for word in wanted.words if word not in idle][:MOST_WORDS]
        yield Need(tuple(frozenset({word}) for word in words), is_foreign=True)
        return
    parts = clauses.split(sentence)
    asked = [question for question in map(_as_question, parts) if question]
    lookups = [each for each in asked if TO_ASSISTANT(each.words) or not ADVICE(each.words)]
    for question in lookups:
        for each in _conjuncts(question):
            yield need_of(each, wanted.words)
    if not lookups:
        idle = vocabulary.FRAMING | vocabulary.LIGHT_VERBS
        words = [word for word in wanted.words if word not in idle] or wanted.words
        yield Need(
            phrases=tuple(frozenset({word}) for word in words[:MOST_WORDS]),
            optional=frozenset(wanted.words[:MOST_WORDS]).difference(words),
            is_personal=any(OWN.intersection(part.tokens) for part in parts),
            is_for_assistant=any(TO_ASSISTANT(part.words) for part in parts),
            moods=frozenset({"stated", "past"}),
        )
    if place := _WHERE_ONE_IS.search(normalized):
        yield from _needs_of_sentence(f"Where do I {place[1]}?", is_held)
    for part in parts:
        if not (lookups and _as_question(part)):
            yield from _asides(part)


def _is_foreign(tokens: list[str]) -> bool:
    """Return whether at most half of a sentence's words are English."""
    if not _ONLY_ENGLISH.isdisjoint(tokens):
        return False
    words = [token for token in tokens if token.isalpha()]
    english = [word for word in words if word in FUNCTION_WORDS or vocabulary.parts_of_speech(word)]
    return 2 * sum(word not in vocabulary.FOREIGN for word in english) <= len(words)


def _as_question(clause: Clause) -> Clause | None:
    """Return a clause as a direct question, or None if it is not one."""
    lead_in = _LEAD_IN.match(clause.words)
    assert lead_in is not None
    words = clause.words[lead_in.end() :]
    if lead_in["frame"]:
        # "Remind me my PIN" and "Remind me what my PIN is" both ask "What is my PIN?".
        words = re.sub(r"^ (?=my |our |the )", " what is ", words)
        words = re.sub(
            rf"^ ((?:{WH_WORD})(?: \w+)?) ((?:my|our|the) .*?) (is|are|was) ", r" \1 \3 \2 ", words
        )
    elif clause.mood != "asked":
        return None
    words = re.sub(
        r" (?:did|have) i (?:say|said|tell you|told you) (.+) (is|was|are|were) $",
        r" \2 \1 ",
        words,
    )
    words = _FOR_A_LIVING.sub(
        lambda asked: " what is my job " if asked[1] == "i" else f" what is {asked[1]} 's job ",
        words,
    )
    words = words.replace(" job title ", " job ")
    return Clause(words.split(), clause.capitalised, "asked") if words.strip() else None


def _conjuncts(question: Clause) -> list[Clause]:
    """Split "What are my cat and my dog called?" into a question about each."""
    words = question.words
    if second := re.search(rf" (?:, )?and(?= {WH_WORD} )", words):
        halves = [words[: second.start()], words[second.end() :]]
    elif pair := re.fullmatch(
        rf"(.*? {AUXILIARY}(?: .*?)??)( (?:my|our|the) (?:(?!of )\S+ ){{1,4}}?)(?:, )?(?:and|,)"
        r"( (?:my|our|the) .*)",
        words,
    ):
        start, first, rest = pair.groups()
        phrase = Clause(rest.split(), question.capitalised)
        end = phrase_end(phrase, 1, leaves_verb=start.split()[-1] not in BE)
        shared = "" if phrase.at(end) in ("and", ",") else " ".join(phrase.tokens[end:])
        halves = [start + first + shared, start + rest]
    else:
        return [question]
    return [
        each
        for half in halves
        for each in _conjuncts(Clause(half.split(), question.capitalised, "asked"))
    ]


def _asides(clause: Clause) -> Iterator[Need]:
    """Yield a need for each thing of the speaker's that a clause mentions, and for each name."""
    is_request = clause.mood == "asked" or not clause.subject
    for place, token in enumerate(clause.tokens):
        if token in OWN or (token == "the" and is_request):
            end = phrase_end(clause, place + 1, leaves_verb=False)
            if place < clause.verb < end:
                end = clause.verb
            elif clause.at(place - 1) in AUXILIARIES - BE:
                end = next((p for p in range(place + 2, end) if may_be_verb(clause, p)), end)
        elif token in clause.capitalised and clause.is_content(place):
            place, end = place - 1, place + 1
        else:
            continue
        topic = [t for t in terms_at(clause, range(place + 1, end)) if t not in vocabulary.FRAMING]
        if topic and not vocabulary.DAYS.issuperset(topic):
            yield Need((frozenset(topic),), tuple(topic), is_aside=True, is_personal=token in OWN)
