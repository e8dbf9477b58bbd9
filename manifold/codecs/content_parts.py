"""The parts of a message's content, sorted into words, reasoning, tool use and what is not text.

It knows the parts of OpenAI's chat and Responses APIs, Anthropic, Gemini, Bedrock, LangChain and
the AI SDK. Any other part keeps whatever words it holds.
"""

import json
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from manifold.codecs import json_text, tool_text
from manifold.schemas import hashing

Part = dict[str, Any]

_TEXT = {"text", "input_text", "output_text", "refusal"}
_REASONING = re.compile(r"(redacted_)?(reasoning|thinking|thought)([._].*)?")
_CALL = re.compile(r"(.+_)?(tool_use|tool_call)|function(_call)?|custom")
_RESULT = re.compile(r"(.+_)?(tool_result|call_output)|function_response")
_INVOCATION = re.compile(r"tool-(.+)|dynamic-tool")
_MEDIA = re.compile(
    r"inline_data|(?:input_|output_)?(image|audio|video|file|document)"
    r"(?:_url|_file|_data|_embeds|_asset_pointer)?"
)
_KEYED_PARTS = {"function_call", "function_response", "inline_data", "file_data", "tool_use"}
_KEYED_PARTS |= {"tool_result", "reasoning_content", "image", "document", "video"}

_TEXT_KEYS = ("text", "value", "refusal", "content")
_RESULT_KEYS = ("content", "output", "result", "response")
_CALL_ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "id", "name")
_MEDIA_KEYS = {"source", "data", "image_url", "input_audio", "file_data", "file_id", "file_uri"}
_MEDIA_KEYS |= {"asset_pointer"}
_REASONING_KEYS = (
    "summary",
    "thinking",
    "reasoning",
    "reasoning_content",
    "reasoning_text",
    *_TEXT_KEYS,
)
_CAPTION_KEYS = ("filename", "title", "name", "context", "caption", "alt", "transcript", "text")

_BLOB = re.compile(r"data:[^,\s]*;base64,.*|[A-Za-z0-9+/]{512,}=*", re.DOTALL)
# Clients add, change and drop these as they send a message again, and nobody said them.
_BOOKKEEPING = {"id", "index", "status", "cache_control", "cache_point", "annotations", "logprobs"}
_BOOKKEEPING |= {"signature", "thought_signature", "encrypted_content", "provider_options"}
_ENCRYPTED = "encrypted_content"
_CAPITAL = re.compile(r"(?<=[a-z])(?=[A-Z])|-")


@dataclass(slots=True)
class Content:
    """What a message holds, gathered part by part."""

    words: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    tool_use: list[str] = field(default_factory=list)
    omitted: list[str] = field(default_factory=list)
    """The kind of each part that is not text."""
    places: list[int] = field(default_factory=list)
    """How many of `words` come before each of `tool_use`."""

    def text(self) -> str:
        """Join the words, the tool calls and the results, in their order.

        Nothing marks the end of a result, so in a message without calls the words come first.
        """
        if not self.tool_use:
            return join(self.words)
        lines, start = list[str](), 0
        for place, used in zip(self.places, self.tool_use, strict=True):
            end = place if lines or tool_text.is_call(used) else len(self.words)
            # Servers and clients disagree on the blank space around a call.
            lines += [join(self.words[start:end]).strip(), used]
            start = max(start, end)
        return "\n".join(filter(None, [*lines, join(self.words[start:]).strip()]))

    def add(self, content: object) -> None:
        """Add text, a part, or a list of either."""
        if isinstance(content, str):
            self.words.append(content)
        elif isinstance(content, list | tuple):
            for each in content:
                self.add(each)
        elif isinstance(content, Mapping):
            self._add_part(content)
        elif content is not None:
            self.words.append(str(content))

    def add_reasoning(self, reasoning: object) -> None:
        """Add reasoning: text, or blocks that hold it."""
        found = list(_reasoning_texts(reasoning))
        self.reasoning += found
        if not found and _is_encrypted(reasoning):
            self.omitted.append("encrypted reasoning block")

    def add_call(self, call: object, unless_in: Container[str] = ()) -> None:
        if not isinstance(call, Mapping):
            return self.add(call)
        outer = _snake_case(call)
        inner = _first(outer, "function", "custom")
        part = outer | _snake_case(inner) if isinstance(inner, Mapping) else outer
        name = _first(part, "name", "tool_name")
        if name is None and inner is None:
            return self._add_unknown("tool_call", part)
        call_id = _first(part, "call_id", "tool_call_id", "tool_use_id", "id")
        arguments = _first(part, "arguments", "input", "args", "parameters")
        written = tool_text.write_call(call_id, name, arguments)
        return None if written in unless_in else self._add_tool_use(written)

    def add_invocation(self, invocation: object) -> None:
        """Add a call together with any result, as the AI SDK's user interface keeps them."""
        if not isinstance(invocation, Mapping):
            return self.add(invocation)
        part = _snake_case(invocation)
        self.add_call(part)
        if (result := _first(part, "output", "result", "error_text")) is not None:
            self.add_result(_first(part, *_CALL_ID_KEYS), result)
        return None

    def add_result(self, call_id: object, result: object) -> None:
        """Add a tool's result: text, content parts, or any other value. It needs no `call_id`."""
        inner = Content(reasoning=self.reasoning, omitted=self.omitted)
        if _are_parts(result):
            inner.add(result)
        elif result is not None:
            inner.add(json_text.readable(self._without_blobs(result)))
        inner.words = [json_text.readable(each) for each in inner.words]
        if call_id and not inner.tool_use:
            self._add_tool_use(tool_text.write_result(call_id, inner.text()))
        else:
            self.words.append(inner.text())

    def add_media(self, kind: str, part: Mapping[str, Any]) -> None:
        """Add a label that tells this image or file from others, and any words that go with it."""
        captions = [
            caption
            for holder in (part, *part.values())
            if isinstance(holder, Mapping)
            for key in _CAPTION_KEYS
            if isinstance(caption := holder.get(key), str)
        ]
        source = part.get("source")
        if isinstance(source, Mapping) and source.get("type") in ("text", "content"):
            return self.add([*captions, _first(source, "data", "content")])
        match = _MEDIA.fullmatch(kind)
        noun = (match[1] or "file") if match else "part"
        self.omitted.append("audio clip" if noun == "audio" else noun)
        return self.add([label(kind, {k: v for k, v in part.items() if _is_said(k, v)}), *captions])

    def _add_tool_use(self, written: str) -> None:
        self.tool_use.append(written)
        self.places.append(len(self.words))

    def _add_part(self, given: Mapping[str, Any]) -> None:
        kind, part = _kind_and_fields(given)
        if _REASONING.fullmatch(kind) or part.get("thought") is True:
            self.add_reasoning(given)
        elif _CALL.fullmatch(kind):
            self.add_call(part)
        elif _RESULT.fullmatch(kind):
            self.add_result(_first(part, *_CALL_ID_KEYS), _first(part, *_RESULT_KEYS))
        elif kind == "tool_invocation" and kind in part:
            self.add_invocation(part[kind])
        elif "tool_call_id" in part and (named := _INVOCATION.fullmatch(str(part.get("type")))):
            self.add_invocation({"tool_name": named[1]} | part)
        elif _MEDIA.fullmatch(kind):
            self.add_media(kind, part)
        elif kind in _TEXT and (text := _first(part, *_TEXT_KEYS)) is not None:
            self.add(text.get("value", text) if isinstance(text, Mapping) else text)
        else:
            self._add_unknown(kind, part)

    def _add_unknown(self, kind: str, part: Part) -> None:
        # Without a type it is plain data, in which an id or a status is part of what was said.
        said = {k: v for k, v in part.items() if k != "type" and (not kind or _is_said(k, v))}
        values = list(self._without_blobs(said).items())
        if len(values) == 1 and kind and isinstance(values[0][1], str):
            self.words.append(values[0][1])
        elif values:
            shown = json_text.canonical(dict(values))
            self.words.append(f"[{kind} {shown}]" if kind else shown)
        elif kind and kind not in _TEXT and len(part) > 1:  # A type alone only marks a place.
            self.add_media(kind, {"type": kind, "ref": part.get("id")})

    def _without_blobs(self, value: Any) -> Any:
        """Replace the encoded files inside a value with labels, and drop what is encrypted."""
        if isinstance(value, Mapping):
            self.omitted += ["encrypted block"] if value.get(_ENCRYPTED) else []
            return {str(k): self._without_blobs(v) for k, v in value.items() if k != _ENCRYPTED}
        if isinstance(value, list | tuple):
            return [self._without_blobs(each) for each in value]
        if isinstance(value, bytes) or (isinstance(value, str) and _is_blob(value)):
            self.omitted.append("file")
            return label("file", value)
        return value


def join(pieces: Iterable[str]) -> str:
    """Join texts, with a line break wherever two words would otherwise run together."""
    joined: list[str] = []
    for piece in filter(None, pieces):
        if joined and not (joined[-1][-1].isspace() or piece[0].isspace()):
            joined.append("\n")
        joined.append(piece)
    return "".join(joined)


def cited_passages(content: object) -> list[str]:
    """Return what a message's text parts quote from their sources, as Anthropic gives it."""
    found: dict[str, None] = {}
    for part in content if isinstance(content, list | tuple) else ():
        citations = part.get("citations") if isinstance(part, Mapping) else None
        for citation in citations if isinstance(citations, list) else ():
            if isinstance(citation, Mapping) and (passage := citation.get("cited_text")):
                found[f"[cited: {str(passage).strip()}]"] = None
    return list(found)


def label(kind: object, part: object) -> str:
    """Return a short label for a part, such as `[image_url 3f2a9c1e5b7d8064]`."""
    content = json.dumps(part, sort_keys=True, default=str).encode()
    return f"[{kind or 'content'} {hashing.content_hash(content)[:16]}]"


def _kind_and_fields(given: Mapping[str, Any]) -> tuple[str, Part]:
    """Return a part's type. Gemini and Bedrock give it as the key that holds the fields."""
    part = _snake_case(given)
    if isinstance(kind := part.get("type"), str):
        return _CAPITAL.sub("_", kind).lower(), part
    for key, value in part.items():
        if key in _KEYED_PARTS and isinstance(value, Mapping) and _holds_part(key, value):
            return key, _snake_case(value)
    return ("text", part) if isinstance(part.get("text"), str) else ("", dict(given))


def _snake_case(part: Mapping[str, Any]) -> Part:
    return {_CAPITAL.sub("_", str(key)).lower(): value for key, value in part.items()}


def _first(part: Mapping[str, Any], *keys: str) -> Any:
    return next((part[key] for key in keys if part.get(key) is not None), None)


def _holds_part(key: str, fields: Mapping[str, Any]) -> bool:
    return not _MEDIA.fullmatch(key) or _is_media(key, _snake_case(fields))


def _is_media(kind: str, part: Part) -> bool:
    """Return whether a part points to a file's bytes, and does not merely describe one."""
    return bool(_MEDIA.fullmatch(kind) and part.keys() & _MEDIA_KEYS)


def _is_said(key: str, value: object) -> bool:
    return value is not None and key not in _BOOKKEEPING


def _is_blob(text: str) -> bool:
    # Base64 of any length has both cases, which a long number or a DNA sequence has not.
    return bool(_BLOB.fullmatch(text)) and text != text.upper() and text != text.lower()


def _are_parts(value: object) -> bool:
    """Tell content parts from a tool's data, which may well have a `type` or a `text` too."""

    def is_part(each: object) -> bool:
        if not isinstance(each, Mapping):
            return False
        kind, part = _kind_and_fields(each)
        if kind in _TEXT:
            return len(part.keys() - _BOOKKEEPING - {"type", "citations"}) == 1
        return _is_media(kind, part) or bool(_RESULT.fullmatch(kind))

    return isinstance(value, list | tuple) and bool(value) and all(map(is_part, value))


def _reasoning_texts(value: object) -> Iterator[str]:
    if isinstance(value, str) and value:
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _reasoning_texts(each)
    elif isinstance(value, Mapping):
        yield from _reasoning_texts([*map(_snake_case(value).get, _REASONING_KEYS)])


def _is_encrypted(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_encrypted, value))
    return isinstance(value, Mapping) and bool(_first(value, "data", _ENCRYPTED))
