"""Apply a search's filters to the cached rows of a space."""

import operator

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search.rows import RowSnapshot, label_code
from manifold.storage.catalog.search_pool import PoolFilter

_COMPARISONS = {"=": operator.eq, ">=": operator.ge, "<": operator.lt}


def pool_mask(rows: RowSnapshot, scope: PoolFilter) -> Array:
    """Return a new boolean mask of the rows that the search may return."""
    pool = np.array(rows.live)
    if scope.only is not None:
        listed = np.zeros_like(pool)
        listed[rows.numbers(scope.only)] = True
        pool &= listed
    if scope.but:
        pool[rows.numbers(scope.but)] = False
    for by, value in scope.among.conditions:
        cached = label_code(value) if isinstance(value, str) else value
        pool &= _COMPARISONS[by.operator](getattr(rows, by.column), cached)
    return pool
