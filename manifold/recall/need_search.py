"""Find the answers to one need: read the likeliest turns, and link what they say."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice

import numpy as np

from manifold.recall import candidates, entailment
from manifold.recall.candidates import Candidates, Passage
from manifold.recall.layout import Role
from manifold.recall.reader import Reader
from manifold.recall.rules import judging, replies, substitution, supersession
from manifold.recall.rules.answers import Answer, Sentence
from manifold.recall.rules.needs import Need
from manifold.recall.semantic import Meaning
from manifold.recall.visibility import View
from manifold.schemas.tensors import Array
from manifold.schemas.turns import Proposition
from manifold.storage.catalog.turns import TurnRow

_DEPTH = 8
"""How many of people's turns are read for each need, at the least."""
_GREATEST_DEPTH = 100
"""While a question has no good answer, turns that have every word are read up to this many."""
_GOOD_STANDING = 0.7
_FOLLOWED_UP = 2
"""So many of the best answers are checked for a successor that lacks the question's words."""
_REFERRING = 3
_INTERJECTION = 3
"""A correction may follow a sentence of so few words, such as "Sorry, typo"."""
_TURNS_PER_BATCH = 500
_SIMILAR = 0.5
"""From this cosine up, one word stands for another."""
_LOOSELY_SIMILAR = 0.4
_SAME_TOPIC = 0.85
"""A topic needs more, since "cat" is near "dog", and "sister" near "brother"."""
_CLAIMS = 3
"""The entailment model judges at most so many claims for each need."""
_ON_TOPIC = 0.3
"""Below this cosine with the question, that model would take "I work at Tesco" for a home."""
_ENTAILED = 0.5
_BORROWED = 0.9
"""What a word counts for if a sentence does not have it itself."""
_ELSEWHERE = 0.6
"""And what it counts for if it is only somewhere else in the turn."""
_ONLY_ADDS = 0.8
"""Below the statement that it adds to, and near enough to be put before a model with it."""
_SUPERSEDED = 0.1
_FROM_A_MODEL = 0.02
"""Below even a person's mention, so that no reply outranks what a person said."""
_NOT_FROM_THE_MODEL = 0.1


@dataclass(frozen=True, eq=False)
class Memory:
    """A sentence that answers a message.

    Attributes:
        passage: Its turn, and its span in that turn's text.
        proposition: The sentence. It is None for keywords found in code, and the span is then all.
        context: What it cannot be read without: a question, or the sentence that it points back at.
        need: Which of the things that the message asks it answers, counted from 0.
        coverage: The share of the question's required words that it holds, with its context.
        relevance: The share of all the question's words that it holds, each counted by its rarity.
        standing: 1 for a plain statement, and less for a mention, a reply or a superseded fact.
        superseded_by: The later statement that replaced it.
        is_usable: Whether it may be put before a model as a memory.
    """

    passage: Passage
    proposition: Proposition | None
    context: tuple[Passage, ...]
    need: int
    coverage: float
    relevance: float
    standing: float
    superseded_by: "Memory | None"
    is_usable: bool

    @property
    def turn(self) -> TurnRow:
        return self.passage.turn

    @property
    def score(self) -> float:
        return self.relevance * self.standing


@dataclass(frozen=True)
class Options:
    """How `rank` narrows and widens its search.

    Attributes:
        count: How many turns the caller wants at least, if so many answer.
        kinds: Return only sentences of these kinds.
        keep: Given turns' keys, returns those that the caller can use.
        backstage: Also return instructions and reasoning.
        meaning: Also match words by their meaning, and let a model look for updates.
    """

    count: int = 0
    kinds: Collection[str] | None = None
    keep: Callable[[list[int]], Collection[int]] | None = None
    backstage: bool = False
    meaning: Meaning | None = None


@dataclass(eq=False)
class _Found:
    """An answer, with what the search has learnt of it."""

    answer: Answer
    passage: Passage
    relevance: float
    standing: float
    is_usable: bool = True
    is_statement: bool = True
    bridge: tuple[Passage, ...] = ()
    successor: "_Found | None" = field(default=None, repr=False)
    rivals: "list[_Found]" = field(default_factory=list, repr=False)


class NeedSearch:
    """The search for one need."""

    def __init__(
        self, reader: Reader, view: View, need: Need, number: int, options: Options
    ) -> None:
        self._reader, self._view, self._options = reader, view, options
        self._need, self._number = need, number
        self._may_deepen = need.is_lookup and not need.is_for_assistant
        self._reads_replies = True
        self._candidates: Candidates = candidates.for_need(view, need)

    def memories(self) -> list[Memory]:
        """Return the need's answers, best first. Among equals, the later one is first."""
        found = self._answers()
        if not _has_good_answer(found):
            found += self._through_a_name()
        made: dict[_Found, Memory] = {}
        for each in reversed(found):
            made[each] = self._memory(each, made[each.successor] if each.successor else None)
        wanted = [memory for memory in made.values() if self._is_wanted(memory)]
        return sorted(wanted, key=lambda memory: -round(memory.score, 6))

    def _answers(self) -> list[_Found]:
        """Return the answers in the order in which they were said, each with its successor."""
        found: list[_Found] = []
        read: list[int] = []
        for batch in self._peoples_turns():
            found += self._answers_in(batch)
            read += batch
            if _has_good_answer(found):
                break
        if self._need.is_lookup and any(each.answer.is_whole for each in found):
            found += self._answers_in(read, as_update=True)
        # A reply ranks below any good answer of a person's, unless it was asked for.
        may_be_best = self._need.is_lookup and not _has_good_answer(found)
        is_wanted = may_be_best or self._need.is_for_assistant or self._options.count
        if is_wanted and self._reads_replies:
            found += self._answers_in(self._replies())
        found = _in_order_said(found)
        _link_successors(found)
        found = _in_order_said(self._with_follow_ups(found))
        updates = set()
        for old in found:
            for new in filter(None, (old.successor, *old.rivals)):
                # It answers at least as well as the older one, and ties go to the later.
                new.relevance = max(new.relevance, old.relevance)
                new.standing = max(new.standing, old.standing)
                updates.add(new)
        found = [each for each in found if each.answer.is_whole or each in updates]
        meaning = self._options.meaning
        return self._with_entailed_update(found, read, meaning) if meaning else found

    def _peoples_turns(self) -> Iterator[list[int]]:
        """Yield the keys of the turns to read: the best few, and then more that have every word."""
        by_people = self._view.layout.role[self._candidates.turns] == Role.PERSON
        turns = self._candidates.turns[by_people]
        # A turn that the caller cannot use may still supersede one that it can.
        first = {*turns[:_DEPTH].tolist(), *self._usable(turns, 2 * self._options.count or _DEPTH)}
        first.update(self._nearest(by_people=True))
        yield sorted(first)
        if self._may_deepen:
            complete = self._usable(turns[self._candidates.is_complete[by_people]], _GREATEST_DEPTH)
            rest = [key for key in complete if key not in first]
            for start in range(0, len(rest), 2 * _DEPTH):
                yield rest[start : start + 2 * _DEPTH]

    def _replies(self) -> list[int]:
        """Return the keys of the best few turns of models and tools."""
        roles = self._view.layout.role[self._candidates.turns]
        wanted = (roles != Role.PERSON) & (self._options.backstage | (roles != Role.BACKSTAGE))
        depth = max(self._options.count, _DEPTH if self._need.is_for_assistant else _DEPTH // 2)
        best = self._usable(self._candidates.turns[wanted], depth)
        return sorted({*best, *self._nearest(by_people=False)})

    def _nearest(self, *, by_people: bool) -> list[int]:
        """Return the few turns that are nearest by meaning, if that is asked for."""
        if not (meaning := self._options.meaning):
            return []
        roles = [Role.PERSON] if by_people else [Role.MODEL, Role.TOOL]
        turns = np.flatnonzero(meaning.matches & np.isin(self._view.layout.role, roles))
        return self._usable(turns[np.argsort(-meaning.cosines[turns], kind="stable")], _DEPTH)

    def _similar_words(self, meaning: Meaning, passage: Passage) -> frozenset[str]:
        """Return the need's words for which a sentence has a word of like meaning."""
        need, key = self._need, passage.turn.key
        cosines = meaning.nearest_words(key, passage.span)
        least = _LOOSELY_SIMILAR if need.is_keywords and meaning.matches[key] else _SIMILAR
        bars = {word: _SAME_TOPIC if word in need.topic else least for word in need.words}
        return frozenset(word for word, bar in bars.items() if cosines.get(word, 0) >= bar)

    def _usable(self, turns: Array, count: int) -> list[int]:
        """Return the first `count` of these turns that pass the caller's filters."""
        turns, kept = turns[self._view.allowed[turns]], []
        for start in range(0, len(turns), _TURNS_PER_BATCH):
            batch = turns[start : start + _TURNS_PER_BATCH].tolist()
            usable = set(self._options.keep(batch) if self._options.keep else batch)
            kept += [key for key in batch if key in usable]
            if len(kept) >= count:
                break
        return kept[:count]

    def _telling_context(self, keys: list[int]) -> list[int]:
        before = [self._reader.before(key) for key in keys]
        around = before + [self._reader.before(key) for key in before]
        return [key for key in around if self._candidates.holds_any[key]]

    def _answers_in(self, keys: list[int], *, as_update: bool = False) -> Iterator[_Found]:
        self._reader.load([*keys, *self._telling_context(keys)])
        meaning = self._options.meaning
        for sentence in (each for key in keys for each in self._sentences(key)):
            passage = self._reader.sources[sentence].passage
            similar = self._similar_words(meaning, passage) if meaning else frozenset()
            if answer := judging.judge(self._need, sentence, similar, as_update=as_update):
                found = _Found(answer, passage, self._relevance(answer), answer.standing)
                if self._weigh_speaker(found):
                    yield found

    def _sentences(self, key: int) -> list[Sentence]:
        """Return a turn's sentences, or for keywords that are in none of them, all of its text."""
        need, holds_any = self._need, self._candidates.holds_any
        sentences = self._reader.in_context(key, holds_any)
        if need.is_keywords and holds_any[key] and not any(s.terms & need.terms for s in sentences):
            return [self._reader.whole(key)]
        return sentences

    def _relevance(self, answer: Answer) -> float:
        weights, own = self._candidates.weights, answer.sentence.terms
        # A sentence that says what the thing is has no need of the question's verb.
        words = [
            w for w in weights if w in answer.held or (answer.defines and w == self._need.verb)
        ]
        held = sum(weights[w] * (1 if self._need.words[w] & own else _BORROWED) for w in words)
        nearby = self._need.held_in(answer.sentence.around).difference(words)
        held += _ELSEWHERE * sum(weights[word] for word in nearby)
        return held / sum(weights.values())

    def _weigh_speaker(self, found: _Found) -> bool:
        """Adjust an answer for who gave it, and return whether it is a memory at all."""
        need, key = self._need, found.passage.turn.key
        role = self._view.layout.role_of(key)
        found.is_usable = bool(found.answer.sentence.text)
        if role == Role.PERSON:
            found.is_usable &= found.answer.clause.mood != "asked"
            found.standing *= _NOT_FROM_THE_MODEL if need.is_for_assistant else 1
            return True
        found.is_statement = False
        found.standing *= 1 if need.is_for_assistant else _FROM_A_MODEL
        prompt = self._reader.before(key)
        reply: replies.Reply = "contribution" if role == Role.TOOL else "remark"
        if role == Role.MODEL:
            if (results := self._reader.results_before(key)) is None:
                reply = replies.classify(found.answer, self._reader.sentences(prompt))
            else:
                reply = "contribution" if replies.rests_on(found.answer, results) else "guess"
        if reply == "guess" and need.is_for_assistant:  # It was asked for, but is still no memory.
            found.standing, found.is_usable = found.standing * _FROM_A_MODEL, False
            return found.answer.is_whole
        found.is_usable &= need.is_for_assistant or (reply == "contribution" and need.is_lookup)
        return found.answer.is_whole and reply in ("contribution", "remark")

    def _with_follow_ups(self, found: list[_Found]) -> list[_Found]:
        """Add the successors that lack the question's words, such as "Sorry, I meant 14"."""
        standing = [f for f in found if f.is_statement and f.answer.is_whole and not f.successor]
        waiting = sorted(standing, key=lambda f: f.standing)[-_FOLLOWED_UP:]
        by_sentence = {each.answer.sentence: each for each in found}
        while waiting:
            old = waiting.pop()
            for sentence, comes_next in self._said_after(old):
                if answer := supersession.follow_up(sentence, old.answer, comes_next=comes_next):
                    new = _Found(answer, self._reader.sources[sentence].passage, 0, 0)
                    if _in_order_said([old, new])[0] is old:
                        if sentence not in by_sentence:
                            waiting.append(new)
                        old.successor = by_sentence.setdefault(sentence, new)
                        break
        return list(by_sentence.values())

    def _said_after(self, old: _Found) -> Iterator[tuple[Sentence, bool]]:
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

    def _with_entailed_update(
        self, found: list[_Found], read: list[int], meaning: Meaning
    ) -> list[_Found]:
        """Give the lead to the latest sentence that entails the best answer with another value.

        It supersedes nothing, since a small model's wrong yes must not hide a true fact.
        """
        need, current = self._need, [each for each in found if not each.successor]
        old = max(reversed(current), key=lambda f: round(f.relevance * f.standing, 6), default=None)
        asks_how_it_is = need.is_lookup and not need.is_for_assistant and "former" not in need.moods
        if not (old and old.is_statement and old.standing >= _GOOD_STANDING and asks_how_it_is):
            return found
        superseded = {each.answer.sentence for each in found if each.successor}
        later = (each for each in self._latest_since(old, read) if each not in superseded)
        claims = (claim for each in later for claim in substitution.claims(each, old.answer))
        near = (each for each in claims if meaning.cosine(each[0].sentence.text) >= _ON_TOPIC)
        for answer, claim in islice(near, _CLAIMS):
            if entailment.probability(answer.sentence.text, claim) >= _ENTAILED:
                passage = self._reader.sources[answer.sentence].passage
                if not (new := next((f for f in found if f.passage == passage), None)):
                    new = _Found(answer, passage, 0, 0)
                    found = _in_order_said([*found, new])
                new.relevance, new.standing = old.relevance, old.standing  # Ties go to the later.
                break
        return found

    def _latest_since(self, old: _Found, read: list[int]) -> list[Sentence]:
        """Return the sentences of these turns that an answer's speaker said later, last first."""
        speakers, reader = self._view.layout.speaker, self._reader
        own = (key for key in read if speakers[key] == speakers[old.passage.turn.key])
        by_passage = {reader.sources[s].passage: s for key in own for s in reader.sentences(key)}
        order = _order_said({*by_passage, old.passage})
        later = (passage for passage in by_passage if order[passage] > order[old.passage])
        return [by_passage[each] for each in sorted(later, key=order.__getitem__, reverse=True)]

    def _through_a_name(self) -> list[_Found]:
        """Answer "Where does my tailor live?" by "My tailor is Ana" and "Ana lives in Oslo"."""
        for naming in self._need.namings():
            named = [f for f in self._for(naming, Options()) if f.is_statement and not f.successor]
            best = max(reversed(named), key=lambda each: each.standing, default=None)
            name = best and best.standing > judging.MENTION and supersession.names_in(best.answer)
            if best and name:
                found = self._for(self._need.about(name, naming.required), self._options)
                for each in found:
                    each.bridge = (*self._context(best), best.passage)
                return [each for each in found if each.passage != best.passage]
        return []

    def _for(self, need: Need, options: Options) -> list[_Found]:
        """Return the answers to a need that this one leads to, from people's best few turns."""
        search = NeedSearch(self._reader, self._view, need, self._number, options)
        search._may_deepen = search._reads_replies = False
        return search._answers()

    def _context(self, found: _Found) -> tuple[Passage, ...]:
        context = [self._reader.sources[each].passage for each in found.answer.context]
        if (frame := found.answer.sentence.frame) and frame.introduction:
            context.append(Passage(found.passage.turn, frame.introduction))
        return tuple(context)

    def _memory(self, found: _Found, successor: Memory | None) -> Memory:
        answer = found.answer
        return Memory(
            passage=found.passage,
            proposition=self._reader.sources[answer.sentence].proposition,
            context=found.bridge + self._context(found),
            need=self._number,
            coverage=len(answer.held & answer.need.required) / len(answer.need.required),
            relevance=found.relevance,
            standing=found.standing * (_SUPERSEDED if successor else 1),
            superseded_by=successor,
            is_usable=found.is_usable and not successor,
        )

    def _is_wanted(self, memory: Memory) -> bool:
        kinds = self._options.kinds
        is_of_kind = not kinds or (memory.proposition and memory.proposition.kind in kinds)
        return bool(is_of_kind and self._view.allowed[memory.turn.key])


def _has_good_answer(found: list[_Found]) -> bool:
    return any(each.answer.is_whole and each.standing >= _GOOD_STANDING for each in found)


def _link_successors(found: list[_Found]) -> None:
    """Give each statement the first later one that replaces it. They are in the order said."""
    statements = [each for each in found if each.is_statement]
    updates = set()
    for place, old in enumerate(statements):
        for new in statements[place + 1 :] if old.answer.is_whole or old in updates else ():
            relation = supersession.relation(new.answer, old.answer)
            if relation == "adds":
                if old.standing >= _GOOD_STANDING:
                    new.relevance = min(new.relevance, old.relevance)
                    new.standing = min(new.standing, _ONLY_ADDS * old.standing)
            elif relation:
                updates.add(new)
            if relation == "replaces":
                old.successor = new
                break
            if relation == "rivals":
                old.rivals.append(new)


def _in_order_said(found: list[_Found]) -> list[_Found]:
    order = _order_said([each.passage for each in found])
    return sorted(found, key=lambda each: order[each.passage])


def _order_said(passages: Collection[Passage]) -> dict[Passage, tuple[float, int, int]]:
    """Return sort keys: by time if every turn has one, as an import may bring older turns later."""
    times = {each: _moment(each.turn.time) for each in passages}
    is_timed = None not in times.values()
    return {p: ((time or 0) * is_timed, p.turn.key, p.span[0]) for p, time in times.items()}


def _moment(time: str | None) -> float | None:
    try:
        moment = datetime.fromisoformat(time or "")
    except ValueError:
        return None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
