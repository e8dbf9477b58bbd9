"""The engine's alias file: `{"aliases": {"<name>": "<deposit file name>"}}`."""

import re

from manifold import validation
from manifold.codecs import text
from manifold.errors import InvalidInput

_ALIASES_KEY = re.compile(r'"aliases"\s*:\s*(\{|$)')


def looks_like(preview: str) -> bool:
    """Whether the start of a file, from `text.preview`, has an `aliases` object."""
    return _ALIASES_KEY.search(preview) is not None


def decode(data: bytes) -> dict[str, str]:
    """Return each alias with the file name of its deposit, without folders."""
    records = [record for _, record in text.json_records(text.decode(data))]
    aliases = records[0].get("aliases") if len(records) == 1 and type(records[0]) is dict else None
    if not isinstance(aliases, dict):
        raise InvalidInput(
            'An alias file is one object, {"aliases": {"<name>": "<deposit file name>"}}. '
            "If the engine was rewriting it, ingest it again."
        )
    return {
        name: re.split(r"[/\\]", validation.label(file, f"The file of {validation.quoted(name)}"))[
            -1
        ]
        for name, file in aliases.items()
    }
