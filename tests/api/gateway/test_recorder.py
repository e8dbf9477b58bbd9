"""The recorder with a backlog, after a kill, and with deposits that it cannot read."""

import gc
import shutil
import time
import tracemalloc

import openai
import pytest

from manifold.api.gateway import recorder as recorder_module
from manifold.api.gateway.recorder import Recorder
from manifold.runs import recording
from manifold.schemas.exchanges import Exchange, Message, SpoolEntry
from manifold.storage.spool import Queue, Spool, rewrite_entries
from tests.api.gateway.support import assistant, command, fresh, scripted, spooled, user
from tests.support import requests, until, write_deposit
from tests.support.permissions import UNPRIVILEGED, shut

DAY = 24 * 3600


@pytest.fixture
def spool(local, inbox):
    return Spool(local.path, str(inbox))


@pytest.fixture
def recorder(local, inbox):
    return Recorder(local.storage, inbox)


def entry(request, *texts, **fields):
    speakers = ("user", "assistant")
    messages = [Message(speaker=speakers[n % 2], text=t) for n, t in enumerate(texts or ["Hi."])]
    exchange = Exchange(
        model="org/m", request_id=request, messages=messages, reply="Yes.", **fields
    )
    return SpoolEntry(exchanges=[exchange]).model_dump_json().encode()


def name_from(seconds_ago):
    return f"{time.time_ns() - seconds_ago * 10**9:020d}-1-0"


def on_disk(local):
    return b"".join(path.read_bytes() for path in spooled(local.path, "*"))


def test_an_exchange_that_waits_keeps_no_words_in_the_spool(local, inbox, spool, recorder):
    sampling = {"stop": ["quince"]}
    spool.put(entry("late", "The word is quince.", sampling=sampling, token_ids=[987654], name="Q"))
    assert recorder.step() is not None
    assert b"late" in on_disk(local)
    assert not any(word in on_disk(local) for word in (b"quince", b"Yes.", b"987654"))
    assert local.status().spooled == 1

    write_deposit(inbox, "late")
    assert Recorder(local.storage, inbox).step() is None
    assert (local.get("Q").ancestry, len(local.turns("late"))) == ("root", 2)


def test_a_late_deposit_brings_back_no_forgotten_turns(local, inbox, spool, recorder):
    spool.put(entry("late"))
    recorder.step()
    local.forget("late")
    write_deposit(inbox, "late")
    assert recorder.step() is None
    assert (requests(local.states()), local.status().new_turns) == (["late"], 0)


def test_a_refused_deposit_is_set_aside_without_words(local, inbox, spool, recorder, caplog):
    path = write_deposit(inbox, "torn")
    path.write_bytes(path.read_bytes()[:-4])
    spool.put(entry("torn", "The word is quince."))
    recorder.finish()
    (kept,) = spooled(local.path, "*.refused")
    assert str(kept) in caplog.text
    assert b"quince" not in on_disk(local)
    assert local.turns("torn")[0].text == "The word is quince."


def test_memory_does_not_grow_with_what_waits(local, spool, recorder, monkeypatch):
    monkeypatch.setattr(recorder_module, "_BYTES_PER_PASS", 2**18)
    opening = " " * 2**17
    spool.put(entry("root", opening))
    recorder.step()

    def peak_for(count):
        for _ in range(count):
            spool.put(entry(fresh(), opening, "Yes.", "Go on."))
        gc.collect()
        tracemalloc.start()
        try:
            while any(spool):
                recorder.step()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few, many = peak_for(4), peak_for(40)
    assert local.status().spooled == 45
    assert many < few + 10 * len(opening)  # Keeping the histories would take 36 more of them.


def test_a_pass_reads_a_bounded_share_and_every_note_gets_its_turn(
    local, inbox, spool, recorder, monkeypatch
):
    bounds = {"_NEWEST_NOTES": 4, "_SLICE_NOTES": 40, "_COMMITS_PER_PASS": 2, "_SLICE_SECONDS": 0}
    for name, value in bounds.items():
        monkeypatch.setattr(recorder_module, name, value)
    spool.waiting.folder.mkdir(parents=True)
    for number in range(100):
        note = SpoolEntry(awaited=[f"r{number}"]).model_dump_json()
        (spool.waiting.folder / f"{name_from(60)}.json").write_text(note)
    come = [f"r{number}" for number in range(0, 100, 6)]
    for request in come:
        write_deposit(inbox, request)
    read, real_read = [], Queue.read
    monkeypatch.setattr(Queue, "read", lambda *given: (read.append(1), real_read(*given))[1])

    spool.put(entry("new"))
    recorder.step()
    assert len(read) == 42  # The new entry is read for its words, and for its deposits.
    assert len(local.turns("new")) == 2  # The backlog does not hold it up.
    write_deposit(inbox, "new")
    recorder.finish()
    assert sorted(requests(local.states())) == sorted([*come, "new"])
    assert local.status().spooled == 100 - len(come)


def test_giving_up_on_a_deposit_is_logged(local, inbox, spool, recorder, caplog):
    spool.put(entry("never"), name_from(DAY + 1))
    assert recorder.step() is None
    assert f"No deposit came to {inbox} within a day for 1 exchange." in caplog.text
    assert len(local.turns("never")) == 2


@pytest.mark.parametrize("fault", ["header", "folder"])
def test_what_cannot_be_read_is_named_once_and_never_given_up(
    local, inbox, spool, recorder, caplog, fault
):
    path = write_deposit(inbox, "old")
    if fault == "header":
        path.write_bytes(b"Not safetensors.")
    else:
        shutil.rmtree(inbox)
    spool.put(entry("old"), name_from(DAY + 1))
    assert all(recorder.step() > DAY for _ in range(3))
    assert caplog.text.count(f"{path if fault == 'header' else inbox} cannot be read") == 1
    write_deposit(inbox, "old")
    assert recorder.step() is None
    assert local.get("old").ancestry == "root"


def test_a_killed_writers_draft_is_swept(local, spool, recorder):
    for queue in (spool, spool.waiting):
        queue.folder.mkdir(parents=True)
        (queue.folder / f"{name_from(0)}.new").write_text('{"exchanges": [{"reply": "Half')
    assert recorder.step() is None
    assert spooled(local.path, "*.new") == []


def test_a_live_writer_outlasts_a_sweep(spool, monkeypatch):
    sweeps = [spool.delete_drafts]
    spool.put(b"first")
    monkeypatch.setattr("manifold.files.sync", lambda path: sweeps and sweeps.pop()())
    assert spool.read(spool.put(b"second")) == b"second"
    assert not sweeps


def test_an_entry_that_another_process_has_stored_is_finished(local, inbox, spool, recorder):
    spool.put(entry("late", "The word is quince."))
    spool.set_aside(spool.put(b"quince"))
    seen = []

    def rewrite(data, is_refused):
        seen.append(is_refused)
        if is_refused:
            return b""
        recording.record(local.storage, stored := SpoolEntry.model_validate_json(data))
        return stored.without_words().model_dump_json().encode()

    rewrite_entries(local.path, rewrite)
    assert (seen, b"quince" in on_disk(local)) == ([False, True], False)
    write_deposit(inbox, "late")
    assert recorder.step() is None
    assert (local.get("late").ancestry, len(local.turns("late"))) == ("root", 2)


@pytest.mark.slow
def test_a_shut_deposit_or_folder_is_named_and_its_exchange_completed_later(tmp_path):
    log, options = tmp_path / "log", ("--exports", tmp_path / "exports")
    with (
        scripted(tmp_path) as engine,
        log.open("w") as stderr,
        command(engine, tmp_path / "store", *options, under=UNPRIVILEGED, stderr=stderr) as started,
    ):
        _, gateway = started
        first = gateway.send(question := fresh(), {"shut": True}, name="First").parse().id
        (deposit,) = engine.captures.glob("*.safetensors")
        until(lambda: f"{deposit} cannot be read (Permission denied)" in log.read_text())
        assert "It has mode 0000 and belongs to uid" in log.read_text()
        until(lambda: gateway.store.status().new_turns == 2)

        shut(engine.captures)
        try:
            history = [user(question), assistant("Yes."), user("Go on.")]
            second = gateway.send(history, {"late": True}).parse().id
            until(lambda: f"folder {engine.captures} cannot be read" in log.read_text())
            # Its deposit could not be told from those of the id's earlier uses.
            with pytest.raises(openai.InternalServerError, match="Permission denied"):
                gateway.client.chat.completions.create(
                    model="m", messages=history, extra_body={"request_id": "mine"}
                )
        finally:
            engine.captures.chmod(0o755)
        write_deposit(engine.captures, second)
        deposit.chmod(0o644)
        assert gateway.state("First").id == gateway.state(first).id
        assert gateway.parents(gateway.state(second)) == {gateway.state(first).id: "turn"}
    assert log.read_text().count(f"{deposit} cannot be read") == 1


def with_rows(request, folder, *, is_torn=False, **fields):
    data = write_deposit(folder, request).read_bytes()
    spooled = SpoolEntry.model_validate_json(entry(request, f"It is {request}.", **fields))
    update = {"deposits": {request: [data[:-4] if is_torn else data]}, "awaited": []}
    return spooled.model_copy(update=update).model_dump_json().encode()


def test_words_are_stored_at_once_and_rows_share_a_later_commit(local, inbox, monkeypatch):
    for name in ("_QUIET_SECONDS", "_PUT_OFF_SECONDS"):
        monkeypatch.setattr(recorder_module, name, 600)
    spool, recorder = Spool(local.path, None), Recorder(local.storage, None)
    words = ("quince", "torn", "damson")
    entries = [spool.put(with_rows(word, inbox, is_torn=word == "torn")) for word in words]
    recorder.step(may_put_off=True)
    assert all(map(spool.is_marked, entries)) and not local.storage.text_index.state().has_pending
    assert (local.turns("damson")[0].text, local.states()) == ("It is damson.", [])

    assert Recorder(local.storage, None).step() is None  # As after a kill.
    assert sorted(requests(local.states())) == ["damson", "quince"]
    assert len(local.turns("quince")) == len(local.turns("torn")) == 2
    (kept,) = (path for path in spooled(local.path, "*") if path.suffix != ".lock")
    assert kept.suffix == ".refused" and b"It is torn" not in kept.read_bytes()


def test_a_deposit_that_is_a_minute_late_is_logged_once(spool, recorder, caplog):
    for request in ("one", "two"):
        spool.put(entry(request), name_from(61))
    for _ in range(3):
        recorder.step()
    assert caplog.text.count("after a minute") == 1
