"""Concept attention, and the plans that recall makes for the torch engine."""

import numpy as np
import pytest

import manifold
from tests.support import dialogue, requests, write_deposit, write_transcript
from tests.support.tiny_models import tiny_engine, tiny_tokenizer

ASK = "What is the code word?"
LINE = [
    "Hamburger is the code word. The engine listens on port 9000.",
    "The word count is low.",
    "We decided that the code word is marzipan.",
    "Is the code word still a secret?",
]


@pytest.fixture
def line(store, inbox):
    """Four replies in a line, and a branch off the second with the last one's very vector."""
    for number in range(1, 5):
        write_deposit(inbox, f"main{number}", np.float32([[1, number, 0]]))
    write_deposit(inbox, "side1", np.float32([[1, 4, 0]]))
    turns = dialogue("main", *(text for said in LINE for text in (said, "Thanks!")))
    turns += dialogue("side", "The code word is code word.", "Thanks!", parent="main2")
    write_transcript(inbox / "t.jsonl", turns)
    assert store.ingest(inbox).failed == []
    return store


def weights(offers):
    return {
        sentence.text: weight.weight
        for offer in offers
        for sentence, weight in zip(
            offer.evidence.propositions, offer.evidence.weights, strict=True
        )
    }


def test_a_weight_is_relevance_by_standing_by_kind_by_nearness(line):
    offers = line.recall(ASK, within="main4", attend=True)
    # Neither the word count nor the later question answers, and the first word is superseded.
    assert requests(offer.state for offer in offers) == ["main3", "main1"]
    raw = [1.25 / 2**0.25, 0.1 / 4**0.25]
    assert list(weights(offers).values()) == pytest.approx(np.divide(raw, sum(raw)))
    (best,) = offers[0].evidence.weights
    assert (best.relevance, best.kind, best.distance, best.turn) == (1, 1.25, 1, "main#5")
    assert offers[0].evidence.scores.attention == best.weight
    assert offers[1].evidence.superseded_by.turn.id == "main#5"
    assert weights(line.recall(ASK, within="main4", attend=True, k=1)) == {LINE[2]: best.weight}


def test_nothing_outside_the_lineage_moves_a_weight(line):
    before = weights(line.recall(ASK, within="main4", attend=True))
    assert "The code word is code word." not in before
    line.remove("side1")
    line.add([1, 4, 0], "org/m", 3)
    assert weights(line.recall(ASK, within="main4", attend=True)) == before
    assert list(weights(line.recall("marzipan", within="main2", attend=True))) == []


def test_distance_is_the_shortest_recorded_way(line):
    line.lineage.link("main1", "main4")
    (offer,) = line.recall("hamburger", within="main4", attend=True)
    assert offer.evidence.weights[0].distance == 1


def test_filters_narrow_what_is_weighed(line):
    def ask(**filters):
        return weights(line.recall(ASK, within="main4", attend=True, **filters))

    assert ask(kind="decision") == {LINE[2]: 1}
    assert ask(speaker="USER", conversation="main") == ask()
    assert ask(speaker="assistant") == ask(conversation="side") == {}
    with pytest.raises(manifold.NotFound):
        ask(conversation="typo")
    assert line.recall("what was it", within="main4", attend=True) == []


def test_no_ancestry_means_refusal(line):
    stray = line.add([1, 4, 0], "org/m", 3)
    with pytest.raises(manifold.NoAncestry):
        line.recall(ASK, within=stray, attend=True, allow_incomplete=True)
    line.remove("main2")
    with pytest.raises(manifold.NoAncestry, match="was removed"):
        line.recall(ASK, within="main4", attend=True)


@pytest.mark.parametrize(
    ("question", "cure"),
    [
        ({"attend": True, "within": None}, "Give text and `within`"),
        ({"attend": True, "ref": "main1"}, "nothing by similarity"),
        ({"attend": True, "semantic": True}, "nothing by similarity"),
        ({"positions": "prefix"}, "set `engine_kind` to torch"),
        ({"max_rows": 9}, "set `engine_kind` to torch"),
        ({"engine_kind": "torch", "max_rows": 9, "positions": "all"}, "leave `positions` out"),
        ({"engine_kind": "torch", "max_rows": 1}, "max_rows must be"),
        ({"engine_kind": "llama.cpp"}, "engine_kind cannot be"),
    ],
)
def test_what_cannot_be_planned_is_refused(local, question, cure):
    with pytest.raises(manifold.InvalidInput, match=cure):
        local.recall(ASK, **{"within": "main4", **question})


def test_an_unknown_option_is_refused(local):
    with pytest.raises(TypeError, match="engine"):
        local.recall(ASK, engine="llama.cpp")


def test_the_shell_shows_the_weights(line, cli):
    shown = cli("recall", ASK, "--within", "main4", "--attend")
    assert (
        f'main#5: "{LINE[2]}" (relevance 1.00; standing 1; decision, 1.25; 1 edge up, 0.84)'
        in shown
    )


@pytest.fixture(scope="module")
def engine():
    return tiny_engine()


@pytest.fixture
def cached_tokenizer(monkeypatch):
    tokenizer = tiny_tokenizer().backend_tokenizer
    monkeypatch.setattr("manifold.codecs.tokenizers._cached", lambda _: tokenizer)


@pytest.fixture
def traces(store, engine):
    texts = ["Ça va bien à Łódź. Été is the motto, é. It rains.", "The code word is now fig."]
    store.capture(engine, texts, [0, 1, 3], "all", names=["old", "new"])
    store.lineage.link("old@1", "new@1")
    return store


def mounted_text(offer):
    return tiny_tokenizer().decode(offer.state.token_ids[offer.mount.rows])


def test_a_trace_is_a_prefix_only_for_an_engine_that_can_mount_one(traces, engine):
    (offer,) = traces.recall("fig")
    plan, rows = offer.mount, offer.state.rows
    assert (plan.layer, plan.positions, plan.row, plan.alpha) == (3, "first", rows - 1, 0.5)
    assert "needs the torch engine" in plan.warnings[-1]

    (offer,) = traces.recall("fig", engine_kind="torch")
    plan = offer.mount
    assert (plan.layer, plan.positions, plan.mode, plan.alpha) == (0, "prefix", "replace", 1)
    assert (plan.row, plan.rows, plan.warnings) == (None, None, [])
    (receipt,) = traces.generate(engine, "Say", offer, max_tokens=1).receipts
    assert receipt.counted == plan.expected_applications.per_request == rows

    (warning,) = traces.recall("fig", engine_kind="torch", layer=3)[0].mount.warnings
    assert "Layer 3 of 4 is deep for a prefix" in warning
    assert traces.recall("fig", engine_kind="torch", positions="all")[0].mount.row == rows - 1


def test_a_reduced_state_is_not_promised_a_fact(line):
    (offer,) = line.recall("hamburger", engine_kind="torch")
    assert offer.mount.positions == "first"
    assert "not known to carry a fact" in offer.mount.warnings[0]
    (offer,) = line.recall("hamburger", engine_kind="torch", max_rows=9)
    assert offer.mount is None and "policy `all`" in offer.reason


def test_max_rows_plans_the_best_sentences_behind_one_sink(traces, engine, cached_tokenizer):
    both = "What is the code word, and what is the motto?"

    def ask(max_rows):
        return traces.recall(
            both, within="new@1", attend=True, engine_kind="torch", max_rows=max_rows
        )

    new, old = "<s>The code word is now fig.", "Été is the motto, é."
    needed = 26 + len(old.encode())
    assert [mounted_text(offer) for offer in ask(needed)] == [new, old]
    assert [mounted_text(offer) for offer in ask(needed - 1)] == [new]
    run = traces.generate(engine, "Say", ask(needed), max_tokens=1)
    assert [receipt.counted for receipt in run.receipts] == [26, needed - 26]
    (offer,) = ask(25)
    assert offer.mount is None and "Raise `max_rows`" in offer.reason


def test_without_the_tokenizer_a_trace_counts_whole(traces, monkeypatch):
    monkeypatch.setattr("manifold.codecs.tokenizers.decode", lambda *_: None)
    (offer,) = traces.recall("rains", engine_kind="torch", max_rows=100)
    assert offer.mount.rows == list(range(offer.state.rows))
    assert "whole trace" in offer.mount.warnings[0]


def test_a_trace_of_the_reply_does_not_hold_the_prompt(store, engine, cached_tokenizer):
    store.generate(
        engine, "The code word is fig.", layers=1, policy="all", min_tokens=4, max_tokens=4
    )
    assert "span `both`" in store.recall("fig", engine_kind="torch")[0].mount.warnings[0]
    assert "span `both`" in store.recall("fig", engine_kind="torch", max_rows=50)[0].reason
