"""Caches are built as rows come, and queries are exact at every stage of that."""

import json
import os
import shutil
import threading

import numpy as np
import pytest

import manifold
from manifold.search import builder, index, metrics
from manifold.search.sketch import encoding
from manifold.storage import Storage
from tests.support import assert_ranks, brute_force, python
from tests.support.hard_vectors import COUNT, SHAPES, drifting, low_rank

STEP_ROWS = 200
SMALL_STEPS = f"""
import sys, numpy as np, manifold
from manifold.search import builder, index
builder.STEP = builder.work({STEP_ROWS}, 1)
index._VALUES_WORTH_A_SKETCH = index._VALUES_FOR_ONE_QUERY = 0
store = manifold.open(sys.argv[1])
"""


@pytest.fixture(autouse=True)
def small_steps(sketched, monkeypatch):
    monkeypatch.setattr(builder, "STEP", builder.work(STEP_ROWS, 1))
    monkeypatch.setattr(index, "_VALUES_A_QUERY_ENCODES", 0)
    monkeypatch.setattr("manifold.search.sketch.cache._VALUES_FOR_A_LASTING_FIT", 0)


@pytest.fixture
def vectors():
    return low_rank(np.random.default_rng(0)).astype(np.float32)


@pytest.fixture
def held_up(monkeypatch):
    """Stop the builder when it has encoded a second chunk of the sketch, before it writes it."""
    reached, go_on, encode = threading.Event(), threading.Event(), encoding.encode

    def encode_and_wait(rows, numbers, basis):
        columns = encode(rows, numbers, basis)
        if numbers[0]:
            reached.set(), go_on.wait(60)
        return columns

    monkeypatch.setattr(encoding, "encode", encode_and_wait)
    yield reached, go_on
    go_on.set()


def cached(store):
    """How many rows the row cache has, and how many the fullest sketch."""

    def most(pattern, column):
        headers = store.path.glob(f"cache/space-*/{pattern}/header.json")
        return max((json.loads(h.read_text())["columns"][column][0] for h in headers), default=0)

    return most("rows", "seq"), most("sketch-*", "along")


def check(store, vectors, ids):
    for query in vectors[[0, -1]]:
        assert_ranks(store.search(query, "m", 0), brute_force(vectors, ids, query))


def add_uncached(store, vectors):
    ids = store.add_many(vectors, "m", 0)
    store.close()
    shutil.rmtree(store.path / "cache")
    return ids


def test_a_writer_leaves_the_caches_built_from_the_vectors_in_its_memory(
    local, vectors, monkeypatch
):
    monkeypatch.setattr(Storage, "vectors", None)
    ids = [each for part in np.split(vectors, 5) for each in local.add_many(part, "m", 0)]
    local.close()
    assert cached(local) == (COUNT, COUNT)
    check(local, vectors, ids)


def test_a_small_space_waits_for_its_first_query(local, vectors):
    local.add_many(vectors[: STEP_ROWS - 1], "m", 0)
    local.close()
    assert cached(local) == (0, 0)


def test_a_nearly_full_disk_is_left_to_the_states(local, vectors, monkeypatch):
    usage = shutil.disk_usage(local.path)._replace(free=vectors.size)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    local.add_many(vectors, "m", 0)
    local.close()
    assert cached(local) == (0, 0)


def test_a_model_with_an_approximate_index_gets_no_cache_unasked(local, vectors, monkeypatch):
    monkeypatch.setattr("manifold.storage.lance_table._MAX_UNINDEXED_ROWS", 0)
    add_uncached(local, vectors[:300])
    local.search(vectors[0], "m", 0, approximate=True)
    local.add_many(vectors[300:600], "m", 0)
    local.close()
    assert cached(local) == (0, 0)


def test_a_vector_that_changed_in_memory_is_read_from_the_table(local, vectors):
    announce = local.storage.on_arrival

    def spoil(arrivals):
        for arrival in arrivals.values():
            arrival.vectors[1] = -arrival.vectors[1]
        announce(arrivals)

    local.storage.on_arrival = spoil
    check(local, vectors, local.add_many(vectors, "m", 0))


@pytest.mark.parametrize("how", ["pull", "merge"])
def test_a_pull_or_a_merge_builds_them(local, vectors, tmp_path, how):
    ids = local.add_many(vectors[:700], "m", 0)
    with manifold.open(tmp_path / "other") as other:
        if how == "pull":
            local.push(tmp_path / "backup")
            other.pull(tmp_path / "backup")
        else:
            other.merge(local.path)
    assert cached(other) == (700, 700)
    with other:
        check(other, vectors[:700], ids)


def test_a_server_builds_what_is_missing_when_it_starts(local, vectors):
    add_uncached(local, vectors)
    local.backend.searcher.indexes.start_building()
    local.backend.searcher.indexes.wait()
    assert cached(local) == (COUNT, COUNT)


@pytest.mark.parametrize("kernels", [False, True], ids=["in NumPy", "compiled"])
def test_queries_are_exact_while_the_sketch_is_built(local, vectors, request, monkeypatch, kernels):
    ids = add_uncached(local, vectors[:700])
    reached, go_on = request.getfixturevalue("held_up")
    monkeypatch.setattr(index._kernels_loaded, "is_set", lambda: kernels)
    check(local, vectors[:700], ids)
    assert reached.wait(60) and cached(local) == (700, STEP_ROWS)
    check(local, vectors[:700], ids)
    go_on.set(), local.backend.searcher.indexes.wait()
    assert cached(local) == (700, 700)


@pytest.mark.parametrize("shape", SHAPES)
def test_numpy_narrows_as_surely_as_the_kernels(local, shape, monkeypatch):
    monkeypatch.setattr(builder, "STEP", builder.work(COUNT, 1))
    vectors = SHAPES[shape](np.random.default_rng(0)).astype(np.float32)
    ids = local.add_many(vectors, "m", 0)
    local.close()
    monkeypatch.setattr(index._kernels_loaded, "is_set", lambda: False)
    scored, top_k = [], metrics.top_k
    monkeypatch.setattr(metrics, "top_k", lambda *a: scored.append(len(a[2])) or top_k(*a))
    for metric in ("cosine", "dot"):
        for query in [*vectors[::400], -vectors[1]]:
            hits = local.search(query, "m", 0, metric=metric)
            assert_ranks(hits, brute_force(vectors, ids, query.astype(float), metric))
    assert shape != "low rank" or max(scored) < COUNT / 10


@pytest.mark.parametrize(("shape", "sketch"), [(low_rank, "sketch-9"), (drifting, "sketch-11")])
def test_a_sketch_is_fitted_again_only_if_the_rows_drift(local, monkeypatch, shape, sketch):
    monkeypatch.setattr(builder, "STEP", builder.work(COUNT // 5, 1))
    for part in np.split(shape(np.random.default_rng(0)).astype(np.float32), 5):
        local.add_many(part, "m", 0)
        local.backend.searcher.indexes.wait()
    assert [path.parent.name for path in local.path.glob("cache/*/sketch-*/along")] == [sketch]


def test_a_build_writes_nothing_of_what_was_erased_meanwhile(local, vectors, request, monkeypatch):
    ids = add_uncached(local, vectors[:400])
    reached, go_on = request.getfixturevalue("held_up")
    local.backend.searcher.indexes.start_building()
    assert reached.wait(60)
    monkeypatch.setattr(index.SpaceIndex, "_has_room", lambda *_: False)  # so no build follows
    local.erase(ids[300])
    go_on.set(), local.backend.searcher.indexes.wait()
    assert not list(local.path.glob("cache/space-*/*/*"))
    check(local, np.delete(vectors[:400], 300, axis=0), ids[:300] + ids[301:])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_build_can_build_too(local, vectors, request):
    ids = add_uncached(local, vectors[:600])
    reached, go_on = request.getfixturevalue("held_up")
    check(local, vectors[:600], ids)
    assert reached.wait(60)
    threading.Timer(0.1, go_on.set).start()  # The fork waits for that step.
    if not (child := os.fork()):
        try:
            check(local, vectors[:600], ids)
            local.backend.searcher.indexes.wait()
            check(local, vectors[:600], ids)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
def test_a_script_that_adds_and_exits_leaves_a_cache_that_needs_no_numba(local):
    add = "store.add_many(np.random.default_rng(0).random((500, 32), 'f4'), 'm', 0)"
    assert python("-c", SMALL_STEPS + add, local.path).communicate() == ("", "")
    assert cached(local) == (500, 500)
    ask = (
        "store.search([1] * 32, 'm', 0); store.close(); print({'numba', 'lance'} & {*sys.modules})"
    )
    assert python("-c", SMALL_STEPS + ask, local.path).communicate() == ("set()\n", "")


@pytest.mark.slow
def test_a_command_makes_progress_even_after_a_kill(local, vectors):
    vectors = vectors[:700]
    ids = add_uncached(local, vectors)
    kill = """
import os
from manifold.storage.column_cache import _Column
append = _Column.append
def append_and_die(column, *arguments):
    append(column, *arguments)
    if column.path.name == "along" and len(column.rows) > 200:
        os._exit(9)
_Column.append = append_and_die
"""
    ask = "store.search([1] * 96, 'm', 0)\n"
    wait = "store.backend.searcher.indexes.wait()"
    killed = python("-c", SMALL_STEPS + kill + ask + wait, local.path)
    assert killed.communicate() == ("", "") and killed.returncode == 9
    assert cached(local) == (700, STEP_ROWS)
    assert python("-c", SMALL_STEPS + ask, local.path).communicate() == ("", "")
    assert cached(local)[1] >= 2 * STEP_ROWS
    check(local, vectors, ids)
