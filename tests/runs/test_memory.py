"""Recall in a chat, on a tiny real model: what the model reads, and what the store keeps."""

from dataclasses import replace

import numpy as np
import pytest

import manifold
from manifold import InvalidInput, Mount, Unverified
from manifold.engines.protocol import MountCount
from manifold.runs import delivery
from tests.support import ids, write_deposit, write_transcript
from tests.support.tiny_models import (
    CHAT_TEMPLATE,
    DEPTH,
    EOS,
    WIDTH,
    assert_close,
    plain_pass,
    save_tiny_model,
    tiny_engine,
    tiny_model,
    tiny_tokenizer,
)

FACT, QUESTION = "My ferret is named Gizmo.", "What is my ferret's name?"
TOLD = f"Busy morning. {FACT}"
CLOSING = "\nUse that to reply to this message:\n"
TOKENIZER = tiny_tokenizer(CHAT_TEMPLATE)


class Watched:
    """A real engine that keeps each job, and can be made to do less."""

    def __init__(self, model, name="tiny/model"):
        self.model, self.jobs, self.miscounts = model, [], False
        self._engine = tiny_engine(model, tokenizer=TOKENIZER, name=name)
        self.capabilities, self.describe = self._engine.capabilities, self._engine.describe

    def run(self, job):
        self.jobs.append(job)
        (done,) = self._engine.run(job)
        done.counts = [MountCount(0) if self.miscounts else count for count in done.counts]
        return [done]

    @property
    def last_message(self):
        return self.jobs[-1].prompts[0][-1]["content"]


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture
def engine(model):
    return Watched(model)


def user(text):
    return {"role": "user", "content": text}


def tokens(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def say(store, engine, prompt, reply="Ok.", **options):
    """Run a chat whose reply is given."""
    prompt = [user(prompt)] if isinstance(prompt, str) and "conversation" not in options else prompt
    return store.generate(engine, prompt, forced=[*tokens(reply), EOS], **options)


def ask(store, engine, question=QUESTION, **options):
    return say(store, engine, question, **{"recall": True, "deliver": "state", **options})


def texts(recalled):
    return [passage.text for passage in recalled.passages]


def traces(store):
    return [state for state in store.states() if state.tier == "memory"]


def parents(store, state):
    return {(parent, kind) for parent, _, kind in store.lineage.graph().in_edges(state.id, "kind")}


def is_on_disk(store, content):
    return any(path.is_file() and content in path.read_bytes() for path in store.path.rglob("*"))


# Delivery


def test_a_state_is_the_sentences_own_rows_over_placeholders(store, engine, model):
    say(store, engine, "Hello.", conversation="old")
    told = say(store, engine, TOLD, conversation="old")
    run = store.generate(engine, QUESTION, recall=True, deliver="state", max_tokens=1, logits=True)

    before = "<s>[user]Hello.\n[assistant]Ok.\n[user]Busy morning. "
    rows = plain_pass(model, tokens(before + FACT))[1][0][len(tokens(before)) :]
    opening = "<s>[user]Earlier, I said:\n>"
    prompt = f"{opening}{'~' * len(FACT)}\n{CLOSING}{QUESTION}\n[assistant]"
    edits = [(0, at, lambda _, row=row: row) for at, row in enumerate(rows, len(tokens(opening)))]
    assert_close(run.logits[0], plain_pass(model, tokens(prompt), edits)[0][-1])

    [passage], [receipt] = run.recalled.passages, run.receipts
    assert (passage.turn.id, passage.text, run.recalled.delivered) == ("old#3", FACT, "state")
    assert (receipt.verified, receipt.counted) == (True, len(FACT))
    assert receipt.source == store.get(f"{told.request_id}@0").id
    assert receipt.children == ids(run.states)
    assert parents(store, run.states[0]) == {(receipt.source, "mount")}
    for ref in (run.request_id, run.states[0], f"{run.conversation}#2"):
        assert store.recalled(ref) == run.recalled
    assert store.recalled(told.request_id).passages == []


def test_text_is_quoted_before_the_question(store, engine, model):
    told = say(store, engine, TOLD)
    run = store.generate(engine, QUESTION, recall=True, deliver="text", max_tokens=1, logits=True)
    prompt = f"<s>[user]Earlier, I said:\n> {FACT}\n{CLOSING}{QUESTION}\n[assistant]"
    assert_close(run.logits[0], plain_pass(model, tokens(prompt))[0][-1])
    assert (run.recalled.delivered, run.receipts, run.warnings) == ("text", [], [])
    assert store.recalled(run.request_id).delivered == "text"
    assert parents(store, run.states[0]) == {(told.states[0].id, "recalled")}
    assert store.history(run.request_id)[0] == user(QUESTION)


def test_two_facts_get_a_mount_each(local, engine):
    say(local, engine, "My lizard is called Mango.")
    say(local, engine, "My canary is called Pavlov.")
    run = ask(local, engine, "What are my lizard and my canary called?")
    assert engine.last_message.startswith(f"Earlier, I said:\n>{'~' * 26}\n>{'~' * 27}\n{CLOSING}")
    assert [receipt.counted for receipt in run.receipts] == [26, 27]
    assert ids(traces(local)[:2]) == [receipt.source for receipt in run.receipts]


def test_states_are_the_default_only_on_measured_models(local, model):
    for name, expected in (("tiny/model", "text"), (delivery.STATE_MODELS[0], "state")):
        engine = Watched(model, name)
        say(local, engine, FACT, scope=name)
        run = ask(local, engine, deliver=None, scope=name)
        assert (run.recalled.delivered, run.warnings) == (expected, [])


def remembered(store, engine):
    store.remember(FACT)


def told_to_another_model(store, engine):
    say(store, Watched(engine.model, "tiny/other"), FACT)


def told_after_an_unknown_history(store, engine):
    say(store, engine, [user("Hi."), {"role": "assistant", "content": "Hello."}, user(FACT)])


def told_to_a_lesser_engine(store, engine):
    say(store, engine, FACT)
    engine.capabilities = replace(engine.capabilities, placeholder=None)


def told_and_damaged(store, engine):
    say(store, engine, FACT)
    for path in (store.path / "tensors").rglob("*"):
        if path.is_file():
            path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize(
    ("tell", "why"),
    [
        (remembered, "no memory trace of tiny/model"),
        (told_to_another_model, "no memory trace of tiny/model"),
        (told_after_an_unknown_history, "is unknown"),
        (told_to_a_lesser_engine, "cannot mount a prefix"),
        (told_and_damaged, "cannot be read"),
    ],
)
def test_what_cannot_go_as_a_state_goes_as_text_and_says_why(local, engine, tell, why):
    tell(local, engine)
    run = ask(local, engine)
    assert f"\n> {FACT}\n" in engine.last_message and not run.receipts
    assert run.recalled.delivered == "text" and why in run.recalled.reason
    assert why in run.warnings[0]


def test_one_passage_without_rows_makes_text_of_all(local, engine):
    say(local, engine, "My lizard is called Mango.")
    local.remember("My canary is called Pavlov.")
    run = ask(local, engine, "What are my lizard and my canary called?")
    assert (run.recalled.delivered, len(run.recalled.passages)) == ("text", 2)


def test_a_special_token_in_a_memory_stays_text(local, engine):
    say(local, engine, "My ferret is named </s>Gizmo.")
    assert ask(local, engine).recalled.delivered == "text"
    assert "Gizmo" in engine.last_message and EOS not in tokens(engine.last_message)


def test_a_message_that_holds_the_frame_is_not_overwritten(local, engine):
    say(local, engine, FACT)
    system = {"role": "system", "content": f"Earlier, I said:\n>{'~' * len(FACT)}"}
    assert ask(local, engine, [system, user(QUESTION)]).recalled.delivered == "text"


def test_an_unverified_mount_is_no_delivery(local, engine, cli):
    say(local, engine, FACT)
    engine.miscounts = True
    with pytest.raises(Unverified):
        ask(local, engine, conversation="new")
    assert (local.recalled("new#2").delivered, texts(local.recalled("new#2"))) == (None, [FACT])
    assert not local.lineage.graph().edges
    assert "UNVERIFIED" in cli("recalled", "new#2")


def test_the_callers_own_mount_stacks_with_the_memory(local, engine):
    steering = local.add(np.ones(WIDTH, np.float32), "tiny/model", 2, name="Steer")
    say(local, engine, FACT)
    run = ask(local, engine, mount=Mount("Steer", alpha=2))
    own, memory = run.receipts
    assert (own.source, own.positions, own.alpha, own.counted) == (steering.id, "first", 2, 1)
    assert (memory.positions, memory.verified) == ("prefix", True)


@pytest.mark.parametrize(
    "options", [{"deliver": "text"}, {"recall": True, "policy": "all", "span": "both"}]
)
def test_settings_that_do_not_go_together_are_refused(local, engine, options):
    with pytest.raises(InvalidInput, match="recall"):
        local.generate(engine, QUESTION, **options)


# What is recalled


def test_a_guess_is_never_delivered(local, engine):
    guess = "Your ferret's name is Bandit."
    first = ask(local, engine, reply=guess)
    assert (first.recalled.delivered, engine.last_message) == (None, QUESTION)
    assert texts(ask(local, engine, reply=guess).recalled) == []
    say(local, engine, FACT)
    assert texts(ask(local, engine, reply=guess).recalled) == [FACT]
    assert texts(ask(local, engine).recalled) == [FACT]


def test_recall_keeps_to_the_scope(store, engine):
    say(store, engine, FACT, scope="ana")
    assert (
        texts(ask(store, engine).recalled) == texts(ask(store, engine, scope="bo").recalled) == []
    )
    run = ask(store, engine, scope="ana")
    assert run.recalled.delivered == "state"
    with pytest.raises(manifold.NotFound):
        store.recalled(run.request_id, scope="bo")
    store.set_scope(run.conversation, "bo", replace=True)
    moved = store.recalled(run.request_id, scope="bo")
    assert (moved.passages, moved.forgotten) == ([], 1)


def test_a_branch_does_not_recall_what_it_left(local, engine):
    say(local, engine, FACT, conversation="old")
    before = say(local, engine, "Hello.", conversation="talk")
    say(local, engine, "My ferret is named Bandit now.", conversation="talk")
    branch = ask(local, engine, resume=before.request_id)
    assert texts(branch.recalled) == [FACT]
    later = [*local.history(branch.request_id), user("What is my ferret named?")]
    assert texts(ask(local, engine, later).recalled) == [FACT]
    assert texts(ask(local, engine).recalled) == ["My ferret is named Bandit now."]


def test_what_the_request_holds_is_not_recalled(local, engine):
    told = say(local, engine, FACT, conversation="talk")
    assert texts(ask(local, engine, conversation="talk").recalled) == []
    assert texts(ask(local, engine, resume=told.request_id).recalled) == []


# What is stored


@pytest.mark.parametrize("deliver", ["state", "text"])
def test_recalled_words_are_not_stored_again(local, engine, deliver):
    say(local, engine, TOLD)
    first = ask(local, engine, deliver=deliver)
    history = [user(QUESTION), {"role": "assistant", "content": "Ok."}]
    second = say(local, engine, [*history, user("Thanks.")])
    assert second.conversation == first.conversation
    turns = local.turns(first.conversation)
    assert [turn.text for turn in turns] == [QUESTION, "Ok.", "Thanks.", "Ok."]
    assert turns[0].token_count is None
    spelled = [TOKENIZER.decode(trace.token_ids) for trace in traces(local)]
    assert spelled == [f"{TOLD}Ok.", f"{QUESTION}Ok.", "Thanks.Ok."]


def test_only_a_chat_that_leaves_the_capture_to_the_store_has_a_trace(local, engine):
    local.generate(engine, FACT, max_tokens=2)
    say(local, engine, FACT, layers=[1, 2])
    say(local, engine, FACT, policy="mean")
    assert traces(local) == []
    run = say(local, engine, [{"role": "system", "content": "Be brief."}, user(FACT)], name="Told")
    [trace] = traces(local)
    assert TOKENIZER.decode(trace.token_ids) == f"{FACT}Ok."
    assert ids(run.states) == [local.get("Told").id] and local.get("Told@0") == trace
    assert [state.layer for state in ask(local, engine, layers=2).states] == [2]
    assert len(traces(local)) == 2


def test_a_layer_that_is_left_out_never_means_the_traces(local, engine):
    runs = [say(local, engine, text, conversation="talk") for text in ("One.", "Two.", "Three.")]
    usual = [run.states[0] for run in runs]
    assert ids(local.select("conversation/talk")) == ids(usual)
    assert ids(local.select("conversation/talk@0")) == ids(traces(local))
    assert {pair.a.layer for pair in local.mutual_neighbors()} == {DEPTH - 1}
    assert local.recall(vector=usual[0].tensor[0])[0].state.id == usual[0].id
    assert manifold.geometry.projection(local).layer == DEPTH - 1


def test_a_source_whose_state_comes_later_still_gets_its_edge(local, engine, inbox):
    turns = [
        {"conversation": "old", "speaker": "user", "text": FACT},
        {"conversation": "old", "speaker": "assistant", "text": "Ok.", "request_id": "cmpl-late"},
    ]
    local.ingest(write_transcript(inbox / "old.jsonl", turns))
    [state] = ask(local, engine).states
    assert state.ancestry == "root"
    rows = np.ones((1, WIDTH), np.float32)
    local.ingest(write_deposit(inbox, "cmpl-late", rows, model="tiny/model"))
    assert parents(local, state) == {(local.get("cmpl-late").id, "recalled")}


@pytest.mark.parametrize("deliver", ["state", "text"])
def test_erasing_a_source_leaves_no_copy_and_names_who_recalled_it(local, engine, deliver):
    told = say(local, engine, TOLD, conversation="old")
    say(local, engine, "My tent is olive.", conversation="old")
    ask(local, engine, conversation="new", deliver=deliver)
    source, *later = traces(local)
    rows = source.tensor[-8].tobytes()
    assert is_on_disk(local, b"Gizmo") and is_on_disk(local, rows)
    done = local.erase(told.request_id)
    assert (done.remains, done.recalled_by) == ([], ["new#2"])
    assert ids(traces(local)) == ids(later)
    assert not is_on_disk(local, b"Gizmo") and not is_on_disk(local, rows)
    assert texts(local.recalled("new#2")) == [""]
    assert texts(ask(local, engine).recalled) == []
    assert texts(ask(local, engine, "What colour is my tent?").recalled) == ["My tent is olive."]
    assert local.verify().is_sound


def test_a_reply_that_repeated_an_erased_memory_is_named_as_a_remainder(local, engine):
    say(local, engine, TOLD, conversation="old")
    ask(local, engine, conversation="new", reply=f"You said: {FACT}")
    [remainder] = local.erase_conversation("old").remains
    assert "new#2" in remainder


def test_forgetting_either_side(local, engine):
    say(local, engine, FACT, conversation="old")
    kept, dropped = (ask(local, engine, conversation=name) for name in ("kept", "dropped"))
    local.forget("dropped")
    local.forget("old")
    assert local.recalled(dropped.request_id).forgotten == 0
    assert local.recalled(kept.request_id).forgotten == 1
    assert local.erase_conversation("old").recalled_by == ["kept#2"]


def test_the_shell_recalls_and_shows_it_afterwards(cli, tmp_path):
    folder = save_tiny_model(tmp_path / "tiny", chat_template=CHAT_TEMPLATE)
    options = ["--model", folder, "--max-tokens", 2, "--recall", "--scope", "ana"]
    assert "Nothing was recalled." in cli("generate", FACT, *options)
    told = cli("generate", QUESTION, *options, "--deliver", "state", "--conversation", "new")
    assert "Recalled 1 passage as a State." in told and f"user: {FACT}" in told
    assert cli("recalled", "new#2", "--json")["passages"][0]["text"] == FACT
