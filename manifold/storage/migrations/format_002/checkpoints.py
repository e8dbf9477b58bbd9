"""Record checkpoints, and how each resumed reply was given its history."""

from manifold.storage.migrations.steps import Migration

_SCRIPT = """
CREATE TABLE checkpoints (
    key        INTEGER PRIMARY KEY AUTOINCREMENT,
    id         TEXT NOT NULL UNIQUE,
    turn       INTEGER NOT NULL,  -- the one that it ends with
    model      INTEGER NOT NULL,
    parent     INTEGER,           -- the checkpoint whose bytes come before its own
    is_exact   INTEGER NOT NULL,
    name       TEXT,
    name_key   TEXT,
    is_removed INTEGER NOT NULL,  -- it stays only because a child needs its bytes
    hash       TEXT NOT NULL,     -- of its own segment, which is a file in checkpoints/
    size       INTEGER NOT NULL,
    turns      TEXT NOT NULL,     -- JSON: the turns that it read and its parents did not
    details    TEXT NOT NULL      -- JSON
);
CREATE INDEX checkpoints_by_turn ON checkpoints (turn);
CREATE INDEX checkpoints_by_parent ON checkpoints (parent) WHERE parent IS NOT NULL;
CREATE INDEX checkpoints_by_name ON checkpoints (name_key) WHERE name_key IS NOT NULL;

CREATE TABLE resumes (
    turn     INTEGER PRIMARY KEY,  -- the reply that its request wrote
    document TEXT NOT NULL         -- JSON: the receipt
);
"""


def migrate(migration: Migration) -> None:
    """Add the tables."""
    migration.db.run_script(_SCRIPT)
