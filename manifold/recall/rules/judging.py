"""Judge whether a sentence answers a need, and how far it can be relied on.

It must hold the question's words, say them of the same thing, and give a value of the kind that is
wanted. Its standing then falls for each reason to prefer another sentence.
"""

from collections.abc import Set

from manifold.propositions.patterns import ADVERBS, Patterns
from manifold.recall.rules import values, vocabulary
from manifold.recall.rules.answers import Answer, Sentence, terms_of
from manifold.recall.rules.clauses import Clause, NounPhrase
from manifold.recall.rules.needs import Need
from manifold.recall.rules.vocabulary import FIRST_PERSON, OWN, THEIRS

# These factors are judgements. Each outweighs all the milder ones together.
MENTION = 0.05
"""The standing of a question, a hypothetical, a quotation or the past."""
_NARROWER = 0.3
_NO_VALUE = 0.3
_INDIRECT = 0.7

_MANY_PHRASES = 3
"""A sentence with so many of a question's phrases is about the same thing, whatever its form."""
_TELLING_MOODS = ("past", "reported", "planned")
"""The moods in which a clause may still be the only source of a fact."""
_SOMEBODY = frozenset({"PERSON", "JOB", "NAME", "he", "she", "they", "someone", "somebody"})

_EMBEDS = Patterns("(?:my|our|the)(?: \\S+)? X (?:is|are)", "(?:i|we) (?:am|are|X)")
_CHOSEN_FOR = Patterns("(?:DAY|HOUR|NUM) for (?:the|my|our) X")
_STAND_INS = {"drive": Patterns("X an?"), "turn": Patterns("X NUM")}
"""Verbs that stand for "car" and for "birthday", and the only form in which they do."""
_SETTLES = Patterns("(?:confirmed|decided|agreed|announced|found|settled|verified|and|so)")
_ACQUIRING = (
    "(?:got|bought|picked|chose|chosen|booked|joined|started|signed|hired|enrolled|settled|decided"
    "|went with|gone with|accepted|declared|agreed|took|taken|made|hit|reached|found|set)"
)
ACQUIRES = Patterns(
    f"^{ADVERBS}{_ACQUIRING}",
    f"(?:i|we) (?:have )?{ADVERBS}{_ACQUIRING}",
    "(?:gave|given|assigned|made|put) (?:me|us)",
)
PASSES_BY = Patterns(
    "(?:saw|seen|tried|visited|borrowed|rented|tested|test drove|looked|watched|read|met|noticed"
    "|washed|cleaned|discussed|mentioned|asked|checked|spoke|talked|showed|remembered|missed)"
)
"""Events that change nothing about the thing."""


def judge(
    need: Need, sentence: Sentence, similar: Set[str] = frozenset(), *, as_update: bool = False
) -> Answer | None:
    """Return how a sentence answers a need, or None if it does not.

    Args:
        need: What is asked.
        sentence: What was said.
        similar: The question's words for which a model has found a like word in the sentence.
        as_update: Judge only a sentence with too few of the words to answer by itself, which may
            still update one that does. Otherwise, judge only one with enough.
    """
    may_borrow = sentence.question or sentence.previous or sentence.own_question
    if not (similar or may_borrow) and need.terms.isdisjoint(sentence.terms):
        return None
    own = need.held_in(sentence.terms).union(similar)
    context = _context(need, sentence, own)
    held = own.union(*(need.held_in(each.terms) for each in context))
    if not held & (need.required | need.category):
        return None
    if _may_be_whole(need, sentence, held) == as_update:
        return None
    found = (Answer(need, sentence, each, held, context) for each in _focus(need, sentence))
    return max(filter(_stands, found), key=lambda a: (a.is_whole, a.standing), default=None)


def is_first_hand(answer: Answer) -> bool:
    """Return whether its clause states how things are, and not of somebody else."""
    is_stated = answer.clause.mood == "stated" and not answer.clause.is_negated
    return is_stated and _for_mood(answer) == 1 and not _is_about_another(answer)


def _context(need: Need, sentence: Sentence, own: Set[str]) -> list[Sentence]:
    """Return the sentences that supply words of the question which this one lacks."""
    missing, previous, context = need.required - own, sentence.previous, []
    if sentence.question and missing & need.held_in(sentence.question.terms):
        context.append(sentence.question)
    may_borrow = own or not need.is_keywords
    if may_borrow and previous and missing & need.held_in(previous.terms) and sentence.points_back:
        meant = Answer(need, previous, _focus(need, previous)[0])
        if meant.clause.mood not in ("imagined", "former") and not _is_about_another(meant):
            context.append(previous)
    asked = sentence.own_question if need.is_lookup and missing and not context else None
    if asked and need.required <= need.held_in(asked.terms):
        context.append(asked)
    return context


def _focus(need: Need, sentence: Sentence) -> list[Clause]:
    """Return the clauses with the most of the question's words, and its changes, last first."""
    if len(sentence.clauses) == 1:
        return sentence.clauses
    counts = [sum(bool(t & need.key_terms) for t in each.terms) for each in sentence.clauses]
    found: list[Clause] = []
    before = None
    for clause, count in zip(sentence.clauses, counts, strict=True):
        changes = clause.tells_of_change and (count or clause.is_elliptical)
        # "I renamed the talk, it's Small Steps."
        goes_on = before and before in found and before.has_change_verb and clause.at(0) == "it"
        if count == max(counts) or changes or goes_on:
            found.append(clause)
        before = clause
    return found[::-1]


def _stands(answer: Answer) -> bool:
    """Set whether an answer is whole, and its standing, and return whether it has any."""
    answer.is_whole = _holds_enough(answer)
    # What is not whole is kept only in case it updates something that is.
    if not answer.is_whole and (answer.clause.mood != "stated" or answer.sentence.is_reply):
        return False
    if _changes_the_subject(answer) or _is_about_another(answer) or _only_seems_to_hold(answer):
        return False
    answer.standing = _for_mood(answer) * _for_value(answer)
    if _is_thin(answer):
        answer.standing = MENTION * _INDIRECT if answer.standing else 0
    if answer.standing and answer.qualifiers and not answer.need.speakers:
        answer.standing *= _NARROWER
    if answer.standing and _is_indirect(answer):
        answer.standing *= _INDIRECT
    return answer.standing > 0


# Does it hold the words?


def _may_be_whole(need: Need, sentence: Sentence, held: frozenset[str]) -> bool:
    """Return whether a sentence has enough of the words, if it turns out to need no verb."""
    return _has_most_phrases(need, sentence, held) or need.required - held == {need.verb}


def _holds_enough(answer: Answer) -> bool:
    need, held = answer.need, answer.held
    lacks_only_verb = need.required - held == {need.verb}
    return _has_most_phrases(need, answer.sentence, held) or (
        lacks_only_verb and _needs_no_verb(answer)
    )


def _has_most_phrases(need: Need, sentence: Sentence, held: frozenset[str]) -> bool:
    """Return whether it holds the topic, and most of the question's other phrases."""
    missing = need.required - held
    if not missing:
        return True
    is_long = need.is_lookup and len(need.phrases) >= _MANY_PHRASES
    if need.speakers and (is_long or not need.topic):
        return missing != need.required  # Who speaks is evidence too.
    if need.speakers or need.is_for_assistant or len(need.phrases) > _MANY_PHRASES:
        held |= need.held_in(sentence.around) if need.is_lookup else set()
    elif need.verb in missing:
        return False
    share = sum(len(each & held) / len(each) for each in need.phrases) / len(need.phrases)
    if need.is_for_assistant or need.is_foreign:
        return share >= 1 / 2
    return held.issuperset(need.topic) and (
        share > 1 / 2 if len(need.phrases) > 1 else share >= 2 / 3
    )


def _needs_no_verb(answer: Answer) -> bool:
    """Return whether "My lease is up in May" does for "When does my lease end?"."""
    clause, need = answer.clause, answer.need
    if clause.has_verb and clause.terms[clause.verb] & vocabulary.LIGHT_VERBS:
        return len(answer.held & need.required) > 1
    if ACQUIRES(clause.words) and _CHOSEN_FOR(answer.tagged):
        return True
    is_plain = answer.defines and "VERB" not in answer.tags and "person" not in need.wants
    if need.topic and values.gives(answer.tagged, "naming") and not need.category & answer.held:
        return False  # "My tailor is Esteban" says only who that is.
    names_one = need.category & answer.held and values.gives(answer.tagged, "sort")
    return bool(is_plain and (answer.has_exact_value or names_one))


def _only_seems_to_hold(answer: Answer) -> bool:
    """Return whether its words are the question's in another sense."""
    need, clause = answer.need, answer.clause
    # "I moved the sofa" says nothing of where I live.
    if need.wants == ("place",) and need.verb and need.verb not in answer.sentence.terms:
        stand_ins = [p for p in answer.places if clause.terms[p] & vocabulary.related(need.verb)]
        if any(clause.at(place + 1) in vocabulary.DETERMINERS for place in stand_ins):
            return True
    for verb, form in _STAND_INS.items():
        is_all_it_has = answer.sentence.terms & need.key_terms == {verb} and verb not in need.words
        if is_all_it_has and need.wants != ("age",) and not form(answer.tagged):
            return True
    # "My address book" is no address, though "my dentist appointment" says when the dentist is.
    heads = [terms_of(phrase.heads) - need.terms for phrase in answer.phrases]
    is_modifier = bool(heads) and all(each.difference(vocabulary.ATTRIBUTES) for each in heads)
    may_be_meant = need.speakers or "NUM" in answer.tags or "day" in need.wants
    return is_modifier and bool(need.topic) and not may_be_meant


# Is it about the same person, and the same thing?


def _changes_the_subject(answer: Answer) -> bool:
    """Return whether it only follows a question with the words, and does not reply to it."""
    sentence, need = answer.sentence, answer.need
    if sentence.own_question in answer.context:
        is_reply = answer.defines and bool(answer.has_exact_value or answer.places)
        return not is_reply or bool(answer.qualifiers)
    if sentence.question not in answer.context or answer.places or need.speakers:
        return False
    if sentence.is_reply:
        return values.VALUE_TAGS.isdisjoint(answer.tagged.split()) and answer.clause.verb > 0
    is_reply = not answer.clause.has_verb or (answer.clause.is_elliptical and need.is_personal)
    return not (is_reply and need.is_lookup)


def _is_about_another(answer: Answer) -> bool:
    need, sentence = answer.need, answer.sentence
    if need.is_for_assistant or not need.is_personal:
        return False
    is_borrowed = sentence.frame and sentence.frame.kind == "borrowed"
    if is_borrowed and not {"i", "my", "me"}.isdisjoint(answer.clause.tokens):
        return True
    if need.speakers and not need.speakers & sentence.speaker:
        speaks_of_self = not FIRST_PERSON.isdisjoint(answer.clause.tokens)
        if speaks_of_self or not need.speakers & sentence.terms:
            return True
    if answer.phrases and all(_is_anothers(answer, phrase) for phrase in answer.phrases):
        return True
    if not answer.subject_is_unasked:
        return False
    is_somebody = not _SOMEBODY.isdisjoint(answer.tags[p] for p in answer.clause.subject)
    may_be_the_same = any(phrase.determiner == "the" for phrase in answer.phrases)
    return is_somebody and answer.has_another_subject and not may_be_the_same


def _is_anothers(answer: Answer, phrase: NounPhrase) -> bool:
    """Return whether a phrase is like "her car" or "my sister's car", where mine was asked for."""
    need = answer.need
    owners = [word for word in phrase.owners if not vocabulary.terms_of(word) & need.terms]
    if phrase.owners and not owners:
        return False
    if phrase.determiner in THEIRS - {"your"}:
        return not (
            answer.context or need.speakers or any(map(vocabulary.is_person, need.topic[:-1]))
        )
    if terms_of(owners) <= vocabulary.ONESELF | vocabulary.TIME_UNITS:
        return False
    return phrase.determiner not in OWN or any(map(vocabulary.is_person, owners))


# How far can it be relied on?


def _is_thin(answer: Answer) -> bool:
    """Return whether little but its speaker ties it to the question."""
    need = answer.need
    nearby = need.required & (answer.held | need.held_in(answer.sentence.around))
    return bool(need.speakers) and 2 * len(nearby) < len(need.required)


def _for_mood(answer: Answer) -> float:
    """Return 1 for a statement, less for a mention, and 0 for one that tells nothing."""
    need, clause = answer.need, answer.clause
    if answer.sentence.is_reply and (need.is_for_assistant or clause.mood == "imagined"):
        return 1
    if clause.mood not in need.moods:
        is_telling = clause.mood in _TELLING_MOODS or (need.speakers and clause.mood != "asked")
        return MENTION if is_telling or need.is_keywords else 0
    is_denial = clause.is_negated and need.wants and not clause.tells_of_end
    if is_denial or _is_anothers_view(answer) or _is_how_it_was(answer):
        return MENTION
    in_passing = (
        need.is_lookup
        and "past" not in need.moods
        and PASSES_BY(clause.words)
        and not answer.defines
    )
    return _NARROWER if in_passing or clause.mood == "imagined" else 1


def _is_how_it_was(answer: Answer) -> bool:
    """Return whether it is like "My dog weighed 3 kg", for "How much does my dog weigh?"."""
    clause, need = answer.clause, answer.need
    is_past = clause.is_event and "past" not in need.moods and not answer.tells_of_change
    return is_past and need.verb in need.required and need.verb in clause.terms[clause.verb]


def _is_anothers_view(answer: Answer) -> bool:
    """Return whether it is like "People keep supposing my manager is Raj", whatever the verb."""
    clause = answer.clause
    if not answer.subject_is_unasked or answer.tags[clause.verb] != "VERB":
        return False
    is_settled = clause.tells_of_change or _SETTLES(clause.words) or "reported" in answer.need.moods
    return bool(_EMBEDS(f" {' '.join(answer.tags[clause.verb :])} ") and not is_settled)


def _for_value(answer: Answer) -> float:
    """Return 1 if it gives the value that is wanted, and otherwise little or 0."""
    need = answer.need
    if need.is_aside:
        return 1 if answer.defines or answer.has_exact_value else 0
    if answer.clause.tells_of_end or (answer.gives_value and _fills_category(answer)):
        return 1
    is_close = need.speakers or need.is_for_assistant or len(need.phrases) >= _MANY_PHRASES
    return _NO_VALUE if is_close else 0


def _fills_category(answer: Answer) -> bool:
    """Return whether it has the "car" of "What car do I drive?", if only by naming one."""
    need, tagged = answer.need, answer.tagged
    if not need.category or need.category & answer.held or need.is_for_assistant:
        return True
    if (need.verb in need.required or need.verb in answer.held) and values.gives(tagged, "object"):
        return True
    if answer.defines and not need.verb and values.gives(tagged, "sort"):
        return True
    is_set = values.sets(tagged) and answer.tells_of_change
    is_counted = need.verb in answer.held and "NUM" in answer.tags
    return values.gives(tagged, "name") or is_set or is_counted


def _is_indirect(answer: Answer) -> bool:
    """Return whether a plainer statement of the same would be a better answer."""
    need, clause = answer.need, answer.clause
    if answer.tells_of_change or need.is_for_assistant or ACQUIRES(clause.words):
        return False
    if answer.context and not answer.places and not answer.sentence.question:
        return True  # "It jams constantly" is a remark on what was just said.
    if answer.kinds == {"description"} or (clause.is_event and "past" not in need.moods):
        return True
    if answer.defines or (answer.is_about_subject and clause.at(clause.verb) in ("has", "have")):
        return False
    is_impersonal = need.is_personal and FIRST_PERSON.isdisjoint(clause.tokens)
    return is_impersonal or (bool(need.topic) and not need.verb)
