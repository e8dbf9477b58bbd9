"""`history` gives exactly what led to a State or refuses, and `resume` goes on from there."""

import json
import shutil

import pytest

import manifold
from manifold.engines.protocol import Completion, ModelCard
from tests.health.flips import ARCHIVE
from tests.health.test_erase import SECRET, places_of
from tests.runs.test_history import lines, parents, rebuilt, request_of, send, texts
from tests.support import dialogue, write_transcript


class Parrot:
    """An engine that makes no State, and keeps the prompts that it gets."""

    def __init__(self):
        self.prompts = []

    def describe(self):
        return ModelCard("org/m", "parrot")

    def run(self, job):
        self.prompts += job.prompts
        number = len(self.prompts)
        return [Completion(f"parrot{number}", f"Reply {number}.", "stop")]


def chat(*messages):
    return [{"role": speaker, "content": text} for speaker, text in lines(messages)]


def key_of(store, state):
    return store.storage.turns.reply_of(state.id).key


def test_a_history_crosses_forks_and_no_other_edge(store, local, cli):
    root = send(local, ["s:Be kind.", "u:A"], "1")
    other = send(local, ["u:Z"], "9")
    send(local, ["s:Be kind.", "u:A", "a:1", "u:B"], "2")
    edit = send(local, ["s:Be brief.", "u:A", "a:1", "u:C"], "3", reasoning="Hm.")
    local.lineage.link(other, edit)
    local.remove(other)
    assert store.history(root) == chat("s:Be kind.", "u:A", "a:1")
    assert store.history(edit) == chat("s:Be brief.", "u:A", "a:1", "u:C", "a:3")
    assert store.history(f"{edit.conversation}#2") == chat("s:Be brief.", "u:A", "a:1", "u:C")
    assert cli("history", root.id) == "system: Be kind.\nuser: A\nassistant: 1\n"
    with pytest.raises(manifold.NoAncestry, match="No conversation"):
        store.history(local.derive.mean([root]))


@pytest.mark.parametrize("harm", ["unlink", "remove", "erase", "forget"])
def test_a_history_fails_closed(local, harm):
    root = send(local, ["u:A"], "1", conversation="chat")
    middle = send(local, ["u:B"], "2", resumes=key_of(local, root))
    last = send(local, ["u:A", "a:1", "u:B", "a:2", "u:C"], "3")
    assert len(local.history(last)) == 6
    harms = {
        "unlink": lambda: local.lineage.unlink(root, middle),
        "remove": lambda: local.remove(root),
        "erase": lambda: local.erase(root),
        "forget": lambda: local.forget("chat"),
    }
    harms[harm]()
    for ref in [last] if harm == "remove" else [last, "chat~2#4"]:
        with pytest.raises(manifold.NoAncestry):
            local.history(ref)
        with pytest.raises(manifold.NoAncestry):
            local.generate(Parrot(), "And?", resume=ref)


def test_a_history_of_an_unseen_response_or_parent_is_unknown(local, tmp_path):
    orphan = send(local, ["u:A"], "1", previous_request="resp_unseen")
    first, reply = dialogue("loose", "B", "2")
    local.ingest(write_transcript(tmp_path / "t.jsonl", [first | {"parent": "nobody"}, reply]))
    for ref in (orphan, f"{orphan.conversation}#1", "loose#2"):
        with pytest.raises(manifold.NoAncestry):
            local.history(ref)


def test_a_chatgpt_branch_is_resumed_by_its_message_id(local, tmp_path):
    said = [("q", None, "user"), ("old", "q", "assistant"), ("new", "q", "assistant")]
    mapping = {
        key: {
            "parent": parent,
            "message": {"author": {"role": role}, "content": {"parts": [key]}, "create_time": n},
        }
        for n, (key, parent, role) in enumerate(said, 1)
    }
    (path := tmp_path / "c.json").write_text(
        json.dumps([{"id": "c", "title": "T", "mapping": mapping}])
    )
    local.ingest(path, scope="ana")
    run = local.generate(engine := Parrot(), "More.", resume="old", scope="ana")
    assert engine.prompts == [chat("u:q", "a:old", "u:More.")]
    assert local.history(run.request_id) == chat("u:q", "a:old", "u:More.", "a:Reply 1.")
    assert [each.branched_from for each in local.conversations("ana")] == ["c~old#1", "c#2", None]
    assert "keep their own words: c~2." in local.erase_conversation("c").notes[-1]
    assert not local.search_text("old")


def test_a_branch_of_format_1_has_its_history(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path, filter="data")
    with manifold.open(tmp_path / "store") as store:
        said = [turn.text for turn in store.turns("talk")[:2] + store.turns("kiln")]
        assert [message["content"] for message in store.history("kiln#2")] == said
        assert {each.name for each in store.set_scope("talk", "ana")} == {"talk", "kiln"}


def test_resume_begins_a_branch_and_leaves_the_original(store):
    engine, options = Parrot(), {"scope": "ana"}
    first = store.generate(engine, "A", conversation="chat", **options)
    last = store.generate(engine, "B", conversation="chat", **options)
    original = store.turns("chat")
    back = store.generate(engine, "C", resume=first.request_id, **options)
    assert (first.resumed, back.resumed, back.conversation) == (None, "replay", "chat~2")
    store.generate(engine, "D", conversation=back.conversation, **options)
    store.generate(engine, chat("s:Be brief.", "u:E"), resume=last.request_id, **options)
    start = ["u:A", "a:Reply 1."]
    assert engine.prompts[2:] == [
        chat(*start, "u:C"),
        chat(*start, "u:C", "a:Reply 3.", "u:D"),
        chat("s:Be brief.", *start, "u:B", "a:Reply 2.", "u:E"),
    ]
    assert store.history("parrot5") == engine.prompts[-1] + chat("a:Reply 5.")
    assert store.turns("chat") == original
    assert [(each.name, each.turns, each.branched_from) for each in store.conversations("ana")] == [
        ("chat~3", 3, "chat#4"),
        ("chat~2", 4, "chat#2"),
        ("chat", 4, None),
    ]
    with pytest.raises(manifold.NotFound):
        store.generate(engine, "F", resume=first.request_id)
    store.generate(engine, "G", conversation="chat", scope="bo")
    store.generate(engine, "H", conversation="chat", scope="bo")
    assert engine.prompts[-1] == chat("u:G", "a:Reply 6.", "u:H")


def test_a_trimmed_history_is_resumed_as_it_was_read(local):
    said, label = ["s:Go.", "u:Task"], {"conversation": "chat"}
    for number in range(4):
        state = send(local, said, f"{number}", **label)
        said += [f"a:{number}", f"u:Next {number}"]
    trimmed = [*said[:2], *said[-5:]]
    state = send(local, trimmed, "4", **label)
    child = send(local, ["u:On."], "5", resumes=key_of(local, state))
    assert rebuilt(local, child) == lines([*trimmed, "a:4", "u:On."])
    assert (parents(local, child), texts(local, child)) == ({state.id}, ["On.", "5"])


@pytest.mark.parametrize("order", ["later", "meanwhile", "forgotten"])
def test_erasing_a_resumed_history_takes_the_tokens_that_spell_it(local, order):
    turn = local.remember(SECRET)
    key = local.storage.turns.at(turn.conversation, 0).key
    if order == "meanwhile":
        local.erase_conversation(turn.conversation)
    request = send(local, ["u:And?"], "No.", resumes=key, captured=False, conversation="branch")
    assert (local.turns("branch")[0].token_count is None) == (order == "meanwhile")
    if order == "forgotten":
        local.forget(turn.conversation)
    local.erase_conversation(turn.conversation)
    prompt, _ = local.turns("branch")
    assert (prompt.text, prompt.token_count) == ("And?", None)
    assert local.storage.erasures.reach(request_of(request))
    assert not places_of(local, SECRET.encode())
