"""What a request's wishes come to, given the store. These calls block, so they get a thread."""

from manifold.api.gateway.outbox import Outbox
from manifold.api.gateway.passage import Passage
from manifold.runs import mounting
from manifold.runs.ledger import free_name, name_of_model
from manifold.schemas import limits
from manifold.schemas.errors import Conflict, ManifoldError, NotFound
from manifold.schemas.states import State
from manifold.store import Store


def plan(store: Store, outbox: Outbox, passage: Passage) -> mounting.Prepared | None:
    """A mount that cannot be made is refused. A wish that only concerns the record is warned of."""
    wishes = passage.wishes
    try:
        if wishes.name and outbox.is_promised(wishes.name):
            raise Conflict(f"The name {wishes.name!r} goes to an earlier reply. Choose another.")
        passage.name = wishes.name and free_name(store, wishes.name)
    except ManifoldError as error:
        passage.warnings.append(f"The new State gets no name. {error}")
    if wishes.parent:
        _check_parent(store, outbox, passage, wishes.parent)
    source: State | str | None = wishes.mount
    if wishes.mount:
        outbox.wait_for_earlier(lambda: _exists(store, str(wishes.mount)))
    elif wishes.recall:
        outbox.wait_for_earlier()
        source = _recalled(store, passage)
    return mounting.prepare(store, passage.card, wishes.mount_of(source)) if source else None


def _check_parent(store: Store, outbox: Outbox, passage: Passage, ref: str) -> None:
    """A parent may come later, so one that nothing here promises is only warned of."""

    def is_on_its_way() -> bool:
        with store._storage.read():
            return outbox.is_promised(ref) or bool(store._storage.turns.replies_naming([ref]))

    try:
        outbox.wait_for_earlier(lambda: is_on_its_way() or _exists(store, ref))
        if not is_on_its_way() or _exists(store, ref):
            mounting.require_same_model(store, passage.card, store.get(ref))
    except ManifoldError as error:
        passage.warnings.append(
            f"The new State is `broken` until X-Manifold-Parent fits a State of its model. {error}"
        )


def _exists(store: Store, ref: str) -> bool:
    try:
        store.get(ref)
    except NotFound:
        return False
    return True


def _recalled(store: Store, passage: Passage) -> State | None:
    """The best offer, if it has a plan. A weaker match is never mounted in its place."""
    wishes, model = passage.wishes, passage.card.model
    is_automatic = str(wishes.recall).lower() in ("auto", "true", "1")
    question = passage.last_question()[: limits.QUERY_LENGTH] if is_automatic else wishes.recall
    offers = []
    if wishes.within or name_of_model(store, model):
        offers = store.recall(
            question,
            model,
            within=wishes.within,
            k=1,
            layer=wishes.layer,
            allow_incomplete=wishes.allow_incomplete,
        )
    if not offers:
        passage.warnings.append("Nothing is mounted: recall found no State.")
    elif offers[0].mount is None:
        passage.warnings.append(f"Nothing is mounted. {offers[0].state}: {offers[0].reason}")
    else:
        passage.warnings += offers[0].mount.warnings
        return offers[0].state
    return None
