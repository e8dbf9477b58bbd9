"""A map's arithmetic against other computations, and its verdict against simulated spaces."""

import numpy as np
import pytest
from scipy.linalg import orthogonal_procrustes
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from manifold.lab.maps import regression
from manifold.lab.maps.records import why_not_accepted


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


@pytest.mark.parametrize("count", [12, 60])
def test_ridge_is_scikit_learns_and_without_a_penalty_least_squares(count):
    x, y = normal(count, 20) * 3 + 50, normal(count, 7) - 9
    penalty = 0.3 * count * x.var(axis=0).mean()
    assert np.allclose(regression.LinearSolver(x).ridge(y, 0.3), Ridge(penalty).fit(x, y).coef_.T)
    plain = np.linalg.lstsq(x - x.mean(0), y - y.mean(0), rcond=1e-9)[0]
    assert np.allclose(regression.LinearSolver(x).ridge(y, 0), plain)


@pytest.mark.parametrize("widths", [(6, 6), (4, 9), (9, 4)])
def test_procrustes_is_scipys_on_padded_rows_with_the_best_scale(widths):
    x = normal(50, widths[0])
    y = x @ normal(*widths) + normal(50, widths[1], seed=1)
    xc, yc = x - x.mean(0), y - y.mean(0)
    padded = [np.pad(each, [(0, 0), (0, max(widths) - each.shape[1])]) for each in (xc, yc)]
    turn = orthogonal_procrustes(*padded)[0][: widths[0], : widths[1]]
    (scale,) = np.linalg.lstsq((xc @ turn).reshape(-1, 1), yc.ravel())[0]
    assert np.allclose(regression.LinearSolver(x).procrustes(y), scale * turn)


def test_the_strength_is_the_best_under_a_plain_cross_validation():
    x, groups = normal(60, 30), np.arange(60) // 4
    y = x @ normal(30, 5) + 4 * normal(60, 5)

    class Relative(Ridge):
        def fit(self, x, y):
            self.alpha *= len(x) * x.var(axis=0).mean()
            return super().fit(x, y)

    near = regression.STRENGTHS[12:20]
    folds = PredefinedSplit(groups % 5)
    errors = [((cross_val_predict(Relative(s), x, y, cv=folds) - y) ** 2).sum() for s in near]
    assert 0 < np.argmin(errors) < len(near) - 1
    assert regression.best_strength(x, y, groups) == near[np.argmin(errors)]


def test_ties_share_their_credit(monkeypatch):
    monkeypatch.setattr(regression, "_CHUNK_VALUES", 300)
    targets = normal(40, 5)
    for constant in (np.zeros(5), targets[3]):
        assert regression.score_pairs(
            np.tile(constant, (40, 1)), targets
        ).hits.sum() == pytest.approx(1)
    targets[1] = targets[0]
    assert regression.score_pairs(targets, targets).hits.tolist() == [0.5, 0.5] + [1] * 38


def is_accepted(seed, method, relation, held_out_groups):
    """Conversations of five pairs, whose States lie close together on either side."""
    random, groups = np.random.default_rng(seed), np.arange(5 * (10 + held_out_groups)) // 5
    x, y = random.normal(size=(2, groups[-1] + 1, 3))[:, groups]
    x, y = (each + 0.3 * random.normal(size=each.shape) for each in (x, y))
    y = relation * x[:, ::-1] + y
    training = regression.PairedRows(x[:50], y[:50], groups[:50])
    held_out = regression.PairedRows(x[50:], y[50:], groups[50:] - 10)
    strength = 0.1 if method == "ridge" else None
    scored = regression.fit_and_score(training, held_out, method, strength, seed)
    return why_not_accepted(scored.mean, scored.shuffled, regression.SIGNIFICANCE) is None


@pytest.mark.parametrize("method", ["ridge", "procrustes"])
def test_unrelated_spaces_are_almost_never_accepted_and_related_ones_are(method):
    assert sum(is_accepted(seed, method, 0, 5 + seed % 4) for seed in range(200)) <= 2
    assert sum(is_accepted(seed, method, 10, 8) for seed in range(20)) >= 19
