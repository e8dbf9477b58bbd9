"""Catalog queries for the pool of a search: the States of a space that it may return."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from manifold.schemas.literals import MEMORY_TIER
from manifold.schemas.search import SearchFilters
from manifold.schemas.tensors import Array
from manifold.storage.catalog.database import EACH, Database, each
from manifold.storage.catalog.experiments import MARKED

# The same order as by id alone, in the terms of the index `searchable_states`.
_BY_ID = "ORDER BY substr(id, 1, 2), id"


class PoolMember(NamedTuple):
    """A searchable State, with the columns that filters compare."""

    seq: int
    id: str
    vector_checksum: int
    policy: str
    session: str | None
    created_at: float


class PoolFilter(NamedTuple):
    """Which of a space's States a search may return."""

    space: int
    among: SearchFilters = SearchFilters()
    """The caller's filters. All but their `conditions` are already worked into `only` and `but`."""
    only: Array | None = None
    """If given, the seqs of the only States in the pool."""
    but: Sequence[int] = ()
    """The seqs of States to leave out."""

    @property
    def is_unfiltered(self) -> bool:
        return self.only is None and not self.among.conditions


class SearchPool:
    """Lists and counts searchable States. A State's `seq` is its number in order of arrival.

    Queries over a whole space go unchecked, for speed. A row is checked when it enters a search
    cache, and again when it is a hit.
    """

    def __init__(self, db: Database) -> None:
        self._db = db

    def after(self, space: int, seq: int, limit: int) -> list[PoolMember]:
        """Return the States that arrived after `seq`, in order."""
        rows = self._db.all(
            f"SELECT {', '.join(PoolMember._fields)} FROM main.states INDEXED BY states_by_space "
            "WHERE space = ? AND seq > ? AND flag IS NULL ORDER BY seq LIMIT ?",
            space,
            seq,
            limit,
        )
        return [PoolMember(*row) for row in rows]

    def count_after(self, space: int, seq: int, limit: int) -> int:
        """Count the States that arrived after `seq`, up to `limit`."""
        later = "SELECT 1 FROM main.states INDEXED BY states_by_space WHERE space = ? AND seq > ?"
        return int(self._db.value(f"SELECT count(*) FROM ({later} LIMIT ?)", space, seq, limit))

    def seqs_and_ids(self, space: int, after: int, through: int) -> tuple[Array, bytes]:
        """Return the seqs of the States in a range, and their ids joined."""
        ((seqs, ids),) = self._db.all(
            "SELECT group_concat(seq), group_concat(id, '') FROM main.states "
            "INDEXED BY states_by_space WHERE space = ? AND seq > ? AND seq <= ? AND flag IS NULL",
            *(space, after, through),
        )
        return np.fromstring(seqs or "", np.int64, sep=","), bytes.fromhex(ids or "")

    def check(self, members: Sequence[PoolMember]) -> None:
        """Raise Damaged unless these States' rows match their checksums."""
        seqs = each(member.seq for member in members)
        self._db.value(f"SELECT max(rows) FROM states WHERE seq IN {EACH}", seqs)

    def count(self, scope: PoolFilter) -> int:
        if scope.is_unfiltered:
            total = self._db.value("SELECT size FROM spaces WHERE key = ?", scope.space)
            flagged = "SELECT count(*) FROM states WHERE space = ? AND flag IS NOT NULL"
            left_out = len(self.among(PoolFilter(scope.space), scope.but))
            return int(total - self._db.value(flagged, scope.space) - left_out)
        where, values = _where(scope)
        return int(self._db.value(f"SELECT count(*) FROM states WHERE {where}", *values))

    def count_flagged(self, scope: PoolFilter) -> int:
        """Count the States that would be in a pool, if their vectors could be searched."""
        where, values = _where(scope, "flag IS NOT NULL")
        return int(self._db.value(f"SELECT count(*) FROM states WHERE {where}", *values))

    def sample(self, scope: PoolFilter, limit: int) -> list[int]:
        """Return the seqs of a pool's lowest ids, which are a fair sample."""
        where, values = _where(scope)
        sql = f"SELECT seq FROM main.states WHERE {where} {_BY_ID} LIMIT ?"
        return self._db.column(sql, *values, limit)

    def among(self, scope: PoolFilter, seqs: Sequence[int]) -> list[PoolMember]:
        """Return those of these States that pass the filter, in order of arrival."""
        where, values = _where(scope)
        sql = f"SELECT {', '.join(PoolMember._fields)} FROM states NOT INDEXED WHERE seq IN {EACH}"
        rows = self._db.all(f"{sql} AND {where} ORDER BY seq", each(seqs), *values)
        return [PoolMember(*row) for row in rows]

    def ends_by_policy(self, scope: PoolFilter) -> list[tuple[str, int, int]]:
        """Return each policy of a pool, memory traces aside, with its first and its last seq."""
        where, values = _where(scope)
        sql = f"SELECT policy, min(seq), max(seq) FROM main.states WHERE {where} AND tier IS NOT ?"
        return self._db.all(f"{sql} GROUP BY policy", *values, MEMORY_TIER)

    def seqs(self, space: int) -> Array:
        # One string crosses into Python many times faster than a row for each State.
        sql = "SELECT group_concat(seq) FROM main.states WHERE space = ? AND flag IS NULL"
        return np.fromstring(self._db.value(sql, space) or "", np.int64, sep=",")

    def with_lowest_ids(self, space: int, limit: int) -> list[int]:
        """Return a fair sample of the States that no experiment made."""
        sql = f"SELECT seq FROM main.states WHERE space = ? AND flag IS NULL AND id NOT IN {MARKED}"
        return self._db.column(f"{sql} {_BY_ID} LIMIT ?", space, limit)

    def of_experiments(self, space: int) -> list[int]:
        return self._db.column(
            "SELECT seq FROM main.experiment_states CROSS JOIN main.states ON id = state "
            "WHERE space = ?",
            space,
        )

    def named(self, space: int) -> list[int]:
        return self._db.column(
            "SELECT seq FROM main.states INDEXED BY states_by_name "
            "WHERE name_key IS NOT NULL AND space = ?",
            space,
        )

    def named_with_lowest_ids(self, space: int, limit: int) -> list[int]:
        return self._db.column(
            "SELECT seq FROM main.states INDEXED BY states_by_name "
            "WHERE name_key IS NOT NULL AND space = ? AND flag IS NULL ORDER BY id LIMIT ?",
            space,
            limit,
        )

    def around(self, seq: int, turns: int, limit: int) -> list[int]:
        """Return the States of its space and conversation within so many turns, nearest first."""
        return self._db.column(
            "SELECT s.seq FROM states own CROSS JOIN bindings ob ON ob.state = own.id "
            "CROSS JOIN turns ot ON ot.key = ob.turn "
            "CROSS JOIN turns t ON t.conversation = ot.conversation "
            "AND t.position BETWEEN ot.position - ? AND ot.position + ? "
            "CROSS JOIN bindings b ON b.turn = t.key AND b.space = own.space "
            "CROSS JOIN states s ON s.id = b.state WHERE own.seq = ? AND s.flag IS NULL "
            "ORDER BY abs(t.position - ot.position), s.seq LIMIT ?",
            *(turns, turns, seq, limit),
        )

    def in_conversation(self, conversation: str) -> list[int]:
        return self._db.column(
            "SELECT s.seq FROM turns t CROSS JOIN bindings b ON b.turn = t.key "
            "CROSS JOIN states s ON s.id = b.state WHERE t.conversation = ?",
            conversation,
        )

    def in_conversation_with(self, state_id: str, space: int) -> list[int]:
        """Return the States of a space that share a conversation with this one."""
        return self._db.column(
            "SELECT s.seq FROM bindings own "
            "CROSS JOIN turns own_turn ON own_turn.key = own.turn "
            "CROSS JOIN turns t ON t.conversation = own_turn.conversation "
            "CROSS JOIN bindings b ON b.turn = t.key AND b.space = ? "
            "CROSS JOIN states s ON s.id = b.state WHERE own.state = ?",
            space,
            state_id,
        )


def _where(scope: PoolFilter, flag: str = "flag IS NULL") -> tuple[str, list[object]]:
    """Return the SQL condition for a pool, and its parameters."""
    tests: list[tuple[str, object]] = [
        ("space = ?", scope.space),
        *((f"{by.column} {by.operator} ?", value) for by, value in scope.among.conditions),
        (f"seq NOT IN {EACH}", each(scope.but)),
    ]
    if scope.only is not None:
        tests.append((f"seq IN {EACH}", each(scope.only.tolist())))
    return " AND ".join([flag, *(sql for sql, _ in tests)]), [v for _, v in tests]
