"""Damage in the bucket: a push notices and mends it, a check names it, and a pull gets past it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import manifold
from manifold.backup import replication, tensor_packs
from manifold.backup.pull import fetch_catalog
from manifold.backup.verification import verify_backup
from manifold.buckets import Bucket
from tests import formats
from tests.backup.support import rows, seen
from tests.support import assert_ranks, brute_force, ids, until

KINDS = ["tensors", "chunks", "index", "manifest"]
TENSOR_BYTES = 16


@pytest.fixture
def frozen_etags(monkeypatch):
    """A bucket whose bytes rot: an object's ETag stays the same whatever it holds."""

    def send(bucket, operation, key, send=Bucket._send, **fields):
        reply = send(bucket, operation, key, **fields)
        for each in [reply, *reply.get("Contents", ())]:
            each["ETag"] = '"same"'
        return reply

    monkeypatch.setattr(Bucket, "_send", send)


def check(store, repair=False):
    return verify_backup(store.storage, repair=repair, progress=None)


def named(faults):
    return {(fault.file.split("/lab/")[1], fault.state) for fault in faults}


def downloads(faulty, key):
    return sum(method == "GET" and key in path for method, path, _ in faulty.seen)


def test_a_push_mends_a_flipped_bit_and_the_earlier_snapshot_with_it(
    local, other, bucket, objects, tmp_path
):
    local.add_many(rows(1000), "m", 0)
    local.push(bucket)
    objects.flip(objects.key_of("tensors", 1), -5000)
    local.add(rows(1, seed=1), "m", 0)
    assert local.push().mended
    assert other.pull(bucket, snapshot=1).snapshot.states == len(other) == 1000
    other.pull()
    assert ids(other.states()) == ids(local.states()) and other.verify().is_sound


def test_verify_reads_the_backup_only_when_asked(store, local, cli, bucket, objects):
    last = local.add_many(rows(3), "m", 0)[-1]
    local.push(bucket)
    objects.flip(objects.key_of("tensors", 1), -1)
    assert store.verify().is_sound
    assert last in {fault.state for fault in store.verify(backup=True).damaged}
    assert last in cli("verify", "--backup", status=1)
    assert store.verify(backup=True, repair=True).is_sound
    assert "all is sound" in cli("verify", "--backup")


@pytest.mark.parametrize("how", ["flipped", "overwritten"])
@pytest.mark.parametrize(("kind", "number"), [*((k, 2) for k in KINDS), ("manifest", 1)])
def test_a_push_with_nothing_new_mends_any_replaced_object(
    local, other, bucket, objects, kind, number, how
):
    for seed in range(2):
        local.add_many(rows(3, seed=seed), "m", 0)
        local.push(bucket)
    key = objects.key_of(kind, number)
    if how == "flipped":
        objects.flip(key, 40)
    else:
        objects[key] = b"x" * len(objects[key])
    assert local.push().mended and local.status().backed_up and not local.push().changed
    assert other.pull(bucket).snapshot.number == 3 and seen(other) == seen(local)


def test_only_the_tensors_of_a_lost_manifest_are_sent_again(local, faulty, bucket, objects):
    for seed in range(3):
        local.add_many(rows(3, seed=seed), "mnm"[seed], 0)
        local.push(bucket)
    packs = [objects.key_of("tensors", number) for number in (1, 2, 3)]
    del objects[objects.key_of("manifest", 2)]
    faulty.seen.clear()
    local.push()
    sent = [path for method, path, _ in faulty.seen if method == "PUT"]
    assert [any(key in path for path in sent) for key in packs] == [False, True, False]
    assert [f"packs/{pack['sha256']}" for pack in objects.manifest(4)["tensors"]] == packs


def test_a_pack_with_no_recorded_etag_is_read_once(local, other, faulty, bucket, objects):
    local.add_many(rows(3), "m", 0)
    local.push(bucket)
    other.pull(bucket)
    key = objects.key_of("tensors", 1)
    shutil.rmtree(local.path / "cache")
    faulty.seen.clear()
    assert not local.push().changed and not other.push().changed and downloads(faulty, key) == 0
    shutil.rmtree(local.path / "remotes")  # As in a store of format 1.
    assert not local.push().changed and not local.push().changed and downloads(faulty, key) == 1
    shutil.rmtree(local.path / "remotes")
    objects.flip(key, -1)
    assert local.push().mended


def test_a_resumed_push_does_not_build_on_a_damaged_pack(
    local, other, faulty, bucket, objects, small_packs
):
    local.add_many(rows(3), "m", 0)
    faulty.fault = lambda method, path: 503 if method == "PUT" and "snapshots/" in path else None
    with pytest.raises(manifold.Unavailable):
        local.push(bucket)
    faulty.fault = lambda *_: None
    for key in objects.sizes():
        objects.flip(key, -9)
    local.push()
    other.pull(bucket)
    assert seen(other) == seen(local)


def test_a_bucket_that_locks_its_objects_is_mended_under_a_new_name(
    local, other, bucket, objects, monkeypatch
):
    def refuse(*_):
        raise manifold.Forbidden("The object is locked.")

    local.add_many(rows(3), "m", 0)
    local.push(bucket)
    objects.flip(key := objects.key_of("tensors", 1), -1)
    monkeypatch.setattr(Bucket, "overwrite", refuse)
    assert local.push().mended and objects.key_of("tensors", 2) != key and not local.push().changed
    other.pull(bucket)
    assert seen(other) == seen(local)


def test_only_a_store_that_holds_it_may_push_past_an_unreadable_manifest(
    local, other, cli, faulty, bucket, objects
):
    local.add(rows(1), "m", 0)
    local.push(bucket)
    other.pull(bucket)
    local.add(rows(1, seed=1), "m", 0)
    local.push()
    objects[key := objects.key_of("manifest", 2)] = b"{}"
    with pytest.raises(manifold.Damaged, match="might hide its work"):
        other.push()
    faulty.fault = lambda method, _: 503 if method == "PUT" else None
    with pytest.raises(manifold.Unavailable):
        local.push()
    assert "It is damaged" in cli("status")
    faulty.fault = lambda *_: None
    assert local.push().mended and other.pull().snapshot.number == 3 and seen(other) == seen(local)
    listed = cli("snapshots", "--json")
    assert [each["number"] for each in listed["snapshots"]] == [1, 3]
    assert listed["damaged"] == [f"{bucket}/{key}"]


def test_a_flipped_format_number_is_not_taken_for_a_newer_format(local, bucket, objects):
    local.add(rows(1), "m", 0)
    local.push(bucket)
    objects.flip(key := objects.key_of("manifest", 1), len('{"format":'), bit=1)
    assert objects[key].startswith(b'{"format":3,') and local.push().mended


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mend", ["push", "repair"])
def test_a_check_finds_what_no_listing_shows(
    local, other, bucket, objects, frozen_etags, kind, mend
):
    *_, last = local.add_many(rows(3), "m", 0)
    local.push(bucket)
    assert check(local) == ([], [], [f"Read snapshot 1 at {bucket}, which holds the whole store."])
    objects.flip(key := objects.key_of(kind, 1), -1 if kind == "tensors" else 20)
    expected = {(key, None), (key, last)} if kind == "tensors" else {(key, None)}
    if kind in ("tensors", "chunks"):
        assert not local.push().changed
    if mend == "push":
        assert named(check(local).damaged) == expected
        assert local.status().damaged and not local.status().backed_up
        shutil.rmtree(local.path / "cache")
        assert local.push().mended
    else:
        report = check(local, repair=True)
        assert report.damaged == [] and named(report.mended) == expected
    assert local.status().backed_up
    other.pull(bucket)
    assert seen(other) == seen(local)


def test_a_check_reads_what_the_newest_snapshot_needs_and_no_more(local, bucket, objects):
    with pytest.raises(manifold.InvalidInput, match="no backup yet"):
        check(local)
    states = []
    for seed in range(2):
        states.append(local.add(rows(1, seed=seed), "m", 0))
        local.push(bucket)
    local.remove(states[0])
    local.push()
    local.remove(states[1])  # The snapshot still has this one.
    for number in (1, 2):
        del objects[key := objects.key_of("tensors", number)]
    assert named(check(local).damaged) == {(key, None), (key, states[1].id)}
    local.push()
    del objects[key := objects.key_of("manifest", 4)]
    assert (key, None) in named(check(local).damaged)
    assert check(local, repair=True).damaged == []


def test_a_check_says_why_it_cannot_mend(local, bucket, objects):
    trace = local.add(np.ones((3, 8), "f4"), "m", 0)
    local.push(bucket)
    objects.flip(key := objects.key_of("tensors", 1), -1)
    next(local.path.glob("tensors/*/*")).unlink()
    report = check(local, repair=True)
    assert named(report.damaged) == {(key, None), (key, trace.id)} and report.mended == []
    assert "was not mended" in report.notes[1] and trace.id[:8] in report.notes[1]


@pytest.mark.parametrize("noticed_by", ["a check", "the clock"])
def test_a_push_in_the_background_mends_too(local, bucket, objects, monkeypatch, noticed_by):
    monkeypatch.setattr(replication, "_PUSH_SECONDS", 0.02)
    if noticed_by == "the clock":
        monkeypatch.setattr(replication, "_AUDIT_SECONDS", 0.1)
    local.add(rows(1), "m", 0)
    with replication.push_in_background(local.storage, bucket, None):
        until(lambda: local.status().backed_up)
        whole = objects[key := objects.key_of("tensors", 1)]
        objects.flip(key, -1)
        if noticed_by == "a check":
            check(local)
        until(lambda: objects[key] == whole)


def test_no_flipped_bit_in_a_pack_costs_more_than_the_tensor_that_it_is_in(local):
    local.add_many(rows(2), "m", 0)
    local.add(rows(10), "m", 0)
    local.add_many(rows(2, seed=1), "m", 0)
    (locations,) = local.storage.tensor_locations.batches(1)
    contents = local.storage.tensor_bytes(locations)
    _, data = tensor_packs.pack(locations, contents)
    owners = [None] * data.index(contents[0])
    owners += [each for each in locations for _ in range(each.size)]
    for offset, owner in enumerate(owners):
        expected = {k: v for k, v in zip(locations, contents, strict=True) if k != owner}
        for bit in range(8):
            damaged = data[:offset] + bytes([data[offset] ^ 1 << bit]) + data[offset + 1 :]
            assert dict(tensor_packs.extract(damaged, len(data), locations)) == expected


def test_a_partial_pull_loses_one_state_of_a_thousand(local, other, bucket, objects):
    known = local.add_many(matrix := rows(1000), "m", 0)
    local.lineage.link(known[500], known[501])
    local.push(bucket)
    objects.flip(key := objects.key_of("tensors", 1), -500 * TENSOR_BYTES)
    with pytest.raises(manifold.Damaged, match=f"{key}.*--backup --repair.*pull --partial"):
        other.pull(bucket)
    assert len(other) == 0

    pulled = other.pull(bucket, partial=True)
    assert (pulled.lost, pulled.damaged) == ([known[500]], [f"{bucket}/{key}"])
    assert len(other) == 999 and other.verify().is_sound
    assert other.get(known[501]).ancestry == "broken"
    expected = brute_force(matrix, known, matrix[500], keep=np.arange(1000) != 500)
    assert_ranks(other.search(matrix[500], "m", 0), expected)
    assert other.status().lost == pulled.lost and not other.status().backed_up


@pytest.fixture
def lost(local, other, bucket, objects):
    """The id of the State that `other`, a partial copy of `local`, lacks."""
    known = local.add_many(rows(4), "m", 0)
    for number, state in enumerate(known):
        local.name(state, f"State {number}")
    local.push(bucket)
    objects.flip(objects.key_of("tensors", 1), -3 * TENSOR_BYTES)
    assert other.pull(bucket, partial=True).lost == [known[1]]
    return known[1]


def test_a_partial_copy_never_pushes_over_its_source(other, lost, bucket, objects, tmp_path):
    def assert_refused(store):
        with pytest.raises(manifold.Conflict, match=r"partial copy.*Pull again.*new prefix"):
            store.push(bucket)

    before = objects.sizes()
    assert_refused(other)
    assert "partial copy" in check(other, repair=True).notes[1]
    other.add(rows(1, seed=1), "m", 0)
    other.close()
    for folder in ("cache", "remotes"):
        shutil.rmtree(other.path / folder, ignore_errors=True)
    with manifold.open(other.path) as reopened, manifold.open(tmp_path / "third") as third:
        assert_refused(reopened)
        with pytest.raises(manifold.Conflict, match="never overwrites"):
            reopened.pull(partial=True)
        reopened.push(f"{bucket}-new")
        assert reopened.status().backed_up and reopened.status().lost == []
        third.pull(f"{bucket}-new")
        assert seen(third) == seen(reopened)
        assert_refused(reopened)
        assert_refused(third)
    assert objects.sizes() == before


@pytest.mark.parametrize("source_goes_on", [False, True])
def test_a_partial_copy_becomes_whole_once_the_backup_is_mended(local, other, lost, source_goes_on):
    def nearest_named():
        return other.search(rows(4)[1], "m", 0, named_only=True)[0].state.id

    before = seen(other)
    with pytest.raises(manifold.Damaged, match="--partial"):
        other.pull()
    assert other.pull(partial=True).lost == [lost]
    assert seen(other) == before and nearest_named() != lost
    if source_goes_on:
        local.remove("State 0")  # The two stores have now each removed one State.
    local.push()
    assert other.pull().lost == [] and seen(other) == seen(local) and nearest_named() == lost
    assert other.verify().is_sound and other.status().backed_up and other.status().lost == []
    other.name(lost, "Found")
    other.push()
    assert local.pull().changed and local.get("Found").id == lost


@pytest.mark.parametrize("kind", KINDS)
def test_a_partial_pull_corrects_a_flipped_bit_outside_the_tensors(
    local, other, bucket, objects, tmp_path, kind
):
    local.add_many(rows(3), "m", 0)
    local.push(bucket)
    objects.flip(key := objects.key_of(kind, 1), 50, bit=3)
    pulled = other.pull(bucket, partial=True)
    assert (pulled.lost, pulled.damaged) == ([], [f"{bucket}/{key}"])
    assert seen(other) == seen(local) and fetch_catalog(local.storage, tmp_path).exists()
    assert other.push().mended and check(local).damaged == []


def test_a_partial_pull_finds_the_packs_of_a_lost_manifest(local, other, bucket, objects):
    for seed in range(4):
        gone = local.add(rows(1 + seed, seed=seed), "mn"[seed % 2], 0)
        local.push(bucket)
    del objects[objects.key_of("tensors", 4)]
    for number in (1, 2):
        del objects[objects.key_of("manifest", number)]
    pulled = other.pull(bucket, partial=True)
    assert pulled.lost == [gone.id] and len(pulled.damaged) == 3
    local.remove(gone)
    assert seen(other) == seen(local) and other.verify().is_sound


def test_without_its_catalog_a_snapshot_points_to_an_earlier_one(local, other, bucket, objects):
    for seed in range(2):
        local.add(rows(1, seed=seed), "m", 0)
        local.push(bucket)
    del objects[key := objects.key_of("chunks", 2)]
    with pytest.raises(manifold.Damaged, match=f"{key} is missing.*--snapshot N") as caught:
        other.pull(bucket, partial=True)
    assert "--partial" not in str(caught.value) and len(other) == 0
    assert named(check(local).damaged) == {(key, None)}


def test_the_command_names_what_a_partial_pull_lost(cli, lost, bucket, tmp_path):
    elsewhere = ["--store", tmp_path / "new"]
    assert "pull --partial" in cli("pull", bucket, *elsewhere, status=1)
    assert f"LOST {lost}" in cli("pull", bucket, "--partial", *elsewhere, status=1)
    assert "lacks 1 State" in cli("status", *elsewhere)


def test_a_replica_serves_its_last_whole_snapshot_until_the_backup_is_mended(
    local, bucket, objects, tmp_path
):
    def served():
        with replication.open_replica(tmp_path / "replicas", bucket, None) as storage:
            return storage.states.count(), manifold.Store(storage).status().error

    local.add(rows(1), "m", 0)
    local.push(bucket)
    assert served() == (1, None)
    local.add_many(rows(3, seed=1), "m", 0)
    local.push()
    objects.flip(key := objects.key_of("tensors", 2), -1)
    count, error = served()
    assert count == 1 and key in error
    local.push()
    assert served() == (4, None)


def test_a_backup_of_format_1_is_read_once_and_mended(bucket, objects, faulty, tmp_path):
    shutil.unpack_archive(
        Path(formats.__file__).with_name("format-1.tar.xz"), tmp_path, filter="data"
    )
    for path in tmp_path.glob("bucket/*/*"):
        objects[f"{path.parent.name}/{path.name}"] = path.read_bytes()
    sound, damaged = (f"packs/{pack['sha256']}" for pack in objects.manifest(1)["tensors"][:2])
    objects.flip(damaged, -1)
    with manifold.open(tmp_path / "store") as store, manifold.open(tmp_path / "new") as new:
        assert store.push(bucket).mended and not store.push().changed
        assert downloads(faulty, sound) == 1
        new.pull(bucket)
        assert seen(new) == seen(store)
