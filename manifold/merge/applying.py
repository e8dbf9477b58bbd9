"""The destination's step: store what a bundle adds, in one commit."""

from pydantic import ValidationError

from manifold.errors import InvalidInput
from manifold.lineage import edge_sync
from manifold.merge import conversations, histories, states
from manifold.merge.records import Applied, Bundle, Outcome
from manifold.propositions import stored
from manifold.storage import Storage, pending_scrubs
from manifold.storage.catalog.edges import EdgeRow


def apply(storage: Storage, data: bytes) -> Applied:
    """Apply a bundle, given as JSON. It is safe to repeat."""
    try:
        bundle = Bundle.model_validate_json(data)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        raise InvalidInput(
            f"That is not a bundle ({'.'.join(map(str, problem['loc']))[:200]}: {problem['msg']}). "
            "Merge between two stores that run the same version of Manifold."
        ) from None
    outcome = Outcome()
    with storage.write():
        _store_cuts(storage, bundle, outcome)
        if bundle.conversations:
            conversations.store(storage, bundle, outcome)
        histories.bar_readers(storage, bundle.histories, outcome)
        conversations.store_details(storage, bundle.turns, bundle.keys)
        _store_receipts(storage, bundle, outcome)
        if bundle.states:
            states.store(storage, bundle, outcome)
    pending_scrubs.scrub_marked(storage)
    if outcome.counts["turns"] and not storage.is_dry_run:
        stored.try_index_pending(storage)
    return Applied(**vars(outcome))


def _store_cuts(storage: Storage, bundle: Bundle, outcome: Outcome) -> None:
    """Keep out the edges that the source has cut, unless they are here already."""
    for child, parent in set(bundle.cuts).difference(storage.edges.cuts(c for c, _ in bundle.cuts)):
        if any(edge.parent == parent for edge in storage.edges.into(child)):
            reason = f"The source has cut its edge from {parent}. It stays until you `unlink` it."
            outcome.note(child[:8], "cut_in_source", reason)
        else:
            storage.edges.cut(EdgeRow(child, parent, "declared"))


def _store_receipts(storage: Storage, bundle: Bundle, outcome: Outcome) -> None:
    for receipt in bundle.receipts:
        if (ours := storage.receipts.by_id(receipt.id)) is None:
            model = storage.models.canonical_name(bundle.as_model.get(receipt.model, receipt.model))
            storage.receipts.put(receipt.model_copy(update={"model": model}))
            edge_sync.relink_mounts(storage, receipt.request_ids)
            own = storage.turns.replies_for_requests(receipt.request_ids)
            edge_sync.relink_replies(storage, [reply for reply, _ in own])
            outcome.counts["receipts"] += 1
        elif (ours.source, ours.verified) != (receipt.source, receipt.verified):
            reason = "Another receipt has its id here, and stays. Report the mount under a new id."
            outcome.clash(receipt.id, "receipt", reason)
