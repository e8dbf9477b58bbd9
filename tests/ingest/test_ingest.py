import os
import shutil
import signal

import numpy as np
import pytest

from manifold.ingest import pipeline
from manifold.ingest.watch import watch
from manifold.schemas.ingest import IngestOptions
from tests.support import (
    chat,
    python,
    safetensors_bytes,
    write_aliases,
    write_deposit,
    write_transcript,
)


def codes(notices):
    return sorted(notice.code for notice in notices)


def snapshot(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def test_the_same_file_again_adds_nothing_wherever_it_is(store, inbox):
    path = write_deposit(inbox / "deep" / "er", "a", layers=(1, 2))
    built = write_deposit(inbox, "", token_reduce="built", file_name="mean.safetensors")
    before = snapshot(inbox)
    assert len(store.ingest(inbox).added) == 3
    assert snapshot(inbox) == before
    shutil.copy(path, inbox / "renamed.bin"), built.rename(inbox / "moved.safetensors")
    again = store.ingest(inbox)
    assert (again.added, again.failed, codes(again.skipped)) == ([], [], ["present"] * 3)


def test_identical_tensors_of_two_requests_are_two_states(store, inbox):
    for request in ("control", "mounted"):
        write_deposit(inbox, request, np.float32([[1, 2, 3]]))
    assert len(store.ingest(inbox).added) == 2
    store.lineage.declare_root("control")
    store.lineage.link("control", "mounted")
    assert store.lineage.ancestors("mounted").states == [store.get("control")]
    assert store.compare("control", "mounted").identical


def test_what_is_not_ours_is_skipped(store, inbox):
    write_deposit(inbox, "a")
    write_deposit(inbox, "b", file_name="b.safetensors.partial")
    (inbox / "notes.txt").write_text('She said "role": "user" twice.')
    (inbox / "._a.safetensors").write_bytes(b"\0\5\26\7" + bytes(100))
    (inbox / "weights.safetensors").write_bytes(safetensors_bytes({"w": np.float32([1])}, {}))
    write_transcript(inbox / ".r2-catalog" / "day.jsonl", [{"key": "k", "request_id": "r"}])
    os.mkfifo(inbox / "pipe")
    (inbox / "loop").symlink_to(inbox)
    (inbox / "dangling").symlink_to(inbox / "nowhere")
    report = store.ingest(inbox)
    assert (len(report.added), report.failed) == (1, [])
    assert codes(report.skipped) == ["unexplained", "unfinished", *["unknown_kind"] * 4, "vanished"]
    assert codes(store.ingest([inbox / "notes.txt", inbox / "typo"]).failed) == [
        "invalid_input",
        "not_found",
    ]


def test_a_store_inside_the_folder_is_not_walked(local, inbox):
    local.ingest(write_deposit(inbox, "a"))
    assert codes(local.ingest(inbox.parent).skipped) == ["present"]


ROW = np.float32([[1, 2]])
BAD_DEPOSITS = {
    "do not open like": b"",
    "inside its header": b"\xff\0\0\0\0\0\0\0{",
    "not valid JSON": b"\2\0\0\0\0\0\0\0{x",
    "ends early": safetensors_bytes({"residual": ROW}, {})[:-1],
    "not a valid safetensors": safetensors_bytes({"residual": ROW}, {}) + b"tail",
    "Upgrade Manifold": safetensors_bytes({"residual": ROW}, {"format": "sigcap-v2"}),
    "token_reduce is 'max'": safetensors_bytes({"residual": ROW}, {"token_reduce": "max"}),
    "created_at": safetensors_bytes({"residual": ROW}, {"created_at": "nan"}),
    "rows need [1, 2]": safetensors_bytes({"residual": ROW, "residual.index": ROW.T}, {}),
    "not a token": safetensors_bytes({"residual": ROW, "residual.index": ROW / 4}, {}),
    "means one": safetensors_bytes({"residual": ROW.T}, {"token_reduce": "last"}),
}


def test_bad_files_are_explained_and_do_not_stop_the_batch(store, inbox):
    for number, data in enumerate(BAD_DEPOSITS.values()):
        (inbox / f"{number:02}.safetensors").write_bytes(data)
    write_deposit(inbox, "good")
    report = store.ingest(inbox, model="org/m", layer=3)
    assert len(report.added) == 1
    for words, notice in zip(BAD_DEPOSITS, report.failed, strict=True):
        assert words in notice.reason


def test_a_file_is_taken_whole_or_not_at_all(store, inbox):
    write_deposit(inbox, "a", np.float32([[1, 2], [np.inf, 0]]), layers=(1, 2))
    assert (len(store.ingest(inbox).failed), len(store)) == (1, 0)


def test_a_file_name_need_not_be_text(store, inbox):
    write_deposit(inbox, "a", file_name=os.fsdecode(b"caf\xe9.safetensors"))
    assert store.get(*store.ingest(inbox).added).source == "caf\ufffd.safetensors"


def test_a_dry_run_reports_the_same_and_stores_nothing(store, local, inbox):
    write_aliases(inbox / "names.json", {"Ghost": write_deposit(inbox, "a")})
    write_deposit(inbox, "b", ROW)
    write_transcript(inbox / "t.jsonl", chat("c", "a"))
    rehearsed = store.ingest(inbox, dry_run=True)
    assert (len(store), store.models(), (local.path / "tables").exists()) == (0, [], False)
    assert rehearsed == store.ingest(inbox)
    assert (rehearsed.turns, rehearsed.named, len(rehearsed.failed)) == (2, ["Ghost"], 1)


def test_an_interrupted_ingest_keeps_its_commits_and_resumes(local, inbox, monkeypatch):
    monkeypatch.setattr(pipeline, "_FILES_PER_COMMIT", 4)
    for number in range(10):
        write_deposit(inbox, f"r{number}")

    def interrupt(done, total):
        if done == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        local.ingest(inbox, progress=interrupt)
    assert len(local) == 4
    assert len(local.ingest(inbox).added) == 6


def test_what_the_user_did_outlives_ingest_until_restore(store, inbox):
    files = {request: write_deposit(inbox, request) for request in "abcd"}
    write_aliases(inbox / "names.json", {"First": files["a"], "Last": files["d"]})
    write_transcript(inbox / "t.jsonl", chat("c", *"abcd"))
    store.ingest(inbox)
    original = store.states()
    store.name("First", "Mine"), store.lineage.unlink("a", "b"), store.remove("Last")
    edited = store.states()

    report = store.ingest(inbox)
    assert (report.added, report.failed, store.states()) == ([], [], edited)
    assert {"removed", "cut", "changed"} <= set(codes(report.skipped))

    report = store.ingest(inbox, restore=True)
    assert (report.added, report.restored_edges) == ([original[3].id], 1)
    assert store.states() == original


def test_alias_files(store, inbox):
    deep = write_deposit(inbox, "chatcmpl-a", layers=(1, 9))
    built = write_deposit(inbox, "", token_reduce="built", file_name="contrast.safetensors")
    entries = {"chatcmpl-a": deep, "Deep": deep, "Twin": deep, "Built": built, "a/b": built}
    write_aliases(inbox / "names.json", entries | {"Later": "x-0123abcd.safetensors"})
    report = store.ingest(inbox)
    assert (report.named, codes(report.failed)) == (["Deep", "Built"], ["invalid_input"])
    assert codes(report.skipped) == ["changed", "waiting"]
    assert store.get("deep").layer == 9
    assert store.ingest(write_deposit(inbox, "x")).named == ["Later"]


def test_an_alias_takes_no_name_from_another_state(store, inbox):
    first, second = write_deposit(inbox, "a"), write_deposit(inbox, "b")
    write_aliases(inbox / "names.json", {"Ghost": first})
    store.ingest(inbox)
    report = store.ingest(write_aliases(inbox / "names.json", {"Ghost": second}))
    assert (codes(report.failed), store.get("Ghost")) == (["conflict"], store.get("a"))


def test_watch_follows_a_live_folder(local, inbox):
    looks = watch(local, [str(inbox)], IngestOptions(), interval=0)
    write_deposit(inbox, "m", model="/a/org/m")
    partial = write_deposit(inbox, "a", file_name="0.safetensors.partial")
    (inbox / "names.json").write_text('{"aliases": {"Gho')
    first = next(looks)
    assert (len(first.added), first.failed) == (1, [])

    partial.rename(inbox / "0.safetensors")  # It sorts before the file that was already read.
    write_aliases(inbox / "names.json", {"Ghost": "0.safetensors"})
    write_deposit(inbox, "elsewhere", model="/b/org/m")
    second = next(looks)
    assert (len(second.added), second.named, second.failed) == (1, ["Ghost"], [])
    assert [codes(next(looks).failed) for _ in range(3)] == [["conflict"], [], []]

    local.alias_model("/b/org/m", "org/m")
    assert len(next(looks).added) == 1


def test_the_watch_command_stops_cleanly(local, inbox):
    process = python("-m", "manifold", "ingest", inbox, "--watch", "--store", local.path)
    assert "Watching" in process.stderr.readline()
    write_deposit(inbox, "a")
    assert "Added 1 State" in process.stdout.readline()
    assert "new model" in process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=60), process.returncode, len(local)) == (("", ""), 0, 1)


def test_signals_that_are_not_stored_are_named(store, inbox):
    row, index = np.ones((1, 4), "f4"), np.float32([[0, 3]])
    tensors = {"residual": row, "residual.index": index, "gate": row, "gate.index": index}
    (inbox / "full").write_bytes(safetensors_bytes(tensors, {"model": "m", "tier": "full_raw"}))
    write_deposit(inbox, "plain")
    report = store.ingest(inbox)
    (warning,) = report.warnings
    assert (len(report.added), warning.code) == (2, "left_out") and "['gate']" in warning.reason
