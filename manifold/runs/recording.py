"""Store what an engine did: its turns, receipts and deposits, in one commit."""

from collections.abc import Iterable

from manifold.errors import error_class
from manifold.ingest import aliases, erased, pipeline
from manifold.ingest.sources import SourceFile
from manifold.lineage import edge_sync
from manifold.runs import erased_history, exchange_writer, receipts, resuming
from manifold.schemas import names
from manifold.schemas.exchanges import Exchange, Recorded, Recording
from manifold.schemas.ingest import IngestOptions, IngestReport
from manifold.schemas.literals import DeliveryMode
from manifold.schemas.states import State
from manifold.schemas.turns import Turn
from manifold.storage import Storage, pending_scrubs
from manifold.storage.catalog.erasures import Reach
from manifold.storage.catalog.recalls import RecallRow

_REMOVED = "A capture is not stored, since it was removed or holds erased words."


def record(
    storage: Storage,
    recording: Recording,
    deposits: Iterable[SourceFile] = (),
    *,
    reported: bool = False,
) -> Recorded:
    """Store a recording and its deposits, and link them into the lineage. It is safe to repeat.

    `reported` says that the recording came from elsewhere, so its mounts are checked first. A
    deposit that is refused raises only after the rest is stored. Erased words are left out, with a
    warning.
    """
    report = IngestReport()
    with storage.write():
        last_turn = storage.text_index.state().last_turn
        expanded = [resuming.expand(storage, each) for each in recording.exchanges]
        left_out = {each.id: _bar_erased_words(storage, each) for each, _ in expanded}
        pipeline.ingest(storage, deposits, IngestOptions(as_model=recording.as_model), report)
        _label_states(storage, recording.exchanges)
        turns = [
            exchange_writer.store(storage, each, resumed, left_out[each.id], reported=reported)
            for each, resumed in expanded
        ]
        # Someone may have ingested a deposit before its exchange showed what it holds.
        affected = [each.request_id for each in recording.exchanges if left_out[each.id]]
        too_early = erased.barred_states(storage, affected)
        if too_early:
            pending_scrubs.mark(storage, erased.remove(storage, too_early))
        stored = [
            receipts.store_reported(storage, mount)
            if reported
            else receipts.store(storage, mount, reported=False)
            for mount in recording.mounts
        ]
        for exchange in recording.exchanges:
            _store_recalled(storage, exchange)
            if exchange.resumed and (row := storage.exchanges.by_id(exchange.id)):
                storage.checkpoints.put_receipt(row.own_turn, exchange.resumed)
        edge_sync.resolve_branches(storage, _may_resolve(storage, recording.exchanges, last_turn))
        edge_sync.relink_replies(storage, turns)
        aliases.apply_waiting(storage, report)
        recorded = Recorded(
            conversations=[turn.conversation for turn in storage.turns.by_keys(turns)],
            turns=turns,
            states=[storage.states.by_request(each.request_id) for each in recording.exchanges],
            receipts=stored,
            warnings=[
                *(_REMOVED if each.code == "removed" else each.reason for each in report.skipped),
                *(_erased_warning(request) for request in affected),
                *(f"{state} held erased words, and is erased too." for state in too_early),
            ],
        )
    pending_scrubs.scrub_marked(storage)  # Also those of an attempt that was killed.
    raise_for_failures(report)
    return recorded


def reply_of(storage: Storage, state: State) -> Turn | None:
    """Return the reply of a State's own exchange. Of an agent's passes, it need not be the last."""
    with storage.read():
        found = storage.exchanges.of_requests(names.request_id_forms(state.request_id or ""))
        turns = storage.turns.by_keys([row.own_turn for row in found])
        return turns[0].record() if state.conversation and len(turns) == 1 else None


def raise_for_failures(report: IngestReport) -> None:
    """Raise the error of the first deposit that ingest refused, if any."""
    for refusal in report.failed:
        raise error_class(refusal.code)(f"A capture could not be stored. {refusal.reason}")


def _may_resolve(storage: Storage, exchanges: Iterable[Exchange], last_turn: int) -> list[int]:
    """Return the turns whose `parent` can come to mean a State through these exchanges.

    They are those after `last_turn`, and those that wait for a State that only now has its scope.
    """
    states = [state for e in exchanges for state in storage.turns.captured_states(e.request_id)]
    older = storage.turns.waiting_for({state.request_id for state in states}) if states else []
    return [*older, *range(last_turn + 1, storage.text_index.state().last_turn + 1)]


def _label_states(storage: Storage, exchanges: Iterable[Exchange]) -> None:
    """Give the States of exchanges that are not yet stored their labels."""
    labels = {
        state.id: exchange.metadata
        for exchange in exchanges
        if exchange.metadata and not storage.exchanges.by_id(exchange.id)
        for state in storage.turns.captured_states(exchange.request_id)
    }
    if labels:
        storage.labels.update(labels)


def _store_recalled(storage: Storage, exchange: Exchange) -> None:
    """Store what was recalled for a stored exchange. Only verified receipts deliver a State."""
    if (recalled := exchange.recalled) and (row := storage.exchanges.by_id(exchange.id)):
        mounts = [storage.receipts.by_id(receipt) for receipt in recalled.receipts]
        is_proven = all(each and each.verified for each in mounts)
        mode: DeliveryMode | None = "text" if not mounts else "state" if is_proven else None
        storage.recalls.put(row.own_turn, [RecallRow(*span, mode) for span in recalled.spans])


def _bar_erased_words(storage: Storage, exchange: Exchange) -> set[int]:
    """Find a new exchange's erased messages, and keep the traces that hold them out."""
    indexes = erased_history.find(storage, exchange)
    if not indexes or storage.exchanges.by_id(exchange.id):
        return set()
    reach = Reach.WORDS if len(exchange.messages) in indexes else Reach.PROMPT
    erased.bar(storage, [exchange.request_id], reach)
    return indexes


def _erased_warning(request: str) -> str:
    return (
        f"The request {request} repeats words that were erased. They are not stored again, and "
        "nor are its prompt's tokens or a trace that holds them."
    )
