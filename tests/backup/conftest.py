import pytest

import manifold
from tests.backup.support import Objects


@pytest.fixture
def objects(s3, bucket):
    return Objects(s3, bucket)


@pytest.fixture
def folder(tmp_path):
    """Where a backup in a folder may go, which costs less than one in a bucket."""
    return tmp_path / "backup"


@pytest.fixture
def other(tmp_path):
    """A second store, as on another machine."""
    with manifold.open(tmp_path / "other") as store:
        yield store


@pytest.fixture
def small_packs(monkeypatch):
    """Four States that are 8 wide fill a pack, and every pack is worth asking about."""
    monkeypatch.setattr("manifold.storage.catalog.tensor_locations._BATCH_BYTES", 4 * 32 + 1)
    monkeypatch.setattr("manifold.backup.repository._BYTES_WORTH_A_LOOKUP", 0)
    monkeypatch.setattr("manifold.backup.tensor_download._BYTES_PER_BATCH", 0)
