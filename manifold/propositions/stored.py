"""A store's propositions: extract and index them, read them, and import them from JSON Lines.

Extraction always follows the commit that stored a turn, and runs outside the write lock, so it can
neither delay nor fail a capture. Whatever is left in the queue waits for the next call.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

from manifold import limits, validation
from manifold.codecs.text import decode, json_records
from manifold.errors import InvalidInput, ManifoldError
from manifold.propositions import extractor, terms
from manifold.schemas.base import validated
from manifold.schemas.responses import BoundTurn, BoundTurns
from manifold.schemas.states import Ref
from manifold.schemas.turns import Proposition, StoredProposition
from manifold.storage import Storage, browse, refs
from manifold.storage.catalog.turns import TurnRow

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
    while True:
        with storage.read():
            pending = storage.text_index.pending(after, _TURNS_PER_COMMIT)
            kept = storage.text_index.propositions(
                {turn: text for turn, text, imported in pending if imported}
            )
        if not pending:
            return done
        done += _index_batch(storage, pending, kept)
        after = pending[-1][0]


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


def _index_turn(
    storage: Storage, turn: int, text: str, propositions: Sequence[Proposition]
) -> None:
    """Replace one turn's propositions and index entry. Call it inside a write."""
    storage.text_index.put(turn, propositions, *terms.index_entry(text, propositions))


def _index_batch(
    storage: Storage, pending: list[tuple[int, str, bool]], kept: Mapping[int, list[Proposition]]
) -> int:
    """Extract and index queued turns. `kept` has the propositions of those that were imported."""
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
            # A turn that was erased meanwhile is queued again, and is not the one that was read.
            for turn, _, _ in sorted({*pending} & {*storage.text_index.still_pending(entries)}):
                storage.text_index.put(turn, *entries[turn])
    return len(entries)


_IMPORT_DEFAULTS = {"negated": False, "extractor": "imported", "extractor_version": ""}


def list_propositions(storage: Storage, conversation: str | None) -> list[StoredProposition]:
    """Return the propositions of one conversation, or of all, each with its turn and States."""
    index_pending(storage)
    found: list[StoredProposition] = []
    with storage.read():
        for name in storage.turns.conversations() if conversation is None else [conversation]:
            turns = browse.conversation_rows(storage, name)
            by_turn = storage.text_index.propositions({turn.key: turn.text for turn in turns})
            states = storage.turns.states_of(by_turn)
            for turn in turns:
                ids = [state_id for _, state_id in states[turn.key]]
                place = {"conversation": name, "position": turn.position + 1, "states": ids}
                rows = (proposition.model_dump() | place for proposition in by_turn[turn.key])
                found += map(StoredProposition.model_validate, rows)
    return found


def turns_of_state(storage: Storage, ref: Ref) -> BoundTurns:
    """Return the latest turns that are bound to a State, with their propositions."""
    index_pending(storage)
    with storage.read():
        keys = sorted(storage.turns.bound_to([refs.resolve(storage, ref).id]))
        rows = storage.turns.by_keys(keys[-limits.TURNS_SHOWN :])
        found = storage.text_index.propositions({row.key: row.text for row in rows})
        erased = storage.erasures.among(row.key for row in rows)
    return BoundTurns(
        turns=[
            BoundTurn(turn=row.record(), propositions=found[row.key], erased=row.key in erased)
            for row in rows
        ],
        omitted=len(keys) - len(rows),
    )


def import_propositions(storage: Storage, data: bytes) -> int:
    """Replace the propositions of each turn that the file names, and return how many it held.

    It is one transaction, so a bad line changes nothing.
    """
    by_turn: defaultdict[TurnRow, list[StoredProposition]] = defaultdict(list)
    with storage.write():
        for line, record in json_records(decode(data)):
            try:
                turn, proposition = _parse_record(storage, record)
            except InvalidInput as error:
                raise InvalidInput(f"Line {line}: {error}") from None
            by_turn[turn].append(proposition)
        for turn, propositions in by_turn.items():
            _index_turn(storage, turn.key, turn.text, propositions)
            storage.text_index.mark_imported(turn.key)
    return sum(map(len, by_turn.values()))


def _parse_record(storage: Storage, record: object) -> tuple[TurnRow, StoredProposition]:
    """Check one imported record against its turn, and fill in its span and keys."""
    if not isinstance(record, dict):
        raise InvalidInput(f"A proposition is a JSON object, not {validation.quoted(record)}.")
    given = {key.strip().lower(): value for key, value in record.items() if value is not None}
    found = validated(
        StoredProposition, **{"keys": [], "span": (0, 0), **_IMPORT_DEFAULTS, **given}
    )
    turn = storage.turns.at(found.conversation, found.position - 1)
    if turn is None:
        raise InvalidInput(
            f"The store has no turn {found.position} of {validation.quoted(found.conversation)}. "
            "Ingest its transcript first; positions count from 1."
        )
    start = found.span[0] if "span" in given else turn.text.find(found.text)
    span = found.span if "span" in given else (start, start + len(found.text))
    if (
        not (found.text and 0 <= start < span[1] <= len(turn.text))
        or turn.text[slice(*span)] != found.text
    ):
        raise InvalidInput(
            f"Its text is not in turn {found.position} of {found.conversation!r} at that span. "
            "A proposition is verbatim; leave `span` out to have it found."
        )
    # Keys go through the same analysis as a query, or nothing could ever match them.
    extracted = set(terms.keys_of(extractor.plain_sentence(found.text)))
    own = [k for key in found.keys for k in ([key] if key in extracted else terms.given_keys(key))]
    return turn, found.model_copy(update={"span": span, "keys": own or terms.keys_of(found.text)})
