import httpx
import numpy as np
import pytest
import safetensors.numpy
import xxhash

import manifold
from manifold.lab.experiments import arms
from tests.support import dialogue, requests, write_deposit, write_transcript
from tests.support.tiny_models import tiny_engine

ASK = "What was our code word?"
VECTORS = {"trunk1": [1, 0, 0], "left1": [0, 1, 0], "left2": [0, 1, 0.3], "right1": [0, 1, 0.01]}


@pytest.fixture
def branches(store, inbox):
    """Two branches off one trunk, each with its own code word, at layers 2 and 5."""
    for request, vector in VECTORS.items():
        write_deposit(inbox, request, np.float32([vector, vector]), layers=(2, 5))
    turns = [
        *dialogue("trunk", "The engine listens on port 9000.", "Noted."),
        *dialogue(
            "left",
            "Hamburger is our code word.",
            "Agreed.",
            "Bring a pineapple.",
            "Fine.",
            parent="trunk1",
        ),
        *dialogue(
            "right", "Our code word is marzipan, a code word for good.", "Good.", parent="trunk1"
        ),
    ]
    write_transcript(inbox / "t.jsonl", turns)
    assert store.ingest(inbox).failed == []
    return store


def offered(offers):
    return requests(offer.state for offer in offers)


def test_from_a_question_to_its_sentence_turn_state_and_plan(branches):
    (offer,) = branches.recall(ASK, "org/m", within="left2")
    (sentence,) = offer.evidence.propositions
    assert (sentence.text, offer.evidence.turn.id) == ("Hamburger is our code word.", "left#1")
    assert (offer.state, offer.ancestry, offer.reason) == (branches.get("left1"), "recorded", None)
    plan = offer.mount
    assert (plan.layer, plan.mode, plan.positions, plan.alpha) == (5, "add", "first", 0.5)
    (warning,) = plan.warnings
    assert "not known to carry a fact" in warning
    assert plan.expected_applications.per_request == 1
    assert offer.state.tensor.tolist() == [VECTORS["left1"]]


def test_a_sibling_is_never_offered_however_close(branches):
    assert sorted(offered(branches.recall(ASK, "org/m"))) == ["left1", "right1"]
    for question in (
        {"text": ASK},
        {"vector": VECTORS["right1"]},
        {"ref": "right1"},
        {"text": "marzipan", "ref": "right1"},
    ):
        offers = branches.recall(model="org/m", within="left1", **question)
        assert offers and set(offered(offers)) <= {"left1", "trunk1"}
    assert branches.recall("marzipan", within="left2") == []


def test_what_is_said_later_does_not_reach_back(branches):
    assert branches.search_text("pineapple", within="left1") == []
    assert branches.recall("pineapple", within="left1") == []
    assert offered(branches.recall("pineapple")) == ["left2"]
    assert offered(branches.recall("port", within="left1@2")) == ["trunk1"]


@pytest.mark.parametrize("text", ["zebra", "what was it", ""])
def test_a_query_that_matches_nothing_returns_nothing(branches, text):
    assert branches.recall(text, "org/m") == []


def test_by_ref_by_vector_and_fused(branches):
    assert offered(branches.recall(ref="left1")) == ["right1", "left2", "trunk1"]
    (nearest,) = branches.recall(vector=[0, 1, 0.3], layer=2, k=1)
    assert (nearest.evidence.turn.text, nearest.evidence.scores.cosine) == (
        "Fine.",
        pytest.approx(1),
    )
    assert offered(branches.recall(ref="left1", conversation="left")) == ["left2"]

    fused = branches.recall("hamburger", vector=[0, 1, 0.3], layer=5)
    assert offered(fused) == ["left1", "left2", "right1", "trunk1"]
    assert fused[0].evidence.scores.fused == pytest.approx(1 / 61 + 1 / 63)
    assert (fused[1].evidence.scores.text, fused[1].evidence.propositions) == (None, [])
    assert "vector alone" in fused[1].mount.warnings[0]
    with pytest.raises(manifold.NotFound):
        branches.recall(ref="left1", conversation="typo")


def test_a_shared_word_is_no_match(branches):
    assert branches.recall("pineapple pizza recipe") == []
    (offer,) = branches.recall("bring pineapple slices")
    assert offer.evidence.scores.coverage == pytest.approx(2 / 3)


def test_the_shell_tells_a_missing_state_from_no_match(branches, cli):
    branches.remove("left2@5")
    assert "left#3 matches, but has no State" in cli("recall", "pineapple", "--layer", 5)


def test_only_the_callers_space_is_offered(branches):
    other = branches.add([0, 1, 0], "org/other", 5)
    assert [offer.state for offer in branches.recall(vector=[0, 1, 0], model="org/other")] == [
        other
    ]
    assert branches.recall(ASK, "org/other") == []
    assert {offer.state.layer for offer in branches.recall(ASK, "org/m", layer=2)} == {2}
    with pytest.raises(manifold.InvalidInput, match="Give the caller's model"):
        branches.recall(ASK)
    assert "give the caller's model" in branches.recall(ASK, stateless=True)[0].reason
    assert "has no State" in branches.recall(ASK, "org/other", stateless=True)[0].reason


@pytest.mark.parametrize(
    ("question", "both_sides"),
    [
        ({"model": "org/qwen"}, "org/qwen.*org/m"),
        ({"model": "org/qwen", "within": "left1"}, "org/qwen.*org/m"),
        ({"width": 5376}, "5376 wide.*3 wide"),
        ({"vector": [1, 2], "layer": 5}, "2 wide.*3 wide"),
        ({"layer": 7}, "layer 7.*layer 2; org/m layer 5"),
        ({"layer": 2, "ref": "left1"}, "layer 2.*layer 5"),
    ],
)
def test_a_mismatch_names_both_sides(branches, question, both_sides):
    with pytest.raises(manifold.Incompatible, match=both_sides):
        branches.recall(ASK, **question)


@pytest.mark.parametrize(
    "question",
    [
        {},
        {"ref": "left1", "vector": [1, 0, 0]},
        {"vector": [1, 0, 0]},
        {"ref": "left1", "kind": "fact"},
        {"text": ASK, "alpha": float("nan")},
        {"text": ASK, "mode": "state"},
    ],
    ids=repr,
)
def test_a_muddled_question_is_refused(branches, question):
    with pytest.raises(manifold.InvalidInput):
        branches.recall(**question)


def test_a_misspelt_option_is_refused(branches):
    with pytest.raises(TypeError, match="witin"):
        branches.recall(ASK, witin="left1")


def test_ancestry_decides_who_gets_a_plan(branches):
    branches.lineage.unlink("trunk1", "left1")
    with pytest.raises(manifold.NoAncestry):
        branches.recall(ASK, within="left1", allow_incomplete=True)
    (offer,) = branches.recall("pineapple", within="left2")
    assert (offer.ancestry, offer.mount) == ("partial", None)
    assert "partial" in offer.reason and "allow_incomplete" in offer.reason
    (offer,) = branches.recall("pineapple", within="left2", allow_incomplete=True)
    assert "partial" in offer.mount.warnings[0]

    branches.remove("trunk1")
    with pytest.raises(manifold.NoAncestry, match="was removed"):
        branches.recall(ASK, within="right1")
    assert branches.recall("marzipan")[0].mount is None


def test_the_last_block_is_warned_of_once_the_block_count_is_known(branches):
    branches.declare_model("org/m", 3, blocks=6)
    assert "KV cache" in branches.recall("hamburger")[0].mount.warnings[0]
    plan = branches.recall("hamburger", layer=2, positions="all", mode="replace", alpha=2)[0].mount
    assert (plan.mode, plan.alpha) == ("replace", 2)
    assert not any("KV cache" in warning for warning in plan.warnings)
    assert plan.expected_applications.per_sampled_position == 1


def test_an_empty_store_recalls_nothing(store):
    assert store.recall(ASK, "org/m") == store.recall(vector=[1, 2]) == []


def test_the_demos_plan_can_be_used_as_it_is(cli, url, tmp_path):
    shown = cli("demo", "--no-serve")
    assert "called Biscuit" in shown and "positions prefix" in shown and "warning" not in shown
    reply = httpx.post(f"{url}/v1/recall", json={"text": ASK, "within": "Hamburger@14"}).json()
    assert reply == cli("recall", ASK, "--within", "Hamburger@14", "--json")
    plan = reply["offers"][0]["mount"]
    (tmp_path / "source").write_bytes(httpx.get(url + plan["url"]).content)
    file = safetensors.numpy.load_file(tmp_path / "source")
    assert xxhash.xxh3_128_hexdigest(file["residual"].tobytes()) == plan["hash"]
    assert file["residual.index"][plan["row"], 1] == plan["layer"] == 14

    np.save(tmp_path / "v.npy", file["residual"].astype(np.float32))
    space = "--model", reply["offers"][0]["state"]["model"], "--layer", 14
    assert "cosine 1," in cli("recall", "--vector", tmp_path / "v.npy", *space)
    assert "Hamburger is our code word" in cli("find", ASK, "--kind", "relationship")
    assert cli("find", "zebra") == "Nothing matches.\n"


def test_a_run_under_an_experiments_noise_is_no_evidence(local):
    engine = tiny_engine()
    (source,) = local.capture(engine, "Our word is fig.", [1])[0].states
    noise = arms.random_control(local, source, seed=0, unit="fig", draw=0)
    (child,) = local.generate(engine, "The word is fig", noise, layers=[1], max_tokens=1).states
    assert [offer.state.id for offer in local.recall("word fig")] == [source.id]
    warned = {o.state.id: "control" in " ".join(o.mount.warnings) for o in local.recall(ref=noise)}
    assert warned == {source.id: False, child.id: True}
