"""Find the answers to one need: read the likeliest turns, and weigh what they say."""

from collections.abc import Iterator

from manifold.recall import candidates
from manifold.recall.candidates import Candidates, Passage
from manifold.recall.findings import Finding, Memory, has_good_answer
from manifold.recall.layout import Role
from manifold.recall.reader import Reader
from manifold.recall.rules import judging, replies, supersession
from manifold.recall.rules.answers import Answer, Sentence
from manifold.recall.rules.needs import Need
from manifold.recall.semantic import Meaning
from manifold.recall.shortlist import Options, Shortlist
from manifold.recall.updates import Updates
from manifold.recall.visibility import View

_SIMILAR = 0.5
"""From this cosine up, one word stands for another."""
_LOOSELY_SIMILAR = 0.4
_SAME_TOPIC = 0.85
"""A topic needs more, since "cat" is near "dog", and "sister" near "brother"."""
_BORROWED = 0.9
"""What a word counts for if a sentence does not have it itself."""
_ELSEWHERE = 0.6
"""And what it counts for if it is only somewhere else in the turn."""
_SUPERSEDED = 0.1
_FROM_A_MODEL = 0.02
"""Below even a person's mention, so that no reply outranks what a person said."""
_NOT_FROM_THE_MODEL = 0.1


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
        if not has_good_answer(found):
            found += self._through_a_name()
        made: dict[Finding, Memory] = {}
        for each in reversed(found):
            made[each] = self._memory(each, made[each.successor] if each.successor else None)
        wanted = [memory for memory in made.values() if self._is_wanted(memory)]
        return sorted(wanted, key=lambda memory: -round(memory.score, 6))

    def _answers(self) -> list[Finding]:
        """Return the answers in the order in which they were said, each with its successor."""
        found: list[Finding] = []
        read: list[int] = []
        shortlist = Shortlist(self._view, self._need, self._candidates, self._options)
        for batch in shortlist.peoples_turns(may_deepen=self._may_deepen):
            found += self._answers_in(batch)
            read += batch
            if has_good_answer(found):
                break
        if self._need.is_lookup and any(each.answer.is_whole for each in found):
            found += self._answers_in(read, as_update=True)
        # A reply ranks below any good answer of a person's, unless it was asked for.
        may_be_best = self._need.is_lookup and not has_good_answer(found)
        is_wanted = may_be_best or self._need.is_for_assistant or self._options.count
        if is_wanted and self._reads_replies:
            found += self._answers_in(shortlist.replies())
        updates, meaning = Updates(self._reader, self._view, self._need), self._options.meaning
        found = updates.linked(found)
        return updates.with_entailed_update(found, read, meaning) if meaning else found

    def _similar_words(self, meaning: Meaning, passage: Passage) -> frozenset[str]:
        """Return the need's words for which a sentence has a word of like meaning."""
        need, key = self._need, passage.turn.key
        cosines = meaning.nearest_words(key, passage.span)
        least = _LOOSELY_SIMILAR if need.is_keywords and meaning.matches[key] else _SIMILAR
        bars = {word: _SAME_TOPIC if word in need.topic else least for word in need.words}
        return frozenset(word for word, bar in bars.items() if cosines.get(word, 0) >= bar)

    def _telling_context(self, keys: list[int]) -> list[int]:
        before = [self._reader.before(key) for key in keys]
        around = before + [self._reader.before(key) for key in before]
        return [key for key in around if self._candidates.holds_any[key]]

    def _answers_in(self, keys: list[int], *, as_update: bool = False) -> Iterator[Finding]:
        self._reader.load([*keys, *self._telling_context(keys)])
        meaning = self._options.meaning
        for sentence in (each for key in keys for each in self._sentences(key)):
            passage = self._reader.sources[sentence].passage
            similar = self._similar_words(meaning, passage) if meaning else frozenset()
            if answer := judging.judge(self._need, sentence, similar, as_update=as_update):
                found = Finding(answer, passage, self._relevance(answer), answer.standing)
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

    def _weigh_speaker(self, found: Finding) -> bool:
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

    def _through_a_name(self) -> list[Finding]:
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

    def _for(self, need: Need, options: Options) -> list[Finding]:
        """Return the answers to a need that this one leads to, from people's best few turns."""
        search = NeedSearch(self._reader, self._view, need, self._number, options)
        search._may_deepen = search._reads_replies = False
        return search._answers()

    def _context(self, found: Finding) -> tuple[Passage, ...]:
        context = [self._reader.sources[each].passage for each in found.answer.context]
        if (frame := found.answer.sentence.frame) and frame.introduction:
            context.append(Passage(found.passage.turn, frame.introduction))
        return tuple(context)

    def _memory(self, found: Finding, successor: Memory | None) -> Memory:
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
