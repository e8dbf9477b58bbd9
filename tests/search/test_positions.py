"""`search_positions` equals a float64 brute force, whatever happens to its cache."""

import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

import manifold
from manifold.search import trace_rows
from manifold.storage.column_cache import ColumnCache
from manifold.storage.tensor_files import TensorFiles
from tests.support import BF16

WIDTH = 48


@pytest.fixture(autouse=True)
def always_cached(monkeypatch):
    monkeypatch.setattr(trace_rows, "_VALUES_WORTH_A_CACHE", 0)
    monkeypatch.setattr(trace_rows, "_BATCH_VALUES", 50 * WIDTH)
    monkeypatch.setattr("manifold.search.positions._BLOCK_ROWS", 16)


def noise(seed, count=30):
    return np.random.default_rng(seed).normal(size=(count, WIDTH))


def add_traces(store, count=4, dtype=BF16):
    return [store.add(noise(seed).astype(dtype), "m", 0) for seed in range(count)]


@np.errstate(all="ignore")
def brute_force(traces, query, k=5, metric="cosine"):
    """Return the best (id, row) pairs for row 0 of `query`, their scores, and the pool's size."""
    vector, scored = query.tensor[0].astype(float), []
    if metric == "cosine":
        vector /= np.sqrt((vector**2).sum())
    for trace in traces:
        for number, row in enumerate(trace.tensor.astype(float)):
            score = (row * vector).sum() / (np.sqrt((row**2).sum()) if metric == "cosine" else 1)
            if np.isfinite(score) and (trace, number) != (query, 0):
                scored.append((-score, trace.id, number))
    best = sorted(scored)[:k]
    scores = pytest.approx([-each[0] for each in best], rel=1e-12, abs=0)
    return [each[1:] for each in best], scores, len(scored)


def search(store, query, k=5, metric="cosine", **options):
    found = store.search_positions(query, 0, k, metric, include_sinks=True, **options)
    return [(h.state.id, h.row) for h in found.hits], [h.score for h in found.hits], found.pool


def cache_files(store):
    return list(store.path.glob("cache/*/traces-*/*"))


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32, np.float64])
def test_rows_that_differ_by_less_than_the_estimates_error_are_ranked_exactly(local, dtype):
    centre, spread = 100 * noise(9, 1), 0.5 if np.dtype(dtype).itemsize == 2 else 1e-2
    traces = [local.add((centre + spread * noise(s)).astype(dtype), "m", 0) for s in range(4)]
    traces += [local.add(traces[0].tensor[::-1], "m", 0), local.add(traces[0].tensor, "m", 0)]
    for query in (traces[0], local.add(centre + spread * noise(7, 1), "m", 0)):
        for metric in ("cosine", "dot"):
            expected = brute_force(traces, query, 7, metric)
            assert search(local, query, 7, metric) == expected


@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_zero_tiny_and_huge_rows_of_every_dtype_are_ranked_together(local, metric):
    scales = {BF16: (1e-40, 5e37), "f2": (1e-7, 1e4), "f4": (1e-42, 5e37), "f8": (1e-170, 1e200)}
    traces = []
    for seed, (dtype, (tiny, huge)) in enumerate(scales.items()):
        sizes = np.resize([1, tiny, 0, huge, tiny * 1e3], 30)[:, None]
        traces.append(local.add((noise(seed) * sizes).astype(dtype), "m", 0))
    queries = [local.add(noise(8, 1) * size, "m", 0) for size in (1e-140, 1, 1e140)]
    for query in (*queries, traces[1]):
        for k in (3, 60):
            assert search(local, query, k, metric) == brute_force(traces, query, k, metric)


def test_a_second_query_reads_no_other_trace_and_a_new_one_is_found_at_once(local, monkeypatch):
    traces = add_traces(local)
    search(local, traces[0])
    with manifold.open(local.path) as other:
        traces.append(other.add(traces[0].tensor[:2], "m", 0))
    expected, read, real = brute_force(traces, traces[0], k=1), set(), TensorFiles.read
    monkeypatch.setattr(TensorFiles, "read", lambda *given: read.add(given[1]) or real(*given))
    assert search(local, traces[0], k=1) == expected
    assert read == {traces[0].hash, traces[-1].hash}


def test_a_filter_caches_only_what_it_keeps_and_decides_the_sinks_of_single_rows(local):
    small, large = (
        local.add(noise(size) * size, "m", 0, metadata={"size": size}) for size in (1, 10)
    )
    single = local.add(10 * noise(2, 1).astype("f4"), "m", 0, policy="all", metadata={"size": 5})
    assert search(local, small, where={"size": 10}) == brute_force([large], small)
    assert not any(small.tensor.tobytes() in file.read_bytes() for file in cache_files(local))
    assert search(local, small) == brute_force([small, large, single], small)
    assert search(local, small, where={"size": 1}) == brute_force([small], small)
    assert local.search_positions(small, where={"size": [1, 5]}).sinks == 1
    assert local.search_positions(small, where={"size": [5, 10]}).sinks == 0


@pytest.mark.parametrize("name", ["header.json", *trace_rows._column_shapes(2, WIDTH)])
def test_a_damaged_cache_gives_no_wrong_answer(local, name):
    traces = add_traces(local)
    expected = brute_force(traces, traces[0], k=200)
    for is_open in (True, False):
        search(local, traces[0])
        (path,) = (file for file in cache_files(local) if file.name == name)
        with path.open("r+b") as file:
            file.write(b"\x41" * (path.stat().st_size // 2))
        with manifold.open(local.path) as fresh:
            assert search(local if is_open else fresh, traces[0], k=200) == expected


def test_removed_traces_are_no_hits_and_leave_the_cache_once_they_are_most_of_it(local):
    traces = add_traces(local)
    while len(traces) > 1:
        search(local, traces[0])
        last = traces[-1].tensor.tobytes()
        local.remove(traces.pop())
        assert search(local, traces[0], k=200) == brute_force(traces, traces[0], k=200)
    assert not any(last in file.read_bytes() for file in cache_files(local))


@pytest.mark.parametrize("how", ["erase", "remove_until"])
def test_erasure_and_retention_scrub_the_cache(local, how):
    secret, *traces = add_traces(local)
    row = secret.tensor[3].tobytes()
    search(local, secret)
    assert any(row in file.read_bytes() for file in cache_files(local))
    if how == "erase":
        local.erase(secret)
    else:
        local.remove_until("2999-01-01", [secret])
    assert not cache_files(local)
    assert search(local, traces[0]) == brute_force(traces, traces[0])
    assert not any(row in file.read_bytes() for file in cache_files(local))


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_full_disk_keeps_no_one_from_searching(local, monkeypatch, is_foreseen):
    traces, append, writes = add_traces(local), ColumnCache.append, []

    def fill_the_disk(*given):
        writes.append(append(*given))
        raise OSError(28, "No space left on device")

    if is_foreseen:
        free = len(traces) * 30 * WIDTH * 2
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    else:
        monkeypatch.setattr(ColumnCache, "append", fill_the_disk)
    assert search(local, traces[0]) == brute_force(traces, traces[0])
    assert not cache_files(local) and len(writes) <= 1


@pytest.mark.parametrize("change", ["dtype = 'bfloat17'", "rows = 'x'"])
def test_a_traces_damaged_catalog_row_is_reported(local, change):
    query, other = add_traces(local, 2)
    search(local, query)
    with closing(sqlite3.connect(local.storage.db.path, isolation_level=None)) as catalog:
        catalog.execute(f"UPDATE states SET {change} WHERE id = ?", [other.id])
    with pytest.raises(manifold.Damaged):
        search(local, query)
