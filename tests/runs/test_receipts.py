"""Receipts that an engine elsewhere reports."""

import itertools

import pytest

import manifold
from manifold import Conflict, Incompatible, InvalidInput, Unverified
from tests.support import chat, ids, write_deposit, write_transcript

REPORT = {"model": "org/m", "engine": "rack 2", "alpha": 0.5, "request_ids": ["kid"], "counted": 1}


@pytest.fixture
def source(store, inbox):
    store.ingest(write_deposit(inbox, "source"))
    return store.lineage.declare_root("source")


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_receipt_deposit_and_transcript_may_come_in_any_order(local, inbox, order):
    local.ingest(write_deposit(inbox, "source"))
    source = local.lineage.declare_root("source")
    steps = [
        lambda: local.report_mount(source, **REPORT),
        lambda: local.ingest(write_deposit(inbox, "kid", layers=(1, 3))),
        lambda: local.ingest(write_transcript(inbox / "t.jsonl", chat("talk", "kid"))),
    ]
    for step in order:
        steps[step]()
    [receipt] = local.receipts()
    walk = local.lineage.descendants(source)
    assert (receipt.reported, receipt.verified, len(receipt.children)) == (True, True, 2)
    assert sorted(ids(walk.states)) == sorted(receipt.children)
    assert {(e.kind, s.ancestry) for e in walk.edges for s in walk.states} == {
        ("mount", "recorded")
    }


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"counted": 0}, "0 of 1 .* CUDA graphs"),
        ({"counted": 9, "expected": 10, "positions": "all"}, "9 of 10"),
        ({"counted": None}, "gave no count"),
        ({"counted": 2}, "another client"),
        ({"counted": 0, "request_ids": []}, "No request"),
        ({"doubt": "It restarted."}, "It restarted"),
    ],
)
def test_an_unproved_mount_is_kept_and_makes_no_edge_and_no_root(
    store, source, inbox, change, reason
):
    write_deposit(inbox, "kid")
    write_transcript(inbox / "t.jsonl", chat("talk", "kid"))
    store.ingest(inbox)
    with pytest.raises(Unverified, match=reason):
        store.report_mount(source, **REPORT | change)
    [receipt] = store.receipts(source)
    assert not receipt.verified and store.lineage.descendants(source).states == []
    assert store.get("kid").ancestry == ("unknown" if receipt.request_ids else "root")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": "org/other"}, Incompatible, "engine runs org/other"),
        ({"expected": 0, "counted": 0}, InvalidInput, "make 1 applications, not 0"),
        ({"positions": "all"}, InvalidInput, "needs `expected`"),
        ({"verified": True}, TypeError, "verified"),
        ({"counted": True}, InvalidInput, "count"),
    ],
)
def test_a_report_that_cannot_be_true_is_refused(store, source, change, error, message):
    with pytest.raises(error, match=message):
        store.report_mount(source, **REPORT | change)
    assert store.receipts() == []


def test_a_retry_is_safe_and_an_id_is_not_reused(store, source):
    first = store.report_mount(source, id="run-1", **REPORT)
    assert store.report_mount(source, id="run-1", **REPORT) == first
    with pytest.raises(Conflict, match="run-1"):
        store.report_mount(source, id="run-1", **REPORT | {"alpha": 2})
    assert store.receipts() == [first]


def test_a_reused_completion_id_gets_no_edge(store, source, inbox):
    store.ingest(write_deposit(inbox, "kid"))
    store.report_mount(source, **REPORT)
    store.ingest(write_deposit(inbox, "kid", file_name="b.safetensors", request_id="kid-ffffffff"))
    assert store.lineage.descendants(source).states == store.receipts()[0].children == []


def test_a_cut_stays_cut_and_a_receipt_outlives_its_source(store, source, inbox):
    store.ingest(write_deposit(inbox, "kid", layers=(1, 3)))
    store.report_mount(source, **REPORT)
    store.lineage.unlink(source, "kid@1")
    store.report_mount(source, **REPORT)
    assert ids(store.lineage.descendants(source).states) == [store.get("kid@3").id]

    store.remove(source)
    assert store.get("kid@3").ancestry == "broken"
    assert len(store.receipts(source.id)) == 2
    with pytest.raises(manifold.NotFound):
        store.receipts("nothing")


def test_an_unverified_mount_shows_on_the_state_and_in_its_plan(local, inbox, cli):
    for request in ("source", "kid"):
        local.ingest(write_deposit(inbox, request))
    local.lineage.link(local.lineage.declare_root("source"), "kid")
    with pytest.raises(Unverified):
        local.report_mount("source", **REPORT | {"counted": 0})
    assert "UNVERIFIED (0 of 1, reported)" in cli("show", "kid")
    assert "UNVERIFIED (0 of 1, reported)" in cli("receipts")
    assert "ran under" not in cli("show", "source")
    kid = local.get("kid")
    offers = local.recall(vector=kid.tensor[0], layer=kid.layer)
    warned = {o.state.id: "unverified mount" in " ".join(o.mount.warnings) for o in offers}
    assert warned == {kid.id: True, local.get("source").id: False}
