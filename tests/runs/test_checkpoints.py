"""Checkpoints in the store: what is used and when, what they take on disk, and what takes them."""

import os
import shutil

import numpy as np
import pytest
import torch

import manifold
from manifold import limits
from manifold.runs import checkpoint_records
from tests.health.test_erase import places_of
from tests.runs.test_resume import Parrot
from tests.support import dialogue, write_transcript
from tests.support.tiny_models import (
    CHAT_TEMPLATE,
    assert_close,
    plain_pass,
    tiny_engine,
    tiny_model,
    tiny_tokenizer,
)

SECRET = "My vault code is zanzibarquux."
TOKENIZER = tiny_tokenizer(CHAT_TEMPLATE)


class Chat:
    """A tiny model on a store. Its replies are given, so that they are text."""

    def __init__(self, store, family="llama", **changes):
        self.store, self.model = store, tiny_model(family, **changes)
        self.engine = tiny_engine(self.model, tokenizer=TOKENIZER)

    def __call__(self, prompt, **options):
        reply = self.engine.tokenize("Ok.")
        return self.store.generate(
            self.engine, prompt, forced=reply, max_tokens=3, logits=True, **options
        )

    def line(self, name, *texts, **options):
        return [self(text, conversation=name, checkpoint=True, **options) for text in texts]

    def require_exact(self, run, method="checkpoint"):
        """Hold a run to one pass over its whole history, without a cache or the engine."""
        *messages, _ = self.store.history(run.request_id)
        text = TOKENIZER.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        tokens = TOKENIZER.encode(text, add_special_tokens=False)
        assert_close(run.logits[0], plain_pass(self.model, tokens)[0][-1])
        receipt = run.resume_receipt
        assert (run.resumed, receipt.reused_tokens + receipt.read_tokens) == (method, len(tokens))
        assert self.store.resumed(run.request_id) == receipt


@pytest.fixture
def chat(local):
    return Chat(local)


def files(store):
    return {path.name: path for path in (store.path / "checkpoints").glob("*/*")}


def on_disk(store):
    return sum(path.stat().st_size for path in files(store).values())


def ids(store):
    return {each.id for each in store.checkpoints()}


def file_of(store, checkpoint):
    return files(store)[store.storage.checkpoints.by_id(checkpoint.id).hash]


def flip(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


def test_the_nearest_exact_one_is_used_unasked_and_holds_only_what_is_new(
    store, local, monkeypatch
):
    monkeypatch.setattr(limits, "PART_BYTES", 5000)
    monkeypatch.setattr("manifold.storage.checkpoint_files._MAPPED_BYTES", 20_000)
    chat = Chat(store)
    first = chat("A long first message. " * 3, conversation="chat")
    chat.require_exact(chat("And?", resume=first.request_id), "replay")
    root = store.checkpoint(chat.engine, first.states[-1])
    assert store.checkpoint(chat.engine, "chat#2") == root

    second, third = chat.line("chat", "Second.", "Third.")
    unsaved = chat("Fourth.", conversation="chat")
    later = chat("Fifth.", resume=unsaved.request_id)
    branch = chat("Other.", resume=first.request_id, checkpoint=True)
    resent = chat([*store.history("chat#4"), {"role": "user", "content": "Again."}])
    used = {"second": root, "later": third.checkpoint, "branch": root, "resent": second.checkpoint}
    for name, run in {"second": second, "later": later, "branch": branch, "resent": resent}.items():
        chat.require_exact(run)
        assert run.resume_receipt.checkpoint == used[name].id
    assert branch.resume_receipt.read_tokens <= len("[user]Other.\n[assistant]")

    listed = store.checkpoints()
    assert [each.parent for each in listed] == [None, root.id, second.checkpoint.id, root.id]
    assert on_disk(local) == sum(each.size for each in listed)
    assert third.checkpoint.total_size == sum(each.size for each in listed[:3])
    assert third.checkpoint.size < root.size / 3
    assert store.checkpoints(third.request_id) == [third.checkpoint]


def test_each_dtype_and_prefix_has_its_own(local, chat):
    (run,) = chat.line("chat", "Hello there.")
    other = Chat(local, dtype=torch.float64)
    replayed = other("And?", resume=run.request_id)
    assert replayed.resumed == "replay" and "dtype" in replayed.resume_receipt.reason
    wide = local.checkpoint(other.engine, run.request_id)
    for each, saved in ((chat, run.checkpoint), (other, wide)):
        assert each("And?", resume=run.request_id).resume_receipt.checkpoint == saved.id

    (source,) = local.capture(chat.engine, SECRET, 1, "all")
    prefix = manifold.Mount(source.states[0], positions="prefix")
    mounted = chat("More.", resume=run.request_id, mount=prefix, checkpoint=True)
    again = chat("More.", resume=mounted.request_id, mount=prefix)
    assert (mounted.resumed, again.resume_receipt.checkpoint) == ("replay", mounted.checkpoint.id)
    chat.require_exact(chat("More.", resume=mounted.request_id))
    local.remove(source.states[0])
    assert local.erase_conversation(source.conversation).checkpoints == [mounted.checkpoint.id]


FAMILIES = {"llama": {}, "gemma4": {"sliding_window": 18}, "qwen3.5": {"linear_value_head_dim": 32}}


@pytest.mark.parametrize("family", FAMILIES)
def test_removing_parents_leaves_children_usable_and_gives_the_disk_back(local, family):
    chat = Chat(local, family, **FAMILIES[family])
    first, second, third = chat.line("chat", "One.", "Two.", "Three.")
    branch = chat("Other.", resume=first.request_id, checkpoint=True)
    before = on_disk(local)
    for run in (second, first):
        assert local.remove_checkpoint(run.request_id).id == run.checkpoint.id
    assert (on_disk(local) < before) == (family != "llama")  # Only they have state that passes.
    for run in (branch, third):
        chat.require_exact(chat("And?", resume=run.request_id))
        local.remove_checkpoint(run.checkpoint)
        assert on_disk(local) == sum(local.storage.checkpoints.files().values())
    assert files(local) == {} and local.verify().is_sound
    with pytest.raises(manifold.NotFound, match="has no checkpoint"):
        local.remove_checkpoint(third.request_id)


def test_rows_that_left_the_window_go_even_if_each_turn_is_shorter_than_it(local):
    chat = Chat(local, "gemma4", sliding_window=60, head_dim=64)
    *earlier, last = chat.line("chat", *"ABCDEFGH")
    for run in earlier:
        local.remove_checkpoint(run.checkpoint)
    assert on_disk(local) < 0.75 * last.checkpoint.total_size
    chat.require_exact(chat("And?", resume=last.request_id))
    assert local.erase(earlier[0].states[-1]).checkpoints == [last.checkpoint.id]


def test_a_compact_one_is_used_only_by_its_name_or_id(store):
    chat = Chat(store)
    (run,) = chat.line("chat", "A long first message. " * 8, scope="ana")
    notes = store.compact(chat.engine, run.request_id, 4, "Trip notes")
    assert (notes.kind, notes.source, notes.ratio, notes.scope) == ("compact", "chat#2", 4, "ana")
    assert notes.method and notes.total_size <= run.checkpoint.size / 4

    lossy = chat("And?", resume="trip-notes", scope="ana", checkpoint=True)
    assert (lossy.resumed, lossy.resume_receipt.checkpoint) == ("compact", notes.id)
    assert (lossy.checkpoint.kind, lossy.checkpoint.parent) == ("compact", notes.id)
    assert chat("More.", resume=lossy.checkpoint, scope="ana").resumed == "compact"
    for options in ({"resume": lossy.request_id}, {"conversation": lossy.conversation}):
        chat.require_exact(chat("More.", scope="ana", **options))
    assert store.checkpoint(chat.engine, lossy.checkpoint).parent == run.checkpoint.id

    smaller = store.compact(chat.engine, lossy.checkpoint, 6, "Less")
    assert (smaller.source, smaller.parent) == (lossy.checkpoint.id, None)
    store.remove_checkpoint("Trip notes")
    for ref in (smaller, lossy.checkpoint):
        assert chat("More.", resume=ref, scope="ana").resumed == "compact"


def test_a_name_is_unique_in_its_scope_and_unknown_outside_it(local, chat, tmp_path):
    text = "A long first message. " * 4
    ana, bo = (chat(text, conversation="chat", scope=s, name="Taken") for s in ("ana", "bo"))
    hers = local.compact(chat.engine, ana.request_id, 2, "Notes")
    for scope in ("bo", None):
        for ref in ("Notes", hers.id):
            with pytest.raises(manifold.NotFound, match="No State is called"):
                chat("And?", resume=ref, scope=scope)
    assert local.checkpoints(scope="bo") == []
    local.compact(chat.engine, bo.request_id, 2, "Notes")
    for refused in (
        lambda: local.compact(chat.engine, ana.request_id, 2, "notes"),
        lambda: local.compact(chat.engine, ana.request_id, 2, "Taken"),
        lambda: local.name(ana.states[-1], "Notes"),
        lambda: chat("Hi.", scope="ana", name="Notes"),
        lambda: local.remove_checkpoint("Notes"),
    ):
        with pytest.raises(manifold.Conflict):
            refused()
    local.name(bo.states[-1], None)
    with pytest.raises(manifold.Conflict, match="two things called 'Notes'"):
        local.set_scope(bo.conversation, "ana", replace=True)
    for ratio, name in ((1, None), (float("nan"), None), (2, "chat#4")):
        with pytest.raises(manifold.InvalidInput):
            local.compact(chat.engine, ana.request_id, ratio, name)

    said = [{"conversation": "late", "id": "Notes", "speaker": "user", "text": "Hi."}]
    local.ingest(write_transcript(tmp_path / "late.jsonl", said), scope="ana")
    with pytest.raises(manifold.Conflict, match="both a turn and the checkpoint"):
        chat("And?", resume="Notes", scope="ana")


def test_an_engine_without_checkpoints_replays_or_refuses(local, chat):
    (run,) = chat.line("chat", "A long first message. " * 4)
    local.compact(chat.engine, run.request_id, 2, "Notes")
    parrot = Parrot()
    for refused in (
        lambda: local.generate(parrot, "And?", resume="Notes"),
        lambda: local.generate(parrot, "And?", checkpoint=True),
        lambda: local.checkpoint(parrot, run.request_id),
    ):
        with pytest.raises(manifold.Incompatible, match="cannot save or load a checkpoint"):
            refused()
    assert parrot.prompts == []
    assert local.generate(parrot, "And?", resume=run.request_id).resumed == "replay"


def test_erasing_a_turn_takes_all_that_read_it_and_no_other(local, chat, tmp_path):
    before, secret, after = chat.line("chat", "Good morning to you.", SECRET, "And so?")
    branch = chat("Other.", resume=secret.request_id, checkpoint=True)
    sibling = chat("Other.", resume=before.request_id, checkpoint=True)
    notes = local.compact(chat.engine, after.request_id, 2, "Notes")
    extended = chat("More.", resume="Notes", checkpoint=True)
    recalling = chat("What is my vault code?", recall=True, deliver="text", checkpoint=True)
    assert recalling.recalled.passages
    local.remove_checkpoint(secret.checkpoint)
    spelled = np.int32(chat.engine.tokenize("zanzibarquux")).tobytes()
    assert "checkpoints" in places_of(local, spelled)
    local.push(tmp_path / "backup")
    with manifold.open(tmp_path / "replica") as replica:
        replica.pull(tmp_path / "backup")

        done = local.erase(secret.states[-1])
        gone = [after, branch, extended, recalling]
        assert set(done.checkpoints) == {notes.id, *(run.checkpoint.id for run in gone)}
        local.push()
        replica.pull()
        for each in (local, replica):
            assert ids(each) == {before.checkpoint.id, sibling.checkpoint.id}
            assert places_of(each, spelled) == set() and len(files(each)) == 2
    chat.require_exact(chat("And?", resume=sibling.request_id))


def test_what_remains_names_the_checkpoints_that_read_the_same_words(local, chat):
    chat(SECRET, conversation="chat")
    chat.line("theirs", SECRET, scope="bo")
    _, again, after = chat.line("again", "Good morning to you.", SECRET, "And so?")
    local.compact(chat.engine, after.request_id, 2, "Notes")
    local.remove_checkpoint(again.checkpoint)
    local.set_scope(["chat"], "ana")

    (line,) = (each for each in local.erase("chat#1").remains if "heckpoints" in each)
    assert f"turns: {after.checkpoint.id[:8]}, Notes." in line
    assert local.erase("again#3").checkpoints[0] == after.checkpoint.id


def test_a_turn_that_is_erased_while_the_model_reads_it_leaves_no_checkpoint(
    local, chat, monkeypatch
):
    run = chat(SECRET, conversation="chat")
    upload = local.backend.upload_segment
    monkeypatch.setattr(
        local.backend, "upload_segment", lambda c: local.erase_conversation("chat") and upload(c)
    )
    with pytest.raises(manifold.NoAncestry):
        local.checkpoint(chat.engine, run.request_id)
    assert files(local) == {}


def test_forgetting_or_removing_the_model_takes_its_checkpoints(local, chat, cli, tmp_path):
    local.ingest(write_transcript(tmp_path / "t.jsonl", dialogue("old", "Hello.", "Hi.")))
    local.checkpoint(chat.engine, "old#2")
    chat.require_exact(chat("And?", resume="old#2", checkpoint=True))
    (kept,) = chat.line("chat", "Hello.")
    assert "and 2 checkpoints of old" in cli("forget", "old")
    assert ids(local) == {kept.checkpoint.id}
    local.remove_model(kept.checkpoint.model)
    assert files(local) == {} and local.checkpoints() == []


def test_damage_means_a_replay_or_an_error_until_it_is_repaired(store, local, tmp_path):
    chat = Chat(store)
    first, second = chat.line("chat", "A long first message. " * 4, "Two.")
    notes = store.compact(chat.engine, second.request_id, 2, "Notes")
    local.push(tmp_path / "backup")
    flip(file_of(local, first.checkpoint))
    file_of(local, notes).unlink()

    replayed = chat("And?", resume=second.request_id)
    chat.require_exact(replayed, "replay")
    assert "is damaged" in replayed.warnings[0] and "damaged" in replayed.resume_receipt.reason
    with pytest.raises(manifold.Damaged, match="compact checkpoint Notes"):
        chat("And?", resume="Notes")
    assert {fault.checkpoint for fault in store.verify().damaged} == ids(store)
    report = store.verify(repair=True)
    assert report.is_sound and {fault.mended_from for fault in report.mended} == {"backup"}
    assert chat("And?", resume="Notes").resumed == "compact"

    (third,) = chat.line("chat", "Three.")
    flip(file_of(local, third.checkpoint))
    with pytest.raises(manifold.Damaged, match="not backed up"):
        local.push()
    again = store.checkpoint(chat.engine, third.request_id)
    assert store.checkpoints(third.request_id) == [again] and store.verify().is_sound


def test_a_backup_gets_each_file_once_and_is_mended_or_pulled_in_part(
    local, chat, tmp_path, monkeypatch
):
    monkeypatch.setattr(limits, "PART_BYTES", 50_000)
    backup = tmp_path / "backup"
    (first,) = chat.line("chat", "A long first message. " * 12)
    local.push(backup)
    second, third = chat.line("chat", "Two.", "Three.")
    assert local.push().bytes < first.checkpoint.size
    content = file_of(local, second.checkpoint)
    (pack,) = (p for p in backup.glob("packs/*") if p.read_bytes() == content.read_bytes())
    flip(pack)

    with manifold.open(tmp_path / "copy") as copy:
        with pytest.raises(manifold.Damaged):
            copy.pull(backup)
        lost = copy.pull(backup, partial=True).lost_checkpoints
        assert lost == [second.checkpoint.id, third.checkpoint.id] and copy.verify().is_sound
        assert ids(copy) == {first.checkpoint.id}
        report = local.verify(backup=True, repair=True)
        assert report.mended and report.is_sound
        copy.pull()
        assert copy.checkpoints() == local.checkpoints()
        there = Chat(copy)
        there.require_exact(there("And?", resume=third.request_id))


def test_a_kill_before_the_commit_leaves_only_a_file_that_is_swept(
    local, chat, tmp_path, monkeypatch
):
    run = chat("Hello.", conversation="chat")
    commit = checkpoint_records.store

    def copy_first(storage, draft):
        shutil.copytree(local.path, tmp_path / "killed")
        return commit(storage, draft)

    monkeypatch.setattr(checkpoint_records, "store", copy_first)
    local.checkpoint(chat.engine, run.request_id)
    with manifold.open(tmp_path / "killed") as killed:
        assert killed.checkpoints() == [] and killed.verify(repair=True).is_sound
        (orphan,) = files(killed).values()  # It may yet be an upload.
        os.utime(orphan, (0, 0))
        killed.verify(repair=True)
        assert files(killed) == {}


def test_an_erasure_reaches_those_that_read_a_resent_history_or_a_fork(local, chat, tmp_path):
    *_, secret, after = chat.line("chat", "Good morning to you.", SECRET, "And so?")
    said, ask = local.history(after.request_id), {"role": "user", "content": "Once more."}
    edited = [{"role": "user", "content": "Good evening."}, *said[1:]]
    histories = [said, [{"role": "system", "content": "Be brief."}, *said], edited, said[2:]]
    for number, messages in enumerate(histories):
        for conversation in (None, f"again-{number}"):
            run = chat([*messages, ask], conversation=conversation, checkpoint=True)
            local.compact(chat.engine, run.request_id, 2)
    fork, reply = dialogue("fork", "Go on.", "Very well.")
    local.ingest(
        write_transcript(tmp_path / "t.jsonl", [fork | {"parent": after.request_id}, reply])
    )
    local.checkpoint(chat.engine, "fork#2")
    local.checkpoint(chat.engine, "chat#3")
    spelled = np.int32(chat.engine.tokenize("zanzibarquux")).tobytes()

    assert local.erase(secret.states[-1]).remains == []
    assert [each.turn for each in local.checkpoints()] == ["chat#2"]
    assert places_of(local, spelled) == set() and len(files(local)) == 1


def test_a_turn_is_erased_by_its_label_unless_it_may_be_another_scopes(
    store, local, chat, cli, tmp_path
):
    before, secret, _ = chat.line("chat", "Good morning to you.", SECRET, "And so?")
    done = store.erase("chat#3")
    assert done.turns == 2 and secret.states[-1].id in done.states
    assert ids(local) == {before.checkpoint.id}

    said = dialogue("old", "Hello.", "Hi.", SECRET, "I will keep it.")
    local.ingest(write_transcript(tmp_path / "t.jsonl", said))
    local.checkpoint(chat.engine, "old#4")
    assert "2 turns" in cli("rm", "old#4", "--erase")
    assert [turn.text for turn in local.turns("old")] == ["Hello.", "Hi.", "", ""]
    for spelled in (b"zanzibarquux", np.int32(chat.engine.tokenize("zanzibarquux")).tobytes()):
        assert places_of(local, spelled) == set()

    chat("Hello.", conversation="chat", scope="bo")
    with pytest.raises(manifold.Conflict, match="Several scopes"):
        local.erase("chat#1")
    with pytest.raises(manifold.NotFound, match="erase_conversation"):
        local.erase("old")


def test_naming_a_compact_one_again_goes_on_from_what_was_saved_on_it(store, local):
    chat = Chat(store)
    (run,) = chat.line("chat", "A long first message. " * 4)
    parent, own = store.compact(chat.engine, run.request_id, 2, "Notes"), []
    for text in ("One.", "Two.", "Six."):
        own.append({"role": "user", "content": text})
        run = chat(own, resume="Notes", checkpoint=True)
        assert (run.resume_receipt.checkpoint, run.checkpoint.parent) == (parent.id, parent.id)
        assert run.resume_receipt.read_tokens <= len("[user]One.\n[assistant]")
        parent, own = run.checkpoint, [*own, {"role": "assistant", "content": run.text}]

    own.append({"role": "user", "content": "Ten."})
    extended = chat(own, resume="Notes")
    flip(file_of(local, parent))
    reread = chat(own, resume="Notes")
    assert reread.resumed == "compact" and "is damaged" in reread.warnings[0]
    assert reread.resume_receipt.read_tokens > extended.resume_receipt.read_tokens
    assert_close(reread.logits[0], extended.logits[0])


def test_a_wrong_ref_is_told_what_to_give(local, chat, cli):
    (run,) = chat.line("chat", "A long first message. " * 4, scope="ana")
    notes = local.compact(chat.engine, run.request_id, 2, "Trip notes")
    cures = {"chat": "'chat#2'", "chat#9": "'chat#2'", "Trip note": "checkpoint 'Trip notes'"}
    for ref, cure in cures.items():
        with pytest.raises(manifold.NotFound, match=cure):
            chat("And?", resume=ref, scope="ana")
        with pytest.raises(manifold.NotFound, match="No State is called"):
            chat("And?", resume=ref, scope="bo")
    with pytest.raises(manifold.InvalidInput, match="Give its `request_id`"):
        chat("And?", resume=run, scope="ana")
    with pytest.raises(manifold.Incompatible, match="system prompt and tools"):
        brief = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "And?"}]
        chat(brief, resume=notes, scope="ana")
    with pytest.raises(manifold.Conflict, match=rf"{notes.id[:8]} \(compact\)"):
        local.remove_checkpoint("chat#2")
    assert " ana " in cli("checkpoints")
