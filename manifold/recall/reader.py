"""Read turns as sentences for the rules, each with what it needs of its surroundings."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from manifold.propositions import terms, words
from manifold.recall import layout
from manifold.recall.candidates import Passage, next_spoken
from manifold.recall.layout import Role
from manifold.recall.rules import clauses, framing
from manifold.recall.rules.answers import Sentence
from manifold.recall.rules.clauses import Clause
from manifold.recall.rules.framing import Frame
from manifold.recall.visibility import View
from manifold.schemas.tensors import Array
from manifold.schemas.turns import Proposition
from manifold.storage import Storage
from manifold.storage.catalog.turns import TurnRow

_REPLYING_SENTENCES = 3
"""So many sentences at the start of a turn reply to those at the end of the turn before."""
_PREFACE = 80
_ROLE_PLAY_TURNS = 10
"""A role-play that nobody ends is taken to last for so many turns."""
_LATEST_TURNS = 20
_ONLY_TAGS = re.compile(r"(?:\s*+(?:<[^<>@]*+>|\[/?[A-Z_]++\]))++")


class Source(NamedTuple):
    """Where a sentence stands. It has no proposition if it is several, or code."""

    passage: Passage
    proposition: Proposition | None


class Reader:
    """Loads turns for one query, each once, and knows where each sentence came from."""

    def __init__(self, storage: Storage, view: View) -> None:
        self._storage = storage
        self._view = view
        self._turns: dict[int, tuple[TurnRow, list[Proposition]]] = {}
        self._sentences: dict[int, list[Sentence]] = {0: []}
        self._frames: dict[int, list[Frame]] = {}
        self.sources: dict[Sentence, Source] = {}

    def load(self, keys: Iterable[int]) -> None:
        """Read several turns in one go."""
        if missing := [key for key in {*keys} if key and key not in self._turns]:
            rows = self._storage.turns.by_keys(missing)
            found = self._storage.text_index.propositions({row.key: row.text for row in rows})
            self._turns |= {row.key: (row, found[row.key]) for row in rows}

    def before(self, key: int) -> int:
        """Return the visible turn before one, passing over reasoning, or 0 if there is none."""
        key = int(self._view.layout.before[key])
        while self._view.layout.role_of(key) == Role.BACKSTAGE:
            key = int(self._view.layout.before[key])
        return key if self._view.visible[key] else 0

    def sentences(self, key: int) -> list[Sentence]:
        """Return a turn's sentences, without those of other turns around them."""
        if key not in self._sentences:
            self.load([key])
            turn, propositions = self._turns[key]
            speaker = layout.name_terms(turn.speaker)
            is_reply = self._view.layout.role_of(key) == Role.MODEL
            if is_reply and self._drew_on_what_is_gone(key):
                propositions = []
            propositions = [each for each in propositions if not _ONLY_TAGS.fullmatch(each.text)]
            own_terms = [terms.terms_of(each) for each in propositions]
            around = frozenset().union(*own_terms)
            sentences = self._sentences[key] = []
            for proposition, own in zip(propositions, own_terms, strict=True):
                start = proposition.span[0]
                sentence = Sentence(
                    proposition.text,
                    own,
                    speaker,
                    previous=sentences[-1] if sentences else None,
                    around=around,
                    is_reply=is_reply,
                    preface=turn.text[max(start - _PREFACE, 0) : start],
                    find_frame=self._frame_of,
                )
                sentences.append(sentence)
                self.sources[sentence] = Source(Passage(turn, proposition.span), proposition)
        return self._sentences[key]

    def in_context(self, key: int, holds_any: Array) -> list[Sentence]:
        """Return a turn's sentences, with what they reply to or point back at in earlier turns.

        Only an earlier turn in the mask `holds_any` can add anything, so no other is read.
        """
        sentences, before = self.sentences(key), self.before(key)
        if not sentences:
            return sentences
        if holds_any[before] and (question := self._question(before, key)):
            for sentence in sentences[:_REPLYING_SENTENCES]:
                sentence.question = question
        if holds_any[earlier := self.before(before)] and self._same_speaker(earlier, key):
            last = sentences[0].previous = next(reversed(self.sentences(earlier)), None)
            if last and clauses.is_question(last.text) and not last.is_reply:
                for sentence in sentences[:_REPLYING_SENTENCES]:
                    sentence.own_question = last
        # "Give me an opening line" is about whatever was said before it.
        if sentences[0].is_reply and holds_any[background := self.before(earlier)]:
            for sentence in sentences:
                sentence.around |= next(iter(self.sentences(background)), sentence).around
        return sentences

    def latest_about_oneself(self) -> Iterator[Clause]:
        """Yield the clauses of people's latest turns that say "my", last first."""
        turns = self._view.turns_with(terms.verbatim_terms(words.phrases("my"))[0])
        keys = turns[self._view.layout.role[turns] == Role.PERSON][::-1][:_LATEST_TURNS].tolist()
        self.load(keys)
        return (clause for key in keys for each in self.sentences(key) for clause in each.clauses)

    def results_before(self, key: int) -> str | None:
        """Return what tools gave just before a turn, or None if it follows no tool."""
        results = []
        while self._view.layout.role_of(key := self.before(key)) == Role.TOOL:
            results.append(key)
        return "\n".join(self._texts(results)) if results else None

    def whole(self, key: int) -> Sentence:
        """Return all of a turn as one sentence, for words that are in code or a heading."""
        turn, _ = self._turns[key]
        text = "" if self._drew_on_what_is_gone(key) else turn.text
        sentence = Sentence("", {terms.term(each) for each in terms.keys_of(text)})
        self.sources[sentence] = Source(Passage(turn, (0, len(turn.text))), None)
        return sentence

    def _texts(self, keys: list[int]) -> list[str]:
        return [turn.text for turn in sorted(self._storage.turns.by_keys(keys))]

    def _drew_on_what_is_gone(self, reply: int) -> bool:
        """Return whether a reply was given a memory that is erased or abandoned, at any remove."""
        waiting, seen = [reply], {reply}
        while waiting:
            rows = self._storage.recalls.of_reply(waiting.pop())
            sources = self._storage.turns.by_keys([row.source for row in rows]) if rows else []
            lengths = {turn.key: len(turn.text) for turn in sources}
            for source, _, end, _ in rows:
                if source in self._view.abandoned or lengths.get(source, 0) < end:
                    return True
            waiting += lengths.keys() - seen
            seen.update(lengths)
        return False

    def _frame_of(self, sentence: Sentence) -> Frame | None:
        turn, (start, _) = self.sources[sentence].passage
        if self._view.layout.role_of(turn.key) != Role.PERSON:
            return None
        if turn.key not in self._frames:
            around = self._earlier_texts(turn.key), self._following_text(turn.key)
            self._frames[turn.key] = [*framing.frames(turn.text, *around)]
        return next((f for f in self._frames[turn.key] if f.span[0] <= start < f.span[1]), None)

    def _earlier_texts(self, key: int) -> list[str]:
        """Return a speaker's last few turns before this one, if any may begin a role-play."""
        before = [key]
        for _ in range(_ROLE_PLAY_TURNS):
            before.append(int(self._view.layout.before[before[-1]]))
        if not self._playful[before].any():
            return []
        own = [each for each in before[:0:-1] if self._is_by(key, each)]
        return self._texts(own) if self._playful[own].any() else []

    def _following_text(self, key: int) -> str:
        """Return a speaker's next turn after this one, if it may take a joke back."""
        if not self._before_joking[key]:
            return ""
        reply = next_spoken(self._view, np.array([key]))
        following = [int(reply[0]), int(next_spoken(self._view, reply)[0])]
        later = next((each for each in following if self._is_by(key, each)), 0)
        return self._texts([later])[0] if later else ""

    @cached_property
    def _playful(self) -> Array:
        """The mask of the turns that may begin a role-play."""
        cues = [*framing.PLAY_CUES, *map(terms.asked, framing.PLAY_CUES)]
        found = np.zeros_like(self._view.visible)
        found[self._view.turns_with(cues)] = True
        return found

    @cached_property
    def _before_joking(self) -> Array:
        """The mask of the turns that stand up to three before one that may take a joke back."""
        turns, found = self._view.turns_with(framing.JOKE_CUES), np.zeros_like(self._view.visible)
        for _ in range(3):
            turns = self._view.layout.before[turns]
            found[turns] = True
        return found

    def _is_by(self, one: int, other: int) -> bool:
        """Return whether `other` is visible, and by the speaker of `one`."""
        return bool(self._view.visible[other]) and self._same_speaker(one, other)

    def _same_speaker(self, one: int, other: int) -> bool:
        return bool(self._view.layout.speaker[one] == self._view.layout.speaker[other])

    def _question(self, asking: int, replying: int) -> Sentence | None:
        """Return the end of a turn, if the next replies to it: a question, or a model's prompt."""
        last = self.sentences(asking)[-_REPLYING_SENTENCES:]
        if self._view.layout.role_of(replying) == Role.PERSON:
            questions = [each for each in last[-2:] if "?" in each.text[-3:]]
            return questions[-1] if questions and not self._same_speaker(asking, replying) else None
        if not last:
            return None
        (turn, (start, _)), (_, (_, end)) = (self.sources[last[n]].passage for n in (0, -1))
        prompt = Sentence(turn.text[start:end], frozenset().union(*(each.terms for each in last)))
        self.sources[prompt] = Source(Passage(turn, (start, end)), None)
        return prompt
