"""Catalog tables for lineage: edges, root marks, and the edges that the user cut."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from manifold.schemas.lineage import Edge
from manifold.schemas.literals import Ancestry, EdgeKind
from manifold.storage.catalog.database import EACH, Database, each

GapCode = Literal["late", "unresolved", "unrecorded", "ambiguous", "cycle", "model", "exported"]
Direction = Literal["up", "down"]

_ENDS = {"up": ("child", "parent"), "down": ("parent", "child")}


class EdgeRow(NamedTuple):
    """A recorded edge.

    One with a `gap` cannot be followed, and its parent may be a request or a turn and not an id.
    """

    child: str
    parent: str
    kind: EdgeKind
    gap: GapCode | None = None

    def ends(self, direction: Direction) -> tuple[str, str]:
        """Return the (near, far) ends for a walk in this direction."""
        return (self.child, self.parent) if direction == "up" else (self.parent, self.child)

    def record(self) -> Edge:
        return Edge(parent=self.parent, child=self.child, kind=self.kind)


class Edges:
    """The lineage graph. Edges outlive their States, so that a removed parent stays a gap."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def into(self, child: str) -> list[EdgeRow]:
        return self._select("child = ?", child)

    def may_follow_from_requests(self) -> bool:
        """Return whether any turn, branch or receipt names a request."""
        tables = ("turn_requests", "branches", "receipt_requests")
        tests = " OR ".join(f"EXISTS (SELECT 1 FROM main.{table})" for table in tables)
        return bool(self._db.value(f"SELECT {tests}"))

    def out_of(self, parents: Iterable[str]) -> list[EdgeRow]:
        return self._select(f"parent IN {EACH}", each(parents))

    def unbroken_descendants(self, ids: Iterable[str]) -> list[str | None]:
        """Return the name, or None, of each other State that removing these would make `broken`."""
        return self._db.column(
            "WITH RECURSIVE below(id) AS (SELECT value FROM json_each(?1) UNION SELECT child "
            "FROM below CROSS JOIN edges ON parent = below.id WHERE gap IS NULL) "
            "SELECT name FROM below CROSS JOIN states USING (id) "
            "WHERE ancestry != 'broken' AND id NOT IN (SELECT value FROM json_each(?1))",
            each(ids),
        )

    def cycle_gaps(self) -> list[EdgeRow]:
        """Return the edges that are stored as gaps because they would close a cycle."""
        return self._select("gap = 'cycle'")

    def between_present_states(self) -> list[EdgeRow]:
        present = "IN (SELECT id FROM main.states)"
        return self._select(f"gap IS NULL AND parent {present} AND child {present}")

    def neighbors(self, node: str, direction: Direction) -> list[str]:
        """Return the ids of a State's parents or children, even removed or not yet stored ones."""
        near, far = _ENDS[direction]
        return self._db.column(f"SELECT {far} FROM edges WHERE {near} = ? AND gap IS NULL", node)

    def sources(self, child: str) -> list[str]:
        """Return the ids that a State was derived or mapped from, and any that it was cut from."""
        return self._db.column(
            "SELECT parent FROM edges WHERE child = ?1 AND kind IN ('derived', 'mapped') "
            "UNION SELECT parent FROM cuts WHERE child = ?1",
            child,
        )

    def reachable(
        self, start: str, direction: Direction, kinds: Iterable[str]
    ) -> list[tuple[EdgeRow, bool]]:
        """Return every edge that a walk meets, and whether it leads to a stored State."""
        near, far = _ENDS[direction]
        step = f"edges e ON e.{near} = reached.id AND +e.kind IN {EACH}"
        # The recursion only picks rows. The query after it reads the edges again, checked.
        rows = self._db.all(
            f"""WITH RECURSIVE reached(id) AS (
                    VALUES (?)
                    UNION SELECT s.id FROM reached CROSS JOIN main.{step}
                    CROSS JOIN main.states s ON s.id = e.{far} WHERE e.gap IS NULL)
                SELECT e.*, e.gap IS NULL AND s.id NOT NULL
                FROM reached CROSS JOIN {step} LEFT JOIN main.states s ON s.id = e.{far}""",
            start,
            each(kinds),
            each(kinds),
        )
        return [(EdgeRow(*row[:4]), bool(row[4])) for row in rows]

    def adjacent(self, node: str, direction: Direction, limit: int) -> list[tuple[EdgeRow, bool]]:
        """Like `reachable`, but return only the State's own edges, at most `limit` of them."""
        near, far = _ENDS[direction]
        rows = self._db.all(
            "SELECT e.*, e.gap IS NULL AND s.id NOT NULL FROM edges e "
            f"LEFT JOIN states s ON s.id = e.{far} WHERE e.{near} = ? LIMIT ?",
            node,
            limit,
        )
        return [(EdgeRow(*row[:4]), bool(row[4])) for row in rows]

    def among(self, ids: Sequence[str], limit: int) -> list[EdgeRow]:
        """Return up to `limit` followable edges that have both ends among these States."""
        # The plus keeps SQLite from trying every pair.
        where = f"child IN {EACH} AND +parent IN {EACH} AND gap IS NULL LIMIT ?"
        return self._select(where, each(ids), each(ids), limit)

    def crosses_models(self, edge: EdgeRow) -> bool:
        sql = (
            "SELECT min(model) != max(model) FROM states CROSS JOIN spaces ON key = space "
            "WHERE id = ? OR id = ?"
        )
        return bool(self._db.value(sql, edge.parent, edge.child))

    def put(self, edge: EdgeRow) -> None:
        self._db.run("INSERT OR REPLACE INTO edges VALUES (?, ?, ?, ?)", *edge)

    def delete(self, edge: EdgeRow) -> None:
        self._db.run("DELETE FROM edges WHERE child = ? AND parent = ? AND kind = ?", *edge[:3])

    def cut(self, edge: EdgeRow) -> None:
        """Delete an edge so that ingest does not bring it back."""
        self.delete(edge)
        self._db.run("INSERT OR IGNORE INTO cuts VALUES (?, ?)", edge.child, edge.parent)

    def has_cuts(self) -> bool:
        return bool(self._db.value("SELECT 1 FROM cuts LIMIT 1"))

    def cuts(self, children: Iterable[str]) -> list[tuple[str, str]]:
        """Return (child, parent) for each edge that the user cut above these States."""
        return self._db.all(f"SELECT * FROM cuts WHERE child IN {EACH}", each(children))

    def forget_cuts(self, children: Iterable[str]) -> None:
        self._db.run(f"DELETE FROM cuts WHERE child IN {EACH}", each(children))

    def forget_cut(self, edge: EdgeRow) -> None:
        self._db.run("DELETE FROM cuts WHERE child = ? AND parent = ?", edge.child, edge.parent)

    def mark_root(self, state_id: str, kind: EdgeKind, is_root: bool = True) -> None:
        """Set or clear the mark by which a declaration or a transcript makes a State a root."""
        if is_root:
            self._db.run("INSERT OR IGNORE INTO roots VALUES (?, ?)", state_id, kind)
        else:
            self._db.run("DELETE FROM roots WHERE state = ? AND kind = ?", state_id, kind)

    def is_marked_root(self, state_id: str) -> bool:
        return bool(self._db.value("SELECT 1 FROM roots WHERE state = ?", state_id))

    def root_kind(self, state_id: str) -> Literal["declared", "turn"] | None:
        """Return what marks a State as a root. A declaration wins, as no transcript can undo it."""
        kinds = self._db.column("SELECT kind FROM roots WHERE state = ? ORDER BY kind", state_id)
        return next(iter(kinds), None)

    def parent_ancestries(self, child: str) -> list[Ancestry | None]:
        """Return each parent's ancestry, or None where there is a gap."""
        return self._db.column(
            "SELECT s.ancestry FROM edges e "
            "LEFT JOIN states s ON s.id = e.parent AND e.gap IS NULL WHERE e.child = ?",
            child,
        )

    def set_ancestry(self, state_id: str, ancestry: Ancestry) -> bool:
        """Set a State's ancestry, and return whether that changed it."""
        sql = "UPDATE states SET ancestry = ? WHERE id = ? AND ancestry != ?"
        return self._db.run(sql, ancestry, state_id, ancestry) > 0

    def _select(self, where: str, *parameters: object) -> list[EdgeRow]:
        rows = self._db.all(f"SELECT * FROM edges WHERE {where}", *parameters)
        return [EdgeRow(*row) for row in rows]
