"""The sketch's ceilings are certain, they prune, and keeping them current holds up no query."""

import threading

import numpy as np
import pytest

import manifold
from manifold.search import metrics
from manifold.search.sketch import encoding, kernels, pruning, scan
from manifold.search.sketch.encoding import Basis
from tests.support import BF16, assert_ranks, brute_force
from tests.support.hard_vectors import COUNT, SHAPES, WIDTH, low_rank


def only_index(store):
    (index,) = store.backend.searcher.indexes._open.values()
    return index


@pytest.fixture
def scored(monkeypatch):
    """How many rows each query went on to score in full."""
    counts, best = [], metrics.top_k

    def counting(query, rows, candidates, *rest):
        counts.append(len(candidates))
        return best(query, rows, candidates, *rest)

    monkeypatch.setattr(metrics, "top_k", counting)
    return counts


@pytest.mark.parametrize("shape", SHAPES)
def test_no_score_is_above_its_ceiling(local, sketched, shape, monkeypatch):
    # These bands are multiplied as a run, in groups, and a row at a time.
    monkeypatch.setattr(encoding, "_prefix_lengths", lambda width: [64, 96, 104])
    rng = np.random.default_rng(0)
    vectors = np.tile(SHAPES[shape](rng), 2)[:, :110].astype(np.float32)
    for part in np.split(vectors, [1100]):  # The later rows meet a basis fitted without them.
        local.add_many(part, "m", 0)
        local.search(vectors[0], "m", 0)
    index, pool = only_index(local), np.delete(np.arange(COUNT), [300, 1400])
    sketch, rows = index._sketch_cache._files.current().sketch, index._view.rows
    space, tiers = pruning._space(sketch, rows), set()
    units = vectors / np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    noise = rng.normal(size=(5, 110))
    queries = np.vstack([units[::150], noise / np.linalg.norm(noise, axis=1)[:, None]])

    def check(query, work, scores):
        following = scan.narrow(space, query, work, 1)
        expected = (scores[work.rows] - query.anchor).astype(np.float32)
        assert (work.ceilings[: len(work.rows)] >= expected).all()
        tiers.add(work.tier)
        return following

    for direction in [*queries, *-queries]:  # The top for one is the bottom for the other.
        for gain in (None, rows.norm):
            scores = units @ direction * (1 if gain is None else gain)
            # So great a k keeps most rows in every pass.
            query, work = pruning._begin(space, metrics.LinearScore(direction, gain), pool, 700)
            while work.size:
                if work.tier == scan.WHOLE:
                    (probe,), (known,) = pruning._multiply_together(space, [query])
                    fresh = np.zeros_like(work.progress)
                    check(query, work._replace(probe=probe, known=known, progress=fresh), scores)
                work = check(query, work, scores)
    assert tiers >= {0, 1, 2}


def test_a_pass_does_not_wait_for_a_stalled_helper(local, sketched, monkeypatch):
    def claim_a_chunk(kernel, size, space, query, work, limit):
        work.ceilings[:], work.progress[-1] = -np.inf, 1

    monkeypatch.setattr(kernels, "call_helpers", claim_a_chunk)
    vectors = low_rank(np.random.default_rng(0)).astype(np.float32)
    ids = local.add_many(vectors, "m", 0)
    assert_ranks(local.search(vectors[0], "m", 0), brute_force(vectors, ids, vectors[0]))


@pytest.mark.parametrize("shape", ["low rank", "isotropic", "huge offset", "outlier dimensions"])
@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_few_rows_are_scored_in_full(local, sketched, scored, shape, metric):
    vectors = SHAPES[shape](np.random.default_rng(0))
    local.add_many(vectors, "m", 0)
    local.search_many(vectors[:20], "m", 0, metric=metric)
    assert np.median(scored) < COUNT / 10


def test_a_batch_scores_no_more_rows_than_its_queries_alone(local, sketched, scored):
    vectors = np.random.default_rng(0).normal(size=(3020, 1024)).astype(np.float32)
    queries = vectors[:20]
    local.add_many(vectors[20:], "m", 0)
    local.search_many(queries, "m", 0)
    local.backend.searcher.indexes.wait()
    scored.clear()
    for query in queries:
        local.search(query, "m", 0)
    alone = sum(scored)
    scored.clear()
    local.search_many(queries, "m", 0)
    assert sum(scored) <= 1.1 * alone


def test_rows_with_loose_ceilings_do_not_hide_the_best(local, sketched, scored):
    vectors = low_rank(np.random.default_rng(0))
    vectors[::30, 0] = 1e5  # as the first token of each passage has
    local.add_many(vectors, "m", 0)
    local.search_many(vectors[1:21], "m", 0, metric="standardized")
    assert np.median(scored) < COUNT / 10


def test_at_the_first_users_width_with_the_real_settings(local, scored):
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(900, 20)) @ rng.normal(size=(20, 5376))
    vectors = (signal + rng.normal(size=(900, 5376)) + 9 * rng.normal(size=5376)).astype(BF16)
    vectors[:, 7] = rng.uniform(70_000, 90_000, 900)  # one massive dimension, as Gemma has
    ids = local.add_many(vectors, "gemma", 59)
    local.search_many(vectors[:2], "gemma", 59)
    local.backend.searcher.indexes.wait()
    scored.clear()
    for metric in ("cosine", "dot", "standardized"):
        queries = vectors[:5].astype(np.float64)
        for query, hits in zip(
            queries, local.search_many(queries, "gemma", 59, 10, metric), strict=True
        ):
            assert_ranks(hits, brute_force(vectors, ids, query, metric))
    assert max(scored[:5]) < 200


def test_no_query_waits_for_a_refit(local, sketched, scored, monkeypatch):
    vectors = low_rank(np.random.default_rng(0)).astype(np.float32)
    ids = local.add_many(vectors[:1000], "m", 0)
    local.search(vectors[0], "m", 0)
    go_on, fit = threading.Event(), Basis.fit
    monkeypatch.setattr(Basis, "fit", lambda rows: go_on.wait(60) and fit(rows))

    for row in range(1000, 1040):  # The 1,024th row calls for a refit, which is now held up.
        ids.append(local.add(vectors[row], "m", 0).id)
        assert_ranks(
            local.search(vectors[row], "m", 0), brute_force(vectors[: row + 1], ids, vectors[row])
        )
    assert not list(local.path.glob("cache/*/sketch-11/header.json")) and max(scored) < 100

    go_on.set(), local.backend.searcher.indexes.wait()
    assert_ranks(local.search(vectors[5], "m", 0), brute_force(vectors[:1040], ids, vectors[5]))
    sketches = [path.name for path in local.path.glob("cache/*/sketch-*") if path.is_dir()]
    assert sketches == ["sketch-11"]


def test_two_handles_share_one_growing_cache(local, sketched):
    vectors, other = (
        low_rank(np.random.default_rng(0)).astype(np.float32),
        manifold.open(local.path),
    )
    ids = []
    for step, part in enumerate(np.array_split(vectors, 30)):
        ids += local.add_many(part, "m", 0)
        for store in [local, other][:: 1 if step % 2 else -1][: 1 + step % 3]:
            expected = brute_force(vectors[: len(ids)], ids, part[0])
            assert_ranks(store.search(part[0], "m", 0), expected)
    other.close()


def test_approximate_search_uses_lances_index_and_no_cache(store, local):
    rng = np.random.default_rng(0)
    vectors = np.concatenate(
        [low_rank(np.random.default_rng(0)) + rng.normal(size=WIDTH) for _ in range(4)]
    )
    ids = store.add_many(vectors.astype(np.float32), "m", 0)
    store.add_many(vectors[:50], "m", 1)
    store.remove(ids[1])
    found = store.search_many(vectors[:30], "m", 0, approximate=True)
    assert list(local.path.glob("tables/*/_indices/*")) and not (local.path / "cache").exists()

    exact = store.search_many(vectors[:30], "m", 0)
    shared = [hit in right for hits, right in zip(found, exact, strict=True) for hit in hits]
    assert len(shared) == 300 and np.mean(shared) > 0.9
    assert (found[0].approximate, exact[0].approximate, found[0].pool) == (True, False, 5999)
    new = store.add(vectors[0] * 2, "m", 0)
    assert store.neighbors(ids[0], k=1, approximate=True)[0].state == new
    with pytest.raises(manifold.InvalidInput, match="cosine only"):
        store.neighbors(new, metric="dot", approximate=True)
