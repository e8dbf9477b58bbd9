"""Make the index of searchable States cheap to add to."""

from manifold.storage.migrations.steps import Migration

_SCRIPT = """
-- Ids are random, so in an index of whole ids a large batch rewrites nearly every page. By two
-- digits, a space's index grows at 256 ends, and still leads quickly to the lowest ids.
DROP INDEX searchable_states;
CREATE INDEX searchable_states ON states (space, substr(id, 1, 2)) WHERE flag IS NULL;
"""


def migrate(migration: Migration) -> None:
    """Index searchable States by the start of their ids."""
    migration.db.run_script(_SCRIPT)
