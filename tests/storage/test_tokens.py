"""A token is stored once, however many prompts repeat it, and reads back as it was given."""

import numpy as np
import pytest

import manifold
from manifold.codecs import u24
from manifold.schemas.exchanges import Recording
from manifold.storage.catalog.database import Database
from manifold.storage.migrations import steps
from tests.support import write_transcript

OPEN, CLOSE, THINK = [11, 12, 13], [14, 15], [16]


def exchanges(count, template="plain", reply_tokens=900):
    """One conversation's exchanges, with its prompts as a template of this kind renders them."""
    rng, messages, rendered = np.random.default_rng(0), [], []

    def draw(size):
        return rng.integers(100, 150_000, size).tolist()

    for number in range(count):
        question = {"speaker": "user", "text": f"Question {number}?"}
        asked, said = OPEN + draw(20) + CLOSE + OPEN, draw(reply_tokens)
        head = draw(1 + number % 5) if template == "dated" else []
        exchange = {"model": "org/m", "conversation": "c", "messages": [*messages, question]}
        exchange["prompt_token_ids"] = head + rendered + asked + THINK * (template == "reasoning")
        if template == "branching":
            other = {"request_id": f"other{number}", "reply": "No.", "token_ids": draw(30)}
            yield exchange | other
        reply = f"Reply {number}."
        yield exchange | {"request_id": f"r{number}", "reply": reply, "token_ids": said}
        if template == "reasoning":
            said = said[len(said) // 3 :]
        if template == "retokenised":
            said = [*said[:100], *draw(3), *said[102:]]
        rendered += asked + said + CLOSE
        messages += [question, {"speaker": "assistant", "text": reply}]


def record(store, given):
    recordings = (Recording(exchanges=[exchange]) for exchange in given)
    return [store.backend.record_exchanges(each, []).conversations[0] for each in recordings]


def all_tokens(store):
    """Every turn's tokens, in the order in which the turns were stored."""
    places = store.storage.db.all("SELECT conversation, position + 1 FROM turns ORDER BY key")
    return [store.tokens(*place).token_ids for place in places]


def given_tokens(given):
    return [each[field] for each in given for field in ("prompt_token_ids", "token_ids")]


def chunk_bytes(store):
    return store.storage.db.value("SELECT total(length(content)) FROM token_chunks")


@pytest.mark.parametrize("template", ["plain", "reasoning", "retokenised", "dated", "branching"])
def test_ten_times_the_exchanges_take_at_most_twelve_times_the_bytes(local, template):
    given = list(exchanges(40, template, reply_tokens=400))
    record(local, given[: len(given) // 10])
    few = chunk_bytes(local)
    record(local, given[len(given) // 10 :])
    assert chunk_bytes(local) <= 12 * few
    assert chunk_bytes(local) <= 2.2 * 3 * 40 * 430
    assert all_tokens(local) == given_tokens(given)


def test_a_transcript_that_repeats_its_history_stores_it_once(local, inbox):
    tokens = given_tokens(exchanges(20))
    lines = [{"conversation": "c", "speaker": "ana", "text": "", "token_ids": t} for t in tokens]
    local.ingest(path := write_transcript(inbox / "t.jsonl", lines))
    assert chunk_bytes(local) < 1.5 * 3 * 20 * 930 and all_tokens(local) == tokens
    assert [notice.code for notice in local.ingest(path).skipped] == ["present"]
    lines[-2]["token_ids"] = [*tokens[-2][:500], 1, *tokens[-2][501:]]
    assert "in its tokens" in local.ingest(write_transcript(path, lines)).failed[0].reason


@pytest.mark.parametrize(
    "tokens",
    [[], [0], [2**24 - 1] * 50_000, [1, 2, 3] * 9_000, list(range(257)), list(range(70_000))],
    ids=["none", "one", "equal", "periodic", "short", "long"],
)
def test_any_sequence_reads_back(local, tokens):
    with local.storage.write():
        root = local.storage.turns.chunks.put(u24.encode(tokens))
        assert u24.decode(local.storage.turns.chunks.read(root, len(tokens))) == tokens


def test_forgetting_keeps_the_tokens_that_another_turn_shares_and_frees_the_rest(local):
    given = list(exchanges(4))
    branch = given[2] | {"request_id": "again", "reply": "Otherwise.", "token_ids": [7]}
    *_, name = record(local, [*given, branch])
    before = chunk_bytes(local)
    local.forget("c")
    assert all_tokens(local) == given_tokens([branch]) and chunk_bytes(local) < 0.6 * before
    local.forget(name)
    assert chunk_bytes(local) == 0


@pytest.mark.parametrize(
    "change", ["DELETE FROM token_chunks", "UPDATE token_chunks SET content = x'00'"]
)
def test_a_lost_or_changed_chunk_is_damage(local, change):
    record(local, exchanges(1))
    with local.storage.write():
        local.storage.db.run(f"{change} WHERE key = (SELECT max(key) / 2 FROM token_chunks)")
    with pytest.raises(manifold.Damaged):
        local.tokens("c", 2)


def test_a_store_of_format_1_keeps_its_tokens_and_shrinks(tmp_path):
    tokens, catalog = [*given_tokens(exchanges(40)), []], tmp_path / "catalog.sqlite"
    steps.create_catalog(catalog, 1)
    (tmp_path / "write.lock").touch()
    with (db := Database(catalog)).transaction(write=True):
        db.run_many(
            "INSERT INTO turns (conversation, position, speaker, text, tokens) "
            "VALUES ('c', ?, 'ana', '', ?)",
            enumerate(map(u24.encode, tokens)),
        )
    db.close()
    before = catalog.stat().st_size
    with manifold.open(tmp_path) as store:
        assert all_tokens(store) == tokens
        assert [turn.token_count for turn in store.turns("c")] == list(map(len, tokens))
    assert catalog.stat().st_size < before / 3
