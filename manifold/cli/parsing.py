"""Option values that several commands share."""

import re
from collections.abc import Iterable
from itertools import groupby

import typer

_NUMBERS = re.compile(r"\s*-?\d{1,10}\s*(,\s*-?\d{1,10}\s*)*")


def numbers(text: str) -> list[int] | None:
    return [int(number) for number in text.split(",")] if _NUMBERS.fullmatch(text) else None


def spans(layers: Iterable[int]) -> str:
    """Such as `-1 to 4, 12`."""
    steps = groupby(enumerate(sorted(set(layers))), lambda pair: pair[1] - pair[0])
    runs = [[layer for _, layer in run] for _, run in steps]
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def rows(text: str) -> list[int] | slice:
    if ends := re.fullmatch(r"(-?\d{1,10})?:(-?\d{1,10})?", text):
        return slice(*(int(end) if end else None for end in ends.groups()))
    if (listed := numbers(text)) is None:
        raise typer.BadParameter("--rows takes numbers such as 0,2, or a range such as -10:.")
    return listed
