"""The Responses API, echoed prompts, and replies whose words are not in `content`."""

import pytest

from tests.api.gateway.support import assistant, fresh, scripted_gateway, user

THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]}
CALL = {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "f", "arguments": '{"a":1}'}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with scripted_gateway(tmp_path_factory.mktemp("gateway")) as gateway:
        yield gateway


def message(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": "msg_1", "role": "assistant", "content": content}


def respond(gateway, given, output, *, stream=False, is_cut=False, **options):
    """The response as the official client reads it, and its State."""
    whole = {"id": "{id}", "status": "completed", "output": output, "usage": {"output_tokens": 1}}
    events = [
        {"type": "response.created", "response": {"id": "{id}", "status": "in_progress"}},
        *({"type": "response.output_text.delta", "delta": letter} for letter in "Ye"),
        {"type": "response.completed", "response": whole},
    ][: 3 if is_cut else 4]
    script = {"script": {"send": events if stream else whole}}
    got = gateway.client.responses.create(
        model="m", input=given, stream=stream, extra_body=script, **options
    )
    if stream:
        got = list(got)
        assert [event.type for event in got] == [event["type"] for event in events]
        got = got[0 if is_cut else -1].response
    return got, gateway.state(got.id)


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_an_exchange_like_any_other(gateway, stream):
    question, options = fresh(), {"instructions": "Be brief.", "stream": stream}
    first, root = respond(gateway, question, [THOUGHT, message("Yes."), CALL], **options)
    result = {"type": "function_call_output", "call_id": "c1", "output": "Sunny."}
    history = [user(question), *first.output, result]
    _, child = respond(gateway, history, [message("Done.")], max_output_tokens=9, **options)
    assert (root.ancestry, gateway.parents(child)) == ("root", {root.id: "turn"})
    assert gateway.said(root) == [
        ("system", "Be brief."),
        ("user", question),
        ("reasoning", "Hm."),
        ("assistant", 'Yes.\n[tool call c1: f({"a": 1})]'),
        ("tool", "[tool result c1]\nSunny."),
        ("assistant", "Done."),
    ]
    last = gateway.store.turns(root.conversation)[-1]
    assert (last.finish_reason, last.sampling.max_tokens) == ("stop", 9)


def test_a_response_takes_a_mount_and_a_name(gateway):
    source, name = gateway.ask(fresh()), fresh()
    headers = {"X-Manifold-Mount": source.id, "X-Manifold-Name": name}
    _, state = respond(gateway, fresh(), [message("Yes.")], stream=True, extra_headers=headers)
    assert (state.name, gateway.parents(state)) == (name, {source.id: "mount"})


def test_a_response_that_is_cut_keeps_what_came(gateway):
    _, state = respond(gateway, fresh(), [], stream=True, is_cut=True)
    reply = gateway.store.turns(state.conversation)[-1]
    assert (reply.text, reply.finish_reason) == ("Ye", None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("prompt", ["The sky", [5, 6]])
def test_an_echoed_prompt_is_not_the_reply(gateway, prompt, stream):
    choices = [
        {"text": "The sky", "logprobs": {"text_offset": [0, 3]}},
        {"text": " is", "logprobs": {"text_offset": [7]}, "finish_reason": "length"},
    ]
    whole = {"text": "The sky is", "logprobs": {"text_offset": [0, 3, 7]}}
    chunks = [{"id": "{id}", "choices": [each]} for each in (choices if stream else [whole])]
    script = {"script": {"send": chunks if stream else chunks[0]}}
    got = gateway.client.completions.create(
        model="m", prompt=prompt, echo=True, stream=stream, extra_body=script
    )
    got = list(got) if stream else [got]
    assert "".join(each.choices[0].text for each in got) == "The sky is"
    assert "return_token_ids" not in gateway.engine.received[-1]["body"]
    assert gateway.said(gateway.state(got[0].id))[-1] == ("assistant", " is")


def test_an_echoed_prefill_is_stored_once(gateway):
    body = {"echo": True, "continue_final_message": True, "script": {"say": "It is teal."}}
    reply = gateway.client.chat.completions.create(
        model="m", messages=[user(fresh()), assistant("It is")], extra_body=body
    )
    assert "".join(text for _, text in gateway.said(gateway.state(reply.id))[1:]) == "It is teal."


@pytest.mark.parametrize("sent_back", ["Yes.", "<think>Hm.</think>\n\nYes."])
def test_a_think_block_may_be_sent_back_or_not(gateway, sent_back):
    root = gateway.ask(question := fresh(), "<think>Hm.</think>\n\nYes.")
    assert gateway.said(root)[1:] == [("reasoning", "Hm."), ("assistant", "Yes.")]
    child = gateway.ask([user(question), assistant(sent_back), user("More.")])
    assert gateway.parents(child) == {root.id: "turn"}


def test_a_refusal_is_kept_and_an_image_is_counted(gateway):
    image = {"type": "image_url", "image_url": {"url": fresh()}}
    choice = {"message": assistant(None) | {"refusal": "I cannot."}, "finish_reason": "stop"}
    response = gateway.send([user([image])], {"send": {"id": "{id}", "choices": [choice]}})
    assert "1 image" in response.headers["x-manifold-warning"]
    assert gateway.said(gateway.state(response.parse().id))[-1] == ("assistant", "I cannot.")
    streamed = gateway.send([user([image, image])], options={"stream": True})
    assert "2 images" in streamed.headers["x-manifold-warning"]
    assert list(streamed.parse())


def test_a_previous_response_is_continued(gateway):
    first, root = respond(gateway, question := fresh(), [message("Yes.")])
    _, child = respond(gateway, "More.", [message("No.")], previous_response_id=first.id)
    assert gateway.parents(child) == {root.id: "turn"}
    assert [text for _, text in gateway.said(child)] == [question, "Yes.", "More.", "No."]
    _, orphan = respond(gateway, fresh(), [message("No.")], previous_response_id="resp_unseen")
    assert orphan.ancestry != "root"


def test_a_prefill_may_open_the_reasoning(gateway):
    opening = assistant("<think>\n") | {"partial": True}
    root = gateway.ask([user(fresh()), opening], "hm</think>Teal.")
    assert root.ancestry == "root"
    assert gateway.said(root)[1:] == [("reasoning", "hm"), ("assistant", "Teal.")]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_suffix_is_kept_and_an_echoed_first_token_is_not(gateway):
    script = {"script": {"send": {"id": "{id}", "choices": [{"text": "<s> The key is here"}]}}}
    reply = gateway.client.completions.create(
        model="m", prompt="The key is", suffix="return quince", echo=True, extra_body=script
    )
    texts = [text for _, text in gateway.said(gateway.state(reply.id))]
    assert texts == ["The key is", "return quince", " here"]


def test_a_history_that_the_engine_holds_is_warned_of(gateway):
    script = {"script": {"send": {"id": "{id}", "status": "completed", "output": []}}}
    response = gateway.client.responses.with_raw_response.create(
        model="m", input=fresh(), conversation="conv_1", extra_body=script
    )
    assert "`conversation`" in response.headers["x-manifold-warning"]
