"""Merging from a folder, a server and a backup, across a kill, and with a model's own records."""

import shutil
import signal
import subprocess

import numpy as np
import pytest

import manifold
from manifold.api.middleware.guards import ApiKeys
from tests.merge import brought, contents, files, is_on_disk, say
from tests.runs import test_memory as memory
from tests.support import ROOT, ids, python, serving
from tests.support.tiny_models import tiny_engine, tiny_model


@pytest.fixture
def filled(source):
    say(source, "r1", "One.", "A.", conversation="chat", scope="ana", name="First")
    say(source, "r2", "One.", "A.", "Two.", "B.", scope="ana", traced=True)
    say(source, "r3", "Other.", "C.")
    source.add_many(np.eye(8, dtype="f4")[:3], "m", 0, texts=list("abc"))
    return source


@pytest.mark.slow
def test_a_server_gives_everything_to_its_read_key_and_takes_nothing(local, filled):
    with serving(filled, ApiKeys("write", "read")) as url:
        with pytest.raises(manifold.Unauthorized):
            local.merge(url)
        assert local.merge(url, api_key="read").ok
        with manifold.connect(url, "read") as remote:
            assert brought(local.merge(remote)) == (0, 0, 0, 0)
            with pytest.raises(manifold.Forbidden):
                remote.merge(local)
    assert contents(local) == contents(filled)


def test_a_backup_is_merged_through_a_copy_that_goes_afterwards(local, filled, tmp_path, own_home):
    filled.push(backup := tmp_path / "backup")
    before = files(backup)
    assert local.merge(backup).ok
    assert contents(local) == contents(filled) and files(backup) == before
    assert [path.suffix for path in own_home.rglob("*") if path.is_file()] in ([], [".lock"])


@pytest.mark.slow
def test_a_bucket_that_has_lost_a_pack_gives_the_rest(local, filled, s3, bucket):
    filled.push(bucket)
    name = bucket.split("/")[2]
    before = ids(filled.states())
    lost = filled.add(np.float32([7] * 8), "m", 0)
    filled.push(bucket)
    for each in s3.list_objects_v2(Bucket=name)["Contents"]:
        if lost.tensor.tobytes() in s3.get_object(Bucket=name, Key=each["Key"])["Body"].read():
            s3.delete_object(Bucket=name, Key=each["Key"])
    report = local.merge(bucket)
    assert report.damaged[0].subject == lost.id[:8]
    assert sorted(ids(local.states())) == sorted(before)


def test_a_store_of_format_1_is_not_migrated_by_being_merged_from(local, tmp_path):
    shutil.unpack_archive(ROOT / "tests/formats/format-1.tar.xz", tmp_path / "old", filter="data")
    before = files(old := tmp_path / "old" / "store")
    report = local.merge(old)
    assert report.ok and files(old) == before
    assert {"map", "adapter", "experiment", "study"} <= report.left_behind.keys()
    with manifold.open(old) as migrated:
        own = sorted(ids(migrated.select("model/*")))
        assert sorted(ids(local.select("model/*"))) == own and len(local) < len(migrated)
        assert local.merge(migrated, "experiment/*").ok
        assert contents(local) == contents(migrated)
        assert sorted(ids(local.select("model/*"))) == own  # The experiment's stay out of pools.


def test_a_source_that_is_not_there_is_not_made(local, tmp_path):
    with pytest.raises(manifold.NotFound, match="no store or backup"):
        local.merge(tmp_path / "typo")
    assert not (tmp_path / "typo").exists()


@pytest.mark.parametrize("address", ["localhost:9123", "127.0.0.1:9123", "lab:9123", "[::1]:9123"])
def test_an_address_without_a_scheme_is_told_its_own_url(cli, local, address):
    assert f"Try http://{address}." in cli("merge", address, status=1)


KILLED = """
import os, signal, sys
import manifold
from manifold import limits
from manifold.merge import states

limits.MERGED = 2
def store(storage, bundle, outcome, original=states.store):
    had = storage.states.count()
    original(storage, bundle, outcome)
    if had:  # Its tensors are on the disk, and its commit is not.
        os.kill(os.getpid(), signal.SIGKILL)
states.store = store
manifold.open(sys.argv[1]).merge(sys.argv[2])
"""


@pytest.mark.slow
def test_a_merge_that_was_killed_is_finished_by_the_next(local, filled):
    with python("-c", KILLED, local.path, filled.path, stderr=subprocess.PIPE) as process:
        assert process.wait(120) == -signal.SIGKILL, process.stderr.read()
    assert len(local) == 2 and local.verify().is_sound
    assert brought(local.merge(filled.path)) == (4, 0, 0, 0)
    assert contents(local) == contents(filled) and local.verify().is_sound


def test_recall_mounts_and_resume_work_after_a_merge(local, source, tmp_path):
    engine = memory.Watched(tiny_model())
    real = tiny_engine(engine.model, tokenizer=memory.TOKENIZER, name="tiny/model")
    told = memory.say(source, engine, memory.TOLD, conversation="old", scope="ana")
    asked = [
        memory.ask(source, engine, conversation=deliver, deliver=deliver, scope="ana")
        for deliver in ("state", "text")
    ]
    source.checkpoint(real, told.states[0])
    resumed = source.generate(real, "And?", resume=told.states[0], scope="ana", max_tokens=1)
    memory.say(local, engine, "Mine.")
    source.merge(local)
    report = local.merge(source)
    assert (report.receipts, report.left_behind) == (1, {"checkpoint": 1})
    assert local.resumed(resumed.states[0].id).method == "checkpoint"
    assert contents(local) == contents(source)
    for run in asked:
        assert local.recalled(run.states[0].id) == source.recalled(run.states[0].id)
        assert local.recalled(run.states[0].id).passages
    options = {"scope": "ana", "max_tokens": 1, "logits": True}
    for more in ({"resume": asked[0].states[0].id}, {"recall": True, "deliver": "state"}):
        here, there = (
            s.generate(engine, memory.QUESTION, **options, **more) for s in (local, source)
        )
        np.testing.assert_array_equal(here.logits, there.logits)
    assert here.recalled.delivered == "state"

    with manifold.open(tmp_path / "third") as third:
        selection = [run.states[0].id for run in asked]
        report = third.merge(source, selection)
        assert {(each.via, each.comes) for each in report.ancestors} == {
            ("mount", False),
            ("recalled", True),
        }
        assert not is_on_disk(third, b"Gizmo") and "old" not in {
            state.conversation for state in third.states()
        }
        third.merge(source, selection, ancestor_text=True)
        assert third.recalled(selection[1]) == source.recalled(selection[1])
        assert {third.get(each).ancestry for each in selection} == {"recorded"}


def test_the_command_reports_and_fails_at_a_clash(cli, local, filled):
    direction = filled.derive.normalize("First", name="Direction")
    said = cli("merge", filled.path, "Direction", "--dry-run")
    assert "Would merge 2 States" in said and "First" in said and "--ancestor-text" in said
    local.add(np.ones(4, "f4"), "m", 0)
    assert "CLASH m: Its width is 8" in cli("merge", filled.path, status=1)
    report = cli("merge", filled.path, "--as-model", "m=wide", "--json")
    assert (report["states"], report["present"]) == (3, 4) and local.get(direction.id)
    assert "THEIRS=OURS" in cli("merge", filled.path, "--as-model", "m", status=1)
