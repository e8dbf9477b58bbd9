"""Recording and recall do only the work that concerns the exchange at hand."""

import pytest

import manifold
from manifold import operations
from manifold.lineage import edge_sync
from manifold.recall.memories import Memories
from manifold.schemas.exchanges import MemoryQuery, Recording
from tests.health.test_erase_everywhere import deposit
from tests.runs.test_history import exchange, parents, send

FACT = "My ferret is named Gizmo."


def store_deposit(store, given):
    store.backend.record_exchanges(Recording(), [deposit(given)])


def test_a_new_state_is_not_tried_on_branches_that_wait_for_others(local, monkeypatch):
    for number in range(5):
        send(local, [f"u:Branch {number}."], "Yes.", parent=f"lost-{number}", captured=False)
    tried, target = [], edge_sync._branch_target
    monkeypatch.setattr(edge_sync, "_branch_target", lambda *a: tried.append(a[1]) or target(*a))
    send(local, ["u:Hello."], "Hi.", parent="lost-too")
    local.add([1.0] * 8, "org/m", 3)
    assert set(tried) == {"lost-too"}


@pytest.mark.parametrize("scope", [None, "ana"])
@pytest.mark.parametrize("form", ["{request}", "{request}-0123abcd", "{request}@3", "{prefix}"])
def test_a_branch_finds_a_late_parent_by_any_ref(local, tmp_path, form, scope):
    given = exchange(["u:Hello."], "Hi.", scope=scope)
    with manifold.open(tmp_path / "other") as other:
        store_deposit(other, given)
        root = other.get(given.request_id)
    ref = form.format(request=given.request_id, prefix=root.id[:10].upper())
    child = send(local, ["u:And?"], "No.", parent=ref, scope=scope)
    assert child.ancestry == "broken"
    store_deposit(local, given)
    # A scope's branch may not see the State until its exchange shows whose it is.
    assert (root.id in parents(local, child)) == (scope is None)
    local.backend.record_exchanges(Recording(exchanges=[given]), [])
    assert parents(local, child) == {root.id}


def test_a_branch_finds_a_parent_that_is_moved_into_its_scope(local):
    root = send(local, ["u:Hello."], "Hi.")
    child = send(local, ["u:And?"], "No.", parent=root.id, scope="ana")
    assert child.ancestry == "broken"
    local.set_scope(root.conversation, "ana")
    assert local.get(child).ancestry == "recorded"


def test_passages_are_looked_up_again_without_a_search_and_only_in_their_scope(local, monkeypatch):
    told = send(local, [f"u:Busy morning. {FACT}"], "Noted.", scope="ana")
    messages = [{"speaker": "user", "text": "What is my ferret's name?"}]

    def find(scope, spans=None):
        query = MemoryQuery(model="org/m", messages=messages, scope=scope, spans=spans)
        return local.backend.call(operations.find_passages, query).passages

    (found,) = find("ana")
    spans = [(found.key, found.start, found.end)]
    monkeypatch.delattr(Memories, "find")
    assert (found.text, find("ana", spans)) == (FACT, [found])
    assert find("bo", spans) == find(None, spans) == find("ana", [(found.key, 0, 999)]) == []
    local.erase(told)
    assert find("ana", spans) == []
