"""An erasure takes one user's words, and neither another's nor those that are said anew."""

import time

import pytest

import manifold
from manifold.ingest.sources import SourceFile
from manifold.schemas.exchanges import Recording
from tests.health.test_erase import SECRET, places_of
from tests.health.test_erase_everywhere import ANSWER, HELP_DESK, deposit, require_gone
from tests.runs.test_history import exchange, request_of, send, texts

FACT, QUESTION = "My cat is called Zorblax, and she is nine.", "What is my old tabby cat called?"
HELLO, GREETED = "Hello, how are you today?", "I am doing well, and I am glad to be of help."


def said(store, ref):
    return [message["content"] for message in store.history(ref)]


def record(store, given, *deposits):
    return store.backend.record_exchanges(Recording(exchanges=[given]), deposits)


# What is said anew


@pytest.mark.parametrize(
    ("erased", "scope", "name"),
    [
        *((scope, scope, name) for scope in ("ana", None) for name in (None, "other")),
        *((erased, "bo", name) for erased in ("ana", None) for name in (None, "pets")),
    ],
)
def test_an_opening_that_is_said_anew_is_stored_and_recalled(local, erased, scope, name):
    send(local, [f"u:{FACT}"], "Noted.", scope=erased, conversation="pets")
    local.erase_conversation("pets")
    given = exchange([f"u:{FACT}"], "Noted.", scope=scope, conversation=name)
    recorded = record(local, given, deposit(given, "all"))
    assert recorded.warnings == [] and said(local, recorded.states[0][0]) == [FACT, "Noted."]
    (offer,) = local.recall("What is my cat called?", scope=scope or "")
    assert offer.state == recorded.states[0][0]


@pytest.mark.parametrize("system", [[], [f"s:{HELP_DESK}"]])
@pytest.mark.parametrize("reply", [GREETED, "Fine."])
def test_a_new_chat_that_goes_like_an_erased_one_has_its_history(local, system, reply):
    def chat(greeted):
        send(local, [*system, f"u:{HELLO}"], greeted, scope="ana")
        return send(local, [*system, f"u:{HELLO}", f"a:{greeted}", f"u:{FACT}"], "Oh.", scope="ana")

    local.erase_conversation(chat(GREETED).conversation)
    assert said(local, chat(reply)) == [*(each[2:] for each in system), HELLO, reply, FACT, "Oh."]


@pytest.mark.parametrize("name", [None, "chat"])
def test_what_is_said_again_after_an_erased_history_is_stored_without_it(local, name):
    local.erase_conversation(send(local, [f"u:{FACT}"], ANSWER, conversation=name).conversation)
    state = send(local, [f"u:{FACT}", f"a:{ANSWER}", f"u:{FACT}"], "Oh.", conversation=name)
    assert texts(local, state) == ["", "", FACT, "Oh."]
    assert not places_of(local, b"zanzibarqu")


def test_a_request_that_began_before_the_erasure_stays_out_of_its_own_scope_only(local):
    first, began = send(local, [f"u:{SECRET}"], ANSWER), time.time()
    local.erase(first)
    assert texts(local, send(local, [f"u:{SECRET}"], "Oh.", time=began)) == ["", "Oh."]
    require_gone(local)
    assert texts(local, send(local, [f"u:{SECRET}"], "Oh.", time=began, scope="bo"))[0] == SECRET


@pytest.mark.parametrize("how", ["trimmed", "after a response", "after a shared greeting"])
def test_an_erased_request_that_is_regenerated_stays_out(local, how):
    opening = [f"u:{HELLO}", f"a:{GREETED}"]
    fields = {"conversation": "chat"} if how == "trimmed" else {}
    first = send(local, opening[:1], GREETED, **fields)
    if how == "after a response":
        opening, fields = [], {"previous_request": request_of(first)}
    elif how == "after a shared greeting":
        send(local, opening[:1], GREETED)
    local.erase(send(local, [*opening, f"u:{SECRET}"], ANSWER, **fields))
    send(local, [*opening[how == "trimmed" :], f"u:{SECRET}"], "Oh.", **fields)
    require_gone(local)


# Whose conversation a name means


@pytest.fixture
def pins(local):
    said = {"u1": "My PIN is 918273.", "u2": "My PIN is 564738."}
    return {
        scope: send(local, [f"u:{text}"], "Noted.", scope=scope, conversation="chat")
        for scope, text in said.items()
    }


REMOVALS = {
    "erase": lambda store, **scope: store.erase_conversation("chat", **scope),
    "forget": lambda store, **scope: store.forget("chat", **scope),
    "remove": lambda store, **scope: store.remove_many("conversation/chat@3", **scope),
}


@pytest.mark.parametrize("how", REMOVALS)
def test_a_name_that_two_users_have_removes_nothing_until_one_is_chosen(store, local, pins, how):
    def held(scope):
        return bool(store.recall("What is my PIN?", scope=scope, stateless=how != "remove"))

    def require_a_conflict():
        with pytest.raises(manifold.Conflict, match="--scope") as caught:
            REMOVALS[how](store)
        assert caught.value.candidates == ["u1", "u2"]

    require_a_conflict()
    with pytest.raises(manifold.NotFound):
        REMOVALS[how](store, scope="u3")
    assert "564738" in store.turns("chat", scope="u2")[0].text
    assert store.tokens("chat", 1, scope="u2") == store.tokens("chat@u2", 1)
    REMOVALS[how](store, scope="u2")
    require_a_conflict()
    assert held("u1") and store.get(pins["u1"]).conversation == "chat"
    assert (
        pins["u2"].id not in [s.id for s in store.states()] if how != "forget" else not held("u2")
    )


def test_a_name_that_an_unscoped_chat_had_before_means_each_apart(local):
    old = send(local, [f"u:{SECRET}"], ANSWER, conversation="chat")
    local.forget("chat")
    new = send(local, [f"u:{FACT}"], "Noted.", scope="ana", conversation="chat")
    with pytest.raises(manifold.NotFound):
        local.forget("chat", scope="")
    assert local.erase_conversation("chat", scope="").states == [old.id]
    assert texts(local, new) == [FACT, "Noted."]


def test_a_scope_that_is_a_number_is_not_taken_for_a_layer(local, pins):
    own = send(local, ["u:Hi."], "Hi.", scope="3", conversation="chat")
    assert local.remove_many("conversation/chat", scope="3") == [own]
    assert local.remove_many("conversation/*", scope="u2") == [pins["u2"]]
    with pytest.raises(manifold.NotFound):
        local.remove_many("conversation/*", scope="u2")


def test_the_shell_says_whose_conversation_went(local, pins, cli):
    assert "--scope" in cli("rm", "--conversation", "chat", "--erase", status=1)
    assert "--scope" in cli("rm", "conversation/chat", status=1)
    cli("rm", pins["u1"].id, "--scope", "u2", status=1)
    assert "2 turns of chat@u2 in the scope u2" in cli("forget", "chat", "--scope", "u2")
    told = cli("rm", "--conversation", "chat", "--scope", "u2", "--erase")
    assert "Erased 1 State and the text of 2 turns of chat@u2 in the scope u2." in told
    assert places_of(local, b"918273") and not places_of(local, b"564738")
    assert "of chat in the scope u1." in cli("rm", "--scope", "u1", "--all", "--erase")


def test_all_of_one_users_conversations_are_erased(store, local, pins):
    send(local, ["u:My PIN is 564738.", "a:Noted.", f"u:{SECRET}"], ANSWER, scope="u2")
    send(local, ["u:My PIN is 564738.", "a:Noted.", f"u:{FACT}"], "Oh.", scope="u2")
    local.forget(send(local, ["u:Yak4417"], "Oh.", scope="u2").conversation)
    local.remember("My desk is Emu5528.", scope="u2")
    for wrong in ({"scope": "u2"}, {"all": True}, {"scope": "", "all": True}):
        with pytest.raises(manifold.InvalidInput):
            store.erase_conversation(**wrong)
    done = store.erase_conversation(scope="u2", all=True)
    assert (done.scope, len(done.conversations), done.turns) == ("u2", 4, 9)
    require_gone(local, done)
    assert not places_of(local, b"564738", b"Zorblax", b"Yak4417", b"Emu5528")
    assert store.states() == [pins["u1"]] and "918273" in texts(local, pins["u1"])[0]


# What remains


def say_alike(store, prompt, reply, **fields):
    """Record an exchange with a trace whose values depend only on its words, as a model's do."""
    given = exchange([f"u:{prompt}"], reply, **fields)
    same = deposit(given.model_copy(update={"request_id": "_" * len(given.request_id)}), "all")
    data = same.data.replace(b"_" * len(given.request_id), given.request_id.encode(), 1)
    return record(store, given, SourceFile(f"{given.request_id}.safetensors", "deposit", data))


@pytest.mark.parametrize(("erased", "other"), [("ana", "bo"), (None, "bo"), ("ana", None)])
def test_the_same_words_remain_unless_they_are_another_users(local, erased, other):
    say_alike(local, SECRET, ANSWER, scope=erased, conversation="one")
    say_alike(local, SECRET, ANSWER, scope=other, conversation="two")
    done = local.erase_conversation("one")
    if other:
        assert done.remains == [] and "two" not in " ".join(done.notes)
    else:
        assert all(each in " ".join(done.remains) for each in ("two#1", "same values"))


@pytest.mark.parametrize(
    ("prompt", "reply", "kept", "remaining"),
    [
        (QUESTION, "No idea.", "two#1.", None),
        (HELLO, GREETED, "two#1, two#2.", None),
        ("Good morning, friend! Thank you very much.", GREETED, "two#1, two#2.", None),
        (QUESTION, FACT, "two#1.", "same text: two#2."),
        (f"{FACT} {QUESTION}", "Zorblax.", None, "same text: two#1."),
    ],
)
def test_a_repeated_question_or_greeting_is_only_noted(local, prompt, reply, kept, remaining):
    for name in ("one", "two"):
        say_alike(local, prompt, reply, scope="ana", conversation=name)
    done = local.erase_conversation("one")
    assert remaining in " ".join(done.remains) if remaining else done.remains == []
    noted = [note.partition("stays in: ")[2] for note in done.notes if "greeting" in note]
    assert noted == ([kept] if kept else [])
