"""Where the prose lies in a Markdown text, and how it reads without its markup.

Markdown parsers report lines, not characters, and a span must be exact. Hence this small scanner.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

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
_EMPHASIS = r"\*++|~~|(?<!\w)_++|(?<!_)_++(?!\w)|\[\^?\d++\]"
_UNBREAKABLE = re.compile(f"{_CODE}|{_LINK}")
_MARKUP = re.compile(f"{_CODE}|{_LINK}|(?P<gap>{_URL}|{_TAG})|{_EMPHASIS}")


class Block(NamedTuple):
    """A paragraph, a list item or a table's row. No sentence runs from one into the next."""

    start: int
    end: int
    is_row: bool = False


def blocks(source: str) -> list[Block]:
    """The prose of `source`, without markers, headings, rules, code and tables' headers."""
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
        elif above and not is_item and not found[-1].is_row and _runs_on(above, line):
            found[-1] = Block(found[-1].start, end)
        else:
            found.append(Block(start, end))
        above = line
    return found


def _lines_outside_code(source: str) -> Iterator[tuple[int, str, bool]]:
    """Each line's start and text after its markers, and whether it opens a list item."""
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


def _runs_on(above: str, line: str) -> bool:
    """In chat a line break ends the thought, unless the text was wrapped to a width."""
    was_wrapped = len(above) >= _WRAPPED_WIDTH and not _FIELD.match(line)
    return "|" not in line and (line[0].islower() or was_wrapped)


def masked(prose: str) -> str:
    """Text of the same length, in which inline code and links are single words."""
    return _UNBREAKABLE.sub(lambda match: "X" * len(match[0]), prose)


def plain(prose: str) -> str:
    """The words that a reader sees: no emphasis, backticks, tags, images or URLs."""
    return _MARKUP.sub(_visible, prose)


def _visible(markup: re.Match[str]) -> str:
    if markup["gap"] or markup["image"]:
        return " "
    if markup["code"]:
        return re.sub(_URL, " ", markup["code"])
    return plain(markup["label"]) if markup["label"] else ""
