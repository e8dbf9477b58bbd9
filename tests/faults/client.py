"""A step as a call to a store, and a store as plain data. Only the public API is used."""

from typing import NamedTuple

import numpy as np

import manifold
from tests.faults.oracle import Contents, Item, key_of


class Observation(NamedTuple):
    contents: Contents
    count: int
    searches: list
    """(model, layer, query, [(key, score)]) for each space."""


class Client:
    """Keeps the stores under `folder` open. `inbox` has a folder of files for each ingest."""

    def __init__(self, folder, inbox, url):
        self.folder, self.inbox, self.url = folder, inbox, url
        self._stores, self.ids = {}, {}

    def store(self, place):
        if place not in self._stores:
            self._stores[place] = manifold.open(self.folder / place)
        return self._stores[place]

    def close(self):
        while self._stores:
            self._stores.popitem()[1].close()

    def call_for(self, step):
        """A function that takes the step. Whatever has to be looked up first is looked up now."""
        if step.verb == "create":
            return lambda: self.call_for(step._replace(verb="add_many"))()
        store = self.store(step.place)
        match step.verb, step.arguments:
            case "add", (item, name, parents):
                given = item.tensor, item.model, item.layer, name, self._find(store, *parents)
                return lambda: store.add(*given, session=item.session)
            case "add_many", ([first, *_] as items,):
                given = np.concatenate([item.tensor for item in items]), first.model, first.layer
                return lambda: store.add_many(*given, session=first.session)
            case "ingest", (conversation, *_):
                return lambda: _assert_empty(store.ingest(self.inbox / conversation).failed)
            case "name", (key, name):
                (ref,) = self._find(store, key)
                return lambda: store.name(ref, name)
            case "link", (pairs,):
                refs = [self._find(store, *pair) for pair in pairs]
                return lambda: store.lineage.link_many(refs)
            case "unlink", pair:
                refs = self._find(store, *pair)
                return lambda: store.lineage.unlink(*refs)
            case "remove", (item,):
                (ref,) = self._find(store, item.key)
                return lambda: store.remove(ref)
            case "erase", (item,):
                (ref,) = self._find(store, item.key)
                return lambda: _assert_empty(store.erase(ref).remains)
            case "remove_model", (model,):
                return lambda: store.remove_model(model)
            case "push" | "pull", ():
                return lambda: getattr(store, step.verb)(self.url)

    def take(self, step):
        self.call_for(step)()

    def read(self, place, conversations):
        store = self.store(place)
        states, contents = store.states(), Contents()
        keys = {state.id: key_of(state.session, state.hash) for state in states}
        for state in states:
            item = Item.of(state.session, state.model, state.layer, state.tensor)
            contents = contents.with_states([item]).with_name(item.key, state.name)
        contents.edges = {(keys[a], keys[b]) for a, b in store.lineage.graph().edges}
        for conversation in conversations:
            if texts := _texts(store, conversation):
                contents.turns[conversation] = texts
        searches = []
        for model, layer, width in sorted({(s.model, s.layer, s.width) for s in states}):
            query = np.random.default_rng(len(states)).normal(size=width).astype(np.float32)
            hits = store.search(query, model, layer, k=len(states) + 1)
            found = [(key_of(hit.state.session, hit.state.hash), hit.score) for hit in hits]
            searches.append((model, layer, query.astype(np.float64), found))
        return Observation(contents, len(states), searches)

    def _find(self, store, *keys):
        if not self.ids.keys() >= set(keys):
            self.ids |= {key_of(state.session, state.hash): state.id for state in store.states()}
        return [self.ids[key] for key in keys]


def conversations_of(steps):
    return [step.arguments[0] for step in steps if step.verb == "ingest"]


def _texts(store, conversation):
    try:
        return [turn.text for turn in store.turns(conversation)]
    except manifold.NotFound:
        return []


def _assert_empty(problems):
    assert not problems, problems
