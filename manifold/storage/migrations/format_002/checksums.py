"""Add the table of checksums, which the runner fills, and what some rows lacked to be checked."""

from manifold.storage.migrations.steps import Migration

_SCRIPT = """
-- One entry for each row of the other tables. catalog/checksums.py has the recipe.
CREATE TABLE checksums (
    source   TEXT NOT NULL,  -- the row's table
    key      NOT NULL,
    checksum BLOB NOT NULL,
    derived  TEXT,           -- a copy of the columns that the checksum leaves out
    PRIMARY KEY (source, key)
) WITHOUT ROWID;

ALTER TABLE propositions RENAME TO old_propositions;
CREATE TABLE propositions (
    turn      INTEGER NOT NULL,
    number    INTEGER NOT NULL,  -- counts within the turn
    start     INTEGER NOT NULL,
    end       INTEGER NOT NULL,
    kind      TEXT NOT NULL,
    negated   INTEGER NOT NULL,
    keys      TEXT NOT NULL,  -- JSON
    binds     TEXT,           -- JSON
    extractor TEXT NOT NULL,
    version   TEXT NOT NULL,
    PRIMARY KEY (turn, number)
) WITHOUT ROWID;
INSERT INTO propositions SELECT turn, row_number() OVER (PARTITION BY turn ORDER BY rowid) - 1,
    start, end, kind, negated, keys, binds, extractor, version FROM old_propositions;
DROP TABLE old_propositions;

ALTER TABLE indexed_turns ADD COLUMN terms_checksum BLOB;
UPDATE indexed_turns SET terms_checksum =
    (SELECT xxh3(CAST(c0 AS BLOB)) FROM turn_terms_content WHERE id = turn);
"""


def migrate(migration: Migration) -> None:
    """Add `checksums`, a key for each proposition, and a checksum of each turn's index terms."""
    migration.db.run_script(_SCRIPT)
