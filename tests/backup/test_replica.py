"""Pushing in the background, and the replica that follows."""

import re
import signal
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

import manifold
from manifold.backup import replication
from manifold.backup.replication import open_replica
from manifold.storage.spool import Spool
from tests.api.gateway.support import Gateway, client_of, fresh, scripted
from tests.backup.support import rows, seen
from tests.support import python, requests, until, write_deposit

HURRIED = """
from manifold import buckets, cli
from manifold.backup import replication
replication._PULL_SECONDS, replication._PUSH_SECONDS, buckets._RETRY_DELAYS = 0.05, 3600, ()
replication._REST_PER_WORK = 0
cli.main()
"""


@contextmanager
def running(*arguments):
    """A command that pulls often, and that pushes only as it starts and as it stops."""
    with python("-c", HURRIED, *arguments) as process:
        try:
            yield process
        finally:
            process.kill()


def address(process):
    return re.search(r"http://[\d.:]+(?= \(|/v1)", process.stdout.readline())[0]


def stop(process):
    process.send_signal(signal.SIGTERM)
    return process.communicate(timeout=120)[1], process.returncode


@pytest.fixture
def hurried(monkeypatch):
    for name, value in [("_PUSH_SECONDS", 0.02), ("_PULL_SECONDS", 0.02), ("_REST_PER_WORK", 0)]:
        monkeypatch.setattr(replication, name, value)


def test_an_outage_holds_up_no_write_and_is_told_once(
    local, other, cli, faulty, bucket, objects, hurried, caplog
):
    faulty.fault = lambda *_: 503
    with replication.push_in_background(local.storage, bucket, None):
        local.add_many(rows(3), "m", 0)
        until(lambda: len(faulty.seen) > 15)
        assert local.status().new_states == 3
        assert "503" in local.status().error and local.status().last_contact is None
        assert "in the background failed" in cli("status")
        faulty.fault = lambda *_: None
        until(lambda: local.status().backed_up and local.status().error is None)
        for key in objects.sizes("packs/"):  # Which the last push must notice.
            del objects[key]
    assert caplog.text.count("The backup is behind") == 1
    other.pull(bucket)
    assert seen(other) == seen(local)


def test_serve_pushes_as_it_stops(local, other, bucket):
    with running("serve", "--store", local.path, "--port", "0", "--push", bucket) as process:
        remote = manifold.connect(address(process))
        until(lambda: remote.status().backed_up)
        state = remote.add(rows(1), "m", 0)
        assert stop(process)[1] == 0
    other.pull(bucket)
    assert [each.id for each in other.states()] == [state.id]


def test_a_folder_is_served_as_a_replica(local, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    local.add(rows(1), "m", 0)
    local.push(folder)
    with running("serve", "--store", folder, "--port", "0") as process:
        remote = manifold.connect(address(process))
        local.add(rows(1), "m", 0)
        local.prune(keep=1)
        until(lambda: remote.status().snapshot.number == 2)
        assert seen(remote) == seen(local)
        with pytest.raises(manifold.Forbidden, match="read-only replica"):
            remote.prune(keep=1)


def test_the_gateway_pushes_what_it_recorded(local, other, folder, tmp_path):
    with scripted(tmp_path) as engine:
        options = ["--engine", engine.url, "--captures", engine.captures, "--port", "0"]
        with running("gateway", "--store", local.path, *options, "--push", folder) as process:
            with client_of(url := address(process)) as client:
                reply = Gateway(url, local, client, "m").send(fresh()).parse().id
            assert stop(process)[1] == 0
    assert other.pull(folder).snapshot.turns > 0 and requests(other.states()) == [reply]


def test_a_watch_whose_last_push_fails_says_so(cli, local, inbox, faulty, bucket):
    assert "goes with --watch" in cli("ingest", inbox, "--push", bucket, status=2)
    write_deposit(inbox, "a")
    local.ingest(inbox)
    with running("ingest", inbox, "--watch", "--store", local.path, "--push", bucket) as process:
        until(lambda: local.status().backed_up)
        faulty.fault = lambda *_: 503
        write_deposit(inbox, "b")
        until(lambda: len(local) == 2)
        told, status = stop(process)
    assert status == 1 and "is not backed up" in told and "Traceback" not in told
    assert local.status().new_states == 1


def test_a_watch_takes_a_last_look_and_owns_up_to_what_is_left(
    cli, local, other, inbox, folder, monkeypatch
):
    def stop_after_an_arrival(_):
        write_deposit(inbox, f"late{len(local)}")
        raise KeyboardInterrupt

    monkeypatch.setattr("manifold.ingest.watch.time", SimpleNamespace(sleep=stop_after_an_arrival))
    write_deposit(inbox, "early")
    assert "already" not in cli("ingest", inbox, "--watch", "--push", folder)  # Each is read once.
    assert other.pull(folder).snapshot.states == 2
    write_deposit(inbox, "wide", rows=rows(1, 9))
    write_deposit(inbox, "slow", file_name="slow.safetensors.partial")
    assert "1 refused, 1 unfinished" in cli("ingest", inbox, "--watch", "--push", folder, status=1)
    assert other.pull().snapshot.states == 3


def test_exchanges_left_in_the_spool_fail_the_last_push(local, folder):
    spool = Spool(local.path, "engine")
    spool.put(b"{}")
    spool.set_aside(spool.put(b"{}"))
    with (
        pytest.raises(manifold.Unavailable, match="1 not yet recorded, 1 refused"),
        replication.push_in_background(local.storage, folder, None),
    ):
        local.add(rows(1), "m", 0)
    assert local.status().backed_up


def test_a_replica_follows_refuses_writes_and_outlasts_an_outage(
    local, faulty, bucket, s3_endpoint, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    first, second, _ = local.add_many(rows(3), "m", 0)
    local.push(bucket, endpoint_url=s3_endpoint)
    with running("serve", "--store", bucket, "--port", "0") as process:
        remote = manifold.connect(url := address(process))
        assert seen(remote) == seen(local)
        assert remote.search(rows(1)[0], "m", 0)[0].state.id == first

        reading = {"/v1/search", "/v1/search/rows", "/v1/search/text", "/v1/recall", "/v1/select"}
        reading |= {"/v1/places", "/v1/recall/passages", "/v1/labels", "/v1/search/settings"}
        reading |= {"/v1/checkpoints/find", "/v1/merge/plan", "/v1/merge/read", "/v1/merge/lacking"}
        reading |= {"/v1/select/ids", "/v1/pairs/selections", "/v1/geometry/lens/states"}
        paths = httpx.get(f"{url}/openapi.json", timeout=120).json()["paths"]
        writes = [(m, p) for p in paths.keys() - reading for m in paths[p] if m != "get"]
        with httpx.Client(base_url=url, timeout=120) as client:
            replies = [client.request(method, path.format(ref=first)) for method, path in writes]
        assert len(writes) > 10 and {reply.status_code for reply in replies} == {403}
        with pytest.raises(manifold.Forbidden, match="read-only replica"):
            remote.name(first, "Mine")

        before, asked = seen(local), len(faulty.seen)
        faulty.fault = lambda *_: 503
        until(lambda: len(faulty.seen) > asked + 2)
        local.remove(second)
        local.add(rows(1, seed=1), "m", 0, name="New", parents=[first])
        local.push()
        assert seen(remote) == before
        assert "503" in remote.status().error and remote.status().last_contact
        faulty.fault = lambda *_: None
        until(lambda: remote.status().snapshot.number == 2 and not remote.status().error)
        assert seen(remote) == seen(local)
        told, status = stop(process)
    assert status == 0 and "goes on with the snapshot" in told and not Path("s3:").exists()


def test_a_replicas_cache_is_reused_or_thrown_away(
    local, other, faulty, bucket, objects, tmp_path, hurried
):
    def served():
        with open_replica(tmp_path / "replicas", bucket, None) as storage:
            return storage.root, storage.states.count()

    with pytest.raises(manifold.NotFound, match="no backup"):
        served()
    local.add(rows(1), "m", 0)
    local.push(bucket)
    with open_replica(tmp_path / "replicas", bucket, None) as storage:
        folder = storage.root
        assert served()[0] != folder

    faulty.fault = lambda *_: 503
    assert served() == (folder, 1)
    (folder / "catalog.sqlite").write_bytes(b"rubbish" * 1000)
    with pytest.raises(manifold.Unavailable):
        served()
    faulty.fault = lambda *_: None
    assert served() == (folder, 1)

    with open_replica(tmp_path / "replicas", bucket, None) as storage:
        del objects["snapshots/000000000001.json"]
        other.add_many(rows(2), "m", 0)
        other.push(bucket)
        until(lambda: "restart the replica" in (manifold.Store(storage).status().error or ""))
    assert served() == (folder, 2)
