"""Capture and generation through a store, on a tiny real model."""

import numpy as np
import pytest
import torch

import manifold
from manifold import Conflict, Incompatible, InvalidInput, Mount, Unverified
from tests.support import ROOT, ids, output_of, python
from tests.support.tiny_models import (
    DEPTH,
    WIDTH,
    assert_close,
    plain_pass,
    tiny_engine,
    tiny_model,
    tiny_tokenizer,
)

SHORT = {"max_tokens": 4, "min_tokens": 4}


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def engine(model):
    return tiny_engine(model)


def edges_into(store, state):
    return sorted(store.lineage.graph().in_edges(state.id, data="kind"))


def test_a_capture_stores_the_models_rows_with_text_and_tokens(store, engine, model):
    runs = store.capture(engine, ["One.", "And two."], [0, 2], "all", names=["One", None])
    for run, text in zip(runs, ["One.", "And two."], strict=True):
        [turn] = store.turns(run.conversation)
        tokens = store.tokens(run.conversation, 1).token_ids
        _, residuals = plain_pass(model, tokens)
        assert (turn.text, len(tokens)) == (text, 1 + len(text))
        assert [(s.layer, s.ancestry) for s in run.states] == [(0, "root"), (2, "root")]
        for state in run.states:
            assert_close(state.tensor.copy(), residuals[state.layer])
    assert store.get("One").id == runs[0].states[-1].id
    assert set(ids(store.search_text("two")[0].states)) == set(ids(runs[1].states))
    assert (store.models()[0].blocks, store.models()[0].width) == (DEPTH, WIDTH)


def test_a_conversation_goes_on_from_its_stored_turns(store, engine):
    first = store.generate(engine, "Hi.", conversation="talk", **SHORT)
    second = store.generate(engine, "More.", conversation="talk", **SHORT)
    history = [("user", "Hi."), ("assistant", first.text), ("user", "More.")]
    again = store.generate(engine, [{"role": r, "content": c} for r, c in history], **SHORT)

    turns = store.turns("talk")
    assert [(t.speaker, t.text) for t in turns] == [*history, ("assistant", second.text)]
    assert store.tokens("talk", 4).token_ids == second.token_ids == again.token_ids
    for child in (second, again):  # The repeated history branches off the first reply.
        assert ids(store.lineage.ancestors(child.states[0]).states) == ids(first.states)
    assert second.states[0].logits.shape == (1, 3)


def test_a_last_message_of_the_assistants_is_continued(local, engine):
    question = {"role": "user", "content": "Which?"}
    start = {"role": "assistant", "content": "The colour is"}
    first = local.generate(engine, [question, start], conversation="talk", **SHORT)
    as_text = local.generate(engine, "User: Which?\nAssistant: The colour is", **SHORT)
    closed = local.generate(engine, [question, start | {"prefix": False}], **SHORT)
    assert local.tokens("talk", 1) == local.tokens(as_text.conversation, 1)
    assert local.turns("talk")[1].text == f"The colour is{first.text}"
    assert len(local.turns(closed.conversation)) == 3
    second = local.generate(engine, "Sure?", conversation="talk", layers=0, **SHORT)
    assert (first.states[0].ancestry, second.states[0].ancestry) == ("root", "recorded")
    assert ids(local.lineage.ancestors(second.states[0]).states) == ids(first.states)


def test_a_conversation_goes_on_under_its_newest_system_prompt_and_across_a_branch(store, engine):
    def ask(now, *texts):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": r, "content": t} for r, t in zip(roles, [now, *texts], strict=False)]
        return store.generate(engine, messages, conversation="talk", forced=[letter], max_tokens=1)

    (letter,) = tiny_tokenizer().encode("y", add_special_tokens=False)
    ask("Noon.", "One?"), ask("Dusk.", "One?", "y", "Two?"), ask("Night.", "One?", "y", "Three?")
    for name, now, question in [("talk", "Dusk.", "Two?"), ("talk~2", "Night.", "Three?")]:
        store.generate(engine, "More?", conversation=name, **SHORT)
        tokens = store.tokens(name, len(store.turns(name)) - 1).token_ids
        assert tiny_tokenizer().decode(tokens, skip_special_tokens=True) == (
            f"System: {now}\nUser: One?\nAssistant: y\nUser: {question}\nAssistant: y\n"
            "User: More?\nAssistant:"
        )


def test_a_verified_mount_changes_the_logits_as_a_hook_would_and_makes_an_edge(
    store, engine, model
):
    [source] = store.capture(engine, "A source.", 1)[0].states
    options = {"layers": [1, 3], "logits": True, **SHORT}
    plain = store.generate(engine, "Go", **options)
    run = store.generate(engine, "Go", Mount(source, alpha=2), **options)

    row, tokens = torch.tensor(source.tensor[0]), store.tokens(run.conversation, 1).token_ids
    expected, _ = plain_pass(model, tokens, [(1, -1, lambda residual: residual + 2 * row)])
    assert_close(run.logits[0], expected[-1])
    assert not np.allclose(run.logits[0], plain.logits[0], atol=1e-2)
    assert store.generate(engine, "Go", **options).logits.tobytes() == plain.logits.tobytes()

    [receipt] = run.receipts
    assert (receipt.source, receipt.layer, receipt.mode, receipt.alpha) == (source.id, 1, "add", 2)
    assert (receipt.expected, receipt.counted, receipt.verified) == (1, 1, True)
    assert (receipt.request_ids, receipt.children) == ([run.request_id], ids(run.states))
    assert receipt.reported == isinstance(store, manifold.RemoteStore)
    for ref in (None, source, run.states[0], run.request_id, receipt.id, receipt.id[:8]):
        assert store.receipts(ref) == [receipt]
    for child in run.states:
        assert edges_into(store, child) == [(source.id, child.id, "mount")]
        assert child.ancestry == "recorded"
    assert store.receipts(plain.states[0]) == []


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"positions": "all"}, 4),
        ({"positions": "ordered", "rows": slice(-3, None)}, 3),
        ({"positions": "prefix"}, 6),
        ({"positions": [-1, 2], "rows": [0, 1], "mode": "replace"}, 2),
    ],
)
def test_each_placement_is_held_to_its_own_count(local, engine, settings, count):
    [trace] = local.capture(engine, "Trace", 1, "all")[0].states
    [receipt] = local.generate(engine, "Go", Mount(trace, **settings), **SHORT).receipts
    assert (receipt.expected, receipt.counted, receipt.verified) == (count, count, True)


def test_of_stacked_mounts_only_the_verified_one_makes_an_edge(store, engine):
    [trace] = store.capture(engine, "Ten rows.", 1, "all")[0].states
    [single] = store.capture(engine, "One row.", 0)[0].states
    mounts = [Mount(trace, positions="ordered"), single]
    every_letter = [chr(code) for code in range(1, 128)]
    with pytest.raises(Unverified, match=r"of 10 .* Raise min_tokens to 10") as refusal:
        store.generate(engine, "Go", mounts, stop=[*every_letter, "\ufffd"])
    assert "CUDA" not in str(refusal.value)

    short, whole = store.receipts()
    assert refusal.value.candidates == [short.id]
    assert (short.verified, whole.verified) == (False, True)
    child = store.get(short.children[0])
    assert edges_into(store, child) == [(single.id, child.id, "mount")]
    assert store.receipts(child) == [short, whole]


def test_a_mount_that_breaks_the_model_still_gets_a_receipt(local):
    engine = tiny_engine(tiny_model(dtype=torch.float16))
    large = local.add(np.full(WIDTH, 60_000.0), "tiny/model", 1)
    with pytest.raises(InvalidInput, match="not finite"):
        local.generate(engine, "Go", [Mount(large, alpha=1)] * 2)
    assert [(r.counted, r.verified, r.children) for r in local.receipts()] == [(1, False, [])] * 2


def test_what_is_refused_never_reaches_the_engine(store, engine, monkeypatch):
    [own] = store.capture(engine, "Own", 1, "all", names="Taken")[0].states
    foreign = store.add(np.ones(WIDTH), "other/model", 1)
    normed = store.add(np.ones(WIDTH), "tiny/model", 3, site="final_norm")
    monkeypatch.setattr(engine, "run", lambda job: pytest.fail("The engine was run."))
    for error, message, arguments in [
        (Incompatible, "from other/model, and the engine runs tiny/model", {"mount": foreign}),
        (Incompatible, "after the final norm", {"mount": normed}),
        (InvalidInput, "no layer 4", {"mount": Mount(own, layer=DEPTH)}),
        (InvalidInput, "finite", {"mount": Mount(own, alpha=float("inf"))}),
        (InvalidInput, "Pick one row", {"mount": Mount(own, rows=[0, 1])}),
        (InvalidInput, "from -4 to 3", {"mount": Mount(own, rows=4)}),
        (TypeError, "max_token", {"max_token": 3}),
        (InvalidInput, "at least 51", {"mount": Mount(own, positions=[50]), "max_tokens": 50}),
        (InvalidInput, "at least 4", {"mount": Mount(own, positions="ordered"), "max_tokens": 3}),
        (InvalidInput, "offer without a plan", {"mount": None}),
        (Incompatible, "parent .* other/model", {"parent": foreign}),
        (manifold.NotFound, "Taken", {"mount": "Takn"}),
        (Conflict, "belongs to", {"name": "taken"}),
    ]:
        with pytest.raises(error, match=message):
            store.generate(engine, "Go", **arguments)
    with pytest.raises(InvalidInput, match="a name of its own"):
        store.capture(engine, ["a", "b"], names=["Twin", "twin"])
    for call in (store.generate, store.capture):
        with pytest.raises(InvalidInput, match="'tiny/model' is not an engine"):
            call("tiny/model", "Go")
    assert store.receipts() == []


def test_sampling_settings_are_on_the_reply(store, engine):
    given = {"temperature": 0.8, "top_p": 0.9, "seed": 7, "stop": ["é\n"], **SHORT}
    run = store.generate(engine, "Go", **given)
    prompt, reply = store.turns(run.conversation)
    assert reply.sampling.model_dump(exclude_none=True) == given
    assert (reply.finish_reason, prompt.sampling) == ("length", None)
    store.erase(run.states[0])
    erased = store.turns(run.conversation)[-1].sampling
    assert (erased.stop, erased.seed) == (None, 7)


@pytest.mark.parametrize("conversation", [None, "talk"])
def test_a_named_parent_holds_at_layers_that_its_request_lacks(store, engine, conversation):
    [_, seed] = store.generate(engine, "Seed", conversation="talk", layers=[0, 1], **SHORT).states
    run = store.generate(engine, "Go", conversation=conversation, parent=seed, layers=[1, 3])
    for child, kind in zip(run.states, ["turn", "declared"], strict=True):
        assert edges_into(store, child) == [(seed.id, child.id, kind)]
        assert child.ancestry == "recorded"


def test_an_offer_or_its_plan_is_a_mount(store, engine):
    [source] = store.capture(engine, "The crane is yellow.", DEPTH - 1, "all")[0].states
    [offer] = store.recall("crane", mode="replace", alpha=0.25, positions="all")
    for mount in (offer, offer.mount, [offer]):
        run = store.generate(engine, "Go", mount, **SHORT)
        [receipt] = run.receipts
        assert (receipt.source, receipt.rows) == (source.id, [source.rows - 1])
        assert (receipt.mode, receipt.alpha, receipt.counted) == ("replace", 0.25, 4)
        assert ["the last block" in warning for warning in run.warnings] == [True]
    stray = store.add(np.ones(WIDTH), "tiny/model", 1)
    [planless] = store.recall(vector=stray.tensor[0], layer=1)
    with pytest.raises(manifold.NoAncestry, match="ancestry is unknown"):
        store.generate(engine, "Go", planless)


def test_no_report_overrules_what_the_store_saw(local, engine):
    [source] = local.capture(engine, "Source", 1)[0].states
    plain, mounted = (local.generate(engine, "Go", mount, **SHORT) for mount in ([], source))
    report = {"model": "tiny/model", "engine": "rack 2", "alpha": 1, "counted": 1}
    for request, said in [
        (plain.request_id, "nothing mounted"),
        (plain.request_id.rpartition("-")[0], "nothing mounted"),
        (mounted.request_id, "its own receipt"),
    ]:
        with pytest.raises(Conflict, match=said):
            local.report_mount(source, request_ids=[request], **report)
    assert local.receipts() == mounted.receipts
    assert local.get(plain.states[0]).ancestry == "root"


def test_the_example_mounts_ten_times_on_a_real_model(tmp_path):
    script = ROOT / "examples" / "mount_and_prove.py"
    assert output_of(python(script, tmp_path)).splitlines()[1:] == [
        "Verified receipts: 10 of 10",
        "Children by a mount edge: 10",
        "Ancestors of the last reply: 14",
        "They reach the first turn: True",
        "Logits afterwards are bit-identical: True",
    ]
