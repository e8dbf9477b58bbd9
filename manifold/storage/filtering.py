"""Find the States that a `where` keeps, and refuse one that could never keep any.

Call these inside a catalog read. Given a `viewer`, an error reads as if the store held only what
that caller may use.
"""

import difflib
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import islice

import numpy as np

from manifold import validation
from manifold.errors import InvalidInput, NotFound
from manifold.schemas import metadata
from manifold.schemas.scopes import Viewer
from manifold.schemas.tensors import Array
from manifold.schemas.where import Condition
from manifold.storage import scopes
from manifold.storage.catalog.label_columns import KINDS, Column
from manifold.storage.catalog.models import SpaceRow
from manifold.storage.storage import Storage

_KEYS_SHOWN = 8
_STATES_PER_CHECK = 256
_VALUES_SEARCHED_FOR_TYPOS = 1_000


def seqs(
    storage: Storage,
    conditions: Sequence[Condition],
    spaces: Sequence[int] | None = None,
    viewer: Viewer | None = None,
) -> Array | None:
    """Return the sorted seqs that meet every condition, or None if there is no condition.

    `spaces` are the keys of the spaces to look in, by default all.
    """
    if not conditions:
        return None
    rows, found = storage.models.space_rows(spaces), []
    for condition in conditions:
        kept = [
            column.seqs[column.meets(condition, column.ranks)]
            for column in columns(storage, condition, rows, viewer)
        ]
        found.append(np.sort(np.concatenate([np.zeros(0, np.int64), *kept])))
    return reduce(lambda a, b: a[np.isin(a, b)], found)


def columns(
    storage: Storage, condition: Condition, spaces: Sequence[SpaceRow], viewer: Viewer | None = None
) -> list[Column]:
    """Return each space's column for a condition's key.

    Raises:
        NotFound: None of these spaces' States has the key, or its one value is misspelt.
        InvalidInput: The condition has a value of a type that the key never has there.
    """
    key = condition.key
    found = [storage.label_columns.get(key, space) for space in spaces]
    if not (kinds := list(_kinds(storage, found, viewer))):
        if viewer or any(space.size for space in spaces):
            raise _unknown_key(storage, key, spaces, viewer)
        return found
    for readings in [*(condition.choices or ()), *((bound,) for _, bound in condition.bounds)]:
        if not any(KINDS[type(value)] in kinds for value in readings):
            example = {"booleans": "True", "numbers": "1", "text": '"1"'}[kinds[0]]
            raise InvalidInput(
                f"The values of {validation.quoted(key)} are {' and '.join(kinds)}, so "
                f"{validation.quoted(readings[0])} can never match. Give a value of that type, "
                f"such as {example}."
            )
    if viewer is None and condition.choices and len(condition.choices) == 1:
        _refuse_misspelt(key, condition.choices[0][0], found)
    return found


def _refuse_misspelt(key: str, text: metadata.Value, found: Sequence[Column]) -> None:
    """Refuse a text that no State has, if it is one of the values in another case, or a list."""
    if not isinstance(text, str) or any(column.has(text) for column in found):
        return
    parts = [part.strip() for part in text.split(",")]
    if len(parts) > 1 and all(any(column.has(part) for column in found) for part in parts):
        suggestions, hint = parts, "For any of several, give a list, or repeat --where."
    else:
        values = {v for column in found for v in column.values["text"][:_VALUES_SEARCHED_FOR_TYPOS]}
        suggestions = sorted(v for v in values if v.strip().casefold() == text.strip().casefold())
        hint = f"Did you mean {' or '.join(map(validation.quoted, suggestions))}?"
    if suggestions:
        raise NotFound(
            f"None of these States has {validation.quoted(text)} for {validation.quoted(key)}. "
            f"{hint}",
            suggestions,
        )


def _kinds(storage: Storage, found: Sequence[Column], viewer: Viewer | None) -> Iterator[str]:
    """Yield the kinds of value that a caller can see in these columns."""
    for kind in dict.fromkeys(KINDS.values()):
        spans = [(column, span) for column in found if (span := column.spans[kind])]
        holders = (c.seqs[(c.ranks >= span.start) & (c.ranks < span.stop)] for c, span in spans)
        if spans and (viewer is None or any(_sees_any(storage, own, viewer) for own in holders)):
            yield kind


def _sees_any(storage: Storage, holders: Array, viewer: Viewer) -> bool:
    for start in range(0, len(holders), _STATES_PER_CHECK):
        some = holders[start : start + _STATES_PER_CHECK].tolist()
        for seq in storage.states.perhaps_visible(some, viewer):
            if scopes.visible(storage, storage.states.by_seqs([seq]), viewer):
                return True
    return False


def _unknown_key(
    storage: Storage, key: str, spaces: Sequence[SpaceRow], viewer: Viewer | None
) -> NotFound:
    def is_seen(other: str) -> bool:
        own = (storage.label_columns.get(other, space) for space in spaces)
        return viewer is None or any(_sees_any(storage, column.seqs, viewer) for column in own)

    def seen(keys: Sequence[str], count: int) -> list[str]:
        return list(islice(filter(is_seen, keys), count))

    known = storage.labels.keys(space.key for space in spaces)
    alike = [each for each in known if each.casefold() in (key.casefold(), f"file.{key}")]
    is_other_case = bool(seen(alike, 1))
    alike += difflib.get_close_matches(key, known, n=len(known) + 1)
    suggestions: list[str] = []
    if key in ("layer", "site", "policy") and not is_other_case:
        hint = f"A State's {key} is no label. Select it with a pattern such as model/*@12,last."
    elif suggestions := seen(list(dict.fromkeys(alike)), 3):
        hint = f"Did you mean {' or '.join(map(validation.quoted, suggestions))}?"
    elif suggestions := seen([k for k in known if not metadata.is_reserved(k)], _KEYS_SHOWN):
        hint = f"The keys include {', '.join(map(validation.quoted, suggestions))}."
    else:
        hint = "`manifold annotate` gives States keys."
    return NotFound(
        f"None of these States has the metadata key {validation.quoted(key)}. {hint}", suggestions
    )
