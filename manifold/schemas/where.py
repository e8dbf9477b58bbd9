"""`where`: a filter on States' metadata, as Python, HTTP and the shell write it.

Its typed form is a dict such as `{"label": "pos", "split": ["a", "b"], "score": {"gte": 0.5}}`.
Its text form is a list of terms such as `label=pos` and `score>=0.5`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from manifold import limits, validation
from manifold.errors import InvalidInput, TooLarge
from manifold.schemas import metadata
from manifold.schemas.filters import EXPERIMENTS_HELP
from manifold.schemas.metadata import Value

_OPERATORS = {">": "gt", ">=": "gte", "<": "lt", "<=": "lte"}
_TERM = re.compile(r"([^=<>]*)([=<>]*)(.*)", re.DOTALL)
_LONGEST_TERM_WRITTEN = 200


class Condition(NamedTuple):
    """What one key's value must be. A State that lacks the key never fits."""

    key: str
    choices: list[tuple[Value, ...]] | None
    """If given, it must equal one of these. Each has every type that it may be read as."""
    bounds: list[tuple[str, Value]]
    """It must also be within each of these, such as `("gte", 0.5)`."""


def parse(where: object) -> tuple[Condition, ...]:
    """Check a caller's filter, and return the conditions that a State must all meet."""
    match _plain(where):
        case dict() as typed:
            return tuple(_typed_condition(key, wanted) for key, wanted in typed.items())
        case terms:
            return _text_conditions(terms or [])


def split_term(term: str) -> tuple[str, str, str]:
    """Split a term, which may be unfinished, into its key, its sign and the text of its value."""
    _, key, sign, text, *_ = map(str.strip, _TERM.split(term, maxsplit=1))
    return key, sign, text


def write_term(key: str, sign: str, value: Value) -> str | None:
    """Write the term that `parse` reads as this comparison, if there is one short enough for a URL.

    There is none for a key that holds a sign, which only the typed form can name.
    """
    text = metadata.as_text(value)
    for term in (f"{key}{sign}{text}", f'{key}{sign}"{text}"'):
        with suppress(InvalidInput):
            (read,) = parse(term)
            found = read.choices[0][0] if read.choices else read.bounds[0][1]
            if read.key == key and metadata.same(found, value):
                return term if len(term) <= _LONGEST_TERM_WRITTEN else None
    return None


def _plain(where: object) -> dict[str, Any] | list[str] | None:
    """Convert a filter to what JSON carries. A single term may be the typed form, in JSON."""
    if where is None:
        return None
    if isinstance(where, Mapping):
        _require_few(len(where), limits.CONDITIONS, "keys")
        return {
            validation.label(key, "A key in `where`"): _plain_test(key, wanted)
            for key, wanted in where.items()
        }
    terms = [where] if isinstance(where, str) else where
    if not isinstance(terms, list | tuple) or not all(isinstance(term, str) for term in terms):
        raise InvalidInput(
            f"`where` must be a dict such as {{'label': 'pos'}}, not {validation.quoted(where)}."
        )
    _require_few(len(terms), limits.CHOICES, "terms")
    terms = [validation.text(term, "A filter", limits.TEXT_LENGTH) for term in terms]
    if not any(term.lstrip().startswith("{") for term in terms):
        return terms
    try:
        (term,) = terms
        return _plain(from_json(term))
    except ValueError:
        raise InvalidInput(
            'A filter in JSON must be one whole object, such as {"label": "pos"}, and stand alone.'
        ) from None


def _plain_test(key: str, wanted: Any) -> Any:
    if isinstance(wanted, Mapping):
        if not wanted or wanted.keys() - _OPERATORS.values():
            raise InvalidInput(
                f"The range for {validation.quoted(key)} takes gt, gte, lt and lte, as in "
                f"{{'gte': 0.5}}, not {validation.quoted(list(wanted))}. To allow several values, "
                "give a list."
            )
        return {operator: _value(key, bound) for operator, bound in wanted.items()}
    is_one = isinstance(wanted, str | bytes) or getattr(wanted, "ndim", 1) == 0
    if is_one or not isinstance(wanted, Iterable):
        return _value(key, wanted)
    values = metadata.column_values(wanted)
    _require_few(len(values), limits.CHOICES, "values for one key")
    return [_value(key, each) for each in values]


def _value(key: str, given: object) -> Value:
    if (value := metadata.value_of(given, key)) is None:
        raise InvalidInput(
            f"The filter on {validation.quoted(key)} has {validation.quoted(given)}, which no "
            "State's value equals. Give text, a number or a boolean, or leave the key out."
        )
    return value


def _typed_condition(key: str, wanted: Any) -> Condition:
    if isinstance(wanted, dict):
        return Condition(key, None, list(wanted.items()))
    values = wanted if isinstance(wanted, list) else [wanted]
    return Condition(key, [(value,) for value in values], [])


def _text_conditions(terms: list[str]) -> tuple[Condition, ...]:
    """Read terms, where `label=1` means the number or the text, and a repeated key means either."""
    choices: dict[str, list[tuple[Value, ...]]] = {}
    bounds: dict[str, list[tuple[str, Value]]] = {}
    for term in terms:
        key, sign, text = split_term(term)
        if not key or key.endswith("!") or sign not in ("=", *_OPERATORS):
            raise InvalidInput(
                f"{validation.quoted(term)} is not a filter. Write KEY=VALUE, or a bound with >, "
                ">=, < or <=, as in 'score>=0.5'. Put a value that begins with =, < or > in double "
                "quotes."
            )
        value = metadata.parse_value(text)
        bounds.setdefault(key, [])
        if sign == "=":
            choices.setdefault(key, []).append(
                (value,) if isinstance(value, str) else (value, text)
            )
        else:
            bounds[key].append((_OPERATORS[sign], value))
    _require_few(len(bounds), limits.CONDITIONS, "keys")
    return tuple(Condition(key, choices.get(key), own) for key, own in bounds.items())


def _require_few(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise TooLarge(f"The filter has {count:,} {what}; the limit is {limit:,}. Give fewer.")


Where = Annotated[
    Mapping[str, Any] | Sequence[str] | None,
    BeforeValidator(_plain),
    Field(
        description='Only States whose metadata fits: {"label": "pos", "split": ["a", "b"], '
        '"score": {"gte": 0.5}}, or terms such as label=pos and score>=0.5.'
    ),
]
"""The type of every `where` argument, in Python and over HTTP.

A range may be of numbers, or of text such as dates. In a term, `fold=1` matches the number and the
text, and `fold="1"` only the text. The first filter on a key reads all its values, and later ones
only those that have changed.
"""

WithExperiments = Annotated[bool, Field(description=EXPERIMENTS_HELP)]
