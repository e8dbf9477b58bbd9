"""Updates that `semantic` finds with the entailment model."""

import pytest

from manifold.recall import entailment
from tests.support import dialogue, write_transcript

CAMERA = "My camera is a Nikon.", "What camera do I use?"
HOME = "I live in Denver.", "Where do I live?"

# A fact, a question, and something said later.
UPDATES = [
    (*CAMERA, "I shoot with a Fuji now."),
    ("Bin day is Tuesday.", "When is bin day?", "The council moved bin collection to Friday."),
]
OTHERS = [
    (*CAMERA, "My sister shoots with a Fuji now."),
    (*CAMERA, "I might shoot with a Fuji instead."),
    (*CAMERA, "Fix the grammar: I shoot with a Fuji now"),
    (*CAMERA, "I drive a Skoda now."),
    (*HOME, "I bank with Monzo now."),
    (*HOME, "I work at Tesco now."),
    (*HOME, "The meeting has moved to Boston."),
    ("My dog is called Rex.", "What is my dog called?", "My dog eats Bakers now."),
    ("My rent is 700.", "What is my rent?", "My salary went up to 3000."),
    ("My PIN is 7294.", "What is my PIN?", "My locker is 12 now."),
    ("My manager is Ana.", "Who is my manager?", "My dentist is Raj now."),
    ("Our standup is on Monday.", "When is our standup?", "The party has moved to Friday."),
    ("The database is Postgres.", "What is the database?", "We switched to Slack."),
    ("The database is Postgres.", "What is the database?", "The test database is SQLite now."),
]


def offered(store, inbox, cases, **options):
    """Return the texts that are offered in each case, which has a scope of its own."""
    turns = [t for n, (old, _, new) in enumerate(cases) for t in dialogue(f"c{n}", old, "Ok.", new)]
    store.ingest(write_transcript(inbox / "t.jsonl", turns))
    with store.storage.write():
        for number in range(len(cases)):
            store.storage.conversations.set_scope([f"c{number}"], f"s{number}")
    found = [store.recall(case[1], scope=f"s{n}", **options) for n, case in enumerate(cases)]
    return [[o.evidence.turn.text for o in each if not o.evidence.superseded_by] for each in found]


def test_an_update_in_other_words_leads_and_the_old_fact_stands(local, inbox):
    assert offered(local, inbox, UPDATES, semantic=True) == [[new, old] for old, _, new in UPDATES]


def test_a_statement_about_something_else_does_not_lead(local, inbox):
    found = offered(local, inbox, OTHERS, semantic=True)
    assert [texts[0] for texts in found] == [old for old, _, _ in OTHERS]


def test_only_the_same_speakers_later_words_count(local, inbox):
    (old, question), new = CAMERA, UPDATES[0][2]
    said = [("user", old, "2023"), ("user", new, "2021"), ("Ben", new, "2024")]
    turns = [
        {"conversation": "c", "speaker": speaker, "text": text, "time": f"{year}-05-01T10:00:00Z"}
        for speaker, text, year in said
    ]
    local.ingest(write_transcript(inbox / "t.jsonl", turns))
    (offer,) = local.recall(question, semantic=True, stateless=True)
    assert offer.evidence.turn.text == old


def test_probabilities_equal_the_torch_models():
    import transformers

    classify = transformers.pipeline("text-classification", entailment.MODEL, device="cpu")
    for premise, hypothesis in [
        ("My dog eats Bakers now.", "My dog is called Bakers."),
        ("They revised the due date to October 24.", "The baby is due on October 24."),
    ]:
        labels = classify({"text": premise, "text_pair": hypothesis}, top_k=None)
        (expected,) = (each["score"] for each in labels if each["label"] == "entailment")
        assert entailment.probability(premise, hypothesis) == pytest.approx(expected, abs=0.005)
