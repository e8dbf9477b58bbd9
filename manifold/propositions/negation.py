"""Whether an explicit negator denies or forbids a sentence's main content."""

import re

from manifold.propositions.patterns import (
    ADVERBS,
    ASKING,
    AUXILIARY,
    SUBJECT,
    SUBORDINATOR,
    Cues,
    gap,
)

_NEGATOR = Cues("(?:not|never|no|nothing|neither|nor|nobody|nowhere|no-one|none of)", "^none")
_IDIOM = re.compile(
    " (?:not (?:only|just|to mention)|or not|no (?:doubt|wonder|matter)|nothing but|with no"
    "|can not (?:wait|help|believe)|(?:no|not) (?:more|less|fewer) than)(?= )"
)
# A frame says how the speaker came by the content. The content follows it.
_FRAME = Cues(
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
_MAIN_CLAUSE_END = Cues(
    "(?:[,;:(-]|but|because|although|though|if|unless|whereas|while|so that|when|whenever|until)",
    f"(?:and|so|since|as) {SUBJECT}",
)
_EMBEDDED = Cues(f"(?:that|{ASKING}|whose|and)")
_VERB = Cues(f"(?:{AUXILIARY}|means|refers)")


def is_negated(core: str) -> bool:
    """`core` is a spelled statement without its opening filler."""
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
