from datetime import UTC, datetime

import numpy as np
import pytest

import manifold
from tests.support import assert_ranks, brute_force, chat, requests, write_deposit, write_transcript

METRICS = ["cosine", "standardized", "dot"]


@pytest.fixture
def space(store):
    vectors = np.random.default_rng(0).normal(3, 1, (60, 12)).astype(np.float32)
    vectors[:, 0] = 7  # a constant dimension
    return vectors, store.add_many(vectors, model="m", layer=1)


@pytest.mark.parametrize("metric", METRICS)
def test_neighbours_equal_a_brute_force(store, space, metric):
    vectors, ids = space
    hits = store.neighbors(ids[4], k=100, metric=metric)
    others = np.arange(60) != 4
    assert_ranks(hits, brute_force(vectors, ids, vectors[4], metric, 100, others))
    assert (hits.pool, hits.metric) == (59, metric)


@pytest.mark.parametrize("metric", METRICS)
def test_a_percentile_is_the_share_of_pairs_below(store, space, metric):
    vectors, ids = space
    pairs = [
        s
        for i in range(60)
        for _, s in brute_force(vectors, ids, vectors[i], metric, 60, np.arange(60) > i)
    ]
    for hit in store.search(vectors[0] + 0.3, model="m", layer=1, k=60, metric=metric):
        assert hit.percentile == pytest.approx(100 * np.mean(np.array(pairs) < hit.score), abs=0.1)


def test_percentiles_follow_the_thousand_lowest_ids_as_the_space_changes(local):
    rng = np.random.default_rng(1)
    vectors = (rng.normal(size=(1300, 6)) + 3000).astype(np.float32)  # every cosine is 0.9999999
    stored = {}
    for part in np.split(vectors, [30, 31, 990, 1200]):
        stored |= zip(local.add_many(part, model="m", layer=0), part, strict=True)
        del stored[local.remove(min(stored)).id]
        sample = np.float64([stored[state_id] for state_id in sorted(stored)[:1000]])
        units = sample / np.linalg.norm(sample, axis=1, keepdims=True)
        pairs = (units @ units.T)[np.triu_indices(len(units), 1)]
        for hit in local.search(vectors[0] + 1, model="m", layer=0, k=2000)[::25]:
            assert hit.percentile == pytest.approx(100 * np.mean(pairs < hit.score), abs=0.01)


def test_statistics_need_twenty_states(store):
    vectors = np.random.default_rng(0).normal(size=(20, 4))
    first, second, *_ = store.add_many(vectors[:19], model="m", layer=0)
    assert {hit.percentile for hit in store.neighbors(first)} == {None}
    assert store.compare(first, second).standardized is None
    with pytest.raises(manifold.InvalidInput, match=r"needs 20 States.*has 19"):
        store.neighbors(first, metric="standardized")
    store.add(vectors[19], model="m", layer=0)
    assert store.neighbors(first, metric="standardized")[0].percentile > 50


def test_a_batch_equals_its_single_searches(store, space):
    vectors, _ = space
    batch = store.search_many(vectors[:5], "m", 1, k=3)
    assert batch == [store.search(vector, "m", 1, k=3) for vector in vectors[:5]]
    assert (batch[0].pool, store.search_many(vectors[:0], "m", 1)) == (60, [])


def test_a_trace_is_searched_by_its_mean(store):
    store.add([[2, 0], [0, 6]], model="m", layer=0)
    assert store.search([1, 1], model="m", layer=0, metric="dot")[0].score == 4


def test_a_layer_without_states_says_which_layers_have_some(store, cli):
    store.declare_model("m", 2)
    assert store.search([1, 1], "m", 0) == []
    for layer in [*range(1, 15), 20]:
        store.add([1, 2], "m", layer)
    store.remove(store.add([1, 2], "m", 17))
    for search in (
        lambda: store.search([1, 1], "m", 0),
        lambda: store.search([1, 1], "m", 17),
        lambda: store.search([1, 1], "m", 20, site="final_norm", approximate=True),
        lambda: store.search_many([[1, 1]], "m", 15),
        lambda: store.mutual_neighbors("m", 15),
    ):
        with pytest.raises(manifold.NotFound, match="m layers 1 to 14, 20"):
            search()
    assert "m layers 1 to 14, 20" in cli("mutual", "--layer", 0, status=1)


@pytest.mark.parametrize("approximate", [False, True])
def test_filters_apply_before_the_cut(store, inbox, approximate):
    for hour, request in enumerate("abcde"):
        labels = {
            "session": "it's late\\" if hour > 2 else "",
            "token_reduce": ["last", "mean"][hour % 2],
        }
        write_deposit(
            inbox, request, np.float32([[9, hour]]), created_at=str(3600 * hour), **labels
        )
    write_transcript(inbox / "t.jsonl", chat("one", "a", "c") + chat("two", "b", "d"))
    store.ingest(inbox)

    def nearest(**filters):
        hits = store.neighbors("a", k=1, approximate=approximate, **filters)
        return requests(hit.state for hit in hits), hits.pool

    assert nearest() == (["b"], 4)
    assert nearest(named_only=True) == ([], 0)
    store.name("e", "Far")
    assert nearest(named_only=True) == (["e"], 1)
    assert nearest(policy="last") == (["c"], 2)
    assert nearest(session="it's late\\") == (["d"], 2)
    assert nearest(since="1970-01-01T02:00", until=datetime(1970, 1, 1, 4, tzinfo=UTC)) == (
        ["c"],
        2,
    )
    assert nearest(since=3 * 3600, policy="last") == (["e"], 1)
    assert (nearest(since="1971"), nearest(until="1971")) == (([], 0), (["b"], 4))
    assert nearest(conversation="same") == (["c"], 1)
    assert nearest(conversation="other") == (["b"], 3)
    with pytest.raises(manifold.InvalidInput, match="no recorded conversation"):
        store.neighbors("e", conversation="same")
    with pytest.raises(TypeError, match="sesion"):
        nearest(sesion="it's late\\")


@pytest.mark.parametrize("k", [1, 3])
def test_mutual_neighbours(store, space, k):
    vectors, ids = space
    near = {
        (ids[row], other)
        for row in range(60)
        for other, _ in brute_force(vectors, ids, vectors[row], k=k, keep=np.arange(60) != row)
    }
    pairs = store.mutual_neighbors(k=k)
    assert {(p.a.id, p.b.id) for p in pairs} == {
        (a, b) for a, b in near if a < b and (b, a) in near
    }
    assert [p.score for p in pairs] == sorted((p.score for p in pairs), reverse=True)
    store.add(vectors[0], model="m", layer=2)
    with pytest.raises(manifold.InvalidInput, match="m layer 1; m layer 2"):
        store.mutual_neighbors()


def test_mutual_neighbours_see_names_given_since_the_last_search(store, space):
    _, ids = space
    assert store.mutual_neighbors(named_only=True) == []
    store.name(ids[0], "One"), store.name(ids[1], "Two")
    (pair,) = store.mutual_neighbors(named_only=True)
    assert {pair.a.name, pair.b.name} == {"One", "Two"}


def test_compare(store):
    a, b = store.add_many([[3, 4], [4, 3]], model="m", layer=0)
    found = store.compare(a, b)
    assert (found.cosine.score, found.dot.score, found.norms) == (0.96, 24, (5, 5))
    assert (found.distance, found.identical) == (pytest.approx(2**0.5), False)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"vector": [0] * 12}, manifold.InvalidInput, "all zeros"),
        ({"vector": [np.nan] * 12}, manifold.InvalidInput, "NaN"),
        ({"vector": [1e308] * 12, "metric": "dot"}, manifold.InvalidInput, "overflow"),
        ({"vector": [1, 2]}, manifold.Incompatible, "2 wide, but m is 12"),
        ({"vector": np.ones((2, 12))}, manifold.InvalidInput, "one vector"),
        ({"model": "n"}, manifold.NotFound, "The store has: m"),
        ({"k": 0}, manifold.InvalidInput, "from 1 to"),
        ({"k": 10**9}, manifold.InvalidInput, "from 1 to"),
        ({"metric": "l2"}, manifold.InvalidInput, "standardized"),
        ({"since": "yesterday"}, manifold.InvalidInput, "ISO 8601"),
    ],
)
def test_a_bad_query_gets_a_clear_error(store, space, change, error, words):
    with pytest.raises(error, match=words):
        store.search(**{"vector": [1] * 12, "model": "m", "layer": 1, **change})


def test_the_mean_of_a_space_has_no_standardized_direction(store):
    store.add_many([[n, 1] for n in range(1, 22)], model="m", layer=0)
    with pytest.raises(manifold.InvalidInput, match="equals the space's mean"):
        store.search([11, 5], model="m", layer=0, metric="standardized")
    hits = store.search([12, 5], model="m", layer=0, k=21, metric="standardized")
    assert [hit.score for hit in hits] == [1] * 10 + [0] + [-1] * 10


def test_a_query_of_any_magnitude_has_the_same_cosines(store, space):
    vectors, ids = space
    for scale in (1e-300, 1e300):
        hits = store.search(vectors[0].astype(np.float64) * scale, model="m", layer=1)
        assert_ranks(hits, brute_force(vectors, ids, vectors[0]))
