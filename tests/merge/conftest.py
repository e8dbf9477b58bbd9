import shutil

import pytest

import manifold


@pytest.fixture
def source(tmp_path, blank_store):
    """The store to merge from. `local` and `store` are the one to merge into."""
    with manifold.open(shutil.copytree(blank_store, tmp_path / "source")) as store:
        yield store
