"""Push, pull, snapshots and status, when nothing goes wrong but the user."""

import json
import shutil
import sqlite3
from contextlib import closing

import lance
import lancedb
import numpy as np
import pytest

import manifold
from manifold.cli.demo import SAMPLES
from manifold.storage.spool import Spool
from tests.backup.support import rows, seen
from tests.formats import fill
from tests.support import (
    assert_ranks,
    brute_force,
    chat,
    dialogue,
    ids,
    write_aliases,
    write_deposit,
    write_transcript,
)


def table_rows(store):
    tables = lancedb.connect(store.path / "tables")
    return {
        model.name: tables.open_table(model.table).to_arrow().sort_by("seq").to_pylist()
        for model in store.models()
    }


def test_a_pull_gives_the_same_store(local, other, inbox, bucket):
    fill(local, inbox)
    local.ingest(SAMPLES / "captures")
    pushed, pulled = local.push(bucket), other.pull(bucket)
    assert pushed.snapshot == pulled.snapshot and pulled.snapshot.states == len(local)
    assert seen(other) == seen(local) and table_rows(other) == table_rows(local)
    assert other.propositions() == local.propositions() != []
    assert other.search_text("code word") == local.search_text("code word") != []
    assert other.ingest(inbox).added == []  # What was removed stays removed.


def test_pushes_are_packed_and_incremental_and_rewrite_no_key(local, faulty, bucket, objects):
    matrix = rows(3000, 256)
    first = local.add_many(matrix, "m", 0)[0]
    whole = local.push(bucket)
    assert (whole.objects, whole.bytes) == (len(objects.sizes()), sum(objects.sizes().values()))
    assert whole.objects == 4 and matrix.nbytes < whole.bytes < 1.5 * matrix.nbytes

    local.add(rows(1, 256, seed=1), "m", 0)
    assert local.push().bytes < whole.bytes / 20
    for number in range(33):  # Enough commits for a compaction.
        local.add(rows(1, 256, seed=2 + number), "m", 0)
    assert len(lance.dataset(next(local.path.glob("tables/*"))).get_fragments()) < 33
    assert local.push().bytes < whole.bytes / 5
    local.name(first, "First")
    assert local.push().bytes < whole.bytes / 20 and objects.manifest(4)["tensors"] == []

    assert not local.push().changed and len(objects.sizes("snapshots/")) == 4
    written = [path for method, path, _ in faulty.seen if method == "PUT"]
    assert len(written) == len(set(written)) == len(objects.sizes())


def test_a_pull_fetches_only_what_is_new_and_readers_see_it(local, other, folder, url):
    matrix = rows(3000, 256)
    known = local.add_many(matrix, "m", 0)
    local.add(np.ones((3, 4)), "doomed", 0)
    local.push(folder)
    whole = other.pull(folder)
    query = rows(1, 256, seed=1)[0]
    with manifold.open(other.path) as reader:
        nearest = reader.search(query, "m", 0)[0].state.id
        local.remove(nearest)
        local.remove_model("doomed")
        local.push()
        known.append(local.add(query, "m", 0, name="Query").id)
        local.push()
        assert other.pull().bytes < whole.bytes / 10 and not other.pull().changed

        keep = np.array(known) != nearest
        expected = brute_force([*matrix, query], known, query, keep=keep)
        assert_ranks(reader.search(query, "m", 0), expected)
        assert ids(hit.state for hit in reader.search(query, "m", 0, named_only=True)) == known[-1:]
    assert table_rows(other) == table_rows(local)
    assert len(list(other.path.glob("tables/*"))) == 1 and not list(other.path.glob("tensors/*/*"))

    other.name(known[0], "From the other side")  # The stores may take turns.
    assert other.push().bytes < whole.bytes / 10
    local.pull()
    assert manifold.connect(url).get("From the other side").id == known[0]


def test_a_catalog_of_many_segments_and_packs_can_grow_and_shrink(
    local, other, folder, monkeypatch
):
    monkeypatch.setattr("manifold.backup.catalog_chunks.SEGMENT", 2**16)
    monkeypatch.setattr("manifold.backup.catalog_chunks._PACK_BYTES", 2**14)
    local.add_many(rows(5), "m", 0)
    for change in (lambda: local.add_many(rows(900), "big", 0), lambda: local.remove_model("big")):
        change()
        with closing(sqlite3.connect(local.path / "catalog.sqlite")) as catalog:
            catalog.execute("VACUUM")
        local.push(folder)
        other.pull(folder)
        assert ids(other.states()) == ids(local.states())
    assert seen(other) == seen(local)


def test_a_long_history_is_pulled_whole(local, other, folder):
    for seed in range(12):
        local.add(rows(1, seed=seed), "mn"[seed % 2], 0)
        local.push(folder)
    other.pull(folder)
    assert seen(other) == seen(local) and len(list(other.path.glob("tables/*/data/*"))) == 2


def test_text_search_follows_a_pull_though_each_store_indexes_alone(local, other, inbox, folder):
    local.ingest(write_transcript(inbox / "a.jsonl", dialogue("a", "Walrus ivory.", "Noted.")))
    local.push(folder)
    other.pull(folder)
    for _ in range(3):
        other.extract_again()
    assert len(other.search_text("walrus")) == 2
    said = dialogue("b", "The walrus sleeps on a long cold beach.", "So be it.", "Why?", "Tired.")
    local.ingest(write_transcript(inbox / "b.jsonl", said))
    local.extract_again()
    local.push()
    other.pull()
    assert other.search_text("walrus") == local.search_text("walrus")


def test_earlier_snapshots_stay_restorable_and_cannot_hide_later_ones(local, other, bucket):
    state = local.add(rows(1), "m", 0, name="Precious")
    local.push(bucket)
    before = seen(local)
    local.remove(state)
    local.push()
    other.pull(bucket, snapshot=1)
    assert seen(other) == before
    with pytest.raises(manifold.Conflict, match="does not descend from snapshot 2"):
        other.push()
    with pytest.raises(manifold.Conflict, match="new folder"):
        local.pull(snapshot=1)
    assert other.push(f"{bucket}-restored").snapshot.number == 1
    assert other.pull(bucket).snapshot.number == 2 and len(other) == 0
    with pytest.raises(manifold.NotFound, match="newest is 2"):
        other.pull(snapshot=3)


def test_of_two_copies_of_a_folder_only_the_first_may_push(local, bucket, objects, tmp_path):
    local.add(rows(1), "m", 0)
    local.push(bucket)
    local.close()
    with manifold.open(shutil.copytree(local.path, tmp_path / "copy")) as copy:
        local.add(rows(1, seed=1), "m", 0)
        mine = copy.add(rows(1, seed=2), "m", 0)
        local.push()
        before = objects.sizes()
        with pytest.raises(manifold.Conflict, match="does not descend"):
            copy.push()
        with pytest.raises(manifold.Conflict, match="never overwrites"):
            copy.pull()
        copy.push(f"{bucket}-mine")  # Being backed up elsewhere does not make its work expendable.
        with pytest.raises(manifold.Conflict, match="never overwrites"):
            copy.pull(bucket)
        assert objects.sizes() == before and copy.states()[-1] == mine


def test_strangers_neither_push_nor_pull(local, other, folder):
    local.add(rows(1), "m", 0)
    local.push(folder)
    other.declare_model("n", 4)
    for call in (other.push, other.pull):
        with pytest.raises(manifold.Conflict):
            call(folder)
    assert [model.name for model in other.models()] == ["n"] and other.status().url is None


def test_every_kind_of_work_counts_and_upkeep_does_not(local, other, inbox, folder):
    write_deposit(inbox, "a")
    write_aliases(inbox / "names.json", {"B": write_deposit(inbox, "b")})
    write_transcript(inbox / "talk.jsonl", chat("talk", "a", "b", text="The key is blue."))
    local.ingest(inbox)
    local.add_many(rows(300), "m", 0, origin="fixed")
    local.push(folder)

    local.ingest(inbox)
    local.add_many(rows(300), "m", 0, origin="fixed")
    local.extract_again()
    local.search(rows(1)[0], "m", 0, approximate=True)
    local.verify(repair=True)
    with pytest.raises(manifold.Conflict):
        local.add(rows(1), "m", 0, name="B")
    assert local.status().backed_up

    exported = b"\n".join(p.model_dump_json().encode() for p in local.propositions())
    mount = {"model": "org/m", "engine": "toy", "alpha": 0.5, "layer": 3, "request_ids": ["e"]}
    for work in (
        lambda: local.name("a", "A"),
        lambda: local.lineage.unlink("A", "B"),
        lambda: local.lineage.link("A", "B"),
        lambda: local.lineage.declare_root(local.states()[-1]),
        lambda: local.declare_model("m", 8, blocks=4),
        lambda: local.alias_model("em", "m"),
        lambda: local.import_propositions(exported),
        lambda: local.import_propositions(exported),
        lambda: local.report_mount("A", **mount, expected=1, counted=1),
        lambda: local.forget("talk"),
        lambda: local.remove("A"),
    ):
        work()
        assert not local.status().backed_up
        assert local.push().changed and local.status().backed_up
    other.pull(folder)
    other.name("B", None)  # A store that was pulled watches itself too.
    assert not other.status().backed_up


def test_status_needs_no_network(store, local, faulty, inbox, bucket):
    local.add_many(rows(3), "m", 0)
    status = store.status()
    assert (status.url, status.backed_up, status.new_states) == (None, False, 3)
    pushed = local.push(bucket)
    faulty.seen.clear()
    assert store.status().backed_up and store.status().snapshot == pushed.snapshot
    local.add(rows(1), "m", 0)
    local.ingest(write_transcript(inbox / "talk.jsonl", chat("talk", "a")))
    Spool(local.path, "engine").put(b"{}")
    status = store.status()
    assert (status.states, status.new_states, status.new_turns, status.spooled) == (4, 1, 2, 1)
    assert not status.backed_up and faulty.seen == []


def test_the_endpoint_is_remembered_and_keys_are_not(local, bucket, faulty, s3_endpoint):
    faulty.fault = lambda *_: 403  # It is where the environment points.
    local.add(rows(1), "m", 0)
    local.push(bucket, endpoint_url=s3_endpoint)
    local.add(rows(1), "m", 0)
    assert local.push().snapshot.number == 2 and faulty.seen == []
    with pytest.raises(manifold.InvalidInput, match="cannot carry keys"):
        local.push(endpoint_url=s3_endpoint.replace("//", "//testkey:testsecret@"))
    local.close()
    files = [path.read_bytes() for path in local.path.rglob("*") if path.is_file()]
    assert not any(b"testsecret" in data or b"testkey" in data for data in files)


def test_the_commands(cli, local, bucket, tmp_path):
    local.add_many(rows(2), "m", 0)
    assert "No backup of 2 States" in cli("status")
    assert "no backup yet" in cli("push", status=1)
    assert "not a bucket's URL" in cli("push", "gs://bucket/lab", status=1)
    assert "no snapshots" in cli("snapshots", bucket)
    assert f"Pushed snapshot 1 (2 States, 0 turns) to {bucket}" in cli("push", f"{bucket}/")
    assert "Nothing new" in cli("push") and "holds the whole store" in cli("status")
    local.add(rows(1), "m", 0, name="New")
    assert "Not yet backed up: 1 State" in cli("status")
    assert cli("push", "--json")["snapshot"]["number"] == 2
    local.name("New", "Newer")
    assert "Not yet backed up: edits" in cli("status")
    assert cli("status", "--json") == json.loads(local.status().model_dump_json())

    elsewhere = ["--store", tmp_path / "new"]
    listed = cli("snapshots", bucket, "--json", *elsewhere)["snapshots"]
    assert [(each["number"], each["states"]) for each in listed] == [(1, 2), (2, 3)]
    assert "no backup at" in cli("pull", f"{bucket}-typo", *elsewhere, status=1)
    assert not (tmp_path / "new").exists()
    assert "Pulled snapshot 1 (2 States" in cli("pull", bucket, "--snapshot", 1, *elsewhere)
    assert "Pulled snapshot 2 (3 States" in cli("pull", *elsewhere)


def test_a_bucket_is_not_taken_for_a_folder(cli, inbox, monkeypatch):
    monkeypatch.chdir(inbox)
    for words in (["ls"], ["ingest", "."], ["status"], ["demo", "--no-serve"]):
        assert "manifold pull URL" in cli(*words, "--store", "s3://bucket/lab", status=1)
    with pytest.raises(manifold.InvalidInput, match="is a backup"):
        manifold.open("s3://bucket/lab")
    assert list(inbox.iterdir()) == []


def test_reading_a_waiting_alias_again_is_no_work(local, folder, inbox):
    local.ingest(write_aliases(inbox / "names.json", {"Late": "late-0123abcd.safetensors"}))
    local.push(folder)
    local.ingest(inbox)
    assert local.push().objects == 0
