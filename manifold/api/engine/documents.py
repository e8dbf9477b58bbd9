"""OpenAI's replies, whole and in chunks, with vLLM's token ids."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from manifold.api.engine.bodies import Generation
from manifold.engines.protocol import Completion

Json = dict[str, Any]


class Reply(ABC):
    """The documents that answer one request."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, label: str, model: str, asked: Generation) -> None:
        self.id = f"{self.id_prefix}-{label}"
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._asked = asked

    @abstractmethod
    def whole(self, completions: Sequence[Completion]) -> Json:
        """The reply to a request that is not streamed."""

    @abstractmethod
    def chunks(self, index: int, piece: str | Completion) -> list[Json]:
        """What a stream sends for a choice's next piece of text, or for its end."""

    def usage_chunk(self, completions: Sequence[Completion]) -> Json:
        return self._chunk(usage=self._usage(completions))

    def _whole(self, choices: list[Json], completions: Sequence[Completion]) -> Json:
        usage = self._usage(completions)
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": usage}

    def _chunk(self, *choices: Json, **fields: Any) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": choices, **fields}

    def _choice(self, index: int, ended: Completion | None = None, **fields: Any) -> Json:
        choice = {"index": index, **fields, "logprobs": None, "finish_reason": None}
        if ended is not None:
            choice["finish_reason"] = ended.finish_reason
            choice["token_ids"] = ended.token_ids if self._asked.return_token_ids else None
        return choice

    def _prompt_ids(self, ended: Completion) -> Json:
        return {
            "prompt_token_ids": ended.prompt_token_ids if self._asked.return_token_ids else None
        }

    def _usage(self, completions: Sequence[Completion]) -> Json:
        # A prompt counts once, however many choices it has.
        read = sum(len(each.prompt_token_ids or ()) for each in completions[:: self._asked.n])
        written = sum(len(each.token_ids or ()) for each in completions)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


class TextReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def whole(self, completions: Sequence[Completion]) -> Json:
        choices = [
            self._choice(index, each, text=each.text, **self._prompt_ids(each))
            for index, each in enumerate(completions)
        ]
        return self._whole(choices, completions)

    def chunks(self, index: int, piece: str | Completion) -> list[Json]:
        if isinstance(piece, str):
            return [self._chunk(self._choice(index, text=piece))]
        return [self._chunk(self._choice(index, piece, text="", **self._prompt_ids(piece)))]


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    _speaking: int | None = None

    def whole(self, completions: Sequence[Completion]) -> Json:
        choices = [
            self._choice(index, each, message={"role": "assistant", "content": each.text})
            for index, each in enumerate(completions)
        ]
        return self._whole(choices, completions) | self._prompt_ids(completions[0])

    def chunks(self, index: int, piece: str | Completion) -> list[Json]:
        if isinstance(piece, str):
            chunk = self._chunk(self._choice(index, delta={"content": piece}))
        else:
            last = self._choice(index, piece, delta={"content": ""})
            chunk = self._chunk(last, **self._prompt_ids(piece))
        if index == self._speaking:
            return [chunk]
        self._speaking = index
        return [self._chunk(self._choice(index, delta={"role": "assistant", "content": ""})), chunk]
