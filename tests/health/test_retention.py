"""`rm --until`: old captures go, named ones stay, and the folder shrinks."""

import time

import numpy as np
import pytest

import manifold
from manifold.storage import scrubbing
from tests.support import assert_ranks, brute_force, chat, ids, write_deposit, write_transcript


def disk_bytes(store, part=""):
    paths = [store.path / part, *(store.path / part).rglob("*")]
    return sum(path.stat().st_size for path in paths if path.is_file())


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.fixture
def talk(local, inbox):
    """A conversation whose replies a to e were captured at the seconds 1000 to 5000."""
    for second, request in enumerate("abcde", 1):
        write_deposit(inbox, request, created_at=f"{second}000")
    write_transcript(inbox / "talk.jsonl", chat("talk", *"abcde"))
    local.ingest(inbox)
    local.name("a", "First")
    local.name("e", "Last")
    return ids(local.states())


def test_old_states_go_and_the_plan_says_whose_ancestry_breaks(store, local, talk, inbox):
    turns = store.turns("talk")
    plan = store.remove_until(4000, dry_run=True)
    assert ids(store.states()) == talk
    assert store.remove_until("1970-01-01T01:06:40Z") == plan
    assert ids(store.states()) == [talk[0], *talk[3:]]
    assert [state.ancestry for state in store.states()] == ["root", "broken", "broken"]
    assert (plan.states, plan.spared, plan.broken, plan.broken_names) == (2, 1, 2, ["Last"])
    assert [turn.text for turn in store.turns("talk")] == [turn.text for turn in turns]
    assert local.ingest(inbox).added == [] and store.remove_until(4000).states == 0
    assert len(local.ingest(inbox, restore=True).added) == 2
    assert store.get("Last").ancestry == "recorded" and store.verify().is_sound


def test_the_command_says_first_what_would_go(cli, local, talk):
    said = cli("rm", "--until", "4000.0", status=1)
    assert all(
        part in said for part in ("remove 2 States", ": 1 State", "`broken`", "Last", "--yes")
    )
    assert "--erase" in cli("rm", "--until", "4000.0", "--erase", status=2)
    assert "ISO 8601" in cli("rm", "--until", "yesterday", "--yes", status=1)
    assert "No State" in cli("rm", "--until", "1000.0") and ids(local.states()) == talk
    assert "Removed 1 State" in cli("rm", "c", "d", "--until", "4000.0", "--yes")
    assert ids(local.states()) == talk[:2] + talk[3:]


def test_a_filter_narrows_it_and_an_experiment_keeps_its_states(store, local):
    labels = [{"split": split} for split in ("train", "test", "test")]
    train, _, marked = local.add_many(normal(3, 8), "m", 0, metadata=labels)
    with local.storage.write():
        local.storage.experiments.mark({marked: "a design"})
    assert store.remove_until("2100", where={"split": "test"}).states == 1
    assert ids(store.states()) == [train, marked]
    assert store.remove_until("2100").spared == 1 and ids(store.states()) == [marked]


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_the_disk_is_given_back(local, tmp_path, monkeypatch, is_cut_off):
    def fill(store):
        return store.add_many(normal(50, 512), "m", 0, origin="new")

    def die(*_):
        raise KeyboardInterrupt

    for part in np.split(normal(2000, 512), 4):
        local.add_many(part, "m", 0)
    local.add(normal(500, 512), "m", 0)
    local.add_many(normal(100, 256), "wholly old", 0)
    until, kept = time.time(), fill(local)
    query = normal(512)
    local.search(query, "m", 0)
    before = disk_bytes(local)
    plan = local.remove_until(until, dry_run=True)
    assert plan.models == {"m": 2001, "wholly old": 100}
    if is_cut_off:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(scrubbing, "scrub", die)
            local.remove_until(until)
        assert ids(local.states()) == kept
    local.remove_until(until)

    assert before - disk_bytes(local) >= plan.tensor_bytes == (2501 * 512 + 100 * 256) * 4
    with manifold.open(tmp_path / "fresh") as fresh:
        fill(fresh)
        fresh.storage.db.vacuum()
        assert disk_bytes(local, "tables") < 1.5 * disk_bytes(fresh, "tables")
        assert (
            disk_bytes(local, "catalog.sqlite") < disk_bytes(fresh, "catalog.sqlite") + 2101 * 200
        )
    assert disk_bytes(local, "tensors") == 0 and disk_bytes(local, "cache") < 10_000
    assert_ranks(local.search(query, "m", 0), brute_force(normal(50, 512), kept, query))
    assert local.add(normal(256), "wholly old", 0) and local.verify().is_sound
