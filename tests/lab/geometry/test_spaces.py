"""Local dimension on known manifolds, and the health of a space."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist

import manifold
from manifold.lab import geometry
from manifold.lab.geometry.intrinsic_dimension import mle_dimensions
from tests.support import BF16


def widened(points, seed=0):
    """The same distances, in 128 dimensions and far from the origin."""
    basis, _ = np.linalg.qr(np.random.default_rng(seed).normal(size=(128, points.shape[1])))
    return 50 + points @ basis.T


def sphere(dimension, count=1000):
    points = np.random.default_rng(dimension).normal(size=(count, dimension + 1))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def test_known_manifolds():
    turn, height = np.random.default_rng(0).uniform([5, 0], [12, 20], (1000, 2)).T
    roll = np.stack([turn * np.cos(turn), height, turn * np.sin(turn)], axis=1)
    for points, truth in [(roll, 2), *((sphere(d), d) for d in (1, 2, 5))]:
        assert mle_dimensions(widened(points), 20).mean() == pytest.approx(truth, rel=0.07)
    assert (
        17 < mle_dimensions(widened(sphere(30)), 20).mean() < 23
    )  # The bias that the manual states.


def test_a_mixture_with_duplicates(local):
    rows = np.vstack([widened(sphere(2, 300)), 9 + widened(sphere(6, 300), 1)]).astype("f4")
    ids = local.add_many(np.vstack([rows, rows[:40]]), "m", 0)
    found = geometry.dimension(local, k=15)
    values = np.array([point.dimension for point in found.points])
    assert [point.state for point in found.points] == ids
    assert (values[:300].mean(), values[300:600].mean()) == pytest.approx((2, 6), rel=0.15)
    assert (found.duplicates, found.distribution.count) == (40, 600)
    assert sum(found.distribution.counts) == 600 and (values[600:] == values[:40]).all()
    nearest = np.sort(cdist(rows, rows))[:, 1:16]
    np.testing.assert_allclose(values[:600], 13 / np.log(nearest[:, -1:] / nearest).sum(axis=1))


def test_rows_of_traces_and_too_few_points(local, monkeypatch):
    for trace in np.split(widened(sphere(3, 400)), 4):
        local.add(np.vstack([np.full(128, 1e4), trace]), "m", 0)
    found = geometry.dimension(local)
    assert (found.sinks, len(found.points), found.points[0].row) == (4, 400, 1)
    assert found.distribution.mean == pytest.approx(3, rel=0.1)
    monkeypatch.setattr("manifold.limits.POINTS", 10)
    few = geometry.dimension(local)
    assert "10 of the 404 rows" in few.warnings[0] and few.k == len(few.points) - 1
    for model, rows, message in [
        ("same", np.ones((9, 3)), "1 distinct point"),
        ("zero", np.zeros((9, 3)), "0 distinct points"),
        ("corners", np.eye(9), "equally far"),
    ]:
        local.add_many(rows, model, 0)
        with pytest.raises(manifold.InvalidInput, match=message):
            geometry.dimension(local, model=model)


def test_health_agrees_with_the_definitions(local, monkeypatch):
    monkeypatch.setattr("manifold.lab.geometry.linalg.VALUES_AT_A_TIME", 7 * 32)
    rows = np.random.default_rng(0).normal(size=(60, 32))
    rows[:, 5] += 400
    rows[:, 9] *= 200
    rows[7] *= 30
    rows[[20, 30]] = rows[10]
    ids = local.add_many(rows.astype(BF16), "m", 0)
    zero = local.add(np.zeros(32), "m", 0)
    rows, found = rows.astype(BF16).astype(np.float64), geometry.health(local)
    norms = np.linalg.norm(rows, axis=1)
    assert (found.norms.median, found.norms.maximum) == pytest.approx(
        (np.median(norms), max(norms))
    )
    assert (found.states, found.large_states, found.warnings) == (61, [ids[7]], [])
    assert {each.dimension for each in found.outlier_dimensions} == {5, 9}
    for each in found.outlier_dimensions:
        column = rows[:, each.dimension]
        expected = column.mean(), column.std(), (column**2).sum() / (rows**2).sum()
        assert (each.mean, each.deviation, each.share) == pytest.approx(expected)
    assert found.background.mean == pytest.approx(1 - pdist(rows, "cosine").mean())
    centred = 1 - pdist(rows - rows.mean(axis=0), "cosine")
    assert found.centered_background.p05 == pytest.approx(np.percentile(centred, 5))
    assert (found.duplicates, found.duplicate_groups) == (2, [[ids[10], ids[20], ids[30]]])
    assert [(each.state, each.flag) for each in found.flagged_states] == [(zero.id, "zero")]

    local.add(np.vstack([1e3 * rows[0], rows[1:4]]), "m", 0)
    mixed = geometry.health(local)
    assert mixed.sinks == 1 and "mixes the policies" in mixed.warnings[0]
    assert geometry.health(local, policy="unspecified") == found
    monkeypatch.setattr("manifold.limits.SELECTED", 25)
    sampled = geometry.health(local)
    assert sampled.states == 25 and "25 of the 62" in sampled.warnings[0]
