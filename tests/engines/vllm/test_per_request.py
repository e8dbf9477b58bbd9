"""The per-request protocol from both ends, and servers that lack it."""

import base64
import json
from dataclasses import replace

import httpx
import numpy as np
import pytest
import torch

import manifold
from manifold import Mount
from manifold.codecs import sigcap, wire
from manifold.codecs.replies import ReplyAccumulator
from manifold.engines.protocol import (
    CaptureParams,
    Job,
    MemoryParams,
    SamplingParams,
    TracedText,
    Write,
)
from manifold.engines.vllm.attachment import Attachment
from tests.engines.vllm.support import COMPLETE, PROMPT, TEN, mount_children
from tests.engines.vllm.support import in_process as in_process
from tests.engines.vllm.support import source as source
from tests.support.engine_server import MODEL, Tap, engine_server
from tests.support.tiny_models import (
    DEPTH,
    WIDTH,
    assert_close,
    plain_pass,
    tiny_engine,
    tiny_model,
)

ROWS = np.random.default_rng(0).normal(size=(3, WIDTH)).astype(np.float32)
CHAT = [{"role": "user", "content": "Notes:~~~\nHéllo there."}]
TOKEN = "0123456789abcdef" * 2
ABSENT = 404, {"detail": "Not Found"}


@pytest.fixture(scope="module")
def server(in_process):
    tap = Tap()
    with (
        engine_server(None, engine=in_process, wrap=tap.around) as tap.url,
        engine_server(None, engine=in_process) as direct,
        httpx.Client(base_url=direct, trust_env=False) as tap.direct,
    ):
        yield tap


@pytest.fixture
def tap(server):
    server.plays.clear()
    server.calls.clear()
    return server


@pytest.fixture
def engine(tap):
    with manifold.VllmEngine(tap.url) as client:
        yield client


def encoded(rows):
    data = base64.b64encode(rows.tobytes()).decode()
    return {"dtype": rows.dtype.name, "shape": rows.shape, "data": data}


def by_hand(tap, **request):
    xargs = {"manifold": json.dumps({"protocol": 1, "token": TOKEN, **request})}
    body = {"prompt": PROMPT, "max_tokens": 4, "min_tokens": 4, "return_token_ids": True}
    return tap.direct.post(COMPLETE, json={**body, "n": 2, "seed": 0, "vllm_xargs": xargs})


def assert_same_bits(deposit, twin):
    ours, theirs = sigcap.decode(deposit), sigcap.decode(twin)
    for name in theirs.tensors.keys() - {"logit", "logit.index"}:
        assert ours.tensors[name].dtype == theirs.tensors[name].dtype
        assert ours.tensors[name].tobytes() == theirs.tensors[name].tobytes()
    differing = {key for key, value in theirs.metadata.items() if ours.metadata[key] != value}
    assert differing <= {"engine", "request_id", "created_at"}


# The server, as the manual describes it


def test_each_choice_has_the_rows_of_a_plain_pass(tap):
    captures = [
        {"layers": [-1, 2], "policy": "all", "span": "both", "tail": 2},
        {"layers": [3]},
        {"layers": [0], "policy": "all", "max_rows": 3},
    ]
    mounts = [{"rows": encoded(ROWS), "layer": 1, "positions": [-1, 0, 2], "alpha": 2}]
    reply = by_hand(tap, captures=captures, mounts=mounts).json()
    result = reply["kv_transfer_params"]["manifold"]
    assert (result["token"], [each["index"] for each in result["choices"]]) == (TOKEN, [0, 1])
    for choice, own in zip(reply["choices"], result["choices"], strict=True):
        zero, tokens = len(PROMPT), choice["prompt_token_ids"] + choice["token_ids"][:-1]
        places = zip((-1, 0, 2), torch.tensor(2 * ROWS), strict=True)
        _, expected = plain_pass(tiny_model(), tokens, [(1, zero + at, r.add) for at, r in places])
        tail, last, over = own["captures"]
        rows = np.frombuffer(base64.b64decode(tail["rows"]["data"]), np.float32)
        wanted = torch.stack([expected[-1], expected[2]], 1)[zero - 1 :]
        assert_close(rows.reshape(tail["rows"]["shape"]).copy(), wanted)
        assert (tail["positions"], tail["token_ids"]) == ([-1, 0, 1, 2, 3], tokens[zero - 1 :])
        assert (tail["pieces"][:2], len(tail["pieces"])) == (["i", "s"], 6)
        assert (last["positions"], over) == ([3], None)
        assert (own["counts"], own["prompt_tokens"], own["sampled"]) == ([3], zero + 1, 4)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"protocol": 2}, "protocol"),
        ({"token": "../x"}, "token"),
        ({"steer": 1}, "steer"),
        ({"captures": [{"layers": [DEPTH]}]}, "A layer"),
        ({"captures": [{"layers": [1, 0]}]}, "must rise"),
        ({"captures": [{"layers": [0], "tail": 5}]}, "a tail needs"),
        ({"mounts": [{"rows": encoded(ROWS[:1, :5]), "layer": 0}]}, "5 wide"),
        ({"mounts": [{"rows": encoded(ROWS[:1] * np.nan), "layer": 0}]}, "not finite"),
        ({"mounts": [{"rows": encoded(ROWS) | {"shape": [1, WIDTH]}, "layer": 0}]}, "rows"),
        ({"mounts": [{"rows": encoded(ROWS) | {"data": "?"}, "layer": 0}]}, "rows"),
        ({"mounts": [{"rows": encoded(ROWS[None]), "layer": 0}]}, "one layer"),
        ({"mounts": [{"rows": encoded(ROWS), "layer": 0}]}, "one row"),
    ],
)
def test_a_bad_request_gets_a_400(tap, given, said):
    refused = by_hand(tap, **given)
    assert (refused.status_code, said in refused.json()["error"]["message"]) == (400, True)


def test_a_streams_result_is_fetched_once(tap, engine):
    job = Job([CHAT], writes=[Write(ROWS[:1], 0, positions="all")], memory=MemoryParams([]))
    attachment = Attachment(engine.detect().description, engine.describe(), job)
    body = {"messages": CHAT, "stream": True, "n": 2, "seed": 0, "return_token_ids": True, **TEN}
    lines = tap.direct.post("/v1/chat/completions", json=attachment.add_to(body)).text.split("\n\n")
    reply = ReplyAccumulator()
    for line in lines[:-2]:
        reply.feed(event := json.loads(line.removeprefix("data: ")))
        assert not attachment.take_from(event)
    attachment.take_result(tap.direct.get(attachment.result_path).content)
    assert tap.direct.get(attachment.result_path).status_code == 404
    assert tap.direct.get("/signals/status").status_code == 404
    for index in (0, 1):
        outcome = attachment.outcome(reply, index, n=2)
        deposit = sigcap.decode(outcome.deposit)
        assert [count.applied for count in outcome.counts] == [outcome.sampled] == [10]
        assert deposit.metadata["request_id"].startswith(f"{index}_{reply.id}-")
        assert deposit.tensors["manifold.token_ids"] == reply.choices[index].token_ids[-2]


def test_a_request_of_its_own_takes_no_other_mount_and_leaves_no_file(
    local, in_process, source, inbox
):
    with (
        engine_server(inbox, engine=in_process) as url,
        manifold.VllmEngine(url, inbox) as patched,
        manifold.VllmEngine(url) as engine,
    ):
        session = patched.mount_session()
        with patched.lock(exclusive=True):
            session.mount(Write(100 * ROWS[:1], 1, positions="all"), MODEL)
            run = local.generate(engine, PROMPT, **TEN)
            assert session.finish()[0].applied == 0
        assert (patched.capabilities.memory, engine.capabilities.memory) == (False, True)
    assert run.token_ids == local.generate(in_process, PROMPT, **TEN).token_ids
    assert list(inbox.glob("*.safetensors")) == []


# The client


@pytest.mark.parametrize(
    "changes",
    [
        {"capture": CaptureParams("all", "mean", "both")},
        {"capture": CaptureParams((-1, 2), "all", "prompt"), "sampling": SamplingParams(0)},
        {"writes": [Write(ROWS, 1, "replace", "prefix"), Write(ROWS, 0, "add", "ordered", 0.5)]},
        {
            "writes": [Write(ROWS, 1, "replace", "prefix", follows="Notes:")],
            "memory": MemoryParams([TracedText("Héllo there.", before="Notes:~~~\n")]),
        },
    ],
)
def test_a_job_has_the_bits_of_the_in_process_one(engine, in_process, changes):
    job = replace(Job([CHAT], SamplingParams(**TEN)), **changes)
    (done,), (twin,) = engine.run(job), in_process.run(job)
    assert (done.text, done.counts, done.sampled) == (twin.text, twin.counts, twin.sampled)
    assert len(done.deposits()) == 1 + ("memory" in changes)
    for (_, ours), (_, theirs) in zip(done.deposits(), twin.deposits(), strict=True):
        assert_same_bits(ours, theirs)


def test_bfloat16_goes_both_ways_bit_for_bit(local):
    narrow = tiny_engine(tiny_model(dtype=torch.bfloat16))
    with engine_server(None, engine=narrow) as url, manifold.VllmEngine(url) as engine:
        (state,), (twin,) = (local.capture(each, PROMPT)[0].states for each in (engine, narrow))
        (back,) = local.generate(engine, "Hi", Mount(state, mode="replace"), max_tokens=1).states
    assert (state.dtype, state.hash, back.hash) == ("bfloat16", twin.hash, twin.hash)


def test_the_commands_need_no_folder(cli, local, tap):
    cli("capture", "One.", "Two.", "--policy", "all", "--layers", "1", "--engine", tap.url)
    first = local.states()[0]
    mount = ("--mount", first.id, "--positions", "prefix", "--max-tokens", 3)
    run = cli("generate", "Hi", *mount, "--name", "Reply", "--engine", tap.url, "--json")
    assert (run["receipts"][0]["counted"], len(local.states())) == (5, 3)
    assert mount_children(local, first) == [local.get("Reply").id]
    assert local.get(run["request_id"].rsplit("-", 2)[0]).name == "Reply"
    neutral = {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}
    assert all(neutral.items() <= body.items() for body in tap.posts(COMPLETE))
    assert not any("signals" in path for _, path, _ in tap.calls)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (None, "sent no rows"),
        ({"token": TOKEN}, "not those"),
        ({"choices": []}, "sent no rows"),
        ({"choices": [{"index": 0}]}, "cannot be read"),
    ],
)
def test_a_mount_without_its_own_result_is_unverified(local, engine, tap, source, change, reason):
    def play(body, forward):
        if change is None:
            return forward(body | {"vllm_xargs": None})
        status, reply = forward(body)
        reply["kv_transfer_params"]["manifold"] |= change
        return status, reply

    tap.plays[COMPLETE] = play
    with pytest.raises(manifold.Unverified, match=reason):
        local.generate(engine, PROMPT, source, max_tokens=1)
    assert ([receipt.verified for receipt in local.receipts()], len(local.states())) == ([False], 1)


def test_another_version_or_a_busy_server_is_not_taken_for_a_plain_one(engine, tap):
    tap.answer(200, {"protocol": 2}, wire.DESCRIPTION_ROUTE)
    with pytest.raises(manifold.Incompatible, match="version 2"):
        engine.describe()
    tap.answer(503, {}, wire.DESCRIPTION_ROUTE)
    with pytest.raises(manifold.Unavailable, match="503"):
        engine.describe()


# Servers that only generate


@pytest.mark.parametrize("answer", [ABSENT, (200, "<html>"), (400, {})])
def test_a_plain_server_generates_and_says_once_that_it_makes_no_states(
    local, engine, tap, source, in_process, answer
):
    tap.answer(*answer, wire.DESCRIPTION_ROUTE, "/openapi.json")
    tap.answer(200, {"data": [{"id": MODEL}]}, "/v1/models")
    first, second = (local.generate(engine, CHAT, max_tokens=5) for _ in range(2))
    assert first.text == local.generate(in_process, CHAT, max_tokens=5).text
    assert (first.states, len(first.warnings), second.warnings) == ([], 1, [])
    assert "manifold engine serve" in first.warnings[0]
    assert len(local.turns(first.conversation)) == 2
    tap.calls.clear()
    for refused in (
        lambda: local.generate(engine, PROMPT, source),
        lambda: local.generate(engine, PROMPT, layers=1),
        lambda: local.capture(engine, PROMPT),
    ):
        with pytest.raises(manifold.Incompatible, match=r"only generates.*manifold engine serve"):
            refused()
    assert tap.posts() == []


def test_a_strict_server_gets_standard_fields_but_loses_none_that_was_asked_for(local, engine, tap):
    known = {"model", "prompt", "max_tokens", "temperature", "top_p"}
    known |= {"presence_penalty", "frequency_penalty"}
    tap.answer(*ABSENT, wire.DESCRIPTION_ROUTE, "/openapi.json")
    tap.plays[COMPLETE] = lambda body, forward: (
        (400, {"detail": f"Unknown: {unknown}"})
        if (unknown := body.keys() - known)
        else forward(body)
    )
    first, _ = (local.generate(engine, PROMPT, max_tokens=2) for _ in range(2))
    assert ("its own defaults" in first.warnings[0], len(tap.posts())) == (True, 3)
    with pytest.raises(manifold.InvalidInput, match="min_tokens"):
        local.generate(engine, PROMPT, **TEN)
