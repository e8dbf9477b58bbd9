"""The `manifold geometry` commands that run a model, and those for the studies they keep."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import manifold
from manifold.cli import options, terminal
from manifold.cli.options import FigureFile, HtmlFile, Overwrite
from manifold.cli.session import Session, command
from manifold.schemas.literals import Policy

if TYPE_CHECKING:
    from manifold.lab.geometry.records import Lens, Study

app = typer.Typer()

Model = Annotated[str, typer.Option(help="A hub id or folder to run here.")]
StudyRef = Annotated[str, typer.Argument(help="A study's name, or the start of its id.")]


@command(app)
def lens(
    session: Session,
    model: Model,
    selection: Annotated[
        list[str] | None, typer.Argument(help="Refs and patterns. Default: all the model's States.")
    ] = None,
    adapter: options.Adapter = None,
    policy: Annotated[
        Policy | None, typer.Option(help="Default: one position rather than a mean.")
    ] = None,
    where: options.Where = None,
    row: Annotated[
        int, typer.Option(help="Of traces. Default: the last.", show_default=False)
    ] = -1,
    k: Annotated[int, typer.Option("-k", help="How many tokens to keep.")] = 10,
    page: HtmlFile = None,
    output: FigureFile = None,
    overwrite: Overwrite = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Read each layer through the model's head: the logit lens."""
    from manifold.lab import figures

    options.require_writable(figure=output, page=page, overwrite=overwrite)
    store = session.open()
    engine = manifold.TorchEngine(model, adapter=adapter, device=device, dtype=dtype)
    result = manifold.geometry.lens(
        store, engine, selection, policy=policy, where=where, row=row, k=k
    )
    if page:
        options.write_text(page, manifold.geometry.html(result), overwrite=overwrite)
    if output:
        figures.save(manifold.geometry.figure(result), output, overwrite=overwrite)
    session.show(result, _lens_lines(result))


@command(app)
def run(
    session: Session,
    prompts: Annotated[
        list[Path], typer.Argument(help="A file for each stem, with a variant on each line.")
    ],
    model: Model,
    adapter: options.Adapter = None,
    off: Annotated[
        list[str] | None,
        typer.Option(metavar="FIRST-LAST", help="Also run with the adapter off in these layers."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="For the study.")] = None,
    template: Annotated[str, typer.Option(help="Around each variant; \\n ends a line.")] = "{}",
    chat: Annotated[bool, typer.Option("--chat", help="Send each as a user's message.")] = False,
    max_tokens: Annotated[int, typer.Option(help="0 leaves out the trajectories.")] = 80,
    temperature: Annotated[float, typer.Option(help="Of the replies; 0 is greedy.")] = 0.4,
    top_p: Annotated[float, typer.Option(help="Sample from this share of the probability.")] = 0.9,
    seed: Annotated[int, typer.Option(help="Every variant gets the same one.")] = 0,
    trace_layers: Annotated[
        str | None, typer.Option(help="Such as 9,19,29. Default: eight, evenly spaced.")
    ] = None,
    method: Annotated[Literal["pca", "umap"], typer.Option(help="For the figures.")] = "pca",
    page: HtmlFile = None,
    overwrite: Overwrite = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Study prompt variants under a model and its PEFT adapter.

    It measures their divergence, lens and trajectories, and keeps the study.
    """
    layers = options.parse_layers(trace_layers, "--trace-layers takes numbers such as 9,19,29.")
    bands = list(map(_parse_band, off or []))
    options.require_writable(page=page, overwrite=overwrite)
    with (
        session.open(create=True) as store,
        terminal.progress("Running the models") as progress,
    ):
        study = manifold.geometry.run(
            store,
            prompts,
            model,
            adapter,
            off=bands,
            name=name,
            template=template.replace("\\n", "\n"),
            chat=chat,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            trace_layers=layers,
            method=method,
            device=device,
            dtype=dtype,
            progress=progress,
        )
    _show(session, study, page, overwrite)


@command(app)
def report(
    session: Session, ref: StudyRef, page: HtmlFile = None, overwrite: Overwrite = False
) -> None:
    """Report on a study again."""
    _show(session, manifold.geometry.get(session.open(), ref), page, overwrite)


@command(app)
def ls(session: Session) -> None:
    """List the store's studies."""
    from manifold.lab.geometry.records import StudyList

    studies = manifold.geometry.ls(session.open())
    rows = [(s.id[:8], s.name, f"{s.made_at:%Y-%m-%d %H:%M}", s.models[:2][-1]) for s in studies]
    lines = terminal.table([("id", "name", "made (UTC)", "model"), *rows])
    session.show(StudyList(studies=studies), lines if rows else ["No studies."])


@command(app)
def rm(session: Session, ref: StudyRef) -> None:
    """Remove a study. Its States stay."""
    from manifold.schemas.states import short_label

    removed = manifold.geometry.remove(session.open(), ref)
    session.show(removed, [f"Removed the study {short_label(removed.id, removed.name)}."])


def _parse_band(text: str) -> range:
    ends = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", text.strip())
    if ends and (band := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
        return band
    raise typer.BadParameter("--off takes layers such as 9-11, with both ends included.")


def _show(session: Session, study: "Study", page: Path | None, overwrite: bool) -> None:
    if page:
        options.write_text(page, manifold.geometry.html(study), overwrite=overwrite)
    last = f"Wrote {page}." if page else "`manifold geometry report --html` has its figures."
    session.show(study, [*_study_lines(study), last])


def _lens_lines(result: "Lens") -> Iterator[str]:
    from manifold.lab.geometry import rendering

    tops = [
        [
            layer,
            *(
                c and f"{rendering.token_text(c.tokens[0])} {c.tokens[0].probability:.2f}"
                for c in row
            ),
        ]
        for layer, row in rendering.lens_rows(result)
    ]
    yield from terminal.table([["layer", *range(1, len(result.variants) + 1)], *tops], right=[0])
    labels = rendering.strip_common_words([variant.label for variant in result.variants])
    yield from (f"{n}: {rendering.shorten(label, 90)}" for n, label in enumerate(labels, 1))
    yield from (*result.glossary.values(), *result.caveats)


def _study_lines(study: "Study") -> Iterator[str]:
    from manifold.lab.geometry import rendering
    from manifold.schemas.states import short_label

    protocol = rendering.describe_protocol(study.protocol)
    yield f"Study {short_label(study.id, study.name)}. {protocol}"
    for arm in study.arms:
        yield from ("", f"{arm.label.capitalize()}: {arm.model}")
        for other, ratio in (("the base", arm.divergence), ("the adapter", arm.against_adapter)):
            if ratio:
                against = f" against {other}" if ratio.against else ""
                yield f"  Divergence{against}. {rendering.describe_mean(ratio)}"
                yield from (f"    {line}" for line in (*ratio.findings, *ratio.caveats))
        yield from ("  Trajectories.", f"    {arm.basins}")
        caveats = dict.fromkeys(each for curves in arm.trajectories for each in curves.caveats)
        yield from (f"    {caveat}" for caveat in caveats)
        rows = [
            (curves.layer, len(curves.basins) or None, f"{curves.separation.p:.3f}")
            for curves in arm.trajectories
            if curves.separation
        ]
        table = terminal.table([("layer", "basins, taken alone", "p"), *rows], right=range(3))
        yield from (f"      {line}" for line in table if rows)
    yield ""
