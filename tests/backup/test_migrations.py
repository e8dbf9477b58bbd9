"""Pushes, pulls and replicas between Manifolds of different store formats."""

import shutil

import pytest

import manifold
from manifold.backup.replication import open_replica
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


@pytest.fixture
def here(tmp_path, bucket):
    """A closed store of the current format, which has pushed snapshot 1."""
    with manifold.open(tmp_path / "here") as store:
        fill(store, tmp_path / "inbox")
        store.push(bucket)
    return store.path


@pytest.fixture
def there(here, tmp_path, bucket):
    """Another machine's store, which has pulled that snapshot."""
    with manifold.open(tmp_path / "there") as store:
        store.pull(bucket)
    return store.path


def push_a_trace(root, seed):
    with manifold.open(root) as store:
        store.add(rows(3, seed=seed), "org/m", 2)
        store.push()
        return seen(store)


def assert_pulls(root, url, expected, **options):
    with manifold.open(root) as store:
        assert store.pull(url, **options).changed
        assert seen(store) == expected and store.status().backed_up
        assert_verifies(store)


def test_a_migration_is_not_the_users_work(here, objects):
    sent = objects.sizes()
    with later_manifold(), manifold.open(here) as store:
        assert store.status().backed_up
        assert not store.push().changed and not store.pull().changed
    assert objects.sizes() == sent


def test_work_that_was_not_pushed_is_still_work_after_a_migration(here, there, bucket):
    with manifold.open(there) as store:
        store.name("Wide", "Mine")
    push_a_trace(here, 1)
    with later_manifold(), manifold.open(there) as store:
        assert not store.status().backed_up
        with pytest.raises(manifold.Conflict, match="never overwrites"):
            store.pull()


@pytest.mark.parametrize(
    ("change", "is_work"),
    [
        ("UPDATE states SET tier = 'other'", True),
        ("UPDATE receipts SET crc = 0", True),
        ("INSERT INTO stickers VALUES ('a', 'b')", True),
        ("DELETE FROM derived_sizes", False),
    ],
)
def test_what_a_step_adds_or_rebuilds_is_watched_for_work(here, change, is_work):
    with later_manifold(), manifold.open(here) as store:
        sql(here, change)
        assert store.status().backed_up != is_work


def test_two_machines_that_each_migrated_take_turns_along_the_old_history(
    here, there, bucket, objects, tmp_path
):
    with later_manifold():
        manifold.open(there).close()
        assert_pulls(there, bucket, push_a_trace(here, 1))
        assert_pulls(here, bucket, latest := push_a_trace(there, 2))
        assert_pulls(tmp_path / "new", bucket, latest)
    first, second = objects.manifest(1), objects.manifest(2)
    assert (first["store_format"], second["store_format"]) == (NOW, LATER)
    assert second["parent"] == first["revision"] and len(second["tensors"]) == 1


@pytest.mark.parametrize("writer_format", [NOW, NOW + 1])
def test_a_later_manifold_pulls_what_an_older_one_goes_on_pushing(
    here, there, bucket, objects, faulty, tmp_path, writer_format
):
    with later_manifold(writer_format):
        expected = push_a_trace(here, 1)
    with later_manifold():
        faulty.seen.clear()
        assert_pulls(there, bucket, expected)
        old_packs = [pack["sha256"] for pack in objects.manifest(1)["tensors"]]
        assert not any(name in path for name in old_packs for _, path, _ in faulty.seen)
        assert_pulls(tmp_path / "new", bucket, expected)
        manifold.open(here).close()
        for table in ("states", "receipts", "token_runs", "derived_sizes"):
            found = [set(sql(root, f"SELECT * FROM {table}")) for root in tmp_path.glob("*here")]
            assert found[0] == found[1] == set(sql(tmp_path / "new", f"SELECT * FROM {table}"))
        assert_pulls(here, bucket, push_a_trace(tmp_path / "new", 2))


def test_a_pull_that_was_cut_off_before_the_migration_is_taken_up_after_it(
    here, there, bucket, objects, faulty, small_packs
):
    with manifold.open(here) as store:
        for seed in range(4):
            store.add(rows(5, seed=seed), "org/m", 2)
    expected = push_a_trace(here, 9)
    last = objects.manifest(2)["tensors"][-1]["sha256"]
    faulty.fault = lambda _, path: 503 if last in path else None
    with manifold.open(there) as store, pytest.raises(manifold.Unavailable):
        store.pull()
    with later_manifold():
        with manifold.open(there) as store, pytest.raises(manifold.Unavailable):
            store.pull()  # This time it is a step that waits for the tensor.
        faulty.fault = lambda *_: None
        assert_pulls(there, bucket, expected)


def test_an_older_manifold_refuses_a_newer_snapshot_and_keeps_the_use_of_the_rest(
    here, there, bucket, cli, tmp_path
):
    with later_manifold():
        push_a_trace(here, 1)
    with manifold.open(there) as store:
        first = seen(store)
        for transfer in (store.pull, store.push):
            with pytest.raises(manifold.Incompatible, match=f"Snapshot 2.*format {LATER}.*Upgrade"):
                transfer()
        assert seen(store) == first
        next(there.glob(f"tensors/*/{store.get('trace').hash}")).unlink()
        store.verify(repair=True)
        assert seen(store) == first
    assert "Upgrade" in cli("pull", bucket, status=1) and not (tmp_path / "store").exists()
    assert len(cli("snapshots", bucket, "--json")["snapshots"]) == 2
    assert_pulls(tmp_path / "new", bucket, first, snapshot=1)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ("CREATE TRIGGER eat AFTER UPDATE ON receipts BEGIN DELETE FROM edges; END", "triggers"),
        ("CREATE TABLE stickers (state TEXT PRIMARY KEY, sticker TEXT NOT NULL)", "tables"),
        ("UPDATE states SET hash = '../../../../../../../../escaped.'", "impossible State"),
        ("UPDATE states SET rows = 2 WHERE rows = 3", "does not match its hash"),
        ("UPDATE receipts SET document = x'ff'", "cannot be migrated"),
    ],
)
def test_an_older_catalog_is_checked_against_its_own_format(here, there, change, problem):
    with manifold.open(here) as store:
        with store.storage.write():
            store.storage.db.run(change)
        store.declare_model("another", 4)
        store.push()
    with later_manifold(), manifold.open(there) as store:
        before = seen(store)
        with pytest.raises(manifold.Damaged, match=f"Snapshot 2.*{problem}.*Nothing was pulled"):
            store.pull()
        assert seen(store) == before


def test_a_pulled_trigger_that_passes_for_a_revision_trigger_never_runs(here, there, bucket):
    with manifold.open(here) as store, store.storage.write():
        store.storage.db.run(
            "CREATE TRIGGER watch_x AFTER UPDATE OF speaker ON turns BEGIN DELETE FROM edges; END"
        )
    expected = push_a_trace(here, 1)
    step = "migrate = lambda migration: migration.db.run('UPDATE turns SET speaker = speaker')"
    with later_manifold(NOW, then=step):
        assert_pulls(there, bucket, expected)


@pytest.mark.parametrize("claimed", [0, NOW + 1, LATER])
def test_a_manifest_that_misstates_its_catalogs_format_is_damaged(
    here, bucket, objects, tmp_path, claimed
):
    objects.forge(1, store_format=claimed)
    with (
        later_manifold(),
        manifold.open(tmp_path / "new") as store,
        pytest.raises(manifold.Damaged, match="is not Manifold's"),
    ):
        store.pull(bucket)


def test_a_replica_is_migrated_in_place_and_follows_either_format(here, bucket, faulty, tmp_path):
    def served():
        with open_replica(tmp_path / "replicas", bucket, None) as storage:
            store = manifold.Store(storage)
            assert_verifies(store)
            return seen(store), format_of(storage.root), store.status().error

    first, *_ = served()
    with later_manifold():
        faulty.fault = lambda *_: 503  # So it cannot have pulled afresh.
        assert served()[:2] == (first, LATER)
        faulty.fault = lambda *_: None
    second = push_a_trace(here, 1)
    with later_manifold():
        assert served()[:2] == (second, LATER)
    assert served()[:2] == (second, NOW)  # A newer cache is only a copy, and is thrown away.

    with later_manifold():
        third = push_a_trace(here, 2)
    found, format, error = served()
    assert (found, format) == (second, NOW) and "Upgrade Manifold" in error
    with later_manifold():
        assert served()[:2] == (third, LATER)
    shutil.rmtree(tmp_path / "replicas")
    with pytest.raises(manifold.Incompatible, match="Upgrade"):
        served()
