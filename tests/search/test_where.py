"""`where`, against a plain Python filter and a float64 brute force."""

import json
import operator
from unittest.mock import patch

import numpy as np
import pytest
import urllib3
from hypothesis import given, settings
from hypothesis import strategies as st

import manifold
from manifold import InvalidInput, NotFound
from manifold.schemas.where import parse
from manifold.storage.catalog.label_columns import EMPTY, KINDS
from tests.support import assert_ranks, brute_force, chat, ids, write_deposit, write_transcript

ROWS = [
    {"label": ["pos", "neg", "mixed"][n % 3], "fold": n % 10, "score": n / 120, "ok": n % 2 == 0}
    | {"day": f"2026-01-{n % 28 + 1:02}"}
    | ({"rare": 1} if n in (7, 90) else {})
    for n in range(120)
]
FILTERS = [
    ({"label": "pos"}, lambda row: row["label"] == "pos"),
    ({"rare": 1.0}, lambda row: "rare" in row),
    ({"ok": np.True_, "fold": np.arange(9)}, lambda row: row["ok"] and row["fold"] < 9),
    ({"score": {"gt": 0.25, "lte": 0.5}}, lambda row: 0.25 < row["score"] <= 0.5),
    ({"day": {"lt": "2026-01-10"}}, lambda row: row["day"] < "2026-01-10"),
    ({"label": []}, lambda row: False),
    (["fold=1", "fold=2", "score>=0.5"], lambda row: row["fold"] in (1, 2) and row["score"] >= 0.5),
    ("ok=false", lambda row: not row["ok"]),
]


def mask(keep, rows=ROWS):
    return np.array([bool(keep(row)) for row in rows])


@pytest.fixture
def space(local):
    vectors = np.random.default_rng(0).normal(3, 1, (120, 32)).astype(np.float32)
    texts = [f"Sentence {n} is about a kiln." for n in range(120)]
    return vectors, np.array(local.add_many(vectors, "m", 1, texts=texts, metadata=ROWS))


def test_every_search_and_listing_keeps_what_python_does(store, space, sketched):
    vectors, stored = space
    query, listed = vectors[0] + 0.5, stored.tolist()
    plain = {hit.state.id: hit.percentile for hit in store.search(query, "m", 1, k=120)}
    for where, keep in FILTERS:
        kept = mask(keep)
        for metric in ("dot", "standardized", "cosine"):
            hits = store.search(query, "m", 1, 3, metric, where=where)
            assert_ranks(hits, brute_force(vectors, listed, query, metric, 3, kept))
            assert hits.pool == kept.sum()
        assert [hit.percentile for hit in hits] == [plain[hit.state.id] for hit in hits]
        assert store.search_many(query[None], "m", 1, 3, where=where) == [hits]
        others = brute_force(vectors, listed, vectors[0], k=3, keep=kept & (stored != stored[0]))
        assert_ranks(store.neighbors(listed[0], 3, where=where), others)
        paired = {s.id for p in store.mutual_neighbors(where=where) for s in (p.a, p.b)}
        assert paired <= set(stored[kept]) and bool(paired) == kept.any()
        assert ids(store.states(where=where)) == stored[kept].tolist()
        assert store.page(where=where, limit=1).total == kept.sum()
        found = store.search_text("kiln", 200, where=where)
        assert {state.id for hit in found for state in hit.states} == set(stored[kept])


VALUES = st.one_of(
    st.booleans(),
    st.sampled_from(["", "1", "a", "é", "true"]),
    st.sampled_from([-1, 0, 1, 1.0, -0.0, 0.1, 2**53, 2**53 + 1, 2.0**53, 2**63 - 1, 1e300]),
)
OPERATORS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}


@settings(max_examples=150)
@given(
    st.lists(st.dictionaries(st.integers(0, 11), st.none() | VALUES), max_size=4),
    st.lists(VALUES, max_size=12)
    | st.dictionaries(st.sampled_from([*OPERATORS]), VALUES, min_size=1),
    st.sampled_from([0, 100]),
)
def test_a_column_that_was_edited_compares_exactly_and_by_type(edits, wanted, few):
    column, values = EMPTY, {}
    for edit in edits:
        fresh = {seq: value for seq, value in edit.items() if value is not None}
        with patch("manifold.storage.catalog.label_columns._EDITS_WORTH_A_SORT", few):
            column = column.updated(np.array([*edit], np.int64), fresh)
        values = {seq: value for seq, value in values.items() if seq not in edit} | fresh
    assert column.seqs.tolist() == sorted(values)
    for kind, held in column.values.items():
        assert held == sorted({value for value in values.values() if KINDS[type(value)] == kind})

    def holds(compare, a, b):
        return all(isinstance(a, k) == isinstance(b, k) for k in (bool, str)) and compare(a, b)

    def keeps(value):
        if isinstance(wanted, list):
            return any(holds(operator.eq, value, each) for each in wanted)
        return all(holds(OPERATORS[name], value, bound) for name, bound in wanted.items())

    met = column.meets(*parse({"k": wanted}), column.ranks_of(np.arange(12)))
    assert met.tolist() == [seq in values and keeps(values[seq]) for seq in range(12)]


def test_another_writers_changes_show_at_once(local, space):
    vectors, stored = space

    def found():
        hits = local.search(vectors[0], "m", 1, k=120, where={"rare": {"gte": 1}})
        return {hit.state.id for hit in hits}

    assert found() == {stored[7], stored[90]}
    with manifold.open(local.path) as other:
        other.annotate(stored[7], {"rare": None})
        other.annotate(stored[8], {"rare": 2})
        assert found() == {stored[8], stored[90]}
        low, high = (other.add(vectors[1], "m", 1, metadata={"rare": n}) for n in (0.5, 1.5))
        assert found() == {stored[8], stored[90], high.id}
        other.remove_many([stored[90], low])
        assert found() == {stored[8], high.id}


def test_a_filter_narrows_a_selection_for_whatever_takes_one(store, space):
    vectors, stored = space
    train = mask(lambda row: row["fold"] < 8)
    pos, neg = (mask(lambda row, label=label: row["label"] == label) for label in ("pos", "neg"))
    where = {"fold": {"lt": 8}}
    assert ids(store.select(where=where)) == stored[train].tolist()
    assert ids(store.select([stored[9], "metadata/fold=1"], where=where)) == stored[1::10].tolist()
    assert store.select([], where=where) == store.remove_many([], where=where) == []

    wide = vectors.astype(np.float64)
    direction = store.derive.difference("metadata/label=pos", "metadata/label=neg", where=where)
    expected = wide[pos & train].mean(axis=0) - wide[neg & train].mean(axis=0)
    np.testing.assert_allclose(direction.tensor[0], expected, atol=1e-6)
    np.testing.assert_allclose(store.derive.mean(where=where).tensor[0], wide[train].mean(axis=0))

    assert store.annotate(None, {"split": "train"}, where=where) == train.sum()
    assert ids(store.remove_many(where={"split": "train"})) == stored[train].tolist()
    with pytest.raises(NotFound, match="fits the filter"):
        store.select("model/m", where=where)
    for nothing in (None, {}):
        with pytest.raises(InvalidInput, match="Give a selection"):
            store.remove_many(where=nothing)


def test_analyses_and_the_approximate_search_take_a_filter(local, space):
    vectors, stored = space
    local.add_many(vectors, "m", 2, metadata=[{"label": "neg"}] * 120)
    where, kept = {"label": "pos"}, stored[::3].tolist()
    plane = manifold.geometry.projection(local, layer=1, where=where)
    assert [point.state for point in plane.points] == kept and plane.states == 40
    assert manifold.geometry.health(local, where=where) == manifold.geometry.health(local, kept)
    assert manifold.geometry.dimension(local, where=where).distribution.count == 40
    (layer,) = manifold.geometry.divergence(local, where=where).layers
    assert (layer.layer, layer.states) == (1, 40)
    loose = local.search(vectors[0], "m", 1, approximate=True, where=where)
    assert_ranks(
        loose, brute_force(vectors, stored.tolist(), vectors[0], keep=np.isin(stored, kept))
    )
    assert loose.pool == 40

    traces = [local.add(vectors[:3], "m", 3, metadata={"n": n}) for n in range(2)]
    rows = local.search_positions(traces[0], where={"n": 1})
    assert {hit.state.id for hit in rows.hits} == {traces[1].id} and rows.pool == 3


def test_a_filter_that_could_never_match_says_why(store, space):
    for where, error, message in [
        ({"lable": "pos"}, NotFound, "Did you mean 'label'"),
        ({"zzz": 1}, NotFound, "include 'day', 'fold'"),
        ({"fold": "1"}, InvalidInput, "'fold' are numbers, so '1' can never match"),
        ({"fold": [1, True]}, InvalidInput, "True can never match"),
        ({"ok": 1}, InvalidInput, "are booleans"),
        ({"label": {"gt": 1}}, InvalidInput, "are text"),
        ({"fold": {"$gt": 1}}, InvalidInput, "takes gt, gte"),
        ({"fold": float("nan")}, InvalidInput, "no State's value equals"),
        (["fold!=1"], InvalidInput, "not a filter"),
        (["fold==1"], InvalidInput, "not a filter"),
        (['{"fold": 1'], InvalidInput, "one whole object"),
        (len, InvalidInput, "must be a dict"),
    ]:
        with pytest.raises(error, match=message):
            store.neighbors(space[1][0], where=where)
        with pytest.raises(error, match=message):
            store.select(where=where)


def test_text_search_and_recall_filter_turns_and_tell_nothing_of_another_scope(local, inbox):
    for name, scope in (("a", "ana"), ("b", "ana"), ("c", "bob")):
        turns = chat(name, name, text="My kiln is hot.")
        local.ingest(
            [write_deposit(inbox, name), write_transcript(inbox / "t.jsonl", turns)], scope=scope
        )
    local.annotate("a", {"topic": 1})
    local.annotate("b", {"topic": 2})
    local.annotate(["c", local.derive.normalize("c")], {"topic": "x", "diagnosis": "flu"})

    ana = {"scope": "ana", "where": {"topic": 2}}
    assert {hit.turn.conversation for hit in local.search_text("kiln", **ana)} == {"b"}
    for asked in ({"text": "Is my kiln hot?"}, {"vector": local.get("a").tensor}):
        assert [offer.state.conversation for offer in local.recall(**asked, **ana)] == ["b"]
    for search in (local.search_text, local.recall):
        for key in ("diagnosis", "diagnosi"):
            for scope, hint in (("ana", "include 'topic'.$"), ("", "gives States keys")):
                with pytest.raises(NotFound, match=hint):
                    search("kiln", scope=scope, where={key: "flu"})
        with pytest.raises(InvalidInput, match="are numbers, so"):
            search("kiln", scope="ana", where={"topic": "x"})


def test_the_shell_reads_a_value_as_text_or_a_number(local, space, cli):
    odd = local.add(space[0][0], "m", 1, metadata={"fold": "1"})
    listed = cli("ls", "--where", "fold=1", "--json")["states"]
    assert [state["id"] for state in listed] == [*space[1][1::10], odd.id]
    assert cli("ls", "--where", 'fold="1"', "--json")["total"] == 1
    both = ("--where", "label=pos", "--where", "score<0.1")
    assert "pool of 4 States" in cli("neighbors", odd.id, *both)
    assert "would remove 4 States" in cli("rm", *both, status=1)
    cli("annotate", "seen=true", *both)
    assert "Removed 4 States" in cli("rm", "--where", "seen=true", "--yes")


@pytest.mark.slow
def test_a_query_string_takes_terms_or_json(space, url):
    for where in (["fold=1", "label=pos"], [json.dumps({"fold": 1, "label": "pos"})]):
        fields = [("where", term) for term in where]
        assert urllib3.request("GET", f"{url}/v1/states", fields=fields).json()["total"] == 4
        path = f"/v1/states/{space[1][0]}/neighbors"
        assert urllib3.request("GET", url + path, fields=fields).json()["pool"] == 4
    with manifold.connect(url) as remote:
        assert len(remote.select(where={"fold": range(20_000)})) == 120
        with pytest.raises(manifold.TooLarge, match="travel in a URL"):
            remote.states(where={"fold": range(20_000)})
