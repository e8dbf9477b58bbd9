"""Format 2, with a module for each topic."""

from manifold.storage.migrations.format_002 import (
    checkpoints,
    checksums,
    erasures,
    experiments,
    indexes,
    labels,
    partial_pulls,
    prompts,
    recalls,
    scopes,
    search_vectors,
    tokens,
)
from manifold.storage.migrations.steps import Migration


def migrate(migration: Migration) -> None:
    """Move a catalog from format 1 to format 2."""
    tokens.migrate(migration)
    erasures.migrate(migration)
    partial_pulls.migrate(migration)
    search_vectors.migrate(migration)
    prompts.migrate(migration)
    scopes.migrate(migration)
    recalls.migrate(migration)
    labels.migrate(migration)
    experiments.migrate(migration)
    checkpoints.migrate(migration)
    indexes.migrate(migration)
    checksums.migrate(migration)
