"""What a message asks of memory."""

from collections.abc import Set
from dataclasses import dataclass, replace
from functools import cached_property

from manifold.recall.rules import vocabulary


@dataclass(frozen=True)
class Need:
    """One thing that a message asks of memory. Words are given as index terms.

    Attributes:
        phrases: The words that an answer should hold, in the groups that belong together.
        topic: The words that name what is asked about, none of which an answer may lack.
        optional: Words that an answer may leave out.
        verb: The question's verb, which is among the `phrases` or the `optional` words.
        category: The optional words that say what the answer is, as in "Which car ...?".
        wants: The kinds of value that would answer, as `values` names them.
        speakers: The words that name a speaker.
        moods: The moods of the clauses that can answer it in full.
        is_lookup: It is a question that a fact would answer.
        is_aside: The message only mentions the topic, and asks nothing about it.
        is_personal: It is about whoever asks, or about the `speakers`.
        is_of_own_doing: The subject of its verb is "I" or "we".
        is_for_assistant: It asks what the assistant said.
        is_foreign: It is not in English, so that only its words can be matched.
    """

    phrases: tuple[frozenset[str], ...]
    topic: tuple[str, ...] = ()
    optional: frozenset[str] = frozenset()
    verb: str | None = None
    category: frozenset[str] = frozenset()
    wants: tuple[str, ...] = ()
    speakers: frozenset[str] = frozenset()
    moods: frozenset[str] = frozenset({"stated"})
    is_lookup: bool = False
    is_aside: bool = False
    is_personal: bool = False
    is_of_own_doing: bool = False
    is_for_assistant: bool = False
    is_foreign: bool = False

    @property
    def is_keywords(self) -> bool:
        """Whether it is only words, such as those of a request or a statement."""
        return not (self.is_lookup or self.is_aside)

    @cached_property
    def required(self) -> frozenset[str]:
        return frozenset().union(*self.phrases)

    @cached_property
    def words(self) -> dict[str, frozenset[str]]:
        """Each word that counts, with the terms that stand for it."""
        own = self.required | self.optional
        # In "What car do I drive?", "drive" cannot stand for "car" as well.
        return {word: vocabulary.related(word) - (own - {word}) for word in sorted(own)}

    @cached_property
    def terms(self) -> frozenset[str]:
        """Every term that stands for a word of the question."""
        return self.speakers.union(*self.words.values())

    @cached_property
    def key_terms(self) -> frozenset[str]:
        """The terms that stand for its required words and its category."""
        return frozenset().union(*(self.words[word] for word in self.required | self.category))

    @cached_property
    def subject_terms(self) -> frozenset[str]:
        """Its `terms`, less those that would be an answer, as "cello" is for "instrument"."""
        members = (vocabulary.MEMBERS.get(word, ()) for word in self.words)
        return self.terms.difference(vocabulary.MAKES.difference(self.words), *members)

    def held_in(self, terms: Set[str]) -> frozenset[str]:
        """Return the words for which some of these terms stand."""
        return frozenset(word for word, alike in self.words.items() if not alike.isdisjoint(terms))

    def namings(self) -> list["Need"]:
        """Return needs for the name of whoever the question describes, as "my tailor" does."""
        if not (self.is_lookup and self.is_personal) or self.speakers:
            return []
        described = (self.topic[:length] for length in range(len(self.topic), 0, -1))
        return [
            Need(
                (frozenset(words),),
                words,
                vocabulary.related("name"),
                wants=("naming",),
                is_lookup=True,
                is_personal=True,
            )
            for words in described
            if self.required.difference(words) or (self.wants != ("naming",) and self.optional)
        ]

    def about(self, name: Set[str], instead_of: Set[str]) -> "Need":
        """Return the same need with a name in the place of the words that described its bearer."""
        rest = filter(None, (phrase - instead_of for phrase in self.phrases))
        topic = (*sorted(name), *(word for word in self.topic if word not in instead_of))
        return replace(self, phrases=(frozenset(name), *rest), topic=topic, is_personal=False)

    def with_speakers(self, names: frozenset[str]) -> "Need":
        """Set apart the words that name a speaker, who says "I" for that name."""
        if not names or names == self.required | self.optional:
            return self
        phrases = tuple(filter(None, (phrase - names for phrase in self.phrases)))
        return replace(
            self,
            phrases=phrases or (self.optional,),
            optional=self.optional if phrases else frozenset(),
            topic=tuple(word for word in self.topic if word not in names),
            speakers=names,
            is_personal=True,
        )
