"""Backups under outages, kills, races, damage, and buckets that hold nonsense."""

import itertools
import json
import threading
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import lancedb
import numpy as np
import pytest

import manifold
from manifold.backup import tensor_packs
from manifold.backup.repository import Repository
from tests.backup.support import rows, seen
from tests.support import ids, python

SMALL_PACKS = """
import sys, manifold
from manifold.backup import repository, tensor_download
from manifold.storage.catalog import tensor_locations
tensor_locations._BATCH_BYTES = 4 * 32 + 1
repository._BYTES_WORTH_A_LOOKUP = tensor_download._BYTES_PER_BATCH = 0
getattr(manifold.open(sys.argv[1]), sys.argv[2])(sys.argv[3])
"""


def at_request(faulty, method, part, number, act):
    """Run `act` as that request arrives, and answer with the fault that it returns."""
    count = itertools.count(1)
    faulty.fault = lambda m, path: (
        act() if m == method and part in path and next(count) == number else None
    )


def kill_at(faulty, request, store, call, url, fault=503):
    process = python("-c", SMALL_PACKS, store.path, call, url)
    at_request(faulty, *request, lambda: process.kill() or fault)
    process.communicate(timeout=120)
    assert process.returncode == -9
    faulty.fault = lambda *_: None


def asked(faulty, method, part):
    return Counter(path for m, path, _ in faulty.seen if m == method and part in path)


def rows_in_table(store):
    table = lancedb.connect(store.path / "tables").open_table(store.models()[0].table)
    return sorted(table.to_arrow()["id"].to_pylist())


@pytest.mark.parametrize("fault", [429, 500, 503, "lose", "cut"])
def test_every_request_may_fail_once(local, other, faulty, bucket, fault):
    local.add_many(rows(5), "m", 0)
    turn = itertools.count()
    faulty.fault = lambda *_: None if next(turn) % 2 else fault
    assert local.push(bucket).snapshot.number == 1
    other.pull(bucket)
    assert seen(other) == seen(local)


def test_a_killed_push_leaves_the_last_one_good_and_resumes(
    local, other, faulty, bucket, small_packs
):
    local.add(rows(1), "m", 0)
    local.push(bucket)
    before = seen(local)
    local.add_many(rows(20, seed=1), "m", 0)
    kill_at(faulty, ("PUT", "packs/", 4), local, "push", bucket)
    assert other.pull(bucket).snapshot.number == 1 and seen(other) == before
    assert local.status().new_states == 20

    local.add(rows(1, seed=2), "m", 0)
    assert local.push().snapshot.number == 2
    repeated = [count for count in asked(faulty, "PUT", "packs/").values() if count > 1]
    assert repeated == [2]  # Only the one that never arrived.
    other.pull()
    assert seen(other) == seen(local)


@pytest.mark.parametrize("goes_on_working", [False, True])
def test_a_push_that_never_heard_of_its_commit_is_no_conflict(
    local, other, bucket, monkeypatch, goes_on_working
):
    def publish_and_die(archive, manifest, publish=Repository.publish):
        publish(archive, manifest)
        raise KeyboardInterrupt

    local.add(rows(1), "m", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Repository, "publish", publish_and_die)
        local.push(bucket)
    status = local.status()
    assert (status.url, status.snapshot, status.backed_up) == (bucket, None, False)
    if goes_on_working:
        local.add(rows(1), "m", 0)
    assert local.push().snapshot.number == 1 + goes_on_working and local.status().backed_up
    other.pull(bucket)
    assert seen(other) == seen(local)


def test_a_killed_pull_shows_nothing_and_resumes(
    local, other, faulty, bucket, objects, small_packs, caplog
):
    local.add_many(rows(20), "m", 0)
    local.add(np.ones((3, 8)), "m", 0)
    local.push(bucket)
    packs = [pack["sha256"] for pack in objects.manifest(1)["tensors"]]
    faulty.seen.clear()
    kill_at(faulty, ("GET", packs[3], 1), other, "pull", bucket)
    assert len(other) == 0 and other.models() == []
    manifold.open(other.path).close()
    assert f"a pull of '{bucket}' has not finished" in caplog.text
    other.pull(bucket)
    assert [asked(faulty, "GET", pack).total() for pack in packs] == [1, 1, 1, 2, 1, 1]
    assert seen(other) == seen(local) and rows_in_table(other) == rows_in_table(local)


def test_rows_of_an_abandoned_pull_are_never_taken_for_others(
    local, other, faulty, bucket, objects, small_packs, tmp_path
):
    local.add_many(rows(12), "m", 0)
    local.push(bucket)
    last = objects.manifest(1)["tensors"][-1]["sha256"]
    faulty.fault = lambda _, path: 503 if last in path else None
    with manifold.open(tmp_path / "third") as third:
        for store in (other, third):
            with pytest.raises(manifold.Unavailable):
                store.pull(bucket)
        own = third.add_many(rows(6, seed=1), "m", 0)  # They get the seqs of the stray rows.
        assert rows_in_table(third) == sorted(own)
        third.push(f"{bucket}-third")
        other.pull(f"{bucket}-third")
        assert seen(other) == seen(third) and rows_in_table(other) == sorted(own)


@pytest.mark.parametrize("is_blank", [False, True])
def test_a_write_during_a_pull_wins(local, other, faulty, bucket, objects, small_packs, is_blank):
    local.add(rows(1), "m", 0)
    local.push(bucket)
    if not is_blank:
        other.pull(bucket)
    local.add_many(rows(12, seed=1), "m", 0)
    local.push()
    pack = objects.manifest(2)["tensors"][1]["sha256"]
    at_request(faulty, "GET", pack, 1, lambda: other.add(rows(1, seed=2), "m", 0, "Mine") and None)
    with pytest.raises(manifold.Conflict, match="during the pull"):
        other.pull(bucket)
    assert other.get("Mine").tensor.tobytes() == rows(1, seed=2).tobytes()
    assert len(other) == 2 - is_blank and rows_in_table(other) == sorted(ids(other.states()))


def test_the_loser_of_a_race_for_a_number_is_refused(local, other, faulty, bucket, s3_endpoint):
    local.add(rows(1), "m", 0)
    local.push(bucket)
    other.pull(bucket, endpoint_url=s3_endpoint)
    local.add(rows(1, seed=1), "m", 0)
    other.add(rows(1, seed=2), "m", 0)
    at_request(faulty, "PUT", "snapshots/", 1, lambda: other.push() and None)
    with pytest.raises(manifold.Conflict, match="snapshot 2"):
        local.push()
    assert not local.status().backed_up and not other.push().changed


def test_writers_go_on_at_every_request_of_a_push(local, other, faulty, bucket, small_packs):
    """Each write would wait for ever if the push held the lock while it talked to the bucket."""
    doomed = local.add_many(rows(40), "m", 0)
    moments, seeds = [], itertools.count(1)

    def meddle(method, path):
        if method == "PUT":
            local.remove(doomed.pop())
            for _ in range(4):  # These soon bring on a compaction.
                last = local.add(rows(1, seed=next(seeds)), "m", 0, parents=[doomed[0]])
            local.name(last, f"State {len(moments)}")
            moments.append(seen(local))

    faulty.fault = meddle
    local.push(bucket)
    faulty.fault = lambda *_: None
    other.pull(bucket)
    assert seen(other) in moments[4:-1] and not local.status().backed_up
    local.push()
    other.pull()
    assert seen(other) == moments[-1]


def test_each_snapshot_under_a_busy_writer_is_whole(local, other, folder):
    stop = threading.Event()

    def churn():
        kept = local.add(rows(1), "m", 0)
        for seed in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(1)):
            kept = local.add(rows(1, seed=seed), "m", 0, f"Link {seed}", parents=[kept])
            local.remove(local.add(np.full((2, 8), float(seed)), "m", 0))

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(churn)
        try:
            for _ in range(4):
                local.push(folder)
                other.pull(folder)
                links = [state for state in other.states() if state.name]
                assert other.lineage.graph().number_of_edges() == len(links)
                for seed, state in enumerate(links, 1):
                    assert state.tensor.tobytes() == rows(1, seed=seed).tobytes()
        finally:
            stop.set()
        writer.result()
    assert links


def test_a_snapshot_holds_a_state_that_is_removed_as_it_is_sent(local, other, faulty, bucket):
    local.add(rows(1), "m", 0)
    steps = [lambda: local.add(rows(1, seed=1), "m", 0, "Brief"), lambda: local.remove("Brief")]
    faulty.fault = lambda method, _: steps.pop(0)() and None if method == "PUT" and steps else None
    local.push(bucket)
    other.pull(bucket)
    assert len(local) == 1 and other.get("Brief").tensor.tobytes() == rows(1, seed=1).tobytes()


def test_a_pull_whose_rows_are_swept_commits_nothing(
    local, other, faulty, bucket, objects, small_packs
):
    local.add(rows(1), "m", 0)
    local.push(bucket)
    other.pull(bucket)
    local.add_many(rows(8, seed=1), "m", 0)
    local.push()

    def sweep():
        with other.storage.write():
            other.storage.swept_table(other.storage.models.get("m"))

    at_request(faulty, "GET", objects.manifest(2)["tensors"][1]["sha256"], 1, sweep)
    with pytest.raises(manifold.Unavailable, match="Pull again"):
        other.pull()
    assert len(other) == 1 and other.pull().changed and seen(other) == seen(local)


def test_damage_is_not_backed_up(local, bucket, objects):
    trace = local.add(np.ones((3, 8), "f4"), "m", 0)
    next(local.path.glob("tensors/*/*")).write_bytes(b"\0" * 96)
    with pytest.raises(manifold.Damaged, match=rf"{trace.id[:8]}.*verify --repair") as caught:
        local.push(bucket)
    assert caught.value.candidates == [trace.id] and objects.sizes() == {}


@pytest.mark.parametrize("loss", ["tensors", "cut", "catalog", "packs", "manifest"])
def test_a_push_sends_again_what_the_bucket_has_lost(local, other, cli, bucket, objects, loss):
    first, *_ = local.add_many(rows(3), "m", 0)
    local.push(bucket)
    local.add(rows(1, seed=1), "m", 0)
    if loss == "packs":
        local.remove(first)  # So that its pack cannot be made again as it was.
    local.push()
    old = f"packs/{objects.manifest(1)['tensors'][0]['sha256']}"
    index = f"packs/{objects.manifest(1)['catalog'][0]['index']['pack']}"
    (chunks,) = {f"packs/{p['pack']}" for p in json.loads(zlib.decompress(objects[index]))}
    if loss == "cut":
        objects[old] = objects[old][:-1]
    lost = {"tensors": [old], "catalog": [chunks], "manifest": ["snapshots/000000000001.json"]}
    for key in objects.sizes("packs/") if loss == "packs" else lost.get(loss, ()):
        del objects[key]
    assert "sent again" in cli("push") and not local.push().changed
    assert other.pull(bucket).snapshot.number == 3 and seen(other) == seen(local)


def test_an_older_catalog_is_not_taken_for_backed_up(local, folder):
    local.add(rows(1), "m", 0)
    local.push(folder)
    local.close()
    older = (catalog := local.path / "catalog.sqlite").read_bytes()
    local.add(rows(1, seed=1), "m", 0)
    local.close()
    catalog.write_bytes(older)
    with manifold.open(local.path) as store:
        for transfer in (store.push, store.pull):
            with pytest.raises(manifold.Damaged, match="older than the tables"):
                transfer()


def test_a_loss_on_both_sides_fails_the_push(local, other, bucket, objects):
    trace = local.add(np.ones((3, 8), "f4"), "m", 0)
    local.push(bucket)
    del objects[f"packs/{objects.manifest(1)['tensors'][0]['sha256']}"]
    next(local.path.glob("tensors/*/*")).unlink()
    with pytest.raises(manifold.Damaged, match=trace.id[:8]):
        local.push()
    assert not local.status().backed_up
    local.remove(trace)
    assert not local.push().mended and other.pull(bucket).snapshot.states == 0


def flipped(data):
    middle = len(data) * 3 // 4
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def test_any_damaged_object_is_named_and_the_store_stays_as_it_was(local, other, bucket, objects):
    local.add_many(rows(5), "m", 0)
    local.push(bucket)
    for key in objects.sizes():
        whole = objects[key]
        for broken in (flipped(whole), whole[: len(whole) // 2], b"", None):
            if broken is not None:
                objects[key] = broken
            elif key.startswith("packs/"):
                del objects[key]
            with pytest.raises(manifold.Damaged, match=key) as caught:
                other.pull(bucket)
            assert len(other) == 0 and "--snapshot" not in str(caught.value)  # There is no other.
        objects[key] = whole
    other.pull(bucket)
    assert seen(other) == seen(local)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"format": 2}, manifold.Incompatible),
        ({"store_format": 99}, manifold.Incompatible),
        ({"catalog_size": 2**60}, manifold.Damaged),
        ({"catalog_size": 0, "catalog": []}, manifold.Damaged),
        ({"tensors": []}, manifold.Damaged),
        ({"last_seq": 9}, manifold.Damaged),
        ({"revision": "0" * 32}, manifold.Damaged),
        ({"tensors": [{"sha256": "../../secret"}]}, manifold.Damaged),
    ],
)
def test_a_manifest_that_is_newer_or_wrong_is_refused(
    local, other, bucket, objects, changes, error
):
    local.add(rows(1), "m", 0)
    local.push(bucket)
    objects.forge(1, **changes)
    with pytest.raises(error):
        other.pull(bucket)
    assert len(other) == 0
    if error is manifold.Incompatible:
        with pytest.raises(error, match="Upgrade"):
            local.push()


@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE models SET table_name = '../../escaped'",
        "UPDATE models SET width = 1000000000",
        "UPDATE states SET hash = '../../../../../../../../escaped.'",
        "UPDATE states SET dtype = 'object'",
        "UPDATE states SET rows = 2000000000",
        "UPDATE details SET origin = 'another'",
        "DELETE FROM details",
        "CREATE TRIGGER eat AFTER INSERT ON states BEGIN DELETE FROM edges; END",
        "DROP TABLE cuts",
    ],
)
def test_a_catalog_from_a_bucket_is_not_trusted(local, other, folder, sql, tmp_path):
    local.add(np.ones((2, 8)), "m", 0)
    local.push(folder)
    local.declare_model("m", 8, blocks=2)
    with local.storage.db.transaction(write=True):
        local.storage.db.run(sql)
    local.push()
    with pytest.raises(manifold.Damaged, match=r"Snapshot 2.*--snapshot"):
        other.pull(folder)
    assert len(other) == 0 and not list(tmp_path.rglob("escaped*"))
    assert other.pull(folder, snapshot=1).snapshot.states == 1


def test_salvage_gives_what_the_backup_has_whole(local, bucket, objects):
    storage, matrix = local.storage, rows(4)
    local.add_many(matrix[:2], "m", 0)
    assert (
        list(tensor_packs.salvage_tensors(storage, storage.tensor_locations.by_seqs([1, 2]))) == []
    )
    local.push(bucket)
    local.add(matrix[2], "m", 0)
    local.push()
    local.add(matrix[3], "m", 0)
    key = f"packs/{objects.manifest(1)['tensors'][0]['sha256']}"
    objects[key] = objects[key][:-2] + b"\xff\xff"
    found = tensor_packs.salvage_tensors(storage, storage.tensor_locations.by_seqs([1, 2, 3, 4]))
    assert {each.seq: data for each, data in found} == {n: matrix[n - 1].tobytes() for n in (1, 3)}
