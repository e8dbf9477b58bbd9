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
    f"your(?! \\w+ (?:bet|option|choice|move|step) ){gap(4)}(?:is|are|was|were|has|have)",
    f"^(?:\\S+ ){{0,3}}?your{gap(2)}\\S+ \\w+s \\S+",
)
_ADDRESSES = Patterns("(?:you|your|recommend|suggest)")
_PROPOSES = Patterns(
    "(?:you can|could|should|might|would|will|must|need|try|recommend|suggest|bet|option|choice)"
)
_ASKS_TO_DESCRIBE = Patterns(
    "(?:(?:tell|remind) me|describe|summari[sz]e|sum up|recap|list|state|show me|talk about"
    "|give me (?:my|our|the)|what you know)"
)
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
    if _repeats(sentence, said):
        return "echo"
    is_sum = any(_FIGURE.search(each.text) for each in prompt) and _FIGURE.search(sentence.text)
    if not need.is_for_assistant:
        if need.is_personal and not _is_for_the_user(answer):
            return "guess"
        asserts = claims or (need.is_personal and not _PROPOSES(answer.clause.words))
        if asserts and not (is_sum or _was_asked_to_make(need, asked)):
            return "guess"
    if not asked:
        return "guess" if claims and not is_sum else "remark"
    kinds = {_reply_to(clause, need, claims=claims, is_sum=bool(is_sum)) for clause in asked}
    return "guess" if "guess" in kinds else "contribution" if "contribution" in kinds else "remark"


def rests_on(answer: Answer, results: str) -> bool:
    """Return whether an answer claims nothing of the user but what the tools' results have."""
    if not _CLAIM(answer.clause.words):
        return True
    pairs = zip(answer.clause.tokens, answer.tags, strict=True)
    given = [token for token, tag in pairs if tag in values.VALUE_TAGS or tag in ("ADJ", "VERB")]
    folded = results.lower()
    return any(part in folded for token in given for part in token.split("."))


def _was_asked_to_make(need: Need, asked: list[Clause]) -> bool:
    """Return whether the topic is the new thing of a request such as "Make up a password"."""
    return any(
        terms & need.key_terms and clause.noun_phrase(place).determiner in ("a", "an")
        for clause in asked
        for place, terms in enumerate(clause.terms)
    )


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
    describes = _ASKS_TO_DESCRIBE(words)
    if describes and claims and _OF_SELF(words) and not questions.ADVICE(words):
        return "guess"
    is_question = asked.mood == "asked" or (describes and not need.is_for_assistant)
    if not is_question or questions.ADVICE(words) or is_sum or " why " in words:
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


def _repeats(sentence: Sentence, said: list[Clause]) -> bool:
    """Return whether a sentence gives back a value that the user stated, and none of its own."""
    told = frozenset().union(*(terms for each in said for terms in each.terms))
    # The words of a request come back in any reply to it.
    requested = frozenset().union(*(terms for each in said if _asks(each) for terms in each.terms))
    tags = [
        (tag, terms)
        for clause in sentence.clauses
        for tag, terms in zip(values.tags(clause, frozenset()), clause.terms, strict=True)
        if tag in values.VALUE_TAGS and not terms & vocabulary.FRAMING
    ]
    own = [tag for tag, terms in tags if not terms & told]
    repeated = sum(bool(terms & (told - requested)) for _, terms in tags)
    is_mostly_theirs = repeated > len(own) or not own
    return bool(tags) and is_mostly_theirs and not values.EXACT_TAGS.intersection(own)
