"""Random histories, checked after every step against a plain model of what was recorded."""

import contextlib
import random
from itertools import pairwise

import networkx as nx
import pytest

import manifold
from tests.support import chat, write_deposit, write_transcript

CONVERSATIONS = {"one": "abcd", "two": "efg"}
REQUESTS = "abcdefgh"


class History:
    def __init__(self, store, inbox):
        self.store = store
        self.files = {request: write_deposit(inbox, request) for request in REQUESTS}
        self.id = {r: store.ingest(f, dry_run=True).added[0] for r, f in self.files.items()}
        self.inbox = inbox
        self.present, self.removed, self.roots = set(), set(), set()
        self.declared, self.told, self.cut = set(), set(), set()

    def arrive(self, request, restore):
        self.store.ingest(self.files[request], restore=restore)
        if restore or request not in self.removed:
            self.present.add(request)

    def tell(self, conversation):
        order = CONVERSATIONS[conversation]
        self.store.ingest(write_transcript(self.inbox / "t.jsonl", chat(conversation, *order)))
        self.told |= set(pairwise(order))
        self.roots.add(order[0])

    def remove(self, request):
        self.store.remove(self.id[request])
        self.present.remove(request), self.removed.add(request)

    def link(self, parent, child):
        self.store.lineage.link(self.id[parent], self.id[child])
        self.declared.add((parent, child))

    def unlink(self, parent, child):
        self.store.lineage.unlink(self.id[parent], self.id[child])
        self.declared.discard((parent, child)), self.cut.add((parent, child))

    def declare_root(self, request):
        self.store.lineage.declare_root(self.id[request])
        self.roots.add(request)

    def check(self):
        assert nx.is_directed_acyclic_graph(self.store.lineage.graph())
        recorded = nx.DiGraph(self.declared | (self.told - self.cut))
        recorded.add_nodes_from(REQUESTS)
        for request in self.present:
            state, expected = self.store.get(request), self.ancestry(recorded, request)
            assert state.ancestry == expected, request
            if expected in ("unknown", "broken"):
                with pytest.raises(manifold.NoAncestry):
                    self.store.lineage.ancestors(state)
            else:
                walk = self.store.lineage.ancestors(state)
                assert {s.id for s in walk.states} == {
                    self.id[r] for r in nx.ancestors(recorded, request)
                }
                assert walk.complete == (expected != "partial")

    def ancestry(self, recorded, request):
        above = nx.ancestors(recorded, request)
        if not above:
            return "root" if request in self.roots else "unknown"
        if above - self.present or not nx.is_directed_acyclic_graph(
            recorded.subgraph(above | {request})
        ):
            return "broken"
        ends = {r for r in above if not recorded.in_degree(r)}
        return "recorded" if ends <= self.roots else "partial"


@pytest.mark.parametrize("seed", range(25))
def test_no_history_gives_a_cycle_or_a_false_root(local, inbox, seed):
    rng, history = random.Random(seed), History(local, inbox)
    for _ in range(70):
        a, b = rng.choice(REQUESTS), rng.choice(REQUESTS)
        edge = rng.choice(sorted(history.declared | history.told) or [(a, b)])
        step, *arguments = rng.choice(
            [(history.arrive, a, rng.random() < 0.6)] * 4
            + [(history.link, a, b)] * 3
            + [(history.unlink, *edge)] * 2
            + [(history.remove, a), (history.declare_root, a)]
            + [(history.tell, rng.choice(list(CONVERSATIONS)))]
        )
        with contextlib.suppress(manifold.Conflict, manifold.NotFound):
            step(*arguments)
        history.check()
