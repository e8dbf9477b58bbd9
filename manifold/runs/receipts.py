"""Turn an engine's report on a mount into a stored receipt, and find receipts again."""

from collections.abc import Iterable
from datetime import UTC, datetime

from manifold import limits, validation
from manifold.errors import Conflict, Incompatible, InvalidInput
from manifold.lineage import edge_sync
from manifold.schemas import names
from manifold.schemas.literals import MEMORY_TIER
from manifold.schemas.mounts import MountReport, MountSettings, Receipt
from manifold.schemas.states import Ref, State, ref_text
from manifold.storage import Storage, refs

_COPIED_FIELDS = ("id", "engine", "request_ids", "expected", "counted", "warnings", "adapter")


def store_reported(storage: Storage, report: MountReport) -> Receipt:
    """Check a report from an engine that the store did not run, and store its receipt."""
    with storage.write():
        if report.adapter:  # The adapter may be in another store, so only the count is checked.
            _require_unwitnessed(storage, report)
            layer = validation.layer_number(report.layer)
            return store(storage, report.model_copy(update={"layer": layer}), reported=True)
        source = refs.resolve(storage, report.source)
        _require_model(storage, source, report)
        _require_unwitnessed(storage, report)
        settings = report.mount().resolve(source)
        requests = list(dict.fromkeys(report.request_ids))
        expected = report.expected
        if (each := settings.expected_writes(source, None)) is not None:
            expected = each * len(requests)
        elif expected is None and requests and not report.doubt:
            raise InvalidInput(
                "A mount on `all` needs `expected`: the number of sampled positions."
            )
        if report.expected not in (None, expected):
            raise InvalidInput(
                f"These settings and requests make {expected} applications, not "
                f"{report.expected}. Correct them, or leave `expected` out."
            )
        update = {**dict(settings), "expected": expected, "request_ids": requests}
        return store(storage, report.model_copy(update=update), reported=True)


def store(storage: Storage, report: MountReport, *, reported: bool) -> Receipt:
    """Judge a report whose settings are resolved, store its receipt, and update the lineage.

    The caller must be inside a write. The same report may be stored again.
    """
    reason = report.shortfall()
    receipt = Receipt(
        **{name: getattr(report, name) for name in (*MountSettings.model_fields, *_COPIED_FIELDS)},
        time=datetime.now(UTC),
        model=storage.models.canonical_name(report.model),
        reported=reported,
        verified=reason is None,
        reason=reason,
        children=[],
    )
    if (earlier := storage.receipts.by_id(report.id)) is None:
        storage.receipts.put(receipt)
        edge_sync.relink_mounts(storage, receipt.request_ids)
        edge_sync.relink_requests(storage, receipt.request_ids)
    elif earlier != receipt.model_copy(update={"time": earlier.time, "model": earlier.model}):
        raise Conflict(f"Another receipt has the id {report.id!r}. Give this one its own.")
    return _with_children(storage, earlier or receipt)


def find(storage: Storage, ref: Ref | None, limit: int) -> list[Receipt]:
    """Return the newest `limit` receipts, oldest first.

    `ref` narrows them to those of a source, an adapter, a child, a request or a receipt's id.
    """
    limit = validation.whole_number(limit, "The limit", 1, limits.PAGE)
    with storage.read():
        found = storage.receipts.all(limit) if ref is None else _find_by_ref(storage, ref, limit)
        return [_with_children(storage, receipt) for receipt in found]


def of_requests(storage: Storage, requests: Iterable[str]) -> list[Receipt]:
    """Return the receipts of the mounts that these requests ran under. Call it inside a read."""
    forms = {form for request in requests for form in names.request_id_forms(request)}
    found = storage.receipts.by_source_or_requests(None, forms, limits.PAGE) if forms else []
    return [_with_children(storage, receipt) for receipt in found]


def _find_by_ref(storage: Storage, ref: Ref, limit: int) -> list[Receipt]:
    text, receipts = ref_text(ref), storage.receipts
    if exact := receipts.by_id(text):
        return [exact]
    if names.ID_PREFIX.fullmatch(text) and (found := receipts.by_prefix(text.lower(), limit)):
        return found
    if state := refs.lookup(storage, text):
        return receipts.by_source_or_requests(
            state.id, names.request_id_forms(state.request_id or ""), limit
        )
    removed = next(iter(storage.states.tombstones_by_ref(text)), None)
    if found := receipts.by_source_or_requests(removed.id if removed else None, [text], limit):
        return found
    if found := receipts.of_adapter(text, limit):
        return found
    raise refs.not_found(storage, text)


def _with_children(storage: Storage, receipt: Receipt) -> Receipt:
    children = []
    for request in receipt.request_ids:
        states = storage.states.by_request(request)
        if len({state.request_id for state in states}) == 1:
            children += [state.id for state in states if state.tier != MEMORY_TIER]
    return receipt.model_copy(update={"children": children})


def _require_model(storage: Storage, source: State, report: MountReport) -> None:
    known = storage.models.find(report.model)
    models = {known.name if known else report.model} | {
        state.model
        for request in report.request_ids
        for state in storage.states.by_request(request)
    }
    if other := models - {source.model}:
        raise wrong_model(source, other.pop())


def _require_unwitnessed(storage: Storage, report: MountReport) -> None:
    """Refuse a report on a request that the store ran itself, and so knows better."""
    for request in report.request_ids:
        full_ids = {request} | {
            capture.request_id for capture in storage.turns.captured_states(request)
        }
        forms = {form for each in full_ids for form in names.request_id_forms(each)}
        if any(row.witnessed for row in storage.exchanges.of_requests(forms)):
            own = [receipt.id for receipt in storage.receipts.by_source_or_requests(None, forms, 1)]
            how = f"under its own receipt {own[0][:8]}" if own else "with nothing mounted"
            raise Conflict(
                f"The store saw the request {validation.quoted(request)} run {how}, so it takes "
                "no report of a mount on it. Check the request ids.",
                own,
            )


def wrong_model(source: State, model: str) -> Incompatible:
    """Return the error for a source that is not of the model that the engine runs."""
    return Incompatible(
        f"{source} is from {source.model}, and the engine runs {model}. Mount a State of that "
        "model. If the two are one model, say so with `manifold model alias`."
    )
