"""The archives open whole: in this Manifold, and in a later one that has to migrate them."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import manifold
from manifold.storage.catalog.erasures import Erasures
from tests.backup.support import content
from tests.formats import CHAT_MODEL, contents, full_contents, record_spool
from tests.storage.migrations.support import LATER, NOW, assert_verifies, format_of, later_manifold
from tests.support import write_deposit

HERE = Path(__file__).parent


def assert_holds(found, stored):
    """Later versions may add fields, and may change nothing that was there."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            if key != "extractor_version":  # A newer extractor extracts again.
                assert_holds(found[key], value)
    elif isinstance(stored, list):
        for item, value in zip(found, stored, strict=True):
            assert_holds(item, value)
    else:
        assert found == stored


@pytest.fixture(params=[NOW, LATER], ids=["this Manifold", "a later one"])
def reader_format(request):
    with later_manifold(request.param):
        yield request.param


only_format_1 = pytest.mark.parametrize("expected", ["format-1.tar.xz"], indirect=True)


@pytest.fixture(params=sorted(path.name for path in HERE.glob("format-*.tar.xz")))
def expected(request, tmp_path):
    """Unpack an archive into `tmp_path`, and return what its writer read back."""
    shutil.unpack_archive(HERE / request.param, tmp_path, filter="data")
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.fixture
def backup(expected, tmp_path):
    """The archive's backup: a bucket's objects, as files."""
    return tmp_path / "bucket"


def assert_remembers_edits(store, folder):
    """It remembers what was removed and cut, and what it was waiting for."""
    again = store.ingest(folder / "inbox")
    assert (again.added, again.turns, again.failed) == ([], 0, [])
    assert store.get("b@1").ancestry == "unknown"
    assert store.ingest(write_deposit(folder, "c", layers=(2,))).named == ["Late"]
    assert len(store.lineage.ancestors("d@2").states) == 3


def test_the_small_store_opens_whole(tmp_path, reader_format):
    shutil.unpack_archive(HERE / "format-1.zip", tmp_path)
    with manifold.open(tmp_path / "store", create=False) as store:
        stored = json.loads((tmp_path / "contents.json").read_text())
        assert_holds(contents(store, ["talk", "e"]), stored)
        assert_remembers_edits(store, tmp_path)


@only_format_1
def test_migration_clears_what_an_old_erasure_left_in_the_index(expected, tmp_path):
    root = tmp_path / "store"
    with closing(sqlite3.connect(root / "catalog.sqlite")) as db, db:
        (turn,) = db.execute("SELECT min(turn) FROM erased_turns").fetchone()
        db.execute("REPLACE INTO turn_terms (rowid, terms) VALUES (?, 'axolotlit')", (turn,))
        db.execute(
            "INSERT INTO propositions VALUES (?, 0, 9, 'fact', 0, ?, NULL, 'rules', '1')",
            (turn, '["axolotlitis"]'),
        )
    with manifold.open(root) as store:
        assert store.verify().is_sound
    assert not any(b"xolotl" in path.read_bytes() for path in root.glob("catalog.sqlite*"))


def test_an_archive_has_rows_in_every_table_and_nobodys_paths(expected, tmp_path):
    with closing(sqlite3.connect(tmp_path / "store" / "catalog.sqlite")) as catalog:
        tables = catalog.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        empty = [t for (t,) in tables if not catalog.execute(f"SELECT 1 FROM {t}").fetchall()]
    # Only a kill or a damaged backup leaves rows in these.
    assert set(empty) <= {"pending_turns", "partial_pull"}
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        assert not any(top in path.read_bytes() for top in (b"/tmp/", b"/home/", b"/Users/")), path


def test_the_store_opens_whole(expected, tmp_path, reader_format):
    with manifold.open(tmp_path / "store", create=False) as store:
        assert format_of(store.path) == reader_format
        assert_holds(store.status().model_dump(mode="json"), expected["status"])
        assert_holds(full_contents(store), expected["snapshots"][-1])
        assert_verifies(store)
        assert_remembers_edits(store, tmp_path)
        assert [turn.text for turn in store.turns("secret")] == ["", ""]  # Erased, for good.


def test_the_spooled_exchanges_are_recorded_as_they_would_have_been(
    expected, tmp_path, reader_format
):
    with manifold.open(tmp_path / "store", create=False) as store:
        assert store.status().spooled == 2
        record_spool(store, tmp_path / "captures")
        assert_holds(full_contents(store), expected["recorded"])
        assert store.receipts("Waited")[0].verified
        assert not any(store.path.glob("spool/*/*.refused"))


def test_every_snapshot_restores_whole(expected, backup, tmp_path, reader_format):
    for number, stored in enumerate(expected["snapshots"], 1):
        with manifold.open(tmp_path / f"restored-{number}") as store:
            store.pull(backup, snapshot=number)
            assert_holds(full_contents(store), stored)
            assert_verifies(store)


def test_both_stores_go_on_along_the_backups_history(expected, backup, tmp_path, reader_format):
    with (
        manifold.open(tmp_path / "store", create=False) as store,
        manifold.open(tmp_path / "behind", create=False) as behind,
    ):
        assert not store.push(backup).changed
        assert_holds(full_contents(behind), expected["snapshots"][0])
        behind.pull(backup)
        assert_holds(full_contents(behind), expected["snapshots"][-1])

        record_spool(store, tmp_path / "captures")
        assert store.push().snapshot.number == len(expected["snapshots"]) + 1
        behind.pull()
        assert_holds(full_contents(behind), expected["recorded"])
        assert_verifies(behind)


def test_a_prune_takes_an_old_erasure_out_of_the_backup(expected, backup, tmp_path):
    assert b"My PIN is 7391" in content(backup)
    with manifold.open(tmp_path / "store") as store, manifold.open(tmp_path / "behind") as behind:
        assert store.prune(backup, keep=5).kept == []
        assert b"My PIN is 7391" not in content(backup)
        behind.pull(backup)
        assert_holds(full_contents(behind), expected["snapshots"][-1])


@only_format_1
def test_old_snapshots_are_kept_if_nothing_was_removed(expected, backup, tmp_path, monkeypatch):
    monkeypatch.setattr(Erasures, "may_have_occurred", lambda _: False)
    with manifold.open(tmp_path / "store") as store, manifold.open(tmp_path / "new") as new:
        (kept,) = store.prune(backup, keep=2).kept
        new.pull(backup, snapshot=kept.number)
        assert_holds(full_contents(new), expected["snapshots"][kept.number - 1])


def test_a_pruned_backup_restores_and_its_checkpoints_resume(tmp_path, reader_format):
    shutil.unpack_archive(HERE / "format-2.tar.xz", tmp_path, filter="data")
    stored = json.loads((tmp_path / "expected.json").read_text())["snapshots"][-1]
    engine = manifold.TorchEngine(tmp_path / "model", name=CHAT_MODEL)
    with manifold.open(tmp_path / "restored") as store:
        store.pull(tmp_path / "pruned")
        assert_holds(full_contents(store), stored)
        for ref, method in {"locker#4": "checkpoint", "Notes": "compact"}.items():
            run = store.generate(engine, "And?", resume=ref, scope="ana", max_tokens=1)
            assert (run.resumed, run.resume_receipt.reason) == (method, None)
