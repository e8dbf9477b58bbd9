import os
import pickle
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import lance
import numpy as np
import pytest

import manifold
from manifold.cluster import ActorLost, Cluster, connect
from manifold.ingest import ray_cluster
from manifold.storage import Storage
from tests.ingest.local_cluster import NODE, local_cluster
from tests.shards.support import assert_searches_alike, fill, use_small_packs, vectors
from tests.support import BF16, chat, python, until, write_aliases, write_deposit, write_transcript

# Ray forks only to start its own programs.
pytestmark = pytest.mark.filterwarnings("ignore:lance is not fork-safe")


@pytest.fixture(scope="module")
def cluster(s3_endpoint):
    with local_cluster(s3_endpoint) as running:
        yield running


@pytest.fixture
def address(cluster, monkeypatch):
    """Joined once, because each new driver waits for new workers. Tasks and batches are tiny."""
    import ray

    if not ray.is_initialized():
        ray.init(cluster.address, log_to_driver=False)
    monkeypatch.setattr("manifold.ingest.ray_cluster._FILES_PER_TASK", 3)
    monkeypatch.setattr("manifold.ingest.pipeline._FILES_PER_COMMIT", 4)
    return cluster.address


@pytest.fixture
def twin(tmp_path):
    """The store that a local ingest fills."""
    with manifold.open(tmp_path / "twin") as store:
        yield store


@pytest.fixture
def captures(inbox):
    """Some of everything."""
    rng = np.random.default_rng(0)
    for n in range(8):
        write_deposit(inbox, f"r{n}", layers=(3, 5), model=("org/z", "/host/org/a")[n % 2])
    for name in ("trace", "trace-twin"):
        rows = np.arange(24).reshape(3, 8).astype(BF16)
        write_deposit(inbox, name, rows, (3, 3, 3), token_reduce="all", model="org/z")
    write_deposit(inbox, "f64", rng.normal(size=(1, 8)))
    write_deposit(inbox, "zero", np.zeros((1, 8), BF16))
    write_deposit(inbox, "nan", np.float32([[np.nan] * 8]))
    write_deposit(inbox, "too-wide", np.ones((1, 9), BF16))
    write_deposit(inbox, "elsewhere", model="/other/org/a", file_name="z.safetensors")
    write_deposit(inbox, "unnamed", model="")
    copy = write_deposit(inbox / "again", "r0", layers=(3, 5), model="org/z")
    (inbox / "broken.safetensors").write_bytes(copy.read_bytes()[:-5])
    (inbox / "notes.txt").write_text("Nothing to see.")
    write_aliases(inbox / "residuals.json", {"Ghost": copy, "Late": "late-0123abcd.safetensors"})
    write_transcript(inbox / "chat.jsonl", chat("talk", "r0", "r2", "late", "r4"))
    return inbox


def contents(store):
    """The catalog and the tables as SQLite and Lance themselves read them, and every tensor."""
    with closing(sqlite3.connect(store.path / "catalog.sqlite")) as db:
        names = "states details spaces model_aliases edges tombstones aliases bindings".split()
        found = {name: db.execute(f"SELECT * FROM {name}").fetchall() for name in names}
    for model in store.models():
        found[model.name] = table(store, model).to_table().to_pylist()
    return found, store.models(), [(state, state.tensor.tobytes()) for state in store.states()]


def table(store, model):
    return lance.dataset(store.path / "tables" / f"{model.table}.lance")


def assert_alike(local, twin, address, *arguments, **options):
    report = local.ingest(*arguments, ray=address, **options)
    assert report.model_dump() == twin.ingest(*arguments, **options).model_dump()
    assert contents(local) == contents(twin)
    return report


def test_files_of_arrays(local, twin, address, inbox):
    """Workers decode the small ones, and the driver streams the large one."""
    rng = np.random.default_rng(0)
    for name, samples in (("a", 2), ("b", 3), ("large", 65)):
        np.save(inbox / name, rng.normal(size=(samples, 32, 1024)))
    options = {"axes": "sample,position,width", "policy": "last"}
    planned = local.ingest(inbox, "m", 3, **options, ray=address, dry_run=True).added
    assert (len(planned), len(local)) == (70, 0)
    assert local.ingest(inbox, "m", 3, **options, ray=address).added == planned
    assert sorted(twin.ingest(inbox, "m", 3, **options).added) == sorted(planned)
    assert local.get(planned[-1]).tensor.tobytes() == np.load(inbox / "large.npy")[-1, -1].tobytes()


def test_it_gives_the_store_and_the_report_of_a_local_ingest(local, twin, address, captures):
    assert len(assert_alike(local, twin, address, captures, dry_run=True).added) == 20
    assert len(local) == 0
    report = assert_alike(local, twin, address, [captures, captures / "missing"])
    assert (len(report.added), report.named, report.turns) == (20, ["Ghost"], 8)
    assert {n.code for n in report.failed} == {
        *("not_found", "invalid_input", "incompatible", "conflict")
    }
    assert {n.code for n in report.skipped} == {"present", "unknown_kind", "waiting"}
    tables = [table(local, model) for model in local.models()]
    assert [each.version for each in tables] == [1, 1, 1]
    assert max(len(each.get_fragments()) for each in tables) > 1

    for store in (local, twin):
        store.remove("Ghost")
        store.remove("trace")
    write_deposit(captures, "late", layers=(3, 5), model="org/z")
    report = assert_alike(local, twin, address, captures)
    assert (len(report.added), report.named) == (2, ["Late"])
    assert len(assert_alike(local, twin, address, captures, restore=True).added) == 2
    assert len(local.lineage.ancestors("r4").states) == 3
    assert local.neighbors("Ghost", 3) == twin.neighbors("Ghost", 3)
    assert local.add([1.0] * 8, "org/z", 3).tensor.tolist() == [[1.0] * 8]


def test_exported_states_bring_their_names_and_parents(local, twin, address, inbox, tmp_path):
    with manifold.open(tmp_path / "home") as home:
        state = home.lineage.declare_root(home.add([1.0] * 8, "org/m", 3))
        for number in range(6):
            state = home.add([1.0] * 8, "org/m", 3, name=f"Child {number}", parents=state)
        home.export("model/*", inbox)
    assert len(assert_alike(local, twin, address, inbox).named) == 6
    walk = local.lineage.ancestors("Child 5")
    assert (len(walk.states), walk.complete) == (6, True)


def test_a_file_that_names_no_model_is_known_under_another_word(
    local, twin, address, inbox, monkeypatch
):
    monkeypatch.chdir(inbox)
    for name in "ab":
        write_deposit(inbox, name, model="")
    assert_alike(local, twin, address, ".", "/host/org/m")
    for store in (local, twin):
        removed = store.remove("b")
    write_deposit(inbox, "c", model="")
    report = assert_alike(local, twin, address, ".", "org/m", restore=True)
    assert (report.added[0], len(report.added), len(report.skipped)) == (removed.id, 2, 1)


def test_workers_read_the_bucket_themselves(local, twin, address, captures, s3, bucket):
    for path in sorted(captures.glob("*.*"))[:8]:
        s3.put_object(Bucket=bucket.split("/")[2], Key=f"lab/{path.name}", Body=path.read_bytes())
    assert len(assert_alike(local, twin, address, [bucket, captures]).added) == 20


def test_no_tensor_passes_through_the_driver(local, address, inbox, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(2, 2**16)).astype(np.float32)
    write_deposit(inbox, "layers", rows, (3, 4))
    write_deposit(inbox, "trace", rows, (3, 3), token_reduce="all")
    received, result = [], Cluster.result
    monkeypatch.setattr(Cluster, "result", lambda *a: received.append(result(*a)) or received[-1])
    local.ingest(inbox, ray=address)
    assert 0 < len(pickle.dumps(received)) < rows[0].nbytes / 10
    assert np.array_equal(local.get("trace").tensor, rows)


def dying_once(name, evidence):
    """The task does its work, and its worker is then killed before it can answer."""

    def task(*arguments):
        from manifold.ingest import ray_cluster

        result = getattr(ray_cluster, name)(*arguments)
        try:
            os.mkdir(evidence)  # noqa: PTH102
        except FileExistsError:
            return result
        return os.kill(os.getpid(), signal.SIGKILL)

    return task


def test_killed_workers_change_nothing(local, twin, address, captures, tmp_path, monkeypatch):
    for name in ("decode_task", "write_task"):
        monkeypatch.setattr(ray_cluster, name, dying_once(name, tmp_path / f"died-in-{name}"))
    assert len(assert_alike(local, twin, address, captures).added) == 20
    assert len(list(tmp_path.glob("died-in-*"))) == 2


def test_a_task_that_keeps_failing_stores_nothing(local, address, captures, monkeypatch):
    monkeypatch.setattr(ray_cluster, "write_task", lambda *_: 1 / 0)
    with pytest.raises(manifold.Unavailable, match=r"division by zero.*Nothing was stored"):
        local.ingest(captures, ray=address)
    assert (len(local), local.models()) == (0, [])


def test_what_workers_cannot_see_is_refused_up_front(local, address, captures):
    # /proc/self is another folder to each process, as a folder that is not shared is to each node.
    def only_here(folder):
        descriptor = os.open(folder, os.O_RDONLY)
        os.dup2(descriptor, 900)
        os.close(descriptor)
        return Path("/proc/self/fd/900")

    try:
        with pytest.raises(manifold.Unavailable, match=r"node .* cannot see /proc/self/fd/900/"):
            local.ingest(only_here(captures), ray=address)
        unshared = manifold.Store(Storage(only_here(local.path)))
        with unshared, pytest.raises(manifold.Unavailable, match="cannot write to the store at"):
            unshared.ingest(captures, ray=address)
    finally:
        os.close(900)
    assert len(local) == 0


def test_sharded_search_outlives_a_dead_worker_and_a_frozen_one(
    local, address, bucket, monkeypatch
):
    import ray

    def send(number, actor):
        os.kill(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())), number)

    use_small_packs(monkeypatch)
    fill(local)
    local.push(bucket)
    with manifold.open_sharded(bucket, address, follow=False) as sharded:
        assert_searches_alike(sharded, local)
        actors = sharded.storage.shards._actors
        frozen, dead = actors
        send(signal.SIGSTOP, frozen)
        send(signal.SIGKILL, dead)
        with pytest.MonkeyPatch.context() as impatient:
            impatient.setattr("manifold.cluster._POLL_SECONDS", 0.2)
            impatient.setattr("manifold.cluster._SILENCE_SECONDS", 0.2)
            # Their replacements get the usual time.
            impatient.setattr(Cluster, "kill", lambda _, actor: (impatient.undo(), ray.kill(actor)))
            assert_searches_alike(sharded, local)
        assert not {frozen, dead} & set(actors)

        local.erase(local.add_many(vectors(30, 8), "m", 1)[0])
        local.remove("Trace")
        local.push()
        assert sharded.pull().changed
        assert_searches_alike(sharded, local)


def test_a_stuck_call_times_out_and_a_busy_actor_is_not_taken_for_silent(address, monkeypatch):
    class Stuck:
        def ping(self):
            pass

        def wait(self):
            threading.Event().wait()

    monkeypatch.setattr("manifold.cluster._POLL_SECONDS", 0.05)
    with connect(address, "Nothing was searched.") as joined:
        actor = joined.start_actor(Stuck, 2)
        joined.result(joined.call(actor, Stuck.ping), actor)
        calls = [joined.call(actor, Stuck.wait) for _ in range(3)]
        with pytest.raises(ActorLost, match="did not finish a call in 0 s"):
            joined.result(calls[0], actor, timeout=0)
        joined.kill(actor)


def test_a_lost_node_changes_nothing(local, twin, cluster, address, inbox):
    """It leaves one node, so each new driver in the tests below waits for only one worker."""
    for n in range(12):  # Large enough for their tensors to stay on the node that decoded them.
        write_deposit(inbox, f"r{n:02}", np.full((1, 2**15), n + 1, np.float32))

    def lose_the_workers(done, total):
        if done == total:
            lost = list(cluster.worker_nodes)
            cluster.add_node(num_cpus=1, **NODE)
            for node in lost:
                cluster.remove_node(node, allow_graceful=True)

    report = local.ingest(inbox, ray=address, progress=lose_the_workers)
    assert (report, contents(local)) == (twin.ingest(inbox), contents(twin))


def test_a_driver_killed_between_its_commits_leaves_the_store_whole(
    local, twin, address, captures, tmp_path
):
    script = """
import os, sys
from manifold.cli import main
from manifold.storage.lance_table import LanceTable

commit = LanceTable.commit_fragments
LanceTable.commit_fragments = lambda *arguments: (commit(*arguments), os.kill(os.getpid(), 9))
main()
"""
    for store in (local, twin):
        store.ingest(write_deposit(tmp_path, "before"))
    before, version = local.states(), table(local, local.models()[0]).version
    command = ("ingest", captures, "--ray", address, "--store", local.path)
    driver = python("-c", script, *command)
    _, errors = driver.communicate(timeout=300)
    assert driver.returncode == -signal.SIGKILL, errors
    assert table(local, local.models()[0]).version == version + 1
    assert local.states() == before

    # It takes a seq that the killed driver's rows have.
    write_deposit(captures, "after", file_name="0.safetensors")
    assert len(assert_alike(local, twin, address, captures).added) == 21


@pytest.mark.slow
def test_the_server_follows_a_backup_on_the_cluster(local, cluster, tmp_path):
    fill(local)
    local.push(tmp_path / "backup")
    script = "import manifold.cli, manifold.backup.replication as r; r._PULL_SECONDS = 0.05; "
    options = ("--store", tmp_path / "backup", "--ray", cluster.address, "--shards", "1")
    with python("-c", f"{script}manifold.cli.main()", "serve", *options, "--port", "0") as server:
        try:
            with manifold.connect(server.stdout.readline().split(" at ")[1].split()[0]) as remote:
                local.add_many(vectors(30, 8), "m", 1)
                pushed = local.push().snapshot
                until(lambda: remote.status().snapshot == pushed)
                assert_searches_alike(remote, local)
        finally:
            server.terminate()
        assert server.wait(120) == 0


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_what_a_worker_writes_is_synced(local, tmp_path):
    script = """
import sys, numpy, manifold
from manifold.schemas.states import Payload, StateDraft
from manifold.storage.remote_drafts import RemoteDraft, write_fragments

storage = manifold.open(sys.argv[1]).storage
draft = StateDraft(Payload(numpy.ones((2, 8))), 0, "all", 0.0)
with storage.write_remote(lambda to, placed: write_fragments(to, [(placed[0][0], draft)])):
    storage.append(storage.models.get_or_create("m", 8), [RemoteDraft.of(draft, 0)])
"""
    log = tmp_path / "strace.log"
    trace = ["strace", "--seccomp-bpf", "-fy", "-e", "trace=fsync,fdatasync", "-o", log]
    subprocess.run([*trace, sys.executable, "-c", script, local.path], check=True)
    synced = " ".join(re.findall(r"sync\(\d+<(.*?)>", log.read_text()))
    order = r"/tensors/../incoming-.*\.lance/data/.*\.lance/data .*\.manifest.*catalog\.sqlite-wal"
    assert re.search(order, synced)


def test_the_command_joins_the_cluster_and_leaves_it(cli, cluster, inbox):
    import ray

    ray.shutdown()
    write_deposit(inbox, "a")
    assert "Added 1 State" in cli("ingest", inbox, "--ray", cluster.address)
    assert not ray.is_initialized()


def test_a_cluster_that_cannot_be_used(local, url, cli, cluster, inbox, monkeypatch):
    for wrong in ("", "local", "ray://head:10001", "head:99999"):
        with pytest.raises(manifold.InvalidInput):
            local.ingest(inbox, ray=wrong)
    with manifold.connect(url) as remote, pytest.raises(manifold.InvalidInput, match="folder"):
        remote.ingest(inbox, ray="auto")
    assert "--watch cannot" in cli("ingest", inbox, "--ray", "auto", "--watch", status=2)

    monkeypatch.setattr("ray.is_initialized", lambda: False)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert "cannot be joined" in cli("ingest", inbox, "--ray", nobody, status=1)
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "pip install '.[ray]'" in cli("ingest", inbox, "--ray", "auto", status=1)
