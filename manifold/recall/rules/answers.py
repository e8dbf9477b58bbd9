"""A sentence, read against a need: which of its words it holds, of what, and with what value."""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field
from functools import cached_property

from manifold.recall.rules import clauses, values, vocabulary
from manifold.recall.rules.clauses import Clause, NounPhrase
from manifold.recall.rules.framing import Frame
from manifold.recall.rules.moods import Mood, is_past
from manifold.recall.rules.needs import Need
from manifold.recall.rules.vocabulary import OWN, POINTING, THEIRS

_IDLE = vocabulary.FRAMING.union(vocabulary.ONESELF, vocabulary.ATTRIBUTES)
_NO_SUBJECT = vocabulary.ADVERBS | {"and", "so", "but", "please", "it", "there", "that", ",", ":"}


@dataclass(eq=False)
class Sentence:
    """A sentence, with what the rules need to know of its surroundings.

    Attributes:
        text: Its words.
        terms: Its index terms.
        speaker: The terms of its speaker's name, which are none for a role such as `user`.
        previous: The sentence that a pronoun in it would point back at.
        question: The question or request that it replies to.
        around: The terms of its whole turn.
        is_reply: Whether a model said it, whose "I would" and "How about" are recommendations.
        preface: The last few words of its turn before it, filler included.
        own_question: What its speaker asked just before, and may now be answering.
        find_frame: Finds its `frame`, which few sentences are asked for.
    """

    text: str
    terms: Set[str]
    speaker: Set[str] = frozenset()
    previous: "Sentence | None" = None
    question: "Sentence | None" = None
    around: Set[str] = frozenset()
    is_reply: bool = False
    preface: str = ""
    own_question: "Sentence | None" = None
    find_frame: "Callable[[Sentence], Frame | None] | None" = None

    @cached_property
    def frame(self) -> Frame | None:
        """The stretch of pasted or imagined words that it is in, if any."""
        return self.find_frame(self) if self.find_frame else None

    @cached_property
    def clauses(self) -> list[Clause]:
        framed: Mood | None = None
        if self.frame:
            framed = "imagined" if self.frame.kind == "fiction" else "reported"
        return clauses.split(self.text, framed) or [Clause([], frozenset())]

    @cached_property
    def points_back(self) -> bool:
        """Whether it opens with a pronoun for something said before."""
        return clauses.points_back(self.text)


@dataclass(eq=False)
class Answer:
    """A sentence that answers a need, or that may replace one that does.

    Attributes:
        need: What is asked.
        sentence: The sentence.
        clause: Its clause that has the question's words.
        held: The words of the question that it holds, by itself or through its `context`.
        context: The sentences without which it cannot be read.
        is_whole: False if it holds too little to answer by itself.
        standing: How far it can be relied on, from 0 to 1.
    """

    need: Need
    sentence: Sentence
    clause: Clause
    held: frozenset[str] = frozenset()
    context: list[Sentence] = field(default_factory=list)
    is_whole: bool = True
    standing: float = 1.0

    # Its value

    @cached_property
    def tags(self) -> list[str]:
        """The tag of each of the clause's tokens."""
        return self._tags(self.clause)

    @cached_property
    def tagged(self) -> str:
        """The clause in tags, among the sentence's other statements."""
        moods = (self.clause.mood, "stated", "past")
        text = " , ".join(
            " ".join(self.tags if each is self.clause else self._tags(each)).removesuffix(" ,")
            for each in self.sentence.clauses
            if each.mood in moods
        )
        is_bare_reply = self.context and not self.clause.has_verb
        return f" X is {text} " if is_bare_reply else f" {text} "

    @cached_property
    def kinds(self) -> frozenset[str]:
        """The kinds of value that the question wants, and that it gives."""
        wants = self.need.wants
        if wants == ("naming",) and self.clause.tells_of_change and not self.need.optional:
            # "Tobias took over as my manager."
            return frozenset(wants if values.gives(self.tagged, "person") else ())
        return frozenset(kind for kind in wants if values.gives(self.tagged, kind))

    @property
    def gives_value(self) -> bool:
        return bool(self.kinds or not self.need.wants)

    @property
    def has_exact_value(self) -> bool:
        """Whether the clause has a name, a number, a time or a colour of its own."""
        return not values.EXACT_TAGS.isdisjoint(self.tags)

    @cached_property
    def defines(self) -> bool:
        """Whether it says what the topic is, and does not only mention it."""
        return values.defines(self.tagged)

    @cached_property
    def tells_of_change(self) -> bool:
        """Whether its clause does, or the one before, as in "I was promoted, so I earn 55k"."""
        own = self.sentence.clauses
        place, verb = own.index(self.clause), self.clause.at(self.clause.verb)
        reasons = own[:place][-1:] + [each for each in own[place:][1:2] if each.at(0) == "since"]
        does_again = verb.startswith("re") and vocabulary.terms_of(verb[2:]) & self.need.terms
        return bool(self.clause.tells_of_change or does_again) or any(
            each.tells_of_change and each.mood == "stated" for each in reasons
        )

    # What it is about

    @cached_property
    def places(self) -> list[int]:
        """Where the clause has the words that say what the question is about."""
        return [p for p, terms in enumerate(self.clause.terms) if terms & self.need.key_terms]

    @cached_property
    def phrases(self) -> list[NounPhrase]:
        """The noun phrases in which the clause has those words."""
        clause, need = self.clause, self.need
        verbs = vocabulary.related(need.verb) if need.verb else frozenset()
        # In "My desk is on the third floor", the phrase of the category is the answer.
        answering = need.category if need.topic else frozenset()
        return [
            clause.noun_phrase(place)
            for place in self.places
            if place != clause.verb
            and not clause.terms[place] & (verbs | answering if place > clause.verb else verbs)
        ]

    @property
    def is_indefinite(self) -> bool:
        """Whether it speaks of "an appointment", where the question is about a particular one."""
        determiners = {phrase.determiner for phrase in self.phrases}
        return bool(
            self.need.topic and determiners & {"a", "an"} and not determiners & {*OWN, "the"}
        )

    @cached_property
    def is_about_subject(self) -> bool:
        """Whether the question's words are in the clause's subject."""
        return self.clause.has_verb and any(place in self.clause.subject for place in self.places)

    @cached_property
    def subject_is_unasked(self) -> bool:
        """Whether the clause has a subject that is neither the speaker nor in the question."""
        subject = {self.tags[place] for place in self.clause.subject} - _NO_SUBJECT
        return self.clause.has_verb and bool(subject) and not subject & {"X", "name", "i", "we"}

    @cached_property
    def has_another_subject(self) -> bool:
        """Whether somebody or something else is, or does, what the question asks."""
        need, clause = self.need, self.clause
        if need.speakers or not (need.is_personal or need.topic) or not self.subject_is_unasked:
            return False
        is_the_value = self.defines or ("person" in need.wants and not need.is_of_own_doing)
        determiners = {phrase.determiner for phrase in self.phrases}
        # "They" is whoever is in charge, in "They moved Grandma to ward 11".
        is_by_anyone = clause.at(clause.subject.start) == "they" and bool(need.topic)
        is_changed = clause.tells_of_change or values.sets(self.tagged)
        is_the_same = determiners & OWN or (is_changed and ("the" in determiners or is_by_anyone))
        return not (is_the_value or is_the_same or {"me", "us"}.intersection(clause.tokens))

    @cached_property
    def qualifiers(self) -> frozenset[str]:
        """The words that make it a statement about something narrower than was asked."""
        clause = self.clause
        words = ["different"] if "other" in clause.tokens[: clause.verb] else []
        for phrase in self.phrases:
            # In "I have a Prusa printer", the modifier is the answer.
            is_definite = phrase.determiner not in ("", "a", "an") or self.is_about_subject
            words += phrase.owners + phrase.heads
            words += [word for word in phrase.modifiers if is_definite and not self._is_value(word)]
        if not clause.tells_of_change:
            words += clause.setting
        if self.has_another_subject:
            subject = [clause.at(p) for p in clause.subject if clause.is_content(p)]
            is_ours = clause.at(clause.subject.start) in OWN
            words += subject if is_ours or not subject else [*subject, "different"]
        elif self.is_about_subject:
            nouns = (p for p in clause.subject if clause.is_content(p) and self.tags[p] != "NAME")
            words += [clause.at(place) for place in nouns]
        found = terms_of(word for word in words if not is_past(word))
        return found - self.need.terms - _IDLE

    def _is_value(self, modifier: str) -> bool:
        """Return whether a modifier is the answer, as in "I take the 14 bus"."""
        place = self.clause.tokens.index(modifier)
        return place > self.clause.verb and self.tags[place] in values.EXACT_TAGS

    def _tags(self, clause: Clause) -> list[str]:
        tags = values.tags(clause, self.need.subject_terms)
        stand_ins = POINTING - THEIRS if self.context or self.need.speakers else set()
        stand_ins |= {"i"} if self.need.speakers else set()
        return ["X" if tag in stand_ins else tag for tag in tags]


def terms_of(words: Iterable[str]) -> frozenset[str]:
    return frozenset().union(*map(vocabulary.terms_of, words))
