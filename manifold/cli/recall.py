"""`manifold recall`, `find` and `turns`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import manifold
from manifold.cli.options import Experiments, Where, Whose
from manifold.cli.session import Session, command
from manifold.schemas.literals import EngineKind, MountMode, PlanPositions
from manifold.validation import counted

if TYPE_CHECKING:
    from manifold.schemas.recall import AttentionWeight, Offer, TextHit
    from manifold.schemas.turns import Proposition, Turn

app = typer.Typer()

_INDEXING = "Indexing what is new since the last search..."
_EXCERPT_LENGTH = 160

Count = Annotated[int, typer.Option("-k", help="How many.")]
Within = Annotated[str | None, typer.Option(metavar="REF", help="Only it and its ancestors.")]
Kinds = Annotated[list[str] | None, typer.Option("--kind", help="Only in such propositions.")]
Speaker = Annotated[str | None, typer.Option(help="Only this speaker's turns.")]
InConversation = Annotated[str | None, typer.Option(help="Only this conversation.")]
Semantic = Annotated[bool, typer.Option("--semantic", help="By meaning too (`embed` extra).")]


@command(app, slow=_INDEXING)
def recall(
    session: Session,
    text: Annotated[str | None, typer.Argument(help="What to recall, in plain words.")] = None,
    within: Within = None,
    ref: Annotated[str | None, typer.Option(help="Ask for States near this one.")] = None,
    vector: Annotated[Path | None, typer.Option(help="Or near the vector in a .npy file.")] = None,
    model: Annotated[str | None, typer.Option(help="Needed if the store has several.")] = None,
    layer: Annotated[int | None, typer.Option(help="Default: each turn's deepest.")] = None,
    width: Annotated[int | None, typer.Option(help="Refuse unless the model is this wide.")] = None,
    k: Count = 5,
    scope: Annotated[
        str | None, typer.Option(help="This scope's memories, not the unscoped.")
    ] = None,
    stateless: Annotated[
        bool | None, typer.Option(help="Also offer turns with no State. Default: with --scope.")
    ] = None,
    kind: Kinds = None,
    speaker: Speaker = None,
    conversation: InConversation = None,
    where: Where = None,
    semantic: Semantic = False,
    attend: Annotated[
        bool, typer.Option("--attend", help="Weigh the ancestors' propositions; needs --within.")
    ] = False,
    engine_kind: Annotated[
        EngineKind, typer.Option(help="What will mount it. Only torch mounts a prefix.")
    ] = "vllm",
    max_rows: Annotated[
        int | None, typer.Option(help="Plan a prefix of the best sentences, within so many rows.")
    ] = None,
    mode: Annotated[MountMode | None, typer.Option(help="For the plan.")] = None,
    positions: Annotated[PlanPositions | None, typer.Option(help="For the plan.")] = None,
    alpha: Annotated[float | None, typer.Option(help="For the plan.")] = None,
    allow_incomplete: Annotated[
        bool, typer.Option("--allow-incomplete", help="Plan mounts whatever the ancestry.")
    ] = False,
) -> None:
    """Find States to mount for a question, with evidence."""
    from manifold import operations
    from manifold.schemas.base import validated
    from manifold.schemas.recall import RecallQuery

    if text is None and ref is None and vector is None:
        raise typer.BadParameter("Give some TEXT, --ref or --vector.")
    query = validated(
        RecallQuery,
        text=text,
        model=model,
        ref=ref,
        vector=vector and _read_vector(vector),
        layer=layer,
        width=width,
        within=within,
        k=k,
        scope=scope,
        kind=kind or None,
        speaker=speaker,
        conversation=conversation,
        where=where,
        semantic=semantic,
        attend=attend,
        engine_kind=engine_kind,
        max_rows=max_rows,
        mode=mode,
        positions=positions,
        alpha=alpha,
        allow_incomplete=allow_incomplete,
        stateless=stateless,
        explain=True,
    )
    found = session.open().backend.call(operations.recall, query)
    session.show(found, [found.reason] if found.reason else offer_lines(found.offers))


@command(app, slow=_INDEXING)
def find(
    session: Session,
    text: Annotated[str, typer.Argument(help="Plain words; nothing in them is syntax.")],
    k: Count = 10,
    scope: Annotated[str | None, typer.Option(help="Only this scope's turns.")] = None,
    within: Within = None,
    kind: Kinds = None,
    speaker: Speaker = None,
    conversation: InConversation = None,
    where: Where = None,
    experiments: Experiments = False,
    semantic: Semantic = False,
) -> None:
    """Search the text of turns and their propositions."""
    from manifold.schemas.responses import TextHits

    hits = session.open().search_text(
        text,
        k,
        kind=kind or None,
        speaker=speaker,
        conversation=conversation,
        within=within,
        scope=scope,
        where=where,
        experiments=experiments,
        semantic=semantic,
    )
    session.show(TextHits(hits=hits), _hit_lines(hits))


@command(app)
def turns(
    session: Session,
    conversation: Annotated[str, typer.Argument(help="Its name.")],
    tokens: Annotated[
        int | None, typer.Option(metavar="POSITION", help="Show one turn's tokens instead.")
    ] = None,
    scope: Whose = None,
) -> None:
    """Show a conversation."""
    from manifold.schemas.responses import TurnList

    if tokens is None:
        listed = session.open().turns(conversation, scope=scope)
        lines = (f"{turn.position}. {turn.speaker}: {turn.text}" for turn in listed)
        return session.show(TurnList(turns=listed), lines)
    packed = session.open().tokens(conversation, tokens, scope=scope)
    title = (
        f"{counted(len(packed.token_ids), 'token')} of {packed.tokenizer or 'no named tokenizer'}"
    )
    text = "The tokenizer is not at hand." if packed.text is None else packed.text
    return session.show(packed, [title, " ".join(map(str, packed.token_ids)), text])


def _read_vector(path: Path) -> object:
    import numpy as np

    try:
        return np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise manifold.InvalidInput(
            f"{path} is not a readable .npy file ({error}). Save the vector with numpy.save."
        ) from None


def offer_lines(offers: "list[Offer]") -> Iterator[str]:
    """Yield each offer with its scores, its evidence and its mount plan."""
    for rank, offer in enumerate(offers, 1):
        evidence, plan = offer.evidence, offer.mount
        scores = ", ".join(f"{name} {s:.3g}" for name, s in evidence.scores if s is not None)
        state = offer.state and f"{offer.state}  {offer.state.space}  [{offer.ancestry}]"
        yield f"{rank}. {state or 'no State'}  {scores}"
        if evidence.weights:
            yield from map(_weight_line, evidence.propositions, evidence.weights)
        elif evidence.turn:
            yield from _quote_lines(evidence.turn, evidence.propositions)
        if later := evidence.superseded_by:
            where = f"{later.turn.conversation} turn {later.turn.position}"
            yield f"   superseded by {where}: {_excerpt(later.proposition.text)}"
        if plan:
            settings = f"{plan.mode}, alpha {plan.alpha:g}, positions {plan.positions}"
            settings += f", {counted(len(plan.rows), 'row')}" if plan.rows else ""
            yield f"   mount: {settings}, from {plan.url}"
            yield from (f"   warning: {warning}" for warning in plan.warnings)
        else:
            yield f"   no mount plan: {offer.reason}"


def _hit_lines(hits: "list[TextHit]") -> Iterator[str]:
    for rank, hit in enumerate(hits, 1):
        state = hit.states[0] if hit.states else "no State"
        yield f"{rank}. {hit.score:.3g}  {state}{'' if hit.direct else '  (beside a match)'}"
        yield from _quote_lines(hit.turn, hit.propositions)
    if not hits:
        yield "Nothing matches."


def _weight_line(proposition: "Proposition", weight: "AttentionWeight") -> str:
    return (
        f"   {weight.weight:.2f} {weight.turn}: {_excerpt(proposition.text)} (relevance "
        f"{weight.relevance:.2f}; standing {weight.standing:.2g}; "
        f"{_kind(proposition)}, {weight.kind:g}; "
        f"{counted(weight.distance, 'edge')} up, {weight.nearness:.2f})"
    )


def _quote_lines(turn: "Turn", propositions: "list[Proposition]") -> Iterator[str]:
    who = f"   {turn.conversation} turn {turn.position}, {turn.speaker}"
    who = who if turn.conversation else "   added text"
    for each in propositions:
        yield f"{who}: {_excerpt(each.text)} ({_kind(each)})"
    if not propositions:
        yield f"{who}: {_excerpt(turn.text)}"


def _kind(proposition: "Proposition") -> str:
    return f"negated {proposition.kind}" if proposition.negated else proposition.kind


def _excerpt(text: str) -> str:
    line = " ".join(text.split())
    return f'"{line}"' if len(line) <= _EXCERPT_LENGTH else f'"{line[:_EXCERPT_LENGTH]}..."'
