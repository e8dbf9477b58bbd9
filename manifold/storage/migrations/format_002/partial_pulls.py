"""Record what a partial pull has left out."""

from manifold.storage.migrations.steps import Migration

_TABLE = """
-- The last pull that left States out, if the store's history begins with one.
CREATE TABLE partial_pull (
    url             TEXT NOT NULL,
    source_revision TEXT NOT NULL,  -- the snapshot's
    revision        TEXT NOT NULL,  -- the store's own, just after the pull
    lost            TEXT NOT NULL   -- JSON: the ids of the States
)
"""


def migrate(migration: Migration) -> None:
    """Add the table `partial_pull`."""
    migration.db.run(_TABLE)
