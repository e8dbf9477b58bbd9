"""Propositions and tokens in the store: the queue, re-extraction, export and import."""

import json
from urllib.parse import unquote

import httpx
import pytest
from huggingface_hub import hf_hub_download

import manifold
from manifold.cli.demo import SAMPLES
from manifold.propositions import extractor
from tests.support import dialogue, python, write_deposit, write_transcript

SAID = ["Thanks! Hamburger is our code word.", "The run took nine minutes."]


@pytest.fixture
def talk(inbox):
    write_deposit(inbox, "c1", layers=(1, 2))
    write_transcript(inbox / "t.jsonl", dialogue("c", *SAID))
    return inbox


def test_a_proposition_keeps_its_span_turn_states_and_extractor(store, talk):
    added = store.ingest(talk).added
    first, second = store.propositions("c")
    assert (first.text, first.kind, first.position) == (SAID[0][8:], "relationship", 1)
    assert SAID[0][slice(*first.span)] == first.text
    assert first.states == second.states == added[::-1]
    assert (first.extractor, first.extractor_version) == (extractor.NAME, extractor.VERSION)


def test_a_failing_extractor_fails_no_ingest_and_the_work_waits(local, talk, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(extractor, "extract_propositions", lambda text: 1 / 0)
        report = local.ingest(talk)
        assert (len(report.added), report.turns, report.failed, local.propositions()) == (
            2,
            2,
            [],
            [],
        )
    assert len(manifold.open(local.path).propositions()) == 2


def test_work_left_by_a_killed_process_is_done_by_the_next(local, talk):
    script = (
        "import os, sys, manifold; from manifold.propositions import extractor\n"
        "extractor.extract_propositions = lambda text: os._exit(9)\n"
        "manifold.open(sys.argv[1]).ingest(sys.argv[2])"
    )
    assert python("-c", script, local.path, talk).wait() == 9
    assert (len(local), len(local.turns("c"))) == (2, 2)
    assert local.search_text("hamburger")[0].propositions[0].kind == "relationship"


def test_extraction_does_not_hold_the_write_lock(local, talk, monkeypatch):
    extract = extractor.extract_propositions

    def while_another_writes(text):
        manifold.open(local.path).add([1], "other", 0)
        return extract(text)

    monkeypatch.setattr(extractor, "extract_propositions", while_another_writes)
    monkeypatch.setattr("manifold.storage.layout._LOCK_TIMEOUT", 1)
    local.ingest(talk)
    assert len(local.states("other")) == 2


def test_a_new_extractor_redoes_all_but_what_was_imported(store, talk, monkeypatch):
    store.ingest(talk)
    mine = {"conversation": "c", "position": 2, "text": "nine minutes", "kind": "insight"}
    assert store.import_propositions(json.dumps(mine | {"keys": ["Durations"]}).encode()) == 1
    assert store.search_text("duration", kind="insight")[0].propositions[0].span == (13, 25)

    monkeypatch.setattr(extractor, "VERSION", "next")
    assert [(p.extractor, p.extractor_version) for p in store.propositions()] == [
        (extractor.NAME, "next"),
        ("imported", ""),
    ]
    assert store.extract_again(replace_imported=True) == 2
    assert store.search_text("duration") == []


def test_an_export_imports_as_itself(cli, local, talk, tmp_path):
    local.ingest(talk)
    before = local.propositions()
    (tmp_path / "out.jsonl").write_text(cli("propositions", "export"), encoding="utf-16")
    assert "Imported 2" in cli("propositions", "import", tmp_path / "out.jsonl")
    assert local.propositions() == before
    assert "Indexed 2 turns" in cli("propositions", "extract")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"kind": "opinion"}, "kind cannot be"),
        ({"kind": None}, "kind is missing"),
        ({"position": 3}, "no turn 3"),
        ({"text": "ten minutes"}, "verbatim"),
        ({"span": [0, 3]}, "verbatim"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_imported(store, talk, change, words):
    store.ingest(talk)
    before = store.propositions()
    good = {"conversation": "c", "position": 2, "text": "nine minutes", "kind": "insight"}
    with pytest.raises(manifold.InvalidInput, match=f"Line 2: .*{words}"):
        store.import_propositions(f"{json.dumps(good)}\n{json.dumps(good | change)}\n".encode())
    assert store.propositions() == before


def test_tokens_are_decoded_when_their_tokenizer_is_at_hand(store, cli):
    hf_hub_download("HuggingFaceTB/SmolLM2-135M", "tokenizer.json")
    store.ingest(SAMPLES / "captures" / "transcript.jsonl")
    reply, tokens = store.turns("ghost")[1], store.tokens("ghost", 2)
    assert (tokens.text, len(tokens.token_ids)) == (f" {reply.text}", reply.token_count)
    assert reply.text in cli("turns", "ghost") and reply.text in cli(
        "turns", "ghost", "--tokens", 2
    )
    with pytest.raises(manifold.NotFound, match="no tokens"):
        store.tokens("ghost", 1)


@pytest.mark.parametrize("tokenizer", ["org/absent", "../a\r\nb: 私"])
def test_tokens_are_served_as_u24_with_their_tokenizer(url, local, inbox, tokenizer):
    turns = dialogue("c", "Hi.", tokenizer=tokenizer, token_ids=[1, 262143])
    local.ingest(write_transcript(inbox / "t.jsonl", turns))
    reply = httpx.get(f"{url}/v1/turns/tokens.u24?conversation=c&position=1")
    assert reply.content == b"\x01\x00\x00\xff\xff\x03"
    assert (unquote(reply.headers["X-Tokenizer"]), local.tokens("c", 1).text) == (tokenizer, None)
