"""What keeps a write's cost from growing with the store."""

import numpy as np

import manifold
from manifold.storage.catalog.search_pool import PoolFilter


def test_the_lowest_ids_are_found_without_reading_the_space(local: manifold.Store) -> None:
    rows = np.random.default_rng(0).standard_normal((3000, 2)).astype(np.float32)
    rows[::7], rows[1::7, 0] = 0, 0  # Only the first of these are flagged.
    ids = local.add_many(rows, "m", 0)
    searchable = sorted((each, seq) for seq, each in enumerate(ids, 1) if rows[seq - 1].any())
    lowest, pool, steps = [seq for _, seq in searchable], local.storage.search_pool, []
    assert pool.sample(PoolFilter(1), len(ids)) == lowest
    with local.storage.db.transaction() as connection:
        connection.set_progress_handler(lambda: steps.append(1), 1)
        assert pool.with_lowest_ids(1, 30) == pool.sample(PoolFilter(1), 30) == lowest[:30]
        connection.set_progress_handler(None, 1)
    assert len(steps) < 2 * len(ids)
