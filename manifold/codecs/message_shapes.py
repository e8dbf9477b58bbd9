"""Other libraries' messages, given the `role` and `content` of an OpenAI chat message."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from manifold.schemas.exchanges import ASSISTANT

_LANGCHAIN_ROLES = {"human": "user", "ai": ASSISTANT, "system": "system", "tool": "tool"}
_LANGCHAIN_ROLES |= {"function": "function"}


def as_chat(messages: Sequence[Any]) -> list[Any]:
    """Convert ShareGPT's, Gemini's and LangChain's messages, and the Responses API's items.

    Anything else is returned as it is.
    """
    converted = [_as_message(each) if isinstance(each, Mapping) else each for each in messages]
    return from_items(converted) if any(map(_item_role, converted)) else converted


def is_message(record: object) -> bool:
    (message,) = as_chat([record])
    return isinstance(message, Mapping) and "role" in message


def from_items(items: Sequence[Any]) -> list[Any]:
    """Convert Responses API items. One reply's reasoning, text and calls become one message."""
    wrapped = [
        {"role": role, "content": [item]} if (role := _item_role(item)) else item for item in items
    ]
    messages: list[Any] = []
    for is_reply, group in groupby(wrapped, _is_reply):
        run = list(group)
        if is_reply and len(run) > 1:
            run = [run[-1] | {"content": [each.get("content") for each in run]}]
        messages += run
    return messages


def _is_reply(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") == ASSISTANT


def _item_role(item: object) -> str | None:
    """Return who made a Responses API item that is not a message."""
    kind = item.get("type") if isinstance(item, Mapping) and "role" not in item else None
    if not isinstance(kind, str):
        return None
    if kind.endswith(("_output", "_response")):
        return "tool"
    is_models = kind.endswith(("_call", "_request", "_tools"))
    return ASSISTANT if is_models or kind in ("reasoning", "item_reference", "compaction") else None


def _as_message(given: Mapping[str, Any]) -> Mapping[str, Any]:
    if "role" in given and "content" in given:
        return given
    message = dict(given) if "role" in given else _from_langchain(given)
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
    if given.keys() == {"parts"} and isinstance(given["parts"], list):  # Gemini's default.
        message["role"] = "user"
    for key in ("value", "parts"):
        if "role" in message and "content" not in message and key in message:
            message["content"] = message.pop(key)
    return message


def _from_langchain(given: Mapping[str, Any]) -> dict[str, Any]:
    """Unwrap what `messages_to_dict`, `dumpd` or `model_dump` makes of a LangChain message."""
    kind, path = given.get("type"), given.get("id")
    if kind == "constructor" and isinstance(path, list) and path:
        kind = path[-1]
    role = _LANGCHAIN_ROLES.get(str(kind).lower().partition("message")[0])
    fields = given.get("data") or given.get("kwargs") or given
    if role is None or not isinstance(fields, Mapping) or "content" not in fields:
        return dict(given)
    extra = fields.get("additional_kwargs")
    own = {k: v for k, v in fields.items() if v and k not in ("type", "additional_kwargs")}
    return {"content": "", **(extra if isinstance(extra, Mapping) else {}), **own, "role": role}
