"""The steps that a run takes in the store, wherever its model is: keep the plan, and the trials."""

import hashlib
from typing import Annotated

from pydantic import Field

from manifold import limits
from manifold.backend import LocalBackend
from manifold.errors import InvalidInput, NotFound
from manifold.lab.experiments import design_file, removal
from manifold.lab.experiments.records import (
    Experiment,
    FrozenPlan,
    ItemTrials,
    PlanList,
    StoredPlan,
)
from manifold.operations import File, operation
from manifold.schemas.base import parsed
from manifold.schemas.responses import Count

_Hash = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$", description="The whole SHA-256 hash.")]
_Item = Annotated[int, Field(ge=0, lt=limits.ITEMS, description="Its index in the plan.")]


@operation("GET", "/v1/plans", "lab")
def find_plans(local: LocalBackend, design: _Hash) -> PlanList:
    """Get the plan that a design was frozen as, if it was."""
    storage = local.storage
    with storage.read():
        for row in storage.experiments.all():
            if row.design_hash == design:
                plan = FrozenPlan.model_validate_json(storage.experiments.plan(row.hash))
                experiment, mounted = Experiment(**row._asdict()), plan.mounted()
                lacks_states = storage.states.present(mounted) != mounted
                found = StoredPlan(experiment=experiment, plan=plan, lacks_states=lacks_states)
                return PlanList(plans=[found])
    return PlanList(plans=[])


@operation("POST", "/v1/plans", "lab", queue="reports")
def put_plan(local: LocalBackend, file: File, design: _Hash) -> PlanList:
    """Freeze a design as the plan in this JSON file. If it already has a plan, that one stands."""
    plan = parsed(FrozenPlan, file, "The plan")
    design_file.check_design(plan.design)
    items, settings = len(plan.design.items), plan.design.settings
    if len(plan.units) != items or list(map(len, plan.sources)) != [len(settings)] * items:
        raise InvalidInput("Give the plan a unit for each item, and sources for each setting.")
    if any(None in (setting.mode, setting.alpha) for setting in settings):
        raise InvalidInput("A plan leaves nothing open. Give each setting a `mode` and an `alpha`.")
    text = plan.model_dump_json()
    with local.storage.write():
        local.storage.experiments.put_plan(sha256(text), design, text)
    return local.call(find_plans, design)


@operation("DELETE", "/v1/plans/states", "lab")
def abandon_design(local: LocalBackend, design: _Hash) -> Count:
    """Remove the States that were made for a design, as when it could not be frozen."""
    return Count(count=removal.remove_states(local.storage, design))


@operation("GET", "/v1/trials/count", "lab")
def count_trials(local: LocalBackend, experiment: _Hash, item: _Item) -> Count:
    """Count an item's stored trials. It has none until it is done."""
    return Count(count=local.storage.experiments.count_trials(experiment, item))


@operation("POST", "/v1/trials", "lab")
def put_trials(local: LocalBackend, file: File, experiment: _Hash, item: _Item) -> Count:
    """Store an item's trials from a JSON array, unless it already has some, and count them."""
    trials, experiments = parsed(ItemTrials, file, "The array of trials"), local.storage.experiments
    with local.storage.write():
        item_id, settings = experiments.outline(experiment, item)
        if item_id is None:
            raise NotFound(f"No experiment {experiment[:8]} has an item {item}. Run it again.")
        fits = all(t.item == item_id and 0 <= (t.setting or 0) < settings for t in trials.root)
        if not (fits and trials.root and trials.root[0].arm == "none"):
            raise InvalidInput("Give trials of that item and the plan's settings, `none` first.")
        experiments.put_trials(experiment, item, trials.model_dump_json())
        return Count(count=experiments.count_trials(experiment, item))


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
