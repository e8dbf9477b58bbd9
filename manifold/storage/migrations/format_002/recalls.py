"""Record which spans of which turns were recalled for a reply."""

from manifold.storage.migrations.steps import Migration

_SCRIPT = """
CREATE TABLE recalls (
    turn      INTEGER NOT NULL,  -- the reply that its request wrote
    number    INTEGER NOT NULL,
    source    INTEGER NOT NULL,  -- the recalled turn, which may be forgotten since
    start     INTEGER NOT NULL,
    end       INTEGER NOT NULL,
    delivered TEXT,              -- 'state' or 'text'; NULL if the mounts were not verified
    PRIMARY KEY (turn, number)
) WITHOUT ROWID;
CREATE INDEX recalls_by_source ON recalls (source);
"""


def migrate(migration: Migration) -> None:
    """Add the table."""
    migration.db.run_script(_SCRIPT)
