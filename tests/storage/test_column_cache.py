"""How a cache's columns lie in memory, and how their rows are fetched from the disk."""

import os

import numpy as np
import pytest

from manifold.storage.column_cache import ColumnCache

ROW_BYTES = 2**12


def test_a_hot_column_starts_on_a_cache_line_as_it_grows(tmp_path):
    cache = ColumnCache(tmp_path / "cache", {"codes": ("i1", (64,))}, "test", hot={"codes"})
    rows = np.random.default_rng(0).integers(-127, 128, (3000, 64))
    with cache.editing():
        for part in np.split(rows, [1, 5, 50, 500]):
            cache.append({"codes": part})
            assert cache["codes"].ctypes.data % 64 == 0
    assert np.array_equal(cache["codes"], rows)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs posix_fadvise")
def test_scattered_rows_are_prefetched_once_and_runs_are_left_to_readahead(tmp_path, monkeypatch):
    cache = ColumnCache(tmp_path / "cache", {"rows": ("i1", (ROW_BYTES,))}, "test", lazy={"rows"})
    with cache.editing():
        cache.append({"rows": np.ones((300, ROW_BYTES))})
    asked = []
    monkeypatch.setattr(os, "posix_fadvise", lambda _, *span: asked.append(span[:2]))
    for numbers in ([299, 7], [299, 7], range(300)):
        cache.checks["rows"].check(np.array(numbers))
    assert asked == [(299 * ROW_BYTES, ROW_BYTES), (7 * ROW_BYTES, ROW_BYTES)]
