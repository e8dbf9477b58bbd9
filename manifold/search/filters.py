"""Which States a search may return."""

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search.rows import RowSnapshot, label_code
from manifold.storage.catalog.search_pool import PoolFilter


def pool_mask(rows: RowSnapshot, scope: PoolFilter) -> Array:
    """A new mask over the rows."""
    among, pool = scope.among, np.array(rows.live)
    if scope.only is not None:
        listed = np.zeros_like(pool)
        listed[rows.numbers(scope.only)] = True
        pool &= listed
    if scope.but:
        pool[rows.numbers(scope.but)] = False
    if among.policy is not None:
        pool &= rows.policy == label_code(among.policy)
    if among.session is not None:
        pool &= rows.session == label_code(among.session)
    if among.since is not None:
        pool &= rows.created_at >= among.since
    if among.until is not None:
        pool &= rows.created_at < among.until
    return pool
