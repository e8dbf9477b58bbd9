"""An erasure reaches every copy of a turn's words, and they do not come back."""

import json
import threading
import zlib

import numpy as np
import pytest
import safetensors.numpy

import manifold
from manifold.codecs import u24
from manifold.ingest.sources import SourceFile
from manifold.propositions import extractor
from manifold.recall import semantic
from manifold.schemas.exchanges import Exchange, Recording, SpoolEntry
from manifold.storage.byte_search import Needles
from manifold.storage.spool import Spool
from tests.health.test_erase import SECRET, places_of
from tests.support import dialogue, write_deposit, write_transcript

ANSWER = "Understood: zanzibarquux opens the vault, and I shall tell nobody at all."
OPENING = ["Good morning, which day of the week is it today?", "It is Tuesday, I believe."]
TALK = [*OPENING, SECRET, ANSWER, "And how is the weather?", "Rain is due by the evening."]


def tokenize(text):
    """A token for every two characters."""
    return [zlib.crc32(text[at : at + 2].encode()) % 150_000 for at in range(0, len(text), 2)]


def exchange(request, *texts, system=None, **fields):
    """An exchange whose last text is the reply."""
    speakers = ["user", "assistant"] * len(texts)
    messages = [{"speaker": s, "text": t} for s, t in zip(speakers, texts[:-1], strict=False)]
    messages[:0] = [{"speaker": "system", "text": system}] if system else []
    prompt = [token for message in messages for token in [1, *tokenize(message["text"]), 2]]
    fields |= {"prompt_token_ids": prompt, "token_ids": tokenize(texts[-1])}
    fields = {"model": "org/m", "request_id": request, "messages": messages} | fields
    return Exchange(reply=texts[-1], **fields)


def deposit(given, span=None, layers=(3,)):
    """An exchange's deposit: one row for each layer, or a trace of its `reply` or of `all`."""
    prompt, read = given.prompt_token_ids, given.prompt_token_ids + given.token_ids
    first = {None: len(read) - 2, "reply": len(prompt) - 1, "all": 0}[span]
    cells = [(at, layer) for at in range(first, len(read) - 1) for layer in layers]
    rng = np.random.default_rng(list(given.request_id.encode()))
    tensors = {
        "residual": rng.normal(size=(len(cells), 8)).astype(np.float32),
        "residual.index": np.float32([(at + 1 - len(prompt), layer) for at, layer in cells]),
        "manifold.token_ids": np.int32([read[at] for at, _ in cells]),
    }
    metadata = {"format": "sigcap-v1", "token_reduce": "all" if span else "last"}
    metadata |= {"model": given.model, "request_id": f"{given.request_id}-0123abcd"}
    name = f"{given.request_id}.safetensors"
    return SourceFile(name, "deposit", safetensors.numpy.save(tensors, metadata))


def send(store, given, span=None, layers=(3,), captured=True):
    deposits = [deposit(given, span, layers)] if captured else []
    return store.backend.record_exchanges(Recording(exchanges=[given]), deposits)


def converse(store, texts=TALK, name="chat", **options):
    for end in range(2, len(texts) + 1, 2):
        send(store, exchange(f"{name}{end // 2}", *texts[:end], conversation=name), **options)


def places_of_secret(store):
    """Where any file holds the words: as text, as index terms, or as a turn's or trace's tokens."""
    runs = [tokenize(text)[at : at + 4] for text in (SECRET, ANSWER) for at in (2, 8, 14, 20)]
    tokens = [form for run in runs for form in (u24.encode(run), np.int32(run).tobytes())]
    in_json = [json.dumps(run, separators=(",", ":"))[1:-1].encode() for run in runs]
    return places_of(store, b"zanzibarqu", *tokens, *in_json)


def require_gone(store, done=None):
    assert done is None or done.remains == []
    assert store.search_text("zanzibarquux") == []
    assert not any("zanzibar" in each.model_dump_json() for each in store.propositions())
    assert places_of_secret(store) == set()


def texts_of(store, conversation):
    return [turn.text for turn in store.turns(conversation)]


# Deferred work


@pytest.mark.parametrize("work", ["ingest", "extract again"])
def test_an_erasure_during_extraction_leaves_nothing(local, inbox, monkeypatch, work):
    write_deposit(inbox, "talk1")
    write_transcript(inbox / "t.jsonl", dialogue("talk", SECRET, ANSWER))
    if work == "extract again":
        local.ingest(inbox)
    extract, done = extractor.extract_propositions, []

    def erase_meanwhile(text):
        if not done:
            with manifold.open(local.path) as other:
                done.append(other.erase("talk1"))
        return extract(text)

    monkeypatch.setattr(extractor, "extract_propositions", erase_meanwhile)
    local.ingest(inbox) if work == "ingest" else local.extract_again()
    require_gone(local, *done)


def test_a_state_that_is_erased_before_its_turns_come_keeps_them_out(local, inbox):
    local.ingest(write_deposit(inbox, "talk2"))
    given = exchange("chat1", SECRET, ANSWER, conversation="chat", reasoning=SECRET)
    local.backend.record_exchanges(Recording(), [deposit(given)])
    assert [local.erase(ref).turns for ref in ("chat1", "talk2")] == [0, 0]

    report = local.ingest(write_transcript(inbox / "t.jsonl", dialogue("talk", *TALK)))
    assert "left out of 2 turns" in report.skipped[0].reason
    assert "repeats words that were erased" in send(local, given).warnings[-1]
    assert texts_of(local, "talk") == [*OPENING, "", "", *TALK[4:]]
    assert texts_of(local, "chat") == ["", ""]
    require_gone(local)


def test_a_search_by_meaning_that_began_earlier_leaves_no_embedding(local, monkeypatch):
    converse(local)
    mark = np.linspace(1, 2, 384, dtype=np.float32)
    has_begun, is_committed = threading.Event(), threading.Event()

    def embed(texts, contexts=None):
        has_begun.set()
        assert is_committed.wait(30)
        eraser.join(1)  # It ends now only if it does not wait for this search.
        no_tokens = (np.zeros((0, 384)), np.zeros(0, int), [])
        return [semantic.Embedding(mark * ("zanzibar" in text), *no_tokens) for text in texts]

    def erase():
        assert has_begun.wait(30)
        with manifold.open(local.path) as other:
            other.erase("chat2")

    def watch():
        while texts_of(local, "chat")[2]:
            has_begun.wait(30)
        is_committed.set()

    monkeypatch.setattr(semantic, "embed", embed)
    threads = [eraser := threading.Thread(target=erase), threading.Thread(target=watch)]
    for thread in threads:
        thread.start()
    local.search_text("vault", semantic=True)
    for thread in threads:
        thread.join()
    assert places_of(local, mark.tobytes()[:64]) == set()


def test_another_open_store_stops_finding_it(local):
    converse(local)
    with manifold.open(local.path) as other:
        assert other.search_text("zanzibarquux")
        local.erase("chat2")
        require_gone(other)


# Later turns and branches


def remove_first(store):
    store.remove("chat2")


def cut_edges(store):
    store.lineage.unlink("chat2", "chat3")


def forget_first(store):
    store.forget("chat")


def remove_and_forget(store):
    store.remove_many(["chat2", "chat3"])
    store.forget("chat")


@pytest.mark.parametrize("is_branch_late", [False, True])
@pytest.mark.parametrize("before", [remove_first, cut_edges, forget_first, remove_and_forget])
def test_every_later_prompt_loses_its_tokens(local, before, is_branch_late):
    converse(local, [*TALK, "Thank you kindly.", "You are welcome."])
    send(local, exchange("early", *OPENING, "What is the time?", "Nine."))
    if is_branch_late:
        before(local)
    branch = [*TALK, "Will it snow?", "No, it will not."]
    send(local, exchange("near", *TALK[:4], "Is it windy?", "Not very."))
    send(local, exchange("far", *branch), captured=False)
    send(local, exchange("further", *branch, "Are you sure?", "Quite."))
    if not is_branch_late:
        before(local)
    assert places_of_secret(local)

    require_gone(local, local.erase("chat2"))
    early = exchange("early", *OPENING, "What is the time?", "Nine.")
    assert local.tokens(local.get("early").conversation, 1).token_ids == early.prompt_token_ids
    *_, last = local.turns(local.get("further").conversation)
    assert local.tokens(last.conversation, last.position).token_ids == tokenize("Quite.")


@pytest.mark.parametrize("removed", ["State", "model"])
def test_a_branch_that_names_a_removed_state_by_a_short_id_loses_its_tokens(local, removed):
    first, second, branch = (f"0_chatcmpl-{letter * 32}" for letter in "abc")
    ((state,),) = send(local, exchange(first, SECRET, ANSWER)).states
    send(local, exchange(second, SECRET, ANSWER, "Good.", "Bye."))
    local.remove(state) if removed == "State" else local.remove_model("org/m")
    send(local, exchange(branch, SECRET, ANSWER, "Is it windy?", "Not very."))
    require_gone(local, local.erase(state))


def test_a_prompt_that_was_only_read_loses_its_tokens(local):
    converse(local, TALK[:4])
    read = exchange("read", *TALK).model_copy(update={"reply": None, "token_ids": None})
    send(local, read, captured=False)
    require_gone(local, local.erase("chat2"))
    assert texts_of(local, "chat")[4:] == TALK[4:5]


@pytest.mark.parametrize("is_forgotten", [False, True])
def test_a_conversation_without_states_is_erased_across_its_branches(store, local, is_forgotten):
    converse(local, captured=False)
    send(local, exchange("near", *TALK[:4], "Is it windy?", "Not very."), captured=False)
    if is_forgotten:
        store.forget("chat")
    done = store.erase_conversation("chat")
    assert (done.state, done.states, done.turns) == (None, [], 6)
    assert "Later turns lost the tokens that spelled it out: chat~2#1." in done.notes
    assert texts_of(store, "chat~2") == ["Is it windy?", "Not very."]

    late = deposit(exchange("chat2", *TALK[:4]))
    (warning,) = local.backend.record_exchanges(Recording(), [late]).warnings
    assert "erased" in warning and "--" not in warning
    assert store.states() == []
    require_gone(local, done)
    with pytest.raises(manifold.NotFound):
        store.erase_conversation("no such thing")


def test_the_command_erases_a_conversation(local, cli):
    converse(local)
    cli("rm", "--conversation", "chat", status=2)
    assert "3 States and the text of 6 turns" in cli("rm", "--conversation", "chat", "--erase")
    require_gone(local)


def test_traces_that_hold_the_words_go_and_are_named(local):
    send(local, exchange("before", *OPENING), "all")
    send(local, exchange("secret", *TALK[:4]), "reply", layers=(3, 4))
    send(local, exchange("whole", *TALK), "all")
    send(local, exchange("reply", *TALK, "Thank you.", "You are welcome."), "reply")
    part = local.derive.slice("whole", slice(20, 90))
    row = local.derive.reduce("whole", "first")
    local.lineage.unlink("whole", part)
    asked, *others = [local.get(ref) for ref in ("secret@3", "secret@4", "whole", part)]

    done = local.erase(asked)
    assert {*done.states} == {state.id for state in (asked, *others)}
    assert all(str(state) in " ".join(done.notes) for state in (*others, row))
    assert {state.request_id for state in local.states()} == {
        *("before-0123abcd", "reply-0123abcd", None)
    }
    require_gone(local, done)


def test_a_transcripts_tokens_go_only_where_they_hold_the_history(local, inbox):
    lines = dialogue("talk", *TALK)
    for number, line in enumerate(lines):
        spoken = TALK[number : number + 1] if number % 2 else TALK[: number + 1]
        line["token_ids"] = [token for text in spoken for token in tokenize(text)]
    write_deposit(inbox, "talk2")
    write_transcript(inbox / "t.jsonl", lines)
    local.ingest(inbox)
    done = local.erase("talk2")
    assert local.ingest(inbox).failed == []
    has_tokens = [turn.token_count is not None for turn in local.turns("talk")]
    assert has_tokens == [True, True, False, False, False, True]
    require_gone(local, done)
    local.ingest(inbox, restore=True)
    assert local.tokens("talk", 5).token_ids == lines[4]["token_ids"]


# The same history, again


RESENT = {
    "continued": lambda: exchange("again", *TALK, "Anything else?", "Nothing."),
    "regenerated": lambda: exchange("again", *TALK[:3], "Noted."),
    "repeated": lambda: exchange("again", *TALK[:4]),
    "another system prompt": lambda: exchange("again", *TALK, system="Be brief."),
    "another model": lambda: exchange("again", *TALK, model="org/other"),
    "a window": lambda: exchange("again", *TALK[2:]),
}


@pytest.mark.parametrize("is_forgotten", [False, True])
@pytest.mark.parametrize("how", RESENT)
def test_a_history_that_is_sent_again_is_not_stored_again(local, how, is_forgotten):
    converse(local)
    local.erase("chat2")
    if is_forgotten:
        local.forget("chat")
    given = RESENT[how]()
    recorded = send(local, given, "all")
    assert recorded.states == [[]] and "repeats words that were erased" in recorded.warnings[-1]
    texts = [message.text for message in given.messages if message.speaker != "system"]
    following = exchange("then", *texts, given.reply, "Umbrella?", "Take one.", model=given.model)
    assert send(local, following, "reply").states != [[]]
    assert "Umbrella?" in [hit.turn.text for hit in local.search_text("umbrella")]
    require_gone(local)


@pytest.mark.parametrize("how", ["another model", "a window"])
def test_a_copy_that_was_sent_before_the_erasure_goes_with_it(local, how):
    converse(local)
    (name,) = send(local, RESENT[how](), "all").conversations
    done = local.erase("chat2")
    assert done.turns == 4 and texts_of(local, name)[-4:] == ["", "", *TALK[4:]]
    require_gone(local, done)


def test_a_trace_that_came_before_its_exchange_goes_when_that_comes(local):
    converse(local)
    local.erase("chat2")
    given = RESENT["continued"]()
    local.backend.record_exchanges(Recording(), [deposit(given, "all")])
    assert "is erased too" in send(local, given, captured=False).warnings[-1]
    require_gone(local)


def test_a_trace_that_a_later_transcript_gives_away_is_erased(local, inbox):
    send(local, exchange("talk2", SECRET, ANSWER))
    local.erase("talk2")
    local.backend.record_exchanges(Recording(), [deposit(exchange("talk3", *TALK), "all")])
    report = local.ingest(write_transcript(inbox / "t.jsonl", dialogue("talk", *TALK)))
    assert "held erased words" in report.skipped[-1].reason and local.states() == []
    require_gone(local)


def test_what_others_happen_to_say_too_is_still_stored(local):
    system = "You are the help desk of a small shop, and you answer in one sentence."
    send(local, exchange("ana1", "Hello.", "Hi there.", system=system, conversation="ana"))
    send(local, exchange("ana2", "Hello.", "Hi there.", SECRET, "Yes.", system=system))
    local.erase_conversation("ana")
    texts = ["Hello.", "Hi there.", "Are you open?", "Yes.", "Until when?", "Six."]
    for end in (2, 4, 6):
        given = exchange(f"ben{end}", *texts[:end], system=system, conversation="ben")
        assert send(local, given).warnings == []
    assert texts_of(local, "ben") == [system, *texts]
    assert local.tokens("ben", 6).token_ids == given.prompt_token_ids


HELP_DESK = "You are the help desk of a small clinic, and you answer in one sentence."
COMMON = ["How do I book an appointment with a doctor?", "Call the front desk.", "Thanks!", "Bye."]


def chat_at_the_desk(store, name, texts, start=2):
    for end in range(start, len(texts) + 1, 2):
        send(store, exchange(f"{name}{end}", *texts[:end], system=HELP_DESK, conversation=name))


@pytest.mark.parametrize("before", [[], ["My knee hurts.", "Rest it."]])
def test_someone_else_who_later_asks_the_same_loses_nothing(local, before):
    chat_at_the_desk(local, "cleo", OPENING)
    chat_at_the_desk(local, "ben", before)
    chat_at_the_desk(local, "ana", [*COMMON, SECRET, ANSWER])
    done = local.erase_conversation("ana")
    require_gone(local, done)
    assert "same system prompt" in " ".join(done.notes)
    chat_at_the_desk(local, "ben", [*before, *COMMON], start=len(before) + 2)
    assert texts_of(local, "ben") == [HELP_DESK, *before, *COMMON]


def test_a_short_opening_stays_out_under_its_own_conversations_name(local):
    send(local, exchange("first", "PIN Yak4417", "Noted.", conversation="ana"))
    local.erase_conversation("ana")
    send(local, exchange("again", "PIN Yak4417", "Got it.", conversation="ana"))
    assert places_of(local, b"Yak4417") == set()


def test_a_conversation_that_was_forgotten_whole_leaves_no_index_terms(local, inbox):
    local.ingest(write_transcript(inbox / "t.jsonl", dialogue("talk", SECRET, ANSWER)))
    local.forget("talk")
    require_gone(local, local.erase_conversation("talk"))


def test_erasing_a_conversation_names_the_branches_that_keep_words(local):
    converse(local, TALK[2:])
    send(local, exchange("fork", *TALK[2:4], "My brother is ill.", "Sorry.", conversation="chat"))
    local.erase("chat1")
    assert "own words: chat~2." in " ".join(local.erase_conversation("chat").notes)


def test_a_prompt_that_is_given_on_purpose_is_stored(local):
    send(local, exchange("first", SECRET, ANSWER))
    local.erase("first")
    assert send(local, exchange("second", SECRET, "Noted.", deliberate=True)).warnings == []
    assert send(local, exchange("third", SECRET, "Noted.", "Good.", "Bye.")).warnings == []
    assert texts_of(local, "second") == [SECRET, "Noted.", "Good.", "Bye."]


@pytest.mark.parametrize("prefix", ["", "copy-"])
def test_a_transcript_does_not_bring_it_back_after_forget_or_under_another_name(
    local, inbox, prefix
):
    lines = [{"conversation": "c", "speaker": "ana", "text": text} for text in ("Hi.", *TALK[2:4])]
    local.ingest(path := write_transcript(inbox / "t.jsonl", lines))
    local.erase_conversation("c")
    local.forget("c")
    assert "left out of 3" in local.ingest(path, conversation_prefix=prefix).skipped[0].reason
    require_gone(local)
    local.ingest(path, conversation_prefix=prefix, restore=True)
    assert texts_of(local, f"{prefix}c") == ["Hi.", SECRET, ANSWER]


# Other copies


def test_the_spool_keeps_none_of_it_and_loses_nothing_else(local):
    converse(local, TALK[:2])
    spool = Spool(local.path, "captures")
    waiting = [exchange(f"chat{end // 2}", *TALK[:end]) for end in (4, 6)]
    refused = exchange("refused", *TALK[:4], "Is it windy?", "Not very.")
    *_, last = [
        spool.put(SpoolEntry(exchanges=[each]).model_dump_json().encode())
        for each in (*waiting, refused)
    ]
    kept = spool.set_aside(last)
    (spool.folder / "killed.new").write_text(SECRET)
    local.backend.record_exchanges(Recording(), [deposit(waiting[0])])
    assert "spool" in places_of_secret(local)

    require_gone(local, local.erase("chat2"))
    assert texts_of(local, "chat") == [*OPENING, "", "", *TALK[4:]]
    assert len(list(spool)) == 2 and "Not very." in kept.read_text()


def test_forced_tokens_go(local):
    send(local, exchange("forced", SECRET, ANSWER, sampling={"forced": tokenize(ANSWER)}))
    require_gone(local, local.erase("forced"))


def test_remains_names_quotes_tokens_and_files(local, inbox):
    said = f'She wrote "naïve" twice.\n{SECRET} That was all that she had to say.'
    converse(local, [said, ANSWER, "Say it again.", f"As you said: {SECRET}"])
    line = {"conversation": "ids", "speaker": "x", "text": "", "token_ids": tokenize(ANSWER)}
    local.ingest(write_transcript(inbox / "t.jsonl", [line]))
    local.backend.record_exchanges(Recording(), [deposit(exchange("loose", "?", ANSWER), "reply")])
    (local.path / "note.json").write_text(json.dumps(said))

    found = local.erase("chat1").remains
    assert [line.split(". ")[0] for line in found] == [
        f"Other States hold it in their token ids, text or metadata: {local.get('loose')}",
        "Later turns quote it: chat#4",
        "Other turns hold its tokens: ids#1",
        f"{local.path / 'note.json'} still holds some of its bytes",
    ]


def test_a_second_erasure_still_names_an_equal_turn(local):
    converse(local)
    send(local, exchange("other", SECRET, "Noted."))
    assert local.erase("chat2").remains == local.erase("chat2").remains != []
    require_gone(local, local.erase("other"))


def test_needles_are_found_at_every_offset_and_never_across_rows():
    rng = np.random.default_rng(0)
    needles = [rng.bytes(size) for size in (10, 14, 15, 16, 23, 200)]
    rows = {(at, each): bytes(at) + each for at in range(9) for each in needles}
    halves = [("head", needles[-1][:100]), ("tail", needles[-1][100:])]
    found = Needles(needles).in_rows([*rows.items(), *halves])
    assert found == {key: {key[1]} for key in rows}


@pytest.mark.slow
def test_an_experiment_loses_the_item_and_at_last_its_plan(local, tmp_path):
    from tests.support.tiny_models import tiny_engine

    items = f'{{ source = "Red.", prompt = "{SECRET}" }}, {{ source = "Blue.", prompt = "So" }}'
    (path := tmp_path / "trial.toml").write_text(
        f'max_tokens = 2\narms = ["none", "source"]\nitems = [{items}]\n[[sweep]]\nlayer = 1\n'
    )
    control, mounted, *others = manifold.experiments.run(local, path, tiny_engine()).runs
    done = local.erase(control.children[0])
    assert "experiment" in done.remains[-1] and "lost the runs" in " ".join(done.notes)
    assert manifold.experiments.report(local, "trial").runs == others
    require_gone(local, local.erase(mounted.children[0]))
    assert manifold.experiments.ls(local) == []


@pytest.mark.slow
def test_a_study_goes_with_one_of_its_states(local, tmp_path):
    from tests.support.tiny_models import save_tiny_model

    (tmp_path / "hi.txt").write_text(f"{SECRET}\nho\n")
    manifold.geometry.run(local, tmp_path / "hi.txt", save_tiny_model(tmp_path / "m"), max_tokens=0)
    done = local.erase_conversation(local.search_text("zanzibarquux")[0].turn.conversation)
    assert manifold.geometry.ls(local) == [] and "The study" in " ".join(done.notes)
    require_gone(local, done)
