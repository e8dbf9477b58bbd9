"""The gateway before an engine whose requests carry their own captures and mounts."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import openai
import pytest
from starlette.requests import Request

import manifold
from manifold.api.gateway.outbox import RecorderProcess
from manifold.storage.spool import Spool
from tests.api.gateway.support import assistant, fresh, user
from tests.support import until
from tests.support.tiny_models import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

GREEDY = {"max_tokens": 4, "temperature": 0}


def documents(reply):
    listed = reply if isinstance(reply, openai.Stream) else [reply]
    return [each.to_dict() for each in listed]


def comparable(document):
    """Without what differs between two requests, and without the fields that are null."""
    return {k: v for k, v in document.items() if v is not None and k not in ("id", "created")}


@pytest.mark.parametrize("stream", [False, True])
def test_rows_come_with_the_reply_and_the_client_sees_none(per_request, local, stream):
    gateway, text, options = per_request, fresh(), GREEDY | {"stream": stream}
    through = documents(gateway.send(text, None, options, name=text).parse())
    direct = gateway.direct.chat.completions.create(
        model=gateway.model, messages=[user(text)], **options
    )
    assert list(map(comparable, through)) == list(map(comparable, documents(direct)))

    state, run = gateway.state(text), local.generate(gateway.torch_engine, [user(text)], **GREEDY)
    assert (state.id, state.ancestry) == (gateway.state(through[0]["id"]).id, "root")
    assert gateway.said(state) == [("user", text), ("assistant", run.text)]
    np.testing.assert_array_equal(state.tensor, run.states[0].tensor)
    following = gateway.send([user(text), assistant(run.text), user("More.")], None, GREEDY)
    assert state.id in gateway.parents(gateway.state(following.parse().id))
    assert not any("signals" in path for path in gateway.address.paths)


@pytest.mark.parametrize(
    ("headers", "settings"),
    [
        ({"positions": "prefix"}, {"positions": "prefix"}),
        ({"positions": "ordered", "row": "1,2"}, {"positions": "ordered", "rows": [1, 2]}),
        ({"positions": "-2, 0", "row": 1}, {"positions": [-2, 0], "rows": 1}),
        ({"positions": "all", "alpha": 3}, {"positions": "all", "alpha": 3}),
    ],
)
def test_every_kind_of_position_is_mounted_and_counted(per_request, headers, settings):
    gateway, engine, store = per_request, per_request.torch_engine, per_request.store
    (source,) = store.capture(engine, "A source.", layers=1, policy="all")[0].states
    options = GREEDY | {"n": 2, "stream": "row" in headers}
    response = gateway.send(text := fresh(), None, options, mount=source.id, **headers)
    documents(response.parse())
    receipt = gateway.receipt(response)

    run = store.generate(engine, [user(text)], mount=manifold.Mount(source, **settings), **GREEDY)
    assert (receipt.verified, receipt.counted) == (True, 2 * run.receipts[0].counted)
    children = [store.get(each) for each in receipt.children]
    usual = [each for each in children if each.tier != "memory"]
    assert len(usual) == 2
    for child in usual:
        assert gateway.parents(child) == {source.id: "mount"}
        assert_close(child.tensor, run.states[0].tensor)


def test_a_mount_does_not_hold_up_other_requests(per_request):
    gateway, arrived, release = per_request, threading.Event(), threading.Event()
    source = gateway.state(gateway.send(fresh(), options=GREEDY).parse().id)

    async def slow_for_one(scope, receive, send):
        if "slow" in Request(scope).headers:
            arrived.set()
            await anyio.to_thread.run_sync(release.wait)
        await gateway.built_in(scope, receive, send)

    gateway.address.app = slow_for_one
    with ThreadPoolExecutor() as pool:
        mounted = pool.submit(
            gateway.client.with_options(default_headers={"slow": "1"}).completions.create,
            model=gateway.model,
            prompt="A",
            extra_headers={"X-Manifold-Mount": source.id},
        )
        try:
            until(arrived.is_set)
            beside = gateway.send(fresh(), options=GREEDY | {"timeout": 60}).parse()
        finally:
            release.set()
    assert gateway.state(beside.id).ancestry == "root"
    assert gateway.parents(gateway.state(mounted.result().id)) == {source.id: "mount"}


def test_a_repeated_request_id_needs_no_wait(per_request):
    names, same = [fresh(), fresh()], {"request_id": fresh()}
    for name in names:
        per_request.client.completions.create(
            model=per_request.model,
            prompt=name,
            max_tokens=1,
            extra_body=same,
            extra_headers={"X-Manifold-Name": name},
        )
    assert [per_request.said(per_request.state(name))[0][1] for name in names] == names


def test_a_hang_up_leaves_the_words_and_no_proof(per_request):
    gateway = per_request
    source = gateway.state(gateway.send(fresh(), options=GREEDY).parse().id)
    response = gateway.client.chat.completions.with_raw_response.create(
        model=gateway.model,
        messages=[user(text := fresh())],
        stream=True,
        extra_body={"min_tokens": 1500},
        extra_headers={"X-Manifold-Mount": source.id, "X-Manifold-Conversation": text},
    )
    with response.parse() as stream:
        next(stream)
    (receipt,) = until(lambda: gateway.store.receipts(source))
    assert (receipt.verified, receipt.reason) == (
        False,
        "The reply was cut short. The client hung up.",
    )
    assert gateway.store.turns(text)[0].text == text


@pytest.mark.parametrize("route", ["chat/completions", "responses", "embeddings"])
def test_a_clients_own_mount_is_refused(per_request, route):
    body = '{"background": true, "vllm_xargs": {"\\u006danifold": "{}"}}'
    response = per_request.http.post(f"{per_request.url}/v1/{route}", content=body)
    assert (response.status_code, per_request.address.paths) == (422, [])
    assert "without a receipt" in response.text
    assert per_request.http.get(f"{per_request.url}/v1/manifold").status_code == 404


def test_the_built_in_engine_says_that_it_lacks_the_responses_api(per_request):
    with pytest.raises(openai.NotFoundError, match="does not take the Responses API"):
        per_request.client.responses.create(model=per_request.model, input="Hi.")


def test_a_tool_call_and_its_result_pass_through_and_are_recorded(per_request):
    gateway, question = per_request, user(fresh())
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    history = [question, assistant(None) | {"tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": "c1", "content": "Sunny."})
    options = GREEDY | {"tools": tools}
    response = gateway.send(history, None, options)
    direct = gateway.direct.chat.completions.create(
        model=gateway.model, messages=history, **options
    )
    assert comparable(response.parse().to_dict()) == comparable(direct.to_dict())
    assert "x-manifold-warning" not in response.headers
    assert ("tool", "[tool result c1]\nSunny.") in gateway.said(gateway.state(response.parse().id))


def test_rows_are_spooled_before_the_reply_and_an_erasure_reaches_them(per_request, monkeypatch):
    gateway, secret = per_request, f"The safe's code is {fresh()}."
    first = gateway.send(secret, options=GREEDY).parse()
    told = gateway.state(first.id)
    history = [user(secret), assistant(first.choices[0].message.content), user(secret)]
    spool = Spool(gateway.store.path, None)
    with spool.worker_lock():  # The recorder is stalled.
        monkeypatch.setattr(RecorderProcess, "wake", lambda self: None)
        later = gateway.send(history, options=GREEDY).parse().id
        (entry,) = spool
        (rows,) = json.loads(data := spool.read(entry))["deposits"].values()
        assert len(rows) == 2
        refused = spool.set_aside(spool.put(data))
    gateway.store.erase_conversation(told.conversation)
    assert json.loads(refused.read_text())["deposits"] == {}
    refused.unlink()
    monkeypatch.undo()
    gateway.send(fresh(), options=GREEDY)
    with pytest.raises(manifold.NotFound):
        gateway.state(later)
