"""What a name may be, and how names, request ids and model strings are matched."""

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
    """The form in which two spellings of one name are equal."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    signed = _MINUS.sub("\u2212", folded.translate(_DASHES))
    return _SEPARATORS.sub(" ", signed).strip()


def valid_name(value: object) -> str:
    """The name as it will be stored, or the reason that it cannot be one."""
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
    """Whether `text` has the shape of an id that an OpenAI-style server makes up."""
    return _COMPLETION_ID.fullmatch(text) is not None


def completion_id(request_id: str) -> str:
    """The id that the client saw, without what vLLM adds to it for the deposit."""
    bare = _CHOICE_PREFIX.sub("", _ENGINE_SUFFIX.sub("", request_id))
    return _PROMPT_NUMBER.sub(r"\1", bare) if bare.startswith("cmpl-") else bare


def request_id_forms(request_id: str) -> set[str]:
    """What a caller may know a request by: its id, that without the suffix, its completion id."""
    return {request_id, _ENGINE_SUFFIX.sub("", request_id), completion_id(request_id)}


def matching_requests(spelling: str, request_ids: Iterable[str]) -> set[str]:
    """The request with this very id; failing that, all that can be spelt so."""
    known = set(request_ids)
    return (
        {spelling} if spelling in known else {r for r in known if spelling in request_id_forms(r)}
    )


def model_string(value: object) -> str:
    """A model's name or path as it is compared: without outer space or a closing slash."""
    model = validation.label(value, "The model").strip()
    return model.rstrip("/\\") or model


def is_host_path(model: str) -> bool:
    return _HOST_PATH.match(model) is not None


def short_model_name(model: str) -> str:
    """`org/name` for a path on some host; any other model string as it is."""
    if not is_host_path(model):
        return model
    parts = [part for part in re.split(r"[/\\]", model) if part not in ("", ".", "..", "~")]
    for depth, part in enumerate(parts):
        if part.startswith("models--"):
            # A folder inside a snapshot is a model of its own, often a quantisation.
            return "/".join(part.split("--", 2)[1:] + parts[depth + 3 :])
    return "/".join(parts[-2:]) or model
