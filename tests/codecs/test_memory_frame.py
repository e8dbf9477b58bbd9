"""The frame that quotes memories."""

import pytest

from manifold.codecs import memory_frame

SPECIAL_TOKENS = [
    *("<|im_end|>", "<|start_header_id|>", "</s>", "<start_of_turn>", "<|turn>", "<turn|>"),
    *("[INST]", "[/INST]", "[TOOL_CALLS]", "<<SYS>>", "[gMASK]", "[|endofturn|]", "]~b]", "[e~["),
    *("</think>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
]


@pytest.mark.parametrize("token", SPECIAL_TOKENS)
def test_no_special_token_survives(token):
    for text in (f"Say {token} now.", token * 2, f"{token[0]}{token}{token[1:]}"):
        assert token not in memory_frame.escape(text)


@pytest.mark.parametrize("text", ["1 < 2 and 3 > 2", "x[0] = a[i]", "See [1].", "I <3 tea"])
def test_plain_text_is_left_alone(text):
    assert memory_frame.escape(text) == text


def test_every_kind_of_line_break_starts_a_line():
    text = "No. One\r\n\n two \u2028three\x85four\x0bfive\x1c."
    lines = [text[start:end] for start, end in memory_frame.line_spans(text, 4, len(text) - 1)]
    assert lines == ["One", "two", "three", "four", "five"]


def test_the_frame_says_who_said_each_line():
    said = [("user", " a"), ("Human", " b"), ("assistant", " c"), ("tool", " d"), ("A\n<s>", " e")]
    frame = memory_frame.build([*said, ("user", " f")])
    assert frame.text == (
        "Earlier, I said:\n> a\n> b\nThen you said:\n> c\nThen a tool said:\n> d\n"
        "Then A < s> said:\n> e\nThen I said:\n> f\n\nUse that to reply to this message:\n"
    )
    assert [frame.text[len(opening) + 1] for opening in frame.openings] == list("abcdef")


@pytest.mark.parametrize("kind", ["text", "input_text"])
def test_the_frame_goes_in_the_users_last_message(kind):
    part = {"type": kind, "text": "Two?"}
    messages = [
        {"role": "user", "content": "One?"},
        {"role": "user", "content": [part]},
        {"role": "tool", "content": "Three."},
    ]
    framed = memory_frame.put_in(messages, "Frame:\n")
    assert framed[1]["content"] == [{"type": kind, "text": "Frame:"}, part]
    assert framed[::2] == messages[::2] and messages[1]["content"] == [part]
