"""Where an exchange goes when its history is not a verbatim copy, and what can be rebuilt of it."""

import itertools
import random

import pytest

import manifold
from manifold.runs import prompts
from manifold.schemas.exchanges import Exchange, Recording
from manifold.storage import pending_scrubs, scrubbing
from tests.health.test_erase import SECRET, places_of
from tests.health.test_erase_everywhere import ANSWER, deposit, require_gone, tokenize

SPEAKERS = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
NUMBERS = itertools.count()


def lines(messages):
    """Messages are written as `u:Hello`, with the speaker's initial."""
    return [(SPEAKERS[message[0]], message[2:]) for message in messages]


def exchange(messages, reply, **fields):
    given = [{"speaker": speaker, "text": text} for speaker, text in lines(messages)]
    tokens = [token for each in given for token in [1, *tokenize(each["text"])]]
    fields |= {"prompt_token_ids": tokens, "token_ids": tokenize(reply)}
    fields |= {"model": "org/m", "request_id": f"request{next(NUMBERS)}", "messages": given}
    return Exchange(reply=reply, **fields)


def send(store, messages, reply, *, captured=True, **fields):
    """Record an exchange, and return its State or, without one, its request's id."""
    given = exchange(messages, reply, **fields)
    deposits = [deposit(given)] if captured else []
    recorded = store.backend.record_exchanges(Recording(exchanges=[given]), deposits)
    return recorded.states[0][0] if captured else given.request_id


def request_of(state):
    return state if isinstance(state, str) else state.request_id.removesuffix("-0123abcd")


def rebuilt(store, state):
    with store.storage.read():
        (row,) = store.storage.exchanges.of_requests([request_of(state)])
        messages = prompts.rebuild(store.storage, row.own_turn)
    return messages and [(each.turn.speaker, each.turn.text) for each in messages]


def parents(store, state):
    return set(store.lineage.graph().predecessors(state.id))


def texts(store, state):
    return [turn.text for turn in store.turns(state.conversation)]


def evidence(store, state):
    found = store.propositions(state.conversation)
    return [each.text for each in found if state.id in each.states]


SHAPES = {
    "first": lambda now, said: [f"s:It is {now}.", *said],
    "last": lambda now, said: [*said, f"d:It is {now}."],
    "before the question": lambda now, said: [
        "s:Be kind.",
        *said[:-1],
        f"s:It is {now}.",
        said[-1],
    ],
    "on and off": lambda now, said: ["s:Be kind."] * (now % 2) + said,
}
WINDOWS = {
    "whole": lambda said: said,
    "five": lambda said: said[-5:],
    "the last exchange": lambda said: said[-3:],
    "the last reply": lambda said: said[-2:],
    "the task and the end": lambda said: said[:1] + said[1:][-4:],
}


def talk(store, count, shape, window=WINDOWS["whole"], **fields):
    """Yield each request's id and messages, as a client that shapes its history sends them."""
    said = []
    for now in range(count):
        said.append(f"u:Question {now}?")
        messages = shape(now, window(said))
        yield send(store, messages, f"Answer {now}.", captured=False, **fields), messages
        said.append(f"a:Answer {now}.")


def test_a_hundred_exchanges_with_the_time_in_their_system_prompt_are_one_conversation(local):
    instructions = []
    with local.storage.write(), local.storage.read() as connection:
        for _ in talk(local, 100, SHAPES["first"]):
            instructions.append(steps := itertools.count())
            connection.set_progress_handler(lambda steps=steps: next(steps) < 0, 100)
        connection.set_progress_handler(None, 0)
    (name,) = local.storage.turns.conversations()
    assert [turn.text for turn in local.turns(name)] == [
        text for n in range(100) for text in (f"It is {n}.", f"Question {n}?", f"Answer {n}.")
    ]
    work = [next(steps) for steps in instructions]
    assert sum(work[89:99]) < 1.5 * sum(work[10:20])  # SQLite's, which the history must not raise.


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_request_continues_the_last_and_can_be_rebuilt(local, shape, window):
    with local.storage.write():
        sent = list(talk(local, 6, SHAPES[shape], WINDOWS[window], conversation="chat"))
    assert local.storage.turns.conversations() == ["chat"]
    stored = [(turn.speaker, turn.text) for turn in local.turns("chat")]
    if shape != "on and off":
        assert sorted(stored) == sorted({*lines(m for _, each in sent for m in each), stored[-1]})
    for request, messages in sent:
        assert rebuilt(local, request) == lines(messages)


@pytest.mark.parametrize("seed", range(3))
def test_a_client_that_branches_trims_and_prefills_at_random_is_followed(local, seed):
    rng, ends = random.Random(seed), [(None, [])]
    with local.storage.write():
        for now in range(40):
            parent, said = rng.choice(ends[-3:])
            said = [*said, f"u:Question {now}?"]
            window = rng.choice([each for name, each in WINDOWS.items() if "task" not in name])
            messages = rng.choice(list(SHAPES.values()))(now // 3, window(said))
            prefill = [f"a:Answer {now}"] * rng.randrange(2)
            reply = " is this." if prefill else f"Answer {now} is this."
            fields = {"prefilled": bool(prefill), "conversation": "chat", "captured": False}
            request = send(local, messages + prefill, reply, **fields)
            assert rebuilt(local, request) == lines(messages)
            ((turn, _),) = (turns := local.storage.turns).replies_for_requests([request])
            before = turns.requests(turns.previous(turn)) + [b.ref for b in turns.branches(turn)]
            assert before == ([parent] if parent else [])
            ends.append((request, [*said, f"a:Answer {now} is this."]))


def test_a_verbatim_history_beats_a_loose_one_and_two_loose_ones_fail_closed(local):
    ana, ben = (send(local, [f"s:Help {name}.", "u:Hi."], "Hello.") for name in ("Ana", "Ben"))
    rest = ["u:Hi.", "a:Hello.", "u:Who am I?"]
    assert parents(local, send(local, ["s:Help Ben.", *rest], "Ben.")) == {ben.id}
    unplaced = send(local, ["s:Help Cy.", *rest], "Cy.")
    assert (unplaced.ancestry, len(texts(local, unplaced))) == ("unknown", 5)
    assert parents(local, send(local, ["s:Help Di.", *rest], "Di.", parent=ana.id)) == {ana.id}


def test_a_declared_parent_chooses_among_very_many(local):
    with local.storage.write():
        twins = [send(local, [f"s:{n}", "u:Hi."], "Hello.", captured=False) for n in range(70)]
    history = ["s:Now.", "u:Hi.", "a:Hello.", "u:More."]
    assert send(local, history, "No.").ancestry == "unknown"
    assert send(local, history, "Yes.", parent=twins[-1]).conversation == twins[-1]


@pytest.mark.parametrize(
    ("history", "label"),
    [
        (["u:Two?", "a:2."], None),
        (["u:Two?", "a:2."], "another"),
        (["u:Edited?", "a:1.", "u:Two?", "a:2."], "chat"),
        (["u:Edited?", "a:2."], "chat"),
        (["u:Again?", "a:Yes."], "chat"),
    ],
)
def test_a_tail_fits_only_under_its_name_whole_and_once(local, history, label):
    said = ["u:One?", "a:1.", "u:Two?", "a:2.", "u:Again?", "a:Yes.", "u:Again?", "a:Yes."]
    for end in (1, 3, 5, 7):
        send(local, said[:end], said[end][2:], conversation="chat", captured=False)
    state = send(local, [*history, "u:More?"], "No.", conversation=label)
    assert (state.ancestry, len(texts(local, state))) == ("unknown", len(history) + 2)


SENT_BACK = {
    "stripped": str.strip,
    "with other line ends": lambda reply: reply.replace("\n", "\r\n"),
    "under its agent's name": lambda reply: f"[from: Bot]\n{reply}",
}


@pytest.mark.parametrize("window", ["whole", "five"])
@pytest.mark.parametrize("change", SENT_BACK)
def test_a_reply_that_its_client_tidies_is_the_same_reply(local, change, window):
    said, expected = [], []
    with local.storage.write():
        for now in range(5):
            said.append(f"u:Question {now}?")
            reply = f" Answer\n{now}.\n"
            send(local, WINDOWS[window](said), reply, conversation="chat", captured=False)
            said.append(f"a:{SENT_BACK[change](reply)}")
            expected += [f"Question {now}?", reply]
    assert local.storage.turns.conversations() == ["chat"]
    assert [turn.text for turn in local.turns("chat")] == expected


def test_space_counts_in_what_a_user_said_and_in_a_replys_indentation(local):
    code = "if a:\n  b"
    first = send(local, [f"u:{code}"], code)
    for asked, answered in [(f"{code}\n", code), (code, code.replace("  ", "    "))]:
        assert send(local, [f"u:{asked}", f"a:{answered}", "u:So?"], "No.").ancestry == "unknown"
    assert parents(local, send(local, [f"u:{code}", f"a:{code}\n", "u:So?"], "No.")) == {first.id}


def test_an_erased_reply_is_known_with_other_line_ends(local):
    local.erase(send(local, ["u:The code?"], f"{SECRET}\nBye.\n"))
    send(local, ["u:Reworded?", f"a:{SECRET}\r\nBye.", "u:So?"], "No.")
    require_gone(local)


@pytest.mark.parametrize("task", [[], ["u:Watch.", "a:Watching."]])
def test_a_window_that_also_repeats_the_opening_fails_closed(local, task):
    window = [*task, "u:Go on.", "a:ok", "u:Go on."]
    _, second = (send(local, each, "ok", conversation="poll") for each in (window[:-2], window))
    assert send(local, window, "ok", conversation="poll").ancestry == "unknown"
    chosen = send(local, window, "ok", conversation="poll", parent=second.id)
    assert (parents(local, chosen), chosen.conversation) == ({second.id}, "poll")


def test_an_edit_or_a_regeneration_branches_though_replies_recur(local):
    said = ["u:One.", "a:Done.", "u:Two.", "a:Done.", "u:Three."]
    first, *_ = (send(local, said[:end], "Done.", conversation="chat") for end in (1, 3, 5))
    send(local, ["s:Help Ben.", "u:One."], "Done.", conversation="chat")
    for question in ("u:Two.", "u:Edited."):
        state = send(local, [*said[:2], question], "Again.", conversation="chat")
        assert parents(local, state) == {first.id}


def test_a_forgotten_history_is_not_rebuilt_in_part(local):
    first = send(local, ["s:Be kind.", "u:One?"], "1.")
    send(local, ["s:Be kind.", "u:One?", "a:1.", "u:Two?"], "2.")
    exact = send(local, ["s:Be kind.", "u:One?", "a:1.", "u:Three?"], "3.")
    loose = send(local, ["s:Be rude.", "u:One?", "a:1.", "u:Four?"], "4.")
    local.forget(first.conversation)
    assert rebuilt(local, exact) is None and rebuilt(local, loose) is None


# Prefills


@pytest.mark.parametrize(
    "shown", [["a:The colour is teal."], ["a:The colour is", "a: teal."], ["a: teal."]]
)
def test_a_prefilled_reply_is_stored_whole_and_continued(store, local, shown):
    first = send(store, ["u:Which?", "a:The colour is"], " teal.", prefilled=True)
    second = send(store, history := ["u:Which?", *shown, "u:Sure?"], "Yes.")
    assert (first.ancestry, second.ancestry) == ("root", "recorded")
    assert texts(store, second) == ["Which?", "The colour is teal.", "Sure?", "Yes."]
    assert rebuilt(local, second) == lines(history)
    assert store.recall("colour teal")[0].mount is not None


def test_a_prefill_and_its_reply_may_come_back_with_one_space(local):
    first = send(local, ["u:Which?", "a:The colour is "], " teal.", prefilled=True)
    second = send(local, ["u:Which?", "a:The colour is teal.", "u:Sure?"], "Yes.")
    assert parents(local, second) == {first.id}


def test_a_reply_that_was_cut_short_and_continued_is_a_parent_and_is_erased_with_it(local):
    cut = send(local, ["u:The code?"], SECRET)
    rest = send(local, ["u:The code?", f"a:{SECRET}"], " That is all.", prefilled=True)
    last = send(local, ["u:The code?", f"a:{SECRET} That is all.", "u:Thanks."], "Bye.")
    assert (parents(local, rest), parents(local, last)) == ({cut.id}, {rest.id})
    require_gone(local, local.erase(cut))
    send(local, ["u:Tell me.", "a:No.", "u:Do.", f"a:{SECRET}"], " Again.", prefilled=True)
    require_gone(local)


# Passes


def test_each_pass_is_bound_to_what_it_saw(local):
    question, draft, check = "u:The van is red.", "The cat is black.", "u:The dog is brown."
    first = send(local, [question], draft, reply_key="k", reasoning="The sky is grey.")
    second = send(local, [question, f"a:{draft}", check], "The hen is white.", reply_key="k")
    aside = send(local, aside_said := ["u:The cup is blue.", check], "Tea is hot.", reply_key="k")
    assert evidence(local, first) == [question[2:], "The sky is grey.", draft]
    assert evidence(local, second) == [question[2:], draft, check[2:], "The hen is white."]
    assert evidence(local, aside) == [check[2:], "The cup is blue.", "Tea is hot."]
    assert rebuilt(local, aside) == lines(aside_said)

    assert [offer.state.id for offer in local.recall("hen")] == [second.id]
    assert {state.id for state in local.search_text("van")[0].states} == {first.id, second.id}
    assert local.storage.turns.reply_of(first.id).text == draft
    # A request that goes on from the draft has seen none of the later passes.
    assert parents(local, send(local, [question, f"a:{draft}", "u:Good."], "Bye.")) == {first.id}


def test_a_pass_stores_the_messages_that_it_alone_had(local):
    first = send(local, ["s:Noon.", "u:Weather?"], "Calling.", reply_key="k")
    messages = ["s:One.", "u:Weather?", "a:Calling, reworded.", "t:Sunny."]
    second = send(local, messages, "Sun.", reply_key="k")
    assert texts(local, first)[3:] == ["One.", "Calling, reworded.", "Sunny.", "Sun."]
    assert (rebuilt(local, second), second.ancestry) == (lines(messages), "root")
    last = send(local, messages := ["s:Two.", "u:Weather?", "a:Sun.", "u:Thanks."], "Bye.")
    assert (parents(local, last), rebuilt(local, last)) == ({first.id, second.id}, lines(messages))


def test_a_key_that_another_conversation_uses_joins_nothing(local):
    ana, ben = send(local, ["u:I am Ana."], "Hi."), send(local, ["u:I am Ben."], "Hi.")
    send(local, ["u:I am Ana.", "a:Hi.", "u:Who?"], "Ana.", reply_key="2")
    state = send(local, ["u:I am Ben.", "a:Hi.", "u:Who?"], "Ben.", reply_key="2")
    assert (parents(local, state), len(texts(local, ana))) == ({ben.id}, 4)


# A history that the engine keeps


def test_a_request_goes_on_from_the_previous_one_that_it_names(local):
    first = send(local, ["s:Be kind.", "u:One?"], "1.")
    second = send(local, ["s:Be kind.", "u:Two?"], "2.", previous_request=request_of(first))
    third = send(local, ["s:Be rude.", "u:Three?"], "3.", previous_request=request_of(second))
    branch = send(local, ["u:Four?"], "4.", previous_request=request_of(first))
    assert texts(local, first) == "Be kind.|One?|1.|Two?|2.|Be rude.|Three?|3.".split("|")
    assert (parents(local, third), parents(local, branch)) == ({second.id}, {first.id})
    whole = ["s:Be rude.", "u:One?", "a:1.", "u:Two?", "a:2.", "u:Three?"]
    assert rebuilt(local, third) == lines(whole)

    assert send(local, ["u:Four?", "a:4.", "u:Five?"], "5.").ancestry == "unknown"
    stray = send(local, ["u:Six?"], "6.", previous_request="resp_elsewhere")
    assert (stray.ancestry, rebuilt(local, stray)) == ("unknown", None)


def test_a_trace_of_an_erased_history_that_the_engine_kept_is_refused(local):
    local.erase(first := send(local, [f"u:{SECRET}"], ANSWER))
    for _ in range(2):
        given = exchange(["u:Go on."], "Yes.", previous_request=request_of(first))
        given = given.model_copy(update={"prompt_token_ids": tokenize(SECRET)})
        local.backend.record_exchanges(Recording(exchanges=[given]), [deposit(given, "all")])
        first = given.request_id
    require_gone(local)


# Erased words


PIN = ["u:Yak4417", "a:Emu5528"]
AGAIN = {
    "under another system prompt": (["s:Later.", "u:Hi.", "a:Hello.", *PIN, "u:So?"], None),
    "regenerated under another": (["s:Later.", "u:Hi.", "a:Hello.", PIN[0]], "chat"),
    "trimmed": ([*PIN, "u:So?"], "chat"),
    "trimmed to the reply": (["s:Later.", PIN[1], "u:So?"], "chat"),
    "trimmed in the middle": (["u:Hi.", PIN[1], "u:So?"], "chat"),
    "the system prompt alone": (["s:Ox6639", "u:Hi.", "a:Hello.", "u:So?"], "chat"),
}


@pytest.mark.parametrize("is_forgotten", [False, True])
def test_short_erased_words_are_known_in_each_way_of_matching(local, is_forgotten):
    send(local, ["s:Early.", "u:Hi."], "Hello.", conversation="chat")
    local.erase(send(local, ["s:Ox6639", "u:Hi.", "a:Hello.", PIN[0]], PIN[1][2:]))
    if is_forgotten:
        local.forget("chat")
    for number, (how, (messages, label)) in enumerate(AGAIN.items()):
        if is_forgotten and "alone" in how:
            continue  # Nothing tells it from anyone's.
        given = exchange(messages, f"Fine {number}.", conversation=label)
        recorded = local.backend.record_exchanges(Recording(exchanges=[given]), [])
        assert "repeats words that were erased" in recorded.warnings[0], how
        turns = local.turns(recorded.conversations[0])
        assert turns[-1].text == given.reply and turns[-2].token_count is None, how
        assert is_forgotten or len(turns) <= 3 or turns[0].text == "Early.", how
    assert places_of(local, b"Yak4417", b"Emu5528", b"Ox6639") == set()


def test_someone_who_says_the_same_under_a_changing_system_prompt_loses_nothing(local):
    for name in ("ana", "ben"):
        shape = lambda now, said, name=name: [f"s:{name} at {now}.", *said]  # noqa: E731
        list(talk(local, 4, shape, WINDOWS["five"], conversation=name))
        local.erase_conversation("ana")
    assert all(turn.text for turn in local.turns("ben")) and len(local.turns("ben")) == 12
    assert local.turns("ben")[-2].token_count


def test_a_scrub_that_was_interrupted_is_finished_by_the_next_recording(local, monkeypatch):
    local.erase(send(local, [f"u:{SECRET}"], ANSWER))
    given = exchange([f"u:{SECRET}", f"a:{ANSWER}", "u:Go on."], "Yes.")
    local.backend.record_exchanges(Recording(), [deposit(given, "all")])
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(scrubbing, "scrub", lambda *_: interrupt())
        local.backend.record_exchanges(Recording(exchanges=[given]), [])
    assert pending_scrubs.find_marks(local.storage)
    with manifold.open(local.path) as reopened:
        send(reopened, ["u:Hello."], "Hi.")
        assert pending_scrubs.find_marks(reopened.storage) == []
        require_gone(reopened)


def interrupt():
    raise KeyboardInterrupt
