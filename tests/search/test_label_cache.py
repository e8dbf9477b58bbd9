"""A filter reads only the labels that changed, and no file of any age makes it wrong."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import manifold
from manifold.storage.catalog.labels import StateLabels
from tests.support import ids

LOW = {"n": {"lt": 3}}


@pytest.fixture
def stored(local, monkeypatch):
    monkeypatch.setattr("manifold.storage.label_cache._ROWS_WORTH_A_FILE", 10)
    vectors = np.random.default_rng(0).normal(size=(40, 8))
    labels = [{"n": n, "word": f"kiln-secret-{n:02}"} for n in range(40)]
    return local.add_many(vectors.astype("f4"), "m", 1, metadata=labels)


@pytest.fixture
def reads(monkeypatch):
    """How many States' labels each update of a column read."""
    counts, values = [], StateLabels.values

    def counted(labels, key, seqs):
        counts.append(len(seqs))
        return values(labels, key, seqs)

    monkeypatch.setattr(StateLabels, "values", counted)
    return counts


def in_new_process(store):
    with manifold.open(store.path) as other:
        return ids(other.states(where=LOW))


def label_files(store):
    return list(store.path.glob("cache/space-*/labels/*"))


def test_a_process_reads_only_what_another_has_changed(local, stored, reads):
    assert ids(local.states(where=LOW)) == stored[:3]
    label_files(local)[0].unlink()  # So that only the log of edits can tell.
    with manifold.open(local.path) as other:
        other.name(stored[5], "Five")
        assert ids(local.states(where=LOW)) == stored[:3]
        other.annotate(stored[9], {"n": 0.5})
        other.remove(stored[0])
        added = other.add(np.ones(8), "m", 1, metadata={"n": -1})
        assert ids(local.states(where=LOW)) == [*stored[1:3], stored[9], added.id]
    assert reads == [40, 1, 3]


@pytest.mark.parametrize("limit", ["_EDITS_KEPT", "_MOST_STATES"])
def test_the_file_makes_up_for_a_gap_in_the_log(local, stored, reads, monkeypatch, limit):
    monkeypatch.setattr(f"manifold.storage.catalog.edit_log.{limit}", 1)
    local.states(where=LOW)
    local.annotate(stored[:2], {"n": None})
    local.remove(stored[2])
    local.annotate(stored[7], {"n": 1})
    assert ids(local.states(where=LOW)) == in_new_process(local) == [stored[7]]
    assert reads == [40, 4, 4]


def test_a_damaged_file_is_made_again(local, stored, reads):
    local.states(where=LOW)
    (path,) = label_files(local)
    sound = path.read_bytes()
    for content in (sound.replace(b"[0,1,2,3,", b"[0,1,2,2,"), sound[:-9], b"", sound):
        path.write_bytes(content)
        assert in_new_process(local) == stored[:3]
    assert reads == [40, 40, 40, 40, 0]


def test_another_history_with_the_same_counters_is_not_mistaken(local, stored, tmp_path):
    local.close()
    shutil.copytree(local.path, tmp_path / "fork")
    local.annotate(stored[10], {"n": 0})
    assert ids(local.states(where=LOW)) == [*stored[:3], stored[10]]
    with manifold.open(tmp_path / "fork") as fork:
        fork.annotate(stored[11], {"n": 0})
        local.storage.db.replace_with(fork.storage.db)
    assert ids(local.states(where=LOW)) == in_new_process(local) == [*stored[:3], stored[11]]


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE details SET metadata = '{\"m\":0}' WHERE seq = 1",
        "DELETE FROM details WHERE seq = 1",
    ],
)
def test_damage_that_hides_the_key_is_found(local, stored, damage):
    with closing(sqlite3.connect(local.storage.db.path)) as db, db:
        db.execute(damage)
    with pytest.raises(manifold.Damaged):
        local.states(where=LOW)
    assert not label_files(local)


def test_erasing_a_state_takes_its_labels_out_of_the_files(local, stored):
    def is_on_disk():
        return any(b"kiln-secret-07" in path.read_bytes() for path in label_files(local))

    where = {"word": {"gte": "kiln"}}
    local.states(where=where)
    assert is_on_disk()
    local.erase(stored[7])
    assert not is_on_disk()
    with manifold.open(local.path) as other:
        assert len(local.states(where=where)) == len(other.states(where=where)) == 39
    assert label_files(local) and not is_on_disk()
