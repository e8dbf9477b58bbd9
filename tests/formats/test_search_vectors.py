"""Format 1 searched a trace by its plain mean. However it is opened, no such vector is left."""

import shutil
from pathlib import Path

import lancedb
import numpy as np
import pytest

import manifold
from manifold.backup.replication import open_replica
from tests.backup.support import Objects
from tests.formats import upload
from tests.storage.migrations.support import assert_verifies
from tests.support import assert_ranks, brute_force

KEPT_ROWS = {
    "Single": [0],
    "Long": [1, 2, 3, 4, 5],
    "Short": [1],
    "Early": [1, 2, 4],  # Two sinks of six times the others' norm.
    "Plain": [0, 1, 2],
    "Overflowed": [1, 2],  # With its sink, the mean was too large for float32.
}


@pytest.fixture
def archive(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("sinks-1.tar.xz"), tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def backup(archive, s3, bucket):
    upload(archive, s3, bucket)
    return bucket


def assert_searched_without_sinks(store, names=tuple(KEPT_ROWS)):
    assert [state.name for state in store.states()] == list(names)
    means = {s.id: s.tensor[KEPT_ROWS[s.name]].astype(float).mean(axis=0) for s in store.states()}
    query = np.arange(8.0)
    expected = brute_force(list(means.values()), list(means), query)
    assert_ranks(store.search(query, "m", 0), expected)
    assert_ranks(store.search(query, "m", 0, approximate=True), expected)
    table = lancedb.connect(store.path / "tables").open_table(store.models()[0].table)
    rows = {row["id"]: row["vector"] for row in table.to_arrow().to_pylist()}
    assert rows == {state: np.float32(mean).tolist() for state, mean in means.items()}
    assert_verifies(store)


def test_a_store_is_migrated_and_its_tables_can_be_rebuilt(archive):
    assert any(archive.glob("store/cache/space-*/rows/high"))
    with manifold.open(archive / "store") as store:
        assert_searched_without_sinks(store)
        assert store.status().backed_up
    for path in archive.glob("store/tables/*/data/*"):
        path.unlink()
    with manifold.open(archive / "store") as store:
        store.verify(repair=True)
        assert_searched_without_sinks(store)


@pytest.mark.parametrize("folder", ["new", "behind", "cut-off"])
def test_a_snapshot_is_migrated_as_it_is_pulled(archive, backup, folder):
    with manifold.open(archive / folder) as store:
        store.pull(backup)
        assert_searched_without_sinks(store)


def test_a_replica_serves_the_new_vectors(archive, backup):
    with open_replica(archive / "replicas", backup, None) as storage:
        assert_searched_without_sinks(manifold.Store(storage))


def test_a_partial_pull_loses_only_the_traces_that_the_backup_has_lost(archive, backup, s3):
    objects = Objects(s3, backup)
    del objects[objects.key_of("tensors", 2)]
    with manifold.open(archive / "new") as store:
        with pytest.raises(manifold.Damaged, match="--partial"):
            store.pull(backup)
        assert len(store.pull(backup, partial=True).lost) == 4
        assert_searched_without_sinks(store, ["Single", "Long"])
