"""Remove the States that an experiment made. Its plan, trials, ratings, turns and receipts stay."""

from manifold.ingest import manual_edits
from manifold.lab.experiments.records import FrozenPlan
from manifold.storage import Storage


def remove_states(storage: Storage, design_hash: str) -> int:
    """Remove an experiment's States and count them. Another that mounts one takes it over."""
    experiments = storage.experiments
    with storage.write():
        own = set(experiments.made_by(design_hash))
        for other in experiments.all():
            if other.design_hash != design_hash and experiments.made_by(other.design_hash):
                plan = FrozenPlan.model_validate_json(experiments.plan(other.hash))
                shared = own.intersection(plan.mounted())
                experiments.mark(dict.fromkeys(shared, other.design_hash))
                own -= shared
        states = storage.states.by_ids(sorted(own))
        experiments.release(own)
        manual_edits.remove_states(storage, states)
    return len(states)
