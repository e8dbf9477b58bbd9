"""Option values that several commands share."""

import re

import typer

_NUMBERS = re.compile(r"\s*-?\d{1,10}\s*(,\s*-?\d{1,10}\s*)*")


def numbers(text: str) -> list[int] | None:
    return [int(number) for number in text.split(",")] if _NUMBERS.fullmatch(text) else None


def rows(text: str) -> list[int] | slice:
    if ends := re.fullmatch(r"(-?\d{1,10})?:(-?\d{1,10})?", text):
        return slice(*(int(end) if end else None for end in ends.groups()))
    if (listed := numbers(text)) is None:
        raise typer.BadParameter("--rows takes numbers such as 0,2, or a range such as -10:.")
    return listed
