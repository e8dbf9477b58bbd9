"""What a request's wishes come to, given the store. These calls block, so they get a thread."""

import uuid

from manifold import limits
from manifold.api.gateway.outbox import Outbox
from manifold.api.gateway.request_context import RequestContext
from manifold.api.gateway.upstream import Upstream
from manifold.engines.protocol import MountCount
from manifold.engines.vllm import capabilities, deposits
from manifold.engines.vllm.mounts import ActiveMount
from manifold.errors import Conflict, ManifoldError, NotFound
from manifold.runs import mounting
from manifold.runs.mounting import PreparedMount
from manifold.runs.store_protocol import free_name, name_of_model
from manifold.schemas.mounts import unverified
from manifold.schemas.states import State
from manifold.store import Store


def plan(store: Store, outbox: Outbox, passage: RequestContext) -> mounting.PreparedMount | None:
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


def _check_parent(store: Store, outbox: Outbox, passage: RequestContext, ref: str) -> None:
    """A parent may come later, so one that nothing here promises is only warned of."""

    def is_on_its_way() -> bool:
        with store.storage.read():
            return outbox.is_promised(ref) or bool(store.storage.turns.replies_for_requests([ref]))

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


def _recalled(store: Store, passage: RequestContext) -> State | None:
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


# MERGED: One mount on the gateway's engine, from making it to the verdict. These calls block.


class RequestMount:
    def __init__(self, upstream: Upstream, prepared: PreparedMount) -> None:
        capabilities.require_mountable([prepared.write])
        self._engine = upstream.engine
        self._custody = upstream.custody
        self._prepared = prepared
        self._mounted: ActiveMount | None = None
        self._receipt = uuid.uuid4().hex
        self.was_tried = False
        """A request that is refused before that leaves no receipt."""

    def headers(self) -> list[tuple[str, object]]:
        source = self._prepared.source.id
        return [("x-manifold-mounted", source), ("x-manifold-receipt", self._receipt)]

    def mount(self) -> None:
        self.was_tried = True
        self._mounted = self._custody.mount(self._prepared.write, self._prepared.card.model)

    def conclude(self, passage: RequestContext, failure: str) -> None:
        """Count, unmount and write the report. `failure` explains a reply that is not whole."""
        count, warnings = MountCount(None), []
        try:
            if self._mounted:
                if not passage.is_whole():
                    self._mounted.settle()
                count, warnings = self._mounted.count(), self._mounted.warnings
        finally:
            warnings = list(dict.fromkeys(warnings + self._custody.undo_or_warn()))
        passage.warnings += warnings
        requests = list(passage.requests().values())
        if not requests:
            count = MountCount(count.applied, f"There was no reply. {failure}")
        sampled = passage.reply.sampled()
        if self._prepared.write.positions == "all" and count.applied not in (None, 0, sampled):
            sampled = self._sampled_by_deposits(requests, passage.earlier_deposits or []) or sampled
        report = self._prepared.report(requests, sampled, count, warnings)
        if not passage.is_whole() and not count.doubt and report.shortfall():
            doubt = f"The reply was cut short, so the engine's count proves nothing. {failure}"
            report = self._prepared.report(
                requests, sampled, MountCount(count.applied, doubt), warnings
            )
        passage.report = report.model_copy(update={"id": self._receipt})

    def require_verified(self, passage: RequestContext) -> None:
        if passage.report and (reason := passage.report.shortfall()):
            raise unverified(self._prepared.source.id, reason, [self._receipt])

    def _sampled_by_deposits(self, requests: list[str], earlier: list[str]) -> int | None:
        """Rejected speculative drafts are sampled at too, and only a deposit counts them."""
        engine = self._engine
        found = deposits.wait_for(engine.captures, requests, engine._deposit_timeout, earlier)
        counts = [deposit.sampled for each in found.values() for deposit in each]
        return sum(filter(None, counts)) if len(counts) == len(requests) and all(counts) else None
