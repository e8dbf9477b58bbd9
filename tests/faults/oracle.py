"""What a store must hold after some steps, in plain dicts. Nothing here comes from Manifold."""

from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

import numpy as np
import xxhash

BUCKET = "bucket"


class Item(NamedTuple):
    """A State. Its session and its bytes tell it from every other."""

    session: str
    model: str
    layer: int
    dtype: np.dtype
    shape: tuple
    data: bytes

    @classmethod
    def of(cls, session, model, layer, tensor):
        return cls(session, model, layer, tensor.dtype, tensor.shape, tensor.tobytes())

    @property
    def key(self):
        return key_of(self.session, xxhash.xxh3_128_hexdigest(self.data))

    @property
    def tensor(self):
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    @property
    def vector(self):
        """What it is searched by: its mean row, in float32. Now and then a random row is a sink."""
        rows = self.tensor.astype(np.float64)
        norms = np.linalg.norm(rows, axis=1)
        median = min(median_low(norms), median_low(norms[1:] if len(norms) > 1 else norms))
        limit = median * (3 if norms[0] > 3 * median else 10)
        return rows[norms <= limit].mean(axis=0).astype(np.float32)


def key_of(session, digest):
    return f"{session}:{digest[:8]}"


class Step(NamedTuple):
    """One call, on the store in the folder `place`."""

    place: str
    verb: str
    arguments: tuple = ()


@dataclass
class Contents:
    states: dict = field(default_factory=dict)
    names: dict = field(default_factory=dict)
    edges: set = field(default_factory=set)
    turns: dict = field(default_factory=dict)

    def with_states(self, items):
        return replace(self, states=self.states | {item.key: item for item in items})

    def without(self, keys):
        return replace(
            self,
            states={key: item for key, item in self.states.items() if key not in keys},
            names={key: name for key, name in self.names.items() if key not in keys},
            edges={edge for edge in self.edges if not keys & set(edge)},
        )

    def without_text(self, session):
        """A prompt and its reply both mention the session of their States."""
        turns = {
            conversation: ["" if f" {session} " in text else text for text in texts]
            for conversation, texts in self.turns.items()
        }
        return replace(self, turns=turns)

    def with_name(self, key, name):
        names = self.names | {key: name}
        return replace(self, names={key: name for key, name in names.items() if name})

    def with_edges(self, pairs):
        return replace(self, edges=self.edges | set(pairs))

    def cosines(self, model, layer, query):
        """Every State of a space with its score, best first."""
        scores = {}
        for key, item in self.states.items():
            if (item.model, item.layer) == (model, layer):
                row = item.vector.astype(np.float64)
                scores[key] = row @ query / np.sqrt((row @ row) * (query @ query))
        return sorted(scores.items(), key=lambda pair: -pair[1])

    def differences(self, expected):
        """In words, for the report of a failure."""
        found = []
        for part in fields(self):
            has, wants = getattr(self, part.name), getattr(expected, part.name)
            if lost := sorted(set(wants) - set(has)):
                found.append(f"lacks {part.name} {lost}")
            if extra := sorted(set(has) - set(wants)):
                found.append(f"has extra {part.name} {extra}")
            if isinstance(has, dict) and (
                wrong := [key for key in has if key in wants and has[key] != wants[key]]
            ):
                found.append(f"has wrong {part.name} {wrong}")
        return "; ".join(found)


def target(step):
    """The place that a step changes."""
    return BUCKET if step.verb == "push" else step.place


def stages(world, step):
    """All that the step's target may hold if the step is cut short: as it was, first; whole, last.

    `world` maps each place to its contents. Only an ingest has stages in between: it commits its
    deposits, and then its transcript.
    """
    now = world.get(target(step), Contents())
    match step.verb, step.arguments:
        case "add", (item, name, parents):
            edges = [(parent, item.key) for parent in parents]
            return [now, now.with_states([item]).with_name(item.key, name).with_edges(edges)]
        case "add_many" | "create", (items,):
            return [now, now.with_states(items)]
        case "ingest", (conversation, deposits, texts):
            stored = now.with_states(item for deposit in deposits for item in deposit)
            linked = stored.with_edges(
                (parent.key, child.key)
                for earlier, later in pairwise(deposits)
                for parent, child in zip(earlier, later, strict=True)
            )
            whole = replace(linked, turns=now.turns | {conversation: texts})
            return [now, stored, whole] if texts else [now, stored]
        case "name", (key, name):
            return [now, now.with_name(key, name)]
        case "link", (pairs,):
            return [now, now.with_edges(pairs)]
        case "unlink", pair:
            return [now, replace(now, edges=now.edges - {pair})]
        case "remove", (item,):
            return [now, now.without({item.key})]
        case "erase", (item,):
            # A trace spells out what it read, so those of the same request go too.
            traces = {
                k for k, s in now.states.items() if s.session == item.session and s.shape[0] > 1
            }
            return [now, now.without({item.key, *traces}).without_text(item.session)]
        case "remove_model", (model,):
            return [now, now.without({k for k, item in now.states.items() if item.model == model})]
        case "push", ():
            return [now, world[step.place]]
        case "pull", ():
            return [now, world[BUCKET]]
    raise ValueError(f"The oracle knows no {step.verb}.")


def after(steps, world=None):
    """The world once these steps are whole."""
    world = dict(world or {})
    for step in steps:
        world[target(step)] = stages(world, step)[-1]
    return world
