"""OpenAI's Responses API: a request as chat messages, and a response as a reply of one choice."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from manifold.codecs import message_shapes
from manifold.codecs.replies import ReplyAccumulator, typed_field

_CLOSING_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_TEXT_DELTAS = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "refusal",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "thinking",
}
_CALL_DELTAS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")


def request_messages(request: dict[str, Any]) -> list[Any]:
    """Return a request's `instructions` and `input` as chat messages."""
    instructions = request.get("instructions")
    opening = [{"role": "system", "content": instructions}] if instructions else []
    return opening + message_shapes.from_items(input_items(request))


def input_items(request: dict[str, Any]) -> list[Any]:
    """Return a request's `input` as a list of items."""
    given = request.get("input")
    return given if isinstance(given, list) else [{"role": "user", "content": given}]


def to_items(messages: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """Write chat messages as input items, in which tool calls and results stand alone."""
    for message in messages:
        content, calls = message["content"], message.get("tool_calls", ())
        if call_id := message.get("tool_call_id"):
            yield {"type": "function_call_output", "call_id": call_id, "output": content}
        elif content or not calls:
            yield {"role": message["role"], "content": content}
        for call in calls:
            yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def history_warning(request: dict[str, Any]) -> str | None:
    """Say so if a request's history is one that only the engine knows."""
    given = request.get("input")
    items = [each for each in given if isinstance(each, dict)] if isinstance(given, list) else []
    if request.get("conversation"):
        held = "its `conversation`"
    elif any(item.get("type") == "item_reference" for item in items):
        held = "what its `item_reference` items stand for"
    else:
        return None
    return (
        f"Only the engine knows {held}, so this request continues no recorded exchange. Send "
        "`previous_response_id`, or the history itself."
    )


def previous_id(request: dict[str, Any]) -> str | None:
    """Return the id under which the engine holds the request's history, if it does."""
    held = request.get("previous_response_id") or request.get("conversation")
    held = held.get("id") if isinstance(held, dict) else held
    return str(held) if held else None


class ResponseAccumulator(ReplyAccumulator):
    """A response, from one document or from a stream's events.

    The closing event repeats the whole output, so the deltas count only in a stream that is cut.
    """

    def _feed(self, document: Any) -> None:
        kind = typed_field(document, "type", str)
        if response := document.get("response") if kind else document:
            self.has_ended = kind in _CLOSING_EVENTS
            self._feed_response(response)
        elif kind in _TEXT_DELTAS:
            self.choices[0].feed({"delta": {_TEXT_DELTAS[kind]: document.get("delta")}})
        elif kind in _CALL_DELTAS:
            self._feed_call(document, None, {"arguments": document.get("delta")})
        elif kind == "response.output_item.added" and document.get("item", {}).get("call_id"):
            item = document["item"]
            self._feed_call(document, item["call_id"], {"name": item.get("name")})

    def _feed_call(self, event: dict[str, Any], call_id: object, function: dict[str, Any]) -> None:
        delta = {"index": event.get("output_index"), "id": call_id, "function": function}
        self.choices[0].calls.feed(delta)

    def _feed_response(self, response: dict[str, Any]) -> None:
        self._take_id(response)
        if usage := response.get("usage"):
            self.completion_tokens = typed_field(usage, "output_tokens", int)
        output = typed_field(response, "output", list) or []
        parts = [item.get("content") if "role" in item else item for item in output]
        message = {"content": parts} if parts else None
        self.choices[0].feed({"message": message, "finish_reason": _finish_reason(response)})


def _finish_reason(response: dict[str, Any]) -> object:
    """Say why a response ended, in the words of a chat completion."""
    if response.get("status") == "incomplete":
        reason = (response.get("incomplete_details") or {}).get("reason")
        return "length" if reason in (None, "max_output_tokens") else reason
    if response.get("status") != "completed":
        return None
    calls = any(item.get("type") == "function_call" for item in response.get("output") or [])
    return "tool_calls" if calls else "stop"
