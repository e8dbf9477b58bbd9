"""Extract and index the propositions of the turns that wait in a store's queue.

This always follows the commit that stored a turn, and extraction runs outside the write lock, so it
can neither delay nor fail a capture. Whatever is left in the queue waits for the next call.
"""

import logging
from collections.abc import Sequence

from manifold.errors import ManifoldError
from manifold.propositions import extractor, terms
from manifold.schemas.turns import Proposition
from manifold.storage import Storage

_log = logging.getLogger("manifold")
_TURNS_PER_COMMIT = 500


def _recipe() -> str:
    """Name the versions that the index depends on. A change queues every turn again."""
    keys, stems = terms.KEYS_VERSION, terms.TERMS_VERSION
    return f"{extractor.NAME} {extractor.VERSION}, keys {keys}, terms {stems}"


def index_pending(storage: Storage) -> int:
    """Index every queued turn, or all turns if the extractor has changed, and return how many."""
    state = storage.text_index.state()
    if state.recipe != _recipe() and state.last_turn:
        with storage.write():
            if storage.text_index.state().recipe != _recipe():
                storage.text_index.queue_everything(_recipe())
    elif not state.has_pending:
        return 0
    done = after = 0
    while pending := storage.text_index.pending(after, _TURNS_PER_COMMIT):
        done += _index_batch(storage, pending)
        after = pending[-1][0]
    return done


def try_index_pending(storage: Storage) -> None:
    """Like `index_pending`, but only log a failure. It is for after a write that has succeeded."""
    try:
        index_pending(storage)
    except ManifoldError as error:
        _log.warning("Indexing is put off until the next text search: %s", error)


def extract_again(storage: Storage, *, replace_imported: bool) -> int:
    """Extract every turn again and return how many. Imported propositions stay unless replaced."""
    with storage.write():
        storage.text_index.queue_everything(_recipe(), imported_too=replace_imported)
    return index_pending(storage)


def index_turn(storage: Storage, turn: int, text: str, propositions: Sequence[Proposition]) -> None:
    """Replace one turn's propositions and index entry. Call it inside a write."""
    storage.text_index.put(turn, propositions, *terms.index_entry(text, propositions))


def _index_batch(storage: Storage, pending: list[tuple[int, str, bool]]) -> int:
    kept = storage.text_index.propositions(
        {turn: text for turn, text, imported in pending if imported}
    )
    entries = {}
    for turn, text, imported in pending:
        try:
            found = kept[turn] if imported else extractor.extract_propositions(text)
        except Exception:  # One turn must not hold up the rest. It stays in the queue.
            _log.exception("No propositions could be extracted from a turn")
        else:
            entries[turn] = (found, *terms.index_entry(text, found))
    if entries:
        with storage.write():
            for turn in sorted(storage.text_index.still_pending(entries)):
                storage.text_index.put(turn, *entries[turn])
    return len(entries)
