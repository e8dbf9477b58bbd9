"""Read and edit the metadata and the text of States, in bulk and without their tensors."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
from pydantic_core import from_json, to_json

from manifold.schemas import metadata
from manifold.schemas.exchanges import REASONING
from manifold.schemas.metadata import Labels, Metadata, Value
from manifold.schemas.tensors import Array
from manifold.storage.catalog import edit_log
from manifold.storage.catalog.database import EACH, Database, each
from manifold.storage.catalog.inspection import damaged_error
from manifold.storage.catalog.turns import IS_BOUND, OWN_TURN

TEXT_OF_VALUE = "iif(j.type IN ('true', 'false'), j.type, j.value)"
"""SQL for how an entry of `json_each(metadata) j` reads, since SQLite gives `true` as 1."""

_DETAILS = "states CROSS JOIN details USING (seq)"
# The last turn that the State's rows stand for. A capture of the prompt saw no sampled reply.
_TURN_TEXT = (
    f"(SELECT t.text FROM bindings b CROSS JOIN turns t ON {IS_BOUND} WHERE b.state = s.id "
    f"AND t.key <= {OWN_TURN} AND t.text != '' AND t.speaker != '{REASONING}' "
    "AND (t.sampling IS NULL OR (SELECT json_extract(metadata, '$.span') FROM details "
    "WHERE seq = s.seq) IS NOT 'prompt') ORDER BY b.turn, t.key DESC LIMIT 1)"
)


class StateLabels:
    """The States' metadata, which is in `details`, and the text that they were added with."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def of(self, ids: Iterable[str]) -> dict[str, Labels]:
        """Return the text and the metadata of those of these States that exist."""
        with self._db.transaction():
            found = self.metadata(ids)
            texts = self.texts(found)
        return {id: Labels(text=texts.get(id), metadata=own) for id, own in found.items()}

    def metadata(self, ids: Iterable[str]) -> dict[str, Metadata]:
        rows = self._db.all(f"SELECT id, metadata FROM {_DETAILS} WHERE id IN {EACH}", each(ids))
        return {state_id: from_json(stored) for state_id, stored in rows}

    def texts(self, ids: Iterable[str], *, added_only: bool = False) -> dict[str, str]:
        """Return the text that each State was added with, or else that of its own turn."""
        rows = self._db.all(
            "SELECT s.id, coalesce((SELECT text FROM texts WHERE seq = s.seq), "
            f"{'NULL' if added_only else _TURN_TEXT}) FROM states s WHERE s.id IN {EACH}",
            each(ids),
        )
        return {state_id: text for state_id, text in rows if text is not None}

    def values(self, key: str, seqs: Array) -> dict[int, Value]:
        """Return one key's values by seq, for those of these States that exist and have it."""
        # Every row is checked, since damage to the key's name must not pass for its absence.
        rows = self._db.all(
            "SELECT s.seq, (SELECT iif(instr(metadata, ?), metadata, '') FROM details "
            "WHERE seq = s.seq) FROM json_each(?) CROSS JOIN main.states s ON s.seq = value",
            *(f"{to_json(key).decode()}:", each(seqs.tolist())),
        )
        for seq in (seq for seq, stored in rows if stored is None):
            raise damaged_error(f"Row {seq} of details is missing.")
        # SQLite may read a float one bit off, so Python parses.
        values = ((seq, from_json(stored).get(key)) for seq, stored in rows if stored)
        return {seq: value for seq, value in values if value is not None}

    def checksums(self, space: int, after: int = 0) -> tuple[Array, Array]:
        """Return a space's seqs past `after`, in order, and the checksums of their details."""
        # One value crosses into Python many times faster than a row for each State.
        ((listed, joined),) = self._db.all(
            "SELECT group_concat(seq), group_concat(hex(ifnull(checksum, zeroblob(8))), '') "
            "FROM main.states s INDEXED BY states_by_space LEFT JOIN checksums c "
            "ON c.source = 'details' AND c.key = +seq WHERE space = ? AND seq > ?",
            *(space, after),
        )
        seqs = np.fromstring(listed or "", np.int64, sep=",")
        order = np.argsort(seqs, kind="stable")
        found = np.frombuffer(bytes.fromhex(joined or ""), "<u8").reshape(seqs.shape)
        return seqs[order], found[order]

    def keys(self, spaces: Iterable[int] | None = None, after: int = 0) -> list[str]:
        """List every key in use past a seq, by reading the metadata. It is for hints, unchecked."""
        return self._db.column(
            "SELECT DISTINCT j.key FROM main.states CROSS JOIN main.details USING (seq), "
            "json_each(iif(json_valid(metadata), metadata, '{}')) j WHERE seq > ? "
            f"AND {'1' if spaces is None else f'space IN {EACH}'} ORDER BY 1",
            after,
            *([] if spaces is None else [each(spaces)]),
        )

    def update(self, changes: Mapping[str, Mapping[str, Value | None]]) -> int:
        """Set keys of these States, or with None remove them. Returns how many States changed."""
        edited, places = [], []
        sql = f"SELECT id, seq, space, metadata FROM {_DETAILS} WHERE id IN {EACH}"
        for state_id, seq, space, stored in self._db.all(sql, each(changes)):
            merged = metadata.present(from_json(stored) | dict(changes[state_id]))
            if (new := to_json(merged).decode()) != stored:
                metadata.require_small({k: merged[k] for k in merged.keys() - metadata.RESERVED})
                edited.append((new, seq))
                places.append((space, seq))
        self._db.run_many("UPDATE details SET metadata = ? WHERE seq = ?", edited)
        edit_log.record(self._db, "renames", places)
        return len(edited)

    def mark_annotated(self, ids: Iterable[str], keys: Iterable[str]) -> None:
        """Record that the user set or removed these keys of these States."""
        self._db.run(
            "INSERT OR IGNORE INTO annotations SELECT seq, k.value FROM states, json_each(?) k "
            f"WHERE states.id IN {EACH}",
            *(each(keys), each(ids)),
        )

    def annotated(self, ids: Iterable[str]) -> defaultdict[str, set[str]]:
        """Return the keys that the user has set or removed, by State."""
        found: defaultdict[str, set[str]] = defaultdict(set)
        sql = f"SELECT id, key FROM states CROSS JOIN annotations USING (seq) WHERE id IN {EACH}"
        for state_id, key in self._db.all(sql, each(ids)):
            found[state_id].add(key)
        return found

    def add_texts(self, texts: Mapping[str, str]) -> None:
        """Give stored States, which have none, a text."""
        sql = "INSERT INTO texts SELECT seq, ?2 FROM states WHERE id = ?1"
        self._db.run_many(sql, texts.items())

    def remove_texts(self, ids: Iterable[str]) -> None:
        """Take from these States the text that they were added with."""
        seqs = f"SELECT seq FROM states WHERE id IN {EACH}"
        self._db.run(f"DELETE FROM texts WHERE seq IN ({seqs})", each(ids))

    def texts_after(self, after: int, limit: int) -> list[tuple[int, str]]:
        """Return (seq, text) for up to `limit` added texts past a seq."""
        sql = "SELECT seq, text FROM texts WHERE seq > ? ORDER BY seq LIMIT ?"
        return self._db.all(sql, after, limit)

    def text_seq_sum(self, up_to: int) -> int:
        """Sum the seqs of the added texts up to one. It changes when any comes or goes."""
        return int(self._db.value("SELECT total(seq) FROM main.texts WHERE seq <= ?", up_to))
