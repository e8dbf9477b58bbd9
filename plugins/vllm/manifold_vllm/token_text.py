"""The text of tokens, and the placeholder tokens that a prefix's rows are written over."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tokenizers.decoders import DecodeStream

from manifold_vllm.wire import BadRequest


class TokenText:
    """Wraps the server's tokenizer.

    Attributes:
        placeholder: Text that stays one token when it is repeated, if any is known.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._filler: list[int] = tokenizer.encode(" the", add_special_tokens=False)[-1:]
        self.placeholder = next(filter(self._stays_one_token, (" the", "~")), None)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text))

    def pieces(self, tokens: Sequence[int], *, is_reply: bool = False) -> list[str]:
        """Return the text that each token adds. A reply's special tokens add none."""
        if self._backend is None:
            raise BadRequest(
                "This tokenizer cannot tell where each token stands in a text. Serve the model "
                "with --tokenizer-mode hf."
            )
        stream, found = DecodeStream(skip_special_tokens=is_reply), []
        for token in tokens:
            try:
                found.append(stream.step(self._backend, token) or "")
            except Exception:  # Invalid UTF-8 can change the text so far, which raises a bare one.
                stream = DecodeStream(skip_special_tokens=is_reply)
                found.append("\ufffd")
        return found

    def insert_placeholders(self, tokens: list[int], count: int) -> tuple[list[int], range]:
        """Make room for prefixes after any BOS, and return the tokens and that range."""
        if not count:
            return tokens, range(0)
        if not self._filler:
            raise BadRequest("The tokenizer has no token for ' the', which a prefix needs.")
        at = int(len(tokens) > 1 and tokens[0] == self._tokenizer.bos_token_id)
        return [*tokens[:at], *self._filler * count, *tokens[at:]], range(at, at + count)

    def find_placeholders(self, pieces: Sequence[str], follows: str, count: int) -> range:
        """Return the one run of exactly `count` placeholders that comes right after `follows`."""
        if self.placeholder is None:
            raise BadRequest("This model has no placeholder text. Mount before the prompt.")
        text, wanted = "".join(pieces), follows + self.placeholder * count
        start = text.find(wanted)
        ends, offset = list(accumulate(map(len, pieces))), start + len(follows)
        first = bisect_right(ends, offset)
        is_once = 0 <= start == text.rfind(wanted) and first > 0 and ends[first - 1] == offset
        is_exact = list(pieces[first : first + count]) == [self.placeholder] * count
        if not (is_once and is_exact) or self.placeholder in pieces[first + count :][:1]:
            raise BadRequest(
                f"The prompt does not have exactly {count:,} placeholders after {follows[:80]!r} "
                f"exactly once. Put {self.placeholder!r} there for each row, after text that "
                "stands nowhere else."
            )
        return range(first, first + count)

    def _stays_one_token(self, text: str) -> bool:
        tokens = self._tokenizer.encode(f"Notes:{text * 8}", add_special_tokens=False)
        return self._backend is not None and self.pieces(tokens)[-8:] == [text] * 8


def count_in_tail(pieces: Sequence[str], characters: int) -> int:
    """Count the fewest last tokens that hold so many characters, and at least one."""
    held = enumerate(accumulate(map(len, reversed(pieces))), 1)
    return next((count for count, total in held if total >= characters), len(pieces))
