from itertools import pairwise

import networkx as nx
import numpy as np
import pytest
from typer.testing import CliRunner

import manifold
from manifold.cli import app, terminal
from tests.support import ids


def names(walk):
    return [state.name for state in walk.states]


def add(store, name, *parents, model="m", **options):
    return store.add([1, 2], model=model, layer=0, name=name, parents=parents, **options)


@pytest.fixture
def family(store):
    """top -> left -> joined <- right <- top, and left -> leaf."""
    store.lineage.declare_root(add(store, "top"))
    add(store, "left", "top"), add(store, "right", "top")
    add(store, "joined", "left", "right"), add(store, "leaf", "left")
    return store.lineage


def test_walks_are_nearest_first(family):
    up, down = family.ancestors("joined"), family.descendants("top")
    assert (set(names(up)[:2]), names(up)[2:], len(up.edges)) == ({"left", "right"}, ["top"], 4)
    assert (set(names(down)[:2]), set(names(down)[2:])) == ({"left", "right"}, {"joined", "leaf"})
    assert up.complete and down.complete
    assert (family.ancestors("top").states, family.ancestors("top").complete) == ([], True)


def test_kinds_limit_a_walk(family):
    assert names(family.ancestors("leaf", kinds="declared")) == ["left", "top"]
    assert names(family.ancestors("leaf", kinds=["turn", "mount"])) == []
    with pytest.raises(manifold.InvalidInput, match="'similar' is not a kind"):
        family.ancestors("leaf", kinds=["similar"])


def test_paths_and_common_ancestors(store, family):
    assert names(family.path("top", "leaf")) == ["top", "left", "leaf"]
    assert names(family.path("leaf", "right")) == ["leaf", "left", "top", "right"]
    assert names(family.common_ancestors("leaf", "joined")) == ["left", "top"]
    assert names(family.common_ancestors("leaf", "left")) == ["left", "top"]
    stranger = add(store, "stranger")
    for question in (family.path, family.common_ancestors):
        with pytest.raises(manifold.NoAncestry):
            question("leaf", stranger)


def test_the_graph(store, family):
    loner, graph = add(store, "loner"), family.graph()
    assert set(graph) == set(ids(store.states()))
    assert (graph.number_of_edges(), graph.degree(loner.id)) == (5, 0)
    assert graph.edges[store.get("top").id, store.get("left").id] == {"kind": "declared"}


def test_unknown_fails_closed_and_makes_children_partial(store):
    parent = add(store, "parent")
    with pytest.raises(manifold.NoAncestry, match="Nothing is recorded"):
        store.lineage.ancestors(parent)
    assert add(store, "child", parent).ancestry == "partial"
    walk = store.lineage.ancestors("child")
    assert (names(walk), walk.complete) == (["parent"], False)


def test_removing_a_parent_breaks_its_descendants(store, family):
    top = store.remove("top")
    assert {state.ancestry for state in store.states()} == {"broken"}
    with pytest.raises(manifold.NoAncestry, match=f"{top.id} was removed"):
        family.ancestors("leaf")
    with pytest.raises(manifold.Conflict, match="not a root"):
        family.declare_root("left")
    assert len(store.neighbors("leaf")) == 3
    assert family.unlink("top", "left").ancestry == "unknown"


def test_a_parent_may_arrive_after_its_child(store, tmp_path):
    late = add(manifold.open(tmp_path / "elsewhere"), "late", origin="x")
    with pytest.warns(UserWarning, match=f"No State in this store has the id {late.id}"):
        child = add(store, "child", late.id)
    assert child.ancestry == "broken" and child == store.get("child")
    with pytest.raises(manifold.Conflict, match="its own ancestor"):
        add(store, "late", "child", origin="x")
    add(store, "late", origin="x")
    assert names(store.lineage.ancestors("child")) == ["late"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_parents_id_with_a_typo_is_refused_and_an_unknown_one_is_never_silent(store):
    parent, child = add(store, "parent").id, add(store, "child")
    other = "0" if parent[-1] != "0" else "1"
    at = next(i for i in range(31) if parent[i] != parent[i + 1])
    for typo in (parent[:-1] + other, parent[:at] + parent[at + 1] + parent[at] + parent[at + 2 :]):
        for attempt in (store.lineage.link, lambda ref, _: add(store, "new", ref)):
            with pytest.raises(manifold.NotFound, match="Did you mean") as refusal:
                attempt(typo, child)
            assert refusal.value.candidates == [parent]
    with pytest.raises(manifold.NoAncestry, match="Nothing was linked"):
        store.lineage.link_many([(parent, child), ("f" * 32, child)], allow_missing=False)
    assert (len(store), store.get(child).ancestry) == (2, "unknown")

    with pytest.warns(UserWarning, match="`broken` ancestry") as said:
        store.lineage.link("f" * 32, child)
    assert [warning.filename for warning in said] == [__file__]
    store.lineage.link(parent, add(store, "grandchild", child.id))  # These parents are stored.


def test_the_shell_asks_before_it_links_a_missing_parent_and_warns_a_script(local, monkeypatch):
    def link(parent, *options, answer=None):
        words = ["--store", str(local.path), "link", parent * 32, "child", *options]
        return CliRunner().invoke(app, words, input=answer)

    add(local, "child")
    monkeypatch.setattr(terminal, "can_ask", lambda: True)
    assert link("a", answer="n\n").exit_code == 1 and local.get("child").ancestry == "unknown"
    assert "Link it anyway?" in link("a", answer="y\n").stderr
    assert local.get("child").ancestry == "broken" and link("b", "--yes").exit_code == 0
    monkeypatch.setattr(terminal, "can_ask", lambda: False)
    script = link("c")
    assert script.exit_code == 0 and f"has the id {'c' * 32}" in script.stderr


@pytest.mark.filterwarnings("ignore:No State in this store")
def test_edges_do_not_cross_models_even_by_arriving_late(store, tmp_path):
    late = add(manifold.open(tmp_path / "elsewhere"), "late", model="other", origin="x")
    add(store, "child", late.id), add(store, "late", model="other", origin="x")
    with pytest.raises(manifold.NoAncestry, match="another model"):
        store.lineage.ancestors("child")
    with pytest.raises(manifold.Incompatible):
        store.lineage.link("late", add(store, "second"))


@pytest.mark.parametrize("parent", ["top", "left", "joined"])
def test_cycles_are_refused_and_take_their_batch_with_them(family, parent):
    with pytest.raises(manifold.Conflict, match="its own ancestor"):
        family.link_many([("right", "leaf"), (parent, "top")])
    assert family.graph().number_of_edges() == 5


def test_a_root_with_a_parent_is_no_longer_a_root(store, family):
    family.link(add(store, "earlier"), "top")
    assert [store.get(ref).ancestry for ref in ("top", "leaf")] == ["partial", "partial"]
    with pytest.raises(manifold.NotFound, match="not a parent"):
        family.unlink("leaf", "top")


@pytest.mark.slow
def test_a_chain_of_30_000(local, cli):
    chain = local.add_many(np.ones((30_000, 1), np.float32), model="m", layer=0)
    local.lineage.link_many(pairwise(chain))
    local.lineage.declare_root(chain[0])
    walk = local.lineage.ancestors(chain[-1])
    assert (ids(walk.states), walk.complete) == (chain[-2::-1], True)
    assert cli("descendants", chain[0]).count("↓") == 29_999
    with pytest.raises(manifold.Conflict):
        local.lineage.link(chain[-1], chain[0])

    # A short walk in a large store runs few of SQLite's instructions.
    thousands = []
    with local.storage.read() as connection:
        connection.set_progress_handler(lambda: thousands.append(1), 1000)
        assert len(local.lineage.ancestors(chain[5]).states) == 5
        assert len(local.lineage.descendants(chain[-6]).states) == 5
    assert len(thousands) < 15  # A scan would take one or more for each of the 30,000.


def test_walks_and_paths_of_a_random_graph_agree_with_networkx(local):
    states = local.add_many(np.ones((40, 1), np.float32), model="m", layer=0)
    rng = np.random.default_rng(0)
    edges = {(states[p], states[c]) for c in range(1, 40) for p in rng.integers(c, size=2)}
    local.lineage.link_many(sorted(edges))
    local.lineage.declare_root(states[0])
    down = nx.DiGraph(edges)
    for graph, walk in (
        (down, local.lineage.descendants),
        (down.reverse(), local.lineage.ancestors),
    ):
        for start in states[::5]:
            distance = nx.single_source_shortest_path_length(graph, start)
            assert ids(walk(start).states) == sorted(distance, key=lambda n: (distance[n], n))[1:]
    for end in states[1:]:
        line = ids(local.lineage.path(states[0], end).states)
        assert line in nx.all_shortest_paths(down, states[0], end)
