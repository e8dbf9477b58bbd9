"""Validate State names, and normalise names, request ids and model strings for matching."""

import re
import unicodedata
from collections.abc import Iterable

from manifold import limits, validation
from manifold.errors import InvalidInput

ID_PREFIX = re.compile(r"[0-9a-fA-F]{8,32}")
FULL_ID = re.compile(r"[0-9a-f]{32}")

_DASHES = str.maketrans(dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-"))
# A hyphen is a minus sign where it opens a number and does not join two words.
_MINUS = re.compile(r"(?<![^\W_])-(?=\.?\d)")
_SEPARATORS = re.compile(r"[\s_-]+")
_JOINERS = "\u200c\u200d"  # Persian spelling and emoji need them.

_COMPLETION_ID = re.compile(r"(chat)?cmpl-[0-9a-f]{16,}(-[0-9a-f]+)*")
_ENGINE_SUFFIX = re.compile(r"(?<=.)-[0-9a-f]{8}$")
_CHOICE_PREFIX = re.compile(r"^\d+_(?=(chat)?cmpl-)")
_PROMPT_NUMBER = re.compile(r"^(cmpl-.+)-\d+$")

_HOST_PATH = re.compile(r"[/\\~]|\.{1,2}[/\\]|[A-Za-z]:[/\\]|(.*[/\\]){2}|(.*[/\\])?models--")


def name_key(name: str) -> str:
    """Normalise a name, so that spellings that differ in case, form or separators are equal."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    signed = _MINUS.sub("\u2212", folded.translate(_DASHES))
    return _SEPARATORS.sub(" ", signed).strip()


def valid_name(value: object) -> str:
    """Return a name as it will be stored, or raise `InvalidInput` to say why it cannot be one."""
    name = validation.text(value, "A name", limits.NAME_LENGTH).strip()
    key = name_key(name)
    if not all(_is_printable(character) for character in name):
        problem = "it holds a character that does not print"
    elif not any(character.isalnum() for character in key):
        problem = "it has no letter or digit"
    elif "/" in key or "@" in key:
        problem = "'/' and '@' have a meaning in refs"
    elif ID_PREFIX.fullmatch(key) or is_completion_id(name):
        problem = "it looks like an id"
    else:
        return name
    raise InvalidInput(f"{name!r} cannot be a name: {problem}. Choose another.")


def _is_printable(character: str) -> bool:
    # "Cn" admits characters that are newer than this Python's Unicode tables.
    return (
        character.isprintable()
        or character in _JOINERS
        or unicodedata.category(character) in ("Zs", "Cn")
    )


def is_completion_id(text: str) -> bool:
    """Return whether `text` has the shape of an id that an OpenAI-style server makes up."""
    return _COMPLETION_ID.fullmatch(text) is not None


def completion_id(request_id: str) -> str:
    """Return the id that the client saw, without what vLLM adds to it for the deposit."""
    bare = _CHOICE_PREFIX.sub("", _ENGINE_SUFFIX.sub("", request_id))
    return _PROMPT_NUMBER.sub(r"\1", bare) if bare.startswith("cmpl-") else bare


def request_id_forms(request_id: str) -> set[str]:
    """Return the ids that may name a request: its own, that less its suffix, and the client's."""
    return {request_id, _ENGINE_SUFFIX.sub("", request_id), completion_id(request_id)}


def matching_requests(spelling: str, request_ids: Iterable[str]) -> set[str]:
    """Return the request with exactly this id, or else all that have it among their forms."""
    known = set(request_ids)
    return (
        {spelling} if spelling in known else {r for r in known if spelling in request_id_forms(r)}
    )


def model_string(value: object) -> str:
    """Validate a model's name or path, and strip outer space and any closing slash."""
    model = validation.label(value, "The model").strip()
    return model.rstrip("/\\") or model


def is_host_path(model: str) -> bool:
    """Return whether a model string is a path on some machine, rather than a hub name."""
    return _HOST_PATH.match(model) is not None


def short_model_name(model: str) -> str:
    """Shorten a host path to `org/name`. Any other model string is returned as it is."""
    if not is_host_path(model):
        return model
    parts = [part for part in re.split(r"[/\\]", model) if part not in ("", ".", "..", "~")]
    for depth, part in enumerate(parts):
        if part.startswith("models--"):
            # A folder inside a snapshot is a model of its own, often a quantisation.
            return "/".join(part.split("--", 2)[1:] + parts[depth + 3 :])
    return "/".join(parts[-2:]) or model
