"""Work out which of a need's answers a later statement replaces, rivals or adds to."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from manifold.recall import candidates, entailment
from manifold.recall.findings import GOOD_STANDING, Finding, in_order_said, order_said
from manifold.recall.reader import Reader
from manifold.recall.rules import substitution, supersession
from manifold.recall.rules.answers import Sentence
from manifold.recall.rules.needs import Need
from manifold.recall.semantic import Meaning
from manifold.recall.visibility import View
from manifold.schemas.tensors import Array

_FOLLOWED_UP = 2
"""So many of the best answers are checked for a successor that lacks the question's words."""
_REFERRING = 3
_INTERJECTION = 3
"""A correction may follow a sentence of so few words, such as "Sorry, typo"."""
_CLAIMS = 3
"""The entailment model judges at most so many claims for each need."""
_ON_TOPIC = 0.3
"""Below this cosine with the question, that model would take "I work at Tesco" for a home."""
_ENTAILED = 0.5
_ONLY_ADDS = 0.8
"""Below the statement that it adds to, and near enough to be put before a model with it."""


class Updates:
    """Links the answers to one need with what was said after them."""

    def __init__(self, reader: Reader, view: View, need: Need) -> None:
        self._reader, self._view, self._need = reader, view, need

    def linked(self, found: list[Finding]) -> list[Finding]:
        """Return the whole answers and their updates in the order said, each with its successor."""
        found = in_order_said(found)
        _link_successors(found)
        found = in_order_said(self._with_follow_ups(found))
        updates = set()
        for old in found:
            for new in filter(None, (old.successor, *old.rivals)):
                # It answers at least as well as the older one, and ties go to the later.
                new.relevance = max(new.relevance, old.relevance)
                new.standing = max(new.standing, old.standing)
                updates.add(new)
        return [each for each in found if each.answer.is_whole or each in updates]

    def _with_follow_ups(self, found: list[Finding]) -> list[Finding]:
        """Add the successors that lack the question's words, such as "Sorry, I meant 14"."""
        standing = [f for f in found if f.is_statement and f.answer.is_whole and not f.successor]
        waiting = sorted(standing, key=lambda f: f.standing)[-_FOLLOWED_UP:]
        by_sentence = {each.answer.sentence: each for each in found}
        while waiting:
            old = waiting.pop()
            for sentence, comes_next in self._said_after(old):
                if answer := supersession.follow_up(sentence, old.answer, comes_next=comes_next):
                    new = Finding(answer, self._reader.sources[sentence].passage, 0, 0)
                    if in_order_said([old, new])[0] is old:
                        if sentence not in by_sentence:
                            waiting.append(new)
                        old.successor = by_sentence.setdefault(sentence, new)
                        break
        return list(by_sentence.values())

    def _said_after(self, old: Finding) -> Iterator[tuple[Sentence, bool]]:
        """Yield what the speaker said next, and then their latest turns that name its value."""
        view, reader, key = self._view, self._reader, old.passage.turn.key
        own = reader.sentences(key)
        reply = candidates.next_spoken(view, np.array([key]))
        following = np.concatenate([reply, candidates.next_spoken(view, reply)])
        anchors = supersession.anchors(old.answer)
        referring = view.turns_with(anchors) if anchors else following[:0]

        def by_the_speaker(turns: Array) -> list[int]:
            is_theirs = view.layout.speaker[turns] == view.layout.speaker[key]
            return list(
                turns[is_theirs & view.visible[turns] & (turns != key)][-_REFERRING:].tolist()
            )

        next_turn, latest = by_the_speaker(following)[:1], by_the_speaker(referring)
        reader.load(next_turn + latest)
        later = [each for each in own if reader.sources[each].passage.span > old.passage.span]
        is_interjection = later and len(later[0].text.split()) <= _INTERJECTION
        yield from ((each, True) for each in later[: 2 if is_interjection else 1])
        yield from ((each, True) for turn in next_turn for each in reader.sentences(turn)[:2])
        for turn in latest:
            yield from ((each, False) for each in reader.sentences(turn) if anchors & each.terms)

    def with_entailed_update(
        self, found: list[Finding], read: list[int], meaning: Meaning
    ) -> list[Finding]:
        """Give the lead to the latest sentence that entails the best answer with another value.

        It supersedes nothing, since a small model's wrong yes must not hide a true fact.
        """
        need, current = self._need, [each for each in found if not each.successor]
        old = max(reversed(current), key=lambda f: round(f.relevance * f.standing, 6), default=None)
        asks_how_it_is = need.is_lookup and not need.is_for_assistant and "former" not in need.moods
        if not (old and old.is_statement and old.standing >= GOOD_STANDING and asks_how_it_is):
            return found
        superseded = {each.answer.sentence for each in found if each.successor}
        later = (each for each in self._latest_since(old, read) if each not in superseded)
        claims = (claim for each in later for claim in substitution.claims(each, old.answer))
        near = (each for each in claims if meaning.cosine(each[0].sentence.text) >= _ON_TOPIC)
        for answer, claim in islice(near, _CLAIMS):
            if entailment.probability(answer.sentence.text, claim) >= _ENTAILED:
                passage = self._reader.sources[answer.sentence].passage
                if not (new := next((f for f in found if f.passage == passage), None)):
                    new = Finding(answer, passage, 0, 0)
                    found = in_order_said([*found, new])
                new.relevance, new.standing = old.relevance, old.standing  # Ties go to the later.
                break
        return found

    def _latest_since(self, old: Finding, read: list[int]) -> list[Sentence]:
        """Return the sentences of these turns that an answer's speaker said later, last first."""
        speakers, reader = self._view.layout.speaker, self._reader
        own = (key for key in read if speakers[key] == speakers[old.passage.turn.key])
        by_passage = {reader.sources[s].passage: s for key in own for s in reader.sentences(key)}
        order = order_said({*by_passage, old.passage})
        later = (passage for passage in by_passage if order[passage] > order[old.passage])
        return [by_passage[each] for each in sorted(later, key=order.__getitem__, reverse=True)]


def _link_successors(found: list[Finding]) -> None:
    """Give each statement the first later one that replaces it. They are in the order said."""
    statements = [each for each in found if each.is_statement]
    updates = set()
    for place, old in enumerate(statements):
        for new in statements[place + 1 :] if old.answer.is_whole or old in updates else ():
            relation = supersession.relation(new.answer, old.answer)
            if relation == "adds":
                if old.standing >= GOOD_STANDING:
                    new.relevance = min(new.relevance, old.relevance)
                    new.standing = min(new.standing, _ONLY_ADDS * old.standing)
            elif relation:
                updates.add(new)
            if relation == "replaces":
                old.successor = new
                break
            if relation == "rivals":
                old.rivals.append(new)
