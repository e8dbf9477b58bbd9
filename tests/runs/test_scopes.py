"""Scopes keep users apart in every way that an exchange, a ref or an erasure could join them."""

import json

import numpy as np
import pytest

import manifold
from manifold.runs import history_matching
from manifold.schemas.exchanges import Recording
from manifold.storage import scopes
from tests.health.test_erase import SECRET, places_of
from tests.health.test_erase_everywhere import ANSWER, deposit
from tests.runs.test_history import exchange, parents, request_of, send, texts
from tests.support import dialogue, write_transcript

PAIRS = [("ana", "bo"), ("ana", None), (None, "ana")]


def refusal(call, ref, **options):
    """The error for a ref, with the ref itself taken out."""
    with pytest.raises(manifold.ManifoldError) as caught:
        call(ref, **options)
    error = caught.value
    return type(error), str(error).replace(ref, "REF"), error.candidates


def listing(store, scope=None):
    return [(each.name, each.scope, each.branched_from) for each in store.conversations(scope)]


def test_one_label_and_one_history_join_no_two_scopes(local):
    for fields in ({}, {"conversation": "chat"}, {"reply_key": "r"}):
        word, whose = str(fields), ("ana", "bo", None)
        roots = {s: send(local, [f"u:{word}"], "Hi.", scope=s, **fields) for s in whose}
        fields.pop("reply_key", None)
        for scope, root in roots.items():
            child = send(local, [f"u:{word}", "a:Hi.", f"u:{scope}"], "Oh.", scope=scope, **fields)
            assert parents(local, child) == {root.id}
            assert texts(local, child) == [word, "Hi.", str(scope), "Oh."]
    named = {name: scope for name, scope, _ in listing(local) if name.startswith("chat")}
    assert named == {"chat": "ana", "chat@bo": "bo", "chat@unscoped": None}
    assert local.history("chat#3", scope="bo")[-1]["content"] == "bo"


def test_nothing_follows_another_scopes_reply(local):
    for own, other in PAIRS:
        root = send(local, [f"u:{own} {other}"], "Hi.", scope=own)
        key = local.storage.turns.reply_of(root.id).key
        for fields in (
            {"previous_request": request_of(root)},
            {"parent": root.id},
            {"resumes": key},
        ):
            child = send(local, ["u:And?"], "No.", scope=other, **fields)
            assert (parents(local, child), texts(local, child)) == (set(), ["And?", "No."])
        child = send(local, [f"u:{own} {other}", "a:Hi.", "u:More."], "No.", scope=other)
        assert child.ancestry == "unknown"


@pytest.mark.parametrize(("own", "other"), PAIRS)
def test_a_ref_into_another_scope_is_like_one_that_fits_nothing(local, own, other):
    given = exchange(["u:Hi."], "Hi.", scope=own, name="my notes", conversation="chat")
    deposits = [deposit(given)]
    refs = ["my notes", "my note", "my notes@3", "my notes@7", given.request_id, "chat#2"]

    def answers():
        calls = (local.get, local.history)
        return [refusal(call, ref, scope=other or "") for ref in refs for call in calls]

    before = answers()
    ((state,),) = local.backend.record_exchanges(Recording(exchanges=[given]), deposits).states
    assert local.get("my notes", scope=own or "") == state
    for change in (lambda: None, lambda: local.forget("chat"), lambda: local.remove(state)):
        change()
        assert answers() == before
        for ref, unknown in ((state.id, "f" * 32), (state.id[:8], "f" * 8)):
            assert refusal(local.get, ref, scope=other or "") == refusal(
                local.get, unknown, scope=other or ""
            )


def test_each_scope_has_its_own_names(store, local):
    states = {s: send(local, ["u:Hi."], "Hi.", scope=s, name="my notes") for s in ("ana", "bo")}
    assert {s: store.get("My_Notes", scope=s) for s in states} == states
    with pytest.raises(manifold.Conflict):
        store.get("my notes")
    plain = send(local, ["u:Hi."], "Hi.", name="my notes", conversation="old")
    assert store.get("my notes") == store.get("my notes", scope="") == plain
    with pytest.raises(manifold.Conflict, match="belongs to"):
        store.name(send(local, ["u:Two."], "Hi.", scope="ana"), "my notes")
    with pytest.raises(manifold.Conflict, match="two States of one name"):
        store.set_scope("old", "ana")
    assert listing(store, "") == [("old", None, None)]


def test_who_may_use_a_state_that_has_no_conversation(local, tmp_path):
    def users(store, state):
        found = set()
        for scope in ("ana", "bo", ""):
            try:
                found.add(store.get(state, scope=scope) and scope)
            except manifold.NotFound:
                continue
        return found

    ana, bo, plain = (send(local, ["u:Hi."], "Hi.", scope=s) for s in ("ana", "bo", None))
    vector = np.ones(ana.width)
    own = local.derive.normalize(local.derive.mean([ana]), name="hers")
    expected = [
        (local.add(vector, "org/m", 0, name="steer"), {"ana", "bo", ""}),
        (local.add(vector, "org/m", 0), {""}),
        (local.name(plain, "plain"), {""}),
        (local.derive.mean([plain], name="direction"), {"ana", "bo", ""}),
        (own, {"ana"}),
        (local.derive.mean([ana, bo], name="both"), set()),
    ]
    assert [users(local, state) for state, _ in expected] == [each for _, each in expected]
    local.export([own, local.name(bo, "his")], tmp_path / "out")
    with manifold.open(tmp_path / "other") as other:
        other.ingest(tmp_path / "out")
        assert (users(other, "hers"), users(other, "his")) == ({"ana"}, {"bo"})
    local.lineage.unlink(local.lineage.ancestors(own).states[0], own)
    local.remove(ana)
    assert scopes.owners(local.storage, own) == {"ana"}


def test_an_erasure_binds_its_own_scope(local):
    sent = [f"u:{SECRET}", f"a:{ANSWER}", "u:Thanks."]
    send(local, sent[:1], ANSWER, scope="ana", conversation="chat")
    copy = send(local, sent, "Oh.", scope="bo", conversation="chat")
    local.erase_conversation("chat", scope="ana")
    assert texts(local, copy)[:2] == [SECRET, ANSWER]
    assert texts(local, send(local, sent, "Oh.", scope="cy"))[:2] == [SECRET, ANSWER]
    assert texts(local, send(local, ["u:Well.", *sent], "Oh.", scope="ana"))[1:3] == ["", ""]


def test_words_that_were_erased_without_a_scope_stay_out_of_every_scope(local):
    local.erase(send(local, [f"u:{SECRET}"], ANSWER))
    child = send(local, [f"u:{SECRET}", f"a:{ANSWER}", "u:Thanks."], "Oh.", scope="ana")
    assert texts(local, child) == ["", "", "Thanks.", "Oh."]
    assert not places_of(local, SECRET.encode())


def test_old_conversations_are_assigned_with_their_branches(store, local, cli):
    send(local, ["u:A"], "1", conversation="chat")
    last = send(local, ["u:A", "a:1", "u:B"], "2", conversation="chat")
    send(local, ["u:A", "a:1", "u:C"], "3", conversation="chat")
    send(local, ["u:Z"], "9", conversation="other")
    assert [each.name for each in store.set_scope(["chat~2"], "ana")] == ["chat~2", "chat"]
    child = send(local, ["u:A", "a:1", "u:B", "a:2", "u:D"], "4", scope="ana")
    assert parents(local, child) == {last.id}
    expected = [("chat", "ana", None), ("other", None, None), ("chat~2", "ana", "chat#2")]
    assert listing(store) == expected
    (newest,) = store.conversations("ana", limit=1)
    turns = store.turns("chat")
    assert (newest.turns, newest.states) == (6, 3)
    assert (newest.started, newest.updated) == (turns[0].time, turns[-1].time)
    for names, error in (
        (["other", "chat"], manifold.Conflict),
        (["other", "x"], manifold.NotFound),
    ):
        with pytest.raises(error):
            store.set_scope(names, "bo")
    assert listing(store) == expected
    assert "Assigned 2" in cli("scope", "chat", "--set", "bo", "--replace")
    assert f'"{turns[0].text}"' in cli("conversations")
    first = cli("conversations", "--limit", 2, "--json")
    rest = cli("conversations", "--after", first["next"], "--json")
    assert (first["total"], rest["next"]) == (3, None)
    assert [(each["name"], each["scope"]) for each in rest["conversations"]] == [("chat~2", "bo")]


def test_a_transcript_gives_its_scope_or_keeps_the_stored_one(local, tmp_path):
    def ingest(records, **options):
        (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, records)))
        return local.ingest(path, **options)

    messages = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
    both = [{"id": "chat", "scope": scope, "messages": messages} for scope in ("ana", 7)]
    assert (ingest(both).turns, ingest(both).turns) == (4, 0)
    assert "Leave the option out" in ingest(both, scope="ana").failed[0].reason
    old = [{"id": "old", "messages": messages}]
    ingest(old)
    assert "manifold scope" in ingest(old, scope="bo").failed[0].reason
    local.set_scope("old", "bo")
    assert ingest(old, scope="bo").turns == ingest(old).turns == 0
    local.forget("old")
    ingest(old)
    state = send(local, ["u:A"], "1", scope="cy", conversation="root")
    branch = dialogue("branch", "B", "2")
    local.ingest(
        write_transcript(tmp_path / "b.jsonl", [branch[0] | {"parent": state.id}, branch[1]])
    )
    assert listing(local)[:1] + listing(local)[2:] == [
        ("branch", "cy", "root#2"),
        ("old", "bo", None),
        ("chat@7", "7", None),
        ("chat", "ana", None),
    ]


def test_a_branch_abandons_what_was_said_after_its_fork(local):
    def abandoned(messages, **fields):
        turn = history_matching.position(local.storage, exchange(messages, "", **fields))
        keys = local.storage.conversations.abandoned(turn) if turn else []
        return "".join(sorted(each.text for each in local.storage.turns.by_keys(keys)))

    root = send(local, ["u:A"], "a")
    send(local, ["u:A", "a:a", "u:B"], "b")
    send(local, ["u:Z"], "z")
    key = local.storage.turns.reply_of(root.id).key
    assert abandoned(["u:?"]) == abandoned(["u:A", "a:a", "u:B", "a:b", "u:?"]) == ""
    assert abandoned(["u:?"], resumes=key) == abandoned(["u:A", "a:a", "u:?"]) == "Bb"
    send(local, ["u:C"], "c", resumes=key)
    assert abandoned(["u:C", "a:c", "u:?"], resumes=key) == "Bb"
    assert abandoned(["u:?"], resumes=key) == "BCbc"
    assert abandoned(["u:A", "a:a", "u:B", "a:b", "u:?"]) == "Cc"
