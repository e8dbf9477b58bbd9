"""`manifold capture`, `generate`, `recalled` and `receipts`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import manifold
from manifold.cli import checkpoints, options, terminal
from manifold.cli.session import Session, command
from manifold.schemas.literals import CapturePolicy, CaptureSpan, DeliveryMode, MountMode
from manifold.validation import counted

if TYPE_CHECKING:
    from manifold.engines.protocol import Prompt
    from manifold.schemas.memories import Recalled
    from manifold.schemas.mounts import Receipt
    from manifold.schemas.runs import Run
    from manifold.schemas.states import State
    from manifold.schemas.turns import SamplingSettings
    from manifold.store import BaseStore

app = typer.Typer()


@command(app)
def capture(
    session: Session,
    texts: Annotated[list[str] | None, typer.Argument(help="Prompts to read.")] = None,
    file: Annotated[
        Path | None, typer.Option(help="Or a file: a prompt a line, CSV, TSV, Parquet or JSON.")
    ] = None,
    text_column: Annotated[str | None, typer.Option(help="The file's column of prompts.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Read each as a user's message.")] = False,
    layers: options.CaptureLayers = None,
    policy: Annotated[CapturePolicy, typer.Option(help="Which of its tokens.")] = "last",
    name: Annotated[list[str] | None, typer.Option(help="One for each prompt.")] = None,
    model: options.ModelName = None,
    adapter: options.Adapter = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    engine: options.OptionalEngineUrl = None,
    captures: options.OptionalCaptures = None,
    exports: options.Exports = None,
    timeout: options.RunTimeout = None,
    deposit_timeout: options.DepositTimeout = None,
) -> None:
    """Have a model read prompts, and store their States.

    In a table, the prompts are the column `prompt`, `text`, `messages` or `conversations`, and the
    other columns become labels. Prompts are committed 64 at a time.
    """
    from manifold.codecs.prompt_tables import from_value
    from manifold.ingest import sources
    from manifold.schemas.responses import RunList

    if bool(texts) == bool(file):
        raise typer.BadParameter("Give either some TEXTS or --file.")
    if named := next(filter(sources.is_prompt_file, texts or ()), None):
        raise typer.BadParameter(f"{named} is a file. To capture the prompts in it, use --file.")
    table = sources.read_prompt_table(file, text_column) if file else from_value(texts, text_column)
    prompts, capture_layers = table.prompts, options.parse_capture_layers(layers)
    runner = options.choose_engine(
        model=model,
        adapter=adapter,
        device=device,
        dtype=dtype,
        url=engine,
        captures=captures,
        exports=exports,
        timeout=timeout,
        deposit_timeout=deposit_timeout,
    )
    with session.open(create=True) as store, terminal.progress("Capturing") as progress:
        runs = store.capture(
            runner,
            table,
            capture_layers,
            policy,
            chat=chat,
            names=name or None,
            progress=progress,
        )
    lines = [f"{_captured(run)}  {_excerpt(text)}" for run, text in zip(runs, prompts, strict=True)]
    total = counted(sum(len(run.states) for run in runs), "State")
    session.show(
        RunList(runs=runs), [*lines, f"Captured {total} from {counted(len(runs), 'prompt')}."]
    )
    _print_warnings(runs)


@command(app)
def generate(
    session: Session,
    prompt: Annotated[str, typer.Argument(help="Raw text, unless it is a chat's next turn.")],
    mount: Annotated[
        list[str] | None, typer.Option(metavar="REF", help="A State to mount; repeat to stack.")
    ] = None,
    mode: Annotated[
        MountMode | None, typer.Option(help="Default: add; for a prefix, replace.")
    ] = None,
    positions: Annotated[
        str | None,
        typer.Option(
            help="first (the default: the last prompt token), all, ordered, prefix, or 0,1,2."
        ),
    ] = None,
    alpha: Annotated[float | None, typer.Option(help="Default: 0.5 to add, 1 to replace.")] = None,
    mount_layer: Annotated[
        int | None, typer.Option(help="The layer to write. Default: the State's own.")
    ] = None,
    rows: Annotated[str | None, typer.Option(help="Of a trace, such as 3, 0,2 or -10:.")] = None,
    mount_adapter: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="One from `manifold adapter fit`.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send it as a user's message.")] = False,
    conversation: Annotated[str | None, typer.Option(help="Begin or go on with this chat.")] = None,
    recall: Annotated[
        bool, typer.Option("--recall", help="Give the model what was said earlier that answers it.")
    ] = False,
    deliver: Annotated[
        DeliveryMode | None, typer.Option(help="How. Default: state where that is known to work.")
    ] = None,
    resume: Annotated[
        str | None, typer.Option(metavar="REF", help="Go on from there, as a new branch.")
    ] = None,
    checkpoint: Annotated[
        bool, typer.Option("--checkpoint", help="Save a checkpoint of the reply.")
    ] = False,
    scope: Annotated[str | None, typer.Option(help="Whose conversation it is.")] = None,
    parent: Annotated[
        str | None, typer.Option(metavar="REF", help="Record it as a parent.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="For the deepest new State.")] = None,
    layers: options.CaptureLayers = None,
    policy: Annotated[CapturePolicy | None, typer.Option(help="Default: last.")] = None,
    span: Annotated[CaptureSpan, typer.Option(help="What to capture over.")] = "reply",
    max_tokens: Annotated[int, typer.Option(help="The most tokens in the reply.")] = 64,
    min_tokens: Annotated[int, typer.Option(help="Do not end the reply before this many.")] = 0,
    temperature: Annotated[float, typer.Option(help="Of sampling; 0 is greedy.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample from this share of the probability.")] = 1,
    seed: Annotated[int | None, typer.Option(help="Repeats a sampled reply.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="Text that ends the reply.")] = None,
    model: options.ModelName = None,
    adapter: options.Adapter = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    engine: options.OptionalEngineUrl = None,
    captures: options.OptionalCaptures = None,
    exports: options.Exports = None,
    path_map: options.PathMap = None,
    timeout: options.RunTimeout = None,
    deposit_timeout: options.DepositTimeout = None,
) -> None:
    """Generate a reply, with States mounted or none, and record it."""
    if not mount and (mode, positions, alpha, mount_layer, rows) != (None,) * 5:
        raise typer.BadParameter(
            "--mode, --positions, --alpha, --mount-layer and --rows need a --mount."
        )
    mount_positions: Any = options.parse_numbers(positions or "") or positions or "first"
    settings: dict[str, Any] = {
        "layer": mount_layer,
        "mode": mode,
        "alpha": alpha,
        "rows": None if rows is None else options.parse_rows(rows),
    }
    capture_layers = options.parse_capture_layers(layers)
    # A mistyped ref should not wait for a model to load.
    sources = [session.open().get(ref, scope=scope or "") for ref in mount or []]
    if resume is not None:
        session.open().history(resume, scope=scope or "")
    fitted = [manifold.adapters.get(session.open(), ref) for ref in mount_adapter or []]
    runner = options.choose_engine(
        model=model,
        adapter=adapter,
        device=device,
        dtype=dtype,
        url=engine,
        captures=captures,
        exports=exports,
        path_map=path_map,
        timeout=timeout,
        deposit_timeout=deposit_timeout,
    )
    with session.open(create=True) as store:
        run = store.generate(
            runner,
            [{"role": "user", "content": prompt}] if chat and not conversation else prompt,
            [
                *fitted,
                *(manifold.Mount(each, positions=mount_positions, **settings) for each in sources),
            ],
            conversation=conversation,
            recall=recall,
            deliver=deliver,
            resume=resume,
            checkpoint=checkpoint,
            scope=scope,
            parent=parent,
            name=name,
            layers=capture_layers,
            policy=policy,
            span=span,
            max_tokens=max_tokens,
            min_tokens=min_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            stop=stop or (),
        )
    session.show(run, run.text.split("\n"))
    if not session.as_json:  # On standard error, so that the reply alone can be piped.
        for line in recalled_lines(run.recalled) if run.recalled else ():
            terminal.warn(line)
        for receipt in run.receipts:
            terminal.warn(f"Mounted {_describe_receipt(receipt)}.")
        if run.resume_receipt:
            how = checkpoints.describe_receipt(run.resume_receipt)
            terminal.warn(f"Resumed {how}, in the conversation {run.conversation}.")
        if run.checkpoint:
            terminal.warn(f"Saved {checkpoints.describe(run.checkpoint)}.")
        terminal.warn(f"Captured {_captured(run)}.")
    _print_warnings([run])


@command(app)
def recalled(
    session: Session,
    ref: Annotated[str, typer.Argument(help="A State, a reply's id, or a turn such as chat#4.")],
    scope: Annotated[str | None, typer.Option(help="Only this scope's; '' for none.")] = None,
) -> None:
    """Show what was recalled for a reply, and how it was delivered."""
    found = session.open().recalled(ref, scope=scope)
    session.show(found, recalled_lines(found))


@command(app)
def receipts(
    session: Session,
    ref: Annotated[str | None, typer.Argument(help="A source, a child or a receipt's id.")] = None,
    limit: Annotated[int, typer.Option(help="Only the newest so many.")] = 1000,
) -> None:
    """List mounts, and whether the engine's counter proved them."""
    from manifold.schemas.responses import ReceiptList

    listed = session.open().receipts(ref, limit=limit)
    session.show(ReceiptList(receipts=listed), _receipt_lines(listed))


def run_facts(store: "BaseStore", state: "State") -> Iterator[tuple[str, str]]:
    """Yield what `show` says of a State's run: how it was sampled, and what was mounted."""
    from manifold import operations

    run = store.backend.call(operations.state_run, state.id)
    reply = run.reply
    if reply and reply.sampling:
        yield "sampling", _describe_sampling(reply.sampling)
        yield "finish", reply.finish_reason or "none: the reply was cut short"
    if run.resumed:
        yield "resumed", checkpoints.describe_receipt(run.resumed)
    yield from (("ran under", _describe_receipt(receipt)) for receipt in run.receipts)


def _captured(run: "Run") -> str:
    if not run.states:
        return "no State"
    others = f" and {len(run.states) - 1:,} more" if len(run.states) > 1 else ""
    return f"{run.states[-1]} at layer {run.states[-1].layer}{others}"


def _excerpt(prompt: "Prompt") -> str:
    from manifold.codecs.chat import parse_messages

    text = " ".join(
        (prompt if isinstance(prompt, str) else parse_messages(prompt)[-1].text).split()
    )
    return text if len(text) <= 60 else f"{text[:57]}..."


def _print_warnings(runs: list["Run"]) -> None:
    for warning in dict.fromkeys(warning for run in runs for warning in run.warnings):
        terminal.warn(warning)


def recalled_lines(found: "Recalled") -> Iterator[str]:
    """Yield what was recalled for a reply, and how it was delivered."""
    if not (count := len(found.passages) + found.forgotten):
        yield "Nothing was recalled."
        return
    ways = {"state": "as a State", "text": "as text", None: "under an UNVERIFIED mount"}
    summary = f"Recalled {counted(count, 'passage')} {ways[found.delivered]}."
    yield f"{summary} {found.reason}" if found.reason else summary
    for each in found.passages:
        said = " ".join(each.text.split()) or "(erased)"
        yield f"  {each.turn.conversation}#{each.turn.position} {each.turn.speaker}: {said}"
    if found.forgotten:
        yield f"  {found.forgotten:,} of a conversation that is forgotten, or in another scope"


def _describe_sampling(settings: "SamplingSettings") -> str:
    given = settings.model_dump(exclude_none=True)
    parts = [f"{name} {value!r}" for name, value in given.items() if value != []]
    return ", ".join(parts if "temperature" in given else ["the engine's own temperature", *parts])


def _describe_receipt(receipt: "Receipt") -> str:
    return (
        f"{_mount_source(receipt)} at layer {receipt.layer}, {receipt.mode} {receipt.positions}, "
        f"alpha {receipt.alpha:g}: {_verdict(receipt)}, receipt {receipt.id[:8]}"
    )


def _receipt_lines(listed: list["Receipt"]) -> Iterator[str]:
    header = ("receipt", "time (UTC)", "source", "layer", "mode", "positions", "alpha", "verdict")
    if listed:
        yield from terminal.table(
            [(*header, "deepest children"), *map(_receipt_row, listed)], right=(3, 6)
        )
    for receipt in listed:
        remarks = [receipt.reason, *(receipt.warnings if len(listed) == 1 else [])]
        yield from (f"{receipt.id[:8]}: {remark}" for remark in remarks if remark)
    yield f"{counted(len(listed), 'receipt')}, {sum(r.verified for r in listed):,} verified."


def _receipt_row(r: "Receipt") -> tuple[object, ...]:
    mount = (_mount_source(r), r.layer, r.mode, r.positions, f"{r.alpha:g}")
    children = " ".join(child[:8] for child in r.children[-3:])
    return r.id[:8], f"{r.time:%Y-%m-%d %H:%M:%S}", *mount, _verdict(r), children or None


def _mount_source(receipt: "Receipt") -> str:
    source = receipt.source[:8]
    return f"adapter {receipt.adapter} ({source})" if receipt.adapter else source


def _verdict(receipt: "Receipt") -> str:
    actual, expected = ("?" if n is None else f"{n:,}" for n in (receipt.counted, receipt.expected))
    word = "verified" if receipt.verified else "UNVERIFIED"
    return f"{word} ({actual} of {expected}{', reported' if receipt.reported else ''})"
