"""`manifold neighbors`, `positions`, `mutual` and `compare`."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from manifold.cli import options, states, terminal
from manifold.cli.session import RefArgument, Session, command
from manifold.schemas.filters import FILTERS
from manifold.schemas.literals import ConversationFilter, Metric, RowMetric, Site
from manifold.validation import counted

if TYPE_CHECKING:
    from manifold.schemas.search import Comparison, Hits, Pair, PositionHit, PositionHits
    from manifold.store import BaseStore

app = typer.Typer()

_CACHING = "Adding the States that the search cache lacks..."

MetricOption = Annotated[Metric, typer.Option(help="How to score.")]
NamedOnly = Annotated[bool, typer.Option("--named-only", help="Only named States.")]


def with_filters(function: Callable[..., None]) -> Callable[..., None]:
    """Show a command's `**filters` to Typer as an option for each search filter.

    One filter is called `session`, so the command takes its Session by position only.
    """
    *own, _ = inspect.signature(function).parameters.values()
    add = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    own.append(add("where", default=None, annotation=options.Where))
    for name, each in FILTERS.items():
        kind = (str if each.metavar else each.value_type) | None
        option = Annotated[kind, typer.Option(help=each.help, metavar=each.metavar)]  # type: ignore[valid-type]
        own.append(add(name, default=None, annotation=option))
    own.append(add("experiments", default=False, annotation=options.Experiments))
    function.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
    return function


@command(app, slow=_CACHING)
@with_filters
def neighbors(
    cli: Session,
    /,
    ref: Annotated[str | None, typer.Argument(help="A name, an id or a request id.")] = None,
    text: Annotated[
        str | None, typer.Option(help="In place of REF: have a model read this. Nothing is stored.")
    ] = None,
    k: Annotated[int, typer.Option("-k", help="How many.")] = 10,
    metric: MetricOption = "cosine",
    named_only: NamedOnly = False,
    conversation: Annotated[
        ConversationFilter | None, typer.Option(help="Only inside, or outside, REF's conversation.")
    ] = None,
    approximate: Annotated[
        bool, typer.Option("--approximate", help="Use LanceDB's index, and no cache.")
    ] = False,
    layer: Annotated[
        int | None, typer.Option(help="With --text, if the model has several.")
    ] = None,
    chat: Annotated[
        bool | None, typer.Option(help="Read --text as a user's message. Default: as was stored.")
    ] = None,
    model: options.ModelName = None,
    adapter: options.Adapter = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    engine: options.OptionalEngineUrl = None,
    captures: options.OptionalCaptures = None,
    **filters: Any,
) -> None:
    """Find the exact nearest neighbours of a State or a new text."""
    from manifold.schemas.responses import Neighbors

    filters |= {"approximate": approximate}
    for_text = (text, layer, chat, model, adapter, device, dtype, engine, captures)
    if ref is not None and all(each is None for each in for_text):
        store = cli.open()
        hits = store.neighbors(ref, k, metric, named_only, conversation=conversation, **filters)
    elif text is not None and ref is None and conversation is None:
        store = cli.open()
        runner = options.choose_engine(
            model=model,
            adapter=adapter,
            device=device,
            dtype=dtype,
            url=engine,
            captures=captures,
            exports=None,
        )
        hits = store.search_prompt(runner, text, layer, k, metric, named_only, chat=chat, **filters)
    else:
        raise typer.BadParameter(
            "Give a REF (REF@31 for a layer), or else --text with --model or --engine. Only a REF "
            "takes --conversation, and only --text takes --layer, --chat and an engine's options."
        )
    cli.show(Neighbors.of(hits), hit_lines(store, hits))


@command(app, slow="Reading every trace of the space...")
def positions(
    session: Session,
    ref: RefArgument,
    row: Annotated[int, typer.Option(help="Of a trace; -1 is its last.")] = -1,
    k: Annotated[int, typer.Option("-k", help="How many.")] = 10,
    metric: Annotated[RowMetric, typer.Option(help="How to score.")] = "cosine",
    include_sinks: Annotated[
        bool, typer.Option("--include-sinks", help="Also rank the rows that are attention sinks.")
    ] = False,
    where: options.Where = None,
    experiments: options.Experiments = False,
) -> None:
    """Find the tokens of traces that look like one row of a State."""
    result = session.open().search_positions(
        ref, row, k, metric, include_sinks=include_sinks, where=where, experiments=experiments
    )
    session.show(result, _position_lines(result, metric))


@command(app, slow=_CACHING)
@with_filters
def mutual(
    cli: Session,
    /,
    model: Annotated[str | None, typer.Option(help="Needed if the store has several.")] = None,
    layer: Annotated[int | None, typer.Option(help="Needed if the model has several.")] = None,
    site: Annotated[Site, typer.Option(help="Where in the layer.")] = "residual",
    k: Annotated[int, typer.Option("-k", help="Each is among the other's k nearest.")] = 1,
    metric: MetricOption = "cosine",
    named_only: NamedOnly = False,
    **filters: Any,
) -> None:
    """Find pairs of States that are each other's nearest."""
    from manifold.schemas.responses import PairList

    store = cli.open()
    pairs = store.mutual_neighbors(model, layer, k, metric, named_only, site=site, **filters)
    cli.show(PairList(pairs=pairs), _pair_lines(pairs, metric))


@command(app, slow=_CACHING)
def compare(session: Session, a: RefArgument, b: RefArgument) -> None:
    """Score two States under every metric."""
    comparison = session.open().compare(a, b)
    session.show(comparison, _comparison_lines(comparison))


def hit_lines(store: "BaseStore", hits: "Hits") -> Iterator[str]:
    """Yield the lines of a table of hits."""
    header = ("", hits.metric, "percentile", "State", "conversation", "captured on")
    caption = states.captions(store, (hit.state for hit in hits))
    rows = [
        (rank, *_score(hit.score, hit.percentile), s, s.conversation, caption[s.id])
        for rank, hit in enumerate(hits, 1)
        for s in [hit.state]
    ]
    if rows:
        yield from terminal.table([header, *rows], right=(0, 1, 2))
    caveat = " Approximate: a nearer one may have been missed." if hits.approximate else ""
    yield f"From a pool of {counted(hits.pool, 'State')}.{caveat}"


def _position_lines(result: "PositionHits", metric: RowMetric) -> Iterator[str]:
    header = (metric, "State", "row", "token index", "token")
    rows = [
        (f"{hit.score:.6f}", hit.state, hit.row, hit.token_index, _in_context(hit))
        for hit in result.hits
    ]
    if rows:
        yield from terminal.table([header, *rows], right=(0, 2, 3))
    yield f"From a pool of {counted(result.pool, 'row')} of traces."
    if result.sinks:
        yield f"Left out {counted(result.sinks, 'attention sink')}; see --include-sinks."


def _pair_lines(pairs: "list[Pair]", metric: Metric) -> Iterator[str]:
    rows = [(*_score(pair.score, pair.percentile), pair.a, pair.b) for pair in pairs]
    if rows:
        yield from terminal.table([(metric, "percentile", "State", "State"), *rows], right=(0, 1))
    yield f"{counted(len(pairs), 'mutual pair')}."


def _comparison_lines(result: "Comparison") -> Iterator[str]:
    yield f"{result.a} and {result.b}, in {result.a.space}"
    scores = {"cosine": result.cosine, "standardized": result.standardized, "dot": result.dot}
    rows = [(metric, *_score(s.score, s.percentile)) for metric, s in scores.items() if s]
    yield from terminal.table([("metric", "score", "percentile"), *rows], right=(1, 2))
    yield f"Norms {result.norms[0]:.6g} and {result.norms[1]:.6g}; distance {result.distance:.6g}."
    if result.identical:
        yield "Their tensors are identical, bit for bit."
    elif max(result.a.rows, result.b.rows) > 1:
        yield "Their tensors differ. A trace counts here as the mean of its rows, without sinks."


def _score(score: float, percentile: float | None) -> tuple[str, str]:
    return f"{score:.6f}", "-" if percentile is None else f"{percentile:.1f}"


def _in_context(hit: "PositionHit") -> object:
    return hit.token_id if hit.token is None else f"{hit.before or ''}[{hit.token}]"
