"""Tools in a model's own text: the `<tool_call>` form of Hermes and Qwen, written and read."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from manifold.codecs import json_text

Message = dict[str, Any]
Tools = Sequence[Mapping[str, Any]]

_OPENING = "<tool_call>"
_CLOSING = re.compile(r"\s*(?:</tool_call>|\Z)")
_CALL_START = re.compile(r"<tool_call>\s*")
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_INSTRUCTIONS = """You can call these tools:
<tools>
{}
</tools>
To call one, write:
<tool_call>
{{"name": <its name>, "arguments": <a JSON object>}}
</tool_call>

"""


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]


def with_instructions(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """Describe the tools in the first message, which every template shows, whatever its role."""
    first, *later = messages
    listed = "\n".join(_json(tool) for tool in tools)
    return [first | {"content": _INSTRUCTIONS.format(listed) + first["content"]}, *later]


def with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """Write each tool call into its message, and each run of results as a message of the user's."""
    written = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = [f"<tool_response>\n{each['content']}\n</tool_response>" for each in group]
            written.append({"role": "user", "content": "\n".join(results)})
        else:
            written += map(_with_calls_as_text, group)
    return written


def read_calls(text: str, tools: Tools) -> tuple[str, list[Call]]:
    """Split a reply into its words and its calls. A call that is malformed stays among the words.

    A call is JSON or `<function=...>` in `<tool_call>` tags, or else, as Llama 3 writes it, a reply
    that is nothing but the JSON of a call to one of `tools`.
    """
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    if (call := as_call(json_text.parse(text))) and call.name in functions:
        return "", [call]
    words, calls, taken, at = "", [], 0, _end_of_thinking(text)
    while opening := _CALL_START.search(text, at):
        call, at = _read_call(text, opening.end(), functions)
        if call and (closing := _CLOSING.match(text, at)):
            calls.append(call)
            words += text[taken : opening.start()]
            taken = at = closing.end()
    return ((words + text[taken:]).rstrip(), calls) if calls else (text, [])


def as_call(value: object) -> Call | None:
    """Return the call that a JSON value stands for, if it is one."""
    if not isinstance(value, Mapping):
        return None
    name, arguments = value.get("name"), value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json_text.parse(arguments)
    is_call = isinstance(name, str) and name.isprintable() and isinstance(arguments, Mapping)
    return Call(str(name), arguments) if is_call and name else None


def certain_words(text: str) -> str:
    """Return the start of an unfinished reply that `read_calls` is sure to leave as words."""
    if text.lstrip().startswith("{"):
        return ""
    words = text.partition(_OPENING)[0]
    start, bracket, rest = words.rpartition("<")
    return (start if bracket and _OPENING.startswith(bracket + rest) else words).rstrip()


def _with_calls_as_text(message: Message) -> Message:
    if not (calls := message.get("tool_calls")):
        return message
    functions = [
        call.get("function", call) if isinstance(call, Mapping) else call for call in calls
    ]
    shown = [dict(call._asdict()) if (call := as_call(each)) else each for each in functions]
    parts = [message["content"], *(f"{_OPENING}\n{_json(each)}\n</tool_call>" for each in shown)]
    return {"role": message["role"], "content": "\n".join(filter(None, parts))}


def _end_of_thinking(text: str) -> int:
    """Return where the reasoning ends, since a call that the model only considers is none."""
    if (end := text.find("</think>")) >= 0:
        return end
    return len(text) if text.lstrip().startswith("<think>") else 0


def _read_call(text: str, start: int, functions: Mapping[str, Any]) -> tuple[Call | None, int]:
    if function := _FUNCTION.match(text, start):
        schema = functions.get(function[1])
        arguments = {
            name: _typed(value, schema, name) for name, value in _PARAMETER.findall(function[2])
        }
        return as_call({"name": function[1], "arguments": arguments}), function.end()
    try:
        value, end = json_text.DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start
    return as_call(value), end


def _typed(text: str, function: Any, name: str) -> object:
    """Read an argument that was written as bare text, by the type that its tool declares."""
    try:
        declared = function["parameters"]["properties"][name]
    except (KeyError, TypeError):
        return text
    kinds = [declared, *(declared.get("anyOf") or ())] if isinstance(declared, Mapping) else []
    if any("string" in str(kind.get("type")) for kind in kinds if isinstance(kind, Mapping)):
        return text
    value = json_text.parse(text.lower() if text in ("True", "False") else text)
    return text if value is json_text.NOT_JSON else value


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
