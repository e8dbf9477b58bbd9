"""Read from a few of a pool's States how they were captured, so that a query can be made alike."""

from typing import get_args

from manifold.schemas.exchanges import ASSISTANT, REASONING
from manifold.schemas.literals import CapturePolicy
from manifold.schemas.search import CapturedPrompt, CaptureSettings
from manifold.schemas.states import Space, State
from manifold.storage import Storage
from manifold.storage.catalog.search_pool import PoolFilter
from manifold.storage.history_digests import is_instruction


def settings(storage: Storage, space: Space, pool: PoolFilter) -> CaptureSettings:
    """Describe a pool by the first and the last State of each policy that an engine can capture."""
    seqs = {
        seq
        for policy, *ends in storage.search_pool.ends_by_policy(pool)
        if policy in get_args(CapturePolicy)
        for seq in ends
    }
    states = storage.states.by_seqs(sorted(seqs))
    metadata = storage.labels.metadata(state.id for state in states)
    # The first position of a reply is the last token of its prompt.
    policies = {
        "last" if (s.policy, metadata[s.id].get("span")) == ("first", "reply") else s.policy
        for s in states
    }
    prompts = [prompt for state in states if (prompt := _prompt_of(storage, state))]
    return CaptureSettings.model_validate(
        space._asdict() | {"policies": sorted(policies), "prompts": prompts}
    )


def _prompt_of(storage: Storage, state: State) -> CapturedPrompt | None:
    turns = storage.turns.of_state(state.id)
    while turns and turns[-1].speaker in (ASSISTANT, REASONING):
        turns.pop()
    if not turns or not turns[-1].text:
        return None
    first, last = storage.turns.at(turns[-1].conversation, 0) or turns[0], turns[-1]
    return CapturedPrompt(
        text=last.text,
        system=first.text if first.key != last.key and is_instruction(first.speaker) else None,
        is_one_message=last.position == 0 and last.parent is None,
        tokens=last.token_count,
    )
