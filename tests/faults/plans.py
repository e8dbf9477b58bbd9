"""Generate a plan from a seed: a kind of fault, a writer's steps, and the moment of the fault."""

import random
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.faults import oracle
from tests.faults.oracle import Contents, Item, Step

FULL_DISK, FORK, GATEWAY = "full disk", "fork", "gateway"
BUCKET_FLIP, CATALOG_FLIP = "bucket flip", "catalog flip"
KINDS = (
    *("create", "add", "ingest", "name", "link", "remove", "erase", "optimize", "push", "pull"),
    *(FULL_DISK, FORK, GATEWAY, BUCKET_FLIP, CATALOG_FLIP),
)
WIDTHS = {"org/m": 16, "org/n": 24}
LAYERS = (3, 7)
_DTYPES = (ml_dtypes.bfloat16, np.float16, np.float32, np.float64)


class Plan(NamedTuple):
    seed: int
    kind: str
    steps: list
    fault_step: int
    """The step at which the disk fills, the writer forks, or the killer starts to watch."""
    share: float
    """From 0 to 1: how far into the operation to kill, or how much room to leave.

    After a fork, it is the share of its steps that the child takes before the parent closes.
    """


def plan(seed):
    kind, generator = KINDS[seed % len(KINDS)], StepGenerator(seed)
    fault_step = generator.generate(kind)
    return Plan(seed, kind, generator.steps, fault_step, generator.random.random())


class StepGenerator:
    """Draws steps that are valid after the ones before."""

    def __init__(self, seed, world=None, prefix="s"):
        self.random = random.Random(f"{prefix}{seed}")
        self.steps, self.world, self.place = [], world or {}, "store"
        self._prefix, self._labels = prefix, 0

    def generate(self, kind):
        """Generate the steps, and return the fault's. More follow, so a late kill finds work."""
        if kind in (GATEWAY, CATALOG_FLIP):
            return 0  # These trials make their own stores.
        if kind == "create":
            for _ in range(3):
                self.create()
            return self.random.randrange(2)
        self.add_many(count=8, model="org/m")
        self.some(2, self.add, self.ingest, self.link)
        changes = (self.add, self.add_many, self.ingest, self.name, self.link, self.remove)
        start = len(self.steps)
        if kind in ("push", "pull", BUCKET_FLIP):
            for round_ in range(2):
                self.some(round_ * 2, *changes, self.remove_model)
                self.add()
                self.take("push")
                if kind == "pull":
                    self.take("pull", place="replica")
            if kind == BUCKET_FLIP:
                return len(self.steps)
            return self.random.choice([n for n, s in enumerate(self.steps) if s.verb == kind])
        if kind == FORK:
            self.some(6, *changes, self.erase)
            return start
        if kind == FULL_DISK:
            if is_pushed := self.random.random() < 0.25:
                self.take("push")
            start = len(self.steps)
            if is_pushed:
                self.take("pull", place="replica")
            self.some(16, *changes, self.erase, self.create)
            return start
        count, *verbs = {
            "add": (6, self.add, self.add_many),
            "ingest": (4, self.ingest),
            "name": (60, self.name),
            "link": (40, self.link, self.link, self.unlink),
            "remove": (7, *[self.remove] * 3, self.remove_model),
            "erase": (4, self.erase),
            "optimize": (14, self.add, self.add_many, self.remove),
        }[kind]
        self.some(count, *verbs)
        return start + self.random.randrange(min(count // 2, 6))

    def some(self, count, *verbs):
        for _ in range(count):
            self.random.choice(verbs)()

    def take(self, verb, *arguments, place=None):
        self.steps.append(Step(place or self.place, verb, arguments))
        self.world = oracle.after(self.steps[-1:], self.world)

    def create(self):
        """Open a folder that is not there yet, and store its first State."""
        item = self._item(self._label(), self._model(), 3, np.float32)
        self.take("create", [item], place=item.session)

    def add(self, model=None):
        model, layer = model or self._model(), self.random.choice(LAYERS)
        rows = self.random.choice((1, 1, 3))
        item = self._item(self._label(), model, layer, self.random.choice(_DTYPES), rows)
        peers = self._keys(model, layer)
        parents = self.random.sample(peers, min(len(peers), self.random.randrange(3)))
        self.take("add", item, self.random.choice((None, self._name())), parents)

    def add_many(self, count=3, model=None):
        alike = self._label(), model or self._model(), 3, self.random.choice(_DTYPES[:3])
        self.take("add_many", [self._item(*alike) for _ in range(count)])

    def ingest(self):
        """Deposits of two layers and perhaps two models, or of one model with their transcript."""
        has_transcript, deposits, texts = self.random.random() < 0.5, [], []
        for _ in range(3):
            request, model = self._label(), "org/m" if has_transcript else self._model()
            rows = self.random.choice((1, 1, 2))
            deposits.append([self._item(request, model, n, _DTYPES[0], rows) for n in LAYERS])
            texts += [f"Where is {request} now?", f"The {request} is safe."] * has_transcript
        self.take("ingest", self._label(), deposits, texts)

    def name(self):
        key = self.random.choice(list(self._now.states))
        is_dropped = key in self._now.names and self.random.random() < 0.3
        self.take("name", key, None if is_dropped else self._name())

    def link(self):
        """Always from an earlier State to a later one, so that there is no cycle."""
        keys = self._keys("org/m", 3)
        pairs = [(a, b) for n, a in enumerate(keys) for b in keys[n + 1 :]]
        free = [pair for pair in pairs if pair not in self._now.edges]
        if free:
            self.take("link", self.random.sample(free, min(len(free), self.random.randint(1, 3))))
        else:
            self.unlink()

    def unlink(self):
        if self._now.edges:
            self.take("unlink", *self.random.choice(sorted(self._now.edges)))

    def remove(self, verb="remove"):
        if len(self._now.states) > 1:
            self.take(verb, self.random.choice(list(self._now.states.values())))

    def erase(self):
        self.remove("erase")

    def remove_model(self):
        if all(item.model != "org/n" for item in self._now.states.values()):
            self.add("org/n")
        self.take("remove_model", "org/n")

    @property
    def _now(self):
        return self.world.get(self.place, Contents())

    def _keys(self, *space):
        return [key for key, item in self._now.states.items() if (item.model, item.layer) == space]

    def _model(self):
        return self.random.choice(("org/m", "org/m", "org/n"))

    def _label(self):
        self._labels += 1
        return f"{self._prefix}{self._labels}"

    def _name(self):
        return f"Name {self._label()}"

    def _item(self, session, model, layer, dtype, rows=1):
        values = np.random.default_rng(self.random.getrandbits(64)).normal
        return Item.of(session, model, layer, values(size=(rows, WIDTHS[model])).astype(dtype))
