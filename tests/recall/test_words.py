"""Which words find which: boundaries, folding, symbols, and names spelt like function words."""

# ruff: noqa: RUF001

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import manifold
from manifold.propositions import terms
from manifold.recall import query_terms
from tests.support import dialogue, write_deposit, write_transcript

# Each query finds the texts that list it, and no other text of the table.
FOUND_BY = {
    r'Sent {"k": "Z\u00fcrich\nLisbon"}': ["zurich", "lisbon"],
    "L'hôtel est fermé.": ["hôtel", "hotel", "l\u2019hôtel"],
    "Yar\u0131n Ankara'da olacağ\u0131m.": ["Ankara", "yarin", "Ankara'ya"],
    "İstanbul\u2019a gittim.": ["istanbul", "ISTANBUL"],
    "C'est l'île.": ["ile"],
    "O'Brien flew to Hawai\u02bbi.": ["OBrien", "O\u2019Brien", "Hawaii", "Hawai'i"],
    "Søren, Łódź, Đorđe, Straße, Æsir, œuvre.": "soren lodz dorde strasse aesir oeuvre".split(),
    "Donau\u00addampfer \u2067Haifa\u2069 ti\u2060ger\ufe0f": ["donaudampfer", "haifa", "tiger"],
    "pass\u200bword": ["password", "pass\u00adword"],
    "mango\u200bpapaya": ["mango", "papaya"],
    "\uff27\uff30\uff35 \ufb01ord cre\u0300me": ["gpu", "fiord", "crème", "creme"],
    "Acme™ sells H₂O¹.": ["acme", "h2o"],
    "كتـــاب ٤٢": ["كِتَاب", "42", "کتاب"],
    "کتاب\u200cها خوب": ["كِتَاب", "کتاب"],
    "في المدرسة": ["مدرسة", "مدرسه"],
    "علی": ["علي"],
    "خانه\u200cها": ["خانه", "خانهها"],
    "葛\U000e0100城で会う": ["葛城"],
    "집에 Kotlin을 쓴다": ["집", "kotlin"],
    "моло\u0301ко": ["молоко"],
    "мой": ["МОЙ"],
    "мои": ["мои"],
    "काम": ["काम"],
    "कम": ["कम"],
    "กิน": ["กิน"],
    "กัน": ["กัน"],
    "ガス": ["\uff76\uff9e\uff7d"],
    "カス": ["カス"],
    "We chose C.": ["C", "c"],
    "We chose C++17.": ["C++", "c++"],
    "We chose C#, C#'s fine.": ["C#"],
    "We chose F#.": ["F#"],
    "We chose .NET today. It runs.": [".NET", ".net"],
    "The net tore.": ["net"],
    "Node.js crashed.": ["Node.js", "node", "js"],
    "A node crashed.": ["node"],
    "We chose **A*** today.": ["A*", "a*"],
    "We chose *plan A* today.": ["plan A"],
    "Python 3.11 is out.": ["3.11"],
    "Get v3.11.7 today.": ["3.11", "v3.11.7"],
    "Room 311.": ["311"],
    "It was \u22125 outside.": ["-5"],
    "Take 5.": ["5"],
    "It costs $5.": ["$5", "5"],
    "It rose 5 %.": ["5%", "5"],
    "It costs 1,200€.": ["€1200", "1200"],
    "The rate is 1e-4.": ["1e-4"],
    "The rate is 1e-3.": ["1e-3"],
    "Push with `--force`.": ["--force", "force"],
    "Use force.": ["force"],
    "Call torch.nn.Linear, load_weights and getUser.": ["torch.nn", "linear", "weights", "user"],
    "Generate with the model.": ["model.generate"],
    "Will lives in Oslo.": ["Will", "Who is Will?", "Where does Will live?", "where is will"],
    "I met Will's aunt.": ["Will", "Who is Will?", "Where does Will live?", "where is will"],
    "It will rain. Will you come? We are willing.": ["Will it rain?", "when will it rain"],
    "It is in May.": ["May", "what happened in may?"],
    "May I? You may tell us who did it.": [],
    "She left the US.": ["US", "U.S.", "what about the us?"],
    "IT replaced my laptop.": ["IT", "What did IT say?"],
    "WHO issued a warning.": ["WHO", "What did the WHO say?"],
    "WHO DID IT TO US?": [],
    "Really, DON'T.": ["dont", "don't"],
    "I dont care, youre late.": ["dont", "don't", "you're"],
    "Set x != y": ["!="],
    "Set x==y, =====> z": ["=="],
    "Set x === y && p->q ≤ r": ["===", "&&", "->", "≤"],
    "I love 🍕 and 👍🏽 in 🇫🇷❤\ufe0f": ["🍕", "👍", "🇫🇷", "❤"],
    "Go 🇫🇮": ["🇫🇮"],
    "Type A- or AB-.": ["A-", "ab-"],
    "Type A helps, as does an A-list.": ["plan A"],
    "The Wi\u2011Fi and e-mail died of COVID-19.": ["wifi", "Wi-Fi", "email", "covid19", "covid"],
    "No wifi or email, but covid19.": ["wifi", "Wi-Fi", "email", "covid19", "covid"],
    "Not covid20.": ["covid"],
    "I ran 10km on the 7th.": ["km", "10km", "10", "7"],
    r'[tool call: open({"path": "D:\\temp\\notes"})]': ["temp", "notes"],
    "Don sang.": ["Don"],
    "Try to_dict.": ["to_dict"],
    "我在US和IT部门": ["US", "U.S.", "what about the us?", "IT", "What did IT say?"],
    "To be, or not to be.": ["to be or not to be", "To Be Or Not To Be"],
    "It is not to be.": [],
}


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    folder = tmp_path_factory.mktemp("words")
    turns = [turn for n, text in enumerate(FOUND_BY) for turn in dialogue(f"c{n}", text)]
    with manifold.open(folder / "store") as store:
        store.ingest(write_transcript(folder / "t.jsonl", turns))
        yield store


def test_a_query_finds_its_texts_and_no_others(said):
    expected = {
        query: {text for text, queries in FOUND_BY.items() if query in queries}
        for queries in FOUND_BY.values()
        for query in queries
    }
    found = {query: {hit.turn.text for hit in said.search_text(query, 50)} for query in expected}
    assert {query: texts for query, texts in found.items() if texts != expected[query]} == {}


@pytest.mark.parametrize("query", ["hotel", "C++", ".NET", "A*", "-5", "--force", "May", "WHO"])
def test_the_matching_sentence_is_shown_and_has_its_kind(said, query):
    (hit,) = said.search_text(query)
    (sentence,) = hit.propositions
    assert [h.turn for h in said.search_text(query, kind=sentence.kind)] == [hit.turn]


def test_a_lower_case_word_finds_every_use_and_the_name_first(said):
    found = [hit.turn.text for hit in said.search_text("may")]
    assert found == ["It is in May.", "May I? You may tell us who did it."]


def test_a_phrase_keeps_to_the_kind(said):
    (hit,) = said.search_text("will you", kind="obligation") + said.search_text(
        "will you", kind="unresolved_question"
    )
    assert [p.text for p in hit.propositions] == ["Will you come?"]


def test_exported_keys_import_as_themselves(said, tmp_path):
    before = said.propositions()
    turns = [turn for n, text in enumerate(FOUND_BY) for turn in dialogue(f"c{n}", text)]
    with manifold.open(tmp_path / "store") as store:
        store.ingest(write_transcript(tmp_path / "t.jsonl", turns))
        store.import_propositions("\n".join(p.model_dump_json() for p in before).encode())
        assert store.propositions() == before


def test_a_speaker_is_found_without_accents_unless_they_tell_two_apart(local, inbox):
    speakers = ["Zoë", "José", "Jose", "Will"]
    turns = [{"conversation": name, "speaker": name, "text": "I like tea."} for name in speakers]
    local.ingest(write_transcript(inbox / "t.jsonl", turns))
    for typed, speaker in [("zoe", "Zoë"), ("JOSE\u0301", "José"), ("jose", "Jose")]:
        assert [hit.turn.speaker for hit in local.search_text("tea", speaker=typed)] == [speaker]
    assert local.search_text("What does Will like?")[0].turn.speaker == "Will"


@pytest.mark.parametrize("attend", [False, True])
def test_recall_and_attention_read_words_alike(local, inbox, attend):
    sentences = ["Will uses C++ at l'hôtel.", "It will be in C."]
    write_deposit(inbox, "c1")
    write_transcript(inbox / "t.jsonl", dialogue("c", "Tell me.", " ".join(sentences)))
    (state,) = local.ingest(inbox).added
    for query, sentence in [("Will", 0), ("C++", 0), ("hotel", 0), ("C", 1)]:
        (offer,) = local.recall(query, within=state, attend=attend)
        assert [p.text for p in offer.evidence.propositions] == [sentences[sentence]]


def test_an_index_of_an_older_recipe_is_made_again(local, inbox):
    local.ingest(write_transcript(inbox / "t.jsonl", dialogue("c", "L'hôtel est fermé.")))
    mine = {"conversation": "c", "position": 1, "text": "L'hôtel", "kind": "concept"}
    local.import_propositions(json.dumps(mine).encode())
    (old,) = local.storage.text_index.propositions({1: "L'hôtel"})[1]
    with local.storage.write():
        local.storage.text_index.put(
            1, [old.model_copy(update={"keys": ["l'hôtel"]})], "l'hotel", 1
        )
        local.storage.db.run("UPDATE text_index SET recipe = 'rules 2, keys 1, terms 1'")
    assert len(local.search_text("hotel", kind="concept")) == 1


def test_erasure_leaves_no_term(local, inbox):
    write_deposit(inbox, "c1")
    text = "Whichever, whomever: l'axolotl --axolotl-x Axolotl.js"
    write_transcript(inbox / "t.jsonl", dialogue("c", "Tell me.", text))
    (state,) = local.ingest(inbox).added
    assert local.search_text("whichever") and local.search_text("axolotl")
    local.erase(state)
    stored = b"".join(path.read_bytes() for path in local.path.glob("catalog.sqlite*"))
    assert b"xolotl" not in stored and b"hichever" not in stored


PIECES = [*"aZ5é汉 _-.,:'\"+#*$%€\n\u200b\u200c\u0301\u00b2\ufdfa", "will", "US", "'s", "e-", "--"]
PIECES += [*"=!<🍕ك", "dont", "km"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join))
def test_any_text_holds_the_terms_of_itself_as_a_query(text):
    indexed = set(terms.index_entry(text, [])[0].split(" "))
    query = query_terms.parse(text, indexed.__contains__)
    assert (query.phrase or {*query.words}) <= indexed
    # FTS5 would split a term at any other ASCII character.
    assert all(c.isalnum() or c in "._'" for term in indexed for c in term if c.isascii())
