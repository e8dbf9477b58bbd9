"""The gateway before a server that only generates, odd replies, and restarts as another kind."""

import json

import openai
import pytest

from manifold.api.gateway import upstream
from tests.api.gateway.support import assistant, fresh, user
from tests.support.engine_server import MODEL

pytestmark = pytest.mark.slow

SHORT = {"max_tokens": 2, "model": MODEL}


def said(gateway, conversation):
    gateway.wait_until_recorded()
    return [turn.text for turn in gateway.store.turns(conversation)]


def warnings_of(response):
    return response.headers.get_list("x-manifold-warning")


@pytest.mark.parametrize("absent", [404, 401, 403, 200])
def test_turns_are_recorded_and_absent_routes_are_left_alone(plain, absent):
    plain.engine.absent, label, history = absent, fresh(), []
    for number in range(4):
        history.append(user(f"Question {number}?"))
        plain.send(history, conversation=label)
        history.append(assistant("Yes."))
        if number == 0:
            plain.address.paths.clear()
    assert said(plain, label) == [message["content"] for message in history]
    assert plain.address.paths == ["/v1/chat/completions"] * 3
    assert plain.engine.received[-1]["body"] == {"model": "m", "messages": history[:-1]}
    assert plain.store.status().spooled == 0


def test_it_says_once_that_there_are_no_states_and_how_to_get_them(per_request, plain, caplog):
    plain.restart(plain.built_in)
    assert not warnings_of(plain.send(fresh(), options=SHORT))
    plain.restart(plain.engine)
    (warning,), *later = (warnings_of(plain.send(fresh())) for _ in range(3))
    assert "no States" in warning and "manifold engine serve" in warning
    assert (later, caplog.text.count("no States")) == ([[], []], 1)
    assert "gets no name" in warnings_of(plain.send(fresh(), name=fresh()))[0]
    with pytest.raises(openai.UnprocessableEntityError, match="cannot mount a State"):
        plain.send(fresh(), mount="any")


@pytest.mark.parametrize("lists_models", [True, False])
def test_each_of_a_hosts_models_keeps_its_own_chats(plain, lists_models):
    plain.engine.routes = plain.engine.routes[not lists_models :]
    question, models = user(fresh()), ["other", "ft:unlisted:1", "unlisted-2"]
    first = [plain.send([question], options={"model": model}).parse().id for model in models]
    plain.address.paths.clear()
    for model in models:
        plain.send([question, assistant("Yes."), user(model)], options={"model": model})
    assert [said(plain, conversation)[2] for conversation in first] == models
    assert plain.address.paths == ["/v1/chat/completions"] * 3


def test_a_restart_that_no_request_has_met_is_noticed(plain, monkeypatch):
    plain.send(fresh(), options=SHORT)
    plain.address.app = plain.built_in
    assert "was restarted" in warnings_of(plain.send(fresh(), options=SHORT))[0]
    source = plain.state(plain.send(fresh(), options=SHORT).parse().id)

    plain.address.app = plain.engine
    monkeypatch.setattr(upstream, "_RESTART_SECONDS", 600)
    assert "sent no rows" in warnings_of(plain.send(fresh(), options=SHORT))[0]
    plain.send(fresh(), options=SHORT)
    assert "vllm_xargs" not in plain.engine.received[-1]["body"]

    plain.address.app = plain.built_in
    assert plain.receipt(plain.send(fresh(), options=SHORT, mount=source.id)).verified
    plain.address.app = plain.engine
    monkeypatch.setattr(upstream, "_RESTART_SECONDS", 0)
    assert "no States" in warnings_of(plain.send(fresh(), options=SHORT))[0]


def chunk(text, **fields):
    return json.dumps(
        {"id": "same", "choices": [{"index": 0, "delta": {"content": text}}]} | fields
    )


WHOLE = {"choices": [{"index": 0, "message": assistant("walnut")}]}
EVENTS = f"data: {chunk('wal')}\n\ndata: {chunk('nut')}\n\ndata: [DONE]\n\n"
ODD_REPLIES = {
    "no id": (False, "application/json", json.dumps(WHOLE)),
    "an empty id": (True, "text/event-stream", EVENTS.replace("same", "")),
    "a stream as text": (True, "text/plain", EVENTS),
    "a stream as JSON": (True, "application/json", EVENTS),
    "a stream unasked": (False, "text/plain", EVENTS),
    "no stream": (True, "text/event-stream", json.dumps(WHOLE | {"id": "same"}, indent=2)),
    "a byte-order mark": (True, "text/event-stream", f"\ufeff{EVENTS}"),
    "one newline": (True, "Text/Event-Stream", EVENTS.replace("\n\n", "\n")),
}


def post_for(gateway, stream, kind, content):
    body = {"model": "m", "messages": [user(label := fresh())], "stream": stream}
    response = gateway.http.post(
        f"{gateway.url}/v1/chat/completions",
        json=body | {"script": {"raw": [kind, content]}},
        headers={"X-Manifold-Conversation": label},
    )
    return label, response


@pytest.mark.parametrize("case", ODD_REPLIES)
def test_an_odd_reply_is_passed_on_and_recorded_whole(plain, case):
    label, response = post_for(plain, *ODD_REPLIES[case])
    lines = response.text.splitlines()
    assert [x for x in lines if x and not x.startswith(":")] == [
        line for line in ODD_REPLIES[case][2].splitlines() if line
    ]
    assert said(plain, label) == [label, "walnut"]
    if case == "no id":
        history = plain.store.history(response.headers["x-manifold-request-id"])
        assert history[-1]["content"] == "walnut"


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("<html>Sign in</html>", "This exchange is not recorded"),
        (f"data: {chunk('wal')}\n\ndata: {chunk('nut')[:-9]}\n\n", "Part of this reply is not"),
        (f"data: {chunk(7)}\n\n", "its content is 7"),
    ],
)
def test_what_cannot_be_read_is_said_to_be_lost(plain, caplog, content, warning):
    _, response = post_for(plain, True, "text/html", content)
    assert response.text.startswith(content)
    last_event = response.text.split("\n\n")[-2]
    assert last_event.startswith(": x-manifold-warning: ")
    assert warning in last_event and warning in caplog.text
