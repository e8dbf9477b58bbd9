"""Tell what a model contributed from what it guessed, or only repeated."""

import re
from typing import Literal

from manifold.propositions.patterns import ADVERBS, Patterns, gap
from manifold.recall.rules import questions, values, vocabulary
from manifold.recall.rules.answers import Answer, Sentence
from manifold.recall.rules.clauses import Clause
from manifold.recall.rules.needs import Need

Reply = Literal["contribution", "remark", "guess", "echo"]
"""A `contribution` was asked for. A `remark` is anything else that claims nothing of the user."""

_CLAIM = Patterns(
    f"^(?:\\S+ ){{0,4}}?you {ADVERBS}"
    "(?!can |could |should |might |may |must |will |would |need )\\w+",
    f"your{gap(4)}(?:is|are|was|were|has|have)",
    f"^(?:\\S+ ){{0,3}}?your{gap(2)}\\S+ \\w+s \\S+",
)
_ADDRESSES = Patterns("(?:you|your|recommend|suggest)")
_HOW_TO = Patterns("how (?:do|does) (?:i|we|you|one)", "(?:do|will) (?:i|we) need")
_OF_SELF = Patterns("(?:i|we|my|our|mine|ours|remind me|remember)")
_ASKS_TO_RECALL = Patterns(
    "(?:remind me|remember|recall|again|do you know|tell me (?:my|our|wh\\w+)|guess)"
)
_FIGURE = re.compile(r"(?<![\w.])\d[\d.,]*(?!\w)")


def classify(answer: Answer, prompt: list[Sentence]) -> Reply:
    """Say what an answer in a model's reply is, given the sentences that it replied to."""
    sentence, need = answer.sentence, answer.need
    said = [clause for each in prompt for clause in each.clauses]
    asked = [clause for clause in said if _asks(clause)]
    claims = any(_CLAIM(clause.words) for clause in sentence.clauses)
    if _repeats(sentence, prompt):
        return "echo"
    if need.is_personal and not need.is_for_assistant and not _is_for_the_user(answer):
        return "guess"
    is_sum = any(_FIGURE.search(each.text) for each in prompt) and _FIGURE.search(sentence.text)
    if not asked:
        return "guess" if claims and not is_sum else "remark"
    kinds = {_reply_to(clause, need, claims=claims, is_sum=bool(is_sum)) for clause in asked}
    return "guess" if "guess" in kinds else "contribution" if "contribution" in kinds else "remark"


def _is_for_the_user(answer: Answer) -> bool:
    """Return whether it is about the user's own affairs, and not things in general."""
    addresses = _ADDRESSES(answer.clause.words)
    return bool(addresses and (answer.defines or not answer.need.topic))


def _asks(clause: Clause) -> bool:
    is_command = clause.verb == 0 and not clause.is_event
    return (
        clause.mood == "asked"
        or is_command
        or bool({"please", "need"} & {*clause.tokens})
        or bool(_ASKS_TO_RECALL(clause.words) and clause.at(0) in ("remind", "tell"))
    )


def _reply_to(asked: Clause, need: Need, *, claims: bool, is_sum: bool) -> Reply:
    words = asked.words
    if _ASKS_TO_RECALL(words) and _OF_SELF(words):
        return "guess"
    if asked.mood != "asked" or questions.ADVICE(words) or is_sum or " why " in words:
        return "contribution"
    if _HOW_TO(words):
        return "guess" if claims else "contribution"
    if _OF_SELF(words):
        return "guess"
    # Asked "What is the wifi password?", a model can only have made one up.
    is_same_question = need.required <= frozenset().union(*asked.terms)
    return (
        "guess" if is_same_question and need.is_lookup and not need.is_for_assistant else "remark"
    )


def _repeats(sentence: Sentence, prompt: list[Sentence]) -> bool:
    """Return whether a sentence gives back a value that the user stated, and none of its own."""
    told = frozenset().union(*(each.terms for each in prompt))
    tags = [
        (tag, bool(terms & told))
        for clause in sentence.clauses
        for tag, terms in zip(values.tags(clause, frozenset()), clause.terms, strict=True)
        if tag in values.VALUE_TAGS and not terms & vocabulary.FRAMING
    ]
    own = [tag for tag, is_told in tags if not is_told]
    return bool(tags) and 2 * len(own) < len(tags) and not values.EXACT_TAGS.intersection(own)
