"""What is on disk, and what happens when it is shared, interrupted or harmed."""

import json
import re
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import lancedb
import numpy as np
import pytest

import manifold
from tests.support import ids, output_of, python, write_deposit


def table_of(store):
    return lancedb.connect(store.path / "tables").open_table(store.models()[0].table)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_plain_lancedb_opens_and_searches_the_table(local):
    near, far, gone = local.add_many([[1, 0], [0, 1], [1, 0.1]], model="Org/M 1", layer=4)
    local.remove(gone)
    rows = table_of(local).search([1, 0.2]).distance_type("cosine").to_list()
    assert [(row["id"], row["layer"], row["vector"]) for row in rows] == [
        (near, 4, [1, 0]),
        (far, 4, [0, 1]),
    ]


@pytest.mark.slow
def test_four_processes_ingest_the_same_files(tmp_path, inbox):
    for number in range(20):
        write_deposit(inbox, f"r{number}")
    command = ("-m", "manifold", "ingest", inbox, "--json", "--store", tmp_path / "new")
    reports = [json.loads(output_of(process)) for process in [python(*command) for _ in range(4)]]
    store = manifold.open(tmp_path / "new")
    assert sorted(i for report in reports for i in report["added"]) == sorted(ids(store.states()))
    assert len(store) == table_of(store).count_rows() == 20


def test_two_processes_claim_one_name(local):
    rivals = local.add_many([[1], [2]], model="m", layer=0)
    command = ("-m", "manifold", "--store", local.path, "--json", "name")
    processes = [python(*command, rival, "Prize") for rival in rivals]
    replies = [json.loads(process.communicate()[0]) for process in processes]
    assert sorted(process.returncode for process in processes) == [0, 1]
    assert [reply["error"]["code"] for reply in replies if "error" in reply] == ["conflict"]
    assert [reply["id"] for reply in replies if "id" in reply] == [local.get("prize").id]


@pytest.mark.slow
def test_threads_read_and_write_through_upkeep(local):
    def work(worker):
        store = manifold.open(local.path) if worker % 2 else local
        for step in range(40):
            vector = np.random.default_rng([worker, step]).normal(size=16).astype(np.float32)
            state = store.add(vector, model="m", layer=0)
            assert store.search(vector, model="m", layer=0, k=1)[0].state.id == state.id
            assert state.tensor[0].tolist() == vector.tolist()
            if step % 4 == 0:
                store.remove(state)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert len(local) == table_of(local).count_rows() == 120
    assert len(files_in(local.path / "tables")) < 130  # 200 commits would leave 600


KILLED_BEFORE_COMMIT = """
import os, sys, manifold
from manifold.storage.catalog.models import Models
Models.set_table_version = lambda *_: os._exit(9)
manifold.open(sys.argv[1]).add_many([[7, 7], [8, 8]], model="m", layer=0)
"""


@pytest.mark.parametrize("earlier", [0, 1])
def test_rows_of_a_killed_write_are_hidden_and_then_swept(local, earlier):
    kept = local.add_many(np.ones((earlier, 2)), model="m", layer=0)
    assert python("-c", KILLED_BEFORE_COMMIT, local.path).wait() == 9
    assert ids(local.states()) == kept
    report = local.verify()
    assert report.is_sound and "2 rows that the catalog does not know" in report.notes[0]
    after = local.add(np.float32([1, 2]), model="m", layer=0)
    assert after.tensor.tolist() == [[1, 2]]
    assert table_of(local).to_arrow()["id"].to_pylist() == [*kept, after.id]


def test_a_state_can_be_saved_as_the_process_exits(local):
    script = (
        "import atexit, sys, manifold; store = manifold.open(sys.argv[1])\n"
        "store.add([1], 'm', 0); atexit.register(store.add, [2], 'm', 0)"
    )
    assert python("-c", script, local.path).communicate() == ("", "")
    assert len(local) == 2


def test_a_doubled_row_is_swept(local):
    state = local.add(np.float32([1, 2]), model="m", layer=0)
    table_of(local).add(table_of(local).to_arrow())
    assert len(local.search([1, 2], model="m", layer=0)) == 1
    other = local.add([3, 4], model="m", layer=0)
    assert table_of(local).to_arrow()["id"].to_pylist() == [state.id, other.id]


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_every_part_of_a_write_is_synced_before_the_catalog(local, tmp_path):
    script = "import sys, manifold; manifold.open(sys.argv[1]).add([[1], [2]], 'm', 0)"
    for _ in ("creates the table", "appends to it"):
        log = tmp_path / "strace.log"
        trace = ["strace", "-fy", "-e", "trace=fsync,fdatasync", "-o", log, sys.executable]
        subprocess.run([*trace, "-c", script, local.path], check=True)
        synced = " ".join(re.findall(r"sync\(\d+<(.*?)>", log.read_text()))
        assert re.search(r"/tensors/.*\.lance/data/.*\.manifest.*catalog\.sqlite-wal", synced)


@pytest.mark.parametrize("harm", ["missing", "empty", "garbage"])
def test_tables_without_their_catalog_are_damaged_and_left_alone(local, harm):
    local.add([1, 2], model="m", layer=0)
    local.close()
    tables, catalog = files_in(local.path / "tables"), local.path / "catalog.sqlite"
    if harm == "missing":
        catalog.unlink()
    else:
        catalog.write_bytes(b"" if harm == "empty" else b"garbage" * 1000)
    with pytest.raises(manifold.Damaged, match="left alone"):
        manifold.open(local.path)
    assert files_in(local.path / "tables") == tables


@pytest.mark.parametrize("model", ["m", "new"])
def test_an_older_catalog_is_found_out_and_sweeps_nothing(local, cli, model):
    local.add([1, 2], model="m", layer=0)
    local.close()
    older = (catalog := local.path / "catalog.sqlite").read_bytes()
    local.add_many([[3, 4], [5, 6]], model=model, layer=0)
    local.close()
    catalog.write_bytes(older)
    tables = files_in(local.path / "tables")
    with manifold.open(local.path) as store:
        for write in (lambda: store.add([7, 8], model, 0), lambda: store.erase(store.states()[0])):
            with pytest.raises(manifold.Damaged, match=r"older than the tables.*new folder"):
                write()
        assert "does not know 2 rows" in cli("verify", "--repair", status=1)
        assert len(store) == 1 and files_in(local.path / "tables") == tables
        for mark in local.path.glob("tables/*/acknowledged"):
            mark.unlink()
        store.add([7, 8], model, 0)
        assert store.verify().notes == []


def test_a_catalog_deleted_under_an_open_store_takes_no_writes(local):
    local.add([1, 2], model="m", layer=0)
    (local.path / "catalog.sqlite").unlink()
    with pytest.raises(manifold.Damaged):
        local.add([3, 4], model="m", layer=0)


@pytest.mark.parametrize("rows", [1, 2], ids=["in the table", "in a file"])
def test_a_damaged_tensor_is_never_handed_out(local, rows):
    tensor = np.random.default_rng(0).normal(size=(rows, 512)).astype(np.float32)
    state, piece = local.add(tensor, model="m", layer=0), tensor.tobytes()[100:164]
    ((path, data),) = [(p, d) for p, d in files_in(local.path).items() if piece in d]
    path.write_bytes(data.replace(piece, bytes(64)))
    with pytest.raises(manifold.Damaged, match=state.id[:8]):
        manifold.open(local.path).get(state.id).tensor.sum()


def test_a_trace_file_goes_with_the_last_state_that_uses_it(local):
    first, second = (local.add([[1, 2], [3, 4]], model="m", layer=0) for _ in range(2))
    local.remove(first)
    assert second.tensor.tolist() == [[1, 2], [3, 4]]
    local.remove(second)
    assert files_in(local.path / "tensors") == {}


def test_a_newer_format_is_refused_untouched(local):
    local.close()
    with closing(sqlite3.connect(local.path / "catalog.sqlite")) as catalog:
        catalog.execute("PRAGMA user_version = 99")
    before = files_in(local.path)
    with pytest.raises(manifold.Incompatible, match=r"format 99.*Upgrade"):
        manifold.open(local.path)
    assert files_in(local.path) == before


def test_a_store_can_be_moved_to_an_odd_path(local, tmp_path):
    state = local.add(np.float32([1, 2]), model="m", layer=0)
    local.close()
    moved = manifold.open(local.path.rename(tmp_path / "50% of #1? é"))
    moved.add([3, 4], model="m", layer=0)
    assert moved.get(state.id).tensor.tolist() == [[1, 2]]
