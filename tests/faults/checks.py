"""What must hold after a fault. These run in another process than the writer's."""

from collections import Counter
from contextlib import nullcontext, suppress

import lancedb
import numpy as np

import manifold
from tests.faults import oracle
from tests.faults.client import conversations_of
from tests.faults.oracle import BUCKET, Step
from tests.faults.plans import Author


class Violation(Exception):
    """A promise was broken."""


def require(condition, complaint):
    if not condition:
        raise Violation(complaint)


def stage_of(reading, allowed, place):
    """Which of the allowed contents was read. Searches must agree with it."""
    found = reading.contents
    require(
        found in allowed,
        f"{place} {' OR '.join(found.differences(stage) for stage in allowed)}",
    )
    require(reading.count == len(found.states), f"{place} lists a State twice")
    for model, layer, query, hits in reading.searches:
        keys, scores = zip(*found.cosines(model, layer, query), strict=True)
        require(
            tuple(key for key, _ in hits) == keys
            and np.allclose([score for _, score in hits], scores, rtol=0, atol=1e-9),
            f"a search of {place} gave {hits}, and a brute force gives {keys} {scores}",
        )
    return allowed.index(found)


def fate_of(stage, stages):
    return "whole" if stage == len(stages) - 1 else "part" if stage else "absent"


def refusal(steps, while_full, afterwards):
    """The fate of the last step, which found no room. The readings are the writer's own."""
    *done, refused = steps
    world = oracle.after(done)
    stages = oracle.stages(world, refused)
    stage = stage_of(afterwards, stages, refused.place)
    fate = fate_of(stage, stages)
    # An erasure first removes its State, and then needs room to rewrite the files.
    require(fate != "whole" or refused.verb == "erase", f"a refused {refused.verb} took effect")
    world[refused.place] = stages[stage]
    stage_of(while_full, [world["store"]], "the full store")
    return fate


class Inspection:
    """The stores as a fault left them, given the steps that were acknowledged."""

    def __init__(self, client, plan, acknowledged):
        self._client, self._plan = client, plan
        self._done = plan.steps[:acknowledged]
        self._conversations = conversations_of(plan.steps)
        self._copies = 0
        self.world = oracle.after(self._done)

    def survivors(self, in_flight):
        """Everything acknowledged is there. Returns what became of the step in flight."""
        allowed = {place: [contents] for place, contents in self.world.items()}
        if in_flight:
            allowed[oracle.target(in_flight)] = oracle.stages(self.world, in_flight)
        fate = None
        for place, stages in allowed.items():
            stage = stage_of(self._read(place, may_be_empty=place not in self.world), stages, place)
            if len(stages) > 1:
                fate = fate_of(stage, stages)
            if stage or place != BUCKET:
                self.world[place] = stages[stage]
        self._require_sound()
        return fate

    def carry_on(self, unfinished):
        """The step can be taken again, other writes work, and the tables are then exact."""
        steps = [unfinished] if unfinished else []
        world = oracle.after(steps, self.world) if unfinished else self.world
        author = Author(self._plan.seed, world, prefix="later")
        for author.place in [place for place in world if place not in (BUCKET, "replica")]:
            # One write to each table, since that is what sweeps it.
            for model in self._models(author.place) or ["org/m"]:
                author.add(model)
        if BUCKET in world:
            author.take("push", place="store")
        if "replica" in world:
            author.take("pull", place="replica")
        for step in steps + author.steps:
            self._client.take(step)
        self.world = author.world
        for place, contents in self.world.items():
            stage_of(self._read(place), [contents], place)
        for place in self._stores():
            strays = self.stray_rows(place)
            require(not strays, f"plain lancedb finds {strays} stray or doubled rows in {place}")
        self._require_erased(self._done + steps)
        self._require_sound()

    def stray_rows(self, place):
        """How many rows plain lancedb sees beyond one for each State."""
        store, rows = self._client.store(place), Counter()
        for path in (store.path / "tables").glob("*.lance"):
            if any(path.glob("_versions/*.manifest")):
                table = lancedb.connect(path.parent).open_table(path.stem)
                rows.update(table.to_arrow()["id"].to_pylist())
        wanted = Counter(state.id for state in store.states())
        require(not wanted - rows, f"plain lancedb lacks rows of {place}")
        return (rows - wanted).total()

    def _read(self, place, may_be_empty=False):
        if place == BUCKET:
            self._copies += 1
            place = f"copy{self._copies}"
            with suppress(manifold.NotFound) if may_be_empty else nullcontext():
                self._client.take(Step(place, "pull"))
        return self._client.read(place, self._conversations)

    def _stores(self):
        return [place for place in self.world if place != BUCKET]

    def _models(self, place):
        return [model.name for model in self._client.store(place).models()]

    def _require_sound(self):
        for place in self._stores():
            report = self._client.store(place).verify()
            require(report.is_sound, f"verify finds fault with {place}: {report}")

    def _require_erased(self, steps):
        self._client.close()  # Closing a catalog's file behind SQLite's back drops its locks.
        for step in steps:
            if step.verb == "erase":
                (item,) = step.arguments
                forms = item.data, item.vector.tobytes(), f"The {item.session} is safe".encode()
                for path in (self._client.folder / step.place).rglob("*"):
                    data = path.read_bytes() if path.is_file() else b""
                    require(not any(form in data for form in forms), f"{path} holds {item.key}")
