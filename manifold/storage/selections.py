"""From what a user typed for many States to those States."""

import re
from collections.abc import Sequence
from typing import cast, get_args

from manifold.schemas import checks, limits
from manifold.schemas.errors import NotFound, TooLarge
from manifold.schemas.states import State
from manifold.schemas.words import SelectBy
from manifold.storage import refs
from manifold.storage.storage import Storage

# No name holds a slash, so a pattern cannot be taken for one.
_PATTERN = re.compile(rf"({'|'.join(get_args(SelectBy))})/(.+?)(?:@(-?[0-9]{{1,6}}))?", re.DOTALL)


def select(storage: Storage, terms: Sequence[str]) -> list[State]:
    """Each term is a ref, or a pattern such as `conversation/happy*@12`. A State comes once."""
    found: dict[str, State] = {}
    with storage.read():
        for term in terms:
            found |= {state.id: state for state in _meant_by(storage, term)}
            if len(found) > limits.SELECTED:
                raise TooLarge(f"That is over {limits.SELECTED:,} States. Select fewer at a time.")
    return list(found.values())


def _meant_by(storage: Storage, term: str) -> list[State]:
    match = _PATTERN.fullmatch(term)
    if match is None or storage.states.by_request(term):
        return [refs.resolve(storage, term)]
    field, pattern, layer = cast(SelectBy, match[1]), match[2], int(match[3]) if match[3] else None
    if field == "model" and (model := storage.models.find(pattern)):
        pattern = model.name
    if found := storage.states.matching(field, pattern, layer, limits.SELECTED + 1):
        return found
    raise NotFound(
        f"No State fits {checks.quoted(term)}. `manifold show` gives a State's {field} and layer, "
        "and * stands for any text."
    )
