"""Search equals a float64 brute force on data that is built to trip it."""

import numpy as np
import pytest

from tests.support import assert_ranks, brute_force
from tests.support.hard_vectors import COUNT, SHAPES, WIDTH

# These hold distinct vectors whose scores differ only by float64 rounding, in no one order.
TIED_BY_ROUNDING = {"tiny and huge norms", "sparse"}


def assert_exact(hits, ranking, k, shape):
    if shape not in TIED_BY_ROUNDING:
        assert_ranks(hits, ranking[:k])
        return
    found = [(hit.state.id, hit.score) for hit in hits]
    assert found == sorted(found, key=lambda hit: (-hit[1], hit[0]))
    scores, true = [score for _, score in found], dict(ranking)
    assert scores == pytest.approx([score for _, score in ranking[:k]], rel=1e-12, abs=1e-14)
    assert scores == pytest.approx([true[state_id] for state_id, _ in found], rel=1e-12, abs=1e-14)


@pytest.mark.parametrize(("seed", "way"), [(0, "plain"), (1, "sketched"), (2, "sketched")])
@pytest.mark.parametrize("shape", SHAPES)
def test_search_is_exact_through_growth_removals_and_filters(local, request, shape, seed, way):
    if way == "sketched":
        request.getfixturevalue(way)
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
            queries = np.array([stored, -stored, *rng.normal(size=(4, WIDTH))])
            batch = local.search_many(queries, "m", 0, k, metric)
            assert batch == [local.search(query, "m", 0, k, metric) for query in queries]
            for query, hits in zip(queries[:3], batch, strict=False):
                assert_exact(hits, brute_force(here, here_ids, query, metric, COUNT), k, shape)
                hits = local.search(query, "m", 0, k, metric, session=str(only))
                keep = sessions[live] == only
                ranking = brute_force(here, here_ids, query, metric, COUNT, keep)
                assert_exact(hits, ranking, k, shape)
                assert hits.pool == keep.sum()
