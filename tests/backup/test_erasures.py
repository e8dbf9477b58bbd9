"""An erasure reaches the disk of every store that pulls it."""

import pytest

import manifold
from manifold.storage import scrubbing
from tests.backup.support import rows, seen
from tests.support import dialogue, write_transcript

SECRET = "My passphrase is quixotic-jackdaw-4471."


def holders(store, *needles):
    return scrubbing.files_containing(store.storage, needles)


def add_secret(store):
    """Add a State among others. Return it, and its bytes as the table and the cache hold them."""
    matrix = rows(12, 32, seed=1)
    state = store.add_many(matrix, "m", 0)[7]
    return state, (matrix[7].astype("f4").tobytes(), matrix[7].tobytes())


@pytest.mark.parametrize("is_removed_first", [False, True])
def test_a_pulled_erasure_takes_the_tensor_off_the_disk(local, other, folder, is_removed_first):
    state, needles = add_secret(local)
    local.push(folder)
    other.pull(folder)
    other.neighbors(state)
    if is_removed_first:
        local.remove(state)
        local.push()
        other.pull()
    assert holders(other, *needles)
    local.erase(state)
    assert local.push().changed and other.pull().changed
    assert holders(other, *needles) == []
    assert seen(other) == seen(local) and other.status().backed_up


def test_the_next_pull_finishes_a_scrub_that_was_cut_off(local, other, inbox, folder, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    local.ingest(write_transcript(inbox / "a.jsonl", dialogue("a", SECRET, "Noted.")))
    local.push(folder)
    other.pull(folder)
    local.erase_conversation("a")
    local.push()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(scrubbing, "scrub", die)
        other.pull()
    assert holders(other, SECRET.encode())
    assert not other.pull().changed and holders(other, b"jackdaw") == []
    monkeypatch.setattr(scrubbing, "scrub", die)
    other.pull()  # Nothing is left to scrub.


def test_what_an_unfinished_first_pull_stored_is_scrubbed_too(
    local, other, faulty, bucket, objects, small_packs
):
    state, needles = add_secret(local)
    local.erase(local.add(rows(1), "never pulled", 0))
    local.push(bucket)
    later = objects.manifest(1)["tensors"][9]["sha256"]
    faulty.fault = lambda _, path: 503 if later in path else None
    with pytest.raises(manifold.Unavailable):
        other.pull(bucket)
    assert holders(other, *needles)
    faulty.fault = lambda *_: None
    local.erase(state)
    local.push()
    other.pull(bucket)
    assert holders(other, *needles) == [] and seen(other) == seen(local)
