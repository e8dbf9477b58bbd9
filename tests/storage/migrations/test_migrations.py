"""Migrating a store as it is opened. tests/backup/test_migrations.py has pushes and pulls."""

import json
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path

import lancedb
import numpy as np
import pytest

import manifold
from manifold.storage.migrations import steps
from tests.backup.support import rows, seen
from tests.formats import fill
from tests.storage.migrations.support import (
    LATER,
    NOW,
    assert_verifies,
    format_of,
    later_manifold,
    sql,
)
from tests.support import ROOT, output_of, python

OPEN_LATER = """
import sys, manifold
from tests.storage.migrations.support import later_manifold
with later_manifold(then="import time; migrate = lambda migration: time.sleep(1)"):
    import manifold.store
    print("ready", flush=True)
    input()
    print(len(manifold.open(sys.argv[1])))
"""

HOLD_OPEN = """
import sys, manifold, numpy
store = manifold.open(sys.argv[1])
print("open", flush=True)
input()
store.add(numpy.ones((2, 8), "f4"), "org/m", 2, name="Meanwhile")
"""

OPEN_READ_ONLY = """
import os, sys, manifold, manifold.store
from tests.storage.migrations.support import later_manifold
with later_manifold(int(sys.argv[2])):
    from manifold.storage.migrations import steps
    steps.FOLDER.chmod(0o755)
    if is_root := os.getuid() == 0:  # Whom no permission stops.
        os.setresuid(65534, 65534, 0)
    try:
        manifold.open(sys.argv[1])
    except manifold.Unavailable as error:
        print(error)
    if is_root:
        os.setresuid(0, 0, 0)
"""


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    with manifold.open(folder / "store") as store:
        fill(store, folder / "inbox")
        store.add_many(rows(32, width=512), "wide", 0)
        store.remove(store.add(rows(1), "org/m", 2))  # So that no row has the last seq.
        return store.path, seen(store)


@pytest.fixture
def old(template, tmp_path):
    """A closed store of the current format."""
    return shutil.copytree(template[0], tmp_path / "old")


@pytest.fixture
def before(template):
    return template[1]


def assert_whole(root, before):
    with manifold.open(root, create=False) as store:
        assert seen(store) == before
        assert_verifies(store)
    assert not (root / "migration").exists()


def table_of(store, model="org/m"):
    name = next(each.table for each in store.models() if each.name == model)
    return lancedb.connect(store.path / "tables").open_table(name)


def files_in(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_the_steps_are_numbered_without_gaps_or_twins():
    names = sorted(path.stem for path in steps.FOLDER.glob("format_*"))
    assert names == [f"format_{number:03d}" for number in range(1, NOW + 1)]


def test_opening_runs_each_step_once_and_keeps_everything(old, before, caplog):
    with later_manifold():
        assert_whole(old, before)
        assert_whole(old, before)
    assert caplog.text.count(f"from format {NOW} to {LATER}") == 1
    assert format_of(old) == LATER
    receipts = sql(old, "SELECT document, crc FROM receipts")
    assert receipts and all(zlib.crc32(text.encode()) == crc for text, crc in receipts)
    sizes = {state["id"]: len(data) for state, data, _ in before["states"]}
    assert dict(sql(old, "SELECT * FROM derived_sizes")) == sizes
    assert sql(old, "SELECT note FROM token_runs") == [("a; b",)]


def test_a_step_rewrites_the_tables_and_no_cache_outlives_it(old):
    with manifold.open(old) as store:
        trace = store.get("trace")
        query, table = store.get("Ghost").tensor[0], table_of(store).to_arrow().to_pylist()
        scores = {h.state.id: h.score for h in store.search(query, "org/m", 2, metric="dot")}
    for row in table:
        row["vector"] = [value * (1 + (row["id"] == trace.id)) for value in row["vector"]]
    scores[trace.id] *= 2
    with later_manifold(), manifold.open(old) as store:
        assert table_of(store).to_arrow().to_pylist() == table
        hits = store.search(query, "org/m", 2, metric="dot")
        assert {hit.state.id: hit.score for hit in hits} == pytest.approx(scores)
        store.add(rows(3), "org/m", 2)
        assert_verifies(store)


def test_a_rewrite_keeps_an_emptied_table_and_drops_the_rows_of_a_killed_write(old):
    with manifold.open(old) as store:
        store.remove_many(store.states("tiny"))
        store.declare_model("unused", 4)
        table = table_of(store)
        live = table.to_arrow()
        stray = live.slice(0, 1).to_pylist()[0]
        table.add([stray, stray | {"id": "0" * 32}, stray | {"seq": 999}])
    with later_manifold(), manifold.open(old) as store:
        assert table_of(store).to_arrow()["id"].to_pylist() == live["id"].to_pylist()
        assert table_of(store, "tiny").count_rows() == 0
        store.add(np.ones(2), "tiny", 0)
        store.add(np.ones(4), "unused", 0)
        assert_verifies(store)


def test_a_new_store_has_the_schema_of_a_migrated_one(old, tmp_path):
    with later_manifold():
        manifold.open(old).close()
        with manifold.open(tmp_path / "new") as new:
            assert new.storage.revisions.is_blank()
    schema = "SELECT name, sql FROM sqlite_master ORDER BY name"
    assert sql(new.path, schema) == sql(old, schema)
    assert sql(new.path, "PRAGMA journal_mode") == [("wal",)]


def test_a_rebuilt_table_does_not_reuse_the_keys_of_removed_rows(old):
    counters = sql(old, "SELECT * FROM sqlite_sequence ORDER BY name")
    assert dict(counters)["states"] > sql(old, "SELECT max(seq) FROM states")[0][0]
    with later_manifold():
        manifold.open(old).close()
    assert sql(old, "SELECT * FROM sqlite_sequence ORDER BY name") == counters


def test_room_that_a_step_frees_is_given_back(old):
    with manifold.open(old) as store, store.storage.write():
        store.storage.db.run("INSERT INTO cuts VALUES (hex(zeroblob(1000000)), '')")
    with later_manifold(
        NOW, then="migrate = lambda migration: migration.db.run('DELETE FROM cuts')"
    ):
        manifold.open(old).close()
    assert (old / "catalog.sqlite").stat().st_size < 1_000_000


def test_a_step_that_fails_leaves_the_format_before_it(old, before):
    step = """
def migrate(migration):
    migration.db.run_script("DELETE FROM edges; DROP TABLE cuts;")
    migration.rewrite_tables(lambda batch: batch.drop_columns(["vector"]))
    raise KeyboardInterrupt
"""
    with later_manifold(then=step), pytest.raises(KeyboardInterrupt):
        manifold.open(old)
    assert format_of(old) == LATER and not (old / "migration").exists()
    with later_manifold():
        assert_whole(old, before)


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_a_whole_store_of_one_format(old, before, tmp_path):
    out = tmp_path / "killed"
    output_of(python("-m", "tests.storage.migrations.mishaps", "kill", old, out, cwd=ROOT))
    formats, swaps = set(), set()
    for copy in out.iterdir():
        formats.add(found := format_of(copy))
        if found == LATER:
            swaps.add(((copy / "tables").exists(), any(copy.glob("migration/tables-*"))))
        elif any(copy.glob("migration/*")) or found == NOW:
            with later_manifold(found):  # The user may go back to the Manifold that they had.
                assert_whole(shutil.copytree(copy, tmp_path / f"back-{copy.name}"), before)
        with later_manifold():
            assert_whole(copy, before)
    assert formats == set(range(NOW, LATER + 1))
    assert swaps == {(True, True), (False, True), (True, False)}


@pytest.mark.parametrize("start", [NOW, LATER - 1], ids=["in the catalog", "in the tables"])
@pytest.mark.slow
def test_a_full_disk_leaves_a_whole_store_of_one_format(old, before, tmp_path, start):
    with later_manifold(start):
        manifold.open(old).close()
    out = tmp_path / "filled"
    process = python("-m", "tests.storage.migrations.mishaps", "fill", old, out, cwd=ROOT)
    errors = json.loads(output_of(process))
    assert any("its migration failed" in error and "Make room" in error for error in errors)
    assert {format_of(copy) for copy in out.iterdir()} >= {start, LATER}
    for copy in out.iterdir():
        found = format_of(copy)
        assert found == LATER or not any(copy.glob("migration/*"))  # It takes no room with it.
        for format in (found, LATER):
            with later_manifold(format):
                assert_whole(copy, before)


@pytest.mark.slow
def test_of_several_processes_one_migrates_and_the_others_wait(old, before):
    processes = [python("-c", OPEN_LATER, old, cwd=ROOT, stdin=subprocess.PIPE) for _ in range(3)]
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        print(file=process.stdin, flush=True)
    outputs, logs = zip(*(process.communicate(timeout=300) for process in processes), strict=True)
    assert set(outputs) == {f"{len(before['states'])}\n"}, logs
    assert "".join(logs).count("Migrating") == 1


@pytest.mark.slow
def test_a_store_that_an_older_process_has_open_is_not_migrated(old, monkeypatch):
    monkeypatch.setattr("manifold.storage.migrations.runner._IN_USE_TIMEOUT", 0.1)
    with python("-c", HOLD_OPEN, old, stdin=subprocess.PIPE) as older:
        assert older.stdout.readline() == "open\n"
        with later_manifold(), pytest.raises(manifold.Unavailable, match="process has it open"):
            manifold.open(old)
        assert format_of(old) == NOW and not (old / "migration").exists()
        print(file=older.stdin, flush=True)
        output_of(older)
    with later_manifold(), manifold.open(old) as store:
        assert store.get("Meanwhile").rows == 2
        assert_verifies(store)


def test_an_older_manifold_cannot_come_back_to_a_migrated_store(old):
    (older := manifold.open(old)).close()  # Its next call connects again.
    with later_manifold():
        manifold.open(old).close()
    untouched = files_in(old)
    for call in (lambda: manifold.open(old), older.states, lambda: older.add(rows(1), "m", 0)):
        with pytest.raises(manifold.Incompatible, match=f"format {LATER}.*up to {NOW}. Upgrade"):
            call()
    assert files_in(old) == untouched


@pytest.mark.parametrize(
    ("format", "folder_mode", "reason"),
    [(NOW, 0o555, "even to read"), (LATER, 0o555, ""), (LATER, 0o777, "must be migrated")],
)
@pytest.mark.slow
def test_a_read_only_store_is_explained_and_untouched(template, format, folder_mode, reason):
    with tempfile.TemporaryDirectory() as scratch:  # Another user may not enter `tmp_path`.
        Path(scratch).chmod(0o755)
        root = shutil.copytree(template[0], Path(scratch, "store"))
        untouched = files_in(root)
        (root / "catalog.sqlite").chmod(0o444)
        root.chmod(folder_mode)
        message = output_of(python("-c", OPEN_READ_ONLY, root, str(format), cwd=ROOT))
        assert "is read-only" in message and reason in message and "copy it" in message
        assert files_in(root).items() >= untouched.items()


def test_a_damaged_tensor_that_a_step_needs_stops_it_and_is_named(old, before):
    with manifold.open(old) as store:
        trace = store.get("trace")
    path = next(old.glob(f"tensors/*/{trace.hash}"))
    whole = path.read_bytes()
    path.write_bytes(bytes(len(whole)))
    with later_manifold():
        with pytest.raises(manifold.Damaged, match=f"still in format {NOW}.*{trace.id[:8]}"):
            manifold.open(old)
        path.write_bytes(whole)
        assert_whole(old, before)


def test_a_migration_does_not_give_a_damaged_row_a_fresh_checksum(old):
    sql(old, "UPDATE turns SET text = 'Changed.' WHERE key = 1")
    with later_manifold(), pytest.raises(manifold.Damaged, match="Row 1 of turns"):
        manifold.open(old)
    assert format_of(old) == NOW


def test_a_table_that_a_step_adds_has_checksums(old):
    with later_manifold(), manifold.open(old) as store:
        with store.storage.write():
            store.storage.db.run("INSERT INTO stickers VALUES ('a', 'star')")
        assert_verifies(store)
        sql(old, "UPDATE stickers SET sticker = 'moon'")
        assert [fault.row for fault in store.verify().damaged] == ["a of stickers"]


def test_tables_are_not_rewritten_by_a_catalog_that_is_older_than_they_are(old):
    catalog = (old / "catalog.sqlite").read_bytes()
    with manifold.open(old) as store:
        store.add(rows(1, seed=7), "org/m", 2)
    (old / "catalog.sqlite").write_bytes(catalog)
    tables = files_in(old / "tables")
    with later_manifold(), pytest.raises(manifold.Damaged, match="older than its tables"):
        manifold.open(old)
    assert files_in(old / "tables") == tables
