"""The default extractor: rules about English, with nothing to download."""

from collections.abc import Iterator

from manifold import limits, validation
from manifold.propositions import segmentation
from manifold.propositions.filler import substance
from manifold.propositions.kinds import kind_of, sides
from manifold.propositions.negation import is_negated
from manifold.propositions.patterns import spelled
from manifold.propositions.segmentation import sentence_spans
from manifold.propositions.terms import keys_of
from manifold.schemas.turns import Proposition

NAME = "rules"
VERSION = "1"
"""Raise it whenever a change here could give another result, so that stores extract again."""


def extract_propositions(text: str) -> list[Proposition]:
    """The sentences of a turn that are worth finding again, in order. The text may be Markdown."""
    validation.text(text, "The text", limits.TEXT_LENGTH)
    found = (_proposition(text, start, end, is_row) for start, end, is_row in _pieces(text))
    return [proposition for proposition in found if proposition]


def _pieces(text: str) -> Iterator[segmentation.Block]:
    for block in segmentation.blocks(text):
        if block.is_row:
            yield block
        else:
            for start, end in sentence_spans(segmentation.masked(text[block.start : block.end])):
                yield segmentation.Block(block.start + start, block.start + end)


def _proposition(source: str, start: int, end: int, is_row: bool) -> Proposition | None:
    text = source[start:end]
    # A wrapped line's break is only a space, but a cell's edge parts two phrases.
    sentence = " ".join(segmentation.plain(text).replace("|", ";").split())
    words = spelled(sentence)
    core = substance(words)
    if not core:
        return None
    kind = "fact" if is_row else kind_of(sentence, words, core)
    return Proposition(
        text=text,
        kind=kind,
        # A question denies nothing, and the "no" in a cell answers only its own column.
        negated=kind != "unresolved_question" and not is_row and is_negated(core),
        keys=keys_of(sentence),
        span=(start, end),
        binds=sides(core) if kind == "relationship" else None,
        extractor=NAME,
        extractor_version=VERSION,
    )
