"""`standardized` stays exact as a space changes, without reading the space again."""

import numpy as np
import pytest

from manifold.search import distribution, metrics, running_moments
from manifold.search.rows import RowSnapshot
from tests.support import assert_ranks, brute_force
from tests.support.hard_vectors import COUNT, SHAPES, WIDTH

pytestmark = pytest.mark.usefixtures("sketched")
SAMPLE = 60


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(distribution, "SAMPLE_SIZE", SAMPLE)
    monkeypatch.setattr(running_moments, "_LEAF_VALUES", 4 * WIDTH)
    monkeypatch.setattr(running_moments, "_LEAVES_WORTH_KEEPING", 8)


def assert_exact(local, stored, query, k=10):
    ids, vectors = list(stored), np.array(list(stored.values()), np.float64)
    hits = local.search(query, "m", 0, k, "standardized")
    assert_ranks(hits, brute_force(vectors, ids, query, "standardized", k))
    sample = (vectors[np.argsort(ids)[:SAMPLE]] - vectors.mean(axis=0)) / vectors.std(axis=0)
    sample /= np.linalg.norm(sample, axis=1, keepdims=True)
    pairs = (sample @ sample.T)[np.triu_indices(SAMPLE, 1)]
    for hit in hits:
        least, most = (100 * np.mean(pairs < hit.score + edge) for edge in (-1e-6, 1e-6))
        assert least - 1e-4 <= hit.percentile <= most + 1e-4


@pytest.mark.parametrize("shape", ["low rank", "near ties", "huge offset"])
def test_scores_and_percentiles_follow_every_change(local, shape, monkeypatch):
    monkeypatch.setattr(metrics, "_MOST_DRIFT", 0.5)  # So that stale lengths really mislead.
    rng = np.random.default_rng(0)
    vectors = SHAPES[shape](rng).astype(np.float32)
    stored = dict(zip(local.add_many(vectors[:600], "m", 0), vectors, strict=False))
    for step, vector in enumerate(vectors[600:612]):
        assert_exact(local, stored, vectors[-step])
        vector[step] += 8 * vectors[:, step].std()
        stored[local.add(vector, "m", 0).id] = vector
        if step % 4 == 3:
            local.remove(gone := list(stored)[rng.integers(600)])
            del stored[gone]


def test_a_change_has_few_rows_read(local, monkeypatch):
    vectors = SHAPES["isotropic"](np.random.default_rng(0)).astype(np.float32)
    stored = dict(zip(local.add_many(vectors[:-1], "m", 0), vectors, strict=False))
    assert_exact(local, stored, vectors[0])
    read, original = [], RowSnapshot.vectors
    monkeypatch.setattr(
        RowSnapshot, "vectors", lambda self, rows: read.extend(rows) or original(self, rows)
    )
    stored[local.add(vectors[-1], "m", 0).id] = vectors[-1]
    assert_exact(local, stored, vectors[0])
    local.remove(gone := max(stored))
    del stored[gone]
    assert_exact(local, stored, vectors[0])
    assert 0 < len(read) < COUNT / 8


def test_a_dimension_that_begins_to_vary_counts_at_once(local):
    vectors = SHAPES["low rank"](np.random.default_rng(0)).astype(np.float32)
    vectors[:-1, 0] = 3
    ids = local.add_many(vectors[:-1], "m", 0)
    local.search(vectors[0], "m", 0, metric="standardized")
    ids.append(local.add(vectors[-1], "m", 0).id)
    assert_exact(local, dict(zip(ids, vectors, strict=True)), vectors[-1])


def test_a_row_that_an_add_moves_into_first_place_is_found(local, monkeypatch):
    monkeypatch.setattr(metrics, "_MOST_DRIFT", 0.5)
    vectors = SHAPES["isotropic"](np.random.default_rng(0))[:1000].astype(np.float32)
    vectors[:2] = 0
    vectors[:2, :3] = [30, 30, 0], [0, 30, 25]
    ids, (outlier, query) = local.add_many(vectors, "m", 0), 40 * np.eye(2, WIDTH)
    assert local.search(query, "m", 0, 1, "standardized")[0].state.id == ids[1]
    local.add(outlier, "m", 0)  # The first dimension now counts for less.
    assert local.search(query, "m", 0, 1, "standardized")[0].state.id == ids[0]
