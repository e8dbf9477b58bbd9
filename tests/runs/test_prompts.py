"""The prompts that `capture` takes from tables and files, and tool use in `generate`'s history."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from manifold import InvalidInput
from manifold.codecs.prompt_tables import from_file, from_value
from tests.support.tiny_models import CHAT_TEMPLATE, save_tiny_model, tiny_engine, tiny_tokenizer

TEXTS = ["One, two.", "Café\nthree."]
TABLE = pa.table({"label": [0, 1], "Text": TEXTS})
LABELS = [{"label": 0}, {"label": 1}]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
TOOL_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}{{ m.tool_call_id }}]{{ m.content }}"
    "{% for c in m.tool_calls %}<{{ c.function.arguments.city }}>{% endfor %}{% endfor %}"
)


def parquet(table):
    pq.write_table(table, sink := io.BytesIO())
    return sink.getvalue()


def lines(records):
    return "\n".join(map(json.dumps, records)).encode()


FILES = {
    "a.csv": 'label,Text\n0,"One, two."\n\n1,"Café\nthree."\n'.encode(),
    "titled.csv": 'Our prompts\nlabel;Text\n0;One, two.\n1;"Café\nthree."\n;\n'.encode("utf-16"),
    "a.tsv": 'label\tText\n0\tOne, two.\n1\t"Café\nthree."'.encode(),
    "excel.txt": 'label\tText\r\n0\tOne, two.\r\n1\t"Café\nthree."\r\n'.encode("utf-16"),
    "commas.txt": 'label,Text\n0,"One, two."\n1,"Café\nthree."\n'.encode(),
    "a.jsonl": lines(TABLE.to_pylist()),
    "columns.json": json.dumps(TABLE.to_pydict()).encode(),
    "parquet": parquet(TABLE),
}


@pytest.mark.parametrize("name", FILES)
def test_a_files_text_column_is_read(name):
    assert from_file(FILES[name], name) == (TEXTS, LABELS)


def test_a_text_file_is_a_sheet_only_if_it_is_shaped_like_one():
    for prose in (["Hi, you.", "Bye, you."], ["One.", "Two\tthree.", "Four\tfive."], ["a\tb"]):
        assert from_file("\n".join(prose).encode(), "a.txt").prompts == prose
    with pytest.raises(InvalidInput, match="Which column"):
        from_file(b"id\treview\n1\tGood", "a.txt")
    assert from_file(b"review\nGood", "a.txt", "review").prompts == ["Good"]


def test_a_tables_text_column_is_read():
    for table in (TABLE, TABLE.to_reader(), TABLE.to_pydict(), iter(TABLE.to_pylist())):
        assert from_value(table) == (TEXTS, LABELS)
    assert from_value(TABLE["Text"]).prompts == from_value({"only": TEXTS}).prompts == TEXTS
    assert from_value({"q": "One.", "a": "Two."}, "a") == (["Two."], [{"q": "One."}])


def test_chats_are_read_in_every_form():
    sharegpt = [{"conversations": [{"from": "human", "value": text}]} for text in TEXTS]
    files = [json.dumps(CHATS).encode(), lines(CHATS), lines(sharegpt)]
    for data in [*files, parquet(pa.table({"messages": CHATS}))]:
        assert from_file(data, "chats").prompts == CHATS
    assert from_value(CHATS[0]).prompts == from_value({"messages": CHATS[0]}).prompts == CHATS[:1]


@pytest.mark.parametrize(
    ("content", "column", "cause"),
    [
        ("q,a\nx,y", None, "Which column .* 'q', 'a' with --text-column"),
        ("messages,text\nx,y", None, "Which column"),
        ("id,kind,body\n1,text,Hello", None, "Which column"),
        ("First prompt\ntext\nThird", None, "has no header"),
        ("q,a\nx,y", "b", "no column 'b'"),
        ("text,label\nx,1\n,2", None, "Row 3 has no prompt"),
    ],
)
def test_a_column_is_never_guessed(content, column, cause):
    with pytest.raises(InvalidInput, match=cause):
        from_file(content.encode(), "sheet.csv", column)


def test_capture_reads_a_path_and_takes_no_files_name_for_a_prompt(local, tmp_path):
    (file := tmp_path / "a.csv").write_bytes(FILES["a.csv"])
    runs = local.capture(engine := tiny_engine(), file)
    assert [local.turns(run.conversation)[0].text for run in runs] == TEXTS
    with pytest.raises(InvalidInput, match="Pass it as a Path"):
        local.capture(engine, str(file))


def test_capture_stores_the_column_and_labels_from_the_rest(local, cli, tmp_path):
    runs = local.capture(tiny_engine(), TABLE.rename_columns(["label", "q"]), text_column="q")
    assert [local.turns(run.conversation)[0].text for run in runs] == TEXTS
    assert [run.states[0].metadata["label"] for run in runs] == [0, 1]
    (file := tmp_path / "rows.jsonl").write_bytes(lines({"q": chat, "n": 1} for chat in CHATS))
    model = save_tiny_model(tmp_path / "org" / "tiny")
    output = cli("capture", "--file", file, "--text-column", "q", "--model", model)
    assert "from 2 prompts" in output
    assert len(local.select("metadata/n=1")) == 2


@pytest.mark.parametrize(
    ("template", "shown"), [(TOOL_TEMPLATE, "<Bern>[toolc1]Sun"), (CHAT_TEMPLATE, '"Bern"})]')]
)
def test_a_history_with_tool_use_reads_as_it_first_did(local, template, shown):
    engine = tiny_engine(tokenizer=(tokenizer := tiny_tokenizer(template)))
    call = {"id": "c1", "function": {"name": "f", "arguments": '{"city": "Bern"}'}}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Sun"},
    ]
    local.generate(engine, messages, conversation="c", max_tokens=1)
    local.generate(engine, "More", conversation="c", max_tokens=1)
    first, second = (tokenizer.decode(local.tokens("c", at).token_ids) for at in (2, 4))
    assert shown in first
    assert second.startswith(first)
