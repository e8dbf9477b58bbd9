"""Merging States: their bits, labels, names, models and edges, and what the user did here."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

import manifold
from manifold import limits
from tests.merge import brought, codes, contents, is_on_disk, say
from tests.support import BF16, ids


def vector(seed, width=8):
    return np.random.default_rng(seed).normal(size=width).astype("f4")


def add(store, seed, model="m", **options):
    return store.add(vector(seed), model, 1, **{"origin": f"o{seed}", **options})


def test_states_come_whole_and_only_once(store, source, monkeypatch):
    monkeypatch.setattr(limits, "MERGED", 2)
    labels = {"label": "1", "n": 1, "score": 1.0, "ok": True}
    a = add(source, 0, name="A", text="A fine meal.", metadata=labels)
    source.lineage.declare_root(a)
    b = source.add(np.float64([[1 / 3] * 8, [1e200] * 8]), "m", 1, parents=a)
    source.add(vector(1, 4).astype(BF16), "/models/org/other", 2)
    source.declare_model("org/other", 4, 6, "llama")
    source.derive.normalize(a, name="Unit")
    with pytest.warns(UserWarning, match="No State in this store"):
        add(source, 2, parents=["f" * 32])

    assert store.merge(source.path, dry_run=True).states == 5
    assert len(store) == 0
    report = store.merge(source.path)
    assert report.ok and brought(report) == (5, 0, 0, 0)
    assert contents(store) == contents(source)
    assert store.models() == source.models()
    assert ids(store.search_text("meal")[0].states) == [a.id]

    assert brought(again := store.merge(source)) == (0, 0, 0, 0) and again.present == 5
    source.name(b, "B")
    source.annotate(a, {"split": "test"})
    source.lineage.link(b, add(source, 3))
    assert brought(store.merge(source)) == (1, 0, 0, 2)
    assert contents(store) == contents(source)
    assert store.verify().is_sound


def test_a_second_merge_reads_no_tensor_that_is_here(local, source, monkeypatch):
    add(source, 0)
    local.merge(source)
    new, read, original = add(source, 1), [], source.storage.tensor_bytes
    monkeypatch.setattr(source.storage, "tensor_bytes", lambda at: original(read.extend(at) or at))
    local.merge(source)
    assert ids(read) == [new.id]


def test_what_the_user_did_here_stays(local, source):
    a = add(source, 0, name="A", metadata={"label": "pos", "split": "train"})
    b, gone = add(source, 1, name="B", parents=a), add(source, 2)
    root, other = add(source, 3), add(source, 4, "other")
    local.merge(source)
    local.name(a, "Mine")
    local.name(b, None)
    local.annotate(a, {"label": "neg", "split": None})
    local.lineage.unlink(a, b)
    local.lineage.declare_root(root)
    local.remove(gone)
    local.remove_model(other.model)
    source.lineage.link(a, root)
    before = contents(local)

    report = local.merge(source)
    assert contents(local) == before and len(local.models()) == 1
    assert report.ok and report.removed == 2 and codes(report.notes) == ["kept"] * 6


def test_a_removal_in_the_source_takes_nothing_from_here(local, source):
    a = add(source, 0, name="A", metadata={"label": "pos"})
    b, c = add(source, 1, parents=a), add(source, 2)
    local.merge(source)
    before = contents(local)
    source.name(a, None)
    source.annotate(a, {"label": None})
    source.lineage.unlink(a, b)
    source.erase(c)
    assert codes(local.merge(source).notes) == ["cut_in_source"]
    assert contents(local) == before


def test_names_and_values_that_clash_are_reported_until_they_are_settled(local, source):
    mine, theirs = add(local, 0, name="Ghost"), add(source, 1, name="ghost")
    both = add(local, 2, metadata={"n": 1, "x": 1})
    add(source, 2, metadata={"n": True, "x": 1.0, "new": "yes"})
    for _ in range(2):
        report = local.merge(source)
        assert sorted(codes(report.clashes)) == ["metadata", "name"] and not report.ok
    assert local.get("Ghost") == mine and local.get(theirs.id).name is None
    assert both.metadata == {"n": 1, "x": 1, "new": "yes"} and both.metadata["n"] is not True

    local.name(mine, "My ghost")
    local.annotate(both, {"n": 1})
    assert local.merge(source).ok and local.get("ghost").id == theirs.id
    source.name(theirs, "Spirit")
    assert codes(local.merge(source).clashes) == ["name"]


def test_edges_that_would_close_a_cycle_are_a_clash(local, source):
    add(local, 1, parents=add(local, 0))
    child = add(source, 0, parents=add(source, 1))
    assert codes(local.merge(source).clashes) == ["edge"]
    assert local.get(child.id).ancestry == "broken"


@pytest.mark.parametrize(
    ("here", "there"),
    [
        (("org/m", 4), ("org/m", 8)),
        (("org/m", 8, 12), ("org/m", 8, 24)),
        (("org/m", 8, None, "llama"), ("org/m", 8, None, "gemma")),
        (("/mine/org/m", 8), ("/theirs/org/m", 8)),
    ],
)
def test_two_models_of_one_name_are_never_joined(local, source, here, there):
    local.declare_model(*here)
    source.declare_model(*there)
    state, other = add(source, 0, there[0]), add(source, 1, "other")
    (before,) = local.models()

    (clash,) = local.merge(source).clashes
    assert clash.code == "model" and "--as-model org/m=NAME" in clash.reason
    assert ids(local.states()) == [other.id]
    assert local.merge(source, as_model={"org/m": "theirs"}).ok
    assert local.get(state.id).model == "theirs" and before in local.models()
    with pytest.raises(manifold.NotFound, match="no model 'org/x'"):
        local.merge(source, as_model={"org/x": "theirs"})


def test_a_model_that_was_renamed_here_keeps_its_name(local, source):
    add(source, 0)
    local.merge(source)
    local.rename_model("m", "mine")
    add(source, 1)
    assert local.merge(source).ok
    assert [(model.name, model.states) for model in local.models()] == [("mine", 2)]


def test_a_selection_brings_its_lineage_and_the_text_of_its_sources_on_request(local, source):
    labels = {"score": 0.5, "answer": "Private answer."}
    plus = add(source, 0, text="Private sentence.", metadata=labels)
    minus = say(source, "r1", "Private prompt.", "Ok.", scope="ana", name="Hers")
    minus_too = say(source, "r2", "Private prompt.", "Ok.", "Private more.", "Ok!", scope="ana")
    first = source.derive.normalize(plus)
    second = source.derive.normalize(minus_too, name="Direction")
    add(source, 1, text="Not selected.")

    planned = local.merge(source, [first, second], dry_run=True)
    assert [(each.id, each.via) for each in planned.ancestors] == [
        (state.id, "derived") for state in (plus, minus, minus_too)
    ]
    report = local.merge(source, [first, second])
    assert report == planned.model_copy(update={"dry_run": False})
    assert ids(local.lineage.ancestors(second).states) == [minus_too.id, minus.id]
    assert local.get(second.id).ancestry == "recorded"
    assert local.get(plus.id).metadata == {"score": 0.5} and not is_on_disk(local, b"Private")
    for name in ("Hers", "Direction"):
        assert local.get(name, scope="ana")
        with pytest.raises(manifold.NotFound):
            local.get(name, scope="bob")

    local.merge(source, [first, second], ancestor_text=True)
    source.remove(source.states()[-1])
    assert contents(local) == contents(source)


def test_a_filter_picks_states_in_the_source(local, source):
    kept, _ = (add(source, seed, metadata={"label": seed}) for seed in (1, 2))
    assert local.merge(source, where={"label": 1}).states == 1
    assert ids(local.states()) == [kept.id]
    with pytest.raises(manifold.NotFound):
        local.merge(source, "model/m", where={"label": 3})


def test_a_damaged_state_is_refused_and_the_rest_come(local, source):
    sound = [add(source, seed) for seed in range(2)]
    trace = source.add(np.ones((2, 8), "f4"), "m", 1)
    sound.append(add(source, 2))
    altered = add(source, 3, metadata={"label": "pos"})
    lost = add(source, 4)
    source.close()
    for path in source.path.glob("tables/*/data/*"):
        if lost.id.encode() in path.read_bytes():
            path.unlink()
    source.storage.tensor_files.path(trace.hash).write_bytes(bytes(64))
    with closing(sqlite3.connect(source.path / "catalog.sqlite")) as db, db:
        db.execute("UPDATE details SET metadata = replace(metadata, 'pos', 'neg')")
    report = local.merge(source)
    assert {each.subject for each in report.damaged} == {s.id[:8] for s in (trace, altered, lost)}
    assert ids(local.states()) == ids(sound)


@pytest.mark.parametrize("change", ["policy = 'mean'", "rows = 'x'", "space = 99"])
def test_a_damaged_row_of_states_costs_only_its_state(local, source, change):
    first, damaged, last = (add(source, seed) for seed in range(3))
    source.close()
    with closing(sqlite3.connect(source.path / "catalog.sqlite")) as db, db:
        db.execute(f"UPDATE states SET {change} WHERE id = ?", [damaged.id])
    report = local.merge(source.path)
    assert [each.subject for each in report.damaged] == [damaged.id[:8]]
    assert ids(local.states()) == [first.id, last.id]


def test_a_dry_run_into_a_server_claims_no_count_that_it_lacks(cli, url, source):
    add(source, 0)
    assert "Would merge 1 State.\n" in cli("merge", source.path, "--dry-run", "--store", url)


def test_a_tensor_that_changes_on_the_way_is_refused(local, source, monkeypatch):
    add(source, 0)
    monkeypatch.setattr(source.storage, "tensor_bytes", lambda _: [vector(1).tobytes()])
    assert codes(local.merge(source).damaged) == ["damaged"] and len(local) == 0
