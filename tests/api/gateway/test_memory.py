"""Tell, ask, and get it back: recall through the gateway, as text and as States."""

import json

import openai
import pytest

from manifold.api.gateway import outbox
from manifold.storage.spool import Spool
from tests.api.gateway.support import assistant, fresh, gateway_to, spooled, user
from tests.support.tiny_models import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

FACT, QUESTION = "My cat is called Biscuit.", "What is my cat called?"
GREEDY = {"max_tokens": 3, "temperature": 0}
RESPONSE = {"id": "{id}", "status": "completed", "output": []}


def recalled(response):
    return [each["text"] for each in json.loads(response.headers["x-manifold-recalled"])]


def told(gateway, fact=FACT, **options):
    """Tell a fact in a scope of its own, and return the headers that recall it."""
    gateway.send(f"Hello there. {fact}", None, options, scope=(scope := fresh()))
    return {"X-Manifold-Scope": scope, "X-Manifold-Recall": "auto"}


@pytest.mark.parametrize("stream", [False, True])
def test_the_very_next_request_gets_the_fact_as_text(plain, stream):
    scope, label = told(plain)["X-Manifold-Scope"], fresh()
    with_label = {"scope": scope, "conversation": label, "recall": "auto"}
    response = plain.send(QUESTION, None, {"stream": stream}, **with_label)
    response.http_response.read()
    (heard,) = plain.engine.received[-1]["body"]["messages"]
    assert FACT in heard["content"] and heard["content"].endswith(QUESTION)
    assert (recalled(response), response.headers["x-manifold-delivered"]) == ([FACT], "text")

    plain.send([user(QUESTION), assistant("Yes."), user("Thanks.")], **with_label)
    plain.wait_until_recorded()
    assert [turn.text for turn in plain.store.turns(label)] == [QUESTION, "Yes.", "Thanks.", "Yes."]
    for other in ({"scope": fresh()}, {}):
        stranger = plain.send(QUESTION, recall="auto", **other)
        assert recalled(stranger) == [] and "x-manifold-delivered" not in stranger.headers
        assert plain.engine.received[-1]["body"]["messages"] == [user(QUESTION)]


@pytest.mark.parametrize("word", ["off", "False", "no", "none", "0"])
def test_recall_can_be_switched_off(plain, word):
    response = plain.send(
        QUESTION, scope=told(plain)["X-Manifold-Scope"], recall=word, deliver="text"
    )
    assert "x-manifold-recalled" not in response.headers
    assert plain.engine.received[-1]["body"]["messages"] == [user(QUESTION)]


def test_after_an_erasure_the_client_is_told_what_is_left_out_and_can_say_it_anew(plain):
    scope, history = fresh(), [user(FACT), assistant("Yes."), user("Thanks.")]

    def is_warned(messages, **headers):
        response = plain.send(messages, scope=scope, **headers)
        return "Erased words" in response.headers.get("x-manifold-warning", "")

    assert not is_warned(FACT, conversation="pets")
    plain.store.erase_conversation("pets", scope=scope)
    assert is_warned(history) and is_warned(FACT, conversation="pets")
    assert recalled(plain.send(QUESTION, scope=scope, recall="auto")) == []
    assert not is_warned(FACT, recall="auto") and not is_warned(history)
    assert recalled(plain.send(QUESTION, scope=scope, recall="auto")) == [FACT]


def test_the_first_fact_is_recalled_while_the_recorder_starts(per_request, tmp_path):
    url = str(per_request.direct.base_url)
    with gateway_to(url, None, tmp_path / "store", model=per_request.model) as gateway:
        gateway.send(FACT, options=GREEDY)
        response = gateway.send(QUESTION, options=GREEDY, recall="auto", deliver="state")
    assert (recalled(response), response.headers["x-manifold-delivered"]) == ([FACT], "state")


@pytest.mark.parametrize("stream", [False, True])
def test_the_very_next_request_gets_the_fact_as_a_state(per_request, local, stream):
    gateway, engine = per_request, per_request.torch_engine
    scope = told(gateway, **GREEDY)["X-Manifold-Scope"]
    options = GREEDY | {"stream": stream}
    response = gateway.send(QUESTION, None, options, scope=scope, recall="auto", deliver="state")
    response.http_response.read()
    assert (recalled(response), response.headers["x-manifold-delivered"]) == ([FACT], "state")
    receipt = gateway.receipt(response)
    assert (receipt.verified, receipt.positions) == (True, "prefix")
    (child,) = (s for s in map(gateway.store.get, receipt.children) if s.tier != "memory")
    assert gateway.said(child)[0] == ("user", QUESTION)

    local.generate(engine, [user(f"Hello there. {FACT}")], **GREEDY)
    run = local.generate(engine, [user(QUESTION)], recall=True, deliver="state", **GREEDY)
    assert run.recalled.delivered == "state"
    assert_close(child.tensor, run.states[0].tensor)


def test_recalled_words_reach_neither_the_spool_nor_the_token_ids(per_request, monkeypatch):
    gateway, headers = per_request, told(per_request, **GREEDY)
    gateway.wait_until_recorded()
    with Spool(gateway.store.path, None).worker_lock():  # The recorder is stalled.
        response = gateway.client.chat.completions.with_raw_response.create(
            model=gateway.model,
            messages=[user(QUESTION)],
            extra_headers=headers,
            extra_body={"return_token_ids": True},
            **GREEDY,
        )
        (entry,) = (path.read_text() for path in spooled(gateway.store.path))
    reply = response.parse()
    assert recalled(response) == [FACT] and "Biscuit" not in entry
    assert reply.prompt_token_ids is None and reply.choices[0].token_ids
    assert "prompt_token_ids is null" in response.headers["x-manifold-warning"]
    state = gateway.state(reply.id)
    assert gateway.store.turns(state.conversation)[0].token_count is None
    (trace,) = (s for s in gateway.store.storage.states.by_request(reply.id) if s.id != state.id)
    assert len(QUESTION) <= trace.rows <= len(QUESTION) + 3  # A token is a byte.


@pytest.mark.parametrize("stream", [False, True])
def test_a_text_completion_echoes_only_its_own_prompt(plain, stream):
    headers = told(plain)
    chunks = [{"id": "{id}", "choices": [{"index": 0, "text": text}]} for text in (" Bis", "cuit")]
    script = {"script": {"send": chunks if stream else chunks[0]}}
    asked = {"model": "m", "prompt": QUESTION, "echo": True, "extra_headers": headers}
    reply = plain.client.completions.create(**asked, stream=stream, extra_body=script)
    text = "".join(each.choices[0].text for each in (reply if stream else [reply]))
    heard = plain.engine.received[-1]
    assert FACT in heard["body"]["prompt"] and not heard["body"]["echo"]
    assert text == QUESTION + (" Biscuit" if stream else " Bis")
    plain.wait_until_recorded()
    assert "".join(turn.text for turn in plain.store.turns(heard["id"])) == text
    for unfit, cause in (({"logprobs": 1}, "would show"), ({"prompt": ["A", "B"]}, "one prompt")):
        with pytest.raises(openai.UnprocessableEntityError, match=cause):
            plain.client.completions.create(**asked | unfit)


@pytest.mark.parametrize("given", [QUESTION, [user([{"type": "input_text", "text": QUESTION}])]])
def test_a_response_recalls_too(plain, given):
    headers = told(plain) | {"X-Manifold-Deliver": "state"}
    response = plain.client.responses.with_raw_response.create(
        model="m", input=given, extra_headers=headers, extra_body={"script": {"send": RESPONSE}}
    )
    assert FACT in json.dumps(plain.engine.received[-1]["body"]["input"])
    assert response.headers["x-manifold-delivered"] == "text"
    assert "only as text" in response.headers["x-manifold-warning"]
    plain.wait_until_recorded()
    assert plain.store.turns(response.parse().id)[0].text == QUESTION


def test_a_query_recalls_and_the_header_stays_short_text(plain):
    fact = f"My cat is called Бисквит\x7f {'ü' * 400}."
    scope = told(plain, fact)["X-Manifold-Scope"]
    response = plain.send("Write a poem.", scope=scope, recall=QUESTION)
    header = response.headers["x-manifold-recalled"]
    assert header.isascii() and header.isprintable() and len(header) <= 2048
    (shown,) = json.loads(header)
    assert fact.startswith(shown["text"].removesuffix("...")) and "Бисквит" in shown["text"]
    assert f"Hello there. {fact}"[shown["start"] : shown["end"]] == fact


def test_a_branch_does_not_recall_what_it_went_back_before(plain):
    chat = {"scope": fresh(), "recall": "auto"}
    start = plain.send("Good morning.", **chat).parse().id
    plain.send([user("Good morning."), assistant("Yes."), user(FACT)], **chat)
    assert recalled(plain.send("Where were we?", resume=start, **chat)) == []
    branch = [user("Where were we?"), assistant("Yes."), user(QUESTION)]
    assert recalled(plain.send(branch, **chat)) == []
    assert recalled(plain.send(QUESTION, **chat)) == [FACT]


def test_a_stalled_recorder_is_waited_for_only_within_the_scope(plain, monkeypatch):
    plain.wait_until_recorded()
    with Spool(plain.store.path, None).worker_lock():
        scope = told(plain)["X-Manifold-Scope"]
        monkeypatch.setattr(outbox, "_WORDS_SECONDS", 0.05)
        assert "x-manifold-warning" not in plain.send(QUESTION, scope=fresh(), recall="1").headers
        response = plain.send(QUESTION, scope=scope, recall="auto")
    assert "not stored yet" in response.headers["x-manifold-warning"]
