"""Read the tool calls in a reply, and begin one where the caller demands it."""

import json
import os
import secrets
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

from manifold import validation
from manifold.codecs import chat, tool_markup
from manifold.engines.protocol import ChatOptions, Completion
from manifold.engines.torch import chat_template
from manifold.errors import Incompatible, InvalidInput

Events = Generator[str | Completion, None, None]


@dataclass(frozen=True, slots=True)
class ToolUse:
    """The tools that a job's replies may call."""

    options: ChatOptions
    tokenizer: Any
    required: list[str]
    """The names of which a reply must call one, or none if it may do without."""

    @classmethod
    def of(cls, options: ChatOptions | None, tokenizer: Any) -> Self | None:
        """Check the choice of tools, and return None if there is none to call."""
        options = options or ChatOptions()
        names = [tool["function"]["name"] for tool in options.tools]
        match options.tool_choice:
            case "auto" if names:
                return cls(options, tokenizer, [])
            case "auto" | "none":
                return None
            case "required" if names:
                return cls(options, tokenizer, names)
            case {"function": {"name": name}} if name in names:
                return cls(options, tokenizer, [name])
        raise InvalidInput(
            f"tool_choice is {validation.quoted(options.tool_choice)}, and the tools are "
            f"{validation.quoted(names)}. Use auto or none, or require a function that is listed."
        )

    def opening(self) -> str:
        """Return the text that a reply must begin with: what every call that it may make does."""
        if not self.required:
            return ""
        question = {"role": "user", "content": "?"}
        prompt = chat_template.render([question], self.tokenizer, self.options)
        examples = [
            chat_template.render([question, call], self.tokenizer, self.options, is_open=False)
            for name in (min(self.required), max(self.required))
            for call in (_calling(name, {}), _calling(name, {"key": 0}))
        ]
        shared = os.path.commonprefix(examples)  # noqa: RUF071 - texts, not paths
        if not shared.startswith(prompt) or shared == prompt:
            raise Incompatible(
                "The model's chat template does not show how a reply begins a tool call, so one "
                "cannot be required. Set tool_choice to auto."
            )
        return shared.removeprefix(prompt)

    def take_calls(self, done: Completion) -> None:
        """Move the calls in a completion's text to its `tool_calls`."""
        words, calls = self._read_by_template(done)
        if not calls:
            words, calls = tool_markup.read_calls(done.text, self.options.tools)
        calls = calls if self.options.parallel_tool_calls else calls[:1]
        done.text, done.tool_calls = words, list(map(_call_object, calls))
        if calls and done.finish_reason == "stop":
            done.finish_reason = "tool_calls"

    def without_calls(self, events: Events) -> Events:
        """Pass a stream on, but hold back whatever may turn out to be part of a call."""
        text, sent = "", 0
        with closing(events):
            for event in events:
                if isinstance(event, Completion):
                    ready = event.text
                else:
                    text += event
                    ready = "" if self._has_template else tool_markup.certain_words(text)
                if len(ready) > sent:
                    yield ready[sent:]
                    sent = len(ready)
                if isinstance(event, Completion):
                    yield event

    @property
    def _has_template(self) -> bool:
        """Whether the tokenizer describes the model's replies, as recent ones can."""
        return bool(getattr(self.tokenizer, "response_template", None))

    def _read_by_template(self, done: Completion) -> tuple[str, list[tool_markup.Call]]:
        if not self._has_template or not done.token_ids:
            return "", []
        try:
            message = self.tokenizer.parse_response(
                done.token_ids, prefix=done.prompt_token_ids, tools=list(self.options.tools)
            )
        except ValueError:  # The call is malformed or cut short, so it stays text.
            return "", []
        listed = message.get("tool_calls") or []
        calls = [tool_markup.as_call(each.get("function", each)) for each in listed]
        if calls and all(calls):
            done.reasoning = message.get("reasoning_content") or message.get("thinking")
            return message.get("content") or "", list(filter(None, calls))
        return "", []


def _calling(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    call = _call_object(tool_markup.Call(name, arguments)) | {"id": "000000000"}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _call_object(call: tool_markup.Call) -> dict[str, Any]:
    arguments = chat.escape_surrogates(json.dumps(call.arguments, ensure_ascii=False))
    # Mistral's templates take an id back only if it is nine letters or digits.
    call_id = secrets.token_hex(5)[:9]
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }
