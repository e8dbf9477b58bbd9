"""A State's text and labels: added, annotated, searched, exported, backed up and erased."""

import json
from datetime import date

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

import manifold
from manifold import Conflict, InvalidInput, NotFound, TooLarge
from manifold.cli.demo import SAMPLES
from manifold.schemas.metadata import is_reserved
from tests.support import write_deposit
from tests.support.tiny_models import tiny_engine

ROWS = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)
TYPED = {"label": "pos", "n": 1, "whole": 1.0, "ok": True, "zip": "007", "id": 2**62 + 1, 'é"': 0.1}
SECRET = "Quentin hides the brass key behind the boiler."


def labels(state):
    """Its labels as JSON, in which 1, 1.0, true and "1" differ."""
    return dumped({key: value for key, value in state.metadata.items() if not is_reserved(key)})


def dumped(metadata):
    return json.dumps(metadata, sort_keys=True)


def test_text_and_labels_come_back_with_their_types(store):
    state = store.add(ROWS[0], "m", 1, text="A fine meal.\n", metadata=TYPED | {"gap": np.nan})
    assert (state.text, dumped(state.metadata)) == ("A fine meal.\n", dumped(TYPED))
    table = {"score": np.float32([0.1, np.nan, 2]), "day": [date(2020, 1, 2), None, [1, "é"]]}
    ids = store.add_many(ROWS[[1, 1, 1]], "m", 1, texts=np.array(["a", "a", "b"]), metadata=table)
    assert [(state.text, state.metadata) for state in store.select(ids)] == [
        ("a", {"score": 0.1, "day": "2020-01-02"}),
        ("a", {}),
        ("b", {"score": 2.0, "day": '[1, "é"]'}),
    ]
    assert store.add(ROWS[0], "m", 1).text is None


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"texts": ["a"]}, "for 1 and tensors for 3"),
        ({"texts": "abc"}, "must list a value for each row"),
        ({"texts": [1, 2, 3]}, "must be text"),
        ({"texts": ["a"] * 3, "metadata": [{}]}, "3 texts, and metadata for 1"),
        ({"metadata": {"label": "pos"}}, "must list a value for each row"),
        ({"metadata": {"a": [1, 2, 3], "b": [1]}}, "'b' has 1 cells"),
        ({"metadata": [{"recipe": "x"}] * 3}, "writes the metadata key 'recipe' itself"),
        ({"metadata": [{"photo": object()}] * 3}, "'photo' is a object"),
        ({"metadata": [{"a": "\ud800"}] * 3}, "broken character"),
        ({"metadata": [{"long": "x" * 300_000}] * 3}, "such as 'long'"),
    ],
)
def test_labels_that_do_not_fit_store_nothing(local, given, cause):
    with pytest.raises(InvalidInput, match=cause):
        local.add_many(ROWS, "m", 1, **given)
    assert len(local) == 0


def test_the_server_checks_labels_itself(local, url):
    def post(header):
        file = safetensors.numpy.save({"t": ROWS[:1]}, {"manifold.labels": header})
        return httpx.post(f"{url}/v1/tensors?model=m&layer=1", content=file, trust_env=False)

    for header in ("{", '[{"txet": "a"}]', '[{"metadata": {"text_rows": "[]"}}]', "[{}, {}]"):
        assert post(header).status_code == 422
    state = local.get(post('[{"text": "Hi", "metadata": {"a": [1]}}]').json()["id"])
    assert (state.text, state.metadata) == ("Hi", {"a": "[1]"})


def test_a_repeated_add_fills_gaps_and_overwrites_nothing(local):
    def add(**given):
        return local.add(ROWS[0], "m", 1, origin="run", **given)

    state = add(metadata={"label": 1, "draft": True})
    assert add(text="Words.", metadata={"label": 1, "split": "a"}).id == state.id
    for other in ({"text": "Other."}, {"metadata": {"new": 0, "label": True}}):
        with pytest.raises(Conflict, match="give another origin"):
            add(**other)
    local.annotate(state, {"label": 2, "draft": None})
    add(text="Words.", metadata={"label": 1, "draft": True})
    assert (len(local), state.text, state.metadata) == (1, "Words.", {"label": 2, "split": "a"})


def test_annotations_outlive_an_ingest_and_select_by_their_text(store, tmp_path):
    np.savez(file := tmp_path / "a.npz", x=ROWS, label=[1, 0, 1], ok=[True, False, False])
    ids = store.ingest(file, "m", 1, key="x", axes="sample,width").added
    assert labels(store.get(ids[0])) == dumped({"label": 1, "ok": True})
    assert store.annotate("metadata/label=1", {"label": None, "score": np.float32(0.5)}) == 2
    assert store.annotate(ids, {"score": 0.5}) == 1
    assert not store.ingest(file, "m", 1, key="x", axes="sample,width", restore=True).added
    assert labels(store.get(ids[0])) == dumped({"ok": True, "score": 0.5})
    for pair, found in {"ok=True": ids[:1], "ok=false": ids[1:], "score=0.50": ids}.items():
        assert [state.id for state in store.select(f"metadata/{pair}")] == found
    with pytest.raises(NotFound):
        store.select("metadata/ok=1")


def test_every_key_that_manifold_writes_is_refused(local, tmp_path):
    local.ingest(SAMPLES / "captures")
    chat = [{"role": "user", "content": "Hello there."}]
    local.generate(tiny_engine(), chat, max_tokens=2)
    np.savez(tmp_path / "a.npz", x=ROWS[None], attention_mask=[[1, 1, 0]])
    (trace,) = local.ingest(tmp_path / "a.npz", "m", 1, axes="sample,position,width").added
    local.export(local.derive.reduce(trace, name="Mean"), tmp_path / "a.parquet")
    local.ingest(tmp_path / "a.parquet")
    written = local.storage.labels.keys()
    assert {"text_rows", "recipe", "mask", "exported_name", "token_reduce"} <= set(written)
    for key in written:
        with pytest.raises(InvalidInput, match="itself"):
            local.annotate(trace, {key: None})


def test_annotate_is_all_or_none(local):
    ids = local.add_many(ROWS[:2], "m", 1, metadata=[{}, {"a": "x" * 200_000}])
    with pytest.raises(TooLarge):
        local.annotate(ids, {"b": "x" * 200_000})
    assert local.get(ids[0]).metadata == {}


def test_the_shell_annotates_and_shows(local, cli):
    state = local.add(ROWS[0], "m", 1, text="A fine meal.", metadata={"label": 1, "draft": 1})
    pairs = ["n=2", "x=0.5", "ok=true", "zip=007", 'code="1"', "note=a=b"]
    assert "1 State" in cli("annotate", "metadata/label=1", *pairs, "--remove", "draft")
    assert labels(state) == dumped(
        {"label": 1, "n": 2, "x": 0.5, "ok": True, "zip": "007", "code": "1", "note": "a=b"}
    )
    cli("annotate", state.id, "a=1", "a=2", status=2)
    local.annotate(state, {"label": 0})
    shown = " ".join(cli("show", state.id).split())
    assert "text A fine meal." in shown and "metadata/label 0" in shown
    assert 'added text: "A fine meal."' in cli("find", "meals")


@pytest.mark.parametrize("file", ["states/", "t.parquet", "t.arrow"])
def test_an_export_carries_text_and_labels(local, tmp_path, file):
    added = local.add(ROWS, "m", 1, text=SECRET, metadata={"old": 1})
    (captured,) = local.ingest(write_deposit(tmp_path / "in", "r", ROWS[:1], [1], model="m")).added
    local.annotate([added, captured], TYPED | {"old": None})
    local.export([added, captured], f"{tmp_path}/{file}")
    with manifold.open(tmp_path / "other") as other:
        other.ingest(tmp_path / file)
        found = {(state.text, labels(state)) for state in other.states()}
    assert found == {(SECRET, dumped(TYPED)), (None, dumped(TYPED))}


def test_a_tables_label_columns_keep_their_types(local, tmp_path):
    columns = {"n": [1, None], "p": np.float32([0.1, np.nan]), "ok": [True, False]}
    columns |= {"day": [date(2020, 1, 2), None], "span": ["a", "b"], "v": ROWS[:2].tolist()}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert list(map(labels, local.select(local.ingest(tmp_path / "a.parquet", "m", 1).added))) == [
        dumped({"n": 1, "p": 0.1, "ok": True, "day": "2020-01-02", "file.span": "a"}),
        dumped({"ok": False, "file.span": "b"}),
    ]


def test_a_backup_carries_an_annotation_made_after_a_push(local, tmp_path, s3, bucket):
    state = local.add(ROWS[0], "m", 1, text=SECRET)
    local.push(bucket)
    local.annotate(state, TYPED)
    local.push(bucket)
    with manifold.open(tmp_path / "copy") as copy:
        copy.pull(bucket)
        assert (copy.get(state.id).text, labels(copy.get(state.id))) == (SECRET, dumped(TYPED))


def test_text_search_finds_added_text_and_recall_does_not(local):
    def found(words, **options):
        return [hit.turn.text for hit in local.search_text(words, **options)]

    low, high = (local.add(ROWS[0], "m", layer, text=SECRET) for layer in (1, 2))
    assert [hit.states for hit in local.search_text("keys")] == [[high, low]]
    assert local.recall("Where does Quentin hide the brass key?") == []
    local.add(ROWS[1], "m", 1, text="To be a brass band.")
    local.remember("The key is lost.")
    assert found("brass key")[0] == SECRET and len(found("brass key")) == 3
    assert found("lost key")[0] == "The key is lost."
    assert found("to be") == ["To be a brass band."]
    assert found("brass", scope="ana") == found("brass", speaker="user") == []
    local.remove_many([low, high])
    assert found("brass") == ["To be a brass band."]


@pytest.mark.parametrize("removed_first", [False, True])
def test_erasing_a_state_takes_its_text_and_labels_off_the_disk(local, removed_first):
    local.add(ROWS[1], "m", 1, text="This stays.")
    state = local.add(ROWS[0], "m", 1, text=SECRET, metadata={"who": "Zebedee"})
    local.annotate(state, {"who": "Ottoline", "Wilhelmina": 1})
    assert local.search_text("boiler")
    if removed_first:
        local.remove(state)
    assert local.erase(state).remains == []
    disk = b"".join(path.read_bytes() for path in local.path.rglob("*") if path.is_file())
    assert b"This stays." in disk
    assert [w for w in (b"boiler", b"Zebedee", b"Ottoline", b"Wilhelmina") if w in disk] == []
    assert local.search_text("boiler") == []


def test_an_erasure_names_other_states_with_the_same_text(local):
    first, second = (local.add(row, "m", 1, text=SECRET) for row in ROWS[:2])
    (line,) = local.erase(first).remains
    assert str(second) in line
