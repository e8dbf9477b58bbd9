"""The default proposition extractor: rules about English, with nothing to download.

There is no learned extractor, because the labelled set is too small to train one. A ridge
classifier over all-MiniLM-L6-v2 embeddings scored under half of the rules' macro-F1.
"""

from collections.abc import Iterator

from manifold import limits, validation
from manifold.propositions import segmentation
from manifold.propositions.classify import is_negated, kind_of, relationship_sides
from manifold.propositions.filler import strip_filler
from manifold.propositions.function_words import ALSO_NOUNS
from manifold.propositions.patterns import normalize
from manifold.propositions.terms import keys_of
from manifold.propositions.words import visible
from manifold.schemas.turns import Proposition

NAME = "rules"
VERSION = "3"
"""Raise it whenever a change here could give another result, so that stores extract again."""


def extract_propositions(text: str) -> list[Proposition]:
    """Split a turn into the sentences that are worth finding again, and classify each.

    Greetings, thanks and other filler give no proposition, and nor do headings and code. The rules
    know English only. The first text with two sentences loads spaCy, which takes a few seconds.

    A sentence is one proposition, and is judged alone by its first 480 characters. There is no
    parser, and pronouns are not resolved. It gets the first of these kinds that fits.

    - `unresolved_question` asks, or marks something as unknown.
    - `realization` reports a change of belief.
    - `decision` settles a choice.
    - `obligation` promises, assigns, requests or forbids.
    - `concept` defines a general term.
    - `relationship` links particular things by name, kin, role, part or dependency.
    - `insight` gives a lesson that holds beyond one case.
    - `fact` is any other sentence, or a row of a table.

    Args:
        text: The turn, as plain text or Markdown, of at most 1,000,000 characters.

    Returns:
        The propositions, in the order of the text. Their spans never overlap.

    Raises:
        InvalidInput: `text` is not a string, or holds a lone surrogate.
        TooLarge: It is too long.
    """
    validation.text(text, "The text", limits.TEXT_LENGTH)
    found = (
        _proposition(text, start, end, is_row) for start, end, is_row in _sentences_and_rows(text)
    )
    return [proposition for proposition in found if proposition]


def _sentences_and_rows(text: str) -> Iterator[segmentation.Block]:
    for block in segmentation.prose_blocks(text):
        if block.is_row:
            yield block
        else:
            prose = segmentation.mask_inline(text[block.start : block.end])
            for start, end in segmentation.sentence_spans(prose):
                yield segmentation.Block(block.start + start, block.start + end)


def plain_sentence(text: str) -> str:
    """Return a proposition's text as it is read for its kind and keys: one line, without markup."""
    # A wrapped line's break is only a space, but a cell's edge parts two phrases.
    return " ".join(segmentation.strip_markup(text).replace("|", ";").split())


def _proposition(source: str, start: int, end: int, is_row: bool) -> Proposition | None:
    text = source[start:end]
    sentence = plain_sentence(text)
    words, keys = normalize(visible(sentence)), keys_of(sentence)
    core = strip_filler(words)
    if not core and (names := ALSO_NOUNS.intersection(keys)):
        # "It is in May" only looks like filler, while "Thanks, May" is filler with any name.
        renamed = " ".join("ana" if word in names else word for word in words.split(" "))
        core = strip_filler(renamed) and words
    if not core:
        return None
    kind = "fact" if is_row else kind_of(sentence, words, core)
    return Proposition(
        text=text,
        kind=kind,
        # A question denies nothing, and the "no" in a cell answers only its own column.
        negated=kind != "unresolved_question" and not is_row and is_negated(core),
        keys=keys,
        span=(start, end),
        binds=relationship_sides(core) if kind == "relationship" else None,
        extractor=NAME,
        extractor_version=VERSION,
    )
