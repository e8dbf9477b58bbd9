"""Classify a sentence by rule: its kind, whether it is negated, and a relationship's two sides.

The rules are written in the notation of `patterns`. Throughout, `words` is a sentence as
`patterns.normalize` returns it, and `core` is that without its opening filler.
"""

import re

from manifold.propositions.patterns import (
    ACTION,
    ADVERBS,
    AUXILIARY,
    BE,
    DETERMINER,
    LABEL,
    PART,
    PAST,
    PERSON,
    SUBJECT,
    SUBORDINATOR,
    WH_WORD,
    WORD,
    Patterns,
    any_of,
    gap,
)
from manifold.propositions.terms import lemma_phrases
from manifold.schemas.literals import PropositionKind

# Relationships: standing links between particular things.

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
_LINK = Patterns(
    f"{_IS}(?:(?:an?|the|one of the) (?:{WORD} ){{0,2}}?)?{_ROLE} (?:of|for|to|on|from|around)",
    f"{_IS}{_LINKING_PARTICIPLE}(?! (?:just|before|after|when|with|by|on|once|from) )",
    f"{ADVERBS}{_LINKING_VERB}",
    f"{_IS}(?:one of )?(?:my|our|your|his|her|its|their)(?={gap(2)}{_ROLE} )",
    f"{BE}(?= {ADVERBS}(?:{WORD} ){{1,2}}'s{gap(2)}{_ROLE} )",
    f"(?:{BE}|am)(?= {ADVERBS}(?:the{gap(2)}(?:{LABEL}|{PERSON})|{PERSON}) )",
)
_LABEL_IS = Patterns(
    f"(?:{LABEL})(?: (?:of|for){gap(4)}{WORD})?(?: now| today)? (?:is|are|was|:|=)"
)
_NAMING = Patterns(
    f"^(?:{_WHOSE}|the){gap(2)}{PERSON} (?:is|are) {WORD}(?<!ing)(?<!ed)(?<!y)$",
    f"(?:i|we|they|everyone|people) {ADVERBS}(?:calls?|named|nicknamed) (?!to |for |back ){WORD}",
    f"(?:have|has|got) an?{gap(3)}(?:named|called)",
    "(?:(?:gift|present) from|is what we call|(?:if|when|whenever) (?:i|we|you) says?)",
    f"(?:is|are) {WORD} 's$",
    f"^(?:meet )?{WORD} , (?:my|our){gap(2)}{PERSON}$",
)
_LONGEST_SIDE = 4


# The other kinds, in the order in which they are tried.

_QUESTION_MARK = re.compile("[?\uff1f\u061f\u037e\u1367](?:\\W{0,8})$")

_REQUEST = Patterns(
    f"(?:can|could|would|will) (?:you|someone|somebody) {ADVERBS}"
    f"(?:please|mind|(?!tell|think|be|see|say|explain|describe|choose|go for){ACTION})",
    "^(?:please|do you mind)",
)
_OPEN_QUESTION = Patterns(
    f"^{WH_WORD} (?:do|does|did|should|can|could|would|is|are) (?:not )?(?:{SUBJECT}|there)",
    "^(?:is|are|does|did|should|shall|can|could|would|will) (?:i|we|you|it|they|there)",
    "^(?:whether|why (?:is|are|do|does|did)|(?:open )?question :|any idea|(?:what|how) about)",
    f"^(?:tell me|we (?:still )?(?:need|have) to (?:find|figure|work) out) (?:{WH_WORD}|if)",
    "(?:not (?:\\w+ly |quite |yet )?(?:sure|clear|known)|can not (?:tell|say) yet|hard to say)",
    "(?:has|have) not (?:been )?(?:identified|determined|explained|picked|chosen|settled)",
    f"(?<!did )(?:not|nobody|no one|none of us) {ADVERBS}(?:yet |quite )?"
    + any_of(
        """knows? sure certain clear tell say understands? remember decided
        figured?_out work(?:ed)?_out explain
        (?:has_|have_)?(?:checked|established|determined|explained|settled|tested) known obvious"""
    )
    + f"(?: yet| about| on| exactly)? (?:{WH_WORD}|if)",
    "(?:no|not have (?:a|any)) (?:idea|clue|explanation)(?<!had no idea)",
    f"(?:wonder|wondering|curious|unsure|debating|torn)(?: about| as to)? (?:{WH_WORD}|if|between)",
    f"(?:is|are|am|remains?|stays?|still|left) {ADVERBS}(?:an? )?"
    + any_of(
        """unclear unknown undecided unresolved uncertain unsure unexplained unanswered unsettled
        undetermined mystery puzzle up_in_the_air up_for_(?:debate|discussion) anyone_'s_guess
        to_be_(?:seen|decided|determined|settled) under_(?:discussion|debate)"""
    ),
    "(?:open (?:question|issue|problem|point)s?|tbd|(?:still|remains) open|jury is (?:still )?out)",
    f"(?:question|issue|mystery|puzzle) (?:now |here )?(?:is|remains)(?: ,| :)? (?:{WH_WORD}|if)",
    "(?:have|has) (?:not (?:yet )?(?:been )?decided|yet to (?:be )?(?:decide|determine)d?)",
    "(?:would (?:like|love)|want) to know",
)

_REALIZATION = Patterns(
    "(?:reali[sz](?:e|ed|es|ing|ation)|dawned on|occurred to (?:me|us)|eye-open(?:er|ing))",
    f"(?:it|that|then it) {ADVERBS}(?:hit|struck) (?:me|us)",
    f"(?:it|something|everything) {ADVERBS}clicked",
    "(?:turn(?:s|ed) out (?!to be an? |great|well|so|really|amazing|awesome)\\S+|as it turn)",
    f"(?:i|we) (?:have |had )?{ADVERBS}(?:(?:learn(?:ed|t)|discovered|noticed|understood)"
    f" (?:that|{SUBJECT}|the|how (?!to)\\w+)|found out|figured out|c[ao]me to (?:see|understand))",
    "(?:taught|showed|shown|made|helped) (?:me|us) (?:that|how (?!to)\\w+|see|understand|appreciate"
    "|to (?:value|appreciate)|aware|rethink|the (?:value|importance|power))",
    f"(?:i|we) (?:had |have |would )?(?:been )?{ADVERBS}"
    f"(?:thought(?! (?:about|of|i would|it was an?) )|supposed|assumed|assuming|believed"
    f"|figured|expected|misread"
    "|misunderstood|misjudged|overlooked|(?:under|over)estimated|used to (?:think|believe|assume))",
    f"(?:i|we) (?:did not|never|had not) {ADVERBS}(?:know|knew|known|notice|noticed|expect)",
    f"(?:i|we) (?:was|were) {ADVERBS}(?:wrong|mistaken|unaware|aware|under the impression|sure)",
    "(?:had (?:it|that|this|them) (?:backwards?|wrong|the wrong way)|had no idea|stand corrected)",
    "(?:changed (?:my|our) (?:mind|view|perspective)|opened my eyes|in hindsight|in retrospect)",
    "(?:now (?:i|we) (?:see|understand|get|know)|i (?:see|understand|get it) now|i see why)",
    "(?:only (?:now|then|later) (?:do|did)|to (?:my|our) surprise|my mistake|scratch that)",
    "(?:no longer (?:think|believe)|(?:became|is now) (?:clear|obvious)|reminded me that)",
    "(?:(?:was|am) surprised (?:to|that|how)|never (?:thought|imagined)|(?:a )?wake-up call)",
    "(?:after all$|all along|(?:this|the) whole time|all this time|that explains|no wonder)",
)
_SURPRISE = Patterns(
    "^(?:oh|ah|aha|huh|wait|hang on|hold on|oops)(?: ,)?(?: (?:okay|ok|right|i see)(?: ,)?)?"
    " (?:so|wait|then|it|that|the|they|we|this|there|those|you)",
    "^(?:apparently|(?:oh|ah) , i see)",
    "^so (?:that|this) is (?:why|how|what|where)",
)

_DECISION = Patterns(
    "(?:decided|chose|opted|(?:have|has|was|were) chosen|(?:settled"
    "|landed) on|resolved to|ruled out)",
    "(?:agreed|voted|elected) (?:to|on|that|against|for|not)",
    "(?:made (?:up (?:my|our) minds?|(?:a|the|our) (?:\\w+ )?(?:decision|choice|call))|went with)",
    "(?:decision|verdict|final (?:call|answer|choice)|consensus|our (?:choice|pick)|the plan)"
    " (?::|is|was)",
    "^(?:agreed|settled|resolved|approved|rejected) :",
    f"(?:that settles|(?:approved|vetoed|rejects|rejected|adopts"
    f"|chooses) {DETERMINER}|in favou?r of)",
    "(?:(?:we|i) should (?:just )?(?:go (?:for|with)|stick)|(?:i am|we are) taking the)",
    f"^(?:scrap|ditch|forget about|go with|stick (?:to|with)|no{gap(2)}{WORD} (?:, )?then$)",
    "(?:is out [,;]|, (?:done|decided|final)$)",
    "(?:is|was|been) (?:settled|rejected|approved|accepted|off the table|the winner)",
    f"(?:i|we) (?:(?:will|shall|are|am|have|would rather) )?{ADVERBS}(?:going to )?"
    + any_of(
        """(?:go|going)_(?:with|for|ahead) stick(?:ing)? stay(?:ing)?_(?:on|with|at) choos(?:e|ing)
        pick(?:ed|ing)?(?!_up) opt(?:ing)? switch(?:ing)? adopt(?:ed|ing)? drop(?:ping)?
        skip(?:ping)? scrap(?:ped|ping)? ditch(?:ed|ing)? abandon(?:ed|ing)? keeping
        standardi[sz]\\w+ shelv(?:e|ed|ing) reject(?:ed|ing)? settle"""
    ),
    f"(?:we (?:will|shall|are {ADVERBS}going to)|i will) {ADVERBS}"
    "(?:use|keep (?!you|an eye|\\w+ing)\\w+|leave|call it|take the)",
    f"we (?:will|shall) {ADVERBS}(?:have|make it|do|go|stay)(?! to)",
    f"we are {ADVERBS}going to (?!have to|need)\\w+",
    "we (?:will not|are not \\w+ing)",
    f"^let us (?!know|see|say|hope|talk|catch|chat|keep in touch){WORD}",
    f"^(?:{WORD} ){{1,4}}(?:it is(?: ,)?(?: then)?|wins|stays|is out)$",
    "(?:from now on|going forward|from here on)(?: ,)? we",
)
# A bare noun phrase after a word of assent closes a discussion: "Okay, no backlight."
_VERDICT = Patterns(
    f"^(?:okay|ok|so|right|alright|fine)(?: ,)?(?: so)? no (?:(?!need |{BE} ){WORD} ){{0,3}}{WORD}$"
)

_DUTY = Patterns(
    "(?:must(?! (?:have|feel) )|shall|should|ought to|had better|may not)",
    f"(?:need|needs|have|has|got) {ADVERBS}to(?! (?:say|admit) )",
    "(?:no need|need not|need you to|want you to|would like you to|please|make sure|be sure to)",
    f"(?:is|are|am) {ADVERBS}(?:(?:required|supposed|expected|obliged|asked|allowed) to|due"
    "|mandatory|forbidden|prohibited|(?:dis)?allowed|permitted|required"
    "|banned|not to|to be \\w+ed)",
    "(?:i|we) (?:\\w+ly )?(?:promise|promised|swear|commit|pledge|vow|volunteer)",
    "(?:owes?|promised to|on the hook|action item|to-?do :|deadline|assigned to|tasked with)",
    "(?:is (?:on|up to) (?:me|you|us|him|her|them) to|(?:job|task|duty|turn) (?:is )?to)",
    "(?:leave (?:it|that) (?:to|with) me|count on me|you have my word|i can take)",
    f"(?:i|we) will {ADVERBS}(?!be |forget|remember|miss|cherish|love){WORD}",
    f"(?:you will|i am {ADVERBS}going to) {ADVERBS}(?!be |see |find |get ){ACTION}",
    f"will {ADVERBS}(?:send|write|handle|review|prepare|draft|take care|work on|follow up)",
    "(?:is|are) going to (?:work on|handle|take care|look into|prepare|be working)",
    "^(?:(?:nobody|no one|only \\w+) may|you are on|i will be (?:there|sure|in touch))",
    f"will{gap(8)}by (?:\\w+day|tomorrow|tonight|noon|next|the end)",
)
_NOT_A_VERB = (
    f"(?:{DETERMINER}|{AUXILIARY}|{WH_WORD}|{SUBORDINATOR}|{SUBJECT}|{PAST}|\\w+(?:ing|ly|[^s]s)|"
    + any_of(
        """in on at by for with from to of about over under as like into through during without
        between among across around despite not only even maybe perhaps today yesterday tomorrow
        tonight here there such both half either neither or yet quite what been love hope wish"""
    )
    + ")"
)
_COMMAND = Patterns(
    f"^(?:do not|never|always) (?!{PAST} |been ){WORD}",
    f"^{ADVERBS}{ACTION}(?!{gap(2)}(?:{AUXILIARY}|:) | of | {PAST} ) {WORD}",
    f"^(?!{_NOT_A_VERB} )[a-z-]+ (?:the|your|me|us|them|every)(?!{gap(3)}{AUXILIARY} )",
)
_CONDITION = re.compile(f" (?:{SUBORDINATOR}|to|for|in) [^,]+,(?: then)?")

_TERM = f"(?:(?!{SUBJECT} |{AUXILIARY} |that |which ){WORD} ){{1,5}}?"
_BARE_TERM = (
    f"(?!(?:the|this|that|these|those|my|our|your|his|her|its|their|there|here|what) ){_TERM}"
)
_DEFINITION = Patterns(
    "(?:(?:is|are) (?:defined|known|referred to) as|is termed|refers? to|denotes?|by definition)",
    "(?:(?:the|a) (?:term|phrase|notion of|concept of)|we define|speaks? of|(?:term|jargon) for)",
    f"(?:we|one) (?:say|says|call|calls){gap(8)}(?:when|if|whenever)",
    "(?:(?:is|are) said to|counts? as|(?:this|that|which) is called an?)",
    f"^{_BARE_TERM}(?:measures|quantifies|involves|consists in) (?:how|the|\\w+ing)",
    "^(?:an? |when |if |such ).* (?:is|are) called",
    f"^by {_TERM}(?:, )?(?:i|we) mean",
    f"^(?!this |that |which |the ){_TERM}{ADVERBS}(?:means(?! (?:a lot"
    f"|so much|the world|everything))"
    "|stands for|is short for|describes)",
    f"^the {_TERM}(?:of an? {_TERM}is|is the (?:\\w+ )?(?:sum|set|number|time|process|part|ratio))",
    f"^to {_TERM}is to",
    f'^(?:an? |the )?" {_TERM}" (?:{WORD} )?(?:is|are)',
    f"^{_BARE_TERM}(?:is|are) {ADVERBS}(?:when|where|what|how|any|anything|something"
    "|(?:the|an?) (?:\\w+ )?(?:process|practice|act|tendency|ability|technique|method|mechanism"
    "|measure|ratio|fraction|share|number|amount|degree|property|kind|type|set|study|time))",
)
_SPEAKER = Patterns("(?:i|me|my|our|we call the)")
_MEMBERSHIP = Patterns(
    f"^an? {_TERM}(?:\\( {_TERM})?(?:is|are) {ADVERBS}(?:an?|the|one)",
    f"^{_BARE_TERM}(?:is|are) {ADVERBS}(?:an?|the) "
    "(?!(?:\\w+ )?(?:great|good|big|huge|best|key|bit|lot|little|must|real|bad|awesome"
    "|amazing|perfect|wonderful|fun|nice) )"
    f"{WORD}{gap(4)}(?:(?:that|which|where) (?!i |we )\\w+|whose|of|for|in|on|to|with|\\w+ed"
    "|\\w+ing)",
    f"^{_BARE_TERM}are {ADVERBS}(?:\\w+ )?\\w+s (?:that|which|whose|used)",
    f"^(?!note |result |status |update |warning ){_BARE_TERM}[:=-] (?:an?|the|\\w+ing)"
    f"(?!{gap(5)}(?:{AUXILIARY}) )",
)

_LESSON = Patterns(
    "(?:the )?(?:key|trick|secret|lesson|moral|takeaway|point|important thing) (?:here )?(?:is|:)",
    f"the (?:more|less|fewer|\\w+er){gap(12)}(?:, )?the (?:more|less|fewer|worse|\\w+er)(?! of)",
    "(?:tends? to|trade-?offs?|at the (?:price|cost|expense) of|rule of thumb|in general)",
    "(?:as a rule|in the long run|goes? a long way|pays? off|pays to|is all about|no substitute)",
    "is (?:an?|the) (?:great|good|best|perfect|awesome|powerful) (?:way|tool)",
    "(?:makes?|making) (?:a|all the) (?:\\w+ )?difference",
    f"(?:it is|is) {ADVERBS}(?:so |very |often )?"
    "(?:important|essential|crucial|vital|key|better to|best to|easier to|harder to|too late)",
    "it is (?:\\w+ )?(?:tough|hard|easy|difficult|good|amazing) (?:when|how|to)",
    "^(?:life|sometimes|nothing (?:beats|is)|you (?:can not|can never|never|only|learn))",
    "(?:ha(?:s|ve) (?:a way of|the power)|is everything|(?:is|are) (?:\\w+ )?part of (?:life|the"
    " (?:journey|process))|it takes (?:time|courage|patience)|what matters)",
    f"(?:if|when|once) you .* (?:you|it|they|things) (?!was |were ){WORD}",
)
_GENERALITY = Patterns(
    f"(?:can|may|might) {ADVERBS}{WORD}",
    any_of(
        """often usually rarely seldom always never sometimes generally typically matters? beats?
        outweighs? helps? makes? leads?_to causes? brings? gives? takes builds? improves? hurts?
        reduces? increases? encourages? prevents? hides? masks? invites? breeds? buys? costs? saves
        requires? teach(?:es)? fosters? boosts? proves? than worth essential crucial important
        powerful key because without too only"""
    ),
    f"^(?!\\w*thing |during |morning |evening )\\w{{2,}}ing{gap(10)}(?:is|\\w{{2,}}[^s]s)",
    f"^(?:an?|good|bad|small|large|more|less|fewer|most|simple|every) {_TERM}\\w{{2,}}s",
)
# English states what always holds with a bare subject and the simple present.
_BARE_PRESENT = Patterns(
    f"^{_TERM}(?:do|does) not \\w+ {WORD}",
    f"^{_TERM}(?!{AUXILIARY} |its |this )[a-z]{{3,}}(?<![su])s {WORD}",
)
_STATE_OF_AFFAIRS = Patterns(
    any_of(
        "is are has have will still now already wants? likes? loves? prefers? pass(?:es)? fails?"
    )
)
_NAME_OR_CODE = re.compile(r".\b[A-Z]|\w[_(]|[^\x00-\u024f\u2010-\u2027]")

# A sentence about a speaker, a time or a measurement is about one case.
_ONE_OCCASION = Patterns(
    "(?:yesterday|today|tonight|tomorrow|ago|lately|recently|currently|was|were|had|did|\\d\\S*)",
    "(?:last|next|this) (?:week|month|year|night|weekend|morning)",
    "^(?:i|my|he|she|his|her)",
    f"^(?:(?!{AUXILIARY} ){WORD} ){{1,4}}{PAST} (?:{DETERMINER}|up|out|to|at|in|on|us|me)",
)
_POINTING = Patterns(
    "(?:i|my|he|she|his|her)",
    "^(?:we|they|this|that|these|those|there|here|our|your?|it(?! (?:helps|can) ))",
    "^(?:the|none of|all the|both|thanks)(?! (?:best|right|worst|only|simplest) )",
)


# Negation.

_NEGATOR = Patterns("(?:not|never|no|nothing|neither|nor|nobody|nowhere|no-one|none of)", "^none")
_IDIOM = re.compile(
    " (?:not (?:only|just|to mention)|or not|no (?:doubt|wonder|matter)|nothing but|with no"
    "|can not (?:wait|help|believe)|(?:no|not) (?:more|less|fewer) than)(?= )"
)
# A frame says how the speaker came by the content. The content follows it.
_FRAME = Patterns(
    f"(?:did not|never|had not) {ADVERBS}(?:kn[eo]wn?|reali[sz]ed?|noticed?|thought)(?: that)?",
    "had no idea(?: that)?",
    "(?:reali[sz](?:e|ed|ing)|learn(?:ed|t)|noticed|discovered|found out|(?:dawned on|hit|struck"
    "|occurred to|taught|showed) (?:me|us)|clicked|turn(?:s|ed) out)(?: that| ,| :)?",
    f"^(?:i|we) {ADVERBS}(?:agreed|decided|think|know|see|guess|believe) that",
    f"^(?:i|we) (?:was|were|had it|stand) (?:wrong|mistaken|backwards?|corrected){gap(5)}[,:;-]",
    f"^(?!no |not |never )(?:(?!{AUXILIARY} )\\S+ ){{1,3}}:",
)
_FRONTED_CLAUSE = re.compile(
    f" (?:{SUBORDINATOR}|no matter|as|for|in|on|at|with|without|from|\\w+(?<!th)ing) [^,;]+,(?= .)"
)
_ASIDE = re.compile(r" , (?:which|who) [^,]+,")
_MAIN_CLAUSE_END = Patterns(
    "(?:[,;:(-]|but|because|although|though|if|unless|whereas|while|so that|when|whenever|until)",
    f"(?:and|so|since|as) {SUBJECT}",
)
_EMBEDDED = Patterns(f"(?:that|{WH_WORD}|whose|and)")
_VERB = Patterns(f"(?:{AUXILIARY}|means|refers)")


def kind_of(sentence: str, words: str, core: str) -> PropositionKind:
    """Return the first kind whose rules fit. `sentence` is the text without its markup."""
    if _QUESTION_MARK.search(sentence[-9:]):
        return "obligation" if _REQUEST(core) else "unresolved_question"
    if _OPEN_QUESTION(core) and not _REQUEST(core):
        return "unresolved_question"
    if _REALIZATION(words) or _SURPRISE(words):
        return "realization"
    if _DECISION(core) or _VERDICT(words):
        return "decision"
    if _DUTY(core) or _REQUEST(words) or _is_command(core):
        return "obligation"
    return _kind_of_statement(sentence, core)


def _is_command(core: str) -> bool:
    condition = _CONDITION.match(core)
    return bool(_COMMAND(core[condition.end() :] if condition else core))


def _kind_of_statement(sentence: str, core: str) -> PropositionKind:
    """Tell concepts, relationships, insights and facts apart.

    They share the form "X is Y", so the more telling wording is tried first.
    """
    is_linked, is_dated = _states_link(core), bool(_ONE_OCCASION(core))
    if _DEFINITION(core) and not (is_linked and (is_dated or _SPEAKER(core))):
        return "concept"
    is_lesson = not is_dated and _LESSON(core)
    if is_linked and not is_lesson and not core.startswith((" a ", " an ")):
        return "relationship"
    if _MEMBERSHIP(core) and not _SPEAKER(core):
        return "concept"
    return "insight" if is_lesson or (not is_dated and _is_general(sentence, core)) else "fact"


def _is_general(sentence: str, core: str) -> bool:
    if _POINTING(core):
        return False
    if _GENERALITY(core):
        return True
    return bool(
        _BARE_PRESENT(core) and not _STATE_OF_AFFAIRS(core) and not _NAME_OR_CODE.search(sentence)
    )


def _states_link(core: str) -> bool:
    return bool(_LINK(core) or _LABEL_IS(core) or _NAMING(core))


def relationship_sides(core: str) -> tuple[str, str] | None:
    """Return the lemmas on each side of a link, or None if a side is a pronoun or too long."""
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


def is_negated(core: str) -> bool:
    """Return whether an explicit negator denies or forbids a statement's main clause."""
    return bool(_NEGATOR(core) and _NEGATOR(_main_clause(_IDIOM.sub("", core))))


def _main_clause(words: str) -> str:
    if (frame := _FRAME(words)) and not _NEGATOR(words[: frame.start()].rpartition(",")[0]):
        words = words[frame.end() :]
    if fronted := _FRONTED_CLAUSE.match(words):
        words = words[fronted.end() :]
    words = _ASIDE.sub("", words)
    if end := _MAIN_CLAUSE_END(words):
        words = words[: end.start() + 1]
    # Before the verb, "that" is a determiner or part of the subject. After it, a side clause opens.
    if (verb := _VERB(words)) and (embedded := _EMBEDDED(words[verb.end() :])):
        words = words[: verb.end() + embedded.start() + 1]
    return words
