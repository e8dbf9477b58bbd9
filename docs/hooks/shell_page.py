"""Describe every command and option, from the same objects that print `--help`."""

import re
from collections.abc import Iterator
from typing import Any

import typer.main

from docs.hooks.text import prose, table
from manifold.cli import SECTIONS, app

_ON_EVERY_COMMAND = ("store", "as_json")


def generate() -> Iterator[str]:
    root = typer.main.get_command(app)
    yield "## Global options"
    yield _options(root.params, root.context_class(root))
    for title, names in SECTIONS.items():
        yield f"## {title}"
        for name in names:
            yield from _describe(root.commands[name], f"manifold {name}")


def _describe(command: Any, name: str) -> Iterator[str]:
    yield f"### {name}"
    yield prose(command.help)
    if hasattr(command, "commands"):
        for word, each in command.commands.items():
            yield from _describe(each, f"{name} {word}")
        return
    context = command.context_class(command)
    yield f"```text\n{name} {' '.join(command.collect_usage_pieces(context))}\n```"
    yield _options([each for each in command.params if each.name not in _ON_EVERY_COMMAND], context)


def _options(parameters: list[Any], context: Any) -> str:
    rows = []
    for each in sorted(parameters, key=lambda each: each.param_type_name):
        if record := each.get_help_record(context):
            usage, meaning = record
            meaning = re.sub(
                r"  \[(.*)\]$", lambda end: f" {end[1][0].upper()}{end[1][1:]}.", meaning
            )
            # A long list of choices reads better as a sentence than in the first column.
            if choices := re.search(r"<(.*\|.*)>", usage):
                usage = usage.replace(choices[1], "choice")
                meaning += f" The choices are `{choices[1].replace('|', '`, `')}`."
            rows.append((f"`{usage}`", prose(meaning)))
    return table(("Argument or option", "Meaning"), rows)
