"""A backup of many small packs, and the comparison of a sharded store with one machine."""

import numpy as np
import pytest

from manifold.storage.catalog.experiments import running
from tests.support import BF16, assert_ranks, brute_force, ids

METRICS = ("cosine", "dot", "standardized")
WIDTH = 16
ROWS_PER_PACK = 20


def use_small_packs(monkeypatch):
    batch = "manifold.storage.catalog.tensor_locations._BATCH_BYTES"
    monkeypatch.setattr(batch, 4 * WIDTH * ROWS_PER_PACK)


def vectors(count, seed):
    """They drift, so that no shard has the whole space's moments. One dimension is constant."""
    rows = np.random.default_rng(seed).normal(size=(count, WIDTH)) + np.arange(count)[:, None] / 30
    rows[:, 3] = 0.7
    return rows.astype(BF16)


def fill(store, count=120):
    """Fill layer 1 of `m`, with ties between packs, labels, a name, and an experiment's States."""
    rows = vectors(count, 0)
    rows[::40] = rows[0]
    labels = [{"n": n, "side": "ab"[n % 2]} for n in range(count)]
    for n in range(0, count, 40):  # Equal rows need origins of their own.
        part = slice(n, n + 40)
        options = {"origin": f"o{n}", "session": f"s{n % 80}", "metadata": labels[part]}
        added = store.add_many(rows[part], "m", 1, **options)
    store.name(added[1], "Ghost")
    store.add_many(vectors(5, 1), "m", 2)
    store.add(np.zeros(WIDTH, BF16), "m", 1)
    store.add(vectors(3, 2), "m", 1, name="Trace")
    store.add(np.float64([1 / 3, 1]), "other", 0, name="Wide")
    with running("design"):
        store.add_many(vectors(4, 3) * 50, "m", 1, origin="experiment")


def assert_same(found, expected):
    assert [hit.state for hit in found] == [hit.state for hit in expected]
    assert (found.pool, found.metric, found.approximate) == (expected.pool, expected.metric, False)
    exact = found.metric != "standardized"  # Its sums are taken in another order.
    for mine, theirs in zip(found, expected, strict=True):
        assert mine.score == (theirs.score if exact else pytest.approx(theirs.score, abs=1e-12))
        assert mine.percentile == pytest.approx(theirs.percentile, abs=0.02)


def assert_searches_alike(sharded, one):
    """Hold each metric to one machine's answer, and to a float64 brute force."""
    pool = [hit.state for hit in one.search(np.ones(WIDTH), "m", 1, k=1000)]
    rows = [s.tensor.astype(np.float64).mean(axis=0) for s in pool]
    query = vectors(1, 0)[0].astype(np.float64) + 0.01
    for metric in METRICS:
        for k in (5, 1000):
            found = sharded.search(query, "m", 1, k=k, metric=metric)
            assert_same(found, one.search(query, "m", 1, k=k, metric=metric))
            assert_ranks(found, brute_force(rows, ids(pool), query, metric, k))
        assert_same(sharded.neighbors("Ghost", 7, metric), one.neighbors("Ghost", 7, metric))
    filters = {"where": {"side": "a", "n": {"gte": 30}}, "session": "s0", "since": 0}
    assert_same(sharded.neighbors("Ghost", **filters), one.neighbors("Ghost", **filters))
