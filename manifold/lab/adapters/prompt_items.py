"""Read the prompts and passages that users give, and build the plain and the teacher's prompt."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from manifold import limits, validation
from manifold.codecs import prompts
from manifold.engines.protocol import Prompt
from manifold.errors import InvalidInput, TooLarge
from manifold.ingest import sources
from manifold.lab.adapters.records import PromptItem
from manifold.lab.pairs import fold_text
from manifold.schemas.base import validated

File = str | os.PathLike[str] | bytes
"""A file's path, or its contents."""
PromptItems = File | Iterable[str | Mapping[str, Any]]
"""A file of JSON Lines or with a prompt a line, or a list of such records or prompts."""
Passages = File | Iterable[str]
"""A file with a passage a line, or a list of passages."""


def read_items(given: PromptItems) -> dict[str, PromptItem]:
    """Parse prompt items. Each one's key is its place for messages, such as "a.jsonl, line 3"."""
    items = {}
    for location, record in _read_records(given, may_be_json=True):
        with errors_at(location):
            items[location] = _parse_item({"prompt": record} if isinstance(record, str) else record)
    return items


def read_passages(given: Passages) -> dict[str, str]:
    """Return passages by their locations. A file's blank lines are skipped."""
    return {
        location: validation.text(passage, location, limits.TEXT_LENGTH)
        for location, passage in _read_records(given, may_be_json=False)
    }


@contextmanager
def errors_at(location: str) -> Iterator[None]:
    """Put a location before the message of any InvalidInput."""
    try:
        yield
    except InvalidInput as error:
        raise type(error)(f"{location}: {error}") from None


def plain_prompt(item: PromptItem, *, chat: bool) -> Prompt:
    """Return an item's prompt without any context. With `chat`, text becomes a user's message."""
    if chat and isinstance(item.prompt, str):
        return [{"role": "user", "content": item.prompt}]
    return item.prompt


def with_context(prompt: Prompt, context: Prompt | None) -> Prompt:
    """Build the teacher's prompt.

    A text context goes right before a text prompt, and in a chat it joins the system message.
    A context of messages goes after the system message.
    """
    if not context:
        raise InvalidInput("It has no `context` for the teacher. Give one here, or one for all.")
    if isinstance(prompt, str):
        if not isinstance(context, str):
            raise InvalidInput("Its context is messages, and its prompt text. Make it a chat.")
        return context + prompt
    system = [prompt[0]] if prompt[0].get("role") == "system" else []
    rest = prompt[len(system) :]
    if not isinstance(context, str):
        return [*system, *context, *rest]
    if not all(isinstance(each.get("content"), str) for each in system):
        raise InvalidInput("Its system message is not plain text, so no context can join it.")
    joined = "\n".join([*(each["content"] for each in system), context])
    return [{"role": "system", "content": joined}, *rest]


def group_label(item: PromptItem, prompt: Prompt, seen: dict[str, str]) -> str:
    """Return the label of an item's group: its `group`, or else its prompt.

    Labels that differ only in case or spacing take the first one's spelling, which `seen` keeps.
    """
    if item.group:
        return seen.setdefault(f"group {fold_text(item.group)}", f"group {item.group}")
    return seen.setdefault(f"prompt {fold_prompt(prompt)}", f"prompt {prompt}")


def fold_prompt(prompt: object) -> str:
    """Return a prompt's words, the same in any case or spacing, and as text or as a chat."""
    parts = prompt if isinstance(prompt, list) else [prompt]
    return fold_text(" ".join(str(p.get("content") if isinstance(p, dict) else p) for p in parts))


def _read_records(given: PromptItems, *, may_be_json: bool) -> list[tuple[str, Any]]:
    """Return (location, record) for each line of a file, or each element of a list."""
    if isinstance(given, str | os.PathLike | bytes):
        name = "The file" if isinstance(given, bytes) else os.fspath(given)
        with errors_at(name):
            data = sources.read_bytes(given)
            lines = prompts.records(data, name) if may_be_json else prompts.lines(data)
            found = [(f"{name}, line {line}", record) for line, record in lines]
        # One line can hold a whole array of records.
        if len({location for location, _ in found}) < len(found):
            found = [(f"{name}, item {n}", record) for n, (_, record) in enumerate(found, 1)]
    elif isinstance(given, Iterable) and not isinstance(given, Mapping):
        name, found = "The list", [(f"Item {n}", each) for n, each in enumerate(given, 1)]
    else:
        raise InvalidInput(f"{validation.quoted(given)} is no file and no list. Give one.")
    if not found:
        raise InvalidInput(f"{name} is empty. Give some text.")
    if len(found) > limits.ITEMS:
        raise TooLarge(f"{name} has over {limits.ITEMS:,} items. Use fewer.")
    return found


def _parse_item(record: object) -> PromptItem:
    if not isinstance(record, Mapping):
        raise InvalidInput(
            f"{validation.quoted(record)} is no prompt. Give text, or keys and values."
        )
    if unknown := [key for key in record if key not in PromptItem.model_fields]:
        known = ", ".join(PromptItem.model_fields)
        raise InvalidInput(f"{validation.quoted(unknown[0])} means nothing here. Use: {known}.")
    return validated(PromptItem, **record)
