"""Resolve a request's options against the store: its name, parent, history, mounts and checkpoint.

These calls block, so the relay runs them in a thread.
"""

import uuid
from contextlib import suppress

from manifold import limits
from manifold.api.gateway import checkpoints, memory, resume
from manifold.api.gateway.outbox import Outbox
from manifold.api.gateway.request_context import RequestContext
from manifold.errors import Conflict, Incompatible, ManifoldError, NotFound
from manifold.propositions import terms
from manifold.runs import delivery, erased_history, history_matching, mounting, resuming
from manifold.runs.runner import require_free_name
from manifold.schemas.scopes import Viewer
from manifold.schemas.states import State
from manifold.storage import Storage, refs, scopes
from manifold.store import Store
from manifold.validation import counted


def resolve_options(store: Store, outbox: Outbox, context: RequestContext) -> None:
    """Check the request's name and parent, and give the context all that it needs of the store.

    A history or a mount that cannot be had raises. A bad name or parent concerns only the record,
    so it adds a warning to `context`. Every ref is resolved in the request's scope.
    """
    options, scope = context.options, context.options.scope
    try:
        if options.name and not context.capabilities.states:
            raise Incompatible("This server only generates, so there is none.")
        if options.name and _is_promised(store, outbox, options.name, scope):
            raise Conflict(f"The name {options.name!r} goes to an earlier reply. Choose another.")
        context.name = options.name and require_free_name(store, options.name, scope)
    except ManifoldError as error:
        context.warnings.append(f"The new State gets no name. {error}")
    if options.parent:
        _check_parent(store, outbox, context, options.parent)
    compact = None
    if options.resume:
        _await_owner(store, outbox, options.resume, scope)
        compact = resume.resume(store.storage, outbox, context, options.resume).compact
    elif context.has_history():
        resume.resume_again(store.storage, outbox, context)
    _warn_of_erased_words(store.storage, outbox, context)
    if options.wants_memory:
        memory.recall(store, outbox, context)
    elif options.wants_mount:
        _prepare_mount(store, outbox, context)
    checkpoints.load(store, outbox, context, compact)


def _warn_of_erased_words(storage: Storage, outbox: Outbox, context: RequestContext) -> None:
    """Tell the client if the recorder will leave some of its messages out."""

    def count() -> int:
        with storage.read():
            exchange, _ = resuming.expand(storage, context.unanswered_exchange())
            return len(erased_history.find(storage, exchange) & {*range(len(exchange.messages))})

    with suppress(ManifoldError):  # A request that cannot be recorded is told so later.
        if not (storage.erasures.exist() and context.prompts and count()):
            return
        outbox.wait_for_words(context.options.scope)  # They may just have been said anew.
        if left_out := count():
            context.warnings.append(
                f"Erased words are not stored again, so the record lacks the text of "
                f"{counted(left_out, 'message')}. To store them, say them in another conversation."
            )


def _prepare_mount(store: Store, outbox: Outbox, context: RequestContext) -> None:
    """Give the context the mount that its headers choose, unless recall finds no State for it."""
    options, scope = context.options, context.options.scope
    source: State | str | None = options.mount
    if options.mount:
        outbox.wait_for_earlier(lambda: _exists(store, outbox, str(options.mount), scope))
    else:
        outbox.wait_for_earlier()
        if options.within:
            _await_owner(store, outbox, options.within, scope)
        source = _recall(store, context)
    if source is not None:
        prepared = mounting.prepare(store, context.card, options.to_mount(source), scope)
        if max_tokens := context.sampling().max_tokens:
            prepared.require_reached(max_tokens)
        context.mounts = {uuid.uuid4().hex: prepared}


def _check_parent(store: Store, outbox: Outbox, context: RequestContext, ref: str) -> None:
    """Warn of a parent that is neither stored nor pending. It is no error, as it may come later."""
    storage, scope = store.storage, context.options.scope

    def is_pending() -> bool:
        replies = [turn for turn, _ in storage.turns.replies_for_requests([ref])]
        is_recorded = scope in storage.conversations.scopes_of(replies).values()
        return is_recorded or _is_promised(store, outbox, ref, scope)

    try:
        outbox.wait_for_earlier(lambda: is_pending() or _exists(store, outbox, ref, scope))
        if not is_pending() or _exists(store, outbox, ref, scope):
            mounting.require_same_model(store, context.card, store.get(ref, scope=scope or ""))
    except ManifoldError as error:
        context.warnings.append(
            f"The new State is `broken` until X-Manifold-Parent fits a State of its model. {error}"
        )


def _is_promised(store: Store, outbox: Outbox, name: str, scope: str | None) -> bool:
    """Return whether a name goes to a State whose deposit is still to be stored."""
    return outbox.has_pending_name(name, scope) or store.storage.aliases.is_waiting(name, scope)


def _exists(store: Store, outbox: Outbox, ref: str, scope: str | None) -> bool:
    _await_owner(store, outbox, ref, scope)
    try:
        store.get(ref, scope=scope or "")
    except NotFound:
        return False
    return True


def _await_owner(store: Store, outbox: Outbox, ref: str, scope: str | None) -> None:
    """If a ref fits a deposit that has no exchange, wait until none of another scope can come.

    Raises NotFound, as for a ref that fits nothing, if that is not known in time.
    """
    storage, viewer = store.storage, Viewer(scope)
    try:
        state = refs.lookup(storage, ref, viewer)
    except NotFound:
        return
    is_unclaimed = state and state.request_id and not scopes.owners(storage, state)
    if state and is_unclaimed and not outbox.wait_for_owner(state.id):
        raise refs.not_found(storage, ref, viewer)


def _recall(store: Store, context: RequestContext) -> State | None:
    """Return recall's best State, if it has a plan. A weaker match never takes its place."""
    options, model = context.options, context.card.model
    query = options.query or (delivery.question(context.messages()) or "")[: limits.QUERY_LENGTH]
    offers = []
    # A message such as "ok" asks for nothing, and would only find an earlier "ok".
    has_query = options.query or terms.keys_of(query)
    if has_query and (options.within or mounting.stored_model_name(store, model)):
        abandoned = _abandoned_states(store.storage, context)
        offers = store.recall(
            query,
            model,
            within=options.within,
            k=min(1 + len(abandoned), limits.TEXT_HITS),
            scope=options.scope,
            stateless=False,
            layer=options.layer,
            allow_incomplete=options.allow_incomplete,
        )
        offers = [offer for offer in offers if offer.state and offer.state.id not in abandoned]
    if not offers:
        context.warnings.append("Nothing is mounted: recall found no State.")
    elif offers[0].mount is None:
        context.warnings.append(f"Nothing is mounted. {offers[0].state}: {offers[0].reason}")
    else:
        context.warnings += offers[0].mount.warnings
        return offers[0].state
    return None


def _abandoned_states(storage: Storage, context: RequestContext) -> set[str]:
    """Return the States of the turns that the request's branch has left behind."""
    with storage.read():
        turn = history_matching.position(storage, context.unanswered_exchange())
        keys = storage.conversations.abandoned(turn) if turn else []
        return {state for own in storage.turns.states_of(keys).values() for _, state in own}
