"""Decide whether a later statement replaces an earlier answer to the same question.

A wrong yes hides a true fact, so it takes a word of change, or a second value where only one fits.
Where in doubt, the later statement is only a rival: it ranks first, and both stand. One that
gives no value of the same sort, as "I live in a small flat" after "I live in Porto", only adds.
"""

import re
from typing import Literal

from manifold.propositions.patterns import DETERMINER, Patterns, gap, normalize
from manifold.recall.rules import judging, rewording, values, vocabulary
from manifold.recall.rules.answers import Answer, Sentence
from manifold.recall.rules.clauses import Clause

Relation = Literal["replaces", "rivals", "adds"]

_OPEN_KINDS = frozenset({"identity", "description", "anything", "sort", "name"})
"""The kinds of value that say too little for two values to be alike by them."""

_ADDS = Patterns("(?:also|too(?: ,)?$|as well|another|other|in addition|(?:a|my|our) second)")
_CORRECTS = Patterns(
    "^(?:(?:oh|no|ah|sorry)(?: ,)? )*(?:actually|sorry|wait|oops|correction|typo|no ,"
    "|scratch that|hang on|hold on|whoops)",
    "(?:(?<!is a )typo|mis(?:read|spoke|typed|remembered|heard)|(?:i|that) (?:\\w+ ){1,2}wrong)",
    "(?:i meant?|make (?:that|it)|my (?:mistake|bad)|change of plans?"
    "|(?:that|it) should (?:be|say))",
)
_DISPLACES = Patterns(
    "(?:from|instead of|not|replac\\w+|dropped|ditched|dumped|scrapped|left|quit|sold|cancell?ed"
    f"|swapped|renamed|changed|closed|traded(?: in)?|off|rid of|up on|no longer{gap(2)}\\S+)"
    f"(?: {DETERMINER})?(?: old)? OLD",
    "OLD (?:has |have |is |was )?(?:\\w+ly )?"
    "(?:left|quit|retired|resigned|emigrated|died|broke|closed|shut|gone|out|replaced|stolen|sold"
    "|fired|gave (?:out|up)|moved (?:away|out|on)"
    "|fell through|went (?:bust|on (?:leave|sabbatical)))",
)
_IS_GONE = Patterns(
    "^OLD (?:has |was |got )?(?:\\w+ly )?(?:died|passed away|resigned|retired|fired|sold|stolen)"
)
_HAS = Patterns("(?:i|we) (?:\\w+ )?(?:have|own|am|are|use|drive) an?")
_IS_A = Patterns("(?:is|are|am) (?:\\w+ly )?an?")
_PLAIN_NOUN = Patterns("(?<!of )(?<!ADJ )NOUN(?! of )")
_IS_AGED = Patterns("(?:years?|months?|weeks?) old")
_WORKS = Patterns("(?:works?|working) (?:at|for)")
_IS_LOCATED = Patterns("(?:is|are|am|be) (?:now )?(?:in|on|at|from|with)")


def relation(new: Answer, old: Answer) -> Relation | None:
    """Say what `new`, which was said later, does to `old`. None means that both stand alike."""
    if frame := new.sentence.frame:
        # A pasted "The meeting has moved to Friday" is news, though not from the speaker.
        is_news = frame.kind == "borrowed" and new.is_whole and new.clause.tells_of_change
        return "rivals" if is_news else None
    if new.need.is_foreign or not _is_a_statement_on(new, old):
        return None
    found = _between_statements(new, old)
    # "The user" may be the speaker, or the user of the speaker's program.
    is_sure = _says_the_user(new) == _says_the_user(old)
    return "rivals" if found == "replaces" and not is_sure else found


def _between_statements(new: Answer, old: Answer) -> Relation | None:
    before, after = _values(old), _values(new)
    if new.clause.tells_of_end and not old.clause.tells_of_end and (not after or after & before):
        return "replaces" if new.is_whole or after else None
    if _tells_another_property(new, old) and not _displaces(new.sentence, before):
        return "adds"
    is_vaguer = new.is_whole and _is_vaguer(new, old)
    if is_vaguer and not new.tells_of_change and not _displaces(new.sentence, before):
        return "adds"
    if after <= before and new.clause.is_negated == old.clause.is_negated:
        return None
    if _displaces(new.sentence, before):
        return "replaces"
    is_one_of_many = (
        new.need.required & vocabulary.MANY_VALUED and "instead" not in new.clause.tokens
    )
    if is_one_of_many or not _gives_a_like_value(new, old):
        return None
    if not new.is_whole:
        if not _is_shorthand(new, old):
            return None
        is_sure = new.tells_of_change and 2 * len(new.held) >= len(new.need.required)
        return "replaces" if is_sure else "rivals"
    if _tells_of_a_change_to(new, old) or (_states_anew(new, old) and not before <= after):
        return "rivals" if is_vaguer else "replaces"
    return "rivals" if _may_update(new) else None


def follow_up(sentence: Sentence, old: Answer, *, comes_next: bool) -> Answer | None:
    """Return a sentence as the successor of an answer, though it lacks the question's words.

    It may refer to the answer's `anchors`, as "We switched from Postgres to SQLite" does. If it
    `comes_next`, it may also be a correction, such as "Sorry, I meant 14".
    """
    stated = [each for each in sentence.clauses if each.mood == "stated" or _CORRECTS(each.words)]
    changes = any(clause.tells_of_change for clause in stated)
    if not stated or sentence.frame or old.need.is_foreign:
        return None
    corrects = any(_CORRECTS(clause.words) for clause in stated)
    if sentence.points_back or not stated[0].has_verb:  # "Sorry, typo. It's 14D."
        before = re.split("[.!?] ", sentence.preface.strip())[-2:]
        corrects |= comes_next and any(_CORRECTS(normalize(each)) for each in before)
    if names_in(old) & sentence.terms and _IS_GONE(_marked(stated[0], names_in(old))):
        return Answer(old.need, sentence, stated[0], old.held, [old.sentence], False)
    displaces = _displaces(sentence, _values(old))
    if not (changes or corrects or (displaces and len(stated) > 1)) or "former" in old.need.moods:
        return None
    refers = displaces or _restates(stated[-1], old)
    if not (refers or (comes_next and (corrects or sentence.points_back))):
        return None
    for clause in reversed(stated):
        new = Answer(old.need, sentence, clause, old.held, [] if refers else [old.sentence], False)
        subject = {new.tags[place] for place in clause.subject if clause.has_verb}
        # "Actually, I have 3 kids" corrects no seat number.
        counts_another = "i" in subject and _units(new) - old.sentence.terms and not _units(old)
        is_on_topic = refers or not (subject & {"NOUN", "PERSON", "JOB"} or counts_another)
        is_a_value = (displaces or corrects or not _is_vaguer(new, old)) and _have_like_tags(
            new, old
        )
        if is_on_topic and is_a_value and _values(new) - _values(old):
            return new
    return None


def adds_another(answer: Answer) -> bool:
    """Return whether it tells of one more, as "I also have a Kia" does."""
    return bool(_ADDS(answer.clause.words))


def anchors(answer: Answer) -> frozenset[str]:
    """Return the terms by which a change may refer to an answer: its names, its verb and units."""
    return names_in(answer) | _telling_verb(answer) | _units(answer)


def _units(answer: Answer) -> frozenset[str]:
    """Return the terms of what its numbers count, such as "kg"."""
    counted = {("NUM", "NOUN"), ("NUM", "PERSON")}
    pairs = zip(answer.tags, answer.tags[1:], answer.clause.terms[1:], strict=False)
    return frozenset().union(*(terms for one, two, terms in pairs if (one, two) in counted))


def names_in(answer: Answer) -> frozenset[str]:
    """Return the terms of the names that an answer gives."""
    return _terms_tagged(answer, frozenset({"NAME"}))


# Are the two about the same thing?


def _is_a_statement_on(new: Answer, old: Answer) -> bool:
    """Return whether `new` states something of the same person and thing, and does not add one."""
    if new.clause.mood != "stated" or new.standing <= judging.MENTION or "former" in new.need.moods:
        return False
    is_of_self = not {"i", "my", "me"}.isdisjoint(old.clause.tokens)
    if is_of_self and new.sentence.speaker != old.sentence.speaker:
        return False
    if new.is_indefinite and not (new.tells_of_change or _is_had(new)):
        return False
    return not (adds_another(new) or new.qualifiers - old.sentence.terms)


def _tells_another_property(new: Answer, old: Answer) -> bool:
    """Return whether it tells an age, a workplace or a location, which was not asked for."""
    wants = new.need.wants
    if not wants:
        return False
    if _IS_AGED(new.clause.words):
        return "age" not in wants and not _IS_AGED(old.clause.words)
    if _WORKS(new.clause.words):
        return "place" in wants and "work" not in new.need.terms | old.sentence.terms
    is_placed = _predicate(new) == "is at" and _lead(new)[:1] in (["in"], ["at"])
    return is_placed and "NAME" in new.tags and "place" not in wants and _predicate(old) == "is"


def _says_the_user(answer: Answer) -> bool:
    return rewording.in_first_person(answer.sentence.text) != answer.sentence.text


def _is_had(answer: Answer) -> bool:
    """Return whether the speaker has, or has got, the thing."""
    words = answer.clause.words
    return bool(_HAS(words) or judging.ACQUIRES(words))


def _is_shorthand(new: Answer, old: Answer) -> bool:
    """Return whether "My sessions are on Monday" may stand for "my therapy sessions"."""
    need, clause = new.need, new.clause
    is_set = values.sets(new.tagged) or bool(_units(old) & _units(new))
    has_few_words = (
        2 * len(need.required & new.held) < len(need.required) and not need.category & new.held
    )
    if not need.wants or (has_few_words and not (is_set or new.defines)):
        return False
    if (
        clause.has_change_verb
        or "instead" in clause.tokens
        or values.sets(new.tagged)
        or judging.ACQUIRES(clause.words)
    ):
        # "My sister moved to Leeds" does not say where she works.
        is_of_person = new.is_about_subject and any(map(vocabulary.is_person, need.topic))
        return not (is_of_person and need.verb in need.required - new.held)
    telling = {"VERB"} if new.tells_of_change else {"VERB", "NOUN"}
    if " NUM UNIT " in new.tagged and not new.tells_of_change:
        telling.add("UNIT")  # "My shoes are 3 years old" gives no shoe size.
    own = _terms_tagged(new, frozenset(telling), clause.subject.start)
    foreign = {term.removeprefix("re") for term in own - old.sentence.terms} - old.sentence.terms
    return not foreign - vocabulary.LIGHT_VERBS and new.clause.has_verb


def _restates(clause: Clause, old: Answer) -> bool:
    """Return whether a clause has no words but the old one's, like "Down to 85 kg now"."""
    tags = values.tags(clause, old.sentence.terms - _values(old))
    shared = frozenset().union(*clause.terms) & anchors(old)
    has_same_subject = {"i", "we", "it", "X"}.issuperset(tags[place] for place in clause.subject)
    has_other_verb = "VERB" in tags and not clause.has_change_verb
    has_other_noun = "NOUN" in tags and not shared & _telling_verb(old)
    is_same = has_same_subject or not clause.has_verb
    return bool(shared and is_same and not has_other_verb and not has_other_noun)


def _displaces(sentence: Sentence, old_values: frozenset[str]) -> bool:
    """Return whether a sentence names the old value as given up."""
    return bool(old_values & sentence.terms) and any(
        clause.mood == "stated" and _DISPLACES(_marked(clause, old_values))
        for clause in sentence.clauses
    )


def _marked(clause: Clause, old_values: frozenset[str]) -> str:
    pairs = zip(clause.tokens, clause.terms, strict=True)
    return f" {' '.join('OLD' if terms & old_values else token for token, terms in pairs)} "


# Can only one of them be true?


def _tells_of_a_change_to(new: Answer, old: Answer) -> bool:
    """Return whether it tells of a change to the very thing that the old answer told."""
    if not new.tells_of_change:
        return False
    # With no question to say which property is meant, the two must have the same form.
    changes_value = new.clause.has_change_verb and not values.names(old.tagged)
    return bool(new.need.wants) or changes_value or _predicate(new) == _predicate(old)


def _states_anew(new: Answer, old: Answer) -> bool:
    """Return whether, with no word of change, it gives a second value where only one fits."""
    is_remark = new.context and not new.sentence.question
    if (
        is_remark
        or new.clause.is_event
        or not new.clause.has_verb
        or old.qualifiers - new.qualifiers
    ):
        return False
    if not _is_of_the_same_sort(new, old):
        return False
    if _predicate(new) == "have":
        return "NUM" in new.tags and "NUM" in old.tags
    if _predicate(new) == _predicate(old):
        return new.has_exact_value or bool(new.need.wants)
    return new.defines and new.has_exact_value and bool(new.need.wants)


def _is_of_the_same_sort(new: Answer, old: Answer) -> bool:
    """Return whether two values could stand in each other's place."""
    if not new.has_exact_value:
        is_loose_place = old.has_exact_value and "place" in new.need.wants
        return "NOUN" in new.tags and _lead(new) == _lead(old) and not is_loose_place
    if not old.has_exact_value:
        return _lead(new) == _lead(old)
    # One can live "on Elm Street" and "in Porto" at once.
    is_elsewhere = "place" in new.need.wants and _lead(new)[:1] != _lead(old)[:1]
    return not is_elsewhere and bool(values.EXACT_TAGS.intersection(new.tags, old.tags))


def _is_vaguer(new: Answer, old: Answer) -> bool:
    """Return whether it only describes, where the old answer gave a name or a number."""
    if new.has_exact_value or {"NAME", "NUM"}.isdisjoint(old.tags) or not new.need.wants:
        return False
    # "My drink is tea" does rival "My drink is Coke", unlike "My car is a hatchback".
    lead = _lead(new)
    if lead == ["in", "a"] or _IS_A(new.clause.words):
        return True
    is_in_its_place = lead[:1] == _lead(old)[:1] and _PLAIN_NOUN(f" {' '.join(new.tags)} ")
    return not ("the" in lead or is_in_its_place)


def _lead(answer: Answer) -> list[str]:
    """Return the preposition and the article that stand before an answer's value."""
    wanted = values.EXACT_TAGS if answer.has_exact_value else values.VALUE_TAGS
    lead: list[str] = []
    for tag in answer.tags[answer.clause.verb :]:
        if tag in wanted:
            return lead
        if tag in vocabulary.BE:
            lead = []
        elif tag in vocabulary.PREPOSITIONS:
            lead = [tag]
        elif tag in ("a", "an", "the"):
            lead.append(tag.removesuffix("n"))
    return []


def _may_update(new: Answer) -> bool:
    """Return whether it is about the very thing that was asked, and more than in passing."""
    is_remark = new.context and not new.places
    if not new.need.wants or is_remark or new.kinds == {"description"}:
        return False
    clause = new.clause
    if judging.PASSES_BY(clause.words):
        return False
    if (
        new.defines
        or values.sets(new.tagged)
        or _is_had(new)
        or not (clause.has_verb and clause.subject)
    ):
        return True
    if clause.is_event:
        return "place" in new.kinds and bool(new.need.topic)  # "I put the key in the shed."
    return not new.subject_is_unasked or " as " in clause.words or not new.need.is_of_own_doing


def _predicate(answer: Answer) -> str:
    """Return what an answer says of its subject: "called", "is", "is at", "have" or its verb."""
    clause = answer.clause
    verb = clause.at(clause.verb)
    if values.names(answer.tagged):
        return "called"
    # In "We decided that the word is fig", only what follows the question's words counts.
    told = answer.tags[min(answer.places, default=0) :]
    if "VERB" not in told and (answer.defines or verb in vocabulary.BE):
        return "is at" if _IS_LOCATED(clause.words) else "is"
    if verb in ("have", "has"):
        return "have"
    return " ".join(sorted(next(filter(None, clause.terms[clause.verb :]), ())))


def _telling_verb(answer: Answer) -> frozenset[str]:
    """Return the terms of its verb, unless that could be said of anything or of many things."""
    verb = frozenset().union(*answer.clause.terms[answer.clause.verb :][:1])
    return verb - vocabulary.LIGHT_VERBS - vocabulary.MANY_VALUED


# Their values


def _values(answer: Answer) -> frozenset[str]:
    """Return the terms of what an answer gives: its names and numbers, or else its nouns."""
    found = (_terms_tagged(answer, tags) for tags in values.TAGS_BY_PRECISION)
    return next(filter(None, found), frozenset())


def _terms_tagged(answer: Answer, tags: frozenset[str], start: int = 0) -> frozenset[str]:
    pairs = zip(answer.tags[start:], answer.clause.terms[start:], strict=True)
    return frozenset().union(*(terms for tag, terms in pairs if tag in tags))


def _gives_a_like_value(new: Answer, old: Answer) -> bool:
    """Return whether both give a day, or both a number, and so on."""
    wants = new.need.wants
    if wants and _OPEN_KINDS.isdisjoint(wants) and new.is_whole:
        return bool(new.kinds & old.kinds)
    if wants == ("anything",) and _predicate(new) == _predicate(old):
        return True
    is_denial = not wants and new.clause.is_negated != old.clause.is_negated
    return is_denial or _have_like_tags(new, old)


def _have_like_tags(new: Answer, old: Answer) -> bool:
    def value_tags(answer: Answer) -> set[str]:
        tags = set(answer.tags if _values(answer) else answer.tagged.split())
        found = next(filter(None, (tags & each for each in values.TAGS_BY_PRECISION)), set())
        return {"NAME" if tag in ("NOUN", "PERSON", "JOB") else tag for tag in found}

    return bool(value_tags(new) & value_tags(old))
