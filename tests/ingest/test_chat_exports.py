"""Conversations with tool use and reasoning, lists of message lists, and ChatGPT's export."""

import json

import pytest

from tests.support import write_transcript

IMAGE = {"type": "image_url", "image_url": {"url": "cat.png"}}
LOOKUP = {"type": "tool_use", "id": "c1", "name": "lookup", "input": {"city": "Zürich"}}
FOUND = {"type": "tool_result", "tool_use_id": "c1", "content": json.dumps({"a": "The\nwalnut"})}
BLOCKS = [
    {"role": "user", "content": [{"type": "text", "text": t} for t in ("Rex", "Lisbon")] + [IMAGE]},
    {"role": "assistant", "content": [LOOKUP], "reasoning_content": "Perhaps marzipan."},
    {"role": "user", "content": [FOUND]},
    {"role": "assistant", "content": "<think>Surely nougat.</think>Done."},
]
# What commit 763ad1d stored of them, and under which name.
FORMAT_1_NAME = "chat-df442677dc01d3a8"
FORMAT_1_TEXTS = [
    "RexLisbon[image_url e43a1a238a806a41]",
    "[tool_use a296a114fcf6b186]",
    "[tool_result 8299245ac67e86ad]",
    "<think>Surely nougat.</think>Done.",
]


def ingest(store, inbox, records, **options):
    (inbox / "file.json").write_text(json.dumps(records))
    report = store.ingest(inbox / "file.json", **options)
    assert not report.failed
    return report


def said(store, name):
    return [(turn.speaker, turn.text) for turn in store.turns(name)]


def store_as_format_1(store, inbox, name):
    turns = zip(BLOCKS, FORMAT_1_TEXTS, strict=True)
    lines = [{"conversation": name, "speaker": m["role"], "text": text} for m, text in turns]
    assert store.ingest(write_transcript(inbox / "old.jsonl", lines)).turns == 4


def test_every_word_is_found_and_the_image_is_counted(store, inbox):
    report = ingest(store, inbox, [{"id": "a", "messages": BLOCKS}])
    assert (report.turns, report.omitted_parts, report.skipped) == (6, 1, [])
    assert "1 image" in report.warnings[0].reason
    words = {"Rex": 1, "Lisbon": 1, "marzipan": 2, "Zürich": 3, "walnut": 4, "nougat": 5}
    assert {word: store.search_text(word)[0].turn.position for word in words} == words


def test_a_line_may_hold_parts_calls_and_reasoning(local, inbox):
    ingest(local, inbox, [{"id": "whole", "messages": BLOCKS}])
    ingest(local, inbox, [message | {"conversation": "lines"} for message in BLOCKS])
    assert said(local, "lines") == said(local, "whole")


@pytest.mark.parametrize("name", ["a", None])
def test_what_format_1_stored_is_not_stored_again(local, inbox, name):
    store_as_format_1(local, inbox, f"p/{name or FORMAT_1_NAME}")
    report = ingest(local, inbox, [{"id": name, "messages": BLOCKS}], conversation_prefix="p/")
    assert (report.turns, [notice.code for notice in report.warnings]) == (0, ["outdated"])


def test_what_format_1_stored_grows_by_the_new_turns(local, inbox):
    store_as_format_1(local, inbox, "a")
    for added in (6, 0):
        assert ingest(local, inbox, [{"id": "a", "messages": BLOCKS * 2}]).turns == added
    assert [text for _, text in said(local, "a")[:4]] == FORMAT_1_TEXTS
    assert said(local, "a")[-2:] == [("reasoning", "Surely nougat."), ("assistant", "Done.")]


def test_what_was_erased_as_format_1_held_it_stays_out(local, inbox):
    store_as_format_1(local, inbox, FORMAT_1_NAME)
    local.erase_conversation(FORMAT_1_NAME)
    for name in (None, "copy"):
        ingest(local, inbox, [{"id": name, "messages": BLOCKS}])
    assert not local.search_text("Rex marzipan Zürich walnut nougat")


@pytest.mark.parametrize("keys", [("role", "content"), ("from", "value")])
@pytest.mark.parametrize("form", ["array", "lines", "indented"])
def test_a_list_of_message_lists(local, inbox, form, keys):
    chats = [[dict(zip(keys, ("user", text), strict=True))] for text in ("Walnut.", "Nougat.")]
    lines = [json.dumps(chat, indent=2 if form == "indented" else None) for chat in chats]
    (inbox / "chats").write_text(json.dumps(chats) if form == "array" else "\n".join(lines))
    assert local.ingest(inbox).turns == 2
    assert len({hit.turn.conversation for hit in local.search_text("walnut nougat")}) == 2


def node(parent, role, time, content, **fields):
    content = {"content_type": "text", "parts": [content]} if isinstance(content, str) else content
    message = {"author": {"role": role}, "create_time": time, "content": content, **fields}
    return {"parent": parent, "message": message}


def export(title="Trip", shown="answer", **later):
    photo = {"content_type": "image_asset_pointer", "asset_pointer": "file-service://1", "width": 9}
    thoughts = [{"summary": "Maps", "content": "Go west.", "finished": True}]
    mapping = {
        "redo": node("ask", "assistant", 9.5, "Porto."),
        "root": {"parent": None, "message": None},
        "hidden": node("root", "system", None, ""),
        "ask": node(
            "hidden", "user", 1, {"content_type": "multimodal_text", "parts": [photo, "Where?"]}
        ),
        "think": node("ask", "assistant", 2, {"content_type": "thoughts", "thoughts": thoughts}),
        "recap": node(
            "think", "assistant", 3, {"content_type": "reasoning_recap", "content": "2s"}
        ),
        "code": node(
            "recap",
            "assistant",
            4,
            {"content_type": "code", "language": "py", "text": "1+1"},
            recipient="python",
        ),
        "ran": node("code", "tool", 5, {"content_type": "execution_output", "text": "2"}),
        "answer": node("ran", "assistant", 6, "Lisbon."),
    }
    fields = {"id": "c", "title": title, "create_time": 0, "current_node": shown}
    return [fields | {"mapping": mapping | later}]


def test_chatgpts_export_is_read_with_its_branches(store, inbox):
    report = ingest(store, inbox, export())
    assert (report.turns, report.omitted_parts, report.skipped) == (7, 1, [])
    title, question, *rest = said(store, "c")
    assert (title, question[1].split("\n")[-1]) == (("title", "Trip"), "Where?")
    assert rest == [
        ("reasoning", "Maps\nGo west."),
        ("assistant", "[tool call: python(1+1)]"),
        ("tool", "2"),
        ("assistant", "Lisbon."),
    ]
    (branch,) = store.turns("c~redo")
    assert (branch.text, branch.parent, branch.time) == (
        "Porto.",
        "c#2",
        "1970-01-01T00:00:09+00:00",
    )


def test_a_later_export_adds_only_what_is_new(local, inbox):
    ingest(local, inbox, export(), conversation_prefix="p/")
    later = export(
        "Renamed",
        "more",
        more=node("redo", "user", 20, "Why?"),
        other=node("redo", "user", 21, "How?"),
        edited=node("hidden", "user", 22, "When?"),
    )
    for added in (3, 0):
        assert ingest(local, inbox, later, conversation_prefix="p/").turns == added
    assert said(local, "p/c~redo") == [("assistant", "Porto."), ("user", "Why?")]
    parents = [local.turns(f"p/c~{name}")[0].parent for name in ("other", "edited")]
    assert parents == ["p/c~redo#1", "p/c#1"]
    assert not local.storage.turns.unresolved_branches()


@pytest.mark.parametrize("shown", ["redo", None])
def test_the_line_that_was_shown_last_is_the_conversation(local, inbox, shown):
    ingest(local, inbox, export(shown=shown))
    assert (said(local, "c")[-1][1], said(local, "c~think")[-1][1]) == ("Porto.", "Lisbon.")


def test_chatgpts_widgets_leave_the_words_that_they_show(local, inbox):
    marked = '<entity|["city","Braga",0]> is nice <cite|turn0search1|turn0news2>.'
    marked += "<navlist|Maps|turn0news1>"
    text = marked.translate(str.maketrans("<>|", "\ue200\ue201\ue202"))
    ingest(local, inbox, export(redo=node("ask", "assistant", 9, text)))
    assert said(local, "c~redo") == [("assistant", "Braga is nice. Maps")]


BRANCHED = export(
    more=node("redo", "user", 21, "Why the walnut?"), other=node("redo", "user", 20, "Nougat?")
)


@pytest.mark.parametrize("is_forgotten", [False, True])
def test_erasing_or_forgetting_an_exported_conversation_takes_its_branches(
    local, inbox, is_forgotten
):
    ingest(local, inbox, [*BRANCHED, {"id": "c~mine", "messages": BLOCKS[:1]}])
    if is_forgotten:
        assert local.forget("c") == 9
        assert local.storage.turns.conversations() == ["c~mine"]
    erasure = local.erase_conversation("c")
    assert erasure.turns == 9
    assert any("c~redo, c~other" in note for note in erasure.notes)
    ingest(local, inbox, BRANCHED)
    assert not local.search_text("Porto walnut nougat Trip")
    assert local.search_text("Rex")


def test_erasing_a_branch_takes_only_what_goes_on_from_it(local, inbox):
    ingest(local, inbox, BRANCHED)
    assert local.erase_conversation("c~redo").turns == 3
    assert said(local, "c")[-1] == ("assistant", "Lisbon.")


def test_a_speakers_name_is_found_and_format_1_lacks_nothing_else(local, inbox):
    messages = [{"role": "user", "name": "Alice", "content": "Tea."}]
    assert ingest(local, inbox, [{"id": "new", "messages": messages}]).skipped == []
    assert [hit.turn.id for hit in local.search_text("Alice")] == ["new#1"]
    ingest(local, inbox, [{"conversation": "old", "speaker": "user", "text": "Tea."}])
    assert ingest(local, inbox, [{"id": "old", "messages": messages}]).turns == 0
