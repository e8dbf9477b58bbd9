"""Split a Markdown text into blocks of prose, and those into sentences, with exact spans.

Markdown parsers report lines, not characters, so the blocks come from a small scanner. The
sentences come from spaCy's tokenizer and sentencizer, and spaCy is loaded on first use.
"""

import functools
import re
import threading
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import regex

if TYPE_CHECKING:
    from spacy.language import Language

_LINE = re.compile(r"[^\r\n]*(?:\r\n|[\r\n]|\Z)")
_MARKERS = re.compile(
    r"[\s\ufeff>]*+(?P<item>(?:(?:[-*+•]|\(?\d{1,3}[.)]|\(?[a-z]\))(?:\s++|$))++(?:\[[ xX]\]\s+)?)?"
)
_FENCE = re.compile(r"`{3,}+(?=[^`]*$)|~{3,}|\$\$$|\\\[$")
_HEADING = re.compile(r"#{1,6}(?:\s|$)")
# A short line in bold, or one that ends in a colon, only introduces what follows.
_TITLE = re.compile(r"(\*\*|__)[^*_.!?]{1,40}\1:?$|(?:[^\s:]++ ){0,2}[^\s:]++:[*_]*+$")
_STATEMENT = re.compile(r"\b(?:is|are|was|were|has|have|must|should|will|not|never)\b", re.I)
_UNDERLINE = re.compile(r"(?:={3,}|-{3,})$")
_NOT_PROSE = re.compile(r"[-=*_\s]*+$|\[[^\]]++\]:\s*+\S++$|\$\$.*\$\$$|\\\[.*\\\]$|\[![A-Z]++\]$")
_FIELD = re.compile(r"[*_]*+[A-Z][^\s:]*+(?: [^\s:]++)?:[*_]*+ ")
_TABLE_DIVIDER = re.compile(r"(?=.*\|)[|:\s]*+-[-|:\s]*+$")
_WRAPPED_WIDTH = 60

# No repeat below can run past the start of another attempt, which keeps the scan linear.
_CODE = r"(?<!`)(?P<ticks>`{1,3})(?P<code>[^`]++)(?P=ticks)"
_LINK = r"(?P<image>!)?\[(?P<label>[^\[\]]*+)\]\((?:[^()\[]|\([^()\[]*+\))*+\)"
_URL = r"\b(?:https?://|ftp://|www\.)[^\s<>]*[^\s<>.,;:!?)\]*_\"'\u2019\u201d]"
_TAG = r"</?(?:a|b|i|u|p|br|em|img|div|span|code|strong|sub|sup|details|summary)\b[^<>]*+>"
# A star after a capital, if no other star opened it, belongs to a name such as A*.
_STARRED = re.compile(r"(?<![\w*])(\*{1,3})([^\s*][^*\n]*+\*?)\1(?![\w*])")
_EMPHASIS = r"(?<![A-Z])\*++|~~|(?<!\w)_++|(?<!_)_++(?!\w)|\[\^?\d++\]"
_UNBREAKABLE = re.compile(f"{_CODE}|{_LINK}")
_MARKUP = re.compile(f"{_CODE}|{_LINK}|(?P<gap>{_URL}|{_TAG})|{_EMPHASIS}")


class Block(NamedTuple):
    """A paragraph, a list item or a table's row. No sentence runs from one into the next."""

    start: int
    end: int
    is_row: bool = False


def prose_blocks(source: str) -> list[Block]:
    """Find the prose of `source`, without markers, headings, rules, code and tables' headers."""
    found: list[Block] = []
    above = ""  # The line before, if it is the end of the last block found.
    in_table = False
    for start, line, is_item in _lines_outside_code(source):
        end = start + len(line)
        in_table = line.startswith("|") or (in_table and "|" in line)
        if _TABLE_DIVIDER.match(line) or _UNDERLINE.match(line):
            if above and not above.endswith((".", "!", "?")):
                found.pop()  # It was a header.
            above, in_table = "", "|" in line
            continue
        is_title = _TITLE.match(line) and not _STATEMENT.search(line)
        if is_title or _HEADING.match(line) or _NOT_PROSE.match(line):
            above = ""
            continue
        if in_table:
            start = end - len(line.lstrip("| \t"))
            found.append(Block(start, start + len(line.strip("| \t")), is_row=True))
        elif above and not is_item and not found[-1].is_row and _continues(above, line):
            found[-1] = Block(found[-1].start, end)
        else:
            found.append(Block(start, end))
        above = line
    return found


def _lines_outside_code(source: str) -> Iterator[tuple[int, str, bool]]:
    """Yield each line's start and text after its markers, and whether it opens a list item."""
    fence = ""
    in_list = after_gap = False
    for match in _LINE.finditer(source):
        raw = match[0].rstrip()
        markers = _MARKERS.match(raw)
        assert markers is not None
        line, is_item = raw[markers.end() :], bool(markers["item"])
        if fence:
            if line.startswith(fence) and not line.strip(fence):
                fence = ""
            continue
        in_list = is_item or (in_list and not raw[:1].strip())
        if opening := _FENCE.match(line):
            fence, line = opening[0].replace("[", "]"), ""
        elif after_gap and not in_list and raw.startswith(("    ", "\t")):
            line = ""
        after_gap = not line
        yield match.start() + markers.end(), line, is_item


def _continues(above: str, line: str) -> bool:
    """Return whether `line` continues the one above.

    In chat a line break ends the thought, unless the text was wrapped to a width.
    """
    was_wrapped = len(above) >= _WRAPPED_WIDTH and not _FIELD.match(line)
    return "|" not in line and (line[0].islower() or was_wrapped)


def mask_inline(prose: str) -> str:
    """Turn inline code and links into single words, keeping the length of the text."""
    return _UNBREAKABLE.sub(lambda match: "X" * len(match[0]), prose)


def strip_markup(prose: str) -> str:
    """Return the words that a reader sees: no emphasis, backticks, tags, images or URLs."""
    return _MARKUP.sub(_visible_text, unwrap_emphasis(prose))


def unwrap_emphasis(prose: str) -> str:
    """Remove the stars that stand in pairs around words, and the backslash that escapes a star."""
    return _STARRED.sub(r"\2", prose.replace("\\*", "*")) if "*" in prose else prose


def _visible_text(markup: re.Match[str]) -> str:
    if markup["gap"] or markup["image"]:
        return " "
    if markup["code"]:
        return re.sub(_URL, " ", markup["code"])
    return strip_markup(markup["label"]) if markup["label"] else ""


# Abbreviations that spaCy's list lacks. An initial and "U.S." are known by their shape.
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
_MAX_VOCABULARY = 200_000
_LOCK = threading.Lock()


def sentence_spans(prose: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each sentence, without the space around it."""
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
    masked = _LONG_WORD.sub(lambda word: word[0][-4:].rjust(len(word[0]), "X"), prose)
    with _LOCK:
        nlp = _pipeline()
        starts = [sentence.start_char for sentence in nlp(masked).sents]
        if len(nlp.vocab) > _MAX_VOCABULARY:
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
    # Marks come off a word's ends only, so 0.5, .NET, torch.Tensor and URLs stay whole.
    nlp.tokenizer = Tokenizer(
        nlp.vocab,
        rules={word: rule for word, rule in exceptions.items() if word.endswith(".")},
        prefix_search=re.compile(r"^(?!\.\w)(?:[^\w\s]|_)").search,
        suffix_search=re.compile(r"(?:[^\w\s]|_)$").search,
        token_match=_SHORTENED.match,
    )
    nlp.add_pipe("sentencizer", config={"punct_chars": [".", "!", "?"]})
    nlp.max_length = 2**30 - 1  # The default guards a parser's memory, and there is no parser.
    return nlp
