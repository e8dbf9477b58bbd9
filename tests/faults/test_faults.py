"""A few of the trials that `make faults` runs, proof that they can fail, and what they found."""

import re
import shutil
import subprocess
import sys
from contextlib import closing

import lancedb
import numpy as np
import pytest

import manifold
from tests.faults import disks, plans
from tests.faults.checks import Inspection, Violation, match_stage
from tests.faults.client import Client
from tests.faults.faulty_client import AcknowledgesEarly
from tests.faults.plans import FULL_DISK, KINDS
from tests.faults.trials import Harness
from tests.support import output_of, python, write_deposit


@pytest.mark.parametrize("kind", KINDS)
def test_a_store_survives_a_fault(bucket, kind):
    *misses, hit = Harness(bucket).hits(kind, 1)
    for trial in (*misses, hit):
        assert not trial.failure, f"seed {trial.seed}: {trial.failure}"
    assert hit.interrupted == kind


def test_a_size_limit_stands_in_where_nothing_may_be_mounted(bucket):
    harness = Harness(bucket, may_mount=False)
    assert [trial.failure for trial in harness.hits(FULL_DISK, 1) if trial.failure] == []
    assert harness.disk == "RLIMIT_FSIZE"


def test_a_seed_repeats_its_plan():
    script = "from tests.faults import plans; print([plans.plan(seed) for seed in range(11)])"
    assert output_of(python("-c", script)) == f"{[plans.plan(seed) for seed in range(11)]}\n"


def test_the_harness_catches_a_writer_that_acknowledges_before_it_commits(bucket):
    harness = Harness(bucket, client=AcknowledgesEarly)
    seeds = range(KINDS.index("name"), 1000, len(KINDS))
    # By then it has acknowledged a rename, however early the kill comes.
    seed = next(s for s in seeds if (p := plans.plan(s)).steps[p.fault_step - 1].verb == "name")
    assert "names" in harness.run(seed).failure


@pytest.fixture
def plan_and_client(tmp_path):
    """A plan whose first step is a batch of eight States, and a client that has taken none."""
    plan = plans.plan(KINDS.index("add"))
    with closing(Client(tmp_path, tmp_path, None)) as client:
        yield plan, client


def test_the_checks_catch_half_a_batch(plan_and_client):
    plan, client = plan_and_client
    batch = plan.steps[0]
    client.take(batch._replace(arguments=(batch.arguments[0][:4],)))
    with pytest.raises(Violation, match=r"has extra states.* OR lacks states"):
        Inspection(client, plan, 0).check_contents(batch)


def test_the_checks_catch_a_wrong_search(plan_and_client):
    plan, client = plan_and_client
    client.take(plan.steps[0])
    observed = client.read("store", ())
    observed.searches[0][-1].pop()
    with pytest.raises(Violation, match="brute force"):
        match_stage(observed, [observed.contents], "store")


def test_the_checks_catch_a_table_that_no_write_sweeps(plan_and_client):
    plan, client = plan_and_client
    client.take(plan.steps[0])
    (table,) = (client.folder / "store" / "tables").iterdir()
    shutil.copytree(table, table.with_stem("stray"))
    with pytest.raises(Violation, match="8 stray or doubled rows"):
        Inspection(client, plan, 1).check_recovery(None)


ON_A_FULL_DISK = """
import pathlib, sys, manifold
from tests.faults import disks
folder = pathlib.Path(sys.argv[1])
disk = getattr(disks, sys.argv[2])(folder)
with disk.filled(0):
    store = manifold.open(folder / "old")
    print(store.get("Kept").tensor.tolist(), len(store.search([1, 0], "m", 0)))
    for write in (lambda: store.name("Kept", "Renamed"), lambda: manifold.open(folder / "new")):
        try:
            write()
        except manifold.Unavailable as error:
            print("free space" in str(error))
print(store.name("Kept", "Renamed").name, len(manifold.open(folder / "new")))
"""


def test_on_a_full_disk_a_closed_store_opens_and_a_new_one_is_refused(tmp_path):
    with disks.small_disk(tmp_path / "disk") as disk:
        with manifold.open(disk.folder / "old") as store:
            store.add([1, 2], "m", 0, name="Kept")
        reported = output_of(python("-c", ON_A_FULL_DISK, disk.folder, type(disk).__name__))
    assert reported.splitlines() == ["[[1.0, 2.0]] 1", "True", "True", "Renamed 0"]


class Killed(BaseException):
    pass


def die(*_):
    raise Killed


def rows_in_any_table(store):
    database = lancedb.connect(store.path / "tables")
    tables = [database.open_table(path.stem) for path in (store.path / "tables").iterdir()]
    return sorted(row for table in tables for row in table.to_arrow()["id"].to_pylist())


@pytest.mark.parametrize(
    ("moment", "is_kept"),
    [
        ("manifold.lineage.edge_sync.on_states_removed", True),
        ("manifold.storage.lance_table.LanceTable.drop", False),
    ],
    ids=["before the commit", "after it"],
)
def test_the_next_write_settles_a_killed_removal_of_a_model(local, monkeypatch, moment, is_kept):
    other, doomed = (local.add(np.float32([1, 2]), model, 0) for model in ("other", "doomed"))
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(moment, die)
        local.remove_model("doomed")
    local.name(other, "Any write")
    assert rows_in_any_table(local) == sorted([other.id, doomed.id] if is_kept else [other.id])


def test_the_next_pull_drops_a_table_that_a_killed_one_left(local, tmp_path, bucket, monkeypatch):
    local.add([1, 2], "doomed", 0)
    local.push(bucket)
    with manifold.open(tmp_path / "replica") as replica:
        replica.pull(bucket)
        local.remove_model("doomed")
        local.push()
        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr("manifold.storage.lance_table.LanceTable.drop", die)
            replica.pull()
        later = local.add([1, 2], "other", 0)
        local.push()
        replica.pull()
        assert rows_in_any_table(replica) == [later.id]


# A sync of the folder `mark` parts one call's syncs from the next's. Nothing is closed until the
# end, since closing the catalog syncs it anyway.
EACH_CALL = """
import os, sys, manifold
root, inbox, bucket, mark = sys.argv[1:]
def done(call):
    os.makedirs(folder := f"{mark}/{call}")
    os.fsync(os.open(folder, os.O_RDONLY))
store = manifold.open(f"{root}/lab"); done("create")
a, b, c = store.add_many([[1, 2], [3, 4], [5, 6]], "m", 0); store.add([[1, 2], [3, 4]], "m", 0)
done("add")
store.ingest(inbox); done("ingest")
store.name(a, "A"); done("name")
store.lineage.link(a, b); done("link")
store.lineage.unlink(a, b); done("unlink")
store.rename_model("m", "n"); done("rename_model")
store.remove(b); done("remove")
store.erase(c); done("erase")
store.push(bucket); replica = manifold.open(f"{root}/replica"); done("push")
replica.pull(bucket); done("pull")
"""


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_every_kind_of_call_syncs_before_it_returns(tmp_path, inbox, bucket):
    write_deposit(inbox, "r")
    log, root = tmp_path / "strace.log", tmp_path / "stores"
    trace = ["strace", "-fy", "--seccomp-bpf", "-e", "trace=fsync,fdatasync", "-o", log]
    script = [sys.executable, "-c", EACH_CALL, root, inbox, bucket, tmp_path / "mark"]
    subprocess.run([*trace, *script], check=True)
    paths = " ".join(re.findall(r"sync\(\d+<(.*?)>", log.read_text())).replace(str(tmp_path), "")
    synced = {call: before for before, call in re.findall(r"(.*?)/mark/(\w+)", paths)}
    commit, rows = r"/lab/catalog\.sqlite-wal", r"\.lance/data/.*\.manifest.*"
    expected = dict.fromkeys(("name", "link", "unlink", "rename_model", "remove"), commit) | {
        "create": r"/stores .*/catalog\.sqlite\.new .*/stores/lab $",
        "ingest": rows + commit,
        "erase": commit + r".*/lab/catalog\.sqlite ",
        "pull": r"/replica/tensors/.*" + rows + r"/replica/catalog\.sqlite-wal",
    }
    for call, order in expected.items():
        assert re.search(order, synced[call]), (call, synced[call])
