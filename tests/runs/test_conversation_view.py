"""A page of a conversation, with what is recorded of each turn."""

import pytest

from manifold import limits, operations
from manifold.errors import NotFound
from tests.support import dialogue, ids, write_deposit, write_transcript


def view(store, *arguments, **options):
    return store.backend.call(operations.view_conversation, *arguments, **options)


def test_each_turn_has_its_own_states_and_branches(local, inbox):
    count = limits.BRANCHES_SHOWN + 2
    turns = dialogue("a", "One?", "One.", "Two?", "Two.", scope="ana")
    for n in range(count):
        turns += dialogue(f"b{n}-", f"Other\n {n}?", "Yes.", parent="a1", scope="ana")
    write_transcript(inbox / "t.jsonl", turns)
    write_deposit(inbox, "a1", layers=(3, 7))
    local.ingest(inbox)

    page = view(local, "a", start=2, limit=2)
    reply, prompt = page.turns
    assert (reply.turn.text, prompt.turn.text, page.origin) == ("One.", "Two?", None)
    assert ids(reply.states) == ids([local.get("a1@7"), local.get("a1@3")])
    assert view(local, "a").turns[0].states == prompt.states == prompt.branches == []
    assert reply.branch_count == count
    assert [each.opening for each in reply.branches] == [
        f"Other {n}?" for n in reversed(range(2, count))
    ]
    assert view(local, "b0-").origin.turn == reply.turn
    assert view(local, "a", start=5).turns == []
    for scope in ("ben", ""):
        with pytest.raises(NotFound, match="no conversation 'a'"):
            view(local, "a", scope)


def test_a_list_counts_scopes_and_keeps_no_erased_opening(local, inbox):
    turns = [{"conversation": "a", "speaker": "system", "text": "Be brief.", "scope": "ana"}]
    turns += dialogue("a", "My PIN is 4711.", "Noted.")
    turns += dialogue("b", "Hi.", scope="ben") + dialogue("c", "Ho.", scope="ben")
    local.ingest(write_transcript(inbox / "t.jsonl", turns + dialogue("d", "Hey.")))
    listed = local.backend.call(operations.list_scopes, 1)
    assert [(each.scope, each.conversations) for each in listed.scopes] == [("ben", 2)]
    assert (listed.total, listed.unscoped, listed.conversations) == (2, 1, 4)

    assert [(c.opening, c.erased) for c in local.conversations("ana")] == [("My PIN is 4711.", 0)]
    local.erase_conversation("a")
    assert [(c.opening, c.erased) for c in local.conversations("ana")] == [(None, 3)]
    assert [each.erased for each in view(local, "a").turns] == [True] * 3
