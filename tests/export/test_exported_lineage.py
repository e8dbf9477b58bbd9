"""Names and lineage on their way from one store to another, in sigcap files."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import manifold
from manifold.codecs import safetensors
from tests.runs.test_receipts import REPORT
from tests.support import BF16, chat, write_deposit, write_transcript

ROWS = np.random.default_rng(0).normal(size=(6, 8)).astype("float32")


@pytest.fixture
def home(tmp_path):
    with manifold.open(tmp_path / "home") as store:
        yield store


@pytest.fixture
def send(home, tmp_path):
    """Export one State of `home` as it is now, to a file of its own."""
    numbers = itertools.count()
    return lambda ref: home.export(ref, tmp_path / f"{next(numbers)}.safetensors").path


def add(store, name, *parents, model="org/m"):
    return store.add(ROWS[0], model=model, layer=3, name=name, parents=parents, origin=name)


def states_and_edges(store):
    states = {s.id: (s.name, s.ancestry, s.session, s.request_id, s.hash) for s in store.states()}
    return states, sorted(store.lineage.graph().edges(data="kind"))


def codes(notices):
    return sorted(notice.code for notice in notices)


def add_family(store, inbox):
    for request in "ab":
        write_deposit(inbox, request)
    write_transcript(inbox / "t.jsonl", chat("talk", "a", "b"))
    store.ingest(inbox)
    store.name("b", "Ghöst")
    store.lineage.declare_root(store.add(ROWS[1], model="org/m", layer=3, name="Eve", session="s"))
    store.derive.sum({"Ghöst": 1, "Eve": 2}, name="Sum")


def test_any_order_of_files_restores_everything(home, inbox, send, tmp_path):
    add_family(home, inbox)
    paths = [send(state) for state in home.states()]
    for number, order in enumerate([(0, 1, 2, 3), (3, 2, 1, 0), (1, 3, 0, 2)]):
        with manifold.open(tmp_path / f"away{number}") as away:
            for place in order:
                assert away.ingest(paths[place]).failed == []
            assert states_and_edges(away) == states_and_edges(home)
            assert (away.get("a").ancestry, away.get("Sum").ancestry) == ("root", "recorded")


def test_a_folder_goes_out_and_in_over_http_too(home, inbox, store, tmp_path):
    add_family(home, inbox)
    for layer, site, dtype in [(-1, "residual", BF16), (3, "final_norm", "f8")]:
        home.add(ROWS.astype(dtype), model="org/m", layer=layer, site=site, parents="Eve")
    assert "2 States from the embedding" in home.export("model/*", tmp_path / "out").warnings[0]
    rehearsed = store.ingest(tmp_path / "out", dry_run=True)
    report = store.ingest(tmp_path / "out")
    assert rehearsed == report
    assert (sorted(report.named), report.skipped) == (["Eve", "Ghöst", "Sum"], [])
    assert codes(store.ingest(tmp_path / "out").skipped) == ["present"] * 6

    store.export("model/*", tmp_path / "on")
    with manifold.open(tmp_path / "third") as third:
        third.ingest(tmp_path / "on")
        assert states_and_edges(third) == states_and_edges(home)
        assert [third.get(s).metadata for s in home.states()] == [s.metadata for s in home.states()]


def test_a_parent_that_never_comes_leaves_the_child_broken(home, send, local):
    parent = add(home, "Parent")
    local.ingest(send(add(home, "Child", parent)))
    with pytest.raises(manifold.NoAncestry, match=f"{parent.id} has not arrived"):
        local.lineage.ancestors("Child")


def test_a_clash_moves_no_name(home, send, store):
    holder, path = add(store, "joy"), send(guest := add(home, "Joy"))
    report = store.ingest(path)
    assert (report.added, report.named, codes(report.failed)) == ([guest.id], [], ["conflict"])
    assert holder.id[:8] in report.failed[0].reason
    assert (store.get("Joy").id, store.get(guest.id).name) == (holder.id, None)
    store.name(holder, "Mine")
    assert store.ingest(path).named == ["Joy"]


def test_what_the_user_did_outlives_the_files(home, send, local):
    paths = [send(add(home, "Parent")), send(child := add(home, "Child", "Parent"))]
    local.ingest(paths)
    assert codes(local.ingest(send(home.name(child, "Newer"))).skipped) == ["changed", "present"]
    local.lineage.unlink("Parent", child)
    local.name(child, None)
    local.remove("Parent")
    before = states_and_edges(local)
    assert codes(local.ingest(paths).skipped) == ["changed", "cut", "present", "removed"]
    assert states_and_edges(local) == before
    assert local.ingest(paths, restore=True).restored_edges == 1
    assert local.lineage.ancestors("Child").states == [local.get("Parent")]


def test_an_edge_that_cannot_stand_here_is_a_gap(home, send, local):
    add(local, "B")
    add(local, "A", "B")
    add(home, "A")
    assert "gap" in codes(local.ingest(send(add(home, "B", "A"))).skipped)
    assert local.get("B").ancestry == "broken"
    local.lineage.unlink("B", "A")
    assert local.lineage.ancestors("B").states == [local.get("A")]

    report = local.ingest(send(add(home, "C", "A")), as_model="org/other")
    assert (codes(report.skipped), local.get("C").ancestry) == (["gap"], "broken")


@pytest.mark.parametrize("step", [1, -1])
def test_the_own_transcript_decides_turn_edges(home, inbox, send, local, tmp_path, step):
    add_family(home, inbox)
    reversed_talk = write_transcript(tmp_path / "mine.jsonl", chat("mine", "b", "a"))
    for paths in [[send("a"), send("b")], reversed_talk][::step]:
        local.ingest(paths)
    assert states_and_edges(local)[1] == [(home.get("b").id, home.get("a").id, "turn")]
    assert (local.get("b").ancestry, local.get("a").ancestry) == ("root", "recorded")


@pytest.mark.parametrize("step", [1, -1])
def test_a_gap_travels_and_a_newer_export_closes_it(home, inbox, send, local, step):
    write_transcript(inbox / "t.jsonl", chat("talk", "a", "b"))
    home.ingest(write_deposit(inbox, "b").parent)
    older = send("b")
    home.ingest(write_deposit(inbox, "a"))
    for path in [older, [send("a"), send("b")]][::step]:
        local.ingest(path)
        if len(local) == 1:
            with pytest.raises(manifold.NoAncestry, match="gap in the store that exported it"):
                local.lineage.ancestors("b")
    assert states_and_edges(local) == states_and_edges(home)


def rewritten(path, change=lambda tensors: None, **metadata):
    tensors, stated = safetensors.decode(Path(path).read_bytes())
    change(tensors)
    Path(path).write_bytes(safetensors.encode(tensors, stated | metadata))
    return path


def test_a_mount_edge_comes_without_a_receipt(home, inbox, send, local):
    source = add(home, "Source")
    home.ingest(write_deposit(inbox, "kid"))
    home.report_mount(source, **REPORT)
    report = local.ingest([send("kid"), send(source)])
    assert codes(report.skipped) == ["no_receipt"]
    assert (states_and_edges(local)[1], local.receipts()) == (
        [(source.id, home.get("kid").id, "mount")],
        [],
    )


def test_a_changed_file_inherits_nothing(home, send, local):
    path = send(add(home, "Child", add(home, "Parent")))
    report = local.ingest(rewritten(path, lambda tensors: tensors.update(residual=ROWS[1:2])))
    (state,) = local.states()
    assert (codes(report.skipped), state.name, state.ancestry) == (["altered"], None, "unknown")


def test_broken_metadata_is_refused(home, send, local):
    state = add(home, "Joy")
    for key, text in [
        ("parents", "{"),
        ("parents", "[" * 10_000),
        ("parents", '{"friend": []}'),
        ("parents", '{"turn": ["Joy"]}'),
        ("gaps", "[1]"),
        ("root", "yes"),
    ]:
        (failure,) = local.ingest(rewritten(send(state), **{f"manifold.{key}": text})).failed
        assert "Export the State again" in failure.reason
    assert len(local) == 0
    (failure,) = local.ingest(rewritten(send(state), **{"manifold.name": "a/b"})).failed
    assert "stored without its name" in failure.reason
