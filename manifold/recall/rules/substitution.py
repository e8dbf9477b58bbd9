"""Put a later sentence's value into an earlier answer, for a model to judge whether that follows.

"I shoot with a Fuji now" turns "My camera is a Nikon" into "My camera is a Fuji". A small model
sees that this follows, whatever the words. It overlooks whose thing is meant, and whether the
sentence is asserted, so the rules check those first.
"""

import re
from collections.abc import Iterator
from itertools import groupby

from manifold.recall.rules import clauses, judging, supersession, values
from manifold.recall.rules.answers import Answer, Sentence, terms_of
from manifold.recall.rules.vocabulary import OWN


def claims(sentence: Sentence, old: Answer) -> Iterator[tuple[Answer, str]]:
    """Yield each way in which a sentence may update an answer, with what would then be true."""
    if sentence.frame or clauses.is_question(sentence.text):
        return
    sort = values.EXACT_TAGS if old.has_exact_value else values.VALUE_TAGS
    for clause in reversed(sentence.clauses):
        new = Answer(old.need, sentence, clause, old.held, is_whole=False)
        if not _may_update(new, old):
            continue
        for value in reversed(_values(new, sort)):
            tokens, tags = clause.tokens[value], {*new.tags[value]}
            alike = [each for each in _values(old, sort) if tags.intersection(old.tags[each])]
            if alike and not terms_of(tokens) <= old.sentence.terms:
                yield new, _substituted(old, alike[-1], _as_written(tokens, sentence))


def _may_update(new: Answer, old: Answer) -> bool:
    """Return whether a clause asserts something of the same person and thing."""
    if not judging.is_first_hand(new) or supersession.adds_another(new):
        return False
    if new.subject_is_unasked and new.clause.at(new.clause.subject.start) in OWN:
        return False  # "My locker is 12 now" is about the locker.
    if new.tells_of_change:  # Anyone may make a change, and tell of it in any words.
        narrowing = (word for each in new.phrases for word in each.owners + each.modifiers)
        return terms_of(narrowing) - {"new"} <= old.sentence.terms | old.need.terms
    is_on_topic = not old.need.key_terms.isdisjoint(new.sentence.terms)
    is_another = new.is_indefinite or new.subject_is_unasked or new.qualifiers - old.sentence.terms
    return is_on_topic and not is_another


def _values(answer: Answer, sort: frozenset[str]) -> list[slice]:
    """Return the runs of a clause's tokens that have a tag of this sort."""
    runs = groupby(range(len(answer.tags)), lambda place: answer.tags[place] in sort)
    found = ([*places] for is_value, places in runs if is_value)
    return [slice(places[0], places[-1] + 1) for places in found]


def _substituted(old: Answer, value: slice, words: str) -> str:
    """Return an answer with another value, and without the details that nobody would repeat."""
    clause = old.clause
    start = min(clause.subject.start, value.start, *old.places)
    end = max([value.stop, *(place + 1 for place in old.places)])
    tokens = [
        each.title() if each in {"i", *clause.capitalised} else each for each in clause.tokens
    ]
    text = " ".join([*tokens[start : value.start], words, *tokens[value.stop : end]])
    return f"{text[0].upper()}{text[1:]}.".replace(" 's", "'s")


def _as_written(tokens: list[str], sentence: Sentence) -> str:
    """Return normalised tokens in the sentence's own spelling, as "6:40" for "6.40"."""
    pattern = r"\W+".join(re.findall(r"\w+", " ".join(tokens)))
    found = re.search(rf"\b{pattern}\b", sentence.text, re.IGNORECASE)
    return found[0] if found else " ".join(tokens)
