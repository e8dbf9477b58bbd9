"""The tokens that a prefix's rows are written over: put before a prompt, or found in a message.

The blocks up to a prefix's layer still read them, so the choice matters.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from manifold import validation
from manifold.engines.torch import token_text
from manifold.errors import Incompatible, InvalidInput

# On SmolLM2 it brings back more facts than a newline, the more so the deeper the prefix's layer.
BEFORE_PROMPT = " the"
IN_MESSAGE = (" the", "~")
"""The first of these that stays one token when it is repeated is the model's placeholder."""


def insert(tokens: list[int], count: int, tokenizer: Any) -> tuple[list[int], range]:
    """Make room for a prefix's rows after any BOS, and return the tokens and that range."""
    if not count:
        return tokens, range(0)
    start = int(len(tokens) > 1 and tokens[0] == tokenizer.bos_token_id)
    if not (placeholder := tokenizer.encode(BEFORE_PROMPT, add_special_tokens=False)[-1:]):
        raise Incompatible(f"The tokenizer has no token for {BEFORE_PROMPT!r}, as a prefix needs.")
    return [*tokens[:start], *placeholder * count, *tokens[start:]], range(start, start + count)


def text_of(tokenizer: Any) -> str | None:
    """Return the text that a caller repeats to put placeholders in a message, if there is one."""
    for text in IN_MESSAGE if token_text.has_pieces(tokenizer) else ():
        tokens = tokenizer.encode(f"Notes:{text * 8}", add_special_tokens=False)
        if token_text.pieces(tokenizer, tokens)[-8:] == [text] * 8:
            return text
    return None


def find(pieces: Sequence[str], follows: str, count: int, tokenizer: Any) -> range:
    """Return the tokens of the one run of `count` placeholders that comes right after `follows`."""
    if (placeholder := text_of(tokenizer)) is None:
        raise Incompatible(
            "No placeholder stays one token in this model's text. Mount before the prompt."
        )
    text, wanted = "".join(pieces), follows + placeholder * count
    what = f"{validation.counted(count, 'placeholder')} after {validation.quoted(follows)}"
    if (start := text.find(wanted)) != text.rfind(wanted):
        raise InvalidInput(
            f"The prompt has {what} more than once, so the mount might overwrite its text. Put "
            "them after text that stands nowhere else."
        )
    ends, offset = list(accumulate(map(len, pieces))), start + len(follows)
    first = bisect_right(ends, offset)
    run = range(first, first + count)
    is_exact = start >= 0 and first > 0 and ends[first - 1] == offset
    is_exact &= list(pieces[run.start : run.stop]) == [placeholder] * count
    if not is_exact or placeholder in pieces[run.stop : run.stop + 1]:
        raise InvalidInput(
            f"The prompt does not have exactly {what}. Put {placeholder!r} there once for each "
            "row, as the chat template leaves it."
        )
    return run
