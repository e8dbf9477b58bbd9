"""Which sentences recall takes for answers, and which of them it would put before a model."""

import numpy as np
import pytest

import manifold
from benchmarks import recall_cases
from manifold.recall import excerpts
from manifold.storage.catalog.recalls import RecallRow
from tests.support import dialogue, requests, write_deposit, write_transcript

DATABASE = ["We decided that the database is Postgres.", "The database is SQLite now."]
WHICH = "Which database do we use?"

# What is said, by the user and the assistant in turn; a message; and what is picked for it.
PICKED = [
    ([DATABASE[0], "Fine.", DATABASE[1]], WHICH, [DATABASE[1]]),
    (["My flat number is 41.", "Noted.", "Sorry, I meant 14."], "What's my flat number?",
     ["My flat number is 41.", "Sorry, I meant 14."]),
    (["Our CI is Jenkins.", "Ok.", "Hi.", "Hi.", "We switched from Jenkins to Drone."],
     "What is our CI?", ["We switched from Jenkins to Drone."]),
    (["I'm allergic to latex.", "Ok.", "I'm allergic to cats now."], "What am I allergic to?",
     ["I'm allergic to latex.", "I'm allergic to cats now."]),
    (["My dog is called Rex.", "Ok.", "My dog eats Bakers now."], "What is my dog called?",
     ["My dog is called Rex."]),
    (["My car is a Kia.", "Ok.", "My car is a mess."], "What car do I drive?",
     ["My car is a Kia."]),
    (["My PIN is 7294.", "Got it, your PIN is 7294."], "What is my PIN?", ["My PIN is 7294."]),
    (["What is my PIN?", "Your PIN is 1234."], "What is my PIN?", []),
    (["What is my PIN?", "Your PIN is 1234."], "What did you say my PIN was?", []),
    (["What is the door code?", "The door code is 1234."], "What is the door code?", []),
    (["Recommend a wine for lamb.", "A Rioja would be lovely."], "Which wine did you recommend?",
     ["Recommend a wine for lamb.", "A Rioja would be lovely."]),
    (["The font size is 12."], "What is my shoe size?", []),
    (["If I had a boat I'd call it Dolores."], "What's my boat called?", []),
    (["Hi.", "What is your date of birth?", "3 March 1990"], "What's my date of birth?",
     ["What is your date of birth?", "3 March 1990"]),
    (["Busy day. I have a tortoise. Her name is Agatha. Bye."], "What's my tortoise called?",
     ["I have a tortoise. Her name is Agatha."]),
    (["My lizard is called Mango.", "Ok.", "My canary is called Pavlov. He sings."],
     "What are my lizard and my canary called?",
     ["My lizard is called Mango.", "My canary is called Pavlov."]),
    (["My tailor is named Esteban.", "Ok.", "Esteban lives in Oslo."], "Where does my tailor live?",
     ["My tailor is named Esteban.", "Esteban lives in Oslo."]),
    (["My office is on Canal Street."], "Book a table near my office",
     ["My office is on Canal Street."]),
    (["my badge number is 5521"], "It rains. " * 5_000 + "whats my badge number" + "? Bye." * 5,
     ["my badge number is 5521"]),
    (["Ok, good morning. My PIN is 7294."], "ok", []),
    (["Good morning, my PIN is 7294."], "Good morning!", []),
    # What is pasted, supposed or played replaces nothing.
    *((["My name is Ada.", "Ok.", *said], "What is my name?", ["My name is Ada."]) for said in [
        ["Summarise this email from Greg:\n\nLong time no see. My name is Greg. Call me."],
        ["From: Kim\nSubject: hello\n\nMy name is Kim. Come by!"],
        ["Dear all, welcome.\nMy name is Kim.\n\nHow should I reply to this?"],
        ["Fix the grammar: my name is peter and i is tall"],
        ["Suppose I marry. My name is Smith. What must I renew?"],
        ["Let's role-play. I am a pirate and my name is Blackbeard."],
        ["Let's role-play.", "Sure!", "My name is Blackbeard."],
        ["My name is Batman. Just kidding!"],
        ["My name is Batman.", "Really?", "Haha, just kidding."],
        ["My name is hard to spell."],
    ]),
    (["Summarise this email:\nHello. My PIN is 1111."], "What is my PIN?", []),
    (["Proofread this bio:\nI paint birds. I live in Porto."], "Where do I live?",
     ["Proofread this bio:", "I live in Porto."]),
    (["My locker is 4.", "Ok.", "Make a note: my locker is 12 now."], "What is my locker?",
     ["Make a note: my locker is 12 now."]),
    # Where both may be true, both are given.
    *((["I live in Porto.", "Ok.", said], "Where do I live?", ["I live in Porto.", said])
      for said in ["I live in a small flat.", "I live in a flat now.", "I live on Elm Street."]),
    (["I have a dog called Rex.", "Ok.", "Rex died last week."], "Do I have a dog?",
     ["I have a dog called Rex.", "Rex died last week."]),
    (["My seat is 14C.", "Ok.", "Sorry, typo. It's 14D."], "What is my seat?",
     ["My seat is 14C.", "It's 14D."]),
    (["My seat is 14C.", "Ok.", "Actually, I have 3 kids."], "What is my seat?",
     ["My seat is 14C."]),
    # What a model asserts of the user is no memory, whatever prompted it.
    (["Tell me about my dog.", "Your dog is called Rex."], "What is my dog called?", []),
    (["Write a poem about my dog.", "Your dog is called Rex."], "What is my dog called?", []),
    (["Describe my job.", "You work at Google."], "Where do I work?", []),
    (["Make up a password for me.", "Your password is Zq81x."], "What is my password?",
     ["Your password is Zq81x."]),
    (["Hi.", "<tool_response>"], "tool_response", []),
    # Other ways to say it.
    *(([said], asked, [said]) for said, asked in [
        ("Hi, I'm Priya!", "What's my name?"),
        ("I'm 34.", "How old am I?"),
        ("My son has a peanut allergy.", "What is my son allergic to?"),
        ("I drive a Skoda.", "What is my car?"),
        ("My class is at 6:15 pm.", "What time is my class?"),
        ("The user's favourite tea is oolong.", "What is my favourite tea?"),
        ("I live in Ghent.", "Where does the user live?"),
        ("I live in Ghent.", "What is the weather where I live?"),
        ("Mein Hund heißt Bruno.", "Wie heißt mein Hund?"),
        ("Mi gato se llama Tito.", "¿Cómo se llama mi gato?"),
    ]),
    (["I'm Irish."], "What's my name?", []),
    (["I'm 10 minutes away."], "How old am I?", []),
    (["I drive to Leeds on Monday."], "What is my car?", []),
    (["I live in Porto.", "Ok.", "I moved to Faro.", "Ok.", "My cat is called Miso."],
     "What do you know about me?", ["I moved to Faro.", "My cat is called Miso."]),
]  # fmt: skip


def set_scope(store, conversation, scope):
    with store.storage.write():
        store.storage.conversations.set_scope([conversation], scope)


def picked(store, message, scope=None, abandoned=(), **options):
    found = store.backend.retriever.memories.find(message, scope, abandoned)
    return [passage.text for passage in excerpts.pick(found, **options)]


def say(store, inbox, conversation, *turns):
    """Ingest (speaker, text) pairs, or (speaker, text, time)."""
    fields = ("speaker", "text", "time")
    lines = [{"conversation": conversation, **dict(zip(fields, t, strict=False))} for t in turns]
    assert not store.ingest(write_transcript(inbox / f"{conversation}.jsonl", lines)).failed


def test_what_is_picked_in_each_scope(local, inbox):
    turns = [turn for n, (said, _, _) in enumerate(PICKED) for turn in dialogue(f"c{n}", *said)]
    local.ingest(write_transcript(inbox / "t.jsonl", turns))
    for number in range(len(PICKED)):
        set_scope(local, f"c{number}", f"s{number}")
    found = [picked(local, message, f"s{n}") for n, (_, message, _) in enumerate(PICKED)]
    assert found == [expected for _, _, expected in PICKED]
    assert picked(local, "What is my PIN?") == []


def test_the_cases_that_the_rules_were_developed_on(local, inbox):
    cases = recall_cases.load("dev")[:120]
    turns = [
        {"conversation": f"{case['id']}.{number}", "speaker": speaker, "text": text}
        for case in cases
        for number, chat in enumerate(case["chats"])
        for speaker, text in chat
    ]
    local.ingest(write_transcript(inbox / "t.jsonl", turns))
    with local.storage.write():
        for name in local.storage.turns.conversations():
            set_scope(local, name, name.partition(".")[0])
    wrong = [
        case["id"]
        for case in cases
        if not recall_cases.is_right(case, local.recall(case["question"], scope=case["id"]))
    ]
    assert wrong == ["update-02"]  # Its update shares no word with the question or the old fact.


@pytest.mark.parametrize("attend", [False, True])
def test_an_older_statement_stays_with_its_successor(store, inbox, attend):
    for request in ("c1", "c2"):
        write_deposit(inbox, request)
    write_transcript(inbox / "t.jsonl", dialogue("c", DATABASE[0], "Fine.", DATABASE[1], "Ok."))
    store.ingest(inbox)
    new, old = store.recall(WHICH, within="c2", attend=attend)
    assert (new.evidence.turn.text, new.evidence.superseded_by) == (DATABASE[1], None)
    later = old.evidence.superseded_by
    assert (old.evidence.turn.text, later.turn.id) == (DATABASE[0], "c#3")
    assert later.proposition.text == DATABASE[1] and "c#3, replaced" in old.mount.warnings[0]
    (before,) = store.recall(WHICH, within="c1", attend=attend)
    assert before.evidence.superseded_by is None


@pytest.mark.parametrize(
    ("fact", "remark", "question"),
    [
        ("Fig is our code word.", "Use it when a run has to be stopped.", "What is our code word?"),
        ("My PIN is 7294.", "It can be changed at 2 branches.", "What is my PIN?"),
    ],
)
def test_what_only_can_or_must_be_done_is_no_update(local, inbox, fact, remark, question):
    say(local, inbox, "c", ("user", fact), ("assistant", "Ok."), ("user", remark))
    best = local.recall(question, stateless=True)[0].evidence
    assert (best.turn.text, best.superseded_by) == (fact, None)


def test_another_property_of_the_same_thing_supersedes_nothing(local):
    for fact, other, question in [
        ("My dog weighs 12 kg.", "My dog is 3 years old.", "How much does my dog weigh?"),
        ("My sister lives in Bath.", "My sister works at Tesco now.", "Where does my sister live?"),
        ("My camera is a Nikon.", "My camera is in Leeds.", "What is my camera?"),
    ]:
        for text in (fact, other):
            local.remember(text)
        best = local.recall(question)[0].evidence
        assert (best.turn.text, best.superseded_by) == (fact, None)


def test_a_successor_that_is_erased_or_abandoned_supersedes_nothing(local, inbox, cli):
    for request in ("c1", "c2"):
        write_deposit(inbox, request)
    write_transcript(inbox / "t.jsonl", dialogue("c", DATABASE[0], "Fine.", DATABASE[1], "Ok."))
    local.ingest(inbox)
    assert f'superseded by c turn 3: "{DATABASE[1]}"' in cli("recall", WHICH)
    (decided,) = local.recall(WHICH, kind="decision")
    assert decided.evidence.superseded_by.turn.id == "c#3"
    assert picked(local, WHICH, abandoned=local.storage.conversations.abandoned(2)) == DATABASE[:1]
    assert picked(local, WHICH) == DATABASE[1:]
    local.erase("c2")
    assert picked(local, WHICH) == DATABASE[:1]


def test_a_reply_does_not_bring_back_a_memory_that_is_gone(local, inbox):
    say(local, inbox, "told", ("user", "My hamster is called Nibbleworth."))
    advice = "Nibbleworth would love a wheel as a toy."
    for name in ("first", "second"):
        say(local, inbox, name, ("user", "Suggest a toy."), ("assistant", advice))
    with local.storage.write():
        local.storage.recalls.put(3, [RecallRow(1, 0, 33, "text")])
        local.storage.recalls.put(5, [RecallRow(3, 0, len(advice), "text")])
    asked = "Which toy did you suggest?"
    assert advice in picked(local, asked)
    assert advice not in picked(local, asked, abandoned=[1])
    local.erase_conversation("told")
    assert advice not in picked(local, asked)


def test_a_claim_after_a_tool_must_rest_on_its_result(local, inbox):
    said = [("user", "Look me up."), ("tool", '{"a": "14C"}')]
    say(local, inbox, "c", *said, ("assistant", "Your seat is 14C. Your dog is called Rex."))
    assert picked(local, "What is my seat?") == ["Your seat is 14C."]
    assert picked(local, "What is my dog called?") == []


def test_what_is_remembered_comes_back_without_a_state(store):
    store.remember("The door code is 3141.")
    (offer,) = store.recall("What is the door code?")
    assert (offer.state, offer.evidence.turn.text) == (None, "The door code is 3141.")
    assert store.recall("What is the door code?", stateless=False) == []


def test_later_means_said_later_and_not_stored_later(local, inbox):
    say(local, inbox, "new", ("user", "My rent is 900.", "2024-05-01T10:00:00Z"))
    say(local, inbox, "old", ("user", "My rent is 800.", "2021-05-01T10:00:00Z"))
    assert picked(local, "How much is my rent?") == ["My rent is 900."]


def test_i_is_whoever_speaks_and_instructions_are_no_memories(local, inbox):
    said = [("Ana", "I live in Oslo."), ("Ben", "I live in Rome now."), ("Ana", "Lovely, Ben.")]
    unsaid = [("system", "My PIN is 1111."), ("reasoning", "Maybe not. My PIN is 2222.")]
    say(local, inbox, "c", *said, *unsaid)
    assert picked(local, "Where does Ana live?") == ["I live in Oslo."]
    assert picked(local, "Where does Ben live?") == ["I live in Rome now."]
    assert local.recall("What is my PIN?", stateless=True) == []
    assert local.recall("What is my PIN?", stateless=True, speaker="system")


def test_a_fact_is_found_behind_many_later_mentions_and_guesses(local, inbox):
    noise = ["What breed is my dog?", "Your dog is a pug.", "I walked my dog.", "Nice."] * 30
    local.ingest(
        write_transcript(inbox / "t.jsonl", dialogue("c", "My dog is a whippet.", "Ok.", *noise))
    )
    assert picked(local, "What breed is my dog?") == ["My dog is a whippet."]


def test_the_budget_and_the_requests_own_turns(local, inbox):
    said = ["My helmet is silver.", "My gloves are beige.", "My old helmet was red."]
    say(local, inbox, "c", *(("user", text) for text in said))
    both = "What colours are my helmet and my gloves?"
    assert picked(local, both) == said[:2]
    assert picked(local, both, budget=len(said[0])) == said[:1]
    assert picked(local, both, held=said[:1]) == said[1:2]


def test_the_very_next_query_sees_a_write_of_a_common_word(local, inbox):
    say(local, inbox, "a", *[("user", "My locker is 1.")] * 250)
    for number in (2, 3):
        assert picked(local, "What is my locker?") == [f"My locker is {number - 1}."]
        say(local, inbox, f"b{number}", ("user", f"My locker is {number}."))
    assert len(local.search_text("locker", 1000)) == 252


def test_recall_keeps_to_its_scope_by_every_route(store, local, inbox):
    turns = []
    for name, vector in {"ana": [1, 0], "ben": [1, 0.1], "open": [0, 1]}.items():
        write_deposit(inbox, f"{name}1", np.float32([vector]))
        turns += dialogue(name, f"My PIN is {len(turns)}.", "Noted.")
    write_transcript(inbox / "t.jsonl", turns)
    store.ingest(inbox)
    for name in ("ana", "ben"):
        set_scope(local, name, name)
    for scope, own in [("ana", "ana1"), ("ben", "ben1"), (None, "open1")]:
        for query in ({"text": "What is my PIN?"}, {"vector": [1, 0], "k": 1}):
            (offer,) = store.recall(scope=scope, **query)
            assert (requests([offer.state]), offer.evidence.superseded_by) == ([own], None)
    for foreign in ({"within": "ben1"}, {"ref": "ben1"}, {"conversation": "ben"}):
        with pytest.raises(manifold.NotFound):
            store.recall("PIN", scope="ana", **foreign)
    assert len(store.search_text("PIN", speaker="user")) == 3
    assert {hit.turn.conversation for hit in store.search_text("PIN", scope="ben")} == {"ben"}


def test_another_scopes_words_move_no_score(local, inbox):
    say(local, inbox, "a", ("user", "The red kite nests in May."), ("user", "My kite is torn."))
    set_scope(local, "a", "ana")

    def scores():
        offers = local.recall("red kite nests high", scope="ana")
        hits = local.search_text("red kite", scope="ana")
        return [o.evidence.scores for o in offers], [hit.score for hit in hits]

    before = scores()
    say(local, inbox, "b", *[("Red", "High up, a red flag is flying over the long field.")] * 9)
    assert scores() == before and all(before)


def test_a_turn_without_a_state_is_offered_on_request(store, inbox, cli):
    say(store, inbox, "c", ("user", "My PIN is 7294."))
    assert store.recall("What is my PIN?") == []
    (offer,) = store.recall("What is my PIN?", "any/model", stateless=True)
    assert (offer.state, offer.mount, offer.evidence.turn.id) == (None, None, "c#1")
    assert "1. no State" in cli("recall", "What is my PIN?", "--stateless")
