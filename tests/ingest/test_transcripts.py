import itertools
import json
import random

import pytest

import manifold
from tests.support import chat, requests, write_aliases, write_deposit, write_transcript


@pytest.fixture
def ingest(store, inbox):
    """Ingest deposits for some requests and a transcript, and require that nothing is refused."""

    def run(deposits=(), turns=None, **options):
        paths = [write_deposit(inbox, request, **options) for request in deposits]
        paths += [write_transcript(inbox / "t.jsonl", turns)] if turns else []
        report = store.ingest(paths)
        assert report.failed == []
        return report

    return run


def ancestries(store, *refs):
    return [store.get(ref).ancestry for ref in refs]


def ancestors(store, ref):
    return requests(store.lineage.ancestors(ref).states)


def test_edges_show_layer_by_layer_and_go_on_where_the_layers_change(store, ingest):
    ingest("ac", chat("c", *"abc"), layers=(1, 2))
    with pytest.raises(manifold.NoAncestry, match="b has no State of this model"):
        store.lineage.ancestors("c@1")
    ingest("b", layers=(2,))
    assert ancestors(store, "c@2") == ancestors(store, "c@1") == ["b", "a"]
    assert ancestries(store, "a@1", "c@1") == ["root", "recorded"]
    below = store.lineage.descendants("a@1")
    assert (below.states, below.complete) == ([], False)


@pytest.mark.parametrize("seed", range(6))
def test_a_change_of_layers_gives_the_same_edges_in_any_order(local, inbox, seed):
    files = [
        write_deposit(inbox, request, layers=(layer,), file_name=f"{request}{layer}.safetensors")
        for request, layer in [("a", 1), ("a", 2), ("b", 0), ("b", 1), ("c", 5)]
    ]
    files.append(write_transcript(inbox / "t.jsonl", chat("c", *"abc")))
    random.Random(seed).shuffle(files)
    for path in files:
        local.ingest(path)
    pairs = [("a@2", "b@0"), ("a@1", "b@1"), ("b@1", "c@5")]
    edges = {(local.get(parent).id, local.get(child).id, "turn") for parent, child in pairs}
    assert set(local.lineage.graph().edges(data="kind")) == edges
    assert local.get("c@5").ancestry == "recorded"
    assert local.lineage.descendants("a@1").complete


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_any_order_of_arrival_gives_the_same_store(local, inbox, order):
    a, b, c = (write_deposit(inbox, request) for request in "abc")
    turns = chat("trunk", "a", "b") + chat("branch", "c", parent="Fork")
    names = write_aliases(inbox / "names.json", {"Fork": a})
    parts = [a, [b, c], names, write_transcript(inbox / "t.jsonl", turns)]
    for part in order:
        assert local.ingest(parts[part]).failed == []
        assert requests(s for s in local.states() if s.ancestry == "root") in ([], ["a"])
    assert ancestors(local, "b") == ancestors(local, "c") == ["a"]


def test_a_branch_is_resolved_once(store, ingest):
    ingest("ab", layers=(1, 2))
    store.name("a", "Fork")
    ingest("c", chat("one", "a", "b") + chat("two", "c", parent="Fork"), layers=(1, 2))
    store.name("a", None), store.name("b", "Fork")
    ingest("d", chat("two", "c", "d", parent="Fork"), layers=(1, 2))
    assert ancestors(store, "d@1") == ancestors(store, "d@2") == ["c", "a"]


def test_a_branch_from_a_state_without_a_request(store, ingest):
    ingest("a", chat("c", "a", parent="Seed"))
    assert ancestries(store, "a") == ["broken"]
    seed = store.add([1.0] * 8, model="org/m", layer=3, name="Seed")
    assert store.lineage.ancestors("a").states == [seed]


def test_a_reply_of_several_passes(store, ingest):
    ingest("abcd", chat("c", "a", ["b", "c"], "d"))
    assert sorted(ancestors(store, "d")[:2]) == ["b", "c"]
    assert ancestors(store, "c") == ["a"]


def test_a_reply_without_a_request_id_is_a_gap_until_it_gets_one(store, ingest):
    ingest("ab", chat("c", None, "b"))
    with pytest.raises(manifold.NoAncestry, match="c#2 is a reply with no request id"):
        store.lineage.ancestors("b")
    ingest(turns=chat("c", "a", "b"))
    assert ancestors(store, "b") == ["a"]


def test_a_completion_id_that_fits_two_requests_is_not_guessed(store, ingest):
    ingest(["0_chatcmpl-a", "b"], chat("c", "chatcmpl-a", "b"))
    assert ancestries(store, "b") == ["recorded"]
    ingest(["1_chatcmpl-a"])
    assert ancestries(store, "0_chatcmpl-a-0123abcd", "b") == ["unknown", "broken"]


def test_the_full_request_id_settles_an_ambiguous_one(store, ingest):
    ingest(["0_chatcmpl-a", "1_chatcmpl-a", "b", "c"], chat("c", "chatcmpl-a", "b"))
    ingest(turns=chat("c", "1_chatcmpl-a-0123abcd", ["b", "c"]))
    ingest(turns=chat("c", "chatcmpl-a", "b"))
    assert ancestors(store, "b") == ancestors(store, "c") == ["1_chatcmpl-a"]


def test_a_mistyped_transcript_can_be_forgotten_and_read_again(store, ingest):
    ingest("ab", chat("c", "typo", "b"))
    assert store.forget("c") == 4
    assert (ancestries(store, "b"), store.get("b").conversation) == (["unknown"], None)
    ingest(turns=chat("c", "a", "b"))
    assert ancestors(store, "b") == ["a"]
    with pytest.raises(manifold.NotFound):
        store.forget("d")


@pytest.mark.parametrize(
    ("speakers", "ancestry"),
    [("user claude user assistant", "broken"), ("system Ana Bo Gemma", "root")],
)
def test_a_turn_that_may_be_a_reply_rules_out_a_root(store, ingest, speakers, ancestry):
    turns = [{"conversation": "c", "speaker": who, "text": "Hi."} for who in speakers.split()]
    turns[-1]["request_id"] = "a"
    ingest("a", turns)
    assert ancestries(store, "a") == [ancestry]


def test_unknown_fields_and_waiting_parents_are_reported(ingest):
    report = ingest(turns=chat("c", "a", parent_id="x") + chat("d", "b", parent="Nobody"))
    assert [notice.code for notice in report.skipped] == ["unknown_field", "waiting"]
    assert "'parent_id'" in report.skipped[0].reason


def test_no_state_takes_the_place_of_a_removed_parent(store, ingest):
    ingest("abc")
    store.remove(store.name("a", "Fork"))
    ingest(turns=chat("branch", "b", parent="Fork"))
    store.name("c", "Fork")
    with pytest.raises(manifold.NoAncestry, match="was removed"):
        store.lineage.ancestors("b")


def test_a_transcript_cannot_close_a_cycle(store, ingest):
    ingest("ab")
    store.lineage.link("b", "a")
    ingest(turns=chat("c", "a", "b"))
    with pytest.raises(manifold.NoAncestry, match="would close a cycle"):
        store.lineage.ancestors("b")
    store.lineage.unlink("b", "a")
    assert ancestries(store, "a", "b") == ["root", "recorded"]


def test_a_cut_gap_stays_cut_when_its_state_arrives(store, ingest):
    ingest("b", chat("c", "a", "b"))
    assert store.lineage.unlink("a", "b").ancestry == "unknown"
    ingest("a")
    assert ancestries(store, "b") == ["unknown"]


def test_a_grown_file_adds_only_its_new_turns(store, ingest):
    assert ingest("ab", chat("c", "a")).turns == 2
    assert ingest(turns=chat("c", "a", "b")).turns == 2
    assert ingest(turns=chat("c", "a")).turns == 0
    assert ancestors(store, "b") == ["a"]


def test_a_file_that_disagrees_is_a_conflict_and_stores_nothing(store, ingest, inbox):
    ingest("abx", chat("c", "a"))
    path = write_transcript(inbox / "other.jsonl", chat("fresh", "x") + chat("c", "b"))
    (refusal,) = store.ingest(path).failed
    assert refusal.code == "conflict"
    assert "Line 4" in refusal.reason and "--conversation-prefix" in refusal.reason
    assert store.get("x").conversation is None
    assert store.ingest(path, conversation_prefix="day2/").turns == 4
    assert (store.get("b").conversation, store.get("b").ancestry) == ("day2/c", "root")


TURNS = chat("café", "a", "b", text="Line\u2028separator, 你好")
CLEAN = "".join(json.dumps(turn, ensure_ascii=False) + "\n" for turn in TURNS)
ALIASES = '{\n "aliases": {\n  "Café": "b-0123abcd.safetensors"\n }\n}\n'
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "role and content": lambda text: (
        text.replace('"speaker"', '"role"').replace('"text"', '"content"').encode()
    ),
    "indented array": lambda text: (
        json.dumps(TURNS, indent=1) if text is CLEAN else text
    ).encode(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_however_it_was_saved_it_reads_like_a_clean_file(local, inbox, tmp_path, save):
    write_deposit(inbox, "a"), write_deposit(inbox, "b")
    (inbox / "t.jsonl").write_bytes(save(CLEAN)), (inbox / "n.json").write_bytes(save(ALIASES))
    assert local.ingest(inbox).turns == 4
    assert ancestors(local, "café") == ["a"]
    # Any difference in a stored turn would make the clean file a conflict.
    clean = local.ingest(write_transcript(tmp_path / "clean.jsonl", TURNS))
    assert (clean.turns, clean.failed) == (0, [])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_an_encoding_that_would_be_a_guess_is_refused_with_the_cure(store, inbox, encoding):
    (inbox / "t.jsonl").write_text(CLEAN, encoding=encoding)
    (inbox / "n.json").write_text(ALIASES, encoding=encoding)
    report = store.ingest(inbox)
    assert (report.turns, report.skipped, len(report.failed)) == (0, [], 2)
    assert all(notice.reason.endswith("Save the file as UTF-8.") for notice in report.failed)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"conversation": "c", "speaker": ', "not valid JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[1]", "JSON object"),
        (b'{"conversation": "c", "speaker": "u"}', "no 'text'"),
        (b'{"conversation": "c", "speaker": "u", "text": 5}', "must be text"),
        (b'{"conversation": "c", "speaker": "u", "text": "\\ud83d"}', "broken character"),
        (b'{"conversation": "c", "speaker": "u", "text": "caf\xe9"}', "Save the file as UTF-8"),
        (b'{"conversation": "c", "speaker": "u", "text": "", "token_ids": [-100]}', "-100"),
        (b'{"conversation": "caf\xc3\xa9", "role": "a", "text": "", "request_id": "a"}', "repeats"),
    ],
    ids=range(9),
)
def test_a_malformed_line_is_reported_by_file_and_line(store, inbox, line, words):
    lines = CLEAN.encode().split(b"\n")
    (inbox / "t.jsonl").write_bytes(b"\n".join([*lines[:2], b"", line, *lines[2:]]))
    report = store.ingest(inbox)
    (refusal,) = report.failed
    assert (refusal.path, report.turns) == (str(inbox / "t.jsonl"), 0)
    assert refusal.reason.startswith("Line 4") and words in refusal.reason


def test_a_broken_alias_file_is_reported_by_line(store, inbox):
    (inbox / "n.json").write_text(ALIASES.replace('tensors"', 'tensors",'), encoding="utf-8")
    assert store.ingest(inbox).failed[0].reason.startswith(("Line 3 ", "Line 4 "))


def test_null_content_and_a_data_frames_numbers(ingest):
    turn = {"conversation": 7.0, "role": "assistant", "content": None, "token_ids": [330.0]}
    assert ingest(turns=[turn]).turns == 1
    clean = {"conversation": "7", "speaker": "assistant", "text": "", "token_ids": [330]}
    assert ingest(turns=[clean]).turns == 0


def test_a_line_still_being_written_holds_back_only_itself(store, inbox):
    (inbox / "t.jsonl").write_text(CLEAN[:-20], encoding="utf-8")
    report = store.ingest(inbox)
    assert (report.turns, report.failed[0].reason[:6]) == (3, "Line 4")
    (inbox / "t.jsonl").write_text(CLEAN, encoding="utf-8")
    assert store.ingest(inbox).turns == 1
