"""Tabulate the constants in `manifold/limits.py`, under the comments that divide that file."""

import inspect
import re
from collections.abc import Iterator

from docs.hooks.text import prose, table
from manifold import limits


def generate() -> Iterator[str]:
    _, *parts = re.split(r"^# (.+)\.$", inspect.getsource(limits), flags=re.MULTILINE)
    for title, source in zip(parts[::2], parts[1::2], strict=True):
        found = re.findall(r'^(\w+) = .*\n"""([^"]+)"""', source, re.MULTILINE)
        yield f"## {title}"
        yield table(
            ("What is limited", "Limit", "Name"),
            [(prose(meaning), _amount(name), f"`{name}`") for name, meaning in found],
        )


def _amount(name: str) -> str:
    value = getattr(limits, name)
    if name.endswith("_BYTES"):
        for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
            if value % size == 0:
                return f"{value // size}&nbsp;{unit}"
    return f"{value:,}"
