"""Sentence boundaries, from spaCy's tokenizer and sentencizer. spaCy is loaded on first use."""

import functools
import re
import threading
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

import regex

if TYPE_CHECKING:
    from spacy.language import Language

# Those that spaCy's English list lacks. An initial and "U.S." are known by their shape.
_ABBREVIATIONS = "al approx ca cf dept eq esp etc excl fig figs incl pp resp sec viz vol"
_SHORTENED = re.compile(
    rf"(?:(?:[A-Za-z]\.)+|(?i:{_ABBREVIATIONS.replace(' ', '|')})\.)$",
)
_SURE_END = regex.compile(
    # Other scripts' full stops need no space after them.
    r"[\p{Sentence_Terminal}--\p{ASCII}]++(?!(?<=\uff0e)\d)[\p{Pe}\p{Pf}*]*+"
    # An abbreviation's stop ends the sentence too, before a word that only opens one.
    r"|\.(?<=\b(?:etc|[ap]\.m|Inc|Ltd|[A-Za-z])\.)(?<!\b(?:e\.g|i\.e)\.)"
    r"(?=\s++(?:The|This|That|These|Then|There|They|It|We|I|You|He|She|But|So|If|Our|My)\b)",
    regex.V1,
)
_MAY_END_EARLY = re.compile(r"[.!?][^\w\s]{0,8}\s")
_GOES_ON = re.compile(r"(?:\.\.|[!?][\"'\u201d)]|\.\))\s+[a-z]$")
# The tokenizer peels one mark at a time, which is quadratic in the length of a word.
_LONG_WORD = re.compile(r"(?<!\S)\S{25,}")
_MOST_WORDS = 200_000
_LOCK = threading.Lock()


def sentence_spans(prose: str) -> Iterator[tuple[int, int]]:
    """The start and end of each sentence, without the space around it."""
    cuts = {0, len(prose), *_sentence_starts(prose)}
    cuts.update(match.end() for match in _SURE_END.finditer(prose))
    for start, end in pairwise(sorted(cuts)):
        piece = prose[start:end]
        if sentence := piece.strip():
            first = end - len(piece.lstrip())
            yield first, first + len(sentence)


def _sentence_starts(prose: str) -> Iterator[int]:
    if not _MAY_END_EARLY.search(prose):
        return
    tamed = _LONG_WORD.sub(lambda word: word[0][-4:].rjust(len(word[0]), "X"), prose)
    with _LOCK:
        nlp = _pipeline()
        starts = [sentence.start_char for sentence in nlp(tamed).sents]
        if len(nlp.vocab) > _MOST_WORDS:
            _pipeline.cache_clear()  # spaCy never forgets a word, and a server runs for months.
    for previous, start in pairwise(starts):
        # The sentencizer leaves an opening quote or asterisk with the sentence before.
        while start > previous and not prose[start - 1].isspace():
            start -= 1
        if start > previous and not _GOES_ON.search(prose[max(start - 5, 0) : start + 1]):
            yield start


@functools.cache
def _pipeline() -> "Language":
    import spacy
    from spacy.tokenizer import Tokenizer  # type: ignore[import-not-found]

    nlp = spacy.blank("en")
    exceptions = nlp.Defaults.tokenizer_exceptions
    # Marks come off a word's ends only, so 0.5, torch.Tensor and URLs stay whole.
    nlp.tokenizer = Tokenizer(
        nlp.vocab,
        rules={word: rule for word, rule in exceptions.items() if word.endswith(".")},
        prefix_search=re.compile(r"^(?:[^\w\s]|_)").search,
        suffix_search=re.compile(r"(?:[^\w\s]|_)$").search,
        token_match=_SHORTENED.match,
    )
    nlp.add_pipe("sentencizer", config={"punct_chars": [".", "!", "?"]})
    nlp.max_length = 2**30 - 1  # The default guards a parser's memory, and there is no parser.
    return nlp
