"""Merging conversations: which are one, whose they are, and what an erasure keeps out."""

import json

import numpy as np
import pytest

import manifold
from manifold import limits
from tests.merge import brought, codes, contents, history, is_on_disk, say, spoken
from tests.support import chat, dialogue, ids, write_deposit, write_transcript

SECRET = "My passport number is X1234567, do not share it."


@pytest.fixture(autouse=True)
def small_bundles(monkeypatch):
    """So that turns refer to others both within a bundle and across bundles."""
    monkeypatch.setattr(limits, "MERGED", 2)


def ingest(store, *conversations):
    turns = [turn for each in conversations for turn in each]
    report = store.ingest(write_transcript(store.path.parent / "chat.jsonl", turns))
    assert not report.failed


def plain(name, *texts, **first_turn):
    """A transcript without request ids."""
    return [turn | {"request_id": None} for turn in dialogue(name, *texts, **first_turn)]


def test_a_chat_grows_across_merges_and_goes_on_here(local, source):
    say(local, "own", "Mine.", "Yes.")  # So that the two stores' keys differ.
    say(source, "r1", "One.", "A.", conversation="chat", scope="ana")
    say(source, "p1", "Plan.", "Step 1.", reply_key="k")
    local.merge(source)
    say(source, "r2", "One.", "A.", "Two.", "B.", conversation="chat", scope="ana")
    say(source, "r3", "One.", "A.", "Other.", "C.", conversation="chat", scope="ana")
    say(source, "p2", "Plan.", "Step 1.", "Result.", "Done.", reply_key="k")
    assert source.merge(local, "p1").ok  # It has only the first pass.
    assert brought(local.merge(source)) == (3, 6, 0, 0)
    assert brought(local.merge(source)) == (0, 0, 0, 0)
    assert brought(source.merge(local)) == (1, 2, 0, 0)
    assert contents(local) == contents(source)

    state = say(local, "r4", "One.", "A.", "Two.", "B.", "Three.", "D.", scope="ana")
    assert (state.conversation, state.ancestry) == ("chat", "recorded")
    assert local.verify().is_sound


def test_a_chat_that_went_on_in_both_stores_branches_once(local, source):
    say(source, "r1", "One.", "A.", conversation="chat")
    local.merge(source)
    mine = say(local, "here", "One.", "A.", "Here.", "B.", conversation="chat")
    say(source, "r2", "One.", "A.", "There.", "C.", conversation="chat")
    assert codes(local.merge(source).notes) == ["branched"]
    last = say(source, "r3", "One.", "A.", "There.", "C.", "On.", "D.", conversation="chat")
    assert not local.merge(source).notes
    assert spoken(local) == {
        "chat": ["One.", "A.", "Here.", "B."],
        "chat~2": ["There.", "C.", "On.", "D."],
    }
    source.merge(local)
    for state in (mine, last):
        assert history(local, state.id) == history(source, state.id) != None  # noqa: E711
    assert brought(local.merge(source)) == brought(source.merge(local)) == (0, 0, 0, 0)
    local.forget("chat~2")
    assert local.merge(source).turns == 0


@pytest.mark.parametrize("is_recorded", [True, False])
def test_two_conversations_with_one_label_stay_apart(local, source, is_recorded):
    for store, request, scope, text in [
        (local, "a", None, "Mine."),
        (source, "b", None, "Theirs."),
        (local, "c", "ana", "My PIN is 1111."),
        (source, "d", "bob", "My PIN is 2222."),
    ]:
        name = "help" if scope else "chat"
        if is_recorded:
            say(store, request, "Hello.", text, conversation=name, scope=scope)
        else:
            ingest(store, plain(name, "Hello.", "Hi.", text, scope=scope))
    assert codes(local.merge(source).notes) == ["renamed"] * 2
    assert {name: texts[-1] for name, texts in spoken(local).items()} == {
        "chat": "Mine.",
        "chat~2": "Theirs.",
        "help": "My PIN is 1111.",
        "help@bob": "My PIN is 2222.",
    }
    assert local.turns("help", scope="bob")[-1].text == "My PIN is 2222."
    assert {hit.turn.conversation for hit in local.search_text("PIN", scope="ana")} == {"help"}
    source.merge(local)
    assert brought(local.merge(source)) == brought(source.merge(local)) == (0, 0, 0, 0)


def test_a_scope_that_was_given_here_stays_and_another_one_clashes(local, source):
    say(source, "r1", "One.", "A.", conversation="open")
    say(source, "b1", "Uno.", "A.", conversation="moved", scope="bob")
    ingest(source, plain("file", "Hello."))
    local.merge(source)
    local.set_scope(["open", "moved", "file"], "ana", replace=True)
    say(source, "r2", "One.", "A.", "Two.", "B.", conversation="open")
    say(source, "b2", "Uno.", "A.", "Bob's.", "B.", conversation="moved", scope="bob")
    say(source, "b3", "Uno.", "A.", "Bob's fork.", "C.", conversation="moved", scope="bob")
    ingest(source, plain("file", "Hello.", "Anyone's."))

    report = local.merge(source)
    assert {each.subject for each in report.clashes} == {"moved", "moved~2", "file"}
    assert spoken(local) == {
        "open": ["One.", "A.", "Two.", "B."],
        "moved": ["Uno.", "A."],
        "file": ["Hello."],
    }
    assert {each.scope for each in local.conversations()} == {"ana"} and report.states == 1
    source.set_scope(["open", "moved", "file"], "ana", replace=True)
    assert local.merge(source).ok and contents(local) == contents(source)


def test_a_request_id_that_another_chat_has_here_is_a_clash(local, source):
    say(local, "r1", "Ana's.", "A.", scope="ana")
    theirs = say(source, "r1", "Bob's.", "B.", scope="bob")
    before = contents(local)
    assert codes(local.merge(source).clashes) == ["conversation"]
    assert contents(local) == before
    assert codes(local.merge(source, source.derive.normalize(theirs)).clashes) == ["state"]


def test_a_selection_brings_its_own_line_and_nothing_said_later(local, source):
    say(source, "r1", "One.", "A.", conversation="chat")
    say(source, "r2", "One.", "A.", "Later.", "B.", conversation="chat")
    fork = say(source, "r3", "One.", "A.", "Fork.", "C.", conversation="chat")
    note = source.remember("A note.")
    assert local.merge(source, fork).states == 2
    assert spoken(local) == {"chat": ["One.", "A."], "chat~2": ["Fork.", "C."]}
    assert history(local, fork) == source.history(fork)
    assert local.merge(source, f"conversation/{note.conversation}").turns == 1
    local.merge(source)
    assert contents(local) == contents(source)


def test_transcripts_bring_their_cuts_parents_and_imported_propositions(local, source, inbox):
    for request in "abcd":
        write_deposit(inbox, request)
    source.ingest(inbox)
    ingest(source, chat("side", "d", parent="b"), plain("chat", "Go on.", "Reply 1."))
    local.merge(source)
    ingest(source, chat("chat", "a", "b", "c"))
    source.lineage.unlink("b", "c")
    given = {"conversation": "chat", "position": 1, "text": "Go on", "kind": "decision"}
    (inbox / "given.jsonl").write_text(json.dumps(given))
    source.import_propositions(inbox / "given.jsonl")
    assert local.merge(source).ok
    assert contents(local) == contents(source)


def test_a_conversation_that_was_forgotten_here_stays_out(local, source):
    say(source, "r1", "One.", "A.", conversation="chat")
    ingest(source, plain("file", "Hello.", "Hi."))
    local.merge(source)
    for name in ("chat", "file"):
        local.forget(name)
    say(source, "r2", "One.", "A.", "On.", "C.", conversation="chat")
    fork = say(source, "r3", "One.", "A.", "Two.", "B.", conversation="chat")
    ingest(source, plain("file", "Hello.", "Hi.", "More."))
    assert codes(local.merge(source).notes) == ["forgotten"] * 2
    assert spoken(local) == {"chat~2": ["Two.", "B."]} and history(local, fork) is None


@pytest.mark.parametrize("then_forget", [False, True])
def test_erased_words_do_not_come_back_in_any_form(local, source, then_forget):
    first = say(source, "r1", SECRET, "Noted.", conversation="chat", traced=True)
    local.merge(source)
    local.erase_conversation("chat")
    if then_forget:
        local.forget("chat")

    traces = [
        say(source, "r2", SECRET, "Noted.", "Two.", "B.", conversation="chat", traced=True),
        say(source, "r3", SECRET, "Noted.", "Fork.", "C.", conversation="chat", traced=True),
        say(source, "r4", "Hi.", "Hey.", SECRET, "Noted.", "Resent.", "D.", traced=True),
    ]
    traces.append(source.derive.slice(first, [0, 1]))
    traces.append(source.derive.normalize(traces[-1]))
    ingest(source, plain("copy", SECRET, "Fine."))
    kept = source.add(np.ones(8, "f4"), "org/m", 3, text=SECRET)

    local.merge(source, source.derive.mean([traces[1]]))
    local.merge(source)
    assert not is_on_disk(local, b"X1234567")
    assert not any(is_on_disk(local, trace.tensor[0].tobytes()) for trace in traces)
    assert [state.rows for state in local.states()] == [1, 1] and local.get(kept.id).text is None
    assert set(map(bytes, contents(local)["tokens"])) - {b"B."} == {b"C.", b"D."}
    assert spoken(local)["chat~2"] == ["Fork.", "C."] and spoken(local)["copy"] == ["", "Fine."]
    assert local.verify().is_sound


@pytest.mark.parametrize("forgotten", [["chat"], ["chat~2", "resent"], ["chat", "chat~2"]])
def test_erased_words_stay_out_though_the_source_forgot_what_read_them(local, source, forgotten):
    said = ["Hello.", "Hi.", SECRET, "Noted."]
    say(source, "r0", *said[:2], conversation="chat")
    say(source, "r1", *said, conversation="chat")
    local.merge(source)
    local.erase("r1")

    def trace(request, *texts, conversation="chat"):
        return say(source, request, *texts, conversation=conversation, traced=True)

    readers = [
        trace("r2", *said, "Two.", "B."),
        trace("r3", *said, "Fork.", "C."),
        trace("r4", *said, "Fork.", "C.", "On.", "D."),
        trace("r5", *said, "Fork.", "C.", "Fork again.", "E."),
        trace("r6", "Hey.", "Yes?", *said[2:], "Resent.", "F.", conversation="resent"),
    ]
    readers.append(source.derive.slice(readers[0], [0, 1]))
    innocent = [
        trace("r7", *said[:2], "Before it.", "G."),
        trace("r8", "Unrelated.", "H.", conversation="other"),
    ]
    for name in [*forgotten, "other"]:
        source.forget(name)

    report = local.merge(source)
    assert ids(each for each in local.states() if each.rows > 1) == ids(innocent)
    assert not any(is_on_disk(local, each.tensor[0].tobytes()) for each in readers)
    assert not any(b"X1234567" in bytes(tokens) for tokens in contents(local)["tokens"])
    named = {note.subject.split()[-1][:2] for note in report.notes if note.code == "erased"}
    assert named & {"r2", "r3"} and not named & {"r7", "r8"} and report.removed == 7
    assert brought(local.merge(source)) == (0, 0, 0, 0) and local.verify().is_sound


def test_an_ancestor_that_read_erased_words_stays_out_though_its_turns_do_not_come(local, source):
    say(local, "mine", SECRET, "Noted.", conversation="chat")
    local.erase_conversation("chat")
    reader = say(source, "r1", SECRET, "Noted.", "Two.", "B.", traced=True)
    innocent = say(source, "r2", "Buy milk.", "Noted.", "Two.", "C.", traced=True)
    report = local.merge(source, source.derive.mean([reader, innocent]))
    assert ids(each for each in local.states() if each.rows > 1) == [innocent.id]
    assert codes(report.notes) == ["erased"]


def test_an_erasure_in_the_source_is_reported_and_takes_nothing(local, source):
    state = say(source, "r1", SECRET, "Noted.", conversation="chat", traced=True)
    local.merge(source)
    source.erase_conversation("chat")
    later = say(source, "r2", SECRET, "Noted.", "Two.", "B.", conversation="chat")
    assert codes(local.merge(source).notes) == ["erased_in_source"]
    assert ids(local.states()) == [state.id, later.id]
    assert spoken(local)["chat"] == [SECRET, "Noted.", "Two.", "B."]
    with manifold.open(local.path.with_name("third")) as third:
        third.merge(source)
        assert contents(third) == contents(source)
