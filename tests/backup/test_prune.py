"""Pruning a backup: what stays pulls, what was erased is gone, and nothing can come between."""

import itertools
import sqlite3
from contextlib import closing, contextmanager, nullcontext

import numpy as np
import pytest

import manifold
from manifold.backup import prune as pruning
from manifold.backup.folder import Folder
from manifold.backup.repository import Repository
from manifold.codecs.segments import Header, Identity, Segment
from manifold.schemas.checkpoints import CheckpointDraft
from manifold.storage import scrubbing
from manifold.store import checkpoint_calls
from tests.backup.support import content, rows, seen
from tests.support import dialogue, write_transcript

SECRET = "My passphrase is quixotic-jackdaw-4471."
TENSOR = rows(1, 32, seed=99)
TRACE = rows(5, 32, seed=98)
TOKENS = np.int32([71, 72, 73, 74])
ERASED = [b"jackdaw", TENSOR.tobytes(), TRACE[2].tobytes(), TOKENS.tobytes()]


def held(path):
    everything = content(path)
    return [needle for needle in ERASED if needle in everything]


def numbers(url):
    return [each.number for each in Repository(url, None, []).snapshots()]


def tensors(store):
    return {state.id: state.tensor.tobytes() for state in store.states()}


@pytest.fixture
def pulled(tmp_path):
    """Pull into a new store, and return its tensors."""
    folders = (tmp_path / f"pulled-{number}" for number in itertools.count())

    def pull(url, snapshot=None):
        with manifold.open(next(folders)) as store:
            store.pull(url, snapshot=snapshot)
            return tensors(store)

    return pull


@pytest.fixture(autouse=True)
def no_search_for_remains(monkeypatch):
    """An erasure starts a process for that, and it is the backup that matters here."""
    monkeypatch.setattr(scrubbing, "files_containing", lambda *_: [])


def grow(store, url, count=1):
    """Add States and push, `count` times. Return each snapshot's tensors by its number."""
    snapshots = {}
    for _ in range(count):
        store.add_many(rows(2, 32, seed=len(store)), "m", 0)
        snapshots[store.push(url).snapshot.number] = tensors(store)
    return snapshots


def add_checkpoint(store, conversation, tokens):
    identity = Identity(weights="w", dtype="float32")
    header = Header(model="m", identity=identity, start=0, end=len(tokens), past="")
    calls = checkpoint_calls(store.backend)
    parts = calls.upload(Segment(header, {"tokens": tokens}).encode())
    turn = store.storage.turns.at(conversation, 1).key
    calls.store(CheckpointDraft(turn=turn, model="m", parts=parts))


def add_secrets(store, inbox):
    """Store words and tensors among others, and return a function that erases them."""
    store.add_many(rows(3, 32, seed=97), "m", 0)
    states = [store.add(TENSOR, "m", 0), store.add(TRACE, "m", 0)]
    store.ingest(write_transcript(inbox / "a.jsonl", dialogue("a", SECRET, "Noted.")))
    store.ingest(write_transcript(inbox / "z.jsonl", dialogue("z", "Good morning.", "Hello.")))
    add_checkpoint(store, "a", TOKENS)
    add_checkpoint(store, "z", TOKENS + 10)
    return lambda: [store.erase_conversation("a"), *map(store.erase, states)]


def test_the_newest_are_kept_and_go_on_working(local, other, bucket, objects, pulled):
    snapshots = grow(local, bucket)
    other.pull(bucket)
    snapshots |= grow(local, bucket, 4)
    objects["packs/notes.txt"] = objects["snapshots/old/000000000001.json"] = b"not ours"
    sizes = objects.sizes()
    plan = local.prune(keep=3, dry_run=True)
    assert objects.sizes() == sizes
    done = local.prune(keep=3)
    assert done.model_copy(update={"bytes_written": 0, "bytes_deleted": 0}) == plan
    assert ([k.number for k in done.kept], done.shed, done.snapshot) == ([3, 4], [1, 2, 5], 6)
    after = objects.sizes()
    assert sum(sizes.values()) - sum(after.values()) == done.bytes_deleted - done.bytes_written
    assert {"packs/notes.txt", "snapshots/old/000000000001.json"} <= after.keys()

    snapshots[6] = snapshots[5]
    snapshots |= grow(local, bucket, 2)
    assert numbers(bucket) == [3, 4, 6, 7, 8]
    assert not local.push().changed and local.verify(backup=True).is_sound
    with pytest.raises(manifold.NotFound, match="oldest is 3"):
        pulled(bucket, 2)
    snapshots[local.prune(keep=4).snapshot] = snapshots[8]
    assert {n: pulled(bucket, n) for n in numbers(bucket)} == {
        n: snapshots[n] for n in (4, 6, 7, 9)
    }
    assert other.pull().changed and seen(other) == seen(local)


@pytest.mark.parametrize(("later_pushes", "small_pack"), [(0, 2**20), (2, 0)])
def test_no_object_holds_what_was_erased(
    local, inbox, folder, pulled, monkeypatch, later_pushes, small_pack
):
    monkeypatch.setattr(pruning, "_SMALL_PACK_BYTES", small_pack)
    grow(local, folder)
    erase = add_secrets(local, inbox)
    grow(local, folder, 2)
    (folder / "packs" / f"{'0' * 64}.{'0' * 32}.partial").write_bytes(TENSOR.tobytes())
    assert f"manifold prune {folder}" in erase()[0].notes[0]
    later = grow(local, folder, later_pushes)
    assert held(folder) == ERASED
    done = local.prune(keep=10)
    assert held(folder) == [] and done.before_erasure == [1, 2, 3]
    assert (TOKENS + 10).tobytes() in content(folder)
    expected = {n: later[n] for n in sorted(later)[:-1]} | {done.snapshot: tensors(local)}
    assert {number: pulled(folder, number) for number in numbers(folder)} == expected


def test_words_that_a_client_sends_again_cost_no_snapshot(local, inbox, folder):
    add_secrets(local, inbox)()
    grow(local, folder, 2)
    local.ingest(write_transcript(inbox / "b.jsonl", dialogue("b", SECRET, "Noted.", "So?", "No.")))
    assert local.prune(keep=3).shed == [] and held(folder) == []


def test_an_erasure_during_the_upload_is_pruned_too(local, inbox, folder, monkeypatch):
    monkeypatch.setattr(scrubbing, "scrub", lambda *_: None)  # It would wait for the prune.
    grow(local, folder)
    erase = [add_secrets(local, inbox)]
    local.prune(keep=2, progress=lambda *_: erase and erase.pop()())
    assert not erase and held(folder) == []


def test_free_pages_of_an_unfinished_erasure_are_not_kept(local, inbox, folder, monkeypatch):
    erase = add_secrets(local, inbox)
    grow(local, folder)
    with closing(sqlite3.connect(local.path / "catalog.sqlite")) as catalog:
        catalog.executescript(  # What deleting does in a build of SQLite that does not wipe.
            "PRAGMA secure_delete = OFF; CREATE TABLE t AS SELECT printf('%.*c', 400000, ' ') || "
            "text || printf('%.*c', 9000, ' ') FROM turns; DROP TABLE t"
        )
    monkeypatch.setattr(scrubbing, "scrub", lambda *_: None)
    erase()
    grow(local, folder, 2)
    assert local.prune(keep=2).kept and held(folder) == []


def test_only_packs_with_unneeded_tensors_are_sent_again(local, folder, small_packs, monkeypatch):
    def tensor_packs():
        return [pack.sha256 for pack in Repository(folder, None, []).newest().tensors]

    monkeypatch.setattr(pruning, "_SMALL_PACK_BYTES", 0)
    states = local.add_many(matrix := rows(12), "m", 0)
    local.push(folder)
    first, second, _ = tensor_packs()
    local.remove_many([states[5], *states[8:]])
    local.prune(keep=2)
    assert matrix[5].tobytes() in content(folder)  # It is only removed, and snapshot 1 has it.
    local.prune(keep=1)
    kept, repacked = tensor_packs()
    assert kept == first and repacked != second
    assert not any(matrix[row].tobytes() in content(folder) for row in (5, 8, 11))
    local.prune(keep=1)
    assert tensor_packs() == [kept, repacked]


def test_nothing_is_pruned_if_a_snapshot_to_keep_is_damaged(local, folder, pulled):
    grow(local, folder, 2)
    lost = Repository(folder, None, []).newest().tensors[0]
    (folder / "packs" / lost.sha256).unlink()
    local.add(rows(1, 32), "m", 0)
    files = set(folder.glob("*/*"))
    with pytest.raises(manifold.Damaged, match=r"Nothing was pruned.*lower --keep"):
        local.prune(keep=3)
    assert files <= set(folder.glob("*/*")) and numbers(folder) == [1, 2]
    local.prune(keep=1)
    assert pulled(folder) == tensors(local)


def test_only_a_store_that_holds_the_newest_snapshot_prunes(local, other, folder):
    with pytest.raises(manifold.NotFound, match="no backup"):
        local.prune(folder, keep=1)
    grow(local, folder)
    with pytest.raises(manifold.Conflict, match="does not descend"):
        other.prune(folder, keep=1)
    with pytest.raises(manifold.InvalidInput, match="keep"):
        local.prune(keep=0)
    assert numbers(folder) == [1]


def test_the_command_says_first_what_would_go(cli, url, local, folder):
    grow(local, folder, 2)
    local.erase(local.states()[0])
    grow(local, folder, 2)
    said = cli("prune", "--keep", 4, status=1)
    assert "shed snapshots 1 to 2, 4" in said and "erased" in said and "--yes" in said
    assert numbers(folder) == [1, 2, 3, 4]
    assert "Wrote snapshot 5" in cli("prune", folder, "--keep", 4, "--yes")
    with pytest.raises(manifold.InvalidInput, match="only the backup that it last used"):
        manifold.connect(url).prune(folder, keep=1)
    assert manifold.connect(url).prune(keep=1).shed == [3, 5] and numbers(folder) == [6]


# Interleavings


@contextmanager
def before_each_call(action):
    """Call `action(name of the call, subfolder)` before each call of a folder, but not its own."""
    busy = []

    def wrap(name, call):
        def wrapped(folder, key, *args, **kwargs):
            if not busy:
                busy.append(True)
                action(name, key.partition("/")[0])
                busy.clear()
            return call(folder, key, *args, **kwargs)

        return wrapped

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("manifold.backup.repository._THREADS", 1)
        for name in ("list", "get_with_etag", "create", "delete"):
            patch.setattr(Folder, name, wrap(name, getattr(Folder, name)))
        yield


@contextmanager
def before(step, action):
    """Run `action` whole before the first call such as "create packs"."""
    waiting = [action]
    with before_each_call(lambda *call: waiting and " ".join(call) == step and waiting.pop()()):
        yield
    assert not waiting


def die():
    raise KeyboardInterrupt


def assert_whole(folder, newest):
    """Look for each snapshot's objects, which is quicker than pulling it."""
    repository = Repository(folder, None, [])
    for number in repository.history():
        packs = repository.tensor_packs(manifest := repository.manifest(number), 0)
        names = pruning._packs_of(repository, manifest) | {pack.sha256 for pack in packs}
        assert names <= repository.list_packs().keys()
    stored = b"".join((folder / "packs" / pack.sha256).read_bytes() for pack in packs)
    assert manifest.states == len(newest) and all(each in stored for each in newest.values())


@pytest.fixture
def snapshots(local, other, folder):
    """Snapshot 1 has a tensor that was erased before 2 and 3. `other` is a copy of the store."""
    secret = local.add(TENSOR, "m", 0)
    grow(local, folder)
    local.erase(secret)
    pushed = grow(local, folder, 2)
    other.pull(folder)
    return pushed


def test_the_backup_is_whole_between_any_two_steps_of_a_prune(local, folder, snapshots):
    histories = []

    def check(call, _):
        if call in ("create", "delete"):
            assert_whole(folder, snapshots[3])
            histories.append(tuple(numbers(folder)))

    with before_each_call(check):
        local.prune(keep=2)
    assert len(histories) > 15 and set(histories) == {(1, 2, 3), (2, 4)}


@pytest.mark.parametrize("step", ["create snapshots", "delete snapshots", "delete packs"])
def test_the_next_prune_finishes_a_killed_one(local, folder, snapshots, pulled, step):
    with before(step, die), pytest.raises(KeyboardInterrupt):
        local.prune(keep=2)
    local.prune(keep=2)
    assert held(folder) == [] and pulled(folder, 2) == snapshots[2]


@pytest.mark.parametrize("step", ["create snapshots", "delete snapshots"])
def test_a_push_during_a_prune(local, other, folder, snapshots, step):
    other.add(rows(1, 32, seed=50), "m", 0)
    with before("create snapshots", die), pytest.raises(KeyboardInterrupt):
        other.push()  # It leaves packs that no snapshot needs, and that it would send again.
    is_push_first = step == "create snapshots"
    with (
        before(step, other.push),
        pytest.raises(manifold.Conflict) if is_push_first else nullcontext(),
    ):
        local.prune(keep=2)
    assert_whole(folder, tensors(other))
    assert numbers(folder) == ([1, 2, 3, 4] if is_push_first else [2, 4, 5])


@pytest.mark.parametrize(
    ("step", "prunes"), [("list packs", 1), ("create snapshots", 1), ("create snapshots", 2)]
)
def test_a_prune_during_a_push(local, other, folder, snapshots, step, prunes):
    """After two, the number that the push is about to take is free again."""
    other.add(rows(1, 32, seed=50), "m", 0)
    with before(step, lambda: [local.prune(keep=1) for _ in range(prunes)]):
        pushed = other.push()
    assert_whole(folder, tensors(other))
    assert pushed.snapshot.number == 4 + prunes and not pushed.mended and other.status().backed_up
    assert len(list(folder.glob("snapshots/*"))) == 2


@pytest.mark.parametrize("step", ["create packs", "create snapshots", "delete snapshots"])
def test_a_prune_during_a_prune(local, other, folder, snapshots, step):
    with before(step, lambda: other.prune(keep=2)):
        local.prune(keep=2)
    assert_whole(folder, snapshots[3])
    assert numbers(folder) == [2, 5] and held(folder) == []


@pytest.mark.parametrize(
    ("step", "snapshot"), [("get_with_etag snapshots", 2), ("get_with_etag packs", None)]
)
def test_a_prune_during_a_pull(local, folder, snapshots, tmp_path, step, snapshot):
    with manifold.open(tmp_path / "new") as new, before(step, lambda: local.prune(keep=2)):
        assert not new.pull(folder, snapshot=snapshot, partial=True).damaged
        assert tensors(new) == snapshots[snapshot or 3]


def test_a_prune_between_the_tensors_of_a_pull(local, folder, snapshots, tmp_path, small_packs):
    waiting = [lambda: local.prune(keep=1)]
    with manifold.open(tmp_path / "new") as new:
        assert not new.pull(
            folder, partial=True, progress=lambda *_: waiting and waiting.pop()()
        ).lost
        assert tensors(new) == snapshots[3] and new.status().snapshot.number == 4


def test_a_prune_during_a_check(local, other, folder, snapshots):
    with before("get_with_etag packs", lambda: local.prune(keep=1)):
        assert other.verify(backup=True).is_sound
