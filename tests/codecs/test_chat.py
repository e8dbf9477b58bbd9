"""Messages as text, text as messages again, and replies put together from their chunks."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from manifold.codecs import chat
from manifold.codecs.replies import ReplyAccumulator

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
WEATHER = '[tool call c1: weather({"city": "Zürich", "days": 2})]'
ARGUMENTS = {"days": 2, "city": "Zürich"}
USE = {"type": "tool_use", "id": "c1", "name": "weather", "input": ARGUMENTS}
FOUND = {"type": "tool_result", "tool_use_id": "c1", "content": "Sun"}
INVOKED = {"toolCallId": "c1", "toolName": "weather", "args": ARGUMENTS, "result": "Sun"}


def one(message):
    (parsed,) = chat.parse_messages([message])
    return parsed


def said(role, content=None, **fields):
    return {"role": role, "content": content, **fields}


def call(arguments, call_id="c1", name="weather"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    ("message", "text"),
    [
        (said("user", [{"type": "text", "value": "Walnut."}]), "Walnut."),
        (said("user", [{"type": "text", "text": {"value": "Walnut."}}]), "Walnut."),
        (said("user", [{"type": "text", "text": "Rex"}, {"text": "Lisbon"}]), "Rex\nLisbon"),
        (said("user", ["My ", "dog"]), "My dog"),
        (said("user", [{"type": "novel", "id": "x", "body": "Walnut."}]), "Walnut."),
        (said("user", [{"type": "poll", "a": ["é"], "b": 2}]), '[poll {"a": ["é"], "b": 2}]'),
        (
            said("user", [{"type": "document", "source": {"type": "text", "data": "Walnut."}}]),
            "Walnut.",
        ),
        (said("user", r'{"a": "\n"} <think>x</think>'), r'{"a": "\n"} <think>x</think>'),
        (said("assistant", refusal="I cannot."), "I cannot."),
        (said("assistant", [{"type": "refusal", "refusal": "I cannot."}]), "I cannot."),
        (said("assistant", audio={"id": "a", "data": "AAAA", "transcript": "Hi."}), "Hi."),
        (said("assistant", function_call={"name": "f", "arguments": ""}), "[tool call: f({})]"),
        ({"from": "human", "value": [{"type": "text", "value": "Walnut."}]}, "Walnut."),
        ({"role": "model", "parts": [{"text": "Walnut."}]}, "Walnut."),
        ({"type": "human", "data": {"content": "Walnut."}}, "Walnut."),
        ({"type": "constructor", "id": ["AIMessage"], "kwargs": {"content": "Hi."}}, "Hi."),
        ({"from": "observation", "value": r'{"a": "\u00e9"}'}, '{"a": "é"}'),
        (said("user", "Hi.", name="Alice"), "[from: Alice]\nHi."),
        ({"parts": [{"text": "Walnut."}]}, "Walnut."),
        (said("assistant", [{"type": "step-start"}, "Hi."]), "Hi."),
        (said("assistant", ["Before. ", USE, "After."]), f"Before.\n{WEATHER}\nAfter."),
        (said("user", [FOUND, "Thanks."]), "Thanks.\n[tool result c1]\nSun"),
        (
            said("assistant", [{"text": "It is", "citations": [{"cited_text": "Hot."}]}, " hot."]),
            "It is hot.\n[cited: Hot.]",
        ),
        (said("tool", [{"url": "a.org", "encrypted_content": "Eq"}]), '[{"url": "a.org"}]'),
        (said("tool", [{"type": "cat", "id": 7}]), '[{"type": "cat", "id": 7}]'),
        (said("tool", r'{"a": "one\nLis'), '{"a": "one\nLis'),
        (said("tool", r'print("a\n")'), r'print("a\n")'),
        (said("tool", {"body": json.dumps({"a": "é\nb"})}), '{"body": "{\\"a\\": \\"é\nb\\"}"}'),
    ],
)
def test_words_are_kept_wherever_they_are(message, text):
    assert one(message).text == text


@pytest.mark.parametrize(
    "message",
    [
        said("assistant", tool_calls=[call(json.dumps(ARGUMENTS))], refusal=None, audio=None),
        said("assistant", "\n\n", tool_calls=[call('{"city":"Zürich",\n"days":2.0}')]),
        said("assistant", "<think>Hm.</think>\n", tool_calls=[call(ARGUMENTS)]),
        said(
            "assistant", [{"type": "tool_use", "id": "c1", "name": "weather", "input": ARGUMENTS}]
        ),
        said(
            "assistant",
            [{"type": "tool-call", "toolCallId": "c1", "toolName": "weather", "input": ARGUMENTS}],
        ),
        said(
            "assistant", [{"toolUse": {"toolUseId": "c1", "name": "weather", "input": ARGUMENTS}}]
        ),
        {
            "role": "model",
            "parts": [{"functionCall": {"id": "c1", "name": "weather", "args": ARGUMENTS}}],
        },
        {
            "type": "ai",
            "content": [{"type": "tool_use", "id": "c1", "name": "weather", "input": ARGUMENTS}],
            "tool_calls": [{"id": "c1", "name": "weather", "args": ARGUMENTS}],
        },
        {"type": "function_call", "id": "fc_9", "call_id": "c1", **call(ARGUMENTS)["function"]},
    ],
)
def test_a_call_has_one_text_in_every_dialect(message):
    assert one(message).text == WEATHER


@pytest.mark.parametrize(
    "message",
    [
        said("tool", {"sky": "grün"}, tool_call_id="c1"),
        said("tool", json.dumps({"sky": "grün"}), tool_call_id="c1", name="weather"),
        said("tool", [{"type": "text", "text": json.dumps({"sky": "grün"})}], tool_call_id="c1"),
        said("user", [{"type": "tool_result", "tool_use_id": "c1", "content": '{"sky": "grün"}'}]),
        {
            "role": "user",
            "parts": [{"functionResponse": {"name": "c1", "response": {"sky": "grün"}}}],
        },
        {"type": "function_call_output", "call_id": "c1", "output": '{"sky": "grün"}'},
    ],
)
def test_a_result_has_one_text_in_every_dialect(message):
    assert one(message).text == '[tool result c1]\n{"sky": "grün"}'


@pytest.mark.parametrize(
    "message",
    [
        said("assistant", "Yes.", reasoning="Hm.", reasoning_content="Hm."),
        said("assistant", "Yes.", thinking="Hm."),
        said("assistant", "Yes.", tool_plan="Hm."),
        said("assistant", "Yes.", reasoning="Hm.", reasoning_details=[{"text": "Hm."}]),
        said(
            "assistant", "Yes.", reasoning_details=[{"type": "reasoning.summary", "summary": "Hm."}]
        ),
        said("assistant", [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, "Yes."]),
        said("assistant", "<think>\nHm.\n</think>\n\nYes."),
        said("assistant", "Hm.\n</think>\n\nYes."),
        {"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "Yes."}]},
        {"type": "ai", "content": "Yes.", "additional_kwargs": {"reasoning_content": "Hm."}},
    ],
)
def test_reasoning_is_kept_beside_the_text(message):
    assert (one(message).text, one(message).reasoning) == ("Yes.", "Hm.")


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [USE | {"type": "server_tool_use"}, FOUND]},
        {"content": "", "toolInvocations": [INVOKED]},
        {"parts": [{"type": "tool-invocation", "toolInvocation": INVOKED}]},
        {"parts": [{"type": "dynamic-tool", **INVOKED}]},
        {
            "parts": [
                {"type": "tool-weather", "toolCallId": "c1", "input": ARGUMENTS, "output": "Sun"}
            ]
        },
    ],
)
def test_a_call_may_come_with_its_result(fields):
    message = one({"role": "assistant", **fields})
    assert (message.text, message.omitted) == (f"{WEATHER}\n[tool result c1]\nSun", ())
    assert chat.to_messages([("assistant", message.text)]) == [said("assistant", message.text)]


def test_names_and_words_around_a_call_are_read_back():
    sent = [said("user", "Hi.", name="Alice"), said("assistant", ["A.", USE, "B."], name="Bot")]
    asked, answer = chat.to_messages((m.speaker, m.text) for m in chat.parse_messages(sent))
    assert (asked, one(sent[0]).format1_text) == (sent[0], "Hi.")
    calls = [call('{"city": "Zürich", "days": 2}')]
    assert answer == said("assistant", "A.\nB.", name="Bot", tool_calls=calls)


def test_a_field_that_is_not_stored_is_named():
    message = said("assistant", "Hi.", aside="Walnut.", annotations=[{}], prefix=True, extra=None)
    (whole := ReplyAccumulator()).feed({"choices": [{"message": message}]})
    for read in (one(message), whole.choices[0].content(), streamed(message, message).content()):
        assert chat.omitted_warning(read.omitted).endswith("are not stored: 'aside'.")


@pytest.mark.parametrize(
    ("start", "rest", "split_off", "thought"),
    [
        ("<think>\nThe dam", "son is ripe\n</think>\n\nTeal.", None, "The damson is ripe"),
        ("<think>\nThe ", "plum</think>Teal.", None, "The plum"),
        ("<think>\nThe ", "Teal.", "plum", "The plum"),
        ("<think>\n", "Hm.</think>Teal.", None, "Hm."),
        ("<think>Hm.</think>", "Teal.", None, "Hm."),
    ],
)
def test_a_reply_goes_on_inside_a_prefilled_think_block(start, rest, split_off, thought):
    prefill = one(said("assistant", start))
    reply, reasoning = chat.split_reply(rest, split_off, prefill)
    assert (reply, (prefill.reasoning or "") + (reasoning or "")) == ("Teal.", thought)


@pytest.mark.parametrize(
    ("last", "reply", "expected"),
    [
        (said("assistant", "Sure.", partial=True), "Teal.", True),
        (said("assistant", "The colour is"), " teal.", True),
        (said("assistant", "{"), '"a": 1}', True),
        (said("assistant", "Hello."), " Anything else?", False),
        (said("assistant", "ok"), "Anything else?", False),
        (said("user", "The colour is", prefix=True), " teal.", False),
    ],
)
def test_a_prefill_is_flagged_or_reads_as_one_with_its_reply(last, reply, expected):
    assert chat.is_prefilled({"messages": [last]}, reply) == expected


def test_what_is_not_text_is_told_apart_and_counted():
    file = {"type": "file", "file": {"filename": "tax.pdf", "file_data": "AAAA"}}
    screenshot = {"type": "tool_result", "tool_use_id": "c", "content": [IMAGE]}
    message = one(said("user", [IMAGE, file, {"inlineData": {"data": "AAAA"}}, screenshot]))
    assert "tax.pdf" in message.text
    assert "AAAA" not in message.text
    assert "2 files, 2 images" in chat.omitted_warning(message.omitted)
    cached, other = IMAGE | {"cache_control": {}}, IMAGE | {"image_url": {"url": "other"}}
    plain, same, different = (one(said("user", [part])).text for part in (IMAGE, cached, other))
    assert plain == same != different


TRICKY = st.text('ab"\\\n\té{}[]()\0 ') | st.just(")]\n[tool call x: y({})]\n[tool result x]\n")
VALUES = st.dictionaries(TRICKY, TRICKY | st.integers() | st.lists(TRICKY, max_size=2), max_size=3)


@given(VALUES, VALUES, TRICKY.filter(lambda text: not text.strip().startswith(tuple('{["'))))
def test_tool_use_is_read_back_as_it_was_sent(arguments, result, plain):
    def parsed(messages):
        for message in messages:
            for each in message.get("tool_calls", []):
                yield (
                    each["id"],
                    each["function"]["name"],
                    json.loads(each["function"]["arguments"]),
                )
            is_json = message.get("tool_call_id") == "c2"
            content = json.loads(message["content"]) if is_json else message["content"]
            yield message["role"], message.get("tool_call_id"), content

    calls = [call(json.dumps(arguments)), call("{}", "c2", "time")]
    sent = [
        said("assistant", "Let me look.", tool_calls=calls),
        said("tool", json.dumps(result), tool_call_id="c2"),
        said("tool", plain, tool_call_id="c1"),
        said("user", "[tool result c1]\nNo call is open now."),
    ]
    turns = [(each.speaker, each.text) for each in chat.parse_messages(sent)]
    rebuilt = chat.to_messages([("reasoning", "Hm."), *turns])
    assert list(parsed(rebuilt)) == list(parsed(sent))
    assert [(each.speaker, each.text) for each in chat.parse_messages(rebuilt)] == turns


def delta(index=None, call_id=None, name=None, arguments=None):
    return {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}


def streamed(*deltas):
    reply = ReplyAccumulator()
    for each in deltas:
        reply.feed({"choices": [{"index": 0, "delta": each}]})
    return reply.choices[0]


@given(st.permutations([0] * 5 + [1] * 5), st.integers(1, 3))
def test_calls_are_assembled_as_the_official_client_does(order, per_chunk):
    pieces = [iter(["ther", '{"a"', ": {", '"b": 1}', "}"]), iter(["me", "{", "", '"é": 2', "}"])]
    parts = [delta(0, "c1", "wea"), delta(1, "c2", "ti")]
    for index in order:
        piece = next(pieces[index])
        parts.append(delta(index, name=piece) if piece.isalpha() else delta(index, arguments=piece))
    deltas = [{"role": "assistant", "content": "So."}]
    deltas += [{"tool_calls": parts[at : at + per_chunk]} for at in range(0, len(parts), per_chunk)]
    official = ChatCompletionStreamState()
    for each in deltas:
        head = {"id": "x", "created": 0, "model": "m", "object": "chat.completion.chunk"}
        official.handle_chunk(ChatCompletionChunk(**head, choices=[{"index": 0, "delta": each}]))
    sent_back = official.current_completion_snapshot.choices[0].message.model_dump()
    assert streamed(*deltas).text == one(sent_back).text
    assert 'c1: weather({"a": {"b": 1}})' in one(sent_back).text


A, B = ('{"x"', ": 1}"), ('{"x"', ": 2}")
ODD_SERVERS = {
    "no index": [(None, "a", "f", A[0]), (None, None, None, A[1]), (None, "b", "f", "".join(B))],
    "all at index 0": [(0, "a", "f", A[0]), (0, "", "", A[1]), (0, "b", "f", "".join(B))],
    "all repeated": [
        (0, "a", "f", A[0]),
        (0, "b", "f", B[0]),
        (0, "a", "f", A[1]),
        (0, "b", "f", B[1]),
    ],
    "a new id for each delta": [
        (0, "a", "f", A[0]),
        (0, "z", None, A[1]),
        (1, "b", "f", "".join(B)),
    ],
    "objects": [(0, "a", "f", {"x": 1}), (1, "b", "f", {"x": 2})],
    "cumulative": [(0, "a", "f", A[0]), (0, "a", "f", "".join(A)), (1, "b", "f", "".join(B))],
    "whole again": [
        (0, "a", "f", A[0]),
        (0, "a", "f", A[1]),
        (0, "a", "f", "".join(A)),
        (1, "b", "f", {"x": 2}),
    ],
    "opened empty": [(0, "a", "f", "{}"), (0, None, None, "".join(A)), (1, "b", "f", "".join(B))],
}


@pytest.mark.parametrize("parts", ODD_SERVERS.values(), ids=ODD_SERVERS)
def test_calls_are_assembled_from_odd_servers(parts):
    choice = streamed(*({"tool_calls": [delta(*part)]} for part in parts))
    assert choice.text == '[tool call a: f({"x": 1})]\n[tool call b: f({"x": 2})]'


def test_every_streamed_field_is_kept():
    thought = [{"type": "thinking", "thinking": [{"type": "text", "text": "H"}]}]
    assert streamed({"content": thought}, {"content": thought}).reasoning == "HH"
    both = [{"reasoning": c, "reasoning_details": [{"text": c}]} for c in "Hmm"]
    assert streamed(*both).reasoning == "Hmm"
    assert streamed(*({"content": half} for half in "\ud83d\ude00\ud83d")).text == r"😀\ud83d"
    assert streamed({"refusal": "N"}, {"refusal": "o."}).text == "No."
    assert streamed(*({"audio": {"transcript": c}} for c in "Hi")).text == "Hi"
    function = [{"function_call": {"name": "f"}}, *({"function_call": {"arguments": a}} for a in A)]
    assert streamed(*function).text == '[tool call: f({"x": 1})]'
    unnamed = [{"tool_calls": [delta(0, None, "f", "".join(each))]} for each in (A, B)]
    assert streamed(*unnamed).text == '[tool call: f({"x": 1})]\n[tool call: f({"x": 2})]'
