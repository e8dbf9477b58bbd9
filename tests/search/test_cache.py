"""A missing, stale or damaged cache is rebuilt, never trusted."""

import json
import shutil

import numpy as np
import pytest

import manifold
from manifold.search import index
from manifold.storage import column_cache
from tests.support import assert_ranks, brute_force
from tests.support.hard_vectors import isotropic, low_rank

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


def harm_rows(path, count, row_bytes, best, worst, rng):
    """Damage a column in one place after another, in ways that would change the answer."""
    for target, source in [(best, worst), (worst, best), (rng.integers(count), None)]:
        rows = np.memmap(path, np.uint8, "r+", shape=(count, row_bytes))
        if source is None:
            rows[target, rng.integers(row_bytes)] ^= 0x40
        else:
            rows[target % count] = rows[source % count]
        del rows
        yield


# Prefixes prune rows of low rank, and only whole-row codes prune isotropic ones.
@pytest.mark.parametrize(("kernels", "shape"), [(False, low_rank), (True, isotropic)])
def test_a_damaged_row_of_any_column_changes_no_result(local, monkeypatch, kernels, shape):
    rng = np.random.default_rng(0)
    vectors = shape(rng)[:120].astype(np.float32)
    ids = local.add_many(vectors, "m", 0)
    query = vectors[7] + 0.01
    expected = brute_force(vectors, ids, query)
    best, worst = 7, int(np.argmin(vectors @ query))
    local.search(query, "m", 0)
    monkeypatch.setattr(index._kernels_loaded, "is_set", lambda: kernels)
    headers = list(local.path.glob("cache/space-*/*/header.json"))
    assert len(headers) == 2
    for header in headers:
        written = json.loads(header.read_text())
        shapes = json.loads(written["recipe"][written["recipe"].index("{") :])
        for name, (dtype, row) in shapes.items():
            count, size = written["columns"][name][0], np.empty(row, dtype).nbytes
            for _ in harm_rows(header.with_name(name), count, size, best, worst, rng):
                local.close()
                assert_ranks(local.search(query, "m", 0), expected)
                local.close()


def test_a_query_checks_only_the_rows_that_it_reads(local, monkeypatch):
    vectors = low_rank(np.random.default_rng(0)).astype(np.float32)
    ids = local.add_many(vectors, "m", 0)
    check(local, vectors, ids)
    local.close()
    counts, row_sums = [], column_cache._row_sums
    monkeypatch.setattr(column_cache, "_row_sums", lambda r: counts.append(len(r)) or row_sums(r))
    monkeypatch.setattr(index._kernels_loaded, "is_set", lambda: False)
    monkeypatch.setattr("manifold.search.distribution.SAMPLE_SIZE", 20)
    check(local, vectors, ids)
    assert 0 < sum(counts) < len(vectors) / 4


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
