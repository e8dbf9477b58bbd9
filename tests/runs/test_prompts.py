"""The prompts that `capture` takes from tables and files, and tool use in `generate`'s history."""

import io
import json
import sys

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


def test_a_sheets_columns_are_typed_only_where_nothing_is_lost():
    columns = {
        "Zip": (["007", "123", ""], ["007", "123", None]),
        "n": (["1", "NA", "-3"], [1, None, -3]),
        "id": (["9007199254740993", "1", "2"], [2**53 + 1, 1, 2]),
        "long": (["1" * 30, "1", "2"], ["1" * 30, "1", "2"]),
        "score": (["0.50", "1e-3", "1.000000000000000056e-01"], [0.5, 0.001, 0.1]),
        "digits": (
            ["0.12345678901234567890123", "1", ""],
            ["0.12345678901234567890123", "1", None],
        ),
        "gene": (["2310009E13", "1", "2"], ["2310009E13", "1", "2"]),
        "version": (["1.1", "1.10", "2"], ["1.1", "1.10", "2"]),
        "ok": (["TRUE", "false", ""], [True, False, None]),
        "country": (["NA", "DE", "0,5"], ["NA", "DE", "0,5"]),
    }
    rows = zip("abc", *(cells for cells, _ in columns.values()), strict=True)
    sheet = "\r\n".join(map(";".join, [["Prompt", *columns], *rows])).encode("utf-8-sig")
    found = from_file(sheet, "a.csv").labels
    for key, (_, expected) in columns.items():
        assert repr([row.get(key) for row in found]) == repr(expected)
    assert from_file(b",model,text,prompt\n0,gpt,b,a", "a.csv") == (
        ["a"],
        [{"column_1": 0, "file.model": "gpt", "text": "b"}],
    )
    with pytest.raises(InvalidInput, match="Two columns"):
        from_file(b"text,a,a\nx,1,2", "a.csv")


def test_a_class_column_keeps_its_number_and_gains_its_name():
    features = {"label": {"names": ["neg", "pos"], "_type": "ClassLabel"}}
    table = pa.table({"text": ["a", "b"], "label": [1, -1]})
    table = table.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    assert from_file(parquet(table), "a").labels == [
        {"label": 1, "label_name": "pos"},
        {"label": -1},
    ]


def test_identical_rows_stay_separate_states_with_their_own_labels(store):
    rows = [{"prompt": "Same.", "n": 0}, {"prompt": "Same.", "n": 1}, {"prompt": CHATS[0], "n": 2}]
    engine = tiny_engine()
    runs = [run for _ in range(2) for run in store.capture(engine, rows, layers=[0, 1])]
    assert len(store) == 12
    assert [{(s.text, s.metadata["n"]) for s in run.states} for run in runs] == 2 * [
        {("Same.", 0)},
        {("Same.", 1)},
        {(TEXTS[0], 2)},
    ]


def test_a_generated_states_text_is_what_its_rows_stand_for(local):
    engine = tiny_engine()
    reply, prompt = (
        local.generate(engine, "Say it.", span=span, max_tokens=3, min_tokens=3)
        for span in ("reply", "prompt")
    )
    assert (reply.states[0].text, prompt.states[0].text) == (reply.text, "Say it.")


def test_a_long_capture_draws_a_bar_only_where_someone_watches(local, monkeypatch, capsys):
    monkeypatch.setattr("manifold.runs.runner._PROMPTS_PER_COMMIT", 1)
    local.capture(engine := tiny_engine(), TEXTS)
    assert "Capturing" not in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    local.capture(engine, TEXTS)
    assert capsys.readouterr().err.endswith("2/2\n")


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["-0,5", "1", "", "1,250"], [-0.5, 1, None, 1.25]),
        (["0,05", "0,5"], [0.05, 0.5]),
        (["1,234", "2"], ["1,234", "2"]),
        (["0,2", "1,2"], ["0,2", "1,2"]),
        (["0,05", "1.000"], ["0,05", "1.000"]),
    ],
)
def test_a_comma_is_decimal_only_where_a_cell_shows_it(cells, values):
    sheet = "text;score\n" + "".join(f"Hi;{cell}\n" for cell in cells)
    labels = from_file(sheet.encode(), "a.csv").labels
    assert [row.get("score") for row in labels] == values


def test_what_surrounds_a_sheet_is_no_prompt():
    sheet = b"text,score\nTotal,1\nGood.,2\n"
    assert from_file(b"```csv\n%s```\n" % sheet, "a.csv")[0] == ["Total", "Good."]
    with pytest.raises(InvalidInput, match="Row 4 looks like the sheet's totals"):
        from_file(sheet + b"Total,3\n", "a.csv")
    with pytest.raises(InvalidInput, match="Save its sheet as CSV"):
        from_file(b"PK\x03\x04\x14\0", "a.xlsx")


def test_the_command_takes_no_files_name_for_a_prompt(cli, tmp_path):
    (tmp_path / "a.csv").write_text("text\nGood.\n")
    assert "--file" in cli("capture", tmp_path / "a.csv", "--model", "none", status=2)
