import json
import sys

import numpy as np
import pytest

import manifold
from benchmarks import text as locomo
from manifold.recall import semantic
from tests.support import dialogue, write_transcript

RULES = [
    "Deployment is allowed.",
    "Deployment is not allowed.",
    "No need to retry.",
    "Whenever it fails, check the log.",
]


@pytest.fixture
def say(store, inbox):
    """Ingest conversations, each a list of texts."""

    def run(**conversations):
        turns = [turn for name, texts in conversations.items() for turn in dialogue(name, *texts)]
        assert store.ingest(write_transcript(inbox / "t.jsonl", turns)).failed == []

    return run


def texts(hits):
    return [hit.turn.text for hit in hits if hit.direct]


@pytest.mark.parametrize("turns", [RULES, [" ".join(RULES)]], ids=["apart", "in one turn"])
def test_negation_is_kept_and_both_sides_are_found(store, say, turns):
    say(c=turns)
    assert [(p.text, p.negated) for p in store.propositions()] == list(
        zip(RULES, [False, True, True, False], strict=True)
    )
    found = [p.text for hit in store.search_text("deployment") for p in hit.propositions]
    assert sorted(found) == RULES[:2]


@pytest.mark.parametrize("query", ["", "what was it for?", "?!", "zebra", "don't I'm"])
def test_words_that_were_not_said_find_nothing(store, say, query):
    say(c=["What is it that we were to do? I'm sure we don't deploy."])
    assert store.search_text(query) == []


@pytest.mark.parametrize(
    "query",
    [
        '"retry',
        "retry*",
        "NEAR(retry, 2)",
        "terms: retry",
        "-retry",
        "retry AND NOT",
        "retry\0'); --",
    ],
)
def test_a_query_is_never_syntax(store, say, query):
    say(c=RULES)
    assert texts(store.search_text(query)) == ["No need to retry."]


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("我们的暗号是汉堡包。", "汉堡"),
        ("合言葉はハンバーガーです。", "ハンバーガー"),
        ("우리의 암호는 햄버거입니다.", "햄버거"),
        ("รหัสลับของเราคือแฮมเบอร์เกอร์", "รหัสลับ"),
        ("Наш пароль Гамбургер.", "гамбургер"),
        ("हमारा संकेत शब्द हैमबर्गर है।", "संकेत"),
        ("كلمة السر هي همبرغر", "همبرغر"),
        ("Привет, ёжик.", "ежик"),
        ("We met at the Café.", "cafe"),
        ("The children went running.", "child goes"),
        ("We deploy on Fridays.", "friday"),
        ("```python\nload_weights(alpha=0.5)\n```", "load_weights 0.5"),
    ],
)
def test_other_scripts_and_other_forms_are_found(store, say, text, query):
    say(c=[text], other=["Something else entirely, 别的。"])
    assert texts(store.search_text(query)) == [text]


def test_a_pair_of_words_outranks_the_same_words_apart(store, say):
    say(a=["The word for that code escapes me."], b=["Hamburger is our code word, remember."])
    assert store.search_text("what was our code word?")[0].turn.conversation == "b"


def test_the_answer_to_a_question_is_found_through_it(store, say):
    say(c=["Which port does the engine use?", "9000, on loopback."], d=["Lovely weather."])
    best, question = store.search_text("engine port")
    assert (best.turn.position, best.direct, best.propositions) == (2, False, [])
    assert (question.turn.id, question.propositions[0].kind) == ("c#1", "unresolved_question")


def test_filters(store, say):
    say(a=["Is the cache stale?", "We decided to drop the cache."], b=["The cache took an hour."])

    def found(**filters):
        return sorted(hit.turn.id for hit in store.search_text("cache", **filters))

    assert found() == ["a#1", "a#2", "b#1"]
    assert found(kind="decision") == found(speaker="Assistant") == ["a#2"]
    assert found(kind=["fact", "unresolved_question"]) == ["a#1", "b#1"]
    assert found(conversation="b") == ["b#1"]
    for wrong in ({"kind": "opinion"}, {"k": 0}, {"text": "x" * 10**5}, {"text": None}):
        with pytest.raises(manifold.InvalidInput):
            store.search_text(**{"text": "cache", **wrong})
    with pytest.raises(manifold.NotFound):
        found(conversation="c")


def test_search_follows_growth_and_forgetting(store, say):
    assert store.search_text("retry") == []
    say(c=RULES[:1])
    assert store.search_text("retry") == []
    say(c=RULES)
    assert texts(store.search_text("retry")) == ["No need to retry."]
    store.forget("c")
    say(d=["Lovely weather."])
    assert store.search_text("retry") == []


def test_semantic_search_finds_a_paraphrase_and_still_finds_nothing(local, inbox):
    said = ["My puppy chewed the sofa.", "The compiler emits a warning."]
    local.ingest(
        write_transcript(inbox / "t.jsonl", dialogue("a", said[0]) + dialogue("b", said[1]))
    )
    assert local.search_text("dog damaged couch") == []
    assert texts(local.search_text("dog damaged couch", semantic=True)) == said[:1]
    for query in ("what is it", "medieval tax law"):
        assert local.search_text(query, semantic=True) == []
    (offer,) = local.recall("dog damaged couch", semantic=True, stateless=True)
    assert offer.evidence.turn.text == said[0]
    assert local.recall("What did my cat chew?", semantic=True, stateless=True) == []
    (local.path / "cache" / "turns" / "vector").write_bytes(b"junk")
    assert texts(local.search_text("dog damaged couch", semantic=True)) == said[:1]


def test_embeddings_equal_the_torch_models():
    import torch
    from transformers import AutoModel, AutoTokenizer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A longer sentence here.", "Short."]
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    with torch.no_grad():
        means = [
            model(**tokenizer(t, return_tensors="pt")).last_hidden_state[0].mean(0) for t in texts
        ]
    expected = [(mean / mean.norm()).numpy() for mean in means]
    np.testing.assert_allclose([each.vector for each in semantic.embed(texts)], expected, atol=1e-4)


def test_without_the_extra_the_error_gives_the_command(local, inbox, monkeypatch):
    local.ingest(write_transcript(inbox / "t.jsonl", dialogue("a", *RULES)))
    semantic._encoder.cache_clear()
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(manifold.Unavailable, match=r"pip install '.\[embed\]'"):
        local.search_text("retry", semantic=True)


@pytest.mark.slow
def test_evidence_recall_on_locomo(shared_data, tmp_path):
    shares = []
    for sample in json.loads((shared_data / "locomo" / "locomo-dev.json").read_text()):
        with locomo.store_of(locomo.turns_of(sample), tmp_path / sample["sample_id"]) as store:
            shares += locomo.evidence_recall(store, sample)
    assert len(shares) == 786
    assert np.mean(shares) >= 0.767
