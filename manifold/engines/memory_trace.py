"""The memory trace: one early layer's rows for an exchange's new messages and its reply.

An engine captures the end of the prompt and the reply, with each token's text. This module says how
much of the prompt that must be, and cuts the rows down to the texts' own. `codecs.text_rows` reads
the index that goes with them.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from manifold import limits, validation
from manifold.codecs import chat, text_rows, tool_text, wire
from manifold.codecs.text_alignment import Letters, TokenText
from manifold.engines.deposit_encoding import DepositOrigin, encode_deposit
from manifold.engines.protocol import MemoryParams, Prompt, TracedText
from manifold.errors import InvalidInput
from manifold.schemas.literals import MEMORY_TIER

_TEMPLATE_CHARACTERS = 96
"""What a chat template is allowed for each message."""
_THINKING_TAGS = ("<think>", "</think>")


class _Found(NamedTuple):
    """A text among the captured tokens."""

    text: str
    first: int
    spelled: list[int]
    """How many of its characters are spelled after each token from `first` on."""


def capture_for(memory: MemoryParams, prompts: Sequence[Prompt], blocks: int) -> wire.Capture:
    """Return the capture from which the trace of a job's one prompt can be cut."""
    if len(prompts) != 1:
        raise InvalidInput("A memory trace is of one prompt's texts. Run each prompt by itself.")
    messages = [{"content": prompts[0]}] if isinstance(prompts[0], str) else prompts[0]
    if len(memory.texts) > len(messages):
        raise InvalidInput(
            f"The memory trace has {len(memory.texts):,} texts, and the prompt fewer messages. "
            "Give one for each of its last messages."
        )
    traced = messages[len(messages) - len(memory.texts) :]
    skipped = len(memory.texts[0].before) if memory.texts else 0
    return wire.Capture(
        layers=[validation.whole_number(memory.layer, "The memory's layer", -1, blocks - 1)],
        policy="all",
        span="both",
        tail=max(sum(map(_room_for, traced)) - skipped, 0),
        max_rows=limits.MEMORY_ROWS,
    )


def first_token(memory: MemoryParams, pieces: Sequence[str], separators: Sequence[str]) -> int:
    """Return the index of the first token that a trace holds, among a prompt's last ones."""
    found = _find_messages(memory.texts, pieces, separators)
    return min((each.first for each in found), default=len(pieces))


def encode(
    captured: wire.CapturedRows | None,
    capture: wire.Capture,
    origin: DepositOrigin,
    memory: MemoryParams,
    reply: str,
    separators: Sequence[str],
) -> bytes | None:
    """Cut a capture down to the trace, and return its deposit, or None if no text has rows.

    `reply` is the reply's words, without tool calls. `separators` are the chat template's.
    """
    if captured is None or captured.pieces is None:
        return None
    prompt_rows = sum(position <= 0 for position in captured.positions)
    found = [*_find_messages(memory.texts, captured.pieces[:prompt_rows], separators)][::-1]
    found += _find_reply(reply, captured.pieces[prompt_rows:], prompt_rows)
    # A prompt's first token is an attention sink, and a reply's last is never read.
    usable = range(captured.positions[0] == 1 - origin.prompt_tokens, len(captured.rows))
    rows, index = [], []
    for each in found:
        own, entry = _usable_rows(each, usable)
        if own:
            rows += own
            index.append(entry)
    if not rows:
        return None
    trace = wire.CapturedRows(
        rows=captured.rows[rows],
        positions=[captured.positions[row] for row in rows],
        token_ids=[captured.token_ids[row] for row in rows],
    )
    metadata = {"tier": MEMORY_TIER, **text_rows.encode(index)}
    return encode_deposit(trace, capture, origin, metadata=metadata)


def _room_for(message: object) -> int:
    """Bound the characters that a message takes in the prompt, if the template escapes it too."""
    text = json.dumps(message, ensure_ascii=False, default=str)
    return len(text) + 4 * sum(map(text.count, "&<>")) + _TEMPLATE_CHARACTERS


def _find_messages(
    texts: Sequence[TracedText], pieces: Sequence[str], separators: Sequence[str]
) -> Iterator[_Found]:
    """Find the messages from the last to the first, so that no earlier copy is taken for one."""
    tokens = TokenText(pieces)
    end = len(tokens.letters.text)
    # What stands before the first text is not captured, as nothing earlier is looked for.
    for message in reversed([*(replace(each, before="") for each in texts[:1]), *texts[1:]]):
        text = tool_text.own_words(message.text).strip()
        before, own, after = (Letters.of(p).text for p in (message.before, text, message.after))
        start = tokens.letters.find_last(before + own + after, end, [*separators, *_THINKING_TAGS])
        if start is not None:
            end = start
            if own:
                yield _Found(text, *tokens.align(text, start + len(before)))


def _find_reply(reply: str, pieces: Sequence[str], offset: int) -> Iterator[_Found]:
    """Find the reply's words, which reasoning may precede, and a stop text or a call follow."""
    text = chat.split_thinking(reply)[0].strip()
    tokens, own = TokenText(pieces), Letters.of(text).text
    letters = tokens.letters.text
    start = 0 if letters.startswith(own) and "</think>" not in letters else letters.rfind(own)
    if own and start >= 0:
        first, spelled = tokens.align(text, start)
        yield _Found(text, offset + first, spelled)


def _usable_rows(found: _Found, usable: range) -> tuple[list[int], text_rows.TextRows]:
    """Return a text's rows and its entry, without the characters that an unusable row shares."""
    groups: list[tuple[range, int, int]] = []
    first = found.first
    for row, (start, end) in enumerate(pairwise([0, *found.spelled]), found.first):
        if end > start:
            if first in usable and row in usable:
                groups.append((range(first, row + 1), start, end))
            first = row + 1
    widths = [end - start if row == own[-1] else 0 for own, start, end in groups for row in own]
    start = groups[0][1] if groups else 0
    entry = text_rows.TextRows(text_rows.digest(found.text), len(found.text), start, widths)
    return [row for own, _, _ in groups for row in own], entry
