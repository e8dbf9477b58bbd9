"""Sharded search with its actors in this process. tests/ingest/test_ray.py runs it on Ray."""

import pickle
import shutil
import subprocess
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import manifold
from manifold.backup.folder import Folder
from manifold.cluster import ActorLost
from manifold.storage import Storage, layout
from manifold.storage.snapshot_import import SnapshotImport
from tests.backup.support import seen
from tests.shards.support import (
    METRICS,
    WIDTH,
    assert_same,
    assert_searches_alike,
    fill,
    use_small_packs,
    vectors,
)
from tests.support import ROOT, dialogue, ids, write_deposit, write_transcript


class InProcess:
    """Stands in for a `Cluster`. `before` maps a method's name to what happens at its next call."""

    def __init__(self):
        self.actors, self.dead, self.before = [], [], {}

    def working_nodes(self):
        return ["a", "b"]

    def start_actor(self, kind, threads):
        self.actors.append(kind())
        return self.actors[-1]

    def call(self, actor, method, *arguments):
        self.before.pop(method.__name__, lambda _: None)(actor)
        future = Future()
        try:
            if actor in self.dead:
                raise ActorLost("It died.")
            future.set_result(method(actor, *arguments))
        except manifold.ManifoldError as error:
            future.set_exception(error)
        return future

    def result(self, future, actor, timeout):
        return future.result()

    def kill(self, actor):
        self.dead.append(actor)
        actor.close()


@pytest.fixture
def cluster(monkeypatch, blank_store):
    def copied(root):  # That is quicker than to make one.
        return Storage(shutil.copytree(blank_store, root))

    monkeypatch.setattr("manifold.shards.shard.Storage", copied)
    joined = InProcess()
    monkeypatch.setattr("manifold.cluster.connect", lambda *_: nullcontext(joined))
    return joined


@pytest.fixture
def backup(local, tmp_path, monkeypatch):
    use_small_packs(monkeypatch)
    fill(local)
    local.push(tmp_path / "backup")
    return tmp_path / "backup"


@pytest.fixture
def reads(monkeypatch):
    """The name and the size of each pack of tensors that is read."""
    found, get = [], Folder.get_with_etag

    def counting(folder, key, part=None):
        data, etag = get(folder, key, part)
        if data.startswith(b'[["'):
            found.append((Path(key).name, len(data)))
        return data, etag

    monkeypatch.setattr(Folder, "get_with_etag", counting)
    return found


@pytest.fixture
def sharded(cluster, backup, reads):
    with manifold.open_sharded(backup, follow=False) as store:
        yield store


def packs(backup):
    files = (backup / "packs").iterdir()
    return {(p.name, p.stat().st_size) for p in files if p.read_bytes().startswith(b'[["')}


def on_disk(home):
    """All bytes of the shards and the driver. Another process reads, or SQLite loses its locks."""
    return subprocess.check_output(["find", home, "-type", "f", "-exec", "cat", "{}", "+"])


def test_it_answers_as_a_pulled_store_does(sharded, cluster, backup, reads, tmp_path):
    assert sorted(reads) == sorted(packs(backup))  # Each was read once, by one shard.
    held = [actor._storage.states.count() for actor in cluster.actors]
    assert sum(held) == len(sharded) and max(held) < 0.6 * len(sharded)
    with manifold.open(tmp_path / "pulled") as one:
        one.pull(backup)
        assert_searches_alike(sharded, one)
        for metric in METRICS:
            for options in (
                {"where": {"side": "a"}},
                {"where": {"n": -1}},
                {"named_only": True},
                {"experiments": True},
            ):
                arguments = vectors(2, 5), "m", 1, 8, metric
                both = [store.search_many(*arguments, **options) for store in (sharded, one)]
                for found, expected in zip(*both, strict=True):
                    assert_same(found, expected)
        assert_same(sharded.neighbors("Trace", approximate=True), one.neighbors("Trace"))
        assert seen(sharded) == seen(one)
        found, expected = (s.search_positions("Ghost") for s in (sharded, one))
        assert found == expected and found.pool == 3
        found, expected = (store.compare("Ghost", "Trace") for store in (sharded, one))
        assert found.standardized.score == pytest.approx(expected.standardized.score, abs=1e-12)
        assert found.model_copy(update={"standardized": expected.standardized}) == expected
        found, expected = (s.backend.searcher.background("Ghost", "dot") for s in (sharded, one))
        assert found.counts == expected.counts
    assert not list(sharded.path.glob("cache/space-*/rows")) and not list(
        sharded.path.glob("tables/*")
    )


def test_statistics_come_from_a_sample_and_search_from_the_sketch(
    sharded, local, sketched, monkeypatch
):
    monkeypatch.setattr("manifold.search.distribution.SAMPLE_SIZE", 40)
    assert_searches_alike(sharded, local)


def test_recall_keeps_to_its_scope(cluster, local, inbox, tmp_path):
    for scope in ("ana", "bo"):
        turns = dialogue(scope, "Hello.", f"The PIN of {scope} is 12.", "And?", "That is all.")
        for n in (1, 2):
            write_deposit(inbox / scope, f"{scope}{n}")
        write_transcript(inbox / scope / "chat.jsonl", turns)
        local.ingest(inbox / scope, scope=scope)
        local.push(tmp_path / "backup")
    with manifold.open_sharded(tmp_path / "backup", follow=False) as sharded:
        for asked in ({"vector": np.ones(8), "layer": 3}, {"text": "What is the PIN?"}):
            offers = sharded.recall(model="org/m", scope="ana", **asked)
            assert {offer.state.conversation for offer in offers} == {"ana"}
            assert offers == local.recall(model="org/m", scope="ana", **asked)


def test_it_follows_each_change_and_reads_only_what_is_new(sharded, local, backup, reads, own_home):
    assert_searches_alike(sharded, local)
    old = packs(backup)
    reads.clear()
    secret = local.add(np.float32(vectors(1, 7)[0]) / 3, "m", 1, name="Secret", text="Hush-hush.")
    local.add_many(vectors(30, 8), "m", 1)
    local.push()
    result = sharded.pull()
    assert sorted(reads) == sorted(packs(backup) - old)
    assert result.changed and result.bytes > sum(size for _, size in reads)
    assert (sharded.pull().changed, sharded.pull().bytes) == (False, 0)
    assert_searches_alike(sharded, local)

    reads.clear()
    local.remove(local.neighbors("Ghost", 1)[0].state)
    local.annotate("Trace", {"side": "c"})
    local.remove_model("other")
    local.rename_model("m", "renamed")
    local.alias_model("m", "renamed")
    local.push()
    sharded.pull()
    assert_searches_alike(sharded, local)
    assert [hit.state.name for hit in sharded.neighbors("Ghost", where={"side": "c"})] == ["Trace"]

    needles = [secret.tensor.tobytes(), secret.tensor.view("<u2")[0, 1::2].tobytes(), b"Hush-hush"]
    assert all(needle in on_disk(own_home) for needle in needles)
    (killed := own_home / "cache/shards/killed").mkdir()
    (killed / "rows").write_bytes(needles[0])
    local.erase("Secret")
    local.push()
    sharded.pull()
    assert not any(needle in on_disk(own_home) for needle in needles)
    assert reads == []

    local.prune(keep=1)
    reads.clear()
    sharded.pull()
    assert (reads, sharded.status().snapshot) == ([], local.status().snapshot)
    assert_searches_alike(sharded, local)
    sharded.close()
    assert list((own_home / "cache" / "shards").iterdir()) == []


def test_a_state_that_is_removed_and_restored_between_pulls(cluster, local, tmp_path):
    state = local.add(np.ones(4), "m", 0, origin="mine")
    local.push(tmp_path / "backup")
    with manifold.open_sharded(tmp_path / "backup", shards=1, follow=False) as sharded:
        local.remove(state)
        local.add(np.ones(4), "m", 0, origin="mine")
        local.push()
        sharded.pull()
        assert ids(hit.state for hit in sharded.search(np.ones(4), "m", 0)) == [state.id]


def test_a_query_beside_a_pull_sees_one_snapshot(sharded, cluster, local):
    def everything(store):
        return store.search(np.ones(WIDTH), "m", 1, k=1000, metric="standardized")

    def elsewhere(work, *arguments):
        with ThreadPoolExecutor(1) as other:
            return other.submit(work, *arguments).result()

    def change(seed):
        local.remove_many([hit.state for hit in everything(local)[:3]])
        local.add_many(vectors(3, seed), "m", 1)  # As many come as go.
        local.push()

    old, answers = everything(local), []
    change(8)
    commit = SnapshotImport.commit_catalog

    def ask_and_commit(*arguments):  # The shards have the new States, and still the old.
        answers.append(elsewhere(everything, sharded))
        commit(*arguments)

    cluster.before["remove"] = lambda _: answers.append(elsewhere(everything, sharded))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SnapshotImport, "commit_catalog", ask_and_commit)
        sharded.pull()
    assert_same(answers[0], old)
    assert_same(answers[1], everything(local))

    change(9)
    cluster.before["top_k"] = lambda _: elsewhere(sharded.pull)  # It overtakes the query.
    assert_same(everything(sharded), everything(local))


def test_a_lost_shard_is_replaced_from_its_own_packs(sharded, cluster, local, backup, reads):
    reads.clear()
    cluster.before["top_k"] = cluster.kill
    assert_searches_alike(sharded, local)
    assert 0 < len(reads) < len(packs(backup)) - 2

    for step in ("add", "remove"):
        local.remove(local.add_many(vectors(3, len(step)), "m", 1)[0])
        local.push()
        cluster.before[step] = cluster.kill
        sharded.pull()
        assert_searches_alike(sharded, local)

    for table in cluster.actors[-1]._storage.root.glob("tables/*"):
        shutil.rmtree(table)
    assert seen(sharded) == seen(local)

    local.erase(local.neighbors("Ghost", 1)[0].state)
    local.prune(keep=1)
    for actor in cluster.actors:  # The packs of their snapshot are gone too.
        cluster.kill(actor)
    assert_searches_alike(sharded, local)


def test_a_damaged_pack_is_an_error_and_never_a_partial_answer(sharded, cluster, local, backup):
    def damage(name):
        path = backup / "packs" / name
        path.write_bytes(path.read_bytes()[:-40] + b"x" * 40)

    before, old = local.neighbors("Ghost", 1000), packs(backup)
    local.remove(before[0].state)
    local.add_many(vectors(60, 4), "m", 1)
    local.push()
    damage(min(packs(backup) - old)[0])
    with pytest.raises(manifold.Damaged, match="fails its checksum"):
        sharded.pull()
    assert_same(sharded.neighbors("Ghost", 1000), before)
    cluster.kill(cluster.actors[0])
    assert_same(sharded.neighbors("Ghost", 1000), before)

    for name, _ in old:
        damage(name)
    cluster.kill(cluster.actors[1])
    with pytest.raises(manifold.Damaged, match="backup is damaged"):
        sharded.neighbors("Ghost")
    with pytest.raises(manifold.Damaged, match="backup is damaged"):
        manifold.open_sharded(backup)
    local.verify(backup=True, repair=True)
    sharded.pull()
    assert_searches_alike(sharded, local)


def test_what_a_failed_pull_left_of_another_history_is_dropped(sharded, local, backup, tmp_path):
    old = packs(backup)
    with manifold.open(tmp_path / "twin") as twin:
        twin.pull(backup)
        twin.add_many(vectors(60, 4), "m", 1)
        twin.push()
    (backup / "packs" / min(packs(backup) - old)[0]).unlink()
    with pytest.raises(manifold.Damaged, match="is missing"):
        sharded.pull()
    max((backup / "snapshots").iterdir()).unlink()
    local.add_many(vectors(60, 5), "m", 1)
    local.push()
    sharded.pull()
    assert_searches_alike(sharded, local)


def test_a_backup_of_format_1(cluster, local, tmp_path):
    shutil.unpack_archive(ROOT / "tests/formats/sinks-1.tar.xz", tmp_path / "old", filter="data")
    local.pull(tmp_path / "old/bucket")
    with manifold.open_sharded(tmp_path / "old/bucket", shards=1) as sharded:
        assert seen(sharded) == seen(local)


def test_what_it_refuses(sharded, backup, cli, inbox, tmp_path):
    write_transcript(inbox / "chat.jsonl", dialogue("talk", "Hello."))
    for write in (
        lambda: sharded.name("Ghost", "Spirit"),
        lambda: sharded.ingest(write_deposit(tmp_path, "a")),
        lambda: sharded.ingest(inbox),
        lambda: sharded.prune(keep=1),
        lambda: sharded.push(),
    ):
        with pytest.raises(manifold.Forbidden, match="read-only"):
            write()
    assert (sharded.conversations(), sharded.status().backed_up) == ([], True)
    for wrong, why in (
        (lambda: sharded.search(np.ones(WIDTH), "m", 2, metric="standardized"), "it has 5"),
        (lambda: sharded.search(np.zeros(WIDTH), "m", 1), "all zeros"),
        (lambda: sharded.mutual_neighbors("m", 1), "one machine"),
        (lambda: sharded.pull(snapshot=1), "newest"),
        (lambda: pickle.dumps(sharded), "another process"),
        (lambda: manifold.open_sharded(backup, shards=0), "shards"),
    ):
        with pytest.raises(manifold.InvalidInput, match=why):
            wrong()
    with pytest.raises(manifold.NotFound, match="no backup"):
        manifold.open_sharded(tmp_path / "nothing")
    assert "--ray serves a backup" in cli("serve", "--ray", "auto", status=2)
    assert "--shards needs --ray" in cli("serve", "--shards", "2", status=2)


def test_a_killed_shards_folder_is_deleted_by_the_next(tmp_path):
    (tmp_path / "killed").mkdir()
    with layout.temporary_folder(tmp_path) as first:
        first.mkdir()
        with layout.temporary_folder(tmp_path):
            assert (first.exists(), (tmp_path / "killed").exists()) == (True, False)
    assert list(tmp_path.iterdir()) == []
