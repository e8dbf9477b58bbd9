"""Split a sentence into clauses, and find each one's mood, subject and noun phrases."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from manifold.propositions import extractor, patterns
from manifold.propositions.function_words import ALSO_NOUNS
from manifold.propositions.patterns import (
    ACTION,
    DETERMINER,
    Patterns,
)
from manifold.propositions.words import visible
from manifold.recall.rules import moods, rewording, vocabulary
from manifold.recall.rules.moods import Mood, is_past
from manifold.recall.rules.vocabulary import AUXILIARIES, DETERMINERS, PREPOSITIONS, SUBJECTS

_READ_CHARACTERS = 1_000
_LONGEST_PREAMBLE = 8
_CLAUSE_END = re.compile(
    r"(?<=[,;])\s+|\s+[-\u2013]\s+|\s*[(\u2014]\s*|\s+(?=(?i:but|because|although|if|unless|whereas"
    r"|which (?:is|was|i|we)|(?:can|could|would) you"
    r"|since (?:i|we|the|my|our)"
    r"|and (?:\w+ly |just |also )?(?:wants?|hopes?|wish|might|would|keeps?)"
    r"|(?:and|so) (?:i|we|he|she|they|it|my|our|the|now))\b|so [A-Z])"
)
_INSIDE_A_VALUE = re.compile(r"(?<=\d)[,:](?=\d)|(?<=\w)@(?=\w)")
_PLURAL_OWNER = re.compile(r"(?<=\ws)'(?= \w)")
_QUOTE = re.compile(r"(?<!\w)['\u2018](?=\w.*\w[.!?]?['\u2019](?!\w))|[\u201c\u00ab]")
_CAPITALISED = re.compile(r"\b[a-z]?[A-Z\u00c0-\u00de][\w./-]*\b")
_NO_APOSTROPHE = re.compile(
    r"\b(i(?=m\b|ve\b)|(?:what|where|who|when|that|he|she)(?=s\b)|(?:does|did|is)n(?=t\b))", re.I
)
_POINTS_BACK = re.compile(
    r"(?:^|[,;:] )(?:\S+ ){0,3}(?:it|he|she|they|him|them|his|her|its|their)\b", re.IGNORECASE
)
_QUESTION_MARKS = frozenset("?\uff1f\u061f")
_ACTION = re.compile(ACTION)
_NEVER_OWNED = re.compile(f"{DETERMINER}|called|named|now|not|been|got|going|in|on|at|from|with")

# What tells something in the form of a question or a wish.
_TELLING = re.compile(
    r"^ (?:(?:can|could|will|would) you (?:please )?(?:remember|note|keep in mind)(?= that )"
    r"|(?:did|have) i (?:mention|mentioned|tell you|told you)(?= (?:that|i|we|my|our) )"
    r"|i (?:want|need|would like) you to (?:know|remember)|you should know"
    r"|i should (?:mention|say|add))"
)
_NO_CONTENT = vocabulary.ADVERBS | {"'s"}
_BEFORE_A_VERB = AUXILIARIES | SUBJECTS | {"to", "and"}
_GOES_ON = frozenset("want wants hope hopes wish keep keeps".split())
_IDIOM = re.compile(
    "moment|minute|end|fact|general|future|case|reality|truth|short|reflection|last|now|record"
)
_NEGATED = Patterns("(?:not|never)")


class NounPhrase(NamedTuple):
    """The words around a noun, as in "my sister's old car keys" around "car"."""

    determiner: str
    owners: list[str]
    modifiers: list[str]
    heads: list[str]
    """The nouns after it, of which it is itself only a modifier."""


@dataclass(frozen=True, eq=False)
class Clause:
    """One clause of a sentence.

    Attributes:
        tokens: Its words and marks, normalised.
        capitalised: Those that the sentence spells with a capital, other than for opening it.
        imposed: The mood that the rest of the sentence gives it, if any.
    """

    tokens: list[str]
    capitalised: frozenset[str]
    imposed: Mood | None = None

    @cached_property
    def words(self) -> str:
        """The clause as patterns match it."""
        return f" {' '.join(self.tokens)} "

    @cached_property
    def terms(self) -> list[frozenset[str]]:
        """Each token's index terms."""
        idle = ALSO_NOUNS - self.capitalised
        return [frozenset() if each in idle else vocabulary.terms_of(each) for each in self.tokens]

    @cached_property
    def verb(self) -> int:
        """The place of the first verb, or the clause's length if it has none."""
        return next(filter(self._is_verb, range(self.start, len(self.tokens))), len(self.tokens))

    @cached_property
    def start(self) -> int:
        """The place after any preamble, such as "After the storm" or "The letter says"."""
        if self.at(0) in PREPOSITIONS:
            for place, token in enumerate(self.tokens[:_LONGEST_PREAMBLE]):
                if token in ("i", "we", "they") and place > 2:
                    return place
                if token in AUXILIARIES or token in SUBJECTS:
                    break
        place = moods.end_of_report(self.words)
        return place if place and self.tells_of_change and self.mood == "stated" else 0

    @property
    def has_verb(self) -> bool:
        return self.verb < len(self.tokens)

    @property
    def is_elliptical(self) -> bool:
        """Whether it has at most a pronoun for its subject, as "it is 5021 now" has."""
        words = {self.at(place) for place in self.subject} - {"and", "but", "so"}
        return words <= SUBJECTS or words <= {"the", "new", "one", "ones"}

    @cached_property
    def subject(self) -> range:
        """The places of the subject, which is empty where it is left out."""
        starts = [
            place
            for place, token in enumerate(self.tokens[: self.verb])
            if token in SUBJECTS
            or self.at(place - 1) in (",", ":")
            or (token in DETERMINERS and self.at(place - 1) not in PREPOSITIONS)
        ]
        return range(max([self.start, *starts]), self.verb)

    @cached_property
    def setting(self) -> list[str]:
        """The words that say where it holds, as in "In the play my name is Hamlet"."""
        is_set = self.at(0) in ("in", "at", "on", "for") or self.tokens[:2] == ["as", "a"]
        places = range(self.subject.start if is_set and self.has_verb else 0)
        return [
            self.tokens[p]
            for p in places
            if self.is_content(p) and not _IDIOM.fullmatch(self.tokens[p])
        ]

    @cached_property
    def mood(self) -> Mood:
        return self.imposed or moods.mood_of(self.words)

    @cached_property
    def has_change_verb(self) -> bool:
        return moods.has_change_verb(self.words)

    @cached_property
    def tells_of_end(self) -> bool:
        return moods.tells_of_end(self.words)

    @cached_property
    def tells_of_change(self) -> bool:
        return moods.tells_of_change(self.words)

    @property
    def is_negated(self) -> bool:
        """Whether its own verb is denied, unlike in "It is Friday, not Monday"."""
        return bool(_NEGATED(f" {' '.join(self.tokens[max(self.verb - 1, 0) : self.verb + 3])} "))

    @property
    def is_event(self) -> bool:
        """Whether it tells of one occasion in the past."""
        return is_past(self.at(self.verb)) and not moods.is_present(self.words)

    def at(self, place: int) -> str:
        """Return a token, or "" beyond either end."""
        return self.tokens[place] if 0 <= place < len(self.tokens) else ""

    def is_name(self, place: int) -> bool:
        """Return whether a token has a capital, or is in no dictionary."""
        token = self.at(place)
        if token in self.capitalised:
            return bool(self.terms[place]) or token in ALSO_NOUNS
        return self.is_content(place) and not vocabulary.parts_of_speech(token)

    def is_content(self, place: int) -> bool:
        return place in self._content

    @cached_property
    def _content(self) -> set[int]:
        pairs = enumerate(zip(self.tokens, self.terms, strict=True))
        return {place for place, (token, terms) in pairs if terms and token not in _NO_CONTENT}

    def noun_phrase(self, place: int) -> NounPhrase:
        """Return the phrase around the noun at a place."""
        start = place
        while self._is_nominal(start - 1) or self.at(start - 1) == "'s":
            start -= 1
        end = place + 1
        while self._is_nominal(end) and self._is_plain_noun(end):
            end += 1
        owners, _, modifiers = " ".join(self.tokens[start:place]).rpartition("'s")
        return NounPhrase(
            determiner=self.at(start - 1) if self.at(start - 1) in DETERMINERS else "",
            owners=owners.replace("'s", "").split(),
            modifiers=modifiers.split(),
            heads=self.tokens[place + 1 : end],
        )

    def _is_nominal(self, place: int) -> bool:
        """Return whether a token can be part of a noun phrase, and is not the verb before one."""
        if not self.is_content(place) or place == self.verb:
            return False
        before = place - 1
        while self.at(before) in vocabulary.ADVERBS:
            before -= 1
        follows_a_verbs_lead = self.at(before) in _BEFORE_A_VERB
        return not (follows_a_verbs_lead and "verb" in vocabulary.parts_of_speech(self.at(place)))

    def _is_plain_noun(self, place: int) -> bool:
        token = self.tokens[place]
        parts = vocabulary.parts_of_speech(token)
        is_time = self.terms[place] & (vocabulary.DAYS | vocabulary.HOURS | vocabulary.TIME_UNITS)
        is_value = is_time or token in self.capitalised or token in vocabulary.COLOURS
        is_other = is_value or token.endswith(("ed", "ing"))
        return "noun" in parts and not parts & {"adj", "adv"} and token.isalpha() and not is_other

    def _is_verb(self, place: int) -> bool:
        token, before, after = self.tokens[place], self.at(place - 1), self.at(place + 1)
        if token in AUXILIARIES:
            return token not in self.capitalised
        if not self.is_content(place) or before in vocabulary.BEFORE_A_NOUN:
            return before == "that" and is_past(token)
        if before in SUBJECTS or (before in vocabulary.ADVERBS and self.at(place - 2) in SUBJECTS):
            return True
        if token in ("got", "get", "gets") or (
            place == 1 and before == "and" and token in _GOES_ON
        ):
            return True
        if after in AUXILIARIES or is_past(after) or token in self.capitalised:
            return False
        if token.endswith("ing") and before:
            return False
        if "verb" not in vocabulary.parts_of_speech(token):
            return is_past(token)
        if before in ("", "please"):
            is_action = _ACTION.fullmatch(token) and AUXILIARIES.isdisjoint(self.tokens[:5])
            counts = after[:1].isdigit() and token not in ("number", "version", "room", "size")
            has_object = counts or after in (*DETERMINERS, "me", "it", "to", "up")
            return bool(is_past(token) or is_action or (has_object and " is " not in self.words))
        # A verb agrees with its subject: "the dog eats", but "the dogs eat".
        return is_past(token) or _is_plural(token) != _is_plural(before) or after in DETERMINERS


def _is_plural(word: str) -> bool:
    return word.endswith("s") and not word.endswith(("ss", "us", "is"))


def points_back(sentence: str) -> bool:
    """Return whether a sentence opens with a pronoun for something said before."""
    return bool(_POINTS_BACK.search(sentence[:_READ_CHARACTERS]))


def is_question(sentence: str) -> bool:
    return not _QUESTION_MARKS.isdisjoint(sentence[-4:])


def split(sentence: str, framed: Mood | None = None) -> list[Clause]:
    """Return a sentence's clauses. A piece without a verb stays with its neighbour.

    `framed` is the mood that the rest of its turn gives to whatever it states.
    """
    text = rewording.plainly(visible(extractor.plain_sentence(sentence[:_READ_CHARACTERS])))
    text = _PLURAL_OWNER.sub("'s", _QUOTE.sub('"', _NO_APOSTROPHE.sub(r"\1'", text)))
    text = _INSIDE_A_VALUE.sub(".", text)
    found = [] if text.isupper() else _CAPITALISED.findall(text, 1)
    capitalised = frozenset(word.lower() for word in found)
    clauses: list[Clause] = []
    for piece in filter(None, (_tokens(each, capitalised) for each in _CLAUSE_END.split(text))):
        clause = Clause(piece, capitalised)
        is_piece = clauses and not (clause.has_verb and clauses[-1].has_verb)
        if is_piece and not moods.QUESTION(clause.words):
            clause = Clause(clauses.pop().tokens + piece, capitalised)
        clauses.append(clause)
    asks = is_question(sentence) and not _TELLING.match(patterns.normalize(text))
    imposed = [*moods.imposed([clause.words for clause in clauses], is_question=asks)]
    if framed:
        pairs = zip(clauses, imposed, strict=True)
        imposed = [mood or (None if each.mood == "imagined" else framed) for each, mood in pairs]
    return [
        Clause(clause.tokens, capitalised, mood) if mood else clause
        for clause, mood in zip(clauses, imposed, strict=True)
    ]


def _tokens(piece: str, capitalised: frozenset[str]) -> list[str]:
    """Return a piece's normalised tokens, with 's spelt out where it is the only verb."""
    tokens = _TELLING.sub("", patterns.normalize(piece)).split()
    for place, token in enumerate(tokens[:-1]):
        after = tokens[place + 1]
        is_value = after in capitalised or after[0].isdigit() or after.endswith("ed")
        is_only_verb = is_value and AUXILIARIES.isdisjoint(tokens)
        if token == "'s" and (is_only_verb or _NEVER_OWNED.fullmatch(after)):
            tokens[place] = "has" if after in ("been", "got") else "is"
    return tokens
