"""Resolve a request's options against the store, and turn its mount into a report.

These calls block, so the relay runs them in a thread.
"""

import uuid

from manifold import limits
from manifold.api.gateway.outbox import Outbox
from manifold.api.gateway.request_context import RequestContext
from manifold.engines.protocol import Job, MountCount
from manifold.engines.vllm import deposits
from manifold.engines.vllm.engine import VllmEngine, require_supported
from manifold.errors import Conflict, ManifoldError, NotFound
from manifold.propositions import terms
from manifold.runs import mounting
from manifold.runs.mounting import PreparedMount
from manifold.runs.runner import require_free_name
from manifold.schemas.mounts import unverified
from manifold.schemas.states import State
from manifold.store import Store


def resolve_options(store: Store, outbox: Outbox, context: RequestContext) -> PreparedMount | None:
    """Check the request's name and parent, and prepare its mount if it has one.

    A mount that cannot be made raises. A bad name or parent concerns only the record, so it adds
    a warning to `context`.
    """
    options = context.options
    try:
        if options.name and _is_promised(store, outbox, options.name):
            raise Conflict(f"The name {options.name!r} goes to an earlier reply. Choose another.")
        context.name = options.name and require_free_name(store, options.name)
    except ManifoldError as error:
        context.warnings.append(f"The new State gets no name. {error}")
    if options.parent:
        _check_parent(store, outbox, context, options.parent)
    source: State | str | None = options.mount
    if options.mount:
        outbox.wait_for_earlier(lambda: _exists(store, str(options.mount)))
    elif options.recall:
        outbox.wait_for_earlier()
        source = _recall(store, context)
    return mounting.prepare(store, context.card, options.to_mount(source)) if source else None


def _check_parent(store: Store, outbox: Outbox, context: RequestContext, ref: str) -> None:
    """Warn of a parent that is neither stored nor pending. It is no error, as it may come later."""

    def is_pending() -> bool:
        return _is_promised(store, outbox, ref) or bool(
            store.storage.turns.replies_for_requests([ref])
        )

    try:
        outbox.wait_for_earlier(lambda: is_pending() or _exists(store, ref))
        if not is_pending() or _exists(store, ref):
            mounting.require_same_model(store, context.card, store.get(ref))
    except ManifoldError as error:
        context.warnings.append(
            f"The new State is `broken` until X-Manifold-Parent fits a State of its model. {error}"
        )


def _is_promised(store: Store, outbox: Outbox, name: str) -> bool:
    """Return whether a name goes to a State whose deposit is still to be stored."""
    return outbox.has_pending_name(name) or store.storage.aliases.is_waiting(name, None)


def _exists(store: Store, ref: str) -> bool:
    try:
        store.get(ref)
    except NotFound:
        return False
    return True


def _recall(store: Store, context: RequestContext) -> State | None:
    """Return recall's best State, if it has a plan. A weaker match never takes its place."""
    options, model = context.options, context.card.model
    is_automatic = str(options.recall).lower() in ("auto", "true", "1")
    query = context.last_user_message()[: limits.QUERY_LENGTH] if is_automatic else options.recall
    offers = []
    # A message such as "ok" asks for nothing, and would only find an earlier "ok".
    has_query = not is_automatic or terms.keys_of(str(query))
    if has_query and (options.within or mounting.stored_model_name(store, model)):
        offers = store.recall(
            query,
            model,
            within=options.within,
            k=1,
            layer=options.layer,
            allow_incomplete=options.allow_incomplete,
        )
    if not offers:
        context.warnings.append("Nothing is mounted: recall found no State.")
    elif offers[0].mount is None:
        context.warnings.append(f"Nothing is mounted. {offers[0].state}: {offers[0].reason}")
    else:
        context.warnings += offers[0].mount.warnings
        return offers[0].state
    return None


class RequestMount:
    """One request's mount, from making it to the verdict on the engine's count."""

    def __init__(self, engine: VllmEngine, prepared: PreparedMount) -> None:
        require_supported(Job([], writes=[prepared.write]))
        self._engine = engine
        self._session = engine.mount_session()
        self._prepared = prepared
        self._receipt_id = uuid.uuid4().hex
        self.was_attempted = False
        """A request that is refused before `start` leaves no receipt."""

    def headers(self) -> list[tuple[str, object]]:
        """Return the response headers that name the mounted State and the receipt."""
        source = self._prepared.source.id
        return [("x-manifold-mounted", source), ("x-manifold-receipt", self._receipt_id)]

    def start(self) -> None:
        """Mount. The caller holds the engine's lock exclusively until after `finish`."""
        self.was_attempted = True
        self._session.mount(self._prepared.write, self._prepared.card.model)

    def finish(self, context: RequestContext, failure: str) -> None:
        """Count, unmount, and set `context.report`. `failure` explains an incomplete reply."""
        count, warnings = self._session.finish(aborted=not context.is_complete())
        context.warnings += warnings
        requests = list(context.request_ids().values())
        if not requests:
            count = MountCount(count.applied, f"There was no reply. {failure}")
        sampled = context.reply.sampled()
        if self._prepared.write.positions == "all" and count.applied not in (None, 0, sampled):
            sampled = self._sampled_by_deposits(requests, context.earlier_deposits or []) or sampled
        report = self._prepared.report(requests, sampled, count, warnings)
        if not context.is_complete() and not count.doubt and report.shortfall():
            doubt = f"The reply was cut short, so the engine's count proves nothing. {failure}"
            count = MountCount(count.applied, doubt)
            report = self._prepared.report(requests, sampled, count, warnings)
        context.report = report.model_copy(update={"id": self._receipt_id})

    def require_verified(self, context: RequestContext) -> None:
        """Raise Unverified unless the count proves the mount."""
        if context.report and (reason := context.report.shortfall()):
            raise unverified(self._prepared.source.id, reason, [self._receipt_id])

    def _sampled_by_deposits(self, requests: list[str], earlier: list[str]) -> int | None:
        """Count the sampled positions with rejected speculative drafts, as only deposits do."""
        engine = self._engine
        found, _ = deposits.wait_for(engine.captures, requests, engine.deposit_timeout, earlier)
        counts = [deposit.sampled for each in found.values() for deposit in each]
        return sum(filter(None, counts)) if len(counts) == len(requests) and all(counts) else None
