"""A missing, stale or damaged cache is rebuilt, never trusted."""

import shutil

import numpy as np
import pytest

import manifold
from tests.support import assert_ranks, brute_force

pytestmark = pytest.mark.usefixtures("sketched")

HARMS = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "reversed": lambda path: path.write_bytes(path.read_bytes()[::-1]),
}


@pytest.fixture
def vectors():
    return np.random.default_rng(0).normal(size=(300, 32)).astype(np.float32)


def check(store, vectors, ids):
    assert_ranks(store.search(vectors[0], "m", 0), brute_force(vectors, ids, vectors[0]))


@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
@pytest.mark.parametrize("reopen", [False, True], ids=["while open", "between runs"])
def test_harm_to_any_cache_file_changes_no_result(local, vectors, harm, reopen):
    ids = local.add_many(vectors, model="m", layer=0)
    check(local, vectors, ids)
    files = [path for path in (local.path / "cache").rglob("*") if path.is_file()]
    assert len(files) > 15
    for path in files:
        if path.exists():
            harm(path)
        check(manifold.open(local.path) if reopen else local, vectors, ids)


def test_a_cache_from_another_history_is_not_used(local, vectors, tmp_path):
    other = manifold.open(tmp_path / "other")
    check(other, vectors[::-1], other.add_many(vectors[::-1], model="m", layer=0))
    ids = local.add_many(vectors[:200], model="m", layer=0)
    shutil.copytree(other.path / "cache", local.path / "cache")
    check(local, vectors[:200], ids)


def test_search_works_where_no_cache_can_be_written(local, vectors):
    (local.path / "cache").write_text("not a folder")
    check(local, vectors, local.add_many(vectors, model="m", layer=0))


def test_a_second_reader_uses_the_cache_and_not_the_table(local, vectors):
    ids = local.add_many(vectors, model="m", layer=0)
    check(local, vectors, ids)
    shutil.rmtree(local.path / "tables")
    check(manifold.open(local.path), vectors, ids)
    shutil.rmtree(local.path / "cache")
    with pytest.raises(manifold.Damaged, match="cannot be read"):
        check(manifold.open(local.path), vectors, ids)
