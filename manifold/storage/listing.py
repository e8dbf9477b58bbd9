"""Listing States: a page at a time in order of arrival, or by a part of their names."""

from manifold.schemas import checks, limits, names
from manifold.schemas.documents import StatePage
from manifold.schemas.errors import Conflict, InvalidInput, NotFound
from manifold.schemas.states import State
from manifold.schemas.words import Site
from manifold.storage import refs
from manifold.storage.storage import Storage


def page(
    storage: Storage,
    model: str | None,
    layer: int | None,
    site: Site | None,
    named_only: bool,
    after: str | None,
    limit: int,
) -> StatePage:
    limit = checks.whole_number(limit, "The page size", 1, limits.PAGE)
    layer = None if layer is None else checks.layer_number(layer)
    site = None if site is None else checks.one_of(site, Site, "site")
    if after is not None and not (after.isascii() and after.isdigit() and len(after) < 19):
        raise InvalidInput(f"{checks.quoted(after)} is not a cursor. Pass a page's `next`.")
    with storage.read():
        wanted = None if model is None else storage.models.get(model).key, layer, site
        spaces = None if wanted == (None, None, None) else storage.models.space_keys_at(*wanted)
        states, last, total = storage.states.page(spaces, named_only, int(after or 0), limit)
    return StatePage(states=states, total=total, next=None if last is None else str(last))


def called(storage: Storage, text: str, limit: int) -> list[State]:
    """What the text may mean as a ref, and then the States whose names hold it."""
    limit = checks.whole_number(limit, "The limit", 1, limits.NAMES_FOUND)
    text = checks.text(text, "The text").strip()
    with storage.read():
        found = _meant(storage, text, limit) if text else []
        if key := names.name_key(text):
            found += storage.states.with_name_holding(key, limit)
    return list({state.id: state for state in found}.values())[:limit]


def _meant(storage: Storage, text: str, limit: int) -> list[State]:
    try:
        state = refs.lookup(storage, text)
    except Conflict as several:
        return storage.states.by_ids(several.candidates[:limit])
    except NotFound:
        return []
    return [state] if state else []
