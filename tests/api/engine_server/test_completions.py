"""The engine server's completions and captures, against a plain pass."""

import re

import openai
import pytest

from tests.api.engine_server.support import (
    MESSAGES,
    PROMPT,
    assert_refused,
    checked_against_a_plain_pass,
)
from tests.api.engine_server.support import running as running
from tests.api.engine_server.support import server as server
from tests.support.engine_server import MODEL
from tests.support.tiny_models import CONTEXT, DEPTH, assert_close, tiny_tokenizer

# Completions


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_official_client_completes(server):
    asked = {"model": "tiny", "prompt": PROMPT, "temperature": 0}
    reply = server.openai.completions.create(**asked, extra_body={"return_token_ids": True})
    checked_against_a_plain_pass(reply.model_dump())
    (choice,) = reply.choices
    assert choice.text == tiny_tokenizer().decode(choice.token_ids, skip_special_tokens=True)
    assert (choice.finish_reason, reply.usage.completion_tokens) == ("length", 16)
    assert reply.usage.prompt_tokens == 1 + len(PROMPT)

    *chunks, last = server.openai.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert len(chunks) > 2
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    assert (last.choices, last.usage) == ([], reply.usage)


def test_the_official_client_chats(server):
    (model,) = server.openai.models.list()
    assert (model.id, model.root) == ("tiny", MODEL)
    asked = {"temperature": 0, "max_completion_tokens": 9, "extra_body": {"return_token_ids": True}}
    reply = server.openai.chat.completions.create(model=MODEL, messages=MESSAGES, **asked)
    checked_against_a_plain_pass(reply.model_dump())
    assert tiny_tokenizer().decode(reply.prompt_token_ids) == "<s>[user]Héllo\n[assistant]"

    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Héllo"}]}]
    ignored = {"user": "ana", "stop": None}
    stream = server.openai.chat.completions.create(
        model="tiny", messages=in_parts, stream=True, **asked, **ignored
    )
    pieces = [chunk.choices[0] for chunk in stream]
    assert pieces[0].delta.role == "assistant"
    assert "".join(piece.delta.content for piece in pieces) == reply.choices[0].message.content
    assert [piece.finish_reason for piece in pieces[-2:]] == [None, "length"]
    assert pieces[-1].token_ids == reply.choices[0].token_ids
    with pytest.raises(openai.NotFoundError, match="tiny"):
        server.openai.chat.completions.create(model="other", messages=MESSAGES)


def test_seeds_stops_and_the_end_of_the_context(server):
    sampled = {"temperature": 1, "seed": 7, "n": 2, "max_tokens": 20, "min_tokens": 0}
    first, second = server.complete(**sampled)["choices"]
    assert first["token_ids"] != second["token_ids"]
    assert server.complete(**sampled)["choices"] == [first, second]
    stop = next(letter for letter in first["text"][2:] if letter.isascii())
    stopped = server.complete(**sampled, stop=stop)["choices"][0]
    assert (stopped["text"], stopped["finish_reason"]) == (first["text"].split(stop)[0], "stop")
    full = server.complete(prompt="x" * (CONTEXT - 4), max_tokens=None, min_tokens=0)
    assert full["choices"][0]["finish_reason"] == "length"
    assert CONTEXT <= full["usage"]["total_tokens"] <= CONTEXT + 1


def test_ids_and_file_names(server):
    def ids(path, headers=None, **body):
        reply = server.http.post(path, json={"max_tokens": 1, **body}, headers=headers).json()
        found = []
        for name, metadata, _ in server.deposits():
            safe = re.sub(r"[^\w.-]", "_", metadata["request_id"], flags=re.ASCII)[:180]
            assert re.fullmatch(rf"\d{{8}}T\d{{6}}\.\d{{3}}-{re.escape(safe)}\.safetensors", name)
            found.append(re.fullmatch("(.*)-[0-9a-f]{8}", metadata["request_id"])[1])
            (server.captures / name).unlink()
        assert not list(server.captures.iterdir())
        return reply["id"], sorted(found)

    chat = {"path": "/v1/chat/completions", "messages": MESSAGES}
    assert ids(**chat, headers={"X-Request-Id": "X"}, request_id="Y") == (
        "chatcmpl-X",
        ["chatcmpl-X"],
    )
    assert ids("/v1/completions", prompt=["a", "b"], n=2, request_id="Y") == (
        "cmpl-Y",
        ["0_cmpl-Y-0", "0_cmpl-Y-1", "1_cmpl-Y-0", "1_cmpl-Y-1"],
    )
    for label in ("../up é", "x" * 400):
        assert ids(**chat, request_id=label) == (f"chatcmpl-{label}", [f"chatcmpl-{label}"])
    assert ids(**chat)[0] != ids(**chat)[0]


def test_a_repeated_id_overwrites_nothing(server):
    for _ in range(2):
        server.complete(request_id="same")
    assert len({metadata["request_id"] for _, metadata, _ in server.deposits()}) == 2


# Capture


@pytest.mark.parametrize(
    ("tokens", "reduce"),
    [
        ("last", lambda rows: rows[-1:]),
        ("first", lambda rows: rows[:1]),
        ("mean", lambda rows: rows.mean(0, keepdim=True)),
        ("all", lambda rows: rows),
    ],
)
def test_deposits_ingest_and_equal_a_plain_pass(server, local, tokens, reduce):
    status = server.post("/signals/control", tokens=tokens, layers="3, 0")
    assert (status["tokens"], status["layers"], status["num_layers"]) == (tokens, [0, 3], DEPTH)
    assert status["output_dir"] == str(server.captures)
    residuals = checked_against_a_plain_pass(server.complete())
    ((_, metadata, _),) = server.deposits()
    assert (metadata["model"], metadata["num_captured_positions"]) == (MODEL, "4")
    local.ingest(server.captures)
    assert sorted(state.layer for state in local.states()) == [0, 3]
    for state in local.states():
        assert_close(state.tensor, reduce(residuals[state.layer]))


def test_tiers(server):
    assert server.post("/signals/control", tier="off")["recording"] is False
    server.complete()
    assert server.deposits() == []
    server.post("/signals/control", tier="logit")
    server.complete()
    ((_, metadata, tensors),) = server.deposits()
    assert (metadata["tier"], set(tensors)) == ("logit", {"logit", "logit.index"})


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({}, "nothing to change"),
        ({"tier": "full_raw"}, "residual_raw"),
        ({"tier": "off", "tokens": "most"}, "mean"),
        ({"tokens": "all", "layers": f"0,{DEPTH}"}, "from 0 to 3"),
        ({"layers": "-1"}, "from 0 to 3"),
        ({"layers": [0]}, "string"),
    ],
)
def test_a_refused_control_changes_nothing(server, body, said):
    before = server.get("/signals/status")
    assert_refused(server.http.post("/signals/control", json=body), said)
    assert server.get("/signals/status") == before


def test_a_folder_that_cannot_take_deposits(server):
    server.captures.rmdir()
    refused = server.http.post("/v1/completions", json={"prompt": PROMPT})
    streamed = server.http.post("/v1/completions", json={"prompt": PROMPT, "stream": True})
    server.captures.mkdir()
    assert_refused(refused, "Cannot write deposits", 503)
    assert "Cannot write deposits" in streamed.text
    assert server.get("/signals/status")["open_deposits"] == 0
