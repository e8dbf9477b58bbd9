"""Catalog tables for States, their payload details, and the tombstones of removed ones."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pydantic_core

from manifold.errors import InvalidInput
from manifold.schemas import folding, hashing, names, tensors, uncertainty
from manifold.schemas.literals import MEMORY_TIER, SelectBy, Uncertainty
from manifold.schemas.metadata import Metadata, as_text, parse_value
from manifold.schemas.scopes import Viewer
from manifold.schemas.states import Loader, Payload, Space, State, StateDraft, short_label
from manifold.schemas.tensors import Array, Flag
from manifold.storage.catalog import edit_log
from manifold.storage.catalog.database import EACH, Database, Row, each
from manifold.storage.catalog.experiments import MARKED
from manifold.storage.catalog.inspection import damaged_error
from manifold.storage.catalog.labels import TEXT_OF_VALUE
from manifold.storage.catalog.models import ModelRow

_FIELDS = {
    "id": "s.id",
    "name": "s.name",
    "model": "m.name",
    "architecture": "m.architecture",
    "layer": "p.layer",
    "site": "p.site",
    "policy": "s.policy",
    "dtype": "s.dtype",
    "rows": "s.rows",
    "width": "m.width",
    "request_id": "s.request_id",
    "session": "s.session",
    "conversation": "(SELECT conversation FROM bindings b JOIN turns t ON t.key = b.turn "
    "WHERE b.state = s.id ORDER BY b.turn LIMIT 1)",
    "created_at": "s.created_at",
    "tier": "s.tier",
    "truncated": "s.truncated",
    "flag": "s.flag",
    "hash": "s.hash",
    "source": "s.source",
    "ancestry": "s.ancestry",
}
STATES_JOIN = (
    "states s CROSS JOIN spaces p ON p.key = s.space CROSS JOIN models m ON m.key = p.model"
)
"""Each State with its space and model. Every query of them shares this join."""
# SQLite uses the partial index `states_by_odd_source` only if a query repeats its condition.
_UNRELATED_FILE_NAME = "source IS NOT NULL AND instr(source, coalesce(request_id, '/')) = 0"
# Unchecked, so that a State whose details are damaged can still be listed, repaired or removed.
_MAY_BE_UNCERTAIN = (
    f"(instr(metadata, '\"token_step\"') OR instr(metadata, '\"{uncertainty.KEY}\"'))"
)
_UNCERTAINTY_COLUMNS = ("CAST(metadata AS BLOB)", "positions")
_UNCERTAINTY_INPUTS = [
    f"(SELECT {column} FROM main.details WHERE seq = s.seq AND {_MAY_BE_UNCERTAIN})"
    for column in _UNCERTAINTY_COLUMNS
]
_SELECT = f"SELECT {', '.join([*_FIELDS.values(), *_UNCERTAINTY_INPUTS])}"
_OWN_FIELDS = {name: sql for name, sql in _FIELDS.items() if not sql.startswith(("m.", "p."))}
_SELECT_IN_SPACE = (
    f"SELECT {', '.join([*_OWN_FIELDS.values(), *_UNCERTAINTY_COLUMNS])} FROM json_each(?) "
    "CROSS JOIN states s ON s.seq = value "
    f"LEFT JOIN main.details d ON d.seq = s.seq AND {_MAY_BE_UNCERTAIN}"
)
_PATTERN_SQL = {
    "name": "s.name_key GLOB ?",
    "model": "m.name GLOB ?",
    "session": "s.session GLOB ?",
    "source": "s.source GLOB ?",
    "conversation": "s.id IN (SELECT state FROM turns t CROSS JOIN bindings b ON b.turn = t.key "
    "WHERE t.conversation GLOB ?)",
    "experiment": "s.id IN (SELECT state FROM experiment_states WHERE ? = '*' OR design IN "
    "(SELECT design_hash FROM experiments WHERE (length(?) >= 8 AND hash GLOB ? || '*') "
    "OR fold(json_extract(plan, '$.design.title')) GLOB fold(?)))",
    "metadata": "EXISTS (SELECT 1 FROM details d, json_each(d.metadata) j "
    f"WHERE d.seq = s.seq AND j.key = ? AND ({TEXT_OF_VALUE} GLOB ? "
    f"OR (j.type != 'text' AND {TEXT_OF_VALUE} = json_extract(?, '$'))))",
}
_IN_NO_OTHER_SCOPE = (
    "NOT EXISTS (SELECT 1 FROM main.bindings b CROSS JOIN main.turns t ON t.key = b.turn "
    "CROSS JOIN main.conversations c ON c.name = t.conversation "
    "WHERE b.state = n.id AND c.scope IS NOT ?)"
)
_BEYOND_EVERY_SEQ = 2**63 - 1
_METADATA_VALUE = "(SELECT json_extract(metadata, '$.{}') FROM details WHERE seq = s.seq)"
_SOURCE_PATH_SQL = f"'/' || {_METADATA_VALUE.format('folder')} || '/' || s.source GLOB '*/' || ?"


class Pattern(NamedTuple):
    """A parsed selection pattern. In its text and its metadata's values, only `*` is special."""

    field: SelectBy
    text: str
    layer: int | None = None
    site: str | None = None
    policy: str | None = None
    metadata: tuple[str, ...] = ()
    """Each as `key=value`."""

    @property
    def asks_for_experiments(self) -> bool:
        """Whether it also matches what experiments made, as it names that and sweeps no pool."""
        is_exact = self.field in ("session", "conversation") and "*" not in self.text
        return is_exact or self.field == "experiment"


class Entry(NamedTuple):
    """A draft that is ready to store, with its seq, its space's key, its vector and its hashes."""

    seq: int
    space: int
    draft: StateDraft
    vector: Array
    flag: Flag | None
    hash: str
    checksum: int

    @classmethod
    def of(cls, seq: int, space: int, draft: StateDraft) -> "Entry":
        return cls.with_vector(seq, space, draft, *tensors.search_vector(draft.payload.tensor))

    @classmethod
    def with_vector(
        cls, seq: int, space: int, draft: StateDraft, vector: Array, flag: Flag | None
    ) -> "Entry":
        digest = hashing.content_hash(draft.payload.tensor.tobytes())
        return cls(seq, space, draft, vector, flag, digest, hashing.checksum(vector.data))

    @property
    def needs_file(self) -> bool:
        """Whether the tensor is stored as a file, because its vector cannot give it back."""
        tensor = self.draft.payload.tensor
        return not tensors.fits_in_vector(len(tensor), tensors.dtype_name(tensor.dtype))


class VectorRef(NamedTuple):
    """The seq that finds a State's vector in its table, and the checksum that it must match."""

    seq: int
    id: str
    vector_checksum: int


class Tombstone(NamedTuple):
    """What is kept of a removed State, so that ingest does not bring it back."""

    id: str
    name: str | None
    request_id: str | None
    space: int

    def __str__(self) -> str:
        return short_label(self.id, self.name)


class States:
    """The store's States. A State's `seq` is its order of arrival, and finds its Lance row."""

    def __init__(self, db: Database, load: Loader) -> None:
        self._db = db
        self._load = load

    def count(self) -> int:
        return int(self._db.value("SELECT total(size) FROM spaces"))

    def by_id(self, state_id: str) -> State | None:
        return next(iter(self._select("s.id = ?", state_id)), None)

    def by_ids(self, ids: Sequence[str]) -> list[State]:
        """Return those of these States that exist, in the order given."""
        # `IN` would sort the ids, which are random, and so jump about in every table.
        sql = f"{_SELECT} FROM json_each(?) CROSS JOIN {STATES_JOIN} WHERE s.id = value"
        return [self._state(row) for row in self._db.all(sql, each(ids))]

    def by_seqs(self, seqs: list[int]) -> list[State]:
        """Like `by_ids`, but by seq."""
        sql = f"{_SELECT} FROM json_each(?) CROSS JOIN {STATES_JOIN} WHERE s.seq = value"
        return [self._state(row) for row in self._db.all(sql, each(seqs))]

    def in_space(self, model: ModelRow, space: Space, seqs: list[int]) -> list[State]:
        """Like `by_seqs`, for a search's hits. Their model and space are not checked again."""
        shared = space._asdict()
        shared |= {"model": model.name, "architecture": model.architecture, "width": model.width}
        rows = self._db.all(_SELECT_IN_SPACE, each(seqs))
        return [self._state(row, _OWN_FIELDS, shared) for row in rows]

    def residual_seqs(self, ids: Iterable[str], model: int, layer: int | None) -> dict[str, int]:
        """Return the seqs, by id, of those that are a model's residuals, at `layer` if given.

        The rows go unchecked, as they only pick States to read.
        """
        sql = (
            "SELECT id, seq FROM main.states CROSS JOIN main.spaces ON key = space WHERE "
            f"id IN {EACH} AND model = ? AND site = 'residual' AND layer = coalesce(?, layer)"
        )
        return dict(self._db.all(sql, each(ids), model, layer))

    def by_prefix(self, prefix: str) -> list[State]:
        return self._select("s.id >= ? AND s.id < ? ORDER BY s.id LIMIT 100", prefix, f"{prefix}g")

    def by_name(self, name: str, viewer: Viewer | None = None) -> list[State]:
        """Return the States with a name, of which each scope may have one.

        A `viewer` only shortens the list, by the States of other scopes' conversations.
        """
        where = f"name_key = ? AND {_IN_NO_OTHER_SCOPE if viewer else 1}"
        seqs = f"SELECT seq FROM main.states n WHERE {where}"
        return self._select(f"s.seq IN ({seqs})", names.name_key(name), *(viewer or ()))

    def by_request(self, request: str) -> list[State]:
        """Return the States of a request id, or else of every request under a completion id."""
        found = self._select(
            "s.completion_id IN (?, ?) ORDER BY s.seq", request, names.completion_id(request)
        )
        meant = names.matching_requests(request, (state.request_id or "" for state in found))
        return [state for state in found if state.request_id in meant]

    def by_unrelated_file_name(self, file_name: str) -> list[State]:
        """Return the States that came from a file whose name does not hold their request id."""
        return self._select(
            f"source = ? AND {_UNRELATED_FILE_NAME}",
            file_name,
        )

    def in_same_sample(self, state: State) -> list[State]:
        """Return the States that share this one's file and origin, for one with no request id."""
        return self._select(
            f"source = ? AND {_UNRELATED_FILE_NAME} "
            "AND (SELECT origin FROM details WHERE seq = s.seq) = "
            "(SELECT origin FROM details JOIN states USING (seq) WHERE id = ?)",
            state.source,
            state.id,
        )

    def page(
        self,
        spaces: list[int] | None,
        named_only: bool,
        among: Array | None,
        after: int | None,
        limit: int,
        newest_first: bool,
    ) -> tuple[list[State], int | None, int]:
        """Return States in order of arrival or its reverse, the next page's cursor, and the total.

        `among`, here and below, has the seqs of the only States to return, or is None for all.
        Here they must be in order, and in `spaces`.
        """
        if among is None and not named_only:
            sizes: dict[int, int] = dict(self._db.all("SELECT key, size FROM spaces"))
            total = sum(sizes[key] for key in (sizes if spaces is None else spaces))
            onward = "seq < ? ORDER BY seq DESC" if newest_first else "seq > ? ORDER BY seq"
            seqs = self._db.column(
                # The plus keeps SQLite from sorting a whole model for each page.
                f"SELECT seq FROM main.states WHERE (? OR +space IN {EACH}) AND {onward} LIMIT ?",
                *(spaces is None, each(spaces or ())),
                (_BEYOND_EVERY_SEQ if newest_first else 0) if after is None else after,
                limit + 1,
            )
        else:
            kept = self._named(spaces, among) if named_only or among is None else among
            total = len(kept)
            if after is not None:
                kept = kept[kept < after if newest_first else kept > after]
            seqs = (kept[::-1] if newest_first else kept)[: limit + 1].tolist()
        return self.by_seqs(seqs[:limit]), seqs[limit - 1] if len(seqs) > limit else None, total

    def _named(self, spaces: list[int] | None, among: Array | None) -> Array:
        """Return the seqs of the named States, in order."""
        sql = (
            "SELECT seq FROM main.states INDEXED BY states_by_name "
            f"WHERE name_key IS NOT NULL AND (? OR +space IN {EACH})"
        )
        seqs = np.sort(np.array(self._db.column(sql, spaces is None, each(spaces or ())), np.int64))
        return seqs if among is None else seqs[np.isin(seqs, among)]

    def matching(
        self,
        pattern: Pattern,
        limit: int,
        among: Array | None = None,
        *,
        derived: bool = True,
        after: int = 0,
    ) -> list[State]:
        """Return up to `limit` States that match a pattern, in order of arrival, past a seq.

        A memory trace matches only a pattern with a name, a layer, a policy or metadata.
        """
        field, text, *qualifiers, metadata = pattern
        where = [
            f"{column} = coalesce(?, {column})" for column in ("p.layer", "p.site", "s.policy")
        ]
        values: list[object] = [*qualifiers]
        if field == "metadata":
            metadata = (text, *metadata)
        else:
            sql = _SOURCE_PATH_SQL if field == "source" and "/" in text else _PATTERN_SQL[field]
            where.append(sql)
            glob = escape_glob(names.name_key(text) if field == "name" else text)
            values += [glob] * sql.count("?")
        for key, _, value in (pair.partition("=") for pair in metadata):
            where.append(_PATTERN_SQL["metadata"])
            typed = parse_value(value)  # So that 0.50 finds 0.5, and True finds true.
            exact = json.dumps(as_text(typed) if isinstance(typed, bool) else typed)
            values += [key, escape_glob(value), exact]
        if not pattern.asks_for_experiments:
            where.append(f"s.id NOT IN {MARKED}")
        if among is not None:
            where.append(f"s.seq IN {EACH}")
            values.append(each(among.tolist()))
        elif field != "name" and pattern.layer is None and not (pattern.policy or metadata):
            where.append("s.tier IS NOT ?")
            values.append(MEMORY_TIER)
        if after:
            where.append("s.seq > ?")
            values.append(after)
        if not derived:
            where.append(f"{_METADATA_VALUE.format('recipe')} IS NULL")
        return self._select(f"{' AND '.join(where)} ORDER BY s.seq LIMIT ?", *values, limit)

    def details(self, ids: Iterable[str]) -> dict[str, tuple[str, Metadata, Array | None]]:
        """Return (origin, metadata, token ids) by id, for those that exist. No tensor is read."""
        rows = self._db.all(
            "SELECT id, origin, metadata, token_ids FROM states CROSS JOIN details USING (seq) "
            f"WHERE id IN {EACH}",
            each(ids),
        )
        return {row[0]: (row[1], json.loads(row[2]), unpack_array(row[3])) for row in rows}

    def array_readings(self, file_names: Iterable[str], hashes: Iterable[str]) -> list[Row]:
        """Return how earlier ingests read the array files with these names or content hashes.

        Each row is (file name, reading, array key, number of States).
        """
        return self._db.all(
            "SELECT source, json_extract(metadata, '$.reading') AS reading, "
            "json_extract(metadata, '$.key') AS array, count(*) "
            "FROM states INDEXED BY states_by_odd_source CROSS JOIN details USING (seq) "
            f"WHERE {_UNRELATED_FILE_NAME} "
            f"AND (source IN {EACH} OR substr(origin, length('content:') + 1, 32) IN {EACH}) "
            "AND reading NOT NULL GROUP BY source, reading, array",
            each(file_names),
            each(hashes),
        )

    def pool_of(
        self,
        space: int,
        among: Array | None = None,
        *,
        traces_only: bool = False,
        experiments: bool = False,
    ) -> list[str]:
        """Return the ids of a space's States, without those that experiments made unless asked."""
        sql = (
            "SELECT id FROM states WHERE space = ? AND (NOT ? OR policy = 'all') "
            f"AND (? OR id NOT IN {MARKED}) AND (? OR seq IN {EACH})"
        )
        listed = each([] if among is None else among.tolist())
        return self._db.column(sql, space, traces_only, experiments, among is None, listed)

    def perhaps_visible(self, seqs: Sequence[int], viewer: Viewer) -> list[int]:
        """Drop those of these States that a caller plainly may not use. `scopes` has the rule."""
        return self._db.column(
            f"SELECT seq FROM main.states n WHERE seq IN {EACH} AND {_IN_NO_OTHER_SCOPE} AND "
            "(? IS NULL OR coalesce(name, request_id) NOT NULL OR ancestry != 'unknown' "
            "OR id IN (SELECT subject FROM main.scope_marks))",
            *(each(seqs), viewer.scope, viewer.scope),
        )

    def captured_before(self, seconds: float, among: list[str] | None) -> list[tuple[str, bool]]:
        """Return the ids from before a time, by space, and whether each is named or marked."""
        return self._db.all(
            f"SELECT id, name NOT NULL OR id IN {MARKED} FROM states "
            f"WHERE created_at < ? AND (? OR id IN {EACH}) ORDER BY space, seq",
            *(seconds, among is None, each(among or ())),
        )

    def all(self) -> list[State]:
        return self._select("1 ORDER BY s.seq")

    def name_keys(self, limit: int, viewer: Viewer | None) -> list[str]:
        """Return up to `limit` names' normalised keys. A `viewer` acts as in `by_name`."""
        where = f"name_key NOT NULL AND {_IN_NO_OTHER_SCOPE if viewer else 1}"
        sql = f"SELECT DISTINCT name_key FROM states n WHERE {where} LIMIT ?"
        return self._db.column(sql, *(viewer or ()), limit)

    def with_name_containing(self, key: str, limit: int) -> list[State]:
        """Return the States whose names contain `key`, accents aside. Those that begin so lead."""
        if not (key := folding.fold(key)):
            return []
        # A key in ASCII is folded already, which saves a call into Python.
        name = "iif(length(name_key) = length(CAST(name_key AS BLOB)), name_key, fold(name_key))"
        seqs = self._db.column(
            "SELECT seq FROM main.states INDEXED BY states_by_name WHERE name_key NOT NULL "
            f"AND instr({name}, ?) ORDER BY instr({name}, ?) > 1, name_key LIMIT ?",
            *(key, key, limit),
        )
        return self.by_seqs(seqs)

    def present(self, ids: Iterable[str]) -> set[str]:
        """Return those of these ids that are stored States."""
        return set(self._db.column(f"SELECT id FROM states WHERE id IN {EACH}", each(ids)))

    def ids_in(self, spaces: list[int]) -> list[str]:
        return self._db.column(f"SELECT id FROM states WHERE space IN {EACH}", each(spaces))

    def seqs_in(self, spaces: list[int]) -> list[int]:
        """Return every seq in these spaces, or raise Damaged. A sweep deletes all the others."""
        with self._db.transaction():
            sql = f"SELECT seq FROM main.states WHERE space IN {EACH} ORDER BY +seq"
            seqs = self._db.column(sql, each(spaces))
            unindexed = self._db.column(
                f"SELECT seq FROM main.states NOT INDEXED WHERE space IN {EACH} AND EXISTS "
                "(SELECT 1 FROM checksums c WHERE c.source = 'states' AND c.key = +seq)",
                each(spaces),
            )
            sql = f"SELECT total(size) FROM spaces WHERE key IN {EACH}"
            if seqs != unindexed or len(seqs) != self._db.value(sql, each(spaces)):
                raise damaged_error("Its lists of a model's States disagree.")
        return seqs

    def seqs_of(self, ids: Iterable[str]) -> list[int]:
        return self._db.column(f"SELECT seq FROM states WHERE id IN {EACH}", each(ids))

    def vector_ref(self, state_id: str) -> VectorRef | None:
        rows = self._db.all("SELECT seq, id, vector_checksum FROM states WHERE id = ?", state_id)
        return VectorRef(*rows[0]) if rows else None

    def payload(self, seq: int, tensor: Array) -> Payload:
        """Build a State's payload from its tensor and its row of details."""
        (row,) = self._db.all("SELECT * FROM details WHERE seq = ?", seq)
        _, origin, source_model, metadata, *arrays = row
        positions, logits, logit_positions, token_ids = map(unpack_array, arrays)
        return Payload(
            *(tensor, origin, source_model, json.loads(metadata)),
            *(positions, logits, logit_positions, token_ids),
            text=self._db.value("SELECT text FROM texts WHERE seq = ?", seq),
        )

    def next_seq(self) -> int:
        """Return the seq that the next State will get."""
        return int(self._db.value("SELECT seq FROM sqlite_sequence WHERE name = 'states'") or 0) + 1

    def insert(self, entries: Sequence[Entry]) -> None:
        self._db.insert(
            "states (seq, id, space, policy, dtype, rows, request_id, completion_id, session, "
            "created_at, tier, truncated, flag, hash, vector_checksum, source)",
            map(_state_row, entries),
        )
        self._db.insert("details", map(_details_row, entries))
        texts = ((entry.seq, entry.draft.payload.text) for entry in entries)
        self._db.insert("texts", (row for row in texts if row[1] is not None))
        self._db.run_many(
            "UPDATE spaces SET size = size + ?, last_seq = ? WHERE key = ?",
            [
                (added, entries[-1].seq, space)
                for space, added in Counter(entry.space for entry in entries).items()
            ],
        )

    def set_name(self, state_id: str, name: str | None) -> None:
        key = None if name is None else names.name_key(name)
        self._db.run("UPDATE states SET name = ?, name_key = ? WHERE id = ?", name, key, state_id)
        named = self._db.all("SELECT space, seq FROM states WHERE id = ?", state_id)
        edit_log.record(self._db, "renames", named)

    def tombstone(self, ids: Sequence[str]) -> None:
        """Replace States with tombstones."""
        these, values = f"FROM states WHERE id IN {EACH}", each(ids)
        removed = self._db.all(f"SELECT space, seq {these}", values)
        sizes = Counter(space for space, _ in removed).items()
        self._db.run_many("UPDATE spaces SET size = size - ?2 WHERE key = ?1", sizes)
        edit_log.record(self._db, "removals", removed)
        self._db.run(
            "INSERT INTO tombstones "
            f"SELECT id, space, name, name_key, request_id, completion_id {these}",
            values,
        )
        for table in ("details", "texts", "annotations"):
            self._db.run(f"DELETE FROM {table} WHERE seq IN (SELECT seq {these})", values)
        self._db.run(f"DELETE {these}", values)

    def tombstones(self, ids: Iterable[str]) -> list[Tombstone]:
        rows = self._db.all(
            f"SELECT id, name, request_id, space FROM tombstones WHERE id IN {EACH}", each(ids)
        )
        return [Tombstone(*row) for row in rows]

    def tombstones_by_ref(self, ref: str) -> list[Tombstone]:
        """Return the removed States that a name, an id prefix or a request id matches."""
        prefix = ref.lower() if names.ID_PREFIX.fullmatch(ref) else "none"
        rows = self._db.all(
            "SELECT id, name, request_id, space FROM tombstones WHERE name_key = ? "
            "OR (id >= ? AND id < ?) OR completion_id = ? "
            "OR (completion_id = ? AND request_id = ?)",
            *(names.name_key(ref), prefix, f"{prefix}g", ref, names.completion_id(ref), ref),
        )
        return [Tombstone(*row) for row in rows]

    def removed_layers(self, state: State) -> list[int]:
        """Return the layers at which this State's request has had a State removed."""
        return self._db.column(
            "SELECT layer FROM tombstones CROSS JOIN spaces ON key = space "
            "WHERE completion_id = ? AND request_id = ?",
            state.request_id and names.completion_id(state.request_id),
            state.request_id,
        )

    def drop_tombstones(self, ids: Iterable[str]) -> None:
        self._db.run(f"DELETE FROM tombstones WHERE id IN {EACH}", each(ids))

    def file_hashes(self) -> set[str]:
        """Return the hashes of the tensors that are stored as files."""
        return set(self._db.column("SELECT hash FROM states WHERE rows > 1 OR dtype = 'float64'"))

    def _select(self, where: str, *parameters: object) -> list[State]:
        rows = self._db.all(f"{_SELECT} FROM {STATES_JOIN} WHERE {where}", *parameters)
        return [self._state(row) for row in rows]

    def _state(
        self, row: Row, names: Iterable[str] = _FIELDS, shared: Mapping[str, object] = {}
    ) -> State:
        fields = dict(zip(names, row, strict=False), **shared)
        metadata, positions = row[-2:]
        if metadata is not None:
            fields["uncertainty"] = _uncertainty(fields["policy"], metadata, positions)
        fields["created_at"] = datetime.fromtimestamp(fields["created_at"], UTC)
        return State.model_validate(fields, context=self._load)


def _uncertainty(policy: str, metadata: bytes, positions: bytes | None) -> Uncertainty | None:
    with suppress(ValueError, TypeError, LookupError, AttributeError, InvalidInput):
        details = pydantic_core.from_json(metadata)
        return uncertainty.of_state(policy, details, unpack_array(positions))
    return None  # The row is damaged, which any read of the tensor reports.


def escape_glob(text: str) -> str:
    """Escape every GLOB wildcard but `*`."""
    return re.sub(r"[\[?]", r"[\g<0>]", text)


def _state_row(entry: Entry) -> Row:
    draft, tensor = entry.draft, entry.draft.payload.tensor
    return (
        entry.seq,
        draft.id,
        entry.space,
        draft.policy,
        tensors.dtype_name(tensor.dtype),
        len(tensor),
        draft.request_id,
        draft.request_id and names.completion_id(draft.request_id),
        draft.session,
        draft.created_at,
        draft.tier,
        int(draft.truncated),
        entry.flag,
        entry.hash,
        entry.checksum,
        draft.source,
    )


def _details_row(entry: Entry) -> Row:
    payload = entry.draft.payload
    return (
        entry.seq,
        payload.origin,
        payload.source_model,
        pydantic_core.to_json(payload.metadata).decode(),
        pack_array(payload.positions),
        pack_array(payload.logits),
        pack_array(payload.logit_positions),
        pack_array(payload.token_ids),
    )


def pack_array(array: Array | None) -> bytes | None:
    """Encode an array as a line such as "float32 1 3", followed by its bytes."""
    return None if array is None else _layout_line(array.dtype, array.shape) + array.tobytes()


@lru_cache(maxsize=256)
def _layout_line(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return " ".join(map(str, (tensors.dtype_name(dtype), *shape))).encode() + b"\n"


def unpack_array(packed: bytes | None) -> Array | None:
    if packed is None:
        return None
    layout, _, data = packed.partition(b"\n")
    dtype, *shape = layout.decode().split()
    return np.frombuffer(data, tensors.dtype_named(dtype)).reshape(list(map(int, shape)))
