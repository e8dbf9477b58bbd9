"""The texts that users give: prompts with their targets and contexts, and unrelated passages."""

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
from manifold.lab.readings import folded
from manifold.schemas.base import validated

File = str | os.PathLike[str] | bytes
Items = File | Iterable[str | Mapping[str, Any]]
"""A file of JSON Lines or with a prompt a line, or a list of such records or prompts."""


def read_items(given: Items) -> dict[str, PromptItem]:
    """Each under the words that tell where it stands."""
    found = {}
    for where, record in _records(given, may_be_json=True):
        with at(where):
            found[where] = _item({"prompt": record} if isinstance(record, str) else record)
    return found


def read_passages(given: File | Iterable[str]) -> dict[str, str]:
    """Of a file, each line that is not blank."""
    records = _records(given, may_be_json=False)
    return {where: validation.text(each, where, limits.TEXT_LENGTH) for where, each in records}


@contextmanager
def at(where: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise type(error)(f"{where}: {error}") from None


def plain(item: PromptItem, chat: bool) -> Prompt:
    is_said = chat and isinstance(item.prompt, str)
    return [{"role": "user", "content": item.prompt}] if is_said else item.prompt


def taught(prompt: Prompt, context: Prompt | None) -> Prompt:
    """Text goes right before text. In a chat it joins the system message, which messages follow."""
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


def group_of(item: PromptItem, prompt: Prompt, known: dict[str, str]) -> str:
    """Those that differ only in case or spacing take the first one's label, which `known` keeps."""
    if item.group:
        return known.setdefault(f"group {folded(item.group)}", f"group {item.group}")
    return known.setdefault(f"prompt {words_of(prompt)}", f"prompt {prompt}")


def words_of(prompt: object) -> str:
    """The same for a text in any case or spacing, and for a chat that says only that."""
    parts = prompt if isinstance(prompt, list) else [prompt]
    return folded(" ".join(str(p.get("content") if isinstance(p, dict) else p) for p in parts))


def _records(given: Items, *, may_be_json: bool) -> list[tuple[str, Any]]:
    if isinstance(given, str | os.PathLike | bytes):
        name = "The file" if isinstance(given, bytes) else os.fspath(given)
        with at(name):
            data = sources.read_bytes(given)
            lines = prompts.records(data, name) if may_be_json else prompts.lines(data)
            found = [(f"{name}, line {line}", record) for line, record in lines]
        # One line can hold a whole array of records.
        if len({where for where, _ in found}) < len(found):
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


def _item(record: object) -> PromptItem:
    if not isinstance(record, Mapping):
        raise InvalidInput(
            f"{validation.quoted(record)} is no prompt. Give text, or keys and values."
        )
    if unknown := [key for key in record if key not in PromptItem.model_fields]:
        raise InvalidInput(
            f"{validation.quoted(unknown[0])} means nothing here. Use: {', '.join(PromptItem.model_fields)}."
        )
    return validated(PromptItem, **record)
