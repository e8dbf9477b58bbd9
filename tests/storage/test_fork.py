"""Stores in forked and spawned workers."""

import multiprocessing
import pickle
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import manifold

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:lance is not fork-safe")]

FORK = multiprocessing.get_context("fork")
ROWS = np.random.default_rng(0).normal(size=(20, 8)).astype("f4")


def forked(work):
    """Start `work(pipe)` in a forked child. Returns the child, and a function that hears it."""
    ours, theirs = FORK.Pipe()
    child = FORK.Process(target=work, args=(theirs,), daemon=True)
    child.start()

    def hear():
        assert ours.poll(60), "The child is stuck."
        return ours.recv()

    return child, ours, hear


@pytest.mark.parametrize("inherited", [False, True])
def test_a_childs_adds_outlive_the_parents_close(local, inherited):
    local.add(ROWS[0], "m", 0, name="Parent's")
    local.search(ROWS[0], "m", 0)

    def add_twenty(pipe):
        store = local if inherited else manifold.open(local.path)
        for number, row in enumerate(ROWS):
            pipe.send(store.add(row, "m", 0).id)
            if number == 4:
                pipe.recv()
        pipe.send(len(store.search(ROWS[0], "m", 0, k=30)))

    child, pipe, hear = forked(add_twenty)
    added = [hear() for _ in range(5)]
    local.close()
    pipe.send("closed")
    added += [hear() for _ in range(15)]
    assert hear() == 21
    child.join()
    with manifold.open(local.path) as store:
        assert [store.get(each).tensor.tobytes() for each in added] == [r.tobytes() for r in ROWS]
        assert store.verify().is_sound


def add_or_explain(path):
    def work(pipe):
        try:
            pipe.send(manifold.open(path).add(ROWS[1], "m", 0, name="Child's").name)
        except manifold.Unavailable as error:
            pipe.send(str(error))

    return work


def test_a_fork_waits_for_another_threads_transaction(local):
    inside = threading.Event()

    def write_slowly():
        with local.storage.write():
            local.add(ROWS[0], "m", 0, name="Thread's")
            inside.set()
            time.sleep(0.3)

    thread = threading.Thread(target=write_slowly)
    thread.start()
    inside.wait()
    _, _, hear = forked(add_or_explain(local.path))
    thread.join()
    local.close()
    assert hear() == "Child's"
    assert [state.name for state in local.states()] == ["Thread's", "Child's"]


def test_a_child_forked_inside_a_transaction_is_refused_before_it_writes(local):
    with local.storage.read():
        assert len(local) == 0
        _, _, hear = forked(add_or_explain(local.path))
    assert "spawn" in hear()
    assert len(local) == 0


def test_a_forked_client_does_not_share_its_parents_sockets(local, url):
    ids = local.add_many(ROWS, "m", 0)
    remote = manifold.connect(url, timeout=20)
    remote.get(ids[0])
    _, _, hear = forked(lambda pipe: pipe.send({remote.get(ids[1]).id for _ in range(200)}))
    assert {remote.get(ids[0]).id for _ in range(200)} == {ids[0]}
    assert hear() == {ids[1]}


def double(store, state):
    return store.add(2 * store.get(state).tensor, "m", 0, parents=state).id


def test_a_store_can_be_handed_to_a_spawned_worker(store):
    state = store.add(ROWS[0], "m", 0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        made = worker.submit(double, store, state).result()
    assert store.get(made).tensor.tobytes() == (2 * ROWS[0]).tobytes()


def test_unpickling_never_creates_a_store(local):
    pickled = pickle.dumps(local)
    local.close()
    local.path.rename(local.path.with_name("moved"))
    with pytest.raises(manifold.NotFound, match="no store"):
        pickle.loads(pickled)
