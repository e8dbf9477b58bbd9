"""A reply as it grows: its tokens, its text, and whether it has ended."""

from collections.abc import Sequence
from typing import Any

_HALF_A_CHARACTER = "\ufffd"


class Reply:
    def __init__(
        self,
        tokenizer: Any,
        prompt_ids: list[int],
        *,
        end_ids: frozenset[int],
        stop: Sequence[str],
        min_tokens: int,
        max_tokens: int,
    ) -> None:
        self.token_ids: list[int] = []
        self.text = ""
        self.finish_reason: str | None = None
        self._tokenizer = tokenizer
        self._end_ids = end_ids
        self._stop = stop
        self._min_tokens = min_tokens
        self._max_tokens = max_tokens
        # How a token is spelt can depend on those before it, as with a leading space.
        self._context = prompt_ids
        self._unspelt: list[int] = []
        self._released = 0

    def add(self, token: int) -> None:
        if self._max_tokens == 0:
            self.finish("length")
            return
        self.token_ids.append(token)
        if token in self._end_ids:
            self.finish("stop")
            return
        self._unspelt.append(token)
        if len(self.token_ids) == self._max_tokens:
            self.finish("length")
        else:
            self._spell()

    def finish(self, reason: str) -> None:
        self.finish_reason = reason
        self._spell()

    def release(self) -> str:
        """The new text that can no longer turn out to be part of a stop string."""
        start, end = self._released, len(self.text)
        if self.finish_reason is None:
            doubtful = (
                at
                for at in range(start, end)
                if any(stop.startswith(self.text[at:]) for stop in self._stop)
            )
            end = next(doubtful, end)
        self._released = end
        return self.text[start:end]

    def _spell(self) -> None:
        """Move whole characters into the text, and end it at the first stop string."""
        piece = self._decode(self._context + self._unspelt)[len(self._decode(self._context)) :]
        if not piece or (piece.endswith(_HALF_A_CHARACTER) and self.finish_reason is None):
            return
        self._context, self._unspelt = self._unspelt, []
        known = len(self.text)
        self.text += piece
        if len(self.token_ids) >= self._min_tokens:
            starts = [self.text.find(stop, max(0, known - len(stop) + 1)) for stop in self._stop]
            if found := [start for start in starts if start >= 0]:
                self.text, self.finish_reason = self.text[: min(found)], "stop"

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text
