"""`manifold adapter`: collect pairs, and fit, test and export low-rank adapters."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import manifold
from manifold.cli import options, terminal
from manifold.cli.options import Overwrite
from manifold.cli.session import Session, command
from manifold.validation import counted

if TYPE_CHECKING:
    from manifold.lab.adapters.records import AdapterEvaluation
    from manifold.schemas.adapters import AdapterCard, ArmMean, Interval

app = typer.Typer(help="Fit, test and export low-rank adapters.", no_args_is_help=True)

_GLOSSARY = {
    "untouched": "The model as it is.",
    "offset": "One constant change, whatever the input: the mean of the wanted changes.",
    "shuffled": "The same fit, to training pairs that were shuffled.",
    "mean": "That arm's mean. A relative error of 1 is the untouched model's, and 0 is perfect.",
    "95%": "A bootstrap interval. It needs five groups, and the verdicts do not rest on it.",
    "adapter minus this": "The adapter's mean less that arm's.",
}

AdapterRef = Annotated[str, typer.Argument(help="Its name, or 8 or more digits of its id.")]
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
    where: options.Where = None,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Or JSON Lines, or a prompt a line.")
    ] = None,
    teacher_context: Annotated[
        str | None, typer.Option("--context", help="What only the teacher sees.")
    ] = None,
    chat: Chat = False,
    model: Annotated[str | None, typer.Option(help="The store's; with --prompts, to run.")] = None,
    layer: Layer = None,
    module: Module = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    overwrite: Overwrite = False,
) -> None:
    """Collect X/Y pairs from lineage, two selections, or prompts."""
    from manifold.lab.adapters import prompt_items
    from manifold.lab.adapters.records import PairsWritten

    options.require_writable(file=output, overwrite=overwrite)
    runs_a_model = prompts or teacher_context or chat or module or device or dtype
    if x and y and not (runs_a_model or edges or model or layer is not None):
        collected = manifold.adapters.pairs_from_selections(session.open(), x, y, where=where)
    elif model and layer is not None and not (runs_a_model or x or y or where):
        collected = manifold.adapters.pairs_from_lineage(
            session.open(), model, layer, edges or "mount"
        )
    elif (
        model and prompts and (layer is None) != (module is None) and not (edges or x or y or where)
    ):
        prompt_items.read_items(prompts)  # A bad file should not wait for a model to load.
        engine = manifold.TorchEngine(model, device=device, dtype=dtype)
        with terminal.progress("Reading") as progress:
            collected = manifold.adapters.pairs_from_prompts(
                engine,
                prompts,
                context=teacher_context,
                layer=layer,
                module=module,
                chat=chat,
                progress=progress,
            )
    else:
        raise typer.BadParameter(
            "Give --model and --layer (with --kind) for lineage; or --x and --y (with --where); "
            "or --prompts, --model, and --layer or --module (with --context, --chat, --device, "
            "--dtype)."
        )
    manifold.adapters.write_pairs(collected, output, overwrite=overwrite)
    provenance, groups = collected.provenance, len(set(collected.group))
    session.show(
        PairsWritten(path=str(output), pairs=len(collected), groups=groups, **dict(provenance)),
        [
            f"Wrote {counted(len(collected), 'pair')} in {counted(groups, 'group')}, "
            f"at {provenance.site}, to {output}.",
            *(f"Left out {count:,} {why}." for why, count in provenance.left_out.items()),
            *provenance.warnings,
        ],
    )


@command(app, slow="Fitting the adapter and its controls.")
def fit(
    session: Session,
    file: Annotated[Path, typer.Argument(help="From `adapter pairs`, or your own X and Y.")],
    name: Annotated[str, typer.Option(help="For the adapter.")],
    rank: Annotated[int, typer.Option(help="The rank of the fitted change.")] = 4,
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
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Fit an adapter in closed form. Test it on held-out pairs, and keep it."""
    source = manifold.TorchEngine(model, device=device, dtype=dtype) if model and module else model
    data = manifold.adapters.read_pairs(file, source, layer=layer, module=module)
    with session.open(create=True) as store:
        card = manifold.adapters.fit(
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
        session.show(card, _evaluation_lines(manifold.adapters.evaluate(store, card)))


@command(app, "eval")
def evaluate(
    session: Session,
    ref: AdapterRef,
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
    device: options.Device = None,
    dtype: options.Dtype = None,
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
        result = manifold.adapters.evaluate(
            store,
            card,
            engine,
            pairs=data,
            behavior=behavior,
            unrelated=unrelated,
            chat=chat,
            progress=progress,
        )
    session.show(result, _evaluation_lines(result))
    if output:
        figures.save(manifold.adapters.figure(result), output, overwrite=overwrite)


@command(app)
def report(
    session: Session,
    ref: AdapterRef,
    output: options.FigureFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Report on an adapter's fit again."""
    from manifold.lab import figures

    result = manifold.adapters.evaluate(session.open(), ref)
    if output:
        figures.save(manifold.adapters.figure(result), output, overwrite=overwrite)
    session.show(result.adapter, _evaluation_lines(result))


@command(app)
def export(
    session: Session,
    ref: AdapterRef,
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
    from manifold.schemas.findings import answer_to_all

    cards = manifold.adapters.ls(session.open())
    rows = [
        (
            *(a.id[:8], a.name, a.site, a.rank, f"{a.norm:.3g}"),
            *(f"{a.held_out.error[1].value:.3f}", answer_to_all(a.held_out.findings)),
        )
        for a in cards
    ]
    header = ("id", "name", "place", "rank", "norm", "held-out error", "beats its controls")
    table = terminal.table([header, *rows], right=(3, 4, 5)) if rows else ()
    session.show(AdapterList(adapters=cards), [*table, f"{counted(len(cards), 'adapter')}."])


@command(app)
def rm(session: Session, ref: AdapterRef) -> None:
    """Remove an adapter. Its receipts, and the States captured under it, stay."""
    removed = manifold.adapters.remove(session.open(), ref)
    session.show(removed, [f"Removed the adapter {removed}."])


def _evaluation_lines(result: "AdapterEvaluation") -> Iterator[str]:
    yield from (*_card_lines(result.adapter), "", *map(str, result.findings), *result.caveats)
    scores = result.held_out
    size = f"{counted(scores.pairs, 'held-out pair')} in {counted(scores.groups, 'group')}"
    yield from _arm_table(f"Relative squared error, on {size}", scores.error)
    if tested := result.behavior:
        size = f"{counted(tested.items, 'prompt')} in {counted(tested.groups, 'group')}"
        yield from _arm_table(f"Log-probability of the target, on {size}", tested.logprob)
        yield from _arm_table("Greedy replies that open with the target", tested.success)
    if other := result.unrelated:
        size = f"{counted(other.tokens, 'token')} in {counted(other.passages, 'passage')}"
        yield from _arm_table(f"KL from the untouched model, in nats a token, on {size}", other.kl)
        yield from _arm_table("Loss on that text, in nats a token", other.loss)
        each = ", ".join(f"{arm} {value:.4g}" for arm, value in other.perplexity.items())
        yield f"  Perplexity: {each}."
    yield from terminal.glossary(_GLOSSARY)


def _card_lines(card: "AdapterCard") -> Iterator[str]:
    offset = f" + {card.offset_norm:.4g}" if card.offset_norm else ""
    yield f"Adapter {card}: rank {card.rank} at {card.site}"
    yield (
        f"Fitted on {counted(card.pairs, 'pair')} in {counted(card.groups, 'group')}, with ridge "
        f"{card.strength:g} and bound {card.bound:.4g}. |change| <= {card.norm:.4g} |x|{offset}"
    )


def _arm_table(title: str, arms: list["ArmMean"]) -> Iterator[str]:
    rows = [("", "mean", "95%", "adapter minus this", "95%")]
    for each in arms:
        difference = (f"{each.adapter_minus_arm:+.3g}", _format_interval(each.difference_interval))
        own = (each.arm, f"{each.value:.3g}", _format_interval(each.interval))
        rows.append((*own, *(("", "") if each.arm == "adapter" else difference)))
    yield from ("", title, *(f"  {line}" for line in terminal.table(rows, right=(1, 3))))


def _format_interval(interval: "Interval") -> str:
    return "{:.3g} to {:.3g}".format(*interval) if interval else "-"
