"""Store what an engine did: its turns, receipts and deposits, in one commit."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime

from manifold.codecs import u24
from manifold.errors import error_class
from manifold.ingest import aliases, erased, pipeline
from manifold.ingest.sources import SourceFile
from manifold.lineage import edge_sync
from manifold.runs import erased_history, history_matching, receipts
from manifold.schemas import names
from manifold.schemas.exchanges import ASSISTANT, REASONING, Exchange, Message, Recorded, Recording
from manifold.schemas.ingest import IngestOptions, IngestReport
from manifold.schemas.states import State
from manifold.schemas.turns import Turn, TurnDraft
from manifold.storage import Storage, scrubbing
from manifold.storage.catalog.erasures import Reach
from manifold.storage.catalog.turns import ExchangeRow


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
        left_out = {each.id: _bar_erased_words(storage, each) for each in recording.exchanges}
        pipeline.ingest(storage, deposits, IngestOptions(as_model=recording.as_model), report)
        turns = [
            _store_exchange(storage, exchange, left_out[exchange.id], reported)
            for exchange in recording.exchanges
        ]
        # Someone may have ingested a deposit before its exchange showed what it holds.
        affected = [each.request_id for each in recording.exchanges if left_out[each.id]]
        too_early = erased.barred_states(storage, affected)
        spaces = erased.remove(storage, too_early) if too_early else set()
        stored = [
            receipts.store_reported(storage, mount)
            if reported
            else receipts.store(storage, mount, reported=False)
            for mount in recording.mounts
        ]
        edge_sync.resolve_branches(storage)
        edge_sync.relink_replies(storage, turns)
        aliases.apply_waiting(storage, report)
        recorded = Recorded(
            conversations=[turn.conversation for turn in storage.turns.by_keys(turns)],
            states=[storage.states.by_request(each.request_id) for each in recording.exchanges],
            receipts=stored,
            warnings=[
                *(notice.reason for notice in report.skipped),
                *(_erased_warning(request) for request in affected),
                *(f"{state} held erased words, and is erased too." for state in too_early),
            ],
        )
    if too_early:
        scrubbing.scrub(storage, spaces)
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


def _store_exchange(
    storage: Storage, exchange: Exchange, left_out: set[int], reported: bool
) -> int:
    """Store an exchange's new turns, and return the key of its reply.

    `left_out` holds the indexes of its erased messages, as `erased_history.find` gives them.
    """
    if earlier := storage.exchanges.by_id(exchange.id):
        return earlier.turn
    match = history_matching.match_history(storage, exchange)
    kept = erased_history.without(exchange, left_out)
    keys = [
        storage.turns.put(match.conversation, position, turn)
        for position, turn in enumerate(_turn_drafts(kept, match), match.position)
    ]
    if left_out:
        texts = {
            key: exchange.messages[index].text
            for key, index in zip(keys, match.new, strict=False)
            if index in left_out
        }
        if len(exchange.messages) in left_out and exchange.reply is not None:
            texts[keys[-1]] = exchange.reply
        erased.mark_left_out(storage, {key: [erased.text_digest(t)] for key, t in texts.items()})
    reply = keys[-1]
    for key in keys:
        storage.turns.set_order(key, reply, match.previous if key == reply else None)
    storage.turns.set_sampling(reply, kept.sampling, exchange.finish_reason)
    if exchange.parent:
        storage.turns.mark_branch_named(reply)
    if match.earlier_pass:
        storage.turns.replace_reply(match.earlier_pass.turn, reply)

    given = history_matching.digest(exchange.messages)
    opening = match.earlier_pass.opening if match.earlier_pass else given
    answer = [] if exchange.reply is None else [Message(speaker=ASSISTANT, text=exchange.reply)]
    row = ExchangeRow(
        exchange.id,
        reply,
        exchange.model,
        match.label,
        exchange.reply_key,
        opening,
        rootless=match.is_unmatched or exchange.tainted,
        request=exchange.request_id,
        own_turn=reply,
        witnessed=not (reported or exchange.tainted),
    )
    # An agent's next request may show its passes, or only the question and the last answer.
    histories = {history_matching.digest(answer, after) for after in (given, opening)}
    storage.exchanges.put(row, histories)
    if len(exchange.messages) in left_out:
        erased.mark_left_out(storage, {reply: histories})
    if exchange.name:
        storage.aliases.put(exchange.name, f"{exchange.request_id}.safetensors", waiting=True)
    return reply


def _turn_drafts(exchange: Exchange, match: history_matching.HistoryMatch) -> list[TurnDraft]:
    """Draft the turns to add. The prompt's last turn holds the tokens of the whole prompt."""
    moment = datetime.fromtimestamp(exchange.time, UTC).isoformat(timespec="milliseconds")

    def turn(speaker: str, text: str, token_ids: list[int] | None = None) -> TurnDraft:
        draft = TurnDraft(0, match.conversation, speaker, text, time=moment)
        if token_ids is None:
            return draft
        return replace(draft, tokens=u24.encode(token_ids), tokenizer=exchange.tokenizer)

    messages = [exchange.messages[index] for index in match.new]
    turns = [turn(message.speaker, message.text) for message in messages[:-1]]
    turns += [turn(m.speaker, m.text, exchange.prompt_token_ids) for m in messages[-1:]]
    if exchange.reasoning:
        turns.append(turn(REASONING, exchange.reasoning))
    if exchange.reply is not None or not turns:
        turns.append(turn(ASSISTANT, exchange.reply or "", exchange.token_ids))
    turns[0] = replace(turns[0], parent=match.branches_from)
    parent = exchange.parent or turns[-1].parent
    turns[-1] = replace(turns[-1], request_ids=(exchange.request_id,), parent=parent)
    return turns
