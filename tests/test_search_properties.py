"""Search equals a float64 brute force on data that is built to trip it."""

import numpy as np
import pytest

from tests.support import BF16, assert_ranks, brute_force

COUNT, WIDTH = 1500, 96


def low_rank(rng):
    return rng.normal(size=(COUNT, 6)) @ rng.normal(size=(6, WIDTH)) + 0.1 * isotropic(rng)


def isotropic(rng):
    return rng.normal(size=(COUNT, WIDTH))


def drifting(rng):
    return np.concatenate([low_rank(rng)[:500], low_rank(rng)[:500] + 40, isotropic(rng)[:500]])


SHAPES = {
    "low rank": low_rank,
    "isotropic": isotropic,
    "bfloat16": lambda rng: low_rank(rng).astype(BF16),
    "duplicates": lambda rng: low_rank(rng)[rng.integers(0, 40, COUNT)],
    "scaled twins": lambda rng: (
        isotropic(rng)[np.arange(COUNT) % 90] * 2.0 ** rng.integers(-9, 9, (COUNT, 1))
    ),
    "near ties": lambda rng: isotropic(rng)[np.arange(COUNT) % 9] + 1e-3 * isotropic(rng),
    "huge offset": lambda rng: isotropic(rng) + 1e3 * rng.normal(size=WIDTH),
    "outlier dimensions": lambda rng: isotropic(rng) * np.where(np.arange(WIDTH) % 40, 1, 1e4),
    "tiny and huge norms": lambda rng: low_rank(rng) * 10.0 ** rng.uniform(-35, 35, (COUNT, 1)),
    "sparse": lambda rng: (
        (rng.random((COUNT, WIDTH)) < 0.03) + np.eye(WIDTH)[np.arange(COUNT) % WIDTH]
    ),
    "drift": drifting,
}


# These hold distinct vectors whose scores differ only by float64 rounding, in no one order.
TIED_BY_ROUNDING = {"tiny and huge norms", "sparse"}


def assert_exact(hits, ranking, k, shape):
    if shape not in TIED_BY_ROUNDING:
        assert_ranks(hits, ranking[:k])
    found = [(hit.state.id, hit.score) for hit in hits]
    assert found == sorted(found, key=lambda hit: (-hit[1], hit[0]))
    scores, true = [score for _, score in found], dict(ranking)
    assert scores == pytest.approx([score for _, score in ranking[:k]], rel=1e-12, abs=1e-14)
    assert scores == pytest.approx([true[state_id] for state_id, _ in found], rel=1e-12, abs=1e-14)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("shape", SHAPES)
def test_search_is_exact_through_growth_removals_and_filters(local, shape, seed):
    rng = np.random.default_rng(seed)
    vectors = SHAPES[shape](rng).astype(np.float32)
    ids, sessions, live = [], np.zeros(COUNT), np.zeros(COUNT, bool)
    for session, rows in enumerate(np.split(np.arange(COUNT), [500, 501, 520, 1000])):
        ids += local.add_many(vectors[rows], "m", 0, session=str(session), origin=str(session))
        sessions[rows], live[rows] = session, True
        for row in rng.choice(np.flatnonzero(live), 2, replace=False):
            local.remove(ids[row])
            live[row] = False
        here, here_ids = vectors[live], [ids[row] for row in np.flatnonzero(live)]
        for metric in ("cosine", "standardized", "dot"):
            k, only = int(rng.choice([1, 10, 60])), int(rng.integers(session + 1))
            stored = here[rng.integers(len(here))]
            for query in (stored, -stored, rng.normal(size=WIDTH)):
                hits = local.search(query, "m", 0, k, metric)
                assert_exact(hits, brute_force(here, here_ids, query, metric, COUNT), k, shape)
                hits = local.search(query, "m", 0, k, metric, session=str(only))
                keep = sessions[live] == only
                ranking = brute_force(here, here_ids, query, metric, COUNT, keep)
                assert_exact(hits, ranking, k, shape)
                assert hits.pool == keep.sum()
