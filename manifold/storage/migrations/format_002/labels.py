"""Add the text that a State was added with, and the record of which labels the user edited."""

from manifold.storage.migrations.steps import Migration

_SCRIPT = """
-- A captured State has no row here. Its text is in its turns.
CREATE TABLE texts (
    seq  INTEGER PRIMARY KEY,
    text TEXT NOT NULL
);

-- The metadata keys that the user set or removed. Adding the State again leaves them alone.
CREATE TABLE annotations (
    seq INTEGER NOT NULL,
    key TEXT NOT NULL,
    PRIMARY KEY (seq, key)
) WITHOUT ROWID;

-- Which States each of a space's latest edits changed or removed, as a JSON list.
CREATE TABLE derived_edits (
    space INTEGER NOT NULL,
    edit  INTEGER NOT NULL,
    seqs  TEXT NOT NULL,
    PRIMARY KEY (space, edit)
) WITHOUT ROWID;
"""


def migrate(migration: Migration) -> None:
    """Add `texts`, `annotations` and `derived_edits`."""
    migration.db.run_script(_SCRIPT)
