"""Standing links between particular things, and the two sides that they bind."""

from manifold.propositions.keys import lemma_phrases
from manifold.propositions.lexicon import ADVERBS, BE, LABEL, PART, PERSON
from manifold.propositions.wording import WORD, Cues, any_of, gap

_ROLE = f"(?:{LABEL}|{PERSON}|{PART})"
_IS = f"{BE} {ADVERBS}"
_WHOSE = f"(?:my|our|your|his|her|its|their|{WORD} 's)"
_LINKING_PARTICIPLE = any_of(
    """(?:nick|code-?)?named(?:_after|_for)? called dubbed titled based_(?:on|upon) built_on
    (?:derived|forked|descended|branched|cloned|distilled|fine-tuned|adapted|inherited)_from
    (?:owned|maintained|led|managed|run|headed|supervised|superseded|replaced|sponsored)_by
    (?:married|related|engaged|linked|tied|mapped|bound|connected)_to responsible_for in_charge_of
    (?:made_up|composed)_of dependent_on affiliated_with
    (?:bundled|shipped|paired|associated)_with (?:included|contained|nested)_in inspired_by"""
)
_LINKING_VERB = any_of(
    """belongs?_to (?:depends?|rel(?:y|ies)|builds)_(?:on|upon) owns maintains manages supervises
    mentors oversees heads chairs leads_the symboli[sz]es? represents? signif(?:y|ies)
    (?:reports|answers|maps|corresponds?)_to works_(?:for|under) consists?_of comprises
    (?:descends|derives|inherits|branches|forks)_(?:from|off) supersedes replaces extends wraps
    subclasses go(?:es)?_by stands?_for feeds(?:_into)? inherits? ships_with
    reminds?_(?:me|us)_of married"""
)

# Each match is the link itself, so that the sides are what lies before and after it.
_LINK = Cues(
    f"{_IS}(?:(?:an?|the|one of the) (?:{WORD} ){{0,2}}?)?{_ROLE} (?:of|for|to|on|from|around)",
    f"{_IS}{_LINKING_PARTICIPLE}(?! (?:just|before|after|when|with|by|on|once|from) )",
    f"{ADVERBS}{_LINKING_VERB}",
    f"{_IS}(?:one of )?(?:my|our|your|his|her|its|their)(?={gap(2)}{_ROLE} )",
    f"{BE}(?= {ADVERBS}(?:{WORD} ){{1,2}}'s{gap(2)}{_ROLE} )",
    f"(?:{BE}|am)(?= {ADVERBS}(?:the{gap(2)}(?:{LABEL}|{PERSON})|{PERSON}) )",
)
_LABEL_IS = Cues(f"(?:{LABEL})(?: (?:of|for){gap(4)}{WORD})?(?: now| today)? (?:is|are|was|:|=)")
_NAMING = Cues(
    f"^(?:{_WHOSE}|the){gap(2)}{PERSON} (?:is|are) {WORD}(?<!ing)(?<!ed)(?<!y)$",
    f"(?:i|we|they|everyone|people) {ADVERBS}(?:calls?|named|nicknamed) (?!to |for |back ){WORD}",
    f"(?:have|has|got) an?{gap(3)}(?:named|called)",
    "(?:(?:gift|present) from|is what we call|(?:if|when|whenever) (?:i|we|you) says?)",
    f"(?:is|are) {WORD} 's$",
    f"^(?:meet )?{WORD} , (?:my|our){gap(2)}{PERSON}$",
)
_LONGEST_SIDE = 4


def states_link(core: str) -> bool:
    return bool(_LINK(core) or _LABEL_IS(core) or _NAMING(core))


def sides(core: str) -> tuple[str, str] | None:
    """The lemmas on each side of the link, unless one is a pronoun or too long to be a name."""
    if link := _LINK(core):
        before, after = core[: link.start()], core[link.end() :]
    elif link := _LABEL_IS(core):
        before, after = core[: link.end()].rpartition(" ")[0], core[link.end() :]
    else:
        return None
    left, right = (lemma_phrases(side.replace(" 's ", " ")) for side in (before, after))
    if not left or not right or max(len(left[-1]), len(right[0])) > _LONGEST_SIDE:
        return None
    return " ".join(left[-1]), " ".join(right[0])
