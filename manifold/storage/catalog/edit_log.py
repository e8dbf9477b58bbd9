"""Each space's latest edits, by which a process catches up without reading the whole space.

An edit's number is the space's `renames + removals` after it. The log may have gaps.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

from manifold.storage.catalog.database import Database, each

_EDITS_KEPT = 100
_MOST_STATES = 2000


def record(
    db: Database, counter: Literal["renames", "removals"], states: Iterable[tuple[int, int]]
) -> None:
    """Count one edit in each space of these States, which are (space, seq). Call it in a write."""
    by_space = defaultdict(list)
    for space, seq in states:
        by_space[space].append(seq)
    for space, seqs in by_space.items():
        db.run(f"UPDATE spaces SET {counter} = {counter} + 1 WHERE key = ?", space)
        edit = db.value("SELECT renames + removals FROM spaces WHERE key = ?", space)
        sql = "DELETE FROM derived_edits WHERE space = ? AND edit NOT BETWEEN ? AND ?"
        db.run(sql, space, edit - _EDITS_KEPT + 1, edit - 1)
        if len(seqs) <= _MOST_STATES:
            db.run("INSERT INTO derived_edits VALUES (?, ?, ?)", space, edit, each(seqs))


def edited(db: Database, space: int, after: int, last: int) -> list[int] | None:
    """Return the seqs that a run of edits changed or removed, or None if the log lacks any."""
    sql = "SELECT seqs FROM derived_edits WHERE space = ? AND edit > ? AND edit <= ?"
    rows = db.column(sql, space, after, last)
    return [seq for row in rows for seq in json.loads(row)] if len(rows) == last - after else None
