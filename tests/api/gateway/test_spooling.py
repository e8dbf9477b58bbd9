"""An exchange is on disk before its reply ends, or else the client is told."""

import json
import os
import re
import resource
import shutil
import signal
from contextlib import contextmanager
from itertools import pairwise

import httpx
import openai
import pytest

import manifold
from manifold import limits
from manifold.api.gateway.outbox import Outbox
from manifold.storage.spool import Spool
from tests.api.gateway.support import (
    assistant,
    command,
    fresh,
    scripted,
    scripted_gateway,
    spooled,
    user,
)
from tests.faults import disks
from tests.support import requests, until, write_deposit

pytestmark = pytest.mark.slow

STREAM = {"stream": True}
BOUND = 20_000
WITH_A_SMALL_BOUND = f"""
from manifold.api.gateway import outbox
from manifold.cli import app
outbox._HELD_BYTES = {BOUND}
app()
"""


@pytest.fixture
def disk(tmp_path):
    with disks.small_disk(tmp_path / "disk") as disk:
        yield disk


@contextmanager
def full(disk, process):
    """Leave the gateway's process no room for a single byte."""
    # An entry that the recorder deleted afterwards would make room again.
    until(lambda: not any(disk.folder.glob("store/spool/*/*.json")))
    if isinstance(disk, disks.SmallDisk):
        with disk.filled(0):
            disk.top_up()
            yield
        return
    before = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, before[1]))
    yield
    if process.poll() is None:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, before)


def events_of(response):
    """A stream's reply id, and its events after the last chunk."""
    events = response.http_response.read().decode().strip().split("\n\n")
    reply_id = json.loads(events[0].removeprefix("data:"))["id"]
    return reply_id, [event for event in events if not event.startswith("data: {")]


def test_on_a_full_disk_exchanges_are_held_and_then_stored_in_order(tmp_path, disk):
    program = ("-c", WITH_A_SMALL_BOUND)
    with (
        scripted(tmp_path) as engine,
        command(engine, disk.folder / "store", program=program) as (process, gateway),
    ):
        root = gateway.ask(history := [user(fresh())])
        history += [assistant("Yes."), user("One.")]
        early = gateway.send(history, {"hold": True}, STREAM)
        running = gateway.send(fresh(), {"hold": True}, STREAM)
        with full(disk, process):
            engine.release.set()
            assert "x-manifold-held" not in early.headers
            (first, (warning, mark, done)), (other, _) = events_of(early), events_of(running)
            assert re.fullmatch(
                r": x-manifold-warning: .*only in .*memory.* cannot be written \(.+\)\.", warning
            )
            assert (mark, done) == (": x-manifold-held: true", "data: [DONE]")

            history += [assistant("Yes."), user("Two.")]
            second = gateway.send(history, name="Held")
            assert second.headers["x-manifold-held"] == "true"
            assert "memory" in second.headers["x-manifold-warning"]

            engine.release.clear()
            in_flight = gateway.send(fresh(), {"hold": True}, STREAM, name="held")
            assert in_flight.headers["x-manifold-held"] == "true"
            assert "goes to an earlier reply" in in_flight.headers["x-manifold-warning"]
            history += [assistant("Yes."), user("Three. " + "." * BOUND)]
            third = gateway.send(history).parse().id

            heard = len(engine.received)
            for options in ({}, STREAM):
                with pytest.raises(openai.InternalServerError, match="holds 4 exchanges") as caught:
                    gateway.send(fresh(), options=options)
                assert (caught.value.status_code, caught.value.code) == (503, "unavailable")
            assert len(engine.received) == heard
            engine.release.set()
            last, _ = events_of(in_flight)  # It was let in, so it is held even past the bound.
            health = httpx.get(f"{gateway.url}/healthz", trust_env=False)
            assert health.json() == {"status": "holding", "held": 5}
            assert not spooled(gateway.store.path, "*.new")

        until(lambda: len(gateway.store) == 6)  # With no further request to prompt it.
        chain = [root, *map(gateway.state, (first, "Held", third))]
        for parent, child in pairwise(chain):
            assert gateway.parents(child) == {parent.id: "turn"}
        assert [text for _, text in gateway.said(root)] == [m["content"] for m in history] + [
            "Yes."
        ]
        assert gateway.state(other).ancestry == gateway.state(last).ancestry == "root"
        assert "x-manifold-held" not in gateway.send(fresh()).headers
        process.terminate()
        log = process.communicate(timeout=90)[1]
    assert process.returncode == 0
    assert log.count("held in memory") == log.count("can be written again") == 1


def test_a_gateway_that_stops_with_exchanges_held_says_how_many_it_lost(tmp_path, disk):
    with scripted(tmp_path) as engine, command(engine, disk.folder / "store") as (process, gateway):
        kept = gateway.ask(fresh())
        with full(disk, process):
            for _ in range(2):
                assert gateway.send(fresh()).headers["x-manifold-held"] == "true"
            process.terminate()
            log = " ".join(process.communicate(timeout=90)[1].split())
        assert (process.returncode, gateway.store.states()) == (1, [kept])
    assert "The gateway lost 2 exchanges" in log


def test_what_is_held_is_stored_if_there_is_room_by_the_stop(tmp_path, monkeypatch):
    async def never(self):
        pass

    monkeypatch.setattr(Outbox, "watch", never)
    manifold.open(tmp_path / "store").close()
    (in_the_way := tmp_path / "store" / "spool").touch()
    with scripted_gateway(tmp_path) as gateway:
        # A message that is too long for one turn is kept as several.
        long = gateway.send(" " * limits.TEXT_LENGTH + "The end.")
        assert long.headers["x-manifold-held"] == "true"
        in_the_way.unlink()
    gateway.outbox.require_nothing_lost()
    with manifold.open(tmp_path / "store") as store:
        assert requests(store.states()) == [long.parse().id]
        texts = [turn.text for turn in store.turns(long.parse().id)]
    assert texts == [" " * limits.TEXT_LENGTH, "The end.", "Yes."]


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_an_exchange_is_synced_before_its_reply_ends_and_before_its_entry_goes(tmp_path):
    log, root = tmp_path / "strace.log", tmp_path / "store"
    calls = "trace=fsync,fdatasync,write,writev,sendto,sendmsg,/^rename,/^unlink"
    # With -z, a call is logged when it has returned.
    trace = ["strace", "-fyz", "--seccomp-bpf", "-s", "300", "-e", calls, "-o", log]
    with scripted(tmp_path) as engine, command(engine, root, under=trace) as (process, gateway):
        gateway.ask(fresh(), say="Unstreamed.")
        list(gateway.send(fresh(), options=STREAM).parse())
        gateway.wait_until_recorded()
        late = gateway.send(fresh(), {"say": "Late.", "late": True}).parse().id
        spool = Spool(root, str(engine.captures))
        until(lambda: any(spool.waiting) and not any(spool))
        write_deposit(engine.captures, late)
        gateway.wait_until_recorded()
        os.killpg(process.pid, signal.SIGTERM)
        process.communicate(timeout=90)
    lines = log.read_text().splitlines()

    def find(pattern, after=-1):
        return next(n for n, line in enumerate(lines) if n > after and re.search(pattern, line))

    def synced(queue, entry):
        """The line by which an entry's bytes and its name were on disk."""
        draft = f"{queue.folder.name}/{entry}.new"
        renamed = find(rf'rename.*{draft}"', after=find(rf"sync\(.*{draft}>"))
        return find(rf"sync\(.*/{queue.folder.name}>", after=renamed)

    commit = r"sync\(.*catalog\.sqlite-wal>"
    entries = sorted(set(re.findall(r"/([\d-]+)\.new", "\n".join(lines))))
    for entry, ending in zip(
        entries, ("assistant.*Unstreamed", r"\[DONE\]", "assistant.*Late"), strict=True
    ):
        on_disk, sent = synced(spool, entry), find(rf"socket:.*{ending}")
        assert on_disk < sent
        assert lines[on_disk].split()[0] != lines[sent].split()[0]  # Off the event loop's thread.
        removed = find(rf"unlink.*{spool.folder.name}/{entry}\.json")
        assert find(commit, after=find(rf"rename.*{entry}\.new")) < removed
    assert synced(spool.waiting, entry) < removed
    assert find(commit, after=removed) < find(rf"unlink.*waiting/{entry}\.json")
