"""Read a store's propositions, and import corrected ones or another extractor's from JSON Lines."""

from collections import defaultdict

from manifold import limits, validation
from manifold.codecs.text import decode, json_records
from manifold.errors import InvalidInput
from manifold.propositions import indexing, terms
from manifold.schemas.base import validated
from manifold.schemas.states import Ref
from manifold.schemas.turns import StoredProposition
from manifold.schemas.views import BoundTurn, BoundTurns
from manifold.storage import Storage, conversations, refs
from manifold.storage.catalog.turns import TurnRow

_IMPORT_DEFAULTS = {"negated": False, "extractor": "imported", "extractor_version": ""}


def list_propositions(storage: Storage, conversation: str | None) -> list[StoredProposition]:
    """Return the propositions of one conversation, or of all, each with its turn and States."""
    indexing.index_pending(storage)
    found: list[StoredProposition] = []
    with storage.read():
        for name in storage.turns.conversations() if conversation is None else [conversation]:
            turns = conversations.rows(storage, name)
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
    indexing.index_pending(storage)
    with storage.read():
        keys = sorted(storage.turns.bound_to([refs.resolve(storage, ref).id]))
        rows = storage.turns.by_keys(keys[-limits.TURNS_SHOWN :])
        found = storage.text_index.propositions({row.key: row.text for row in rows})
    return BoundTurns(
        turns=[BoundTurn(turn=row.record(), propositions=found[row.key]) for row in rows],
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
            indexing.index_turn(storage, turn.key, turn.text, propositions)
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
    own = [" ".join(phrase) for key in found.keys for phrase in terms.lemma_phrases(key)]
    return turn, found.model_copy(update={"span": span, "keys": own or terms.keys_of(found.text)})
