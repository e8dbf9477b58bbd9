"""Labels on their way through pandas and Polars, and selections of any size."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import manifold
from manifold import limits
from manifold.codecs import prompt_tables
from tests.support import ids

VECTORS = np.random.default_rng(0).normal(size=(7, 4)).astype(np.float32)
COLUMNS = {"label": ["pos", "neg"] * 3 + [None], "score": [0.5, None, 1.5, 2.0, 2.5, 3.0, 3.5]}


@pytest.fixture
def added(local):
    return local.add_many(VECTORS, "org/m", 5, metadata=COLUMNS)


def column(store, key):
    return [state.metadata.get(key) for state in store.states()]


@pytest.mark.parametrize("library", [pd, pl])
def test_a_frame_goes_in_and_comes_out(local, library):
    local.add_many(VECTORS, "org/m", 5, metadata=library.DataFrame(COLUMNS))
    assert {key: column(local, key) for key in COLUMNS} == COLUMNS
    table = local.to_arrow("model/*")
    frame = table.to_pandas() if library is pd else pl.from_arrow(table)
    assert np.array_equal(np.stack(frame["vector"].to_list()), VECTORS)
    assert local.annotate(frame["id"], {"twice": frame["score"] * 2}) == 6
    assert column(local, "twice") == [1, None, 3, 4, 5, 6, 7]
    local.annotate(frame["id"], library.DataFrame({"rank": range(7)}))
    assert column(local, "rank") == [*range(7)]


@pytest.mark.parametrize("library", [pd, pl])
def test_the_empty_rows_that_end_a_frame_are_no_prompts(library):
    frame = library.DataFrame({"text": ["Good.", "Bad.", None], "label": ["pos", None, None]})
    assert prompt_tables.from_value(frame) == (["Good.", "Bad."], [{"label": "pos"}, {}])
    with pytest.raises(manifold.InvalidInput, match="Row 2 has no prompt"):
        prompt_tables.from_value(library.DataFrame({"text": ["A", None], "label": ["a", "b"]}))


def test_an_array_gives_each_state_its_own_value(store, added):
    assert store.annotate(added[::-1], {"guess": np.arange(7), "probe": "v1"}) == 7
    assert column(store, "guess") == [6, 5, 4, 3, 2, 1, 0] and set(column(store, "probe")) == {"v1"}
    store.annotate(None, [{"guess": None}, {"a": 1}, {}], where={"label": "pos"})
    assert column(store, "guess")[:3] == [None, 5, 4] and column(store, "a")[:3] == [None, None, 1]
    for labels, problem in [
        ({"guess": np.arange(6)}, "labels for 6 States, and the selection has 7"),
        ({"guess": [*range(7)]}, "as long as the selection"),
        ({"guess": np.arange(7), "b": np.arange(6)}, "differ in length"),
    ]:
        with pytest.raises(manifold.InvalidInput, match=problem):
            store.annotate(added, labels)
    store.annotate(added, {"tags": ["a", "b"]})
    assert set(column(store, "tags")) == {'["a", "b"]'}


def test_a_selection_may_be_larger_than_one_reply(store, local, added, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "SELECTED", 2)
    assert ids(store.select("model/*")) == ids(store.select([*added, added[0]])) == added
    assert ids(store.select(where={"label": "pos"})) == added[0:6:2]
    assert np.array_equal([item["vector"] for item in store.dataset("model/*")], VECTORS)
    assert store.annotate("model/*", {"seen": True}) == 7
    with manifold.open(tmp_path / "other") as other:
        assert other.merge(store, "model/*").states == 7
        assert other.remove_until("2999", where={"seen": True}).states == 7
    with pytest.raises(manifold.TooLarge):
        store.derive.mean("model/*")


@pytest.mark.parametrize(
    ("selection", "where", "hint"),
    [
        (None, {"label": "Pos"}, "Did you mean 'pos'"),
        (None, "label=pos,neg", "repeat --where"),
        (None, {"layer": 5}, r"model/\*@12"),
        ("label=pos", None, "metadata/label=pos"),
        ("@5", None, r"model/\*@12"),
        ({"label": "pos"}, None, "Pass it as `where`"),
    ],
)
def test_a_slip_in_a_selection_is_named(local, added, selection, where, hint):
    with pytest.raises(manifold.ManifoldError, match=hint):
        local.select(selection, where=where)


def test_a_search_tells_a_misspelt_class_from_an_absent_one(local, added):
    assert local.neighbors(added[0], where={"label": "mixed"}) == []
    with pytest.raises(manifold.NotFound, match="Did you mean 'neg'"):
        local.neighbors(added[0], where={"label": "NEG"})


def test_show_gives_programs_the_labels(cli, local):
    state = local.add(VECTORS[0], "org/m", 5, text="Good.", metadata={"score": 0.5})
    shown = cli("show", state.id, "--json")
    assert (shown["id"], shown["text"], shown["metadata"]) == (state.id, "Good.", {"score": 0.5})
