"""`manifold adapter`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import manifold
from manifold.cli import engine_options as engines
from manifold.cli import options, terminal
from manifold.cli.options import Overwrite
from manifold.cli.session import Session, command
from manifold.validation import counted

if TYPE_CHECKING:
    from manifold.lab.adapters.records import AdapterEvaluation
    from manifold.schemas.adapters import AdapterCard, ArmMean, HeldOutScores, Interval

app = typer.Typer(help="Fit, test and export low-rank adapters.", no_args_is_help=True)

Which = Annotated[str, typer.Argument(help="Its name, or 8 or more digits of its id.")]
Layer = Annotated[int | None, typer.Option(help="The block whose output is to change.")]
Module = Annotated[
    str | None, typer.Option(help="Or a projection, such as model.layers.12.mlp.down_proj.")
]
Chat = Annotated[bool, typer.Option("--chat", help="Send each text prompt as a user's message.")]


@command(app)
def pairs(
    session: Session,
    output: Annotated[Path, typer.Option("-o", "--output", help="The safetensors file to write.")],
    edges: Annotated[
        list[str] | None,
        typer.Option("--kind", metavar="KIND", help="Edges to follow. Default: mount."),
    ] = None,
    x: Annotated[
        list[str] | None, typer.Option("--x", help="Or States, as refs or patterns.")
    ] = None,
    y: Annotated[list[str] | None, typer.Option("--y", help="What each should become.")] = None,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Or JSON Lines, or a prompt a line.")
    ] = None,
    lesson: Annotated[
        str | None, typer.Option("--context", help="What only the teacher sees.")
    ] = None,
    chat: Chat = False,
    model: Annotated[str | None, typer.Option(help="The store's; with --prompts, to run.")] = None,
    layer: Layer = None,
    module: Module = None,
    device: engines.Device = None,
    dtype: engines.Dtype = None,
    overwrite: Overwrite = False,
) -> None:
    """Collect X/Y pairs from lineage, two selections, or prompts."""
    from manifold.lab.adapters import prompt_items
    from manifold.lab.adapters.records import PairsWritten

    options.require_writable(file=output, overwrite=overwrite)
    runs_a_model = prompts or lesson or chat or module or device or dtype
    if x and y and not (runs_a_model or edges or model or layer is not None):
        found = manifold.adapters.pairs_from_selections(session.open(), x, y)
    elif model and layer is not None and not (runs_a_model or x or y):
        found = manifold.adapters.pairs_from_lineage(session.open(), model, layer, edges or "mount")
    elif model and prompts and (layer is None) != (module is None) and not (edges or x or y):
        prompt_items.read_items(prompts)  # A bad file should not wait for a model to load.
        engine = manifold.TorchEngine(model, device=device, dtype=dtype)
        with terminal.progress("Reading") as progress:
            found = manifold.adapters.pairs_from_prompts(
                engine,
                prompts,
                context=lesson,
                layer=layer,
                module=module,
                chat=chat,
                progress=progress,
            )
    else:
        raise typer.BadParameter(
            "Give --model and --layer (with --kind) for lineage; or --x and --y; or --prompts, "
            "--model, and --layer or --module (with --context, --chat, --device, --dtype)."
        )
    manifold.adapters.write_pairs(found, output, overwrite=overwrite)
    about, groups = found.provenance, len(set(found.group))
    session.show(
        PairsWritten(path=str(output), pairs=len(found), groups=groups, **dict(about)),
        [
            f"Wrote {counted(len(found), 'pair')} in {counted(groups, 'group')}, at {about.site}, "
            f"to {output}.",
            *(f"Left out {count:,} {why}." for why, count in about.left_out.items()),
            *about.warnings,
        ],
    )


@command(app, slow="Fitting the adapter and its controls.")
def fit(
    session: Session,
    file: Annotated[Path, typer.Argument(help="From `adapter pairs`, or your own X and Y.")],
    name: Annotated[str, typer.Option(help="For the adapter.")],
    rank: int = 4,
    bound: Annotated[
        float | None, typer.Option(help="On its norm. Default: the place's own gain.")
    ] = None,
    strength: Annotated[
        float | None, typer.Option(help="Default: tuned on training pairs.")
    ] = None,
    offset: Annotated[
        bool | None, typer.Option(help="Add a constant. Default: in the residual stream.")
    ] = None,
    held_out: Annotated[
        float, typer.Option(help="A share of groups, or a number of pairs.")
    ] = 0.25,
    seed: Annotated[int, typer.Option(help="Of the split and the shuffle.")] = 0,
    model: Annotated[str | None, typer.Option(help="What your own X and Y are of.")] = None,
    layer: Layer = None,
    module: Module = None,
    device: engines.Device = None,
    dtype: engines.Dtype = None,
) -> None:
    """Fit an adapter in closed form. Test it on held-out pairs, and keep it."""
    of = manifold.TorchEngine(model, device=device, dtype=dtype) if model and module else model
    data = manifold.adapters.read_pairs(file, of, layer=layer, module=module)
    with session.open(create=True) as store:
        found = manifold.adapters.fit(
            store,
            data,
            name,
            rank=rank,
            bound=bound,
            strength=strength,
            offset=offset,
            held_out=int(held_out) if held_out.is_integer() else held_out,
            seed=seed,
        )
    session.show(found, [*_card_lines(found), *_held_out_lines(found.held_out), *found.warnings])


@command(app, "eval")
def evaluate(
    session: Session,
    ref: Which,
    behavior: Annotated[
        Path | None, typer.Option(metavar="FILE", help="JSON Lines of prompt and target.")
    ] = None,
    unrelated: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Other text, a passage a line.")
    ] = None,
    pairs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="New pairs. Default: the fit's held-out.")
    ] = None,
    chat: Chat = False,
    model: Annotated[str | None, typer.Option(help="Default: where its pairs' model was.")] = None,
    device: engines.Device = None,
    dtype: engines.Dtype = None,
    output: options.FigureFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Test an adapter on pairs, a behaviour and unrelated text."""
    from manifold.lab import figures
    from manifold.lab.adapters import prompt_items

    options.require_writable(figure=output, overwrite=overwrite)
    card = manifold.adapters.get(store := session.open(), ref)
    data = manifold.adapters.read_pairs(pairs) if pairs else None
    engine = None
    if (behavior and prompt_items.read_items(behavior)) or (
        unrelated and prompt_items.read_passages(unrelated)
    ):
        if not (source := model or card.loaded_from):
            raise typer.BadParameter(
                f"The adapter is for {card.site.model}, which may not be a hub id. Give --model, "
                "with that model's hub id or folder."
            )
        engine = manifold.TorchEngine(source, device=device, dtype=dtype)
    with terminal.progress("Scoring") as progress:
        found = manifold.adapters.evaluate(
            store,
            card,
            engine,
            pairs=data,
            behavior=behavior,
            unrelated=unrelated,
            chat=chat,
            progress=progress,
        )
    session.show(found, _lines(found))
    if output:
        figures.save(manifold.adapters.figure(found), output, overwrite=overwrite)


@command(app)
def report(
    session: Session, ref: Which, output: options.FigureFile = None, overwrite: Overwrite = False
) -> None:
    """Report on an adapter's fit again."""
    from manifold.lab import figures

    found = manifold.adapters.evaluate(session.open(), ref)
    if output:
        figures.save(manifold.adapters.figure(found), output, overwrite=overwrite)
    session.show(found.adapter, _lines(found))


@command(app)
def export(
    session: Session,
    ref: Which,
    output: Annotated[
        Path, typer.Option("-o", "--output", help="A LoRA's folder, or a .safetensors file.")
    ],
    overwrite: Overwrite = False,
) -> None:
    """Write an adapter's matrices. A projection's can also be a PEFT LoRA."""
    from manifold.schemas.responses import Written

    written = manifold.adapters.export(session.open(), ref, output, overwrite=overwrite)
    session.show(Written(path=str(output)), [f"Wrote {file}." for file in written])


@command(app)
def ls(session: Session) -> None:
    """List the store's adapters."""
    from manifold.lab.adapters.records import AdapterList

    found = manifold.adapters.ls(session.open())
    rows = [
        (a.id[:8], a.name, a.site, a.rank, f"{a.norm:.3g}", f"{a.held_out.error[1].value:.3f}")
        for a in found
    ]
    header = ("id", "name", "place", "rank", "norm", "held-out error")
    table = terminal.table([header, *rows], right=(3, 4, 5)) if rows else ()
    session.show(AdapterList(adapters=found), [*table, f"{counted(len(found), 'adapter')}."])


@command(app)
def rm(session: Session, ref: Which) -> None:
    """Remove an adapter. Its receipts, and the States captured under it, stay."""
    removed = manifold.adapters.remove(session.open(), ref)
    session.show(removed, [f"Removed the adapter {removed}."])


def _lines(found: "AdapterEvaluation") -> Iterator[str]:
    yield from (*_card_lines(found.adapter), *_held_out_lines(found.held_out))
    if tested := found.behavior:
        size = f"{counted(tested.items, 'prompt')} in {counted(tested.groups, 'group')}"
        yield from _table(f"Log-probability of the target, on {size}", tested.logprob)
        yield from _table("Greedy replies that open with the target", tested.success)
    if other := found.unrelated:
        size = f"{counted(other.tokens, 'token')} in {counted(other.passages, 'passage')}"
        yield from _table(f"KL from the untouched model, in nats a token, on {size}", other.kl)
        yield from _table("Loss on that text, in nats a token", other.loss)
        each = ", ".join(f"{arm} {value:.4g}" for arm, value in other.perplexity.items())
        yield f"  Perplexity: {each}."
    yield from found.warnings


def _card_lines(card: "AdapterCard") -> Iterator[str]:
    offset = f" + {card.offset_norm:.4g}" if card.offset_norm else ""
    yield f"Adapter {card}: rank {card.rank} at {card.site}"
    yield (
        f"Fitted on {counted(card.pairs, 'pair')} in {counted(card.groups, 'group')}, with ridge "
        f"{card.strength:g} and bound {card.bound:.4g}. |change| <= {card.norm:.4g} |x|{offset}"
    )


def _held_out_lines(found: "HeldOutScores") -> Iterator[str]:
    size = f"{counted(found.pairs, 'held-out pair')} in {counted(found.groups, 'group')}"
    yield from _table(f"Relative squared error, on {size}", found.error)
    yield f"  It clearly beats: {', '.join(found.beats) or 'none'}."


def _table(title: str, arms: list["ArmMean"]) -> Iterator[str]:
    rows = [("", "mean", "95%", "adapter minus this", "95%")]
    for each in arms:
        lead = (f"{each.adapter_minus_arm:+.3g}", _span(each.difference_interval))
        own = (each.arm, f"{each.value:.3g}", _span(each.interval))
        rows.append((*own, *(("", "") if each.arm == "adapter" else lead)))
    yield from ("", title, *(f"  {line}" for line in terminal.table(rows, right=(1, 3))))


def _span(interval: "Interval") -> str:
    return "{:.3g} to {:.3g}".format(*interval) if interval else "-"
