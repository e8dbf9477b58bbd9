"""Stored propositions out as JSON Lines, and in again: corrected, or from another extractor."""

from collections import defaultdict

from manifold.codecs import text
from manifold.propositions import indexing, keys
from manifold.schemas import checks
from manifold.schemas.errors import InvalidInput
from manifold.schemas.propositions import StoredProposition
from manifold.schemas.records import validated
from manifold.storage import Storage, conversations
from manifold.storage.catalog.turns import TurnRow

_UNLESS_GIVEN = {"negated": False, "extractor": "imported", "extractor_version": ""}


def stored(storage: Storage, conversation: str | None) -> list[StoredProposition]:
    indexing.catch_up(storage)
    found: list[StoredProposition] = []
    with storage.read():
        for name in storage.turns.conversations() if conversation is None else [conversation]:
            turns = conversations.rows(storage, name)
            by_turn = storage.texts.propositions({turn.key: turn.text for turn in turns})
            states = storage.turns.states_of(by_turn)
            for turn in turns:
                ids = [state_id for _, state_id in states[turn.key]]
                place = {"conversation": name, "position": turn.position + 1, "states": ids}
                rows = (proposition.model_dump() | place for proposition in by_turn[turn.key])
                found += map(StoredProposition.model_validate, rows)
    return found


def load(storage: Storage, data: bytes) -> int:
    """Replace the propositions of each turn that the file names: all of them, or none."""
    by_turn: defaultdict[TurnRow, list[StoredProposition]] = defaultdict(list)
    with storage.write():
        for line, record in text.json_records(text.decode(data)):
            try:
                turn, proposition = _read(storage, record)
            except InvalidInput as error:
                raise InvalidInput(f"Line {line}: {error}") from None
            by_turn[turn].append(proposition)
        for turn, propositions in by_turn.items():
            indexing.put(storage, turn.key, turn.text, propositions)
            storage.texts.mark_imported(turn.key)
    return sum(map(len, by_turn.values()))


def _read(storage: Storage, record: object) -> tuple[TurnRow, StoredProposition]:
    if not isinstance(record, dict):
        raise InvalidInput(f"A proposition is a JSON object, not {checks.quoted(record)}.")
    given = {key.strip().lower(): value for key, value in record.items() if value is not None}
    found = validated(StoredProposition, **{"keys": [], "span": (0, 0), **_UNLESS_GIVEN, **given})
    turn = storage.turns.at(found.conversation, found.position - 1)
    if turn is None:
        raise InvalidInput(
            f"The store has no turn {found.position} of {checks.quoted(found.conversation)}. "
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
    own = [" ".join(phrase) for key in found.keys for phrase in keys.lemma_phrases(key)]
    return turn, found.model_copy(update={"span": span, "keys": own or keys.keys_of(found.text)})
