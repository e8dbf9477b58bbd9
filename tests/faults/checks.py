"""What must hold after a fault. These run in another process than the writer's."""

from collections import Counter
from contextlib import nullcontext, suppress

import lancedb
import numpy as np

import manifold
from tests.faults import oracle
from tests.faults.client import conversations_of
from tests.faults.oracle import BUCKET, Step
from tests.faults.plans import StepGenerator


class Violation(Exception):
    """A promise was broken."""


def require(condition, message):
    if not condition:
        raise Violation(message)


def match_stage(observed, allowed, place):
    """Return the index of the allowed contents that were read, and check searches against it."""
    found = observed.contents
    require(
        found in allowed,
        f"{place} {' OR '.join(found.differences(stage) for stage in allowed)}",
    )
    require(observed.count == len(found.states), f"{place} lists a State twice")
    for model, layer, query, hits in observed.searches:
        keys, scores = zip(*found.cosines(model, layer, query), strict=True)
        require(
            tuple(key for key, _ in hits) == keys
            and np.allclose([score for _, score in hits], scores, rtol=0, atol=1e-9),
            f"a search of {place} gave {hits}, and a brute force gives {keys} {scores}",
        )
    return allowed.index(found)


def outcome_of(stage, stages):
    return "whole" if stage == len(stages) - 1 else "part" if stage else "absent"


def check_refusal(steps, while_full, afterwards):
    """Check what the writer read after its last step found no room, and return the outcome."""
    *done, refused = steps
    world = oracle.after(done)
    stages = oracle.stages(world, refused)
    stage = match_stage(afterwards, stages, refused.place)
    outcome = outcome_of(stage, stages)
    # An erasure first removes its State, and then needs room to rewrite the files.
    require(outcome != "whole" or refused.verb == "erase", f"a refused {refused.verb} took effect")
    world[refused.place] = stages[stage]
    match_stage(while_full, [world["store"]], "the full store")
    return outcome


class Inspection:
    """The stores as a fault left them, given the steps that were acknowledged."""

    def __init__(self, client, plan, acknowledged):
        self._client, self._plan = client, plan
        self._done = plan.steps[:acknowledged]
        self._conversations = conversations_of(plan.steps)
        self._copies = 0
        self.world = oracle.after(self._done)

    def check_contents(self, in_flight):
        """Check that everything acknowledged is there. Returns the interrupted step's outcome."""
        allowed = {place: [contents] for place, contents in self.world.items()}
        if in_flight:
            allowed[oracle.target(in_flight)] = oracle.stages(self.world, in_flight)
        outcome = None
        for place, stages in allowed.items():
            stage = match_stage(
                self._read(place, may_be_empty=place not in self.world), stages, place
            )
            if len(stages) > 1:
                outcome = outcome_of(stage, stages)
            if stage or place != BUCKET:
                self.world[place] = stages[stage]
        self._require_sound()
        return outcome

    def check_recovery(self, unfinished):
        """Check that the step can be repeated, other writes work, and the tables are then exact."""
        steps = [unfinished] if unfinished else []
        world = oracle.after(steps, self.world) if unfinished else self.world
        generator = StepGenerator(self._plan.seed, world, prefix="later")
        for generator.place in [place for place in world if place not in (BUCKET, "replica")]:
            # One write to each table, since that is what sweeps it.
            for model in self._models(generator.place) or ["org/m"]:
                generator.add(model)
        if BUCKET in world:
            generator.take("push", place="store")
        if "replica" in world:
            generator.take("pull", place="replica")
        for step in steps + generator.steps:
            self._client.take(step)
        self.world = generator.world
        for place, contents in self.world.items():
            match_stage(self._read(place), [contents], place)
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
