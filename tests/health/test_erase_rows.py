"""Erasing the rows of a labelled table, and the copies that an exported table makes."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import manifold
from manifold.storage import scrubbing
from tests.support import chat, ids, write_deposit, write_transcript

NOTE = "Ring Quillfeather on Monday"


def holds(store, text):
    return bool(scrubbing.files_containing(store.storage, {text.encode()}))


@pytest.fixture
def rows(local, inbox):
    """Two captured rows, each at two layers."""
    for request in "ab":
        write_deposit(inbox, request, layers=(3, 4))
        write_transcript(inbox / f"{request}.jsonl", chat(f"row-{request}", request))
    local.ingest(inbox)
    local.annotate("conversation/row-a", {"row": 1, "label": "neg", "note": NOTE})
    local.annotate("conversation/row-b", {"row": 2, "label": "neg"})


def test_a_rows_other_layer_loses_its_text_labels_for_good(local, rows, tmp_path):
    with manifold.open(tmp_path / "copy") as copy:
        copy.merge(local)
        other = local.get("a@3")
        notes = local.erase("a@4").notes
        assert f"Its request keeps 1 State: {other}." in notes and "'note'" in notes[-1]
        assert not holds(local, NOTE)
        assert local.merge(copy).ok and not holds(local, NOTE)
    assert local.get("a@3").metadata["row"] == 1 and local.get("b@3").metadata["label"] == "neg"


def test_a_row_is_erased_by_its_label_at_every_layer(store, local, rows):
    going, staying = (ids(store.select(where={"row": row})) for row in (1, 2))
    done = store.erase_many(where={"row": 1})
    assert (done.states, done.remains) == (going, []) and ids(store.states()) == staying
    assert not any(turn.text for turn in store.turns("row-a")) and not holds(local, NOTE)
    assert all(turn.text for turn in store.turns("row-b"))
    with pytest.raises(manifold.InvalidInput, match="empty"):
        store.erase_many([])


def test_the_command_says_first_which_rows_would_go(cli, local, rows):
    assert "would erase 2 States" in cli("rm", "--where", "row=1", "--erase", status=1)
    assert len(local.states()) == 4
    assert "Erased 2 States" in cli("rm", "metadata/row=1", "--erase", "--yes")
    assert {state.metadata["row"] for state in local.states()} == {2}


def test_an_interrupted_erasure_of_rows_is_finished_by_the_next(local, rows, monkeypatch):
    local.name("a@4", "Secret")
    values = local.get("Secret").tensor.astype(np.float32).tobytes()[:32]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(scrubbing, "scrub", lambda *_: 1 / 0)
        local.erase_many(where={"row": 1})
    assert scrubbing.files_containing(local.storage, {values, NOTE.encode()})
    with pytest.raises(manifold.NotFound):
        local.erase_many(where={"row": 1})
    assert not scrubbing.files_containing(local.storage, {values, NOTE.encode()})


@pytest.fixture
def table(store, local, inbox, tmp_path):
    """An exported table, in which Ana's reply is the note."""
    for request, text in [("a", NOTE), ("b", "Anyone may read this")]:
        write_deposit(inbox, request)
        *asked, reply = chat(f"chat-{request}", request)
        write_transcript(inbox / f"{request}.jsonl", [*asked, reply | {"text": text}])
    local.ingest(inbox)
    local.set_scope(["chat-a"], "ana")
    return store.export(["a", "b"], tmp_path / "rows.parquet").path


def test_an_exported_table_keeps_its_scopes_and_goes_with_them(table, tmp_path):
    with manifold.open(tmp_path / "other") as other:
        hers, anyones = other.ingest(table).added
        assert other.get(hers, scope="ana").text == NOTE and other.get(anyones, scope="")
        found = {s: len(other.search_text("Quillfeather", scope=s)) for s in ("ana", "bo", "")}
        assert found == {"ana": 1, "bo": 0, "": 0}
        assert other.erase_conversation(scope="ana", all=True).states == [hers]
        assert ids(other.states()) == [anyones] and not holds(other, NOTE)


def test_erasing_a_scope_reaches_a_table_that_came_back(table, local, tmp_path):
    changed = pq.read_table(table)
    at = changed.schema.get_field_index("manifold.scopes")
    changed = changed.set_column(at, "manifold.scopes", pa.array(["ana", None]))
    pq.write_table(changed, tmp_path / "changed.parquet")
    assert "manifold.scopes" in local.ingest(tmp_path / "changed.parquet").failed[0].reason
    local.ingest(table)
    done = local.erase_conversation(scope="ana", all=True)
    assert (len(done.states), done.remains) == (2, []) and not holds(local, NOTE)


@pytest.mark.parametrize(("ref", "staying"), [("chat-a#2", 0), ("a@4", 2)])
def test_erasing_a_turn_reaches_its_copies_in_a_table_that_came_back(
    local, inbox, tmp_path, ref, staying
):
    for request, text in [("a", NOTE), ("b", "Anyone may read this")]:
        write_deposit(inbox, request, layers=(3, 4))
        *asked, reply = chat(f"chat-{request}", request)
        write_transcript(inbox / f"{request}.jsonl", [*asked, reply | {"text": text}])
    local.ingest(inbox)
    late = local.export(["a@3", "b@3"], tmp_path / "late.parquet").path
    copies = ["a@3", "a@4", "b@3"]
    for name in ("once", "twice"):
        table = local.export(copies, tmp_path / f"{name}.parquet").path
        copies = local.ingest(table).added
    assert [local.get(each).text for each in copies].count(NOTE) == 2
    assert local.search_text("Quillfeather")

    assert local.erase(ref).remains == [] and not holds(local, NOTE)
    assert not local.search_text("Quillfeather") and local.verify().is_sound
    texts = [state.text for state in local.states() if "exported_id" in state.metadata]
    assert (texts.count(None), texts.count("Anyone may read this")) == (staying, 2)
    assert len(local.ingest(late).added) == 1 and not holds(local, NOTE)
    local.ingest(late, restore=True)
    assert holds(local, NOTE)
