"""A catalog that came out of a bucket: checking it, and putting it in the place of the store's."""

import re
import sqlite3
from contextlib import closing

from manifold.schemas import limits, tensors
from manifold.storage.catalog.database import Database, each
from manifold.storage.catalog.revisions import WATCHER, Remote, Revisions

_IS_WATCHER = f"type = 'trigger' AND name GLOB '{WATCHER}*'"


def is_sound(db: Database) -> bool:
    return bool(db.value("PRAGMA quick_check(1)") == "ok")


def flaw(foreign: Database, own: Database) -> str | None:
    """Why it cannot be trusted. Its values become paths and sizes, and its schema is code."""
    for pragma in ("PRAGMA user_version", "PRAGMA page_size"):
        if foreign.value(pragma) != own.value(pragma):
            return "is not Manifold's"
    if _schema(foreign) != _schema(own):
        return "has tables or triggers that are not Manifold's"
    if not is_sound(foreign):
        return "fails SQLite's check"
    if foreign.value(
        "SELECT 1 FROM models WHERE typeof(table_name) != 'text' OR typeof(width) != 'integer' "
        "OR width NOT BETWEEN 1 AND ?",
        limits.WIDTH,
    ) or not all(
        re.fullmatch(r"[a-z0-9-]{1,100}", name)
        for name in foreign.column("SELECT table_name FROM models")
    ):
        return "lists an impossible model"
    if foreign.value(
        "SELECT 1 FROM states WHERE typeof(hash) != 'text' OR length(CAST(hash AS BLOB)) != 32 "
        "OR length(hash) != 32 OR hash GLOB '*[^0-9a-f]*' OR typeof(rows) != 'integer' "
        "OR rows NOT BETWEEN 1 AND ? OR dtype NOT IN (SELECT value FROM json_each(?)) "
        "OR seq NOT IN (SELECT seq FROM details) "
        "OR space NOT IN (SELECT p.key FROM spaces p JOIN models m ON m.key = p.model) "
        "OR seq NOT BETWEEN 1 AND ?",
        limits.FILE_BYTES,
        each(tensors.DTYPES),
        Revisions(foreign).extent().last_seq,
    ):
        return "lists an impossible State"
    return None


def erased_turns(db: Database) -> list[int]:
    return db.column("SELECT turn FROM erased_turns ORDER BY turn")


def install(foreign: Database, own: Database, remote: Remote) -> None:
    """Replace all of `own` in one commit, which its readers see like any other."""
    revisions = Revisions(foreign)
    remotes = [*reversed(Revisions(own).remotes()), remote]
    deletions = own.value("SELECT deletions FROM text_index")
    with foreign.transaction(write=True):
        for name in foreign.column(f"SELECT name FROM sqlite_master WHERE {_IS_WATCHER}"):
            foreign.run('DROP TRIGGER "{}"'.format(name.replace('"', '""')))
        revisions.watch()
        foreign.run("DELETE FROM remotes")
        for known in remotes:
            revisions.note(known)
        # Each store numbers its own table versions and its own indexing. These two call for a
        # sweep of the tables, and for a fresh look at the text index.
        foreign.run("UPDATE models SET table_version = -1")
        foreign.run("UPDATE text_index SET deletions = ? + 1", deletions)
    try:
        with closing(foreign._connect()) as source, closing(own._connect()) as target:
            source.backup(target)
    except sqlite3.DatabaseError as error:
        raise own._explain(error) from error


def _schema(db: Database) -> set[tuple[str, str]]:
    """Without comments and spacing, which are no part of the format."""
    rows = db.all(f"SELECT name, sql FROM sqlite_master WHERE sql NOT NULL AND NOT ({_IS_WATCHER})")
    return {(name, re.sub(r"--.*|\s", "", sql)) for name, sql in rows}
