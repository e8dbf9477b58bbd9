"""`manifold ls`, `show`, `name`, `rm` and `export`."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, NoReturn, get_args

import typer

import manifold
from manifold.cli import terminal
from manifold.cli.options import Overwrite, Where, Whose
from manifold.cli.runs import run_facts
from manifold.cli.session import RefArgument, Session, command
from manifold.schemas.literals import Dtype, ExportFormat, SelectBy, Site
from manifold.validation import counted, format_ranges

if TYPE_CHECKING:
    from pydantic import BaseModel

    from manifold.schemas.erasure import Erasure
    from manifold.schemas.responses import Excerpts, StatePage
    from manifold.schemas.states import State
    from manifold.store import BaseStore


app = typer.Typer()


@command(app)
def ls(
    session: Session,
    model: Annotated[str | None, typer.Option(help="Only this model's States.")] = None,
    layer: Annotated[int | None, typer.Option(help="Only this layer's.")] = None,
    site: Annotated[Site | None, typer.Option(help="Only this site's.")] = None,
    named_only: Annotated[bool, typer.Option("--named-only", help="Only named States.")] = False,
    where: Where = None,
    newest_first: Annotated[
        bool, typer.Option("--newest-first", help="Start with the last to arrive.")
    ] = False,
    limit: Annotated[int, typer.Option(help="States on a page.")] = 1000,
    after: Annotated[str | None, typer.Option(help="Go on from the page before.")] = None,
) -> None:
    """List States with their labels, in order of arrival."""
    store = session.open()
    page = store.page(
        *(model, named_only),
        layer=layer,
        site=site,
        where=where,
        newest_first=newest_first,
        after=after,
        limit=limit,
    )
    session.show(page, _page_lines(store, page))


@command(app)
def show(session: Session, ref: RefArgument) -> None:
    """Show a State's provenance."""
    store = session.open()
    state = store.get(ref)
    document = _with_labels(state) if session.as_json else state
    session.show(document, _state_lines(store, state))


@command(app)
def name(
    session: Session,
    ref: RefArgument,
    name: Annotated[str | None, typer.Argument(help="The new name.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Take its name away.")] = False,
) -> None:
    """Name or rename a State."""
    if clear == (name is not None):
        raise typer.BadParameter("Give either a NAME or --clear.")
    state = session.open().name(ref, name)
    session.show(state, [f"{state} has no name now." if clear else f"Named {state}."])


@command(app)
def rm(
    session: Session,
    refs: Annotated[
        list[str] | None,
        typer.Argument(metavar="REF...", help="Refs, or patterns such as source/a.npz."),
    ] = None,
    where: Where = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove more than one State.")] = False,
    erase: Annotated[
        bool, typer.Option("--erase", help="Take its tensor and text off the disk for good.")
    ] = False,
    conversation: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="With --erase: this conversation and all its States."),
    ] = None,
    scope: Whose = None,
    everything: Annotated[
        bool, typer.Option("--all", help="With --erase: every conversation of --scope.")
    ] = False,
    until: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Unnamed States from before this time; frees the disk."),
    ] = None,
) -> None:
    """Remove States, all or none. Their children become `broken`.

    Without --erase or --until, a State's bytes stay on the disk. An erasure exits with 1 if the
    same words or values remain elsewhere in the store, and names where. If either is interrupted,
    run it again.
    """
    from manifold.schemas.responses import StateList

    if until is not None:
        if erase or everything or conversation is not None or scope is not None:
            raise typer.BadParameter("--until takes no --erase, --conversation, --scope or --all.")
        _remove_until(session, until, refs or None, where, yes=yes)
        return
    if conversation is not None or everything:
        if refs or where or not erase:
            raise typer.BadParameter(
                "--conversation and --all take --erase, and no REF or --where. To drop only a "
                "conversation's turns, use `forget`."
            )
        done = session.open().erase_conversation(conversation, scope=scope, all=everything)
        _report_erasure(session, done)
    if not (refs or where):
        raise typer.BadParameter(
            "Give a REF, --where or --until, or --erase with --conversation NAME or --all."
        )
    store = session.open()
    if erase:
        if scope is not None:
            raise typer.BadParameter("--scope goes with a conversation. Give a State by its id.")
        patterns = tuple(f"{by}/" for by in get_args(SelectBy))
        if refs and len(refs) == 1 and not (where or refs[0].startswith(patterns)):
            _report_erasure(session, store.erase(refs[0]))
        if not yes:
            chosen = _summarize(store.select(refs or None, where=where))
            raise manifold.InvalidInput(f"That would erase {chosen}. Add --yes to do it.")
        _report_erasure(session, store.erase_many(refs or None, where=where))
    if yes:
        states = store.remove_many(refs or None, where=where, scope=scope)
        session.show(StateList(states=states), [f"Removed {_summarize(states)}."])
        return
    if len(states := store.select(refs or None, where=where, scope=scope)) > 1:
        raise manifold.InvalidInput(f"That would remove {_summarize(states)}. Add --yes to do it.")
    # Only a removal asks whose conversation a name means.
    is_conversation = any(ref.startswith("conversation/") for ref in refs or ())
    state, *_ = store.remove_many(refs if is_conversation else states, where=where, scope=scope)
    session.show(state, [f"Removed {state} from {state.space}."])


@command(app)
def export(
    session: Session,
    output: Annotated[
        str,
        typer.Option("--output", "-o", metavar="FILE", help="Or a folder, for sigcap files."),
    ],
    refs: Annotated[
        list[str] | None,
        typer.Argument(metavar="REF...", help="Refs, or patterns such as model/*@12."),
    ] = None,
    where: Where = None,
    format: Annotated[
        ExportFormat | None, typer.Option(help="Default: what the suffix means.")
    ] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Default: one that loses no bits.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write States for an engine, another tool or another store."""
    result = session.open().export(
        refs or None, output, format, where=where, dtype=dtype, overwrite=overwrite
    )
    kind = f"{result.format}, {result.dtype}" if result.dtype else result.format
    session.show(
        result, [f"Wrote {counted(len(result.states), 'State')} to {result.path} ({kind})."]
    )
    for warning in result.warnings:
        terminal.warn(warning)


def captions(
    store: "BaseStore", states: "Iterable[State]", max_length: int = 48
) -> dict[str, str | None]:
    """Return each State's "captured on" cell, by id.

    That is the start of its text or its prompt, in quotes. Where no text is stored, it is the
    request id or the source file.
    """
    listed = list(states)
    texts = _excerpts(store, listed).excerpts
    return {state.id: _caption(state, texts.get(state.id), max_length) for state in listed}


def _caption(state: "State", text: str | None, max_length: int) -> str | None:
    from manifold.schemas.display import one_line

    return f'"{one_line(text, max_length)}"' if text else state.request_id or state.source


def _excerpts(store: "BaseStore", states: "list[State]") -> "Excerpts":
    from manifold import limits, operations
    from manifold.schemas.responses import Excerpts

    found = Excerpts(excerpts={}, labels={})
    for start in range(0, len(states), limits.FETCHED):  # The ids travel in the URL.
        ids = [state.id for state in states[start : start + limits.FETCHED]]
        part = store.backend.call(operations.excerpts, ids)
        found.excerpts.update(part.excerpts)
        found.labels.update(part.labels)
    return found


def _remove_until(
    session: Session, until: str, refs: list[str] | None, where: list[str] | None, *, yes: bool
) -> None:
    from rich.filesize import decimal

    done = session.open().remove_until(until, refs, where=where, dry_run=not yes)
    models = ", ".join(f"{count:,} of {model}" for model, count in done.models.items())
    what = f"{counted(done.states, 'State')} ({models}; {decimal(done.tensor_bytes)} of tensors)."
    notes = []
    if done.spared:
        notes.append(f"Spared, as named or an experiment's: {counted(done.spared, 'State')}.")
    if done.broken:
        named = f", such as {', '.join(done.broken_names)}" if done.broken_names else ""
        notes.append(f"Left with `broken` ancestry: {counted(done.broken, 'State')}{named}.")
    if done.states:
        notes.append("Captured prompts and replies keep their text until they are erased.")
    if done.states and not yes:
        raise manifold.InvalidInput(" ".join(["That would remove", what, *notes, "Add --yes."]))
    session.show(done, [f"Removed {what}" if done.states else "No State is to be removed.", *notes])


def _report_erasure(session: Session, result: "Erasure") -> NoReturn:
    """Print an erasure, and exit with 1 if anything remains."""
    from manifold.health.remains import short_list

    states = result.state[:8] if result.state else counted(len(result.states), "State")
    which = f" of {short_list(result.conversations)}" if result.conversations else ""
    whose = f" in the scope {result.scope}" if result.scope else ""
    line = f"Erased {states} and the text of {counted(result.turns, 'turn')}{which}{whose}."
    session.show(result, [line, *(f"REMAINS: {each}" for each in result.remains), *result.notes])
    raise typer.Exit(1 if result.remains else 0)


def _with_labels(state: "State") -> "BaseModel":
    from pydantic import RootModel

    try:
        labels = {"text": state.text, "metadata": state.metadata}
    except manifold.Damaged:
        return state
    return RootModel[object](state.model_dump(mode="json") | labels)


def _page_lines(store: "BaseStore", page: "StatePage") -> Iterator[str]:
    from manifold.schemas.display import one_line

    found = _excerpts(store, page.states)
    header = ("id", "name", "model", "layer", "policy", "rows", "ancestry", "time (UTC)")
    rows: list[list[object]] = [[*header, "captured on", "labels"]]
    for s in page.states:
        labels = " ".join(map("=".join, found.labels.get(s.id, {}).items()))
        about = _caption(s, found.excerpts.get(s.id), 32), one_line(labels, 60) or None
        rows.append(
            [s.id[:8], s.name, s.model, s.layer, s.policy, s.rows, s.ancestry, _time(s), *about]
        )
    if page.states:
        yield from terminal.table(rows if found.labels else [r[:-1] for r in rows], right=(3, 5))
    more = f" Showing {len(page.states):,}; go on with --after {page.next}." if page.next else ""
    yield f"{counted(page.total, 'State')}.{more}"


def _state_lines(store: "BaseStore", state: "State") -> Iterator[str]:
    from manifold.schemas.uncertainty import MEANINGS

    yield str(state)
    truncated = ", truncated by the engine" if state.truncated else ""
    facts = {
        "id": state.id,
        "space": state.space,
        "architecture": state.architecture,
        "tensor": f"[{state.rows}, {state.width}] {state.dtype}{truncated}",
        "policy": state.policy,
        "uncertain": state.uncertainty and f"{state.uncertainty}: {MEANINGS[state.uncertainty]}",
        "not searched": state.flag and f"its float32 vector is flagged: {state.flag}",
        "ancestry": state.ancestry,
        "conversation": state.conversation,
        "captured on": state.conversation and _excerpts(store, [state]).excerpts.get(state.id),
        "request": state.request_id,
        "session": state.session,
        "time": f"{_time(state)} UTC",
        "tier": state.tier,
        "source": state.source,
        "hash": state.hash,
        **_tensor_facts(state),
        **_label_facts(state),
    }
    listed = [*facts.items(), *run_facts(store, state)]
    yield from terminal.table((f"  {key}", fact) for key, fact in listed if fact)


def _tensor_facts(state: "State") -> dict[str, object]:
    """Return the facts that can only be had by reading the State's tensor."""
    from manifold.schemas.recipes import Separation

    if state.rows == 1 and state.request_id:  # It has neither sinks nor a recipe.
        return {}
    try:
        sinks, metadata = state.sinks, state.metadata
    except manifold.Damaged as error:
        return {"DAMAGED": error}
    rows = ", ".join(map(str, sinks[:12])) + (", ..." if len(sinks) > 12 else "")
    recipe = re.sub(r"\b([0-9a-f]{8})[0-9a-f]{24}\b", r"\1", str(metadata.get("recipe", "")))
    separation: object = metadata.get("separation")
    with suppress(ValueError):  # An imported file's own label may have that name.
        separation = Separation.model_validate_json(str(separation)).finding
    return {
        "attention sinks": sinks and f"row {rows}: left out of search",
        "recipe": recipe if len(recipe) <= 200 else f"{recipe[:197]}...",
        "sink rows left out": metadata.get("rows_left_out"),
        "separation": separation,
    }


def _label_facts(state: "State") -> dict[str, object]:
    """Return its text and its labels, and for a file of arrays its place there too."""
    from manifold.schemas.metadata import as_text, is_reserved

    try:
        text, metadata = state.text, state.metadata
    except manifold.Damaged as error:
        return {"DAMAGED": error}
    shown = [key for key in metadata if "reading" in metadata or not is_reserved(key)]
    excerpt = f"{text[:197]}..." if text and len(text) > 200 else text
    return {"text": excerpt, **{f"metadata/{key}": as_text(metadata[key]) for key in shown}}


def _time(state: "State") -> str:
    return f"{state.created_at:%Y-%m-%d %H:%M:%S}"


def _summarize(states: "list[State]") -> str:
    def some(values: Iterable[str | None]) -> str:
        distinct = sorted(set(filter(None, values)))
        return ", ".join(distinct[:5]) + (
            f" and {len(distinct) - 5:,} more" if len(distinct) > 5 else ""
        )

    facts = {
        "model": some(state.model for state in states),
        "layers": format_ranges(state.layer for state in states),
        "site": some(state.site for state in states),
        "policy": some(state.policy for state in states),
        "conversation": some(state.conversation for state in states),
        "from": some(state.source for state in states),
        "named": some(state.name for state in states),
    }
    listed = "; ".join(f"{key} {fact}" for key, fact in facts.items() if fact)
    return f"{counted(len(states), 'State')} ({listed})"
