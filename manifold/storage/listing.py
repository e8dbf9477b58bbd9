"""Listing States, a page at a time, in order of arrival."""

from manifold.schemas import checks, limits
from manifold.schemas.documents import StatePage
from manifold.schemas.errors import InvalidInput
from manifold.storage.storage import Storage


def page(
    storage: Storage, model: str | None, named_only: bool, after: str | None, limit: int
) -> StatePage:
    limit = checks.whole_number(limit, "The page size", 1, limits.PAGE)
    if after is not None and not (after.isascii() and after.isdigit() and len(after) < 19):
        raise InvalidInput(f"{checks.quoted(after)} is not a cursor. Pass a page's `next`.")
    with storage.read():
        spaces = None if model is None else storage.models.space_keys(storage.models.get(model))
        states, last, total = storage.states.page(spaces, named_only, int(after or 0), limit)
    return StatePage(states=states, total=total, next=None if last is None else str(last))
