"""Damage in the catalog: it is named, never read, never pushed, and mended by its checksum."""

import re
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import manifold
from manifold.backup.repository import Repository
from manifold.storage.catalog import checksums, database, inspection
from manifold.storage.catalog.checked_connection import CheckedConnection
from tests.formats import upload
from tests.health.flips import ARCHIVE, DOSE, PASSING, Subject, full_store
from tests.storage.migrations.support import assert_verifies, sql
from tests.support import dialogue, write_deposit, write_transcript


@pytest.fixture
def clinic(local, tmp_path):
    """A store with one conversation, whose reply has a State."""
    write_deposit(inbox := tmp_path / "inbox", "dose1", layers=(2,))
    write_transcript(inbox / "dose.jsonl", dialogue("dose", DOSE, "I will remember that."))
    local.ingest(inbox)
    local.name("dose1", "Noted")
    return local


@pytest.fixture
def subject(tmp_path, bucket):
    return Subject(full_store(tmp_path, bucket))


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """Open the catalog as a small one, which is read whole, and as a large one, which is not."""
    if request.param == "large":
        monkeypatch.setattr(database, "INSPECTED_AT_OPEN", 0)


def replace_bytes(store, old, new):
    store.close()
    content = (catalog := store.path / "catalog.sqlite").read_bytes()
    assert old in content
    catalog.write_bytes(content.replace(old, new))


def zero_page(store, table):
    store.close()
    ((page,),) = sql(store.path, f"SELECT rootpage FROM sqlite_master WHERE name = '{table}'")
    with (store.path / "catalog.sqlite").open("r+b") as file:
        file.seek(4096 * (page - 1))
        file.write(bytes(4096))


def texts(store):
    return [turn.text for turn in store.turns("dose")]


def test_a_flipped_dose_is_refused_named_kept_from_the_backup_and_mended(
    store, clinic, any_size, cli, bucket
):
    replace_bytes(clinic, b"is 10 mg", b"is 90 mg")
    for read in (texts, lambda s: s.search_text("dose"), lambda s: s.propositions("dose")):
        with pytest.raises(manifold.Damaged, match=r"Row 1 of turns.*verify --repair"):
            read(store)
    assert store.get("Noted").layer == 2  # The other rows still read.
    assert "Row 1 of turns (dose#1) does not match" in cli("verify", status=1)
    with pytest.raises(manifold.Damaged):
        clinic.push(bucket)
    assert Repository(bucket, None, []).snapshots() == []
    assert "Mended row 1 of turns from the checksum." in cli("verify", "--repair")
    assert texts(store)[0] == DOSE
    assert_verifies(store)


def test_a_row_comes_back_from_the_backup_with_the_edits_made_since(clinic, bucket):
    clinic.push(bucket)
    clinic.name("Noted", "Renamed")
    later = clinic.add(np.ones(8), "org/m", 2)
    sql(clinic.path, "UPDATE states SET source = 'nonsense', ancestry = 'broken' WHERE seq = 1")
    sql(clinic.path, "DELETE FROM turns WHERE key = 1")
    report = clinic.verify(repair=True)
    assert [(f.row, f.mended_from) for f in report.mended] == [
        ("1 of states", "backup"),
        ("1 of turns", "backup"),
    ]
    assert report.mended[0].state == clinic.get("Renamed").id
    assert clinic.get("Renamed").ancestry == "root" and clinic.get(later) == later
    assert clinic.search_text("dose")[0].turn.text == DOSE
    assert_verifies(clinic)
    assert clinic.push().changed


@pytest.mark.parametrize(
    "harm",
    ["DELETE FROM turns WHERE key = 1", f"UPDATE turns SET text = '{DOSE}' WHERE key = 1"],
)
def test_an_erased_turn_never_comes_back_from_the_backup(clinic, bucket, harm):
    clinic.push(bucket)
    clinic.erase("Noted")
    sql(clinic.path, harm)
    report = clinic.verify(repair=True)
    assert [fault.row for fault in report.damaged] == ["1 of turns"]
    with pytest.raises(manifold.Damaged):
        texts(clinic)
    assert sql(clinic.path, "SELECT * FROM propositions") == []


def test_an_erasure_waits_for_a_repair_that_could_undo_it(clinic, bucket, any_size):
    clinic.push(bucket)
    clinic.close()
    sql(clinic.path, "DELETE FROM turns WHERE key = 1")
    with pytest.raises(manifold.Damaged):
        clinic.erase("Noted")
    assert clinic.verify(repair=True).is_sound
    assert clinic.erase("Noted").remains == []


def test_no_write_gives_a_damaged_row_a_fresh_checksum(clinic, any_size):
    state = clinic.get("Noted")
    clinic.close()
    sql(clinic.path, "UPDATE turns SET text = 'Take it all.' WHERE key = 1")
    sql(clinic.path, "UPDATE states SET request_id = 'other'")
    storage = clinic.storage
    for write in (
        lambda: storage.states.set_name(state.id, "New"),
        lambda: storage.states.tombstone([state.id]),
        lambda: storage.turns.set_order(1, None, None),
    ):
        with pytest.raises(manifold.Damaged), storage.write():
            write()
    clinic.add(np.ones(3), "another", 0)
    assert [fault.row for fault in clinic.verify().damaged] == ["1 of states", "1 of turns"]


def test_what_nothing_can_restore_stays_until_it_is_accepted(store, clinic, cli, bucket):
    sql(clinic.path, "UPDATE turns SET text = 'Take one tablet.' WHERE key = 1")
    sql(clinic.path, "UPDATE details SET metadata = '{broken'")
    for _ in range(2):
        assert "--accept" in cli("verify", "--repair", status=1)
        assert sql(clinic.path, "SELECT text FROM turns WHERE key = 1") == [("Take one tablet.",)]
    report = store.verify(accept=True)
    notes = report.notes
    assert [fault.row for fault in report.mended if fault.row] == []
    assert notes[:2] == ["Row 1 of turns was accepted as it is.", "Row 1 of details was given up."]
    assert clinic.search_text("tablet")[0].turn.position == 1 and not clinic.search_text("day")
    assert clinic.states() == [] and clinic.verify().is_sound
    (kept,) = clinic.path.glob("damaged/catalog-*")
    assert sql(kept, "SELECT metadata FROM details") == [("{broken",)]
    assert clinic.ingest(next(clinic.path.parent.glob("inbox/*.safetensors"))).added
    assert clinic.push(bucket).changed


def test_a_state_that_could_not_be_listed_is_not_accepted(clinic):
    sql(clinic.path, "UPDATE states SET policy = 'nonsense'")
    report = clinic.verify(accept=True)
    assert not report.is_sound and "impossible value" in report.notes[0]


def test_a_missing_row_is_no_raw_error(clinic, any_size):
    clinic.close()
    sql(clinic.path, "DELETE FROM details")
    with pytest.raises(manifold.Damaged, match="Row 1 of details is missing"):
        clinic.get("Noted").tensor.sum()


def test_nothing_is_accepted_while_the_backup_is_out_of_reach(clinic, bucket, faulty):
    clinic.push(bucket)
    sql(clinic.path, "UPDATE turns SET text = 'Take one tablet.' WHERE key = 1")
    faulty.fault = lambda method, path: 503
    assert not clinic.verify(accept=True).is_sound
    faulty.fault = lambda method, path: None
    assert clinic.verify(accept=True).is_sound and texts(clinic)[0] == DOSE


@pytest.mark.parametrize("table", ["turns", "states", "spaces", "checksums", "sqlite_sequence"])
def test_a_lost_page_comes_back_from_the_backup(clinic, bucket, table):
    before = clinic.states(), texts(clinic)
    clinic.push(bucket)
    zero_page(clinic, table)
    assert not clinic.verify().is_sound
    assert clinic.verify(repair=True).is_sound
    assert (clinic.states(), texts(clinic)) == before
    assert not clinic.push().changed or table == "checksums"


@pytest.mark.parametrize("table", ["states_by_name", "turn_terms_data", "indexed_turns"])
def test_what_can_be_derived_needs_no_backup(clinic, table):
    zero_page(clinic, table)
    assert {fault.mended_from for fault in clinic.verify(repair=True).mended} == {"catalog"}
    assert clinic.search_text("dose")[0].turn.text == DOSE and clinic.get("Noted")
    assert_verifies(clinic)


def test_a_catalog_that_lost_rows_with_their_checksums_is_left_as_it_is(clinic):
    clinic.close()
    content = (catalog := clinic.path / "catalog.sqlite").read_bytes()
    catalog.write_bytes(content := bytes(4096) + content[4096:])
    report = manifold.open(clinic.path).verify(accept=True)
    assert not report.is_sound and "Pull your backup" in report.notes[0]
    assert catalog.read_bytes() == content


def test_a_hidden_state_keeps_its_vector(local, any_size):
    local.add_many(np.eye(2), "m", 0)
    third = local.add(np.float32([1, 2]), "m", 0)
    local.add(np.float32([3, 4]), "m", 0)
    with local.storage.write():
        local.storage.models.set_table_version(1, -1)  # As after a kill, so a write sweeps.
    local.close()
    sql(local.path, "UPDATE states SET seq = 67 WHERE seq = 3")
    with pytest.raises(manifold.Damaged):
        local.add(np.float32([5, 6]), "m", 0)
    assert local.verify(repair=True).is_sound
    assert local.get(third).tensor.tolist() == [[1, 2]]


def test_a_damaged_row_does_not_enter_the_search_cache(local, any_size):
    state = local.add(np.float32([1, 2]), "m", 0, session="monday")
    replace_bytes(local, b"monday", b"mondax")
    with pytest.raises(manifold.Damaged, match="Row 1 of states"):
        local.search([1, 2], "m", 0, session="monday")
    local.verify(repair=True)
    assert [hit.state.id for hit in local.search([1, 2], "m", 0, session="monday")] == [state.id]


def test_a_second_handle_sees_a_repair(clinic):
    zero_page(clinic, "states_by_name")
    with manifold.open(clinic.path) as other:
        with pytest.raises(manifold.Damaged):
            other.get("Noted")
        clinic.verify(repair=True)
        other.name("Noted", "Again")
    assert_verifies(clinic)


def test_a_store_is_mended_from_a_backup_of_format_1(tmp_path, s3, bucket):
    shutil.unpack_archive(ARCHIVE, tmp_path, filter="data")
    upload(tmp_path, s3, bucket)
    with manifold.open(tmp_path / "store") as store:
        assert not store.push(bucket).changed
        before = store.turns("talk"), store.tokens("talk", 1), store.propositions("kiln")
        for table in ("turns", "token_chunks", "propositions"):
            sql(store.path, f"DELETE FROM {table}")
        # The backup's propositions are an older extractor's, so those are extracted again.
        mended = [f for f in store.verify(repair=True).mended if "propositions" not in f.problem]
        assert {fault.mended_from for fault in mended} == {"backup"}
        assert (store.turns("talk"), store.tokens("talk", 1), store.propositions("kiln")) == before


def test_a_change_to_any_column_of_any_table_shows(tmp_path, bucket):
    """It fails for a table that is added without a checksum, a key, or a row in `full_store`."""
    root = full_store(tmp_path, bucket)
    with closing(sqlite3.connect(root / "catalog.sqlite")) as source:
        tables = checksums.describe_tables(source)
        keyless = {name for name, table in tables.items() if not table.key}
        assert keyless == {"partial_pull", "revision", "sqlite_sequence", "text_index"}  # One row.
        source.backup(sound := sqlite3.connect(":memory:"))
    copy = sqlite3.connect(":memory:")
    checksums.add_functions(copy)
    for name, table in tables.items():
        if name == "turn_terms_idx":
            continue  # It decides nothing in so small an index. The next test has a larger one.
        changes = [f"DELETE FROM {name}"] * (name != "revision")
        for column in table.types:
            changes.append(f'UPDATE OR REPLACE {name} SET "{column}" = 77777')
        for change in changes:
            sound.backup(copy)
            assert copy.execute(change).rowcount, change
            copy.commit()
            assert inspection.find_flaws(copy), change


def test_a_term_that_the_full_text_index_no_longer_finds_shows(clinic):
    with clinic.storage.write():
        clinic.storage.text_index.put(1, [], " ".join(f"word{n}" for n in range(3000)), 3000)
    assert_verifies(clinic)
    sql(clinic.path, "DELETE FROM turn_terms_idx")
    assert not len(clinic.storage.text_index.turns_with(["word999"]))
    assert clinic.verify(repair=True).mended[0].mended_from == "catalog"
    assert clinic.storage.text_index.turns_with(["word999"]).tolist() == [1]


def test_the_checks_make_no_query_scan_a_table(tmp_path, bucket, monkeypatch):
    checked, statements = CheckedConnection.checked, {}

    def record(connection, sql, flaws):
        if (rewritten := checked(connection, sql, flaws)) != sql:
            statements[sql] = rewritten
        return rewritten

    def scans(sql):
        plan = db.execute(f"EXPLAIN QUERY PLAN {sql}", [None] * sql.count("?")).fetchall()
        return sum(bool(re.match("SCAN|MATERIALIZE|.*AUTOMATIC", step)) for *_, step in plan)

    monkeypatch.setattr(CheckedConnection, "checked", record)
    Subject(root := full_store(tmp_path, bucket))
    with closing(sqlite3.connect(root / "catalog.sqlite", factory=CheckedConnection)) as db:
        assert len(statements) > 50
        assert [sql for sql, rewritten in statements.items() if scans(rewritten) > scans(sql)] == []


def test_the_recipe_is_pinned_and_the_same_in_sql_and_in_python():
    table = checksums.Table("t", {"a": "INTEGER", "b": "REAL", "c": "TEXT", "d": "BLOB"}, ("a",))
    rows = [(1, 0.1, "é\0x", b"\0\xff"), (-2, -0.0, "é\0y", None), (3, 2.0**-1074, "", b"")]
    with closing(sqlite3.connect(":memory:")) as db:
        checksums.add_functions(db)
        db.execute("CREATE TABLE t (a INTEGER, b REAL, c TEXT, d BLOB)")
        db.executemany("INSERT INTO t VALUES (?, ?, ?, ?)", rows)
        found = [digest for (digest,) in db.execute(f"SELECT {table.checksum_sql('t')} FROM t")]
    assert found == [table.checksum_of(dict(zip("abcd", row, strict=True))) for row in rows]
    assert found[0].hex() == "47f9d59b1d55a582"


@pytest.mark.slow
def test_a_flip_in_each_part_of_the_file_is_mended(subject):
    roots = subject.page_of("roots")
    places = {
        "the magic string": (3, 0),
        "the page size": (16, 5),
        "the version needed to write": (18, 2),
        "the page count": (31, 7),
        "the format, upwards": (63, 0),
        "the format, to nothing": (63, 1),
        "a keyword of the schema": (subject.offset_of(b"CREATE TABLE cuts"), 1),
        "a default": (subject.offset_of(b"DEFAULT 'unknown'") + 10, 0),
        "a trigger": (subject.offset_of(b"DELETE FROM revision") + 13, 0),
        "a page's count of rows": (roots + 4, 0),
        "a page's pointer to a row": (roots + 9, 2),
        "an index": (subject.offset_of(b"ghost", "states_by_name"), 0),
        "a key": (subject.offset_of(b"declared", "roots"), 0),
        "UTF-8": (subject.offset_of(DOSE.encode()), 7),
        "a checksum's key": (subject.offset_of(b"tombstones", "checksums") + 11, 0),
        "a counter": (subject.offset_of(b"turns", "sqlite_sequence") + 5, 0),
        "the full-text index": (subject.offset_of(b"mburg", "turn_terms_data"), 0),
    }
    outcomes = {place: subject.flip(8 * byte + bit) for place, (byte, bit) in places.items()}
    count_of_remotes = subject.page_of("remotes") + 4
    assert subject.flip(8 * count_of_remotes + 1).kind == "readdressed"
    assert {place: each for place, each in outcomes.items() if each.kind != "mended"} == {}


@pytest.mark.slow
def test_random_flips_are_never_silent(subject):
    outcomes = [subject.flip(subject.random_bit(seed, skip_zeros=True)) for seed in range(4)]
    assert [outcome for outcome in outcomes if outcome.kind not in PASSING] == []
