"""Scopes and resumed chats, as a client of the gateway meets them."""

import threading

import openai
import pytest
from fastapi.responses import JSONResponse

from tests.api.gateway.support import assistant, fresh, scripted_gateway, user
from tests.api.gateway.test_replies import CALL, message, respond
from tests.support import until, write_deposit

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with scripted_gateway(tmp_path_factory.mktemp("gateway")) as gateway:
        yield gateway


def heard(gateway, field="messages"):
    return gateway.engine.received[-1]["body"][field]


def scope_of(gateway, state):
    return gateway.store.storage.conversations.get(state.conversation).scope


def answer(gateway, header, ref, **headers):
    """What a client learns by naming a ref, with the ref itself taken out."""
    try:
        said = gateway.send(fresh(), **{header: ref}, **headers).headers["x-manifold-warning"]
    except openai.APIStatusError as error:
        said = f"{error.status_code} {error.body}"
    return said.replace(ref, "REF")


def test_the_scope_is_the_header_or_else_the_user(gateway):
    for body, headers, expected in [
        ({"user": "ana", "safety_identifier": "hash"}, {}, "ana"),
        ({"user": "", "safety_identifier": "hash"}, {}, "hash"),
        ({"user": 7}, {}, "7"),
        ({"user": ["x"]}, {"scope": "caf%C3%A9"}, "café"),
        ({"user": None}, {}, None),
    ]:
        state = gateway.state(gateway.send(fresh(), options=body, **headers).parse().id)
        assert scope_of(gateway, state) == expected
    assert "no scope" in gateway.send(fresh(), options={"user": ""}).headers["x-manifold-warning"]
    count = len(gateway.engine.received)
    refused = [({"user": bad}, {}) for bad in (["x"], True, " ", "x" * 1025)]
    for body, headers in [*refused, ({"user": ""}, {"recall": "auto"}), ({}, {"scope": ""})]:
        with pytest.raises(openai.UnprocessableEntityError):
            gateway.send(fresh(), options=body, **headers)
    assert len(gateway.engine.received) == count


def test_another_scopes_state_is_answered_like_none(gateway):
    theirs = gateway.ask(fresh(), scope="ana")
    for caller in ({"scope": "bo"}, {}):
        for header in ("mount", "resume", "parent"):
            got = answer(gateway, header, theirs.id, **caller)
            assert got == answer(gateway, header, "f" * 32, **caller)
    assert gateway.parents(gateway.ask(fresh(), scope="ana", mount=theirs.id)) == {
        theirs.id: "mount"
    }


def test_two_users_give_one_name_at_once(gateway):
    sent = {scope: gateway.send(fresh(), scope=scope, name="my notes") for scope in ("ana", "bo")}
    for scope, response in sent.items():
        assert "x-manifold-warning" not in response.headers
        mounted = gateway.send(fresh(), scope=scope, mount="my notes").headers["x-manifold-mounted"]
        assert mounted == gateway.state(response.parse().id).id


def test_a_request_id_that_two_users_chose_means_each_ones_own(gateway):
    chosen = fresh()
    for scope, suffix in (("ana", "0000000a"), ("bo", "0000000b")):
        body = {"request_id": chosen, "script": {"say": scope, "late": True}}
        reply = gateway.client.chat.completions.create(
            model="m", messages=[user("Who?")], user=scope, extra_body=body
        )
        write_deposit(
            gateway.engine.captures,
            reply.id,
            file_name=f"{reply.id}-{suffix}.safetensors",
            request_id=f"{reply.id}-{suffix}",
        )
    gateway.wait_until_recorded()
    for scope in ("ana", "bo"):
        gateway.send("And?", scope=scope, resume=reply.id)
        assert heard(gateway) == [user("Who?"), assistant(scope), user("And?")]


def test_a_deposit_that_is_ingested_early_is_not_open_to_others(gateway):
    engine, count = gateway.engine, len(gateway.engine.received)
    engine.release.clear()
    running = threading.Thread(target=lambda: gateway.send(fresh(), {"hold": True}, scope="ana"))
    running.start()
    until(lambda: len(engine.received) > count)
    reply_id = engine.received[-1]["id"]
    until(lambda: list(engine.captures.glob(f"*{reply_id}*")))
    (state,) = gateway.store.ingest(list(engine.captures.glob(f"*{reply_id}*"))).added
    threading.Timer(0.3, engine.release.set).start()
    with pytest.raises(openai.NotFoundError):
        gateway.send(fresh(), mount=state)
    running.join()


def test_another_scopes_response_does_not_reach_the_engine(gateway):
    first, root = respond(gateway, fresh(), [message("Yes.")], user="ana")
    for caller in ({"user": "bo"}, {}):
        _, state = respond(
            gateway, "And?", [message("No.")], previous_response_id=first.id, **caller
        )
        assert heard(gateway, "previous_response_id") != first.id
        assert (gateway.parents(state), state.ancestry) == ({}, "unknown")
    _, child = respond(gateway, "And?", [message("No.")], previous_response_id=first.id, user="ana")
    assert gateway.parents(child) == {root.id: "turn"}


@pytest.mark.parametrize("style", ["header again", "no header", "whole history"])
def test_a_resumed_chat_goes_on_in_its_branch(gateway, style):
    scope, system = {"scope": fresh()}, {"role": "system", "content": "Be kind."}
    earlier = [system, user("A"), assistant("1")]
    root = gateway.send(earlier[:2], {"say": "1"}, **scope).parse().id
    own, replies = list(earlier) if style == "whole history" else [], []
    for number, text in enumerate("BCD"):  # With no pause for the recorder.
        headers = {} if number and style == "no header" else {"resume": root}
        own.append(user(text))
        response = gateway.send(own, {"say": text.lower()}, **scope, **headers)
        assert heard(gateway) == (own if style == "whole history" else earlier + own)
        assert "x-manifold-warning" not in response.headers
        own.append(assistant(text.lower()))
        replies.append(response.parse().id)
    states = [gateway.state(each) for each in (root, *replies)]
    assert [gateway.parents(each) for each in states[1:]] == [{s.id: "turn"} for s in states[:-1]]
    assert [text for _, text in gateway.said(states[0])] == ["Be kind.", "A", "1"]
    assert [text for _, text in gateway.said(states[-1])] == list("BbCcDd")
    assert gateway.store.history(replies[-1]) == earlier + own[-6:]


def test_a_chat_that_only_begins_like_a_resumed_one_gets_no_history(gateway):
    scope = {"scope": fresh()}
    root = gateway.ask("A", **scope)
    gateway.ask("Hi.", resume=root.id, **scope)
    later = [user("Hi."), assistant("Yes."), user("More.")]
    gateway.send(later, scope="another")
    assert heard(gateway) == later
    gateway.send("Hi.", **scope)
    assert "Repeat X-Manifold-Resume" in gateway.send(later, **scope).headers["x-manifold-warning"]
    assert heard(gateway) == later


def test_recall_keeps_to_the_scope_and_the_branch(gateway):
    def recalled(**headers):
        response = gateway.send("What is my PIN?", recall="auto", mode="add", **headers)
        return response.headers.get("x-manifold-mounted")

    scope = {"scope": fresh()}
    root = gateway.ask("Good morning.", **scope)
    told = gateway.ask([user("Good morning."), assistant("Yes."), user("My PIN is 4711.")], **scope)
    assert recalled(scope=fresh()) is recalled() is recalled(resume=root.id, **scope) is None
    assert recalled(**scope) == told.id


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_response_resumes_a_history_with_tool_calls(gateway):
    _, root = respond(gateway, question := fresh(), [CALL], instructions="Old.")
    result = {"type": "function_call_output", "call_id": "c1", "output": "Sunny."}
    options = {"instructions": "New.", "extra_headers": {"X-Manifold-Resume": root.id}}
    second, child = respond(gateway, [result], [message("Done.")], **options)
    call = {"type": "function_call", "call_id": "c1", "name": "f", "arguments": '{"a": 1}'}
    assert heard(gateway, "input") == [user(question), call, result]
    _, last = respond(gateway, "On.", [message("No.")], previous_response_id=second.id, **options)
    assert heard(gateway, "input") == "On."
    assert (gateway.parents(child), gateway.parents(last)) == (
        {root.id: "turn"},
        {child.id: "turn"},
    )
    with pytest.raises(openai.UnprocessableEntityError):
        gateway.client.completions.create(
            model="m", prompt="A", extra_headers=options["extra_headers"]
        )


def test_a_stored_response_is_shown_and_deleted_only_in_its_scope(plain):
    async def keeping(scope, receive, send):
        is_known = reply.id in scope["path"]
        answer = JSONResponse({"id": scope["path"].split("/")[3]}, 200 if is_known else 404)
        await answer(scope, receive, send)

    script = {"script": {"send": {"id": "{id}", "status": "completed", "output": []}}}
    reply = plain.client.responses.create(model="m", input=fresh(), user="ana", extra_body=script)
    plain.address.app = keeping
    for method, rest in [("GET", ""), ("GET", "/input_items"), ("POST", "/cancel"), ("DELETE", "")]:
        for caller, status in [("ana", 200), ("bo", 404), (None, 404)]:
            headers = {"X-Manifold-Scope": caller} if caller else {}
            url = f"{plain.url}/v1/responses/{reply.id}{rest}"
            response = plain.http.request(method, url, headers=headers)
            assert (response.status_code, response.json()) == (status, {"id": reply.id})
