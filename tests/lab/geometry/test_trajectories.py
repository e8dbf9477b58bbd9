"""Curves, and basins that are there and not there."""

import itertools
import os

import numpy as np
import pytest
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist, squareform

import manifold
from manifold.lab import geometry
from manifold.lab.geometry import trajectory
from manifold.lab.geometry.records import Trajectories
from tests.support import python

PLANTED = [0, 1, 0, 2, 1, 0, 2, 1, 0, 0]


def walks(random, count=10, rows=30, width=24):
    """Smooth, since each step keeps the last one's course, and in a long cloud."""
    steps = random.normal(size=(count, rows, width)).cumsum(axis=1) / np.arange(1, width + 1) ** 0.7
    return steps.cumsum(axis=1) / rows**1.5


def add(store, traces, model="m"):
    return [store.add(each, model, 4, name=f"{model} {n}").id for n, each in enumerate(traces)]


def planted():
    random = np.random.default_rng(0)
    return walks(random) + random.normal(size=(3, 1, 24))[PLANTED] / 2


def test_walks_from_one_distribution_have_basins_at_the_stated_rate(monkeypatch):
    monkeypatch.setattr(trajectory, "NULL_DRAWS", 199)
    monkeypatch.setattr(trajectory, "_MAX_PARTS", 4)
    random, honest, naive = np.random.default_rng(1), [], []
    for seed in range(200):
        centres = walks(random).mean(axis=1)
        honest.append((division := trajectory.find_clusters(centres, seed)).p <= 0.05)
        naive += (
            [trajectory.score_groups(centres, division.labels, seed).p <= 0.05] if seed < 20 else []
        )
    assert 0.01 <= np.mean(honest) <= 0.08
    assert np.mean(naive) > 0.8  # What a null that did not repeat the picking would say.


def test_planted_basins_are_found_despite_sinks_and_copies(local):
    traces = planted()
    sunk = np.concatenate([np.full((10, 1, 24), 1e4) * np.arange(1, 11)[:, None, None], traces], 1)
    ids = add(local, [*sunk, sunk[1]])
    local.add(np.ones(24), "m", 9)
    found = geometry.trajectories(local)
    assert [curve.basin for curve in found.curves] == [*PLANTED, 1]
    assert found.basins[2].states == [ids[3], ids[6]]
    assert (found.layer, found.sinks, found.curves[2].label) == (4, 11, "m 2")
    assert found.separation.p < 0.02 and found.separation.between > found.separation.null_high

    def scatter(rows):
        return ((rows - rows.mean(axis=0)) ** 2).sum()

    for rows, share in [(traces.mean(1, keepdims=True), "between"), (traces, "rows_between")]:
        within = sum(scatter(np.vstack(rows[np.equal(PLANTED, part)])) for part in range(3))
        assert getattr(found.separation, share) == pytest.approx(
            1 - within / scatter(np.vstack(rows))
        )
    rows = np.vstack([*traces, traces[1]])
    left, spreads, _ = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
    points = np.vstack([curve.points for curve in found.curves])
    np.testing.assert_allclose(np.abs(points), np.abs(left * spreads)[:, :2], atol=1e-8)
    assert found.explained == pytest.approx(spreads[:2] ** 2 / (spreads**2).sum())
    assert found.curves[0].rows == list(range(1, 31))


def test_a_stray_or_a_copy_makes_no_basin(local):
    traces = walks(np.random.default_rng(2))
    traces[0] += 3
    add(local, [*traces, *traces[:3], *traces[:3]])
    found = geometry.trajectories(local)
    assert found.basins == [] and found.separation.p > 0.05 and "6 traces" in found.warnings[0]


def test_named_groups_get_the_exact_permutation_p(local):
    traces = walks(np.random.default_rng(3), count=9)
    ids = add(local, traces)
    found = geometry.trajectories(local, ids, groups={"a": ids[:4], "b": ids[4:8]})
    centres = traces[:8].mean(axis=1) - traces[:8].mean(axis=(0, 1))
    gaps = [np.linalg.norm(centres[[*half]].sum(0)) for half in itertools.combinations(range(8), 4)]
    exact = np.mean(np.array(gaps) >= gaps[0] - 1e-9)
    assert found.group_separation.p == pytest.approx(exact)
    assert [curve.group for curve in found.curves] == [*"aaaabbbb", None]
    for groups, message in [
        ({"a": ids[:4]}, "two or more groups"),
        ({"a": ids[:4], "b": ids[4]}, "has 1 trace"),
        ({"a": ids[:4], "b": ids[3:]}, "in two groups"),
    ]:
        with pytest.raises(manifold.InvalidInput, match=message):
            geometry.trajectories(local, groups=groups)


def test_too_many_divisions_to_try_are_sampled():
    centres, labels = np.random.default_rng(1).normal(size=(14, 3)), np.arange(14) // 7
    centred = centres - centres.mean(axis=0)
    gaps = [
        np.linalg.norm(centred[[*half]].sum(0)) for half in itertools.combinations(range(14), 7)
    ]
    found = trajectory.score_groups(centres, labels, seed=0)
    assert len(found.null) == trajectory.NULL_DRAWS < len(gaps)
    assert found.p == pytest.approx(np.mean(np.array(gaps) >= gaps[0] - 1e-9), abs=0.04)


def test_ward_agrees_with_scipy():
    clouds = np.random.default_rng(0).normal(size=(5, 12, 3))
    ours = trajectory.ward_labels(
        np.array([squareform(pdist(c)) ** 2 for c in clouds]), range(2, 7)
    )
    for cloud, cuts in zip(clouds, ours, strict=True):
        theirs = hierarchy.cut_tree(hierarchy.ward(cloud), range(2, 7)).T
        assert ((cuts[:, None] == cuts[..., None]) == (theirs[:, None] == theirs[..., None])).all()


def test_too_much_is_thinned_and_too_little_is_said(local, monkeypatch):
    add(local, planted())
    add(local, [np.ones((3, 1))] * 2, "still")
    local.add([1.0], "none", 0)
    still = geometry.trajectories(local, model="still")
    assert still.separation is None and "needs 4 different traces" in still.warnings[-1]
    local.add([[1.0], [3.0]], "line", 0)
    assert geometry.trajectories(local, model="line").explained == pytest.approx((1, 0))
    with pytest.raises(manifold.NotFound, match="No traces"):
        geometry.trajectories(local, model="none")
    with pytest.raises(manifold.InvalidInput, match="Several spaces"):
        geometry.trajectories(local, "model/*")
    monkeypatch.setattr("manifold.limits.CURVES", 6)
    monkeypatch.setattr("manifold.limits.POINTS", 18)
    found = geometry.trajectories(local, model="m")
    assert [curve.rows for curve in found.curves] == [[0, 14, 29]] * 6
    assert "6 of the 10" in found.warnings[0] and "3 rows at most" in found.warnings[1]


def test_umap_repeats_and_changes_only_the_picture(local):
    add(local, planted()[:, :3])
    script = (
        "import manifold, sys\n"
        "for _ in range(2):\n"
        "    found = manifold.geometry.trajectories(manifold.open(sys.argv[1]), method='umap')\n"
        "    print(found.model_dump_json())"
    )
    # On 30 rows, numba's compiling takes longer than running without it.
    process = python("-c", script, str(local.path), env={**os.environ, "NUMBA_DISABLE_JIT": "1"})
    first, second = process.communicate()[0].splitlines()
    found, flat = Trajectories.model_validate_json(first), geometry.trajectories(local)
    assert first == second and found.explained is None
    assert (found.basins, found.separation) == (flat.basins, flat.separation)
    apart = pdist([np.mean(curve.points, axis=0) for curve in found.curves])
    together = pdist(np.array(PLANTED)[:, None]) == 0
    assert apart[together].mean() < apart[~together].mean() / 2
