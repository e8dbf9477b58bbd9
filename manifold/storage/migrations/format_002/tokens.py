"""Store each token of a conversation once."""

from manifold.storage.migrations.steps import Migration


def migrate(migration: Migration) -> None:
    """Convert the turns' tokens."""
