"""Requests for neighbours that arrive together, against a brute force and against lone ones."""

import asyncio
import sqlite3
import threading
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import manifold
from manifold.api.middleware.guards import ApiKeys
from manifold.api.server.app import create_app
from manifold.api.server.batcher import Batcher
from manifold.schemas.responses import Neighbors
from manifold.search.index import SpaceIndex
from tests.support import assert_ranks, brute_force


@pytest.fixture
def space(local):
    vectors = np.random.default_rng(0).normal(3, 1, (90, 32)).astype(np.float32)
    vectors[1:8] = vectors[0]  # More twins than k, so a State need not be among its own top k + 1.
    labels = [{"fold": n % 3} for n in range(90)]
    ids = local.add_many(vectors, "m", 1, metadata=labels)
    assert len(set(ids)) == 90
    return vectors, ids


def together(store, paths):
    """Send requests that all reach the application before it answers any."""

    async def ask():
        transport = httpx.ASGITransport(create_app(store, ApiKeys()))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return await asyncio.gather(*(client.get(f"/v1/states/{path}") for path in paths))

    return asyncio.run(ask())


def hits_of(response):
    return Neighbors.model_validate_json(response.content).hits()


def test_a_batch_shares_a_pass_and_each_gets_its_own_answer(local, space, sketched, monkeypatch):
    vectors, ids = space
    passes, top_k = [], SpaceIndex.top_k

    def counted(index, view, scorers, *rest):
        passes.append(len(scorers))
        return top_k(index, view, scorers, *rest)

    monkeypatch.setattr(SpaceIndex, "top_k", counted)
    rows = np.arange(90)
    options = [("cosine", "", rows >= 0), ("dot", "&where=fold=1", rows % 3 == 1)]
    asked = [(row, *option) for row in [*range(12), 11] for option in options]
    paths = [f"{ids[row]}/neighbors?k=3&metric={metric}{where}" for row, metric, where, _ in asked]
    for (row, metric, _, kept), response in zip(asked, together(local, paths), strict=True):
        hits, pool = hits_of(response), kept & (rows != row)
        assert_ranks(hits, brute_force(vectors, ids, vectors[row], metric, 3, pool))
        assert hits.pool == pool.sum()
    assert passes == [13, 13]


def test_a_refusal_reaches_only_its_own_caller(local, space):
    _, ids = space
    elsewhere, *_ = local.add_many(np.eye(32)[:3], "m", 2)
    zero = local.add(np.zeros(32), "m", 1).id
    refs = [ids[20], "Nobody", zero, elsewhere, f"{ids[0]}@7", "%20", ids[21]]
    for options, answered in {
        "": 3,
        "?where=fold=1": 2,
        "?metric=standardized": 2,
        "?k=0": 0,
    }.items():
        paths = [f"{ref}/neighbors{options}" for ref in refs]
        found = together(local, paths)
        assert [each.json() for each in found] == [together(local, [p])[0].json() for p in paths]
        assert sum(each.status_code == 200 for each in found) == answered


def test_a_damaged_hit_fails_only_the_request_that_meets_it(local, space):
    _, ids = space
    nearest = {ref: local.neighbors(ref, 1)[0].state.id for ref in ids[20:40]}
    damaged = nearest[ids[20]]
    sound = next(ref for ref, hit in nearest.items() if damaged not in (ref, hit))
    with sqlite3.connect(local.storage.db.path) as db:
        db.execute("UPDATE states SET session = 'changed' WHERE id = ?", (damaged,))
    bad, good = together(local, [f"{ref}/neighbors?k=1" for ref in (ids[20], sound)])
    db.close()
    assert bad.json()["error"]["code"] == manifold.Damaged.code
    assert hits_of(good)[0].state.id == nearest[sound]


def test_those_that_wait_go_together_and_a_stalled_batch_holds_up_nobody():
    batches, release = [], threading.Event()

    def work(key, items):
        batches.append(items)
        if "stall" in items:
            release.wait()
        return [f"{key} {item}" for item in items]

    async def ask(batcher):
        async def start(item):
            task = asyncio.create_task(batcher.submit("a", item))
            await batcher.submit("b", "lone")
            return task

        stalled = [await start("stall") for _ in range(2)]
        leaving, *staying = (asyncio.create_task(batcher.submit("a", n)) for n in range(40))
        await asyncio.sleep(0)
        leaving.cancel()
        try:
            assert await asyncio.gather(*staying) == [f"a {n}" for n in range(1, 40)]
        finally:
            release.set()
        assert await asyncio.gather(*stalled) == ["a stall"] * 2

    with ThreadPoolExecutor(4) as threads:
        asyncio.run(ask(Batcher(work, threads)))
    assert sorted(map(len, batches)) == [1, 1, 1, 1, 8, 32]


class HeldJobs(Executor):
    """Starts nothing, so that a test decides when each batch ends, and how."""

    def __init__(self):
        self.jobs = {}

    def submit(self, work, key, items):
        self.jobs[tuple(items)] = job = Future()
        return job


def test_a_second_batch_waits_for_its_share_of_many_callers_but_not_of_two(monkeypatch):
    monkeypatch.setattr("manifold.api.server.batcher._MAX_WAIT_SECONDS", 3600)

    async def started_after(groups):
        held, answers = HeldJobs(), {}
        batcher = Batcher(None, held)

        async def send(items):
            answers.update({n: asyncio.create_task(batcher.submit("a", n)) for n in items})
            for _ in range(5):
                await asyncio.sleep(0)

        for group in groups:
            await send(group)
        held.jobs[groups[0]].set_exception(OSError("Lost."))
        for n in groups[0]:
            with pytest.raises(OSError, match="Lost"):
                await answers[n]
        for n in (20, 21, 22, 23):
            await send([n])
        held.jobs[groups[1]].set_result([-n for n in groups[1]])
        assert [await answers[n] for n in groups[1]] == [-n for n in groups[1]]
        return list(held.jobs)[2]

    assert asyncio.run(started_after([(1, 2, 3, 4), (5, 6, 7, 8)])) == (20, 21, 22, 23)
    assert asyncio.run(started_after([(1,), (2,)])) == (20,)
