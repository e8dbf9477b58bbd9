"""The text of each token of a prompt or a reply."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from manifold.errors import Incompatible


def has_pieces(tokenizer: Any) -> bool:
    """Return whether `pieces` works with this tokenizer."""
    return hasattr(tokenizer, "backend_tokenizer")


def pieces(tokenizer: Any, tokens: Sequence[int], *, is_reply: bool = False) -> list[str]:
    """Return the text that each token adds. One that ends inside a character adds none.

    Special tokens are spelled out, except in a reply, whose text leaves them out.
    """
    if not has_pieces(tokenizer):
        raise Incompatible(
            f"A {type(tokenizer).__name__} cannot tell where each token stands in a text. Give "
            "the engine a tokenizer that has a tokenizer.json."
        )
    from tokenizers.decoders import DecodeStream

    stream, found = DecodeStream(skip_special_tokens=is_reply), []
    for token in tokens:
        try:
            found.append(stream.step(tokenizer.backend_tokenizer, token) or "")
        except Exception:  # Invalid UTF-8 can change the text so far, which raises a bare one.
            stream = DecodeStream(skip_special_tokens=is_reply)
            found.append("\ufffd")
    return found


def count_in_tail(pieces: Sequence[str], characters: int) -> int:
    """Count the fewest last tokens that hold so many characters, and at least one."""
    held = enumerate(accumulate(map(len, reversed(pieces))), 1)
    return next((count for count, total in held if total >= characters), len(pieces))
