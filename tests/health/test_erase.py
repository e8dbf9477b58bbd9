"""After an erasure, a search of every file finds neither the tensor nor the text."""

import numpy as np
import pytest

import manifold
from manifold.codecs import u24
from manifold.schemas.exchanges import Recording
from tests.support import BF16, dialogue, output_of, python, write_deposit, write_transcript

WIDTH = 256
SECRET = "The vault opens with zanzibarquux, and nobody else may know."
SEARCH = """
import pathlib, sys
files = [path for path in pathlib.Path(sys.argv[1]).rglob("*") if path.is_file()]
needles = list(map(bytes.fromhex, sys.argv[2:]))
print(*{p.relative_to(sys.argv[1]).parts[0] for p in files for n in needles if n in p.read_bytes()})
"""


def places_of(store, *needles):
    """The store's top-level files and folders that hold any of these."""
    return set(output_of(python("-c", SEARCH, store.path, *(n.hex() for n in needles))).split())


def forms_of(tensor):
    return [tensor.tobytes()[64:128], tensor.astype(np.float32).mean(axis=0).tobytes()[64:128]]


def rows(seed, count=1):
    return np.random.default_rng(seed).normal(size=(count, WIDTH)).astype(BF16)


@pytest.fixture
def talk(local, inbox):
    for number in (1, 2, 3):
        write_deposit(inbox, f"talk{number}", rows(number))
    turns = dialogue("talk", "Hello.", "Good morning.", SECRET, "Noted.", "And so?", "That's all.")
    turns[2]["token_ids"] = list(range(70_000, 70_020))
    write_transcript(inbox / "talk.jsonl", turns)
    local.ingest(inbox)
    local.neighbors("talk1")


def test_tensor_text_tokens_and_index_terms_all_go(store, local, talk, inbox):
    needles = [*forms_of(rows(2)), b"zanzibarquux", u24.encode(range(70_000, 70_020))]
    assert places_of(local, *needles) >= {"tables", "cache", "catalog.sqlite-wal"}
    (local.path / "cache" / "transfer").mkdir()
    (local.path / "cache" / "transfer" / "left by a killed push").write_text(SECRET)
    done = store.erase("talk2")
    assert (done.turns, done.remains) == (2, []) and "Any backup" in done.notes[0]
    assert places_of(local, *needles) == set()

    assert store.search_text("zanzibarquux") == []
    assert store.search_text("morning")[0].turn.position == 2
    assert store.get("talk3").ancestry == "broken"
    assert store.neighbors("talk1")[0].state.tensor.tobytes() == rows(3).tobytes()
    assert store.verify().is_sound

    assert store.ingest(inbox).failed == []
    assert places_of(local, *needles) == set()
    store.ingest(inbox, restore=True)
    assert store.search_text("zanzibarquux")[0].turn.text == SECRET
    assert store.get("talk3").ancestry == "recorded"


@pytest.mark.parametrize("count", [1, 3], ids=["reduced", "trace"])
def test_one_row_among_many_goes_also_from_the_index_and_after_a_plain_rm(local, cli, count):
    local.add_many(rows(0, 4200), "m", 0)
    state = local.add(rows(1, count), "m", 0, name="Secret")
    local.add_many(rows(2, 99), "m", 0)
    local.storage.table(local.storage.models.get("m")).optimize_if_due()
    local.neighbors(state, approximate=True)
    local.remove(state)
    assert "tables" in places_of(local, *forms_of(rows(1, count)))
    assert any((local.path / "tables").rglob("_indices/*/*"))

    assert "still holds a copy" in cli("rm", "Secret", "--erase")
    assert places_of(local, *forms_of(rows(1, count))) == set()
    assert not any((local.path / "tables").rglob("_indices/*/*"))
    assert local.search(rows(2, 99)[5], "m", 0, approximate=True)[0].score == pytest.approx(1)


def test_the_only_state_of_a_table_can_be_erased(local):
    assert local.erase(local.add(rows(1), "m", 0)).remains == []
    assert places_of(local, *forms_of(rows(1))) == set()
    assert local.add(rows(2), "m", 0).tensor.tobytes() == rows(2).tobytes()


def test_copies_that_it_may_not_delete_are_named(local, talk, inbox, cli):
    twin = local.add(rows(2), "org/m", 3)
    local.ingest(write_transcript(inbox / "b.jsonl", dialogue("other", f"She said: {SECRET}")))
    told = cli("rm", "talk2", "--erase", status=1)
    assert f"same values: {twin}" in told and "same text: other#1" in told

    (local.path / "stray").write_bytes(rows(2).tobytes())
    assert [line.split()[0] for line in local.erase(twin).remains] == [str(local.path / "stray")]


def test_later_prompts_lose_the_tokens_that_spell_it_out(local, inbox, bucket):
    history, tokens = [], list(range(90_000, 90_020))
    for request, before in [("a", 0), ("b", 2), ("branch", 2)]:
        asked = [*history[:before], {"speaker": "user", "text": f"Question {request}."}]
        exchange = {"model": "org/m", "request_id": request, "messages": asked, "reply": "Yes."}
        exchange |= {"prompt_token_ids": tokens + [5] * before, "token_ids": [7]}
        local.backend.record_exchanges(Recording(exchanges=[exchange]), [])
        local.ingest(write_deposit(inbox, request))
        history = [*asked, {"speaker": "assistant", "text": "Yes."}]
    local.push(bucket)

    assert bucket in local.erase("a").notes[0]
    assert places_of(local, u24.encode(tokens)) == set()
    assert [(t.text, t.token_count) for t in local.turns("a")[2:]] == [
        ("Question b.", None),
        ("Yes.", 1),
    ]
    with pytest.raises(manifold.NotFound):
        local.erase("nothing")


def test_a_conversation_goes_with_its_states(store, local, talk):
    done = store.erase_conversation("talk")
    assert (done.turns, len(done.states), done.remains) == (6, 3, [])
    assert places_of(local, b"zanzibarquux", *forms_of(rows(1)), *forms_of(rows(3))) == set()
