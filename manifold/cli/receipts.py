"""`manifold receipts`, and what `show` says of the run behind a State."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

import manifold
from manifold.cli import terminal
from manifold.cli.session import Session, command
from manifold.validation import counted

if TYPE_CHECKING:
    from manifold.schemas.mounts import Receipt
    from manifold.schemas.states import State
    from manifold.schemas.turns import SamplingSettings

app = typer.Typer()


@command(app)
def receipts(
    session: Session,
    ref: Annotated[str | None, typer.Argument(help="A source, a child or a receipt's id.")] = None,
    limit: Annotated[int, typer.Option(help="Only the newest so many.")] = 1000,
) -> None:
    """List mounts, and whether the engine's counter proved them."""
    from manifold.schemas.responses import ReceiptList

    found = session.open().receipts(ref, limit=limit)
    session.show(ReceiptList(receipts=found), _receipt_lines(found))


def run_facts(store: "manifold.Store", state: "State") -> Iterator[tuple[str, str]]:
    """For `show`: how a State's reply was sampled, and the mounts that it ran under."""
    from manifold.runs import recording

    reply = recording.reply_of(store.storage, state)
    if reply and reply.sampling:
        yield "sampling", _sampling(reply.sampling)
        yield "finish", reply.finish_reason or "none: the reply was cut short"
    with store.storage.read():
        ran_under = store.storage.receipts.for_request(state.request_id)
    yield from (("ran under", in_full(receipt)) for receipt in ran_under)


def in_full(r: "Receipt") -> str:
    mount = f"{_mounted(r)} at layer {r.layer}, {r.mode} {r.positions}, alpha {r.alpha:g}"
    return f"{mount}: {_verdict(r)}, receipt {r.id[:8]}"


def _sampling(settings: "SamplingSettings") -> str:
    given = settings.model_dump(exclude_none=True)
    told = [f"{name} {value!r}" for name, value in given.items() if value != []]
    return ", ".join(told if "temperature" in given else ["the engine's own temperature", *told])


def _receipt_lines(found: list["Receipt"]) -> Iterator[str]:
    header = ("receipt", "time (UTC)", "source", "layer", "mode", "positions", "alpha", "verdict")
    if found:
        yield from terminal.table([(*header, "deepest children"), *map(_row, found)], right=(3, 6))
    for receipt in found:
        remarks = [receipt.reason, *(receipt.warnings if len(found) == 1 else [])]
        yield from (f"{receipt.id[:8]}: {remark}" for remark in remarks if remark)
    yield f"{counted(len(found), 'receipt')}, {sum(r.verified for r in found):,} verified."


def _row(r: "Receipt") -> tuple[object, ...]:
    mount = (_mounted(r), r.layer, r.mode, r.positions, f"{r.alpha:g}")
    children = " ".join(child[:8] for child in r.children[-3:])
    return r.id[:8], f"{r.time:%Y-%m-%d %H:%M:%S}", *mount, _verdict(r), children or None


def _mounted(receipt: "Receipt") -> str:
    source = receipt.source[:8]
    return f"adapter {receipt.adapter} ({source})" if receipt.adapter else source


def _verdict(receipt: "Receipt") -> str:
    made, due = ("?" if n is None else f"{n:,}" for n in (receipt.counted, receipt.expected))
    word = "verified" if receipt.verified else "UNVERIFIED"
    return f"{word} ({made} of {due}{', reported' if receipt.reported else ''})"
