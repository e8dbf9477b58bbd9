"""Transcripts as OpenAI's `messages` and as ShareGPT."""

import json

import pytest

from manifold import InvalidInput
from manifold.codecs import transcript
from tests.support.array_files import DIALOGUES, MESSAGES, SHAREGPT


def decoded(*records):
    turns = transcript.decode("\n".join(map(json.dumps, records)).encode())
    return [(turn.conversation, turn.speaker, turn.text) for turn in turns]


@pytest.mark.parametrize("data", DIALOGUES)
def test_each_form_is_ingested_once_under_any_file_name(store, inbox, data):
    (inbox / "one").write_bytes(data)
    assert store.ingest(inbox).turns == 2
    (inbox / "one").rename(inbox / "two")
    assert [notice.code for notice in store.ingest(inbox).skipped] == ["present"]


def test_a_conversation_without_an_id_is_named_for_its_content():
    found = decoded({"messages": MESSAGES}, {"messages": MESSAGES[:1]}, {"messages": MESSAGES})
    assert [text for *_, text in found] == ["Hi.", "Hello.", "Hi."]
    assert found[0][0] == found[1][0] != found[2][0]
    assert decoded(MESSAGES) == found[:2]
    assert decoded([MESSAGES[0] | {"role": " User"}])[0][0] == found[2][0]


def test_parts_tool_calls_and_a_system_prompt():
    call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hi."}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    assert decoded({"id": 7, "system": "Be brief.", "messages": messages}) == [
        ("7", "system", "Be brief."),
        ("7", "user", "Hi."),
        ("7", "assistant", "[tool call c: f({})]"),
    ]


def test_what_cannot_be_placed_is_refused():
    with pytest.raises(InvalidInput, match=r"Line 2: Another conversation is called 'a'"):
        decoded({"id": "a", "conversations": SHAREGPT}, {"id": "a", "conversations": SHAREGPT[:1]})
    with pytest.raises(InvalidInput, match="Line 1: Message 2"):
        decoded({"conversations": [SHAREGPT[0], {"from": "gpt"}]})
