"""`manifold gateway` as a process, and what outlives it or its recorder."""

import os
import signal
import socket

import openai
import pytest

import manifold
from manifold.api.gateway.recorder import Recorder
from manifold.schemas.exchanges import Exchange, Message, Recording
from manifold.storage.spool import Spool
from tests.api.gateway.support import (
    command,
    fresh,
    gateway_to,
    scripted,
    scripted_gateway,
    spooled,
)
from tests.support import requests, write_deposit
from tests.support.tiny_models import save_tiny_model


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_finishes_the_reply_in_flight_and_loses_nothing(tmp_path, stop):
    with scripted(tmp_path) as engine, command(engine, tmp_path / "store") as (process, gateway):
        replies = [gateway.send(fresh()).parse().id for _ in range(3)]
        running = gateway.send(fresh(), {"hold": True}, {"stream": True}).parse()
        os.killpg(process.pid, stop)  # As a terminal or a service manager does.
        engine.release.set()
        chunks = list(running)
        assert "Traceback" not in process.communicate(timeout=90)[1]
        assert process.returncode in (0, -stop)
        assert sorted(requests(gateway.store.states())) == sorted([*replies, chunks[0].id])
        assert gateway.said(gateway.store.get(chunks[0].id))[-1] == ("assistant", "Yes.")


def test_the_next_gateway_finishes_what_a_killed_one_left(tmp_path):
    root = tmp_path / "store"
    with scripted(tmp_path) as engine:
        with command(engine, root) as (process, gateway):
            source = gateway.ask(fresh())
            late = gateway.send("Late.", {"late": True}).parse().id
            running = gateway.send(fresh(), {"hold": True}, {"stream": True}, mount=source.id)
            process.kill()
            process.communicate(timeout=90)
            running.http_response.close()
        assert engine.mount
        write_deposit(engine.captures, late)
        with gateway_to(engine.url, engine.captures, root) as gateway:
            assert gateway.said(gateway.state(late)) == [("user", "Late."), ("assistant", "Yes.")]
            assert gateway.ask(fresh()).ancestry == "root"
            assert engine.received[-1]["mount"] is None


def test_a_recording_failure_never_costs_the_reply(tmp_path, caplog):
    manifold.open(tmp_path / "store").close()
    spool = tmp_path / "store" / "spool"
    spool.write_text("A file is in the folder's way.")
    with scripted_gateway(tmp_path) as gateway:
        held = gateway.send(fresh()).parse()
        assert held.choices[0].message.content == "Yes."
        assert "held in memory" in caplog.text
        spool.unlink()

        late = gateway.send(fresh(), {"late": True}).parse().id
        gateway.outbox._recorder.process.kill()
        write_deposit(gateway.engine.captures, late)
        assert gateway.state(late).ancestry == "root"  # With no further request to prompt it.
        gateway.outbox._recorder.process.kill()
        last = gateway.send(fresh()).parse().id
    with manifold.open(tmp_path / "store") as store:
        assert store.get(held.id).ancestry == store.get(last).ancestry == "root"


def test_an_engine_that_is_not_there_is_named(tmp_path, inbox):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        with (
            gateway_to(url, inbox, tmp_path / "store") as gateway,
            pytest.raises(openai.InternalServerError, match=f"No answer from the engine at {url}"),
        ):
            gateway.send("Hi.")


def test_an_entry_that_cannot_be_stored_is_kept_and_blocks_no_other(local, inbox):
    def entry(request, **fields):
        write_deposit(inbox, request)
        said = {"messages": [Message(speaker="user", text="Hi.")], "reply": "Yes."}
        exchange = Exchange(model="org/m", request_id=request, **said, **fields)
        return Recording(exchanges=[exchange]).model_dump_json().encode()

    spool = Spool(local.path, str(inbox))
    bad = [b"{cut short", entry("wide", token_ids=[2**70])]
    for data in (*bad, entry("good")):
        spool.put(data)
    assert Recorder(local.storage, inbox).step() is None
    assert requests(local.states()) == ["good"]
    assert [path.read_bytes() for path in spooled(local.path, "*.refused")] == bad


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ([], 2, "either --model"),
        (["--model", "m", "--engine", "http://localhost:1"], 2, "either --model"),
        (["--model", "m", "--captures", "."], 2, "need --engine"),
        (["--engine", "http://localhost:1", "--dtype", "float32"], 2, "need --model"),
        (["--model", "./no/such/model"], 1, "no/such/model"),
        (["--model", "tiny", "--layers", "9"], 1, "A layer"),
    ],
)
def test_a_gateway_that_cannot_start_says_why_and_makes_no_store(
    cli, tmp_path, monkeypatch, words, status, cause
):
    monkeypatch.chdir(tmp_path)
    if "tiny" in words:
        save_tiny_model("tiny")
    assert cause in cli("gateway", "--port", "0", *words, status=status)
    assert not (tmp_path / "store").exists()
