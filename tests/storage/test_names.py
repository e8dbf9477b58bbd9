import pytest

import manifold
from tests.support import ids, write_aliases, write_deposit


def add(store, name=None, **options):
    return store.add([1, 2], model="m", layer=0, name=name, **options)


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("Manifold Ghost", "  manifold__-GHOST "),
        ("Café", "CAFE\u0301"),
        ("Straße", "STRASSE"),
        ("run-5", "run 5"),
        ("alpha -0.5", "Alpha_\u22120.5"),
        ("幽霊 50% #1?", "幽霊 50% #1?"),
        ("neighbors", "Neighbors"),
        ("a+b=c&d", "a+b=c&d"),
    ],
)
def test_spellings_of_one_name(store, name, typed):
    state = add(store, name)
    assert store.get(typed) == state
    assert str(state) == f"{name} ({state.id[:8]})"
    with pytest.raises(manifold.Conflict):
        add(store, typed)


def test_a_minus_sign_is_kept(store):
    negative, positive = add(store, "alpha -0.5"), add(store, "alpha 0.5")
    assert (store.get("alpha -0.5"), store.get("alpha_0.5")) == (negative, positive)


@pytest.mark.parametrize(
    "name", ["", " - ", "a/b", "a@3", "a\nb", "a\x1b[0m", "DEADbeef", "x" * 201, "\ud800", "job-7"]
)
def test_what_cannot_be_a_name(store, inbox, name):
    store.ingest(write_deposit(inbox, "job-7"))
    with pytest.raises(manifold.InvalidInput):
        store.name("job-7", name)


def test_sql_in_a_name_is_only_text(store):
    other, odd = add(store, "other"), add(store, "x' OR '1'='1")
    assert store.get("x' OR '1'='1") == odd
    store.remove("x' OR '1'='1")
    assert store.states() == [other]
    assert other.tensor.tolist() == [[1, 2]]


def test_a_name_never_moves_unasked(store):
    first, second = add(store, "one"), add(store)
    with pytest.raises(manifold.Conflict, match=first.id[:8]):
        store.name(second, "ONE")
    assert store.name(first, "One").name == "One"
    assert store.name(first, None).name is None
    assert store.name(second, "one").id == store.get("one").id == second.id
    assert ids(store.states(named_only=True)) == [second.id]


def test_a_typo_gets_suggestions(store):
    add(store, "Manifold Ghost")
    with pytest.raises(manifold.NotFound, match="Did you mean 'Manifold Ghost'") as refusal:
        store.get("manifld gost")
    assert refusal.value.candidates == ["Manifold Ghost"]


def test_an_id_prefix_needs_eight_digits(store):
    state = add(store)
    assert store.get(state.id[:8].upper()) == state
    for ref in (state.id[:7], "..", "%", "a/b"):
        with pytest.raises(manifold.NotFound, match="No State is called"):
            store.get(ref)


def test_request_refs_and_layers(store, inbox):
    store.ingest(write_deposit(inbox, "chatcmpl-a", layers=(2, 31, 59)))
    store.name("chatcmpl-a@2", "shallow")
    refs = ["chatcmpl-a", "chatcmpl-a-0123abcd", "chatcmpl-a@31", "shallow", "shallow@59"]
    assert [store.get(ref).layer for ref in refs] == [59, 59, 31, 2, 59]
    with pytest.raises(manifold.NotFound, match="It has: 2, 31, 59"):
        store.get("shallow@7")


@pytest.mark.parametrize("request_id", ["cmpl-x-0", "1_cmpl-x-0"])
def test_a_completion_id_finds_what_the_engine_made_of_it(store, inbox, request_id):
    (added,) = store.ingest(write_deposit(inbox, request_id)).added
    assert store.get("cmpl-x").id == added


def test_a_request_does_not_slide_to_another_layer_after_a_removal(store, inbox):
    path = write_deposit(inbox, "a", layers=(1, 2))
    store.ingest(path)
    store.remove("a\n")
    for ref in ("a", "a@2"):
        with pytest.raises(manifold.NotFound, match="was removed"):
            store.remove(ref)
    assert store.ingest(write_aliases(inbox / "n.json", {"Ghost": path})).named == []
    assert store.get("a@1").name is None


def test_a_request_id_may_hold_what_a_name_may_not(store, inbox):
    (added,) = store.ingest(write_deposit(inbox, "team/a@1", file_name="a.safetensors")).added
    assert store.get("team/a@1").id == store.get("team/a@1@3").id == added


def test_an_ambiguous_ref_lists_the_candidates(store, inbox):
    write_deposit(inbox, "0_chatcmpl-a"), write_deposit(inbox, "1_chatcmpl-a")
    added = store.ingest(inbox).added
    for ref in ("chatcmpl-a", "chatcmpl-a@3"):
        with pytest.raises(manifold.Conflict) as refusal:
            store.get(ref)
        assert sorted(refusal.value.candidates) == sorted(added)


def test_a_removed_state_says_so(store):
    state = add(store, "gone")
    store.remove(state)
    for ref in ("gone", state.id[:8]):
        with pytest.raises(manifold.NotFound, match="was removed"):
            store.get(ref)
    assert add(store, "gone").name == "gone"


def test_pages_cover_everything_once(store):
    added = store.add_many([[n, 1] for n in range(5)], model="m", layer=0)
    store.add([1], model="other", layer=0)
    first = store.page("m", limit=3)
    second = store.page("m", after=first.next, limit=3)
    assert (ids(first.states + second.states), first.total, second.next) == (added, 5, None)
