"""`manifold ls`, `show`, `name` and `rm`."""

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, get_args

import typer

import manifold
from manifold.cli import terminal
from manifold.cli.receipts import run_facts
from manifold.cli.session import RefArgument, Session, command
from manifold.schemas.literals import SelectBy, Site
from manifold.validation import counted, format_ranges

if TYPE_CHECKING:
    from manifold.schemas.responses import StatePage
    from manifold.schemas.states import State


# MERGED: What a table says that each State was captured on.


def captions(
    store: "manifold.Store", states: "Iterable[State]", most: int = 48
) -> dict[str, str | None]:
    """Its prompt, in quotes. Where no text is stored, its request or its file."""
    from manifold.storage import browse

    listed = list(states)
    said = browse.excerpts(store.storage, [state.id for state in listed])
    quoted = {state_id: f'"{browse.one_line(text, most)}"' for state_id, text in said.items()}
    return {state.id: quoted.get(state.id) or state.request_id or state.source for state in listed}


app = typer.Typer()


@command(app)
def ls(
    session: Session,
    model: Annotated[str | None, typer.Option(help="Only this model's States.")] = None,
    layer: Annotated[int | None, typer.Option(help="Only this layer's.")] = None,
    site: Annotated[Site | None, typer.Option(help="Only this site's.")] = None,
    named_only: Annotated[bool, typer.Option("--named-only", help="Only named States.")] = False,
    limit: Annotated[int, typer.Option(help="States on a page.")] = 1000,
    after: Annotated[str | None, typer.Option(help="Go on from the page before.")] = None,
) -> None:
    """List States, in order of arrival."""
    store = session.open()
    page = store.page(model, named_only, layer=layer, site=site, after=after, limit=limit)
    session.show(page, _listing(store, page))


def _listing(store: "manifold.Store", page: "StatePage") -> Iterator[str]:
    header = ("id", "name", "model", "layer", "policy", "rows", "ancestry", "time (UTC)")
    said = captions(store, page.states, 32)
    rows = [
        (s.id[:8], s.name, s.model, s.layer, s.policy, s.rows, s.ancestry, _time(s), said[s.id])
        for s in page.states
    ]
    if rows:
        yield from terminal.table([(*header, "captured on"), *rows], right=(3, 5))
    more = f" Showing {len(rows):,}; go on with --after {page.next}." if page.next else ""
    yield f"{counted(page.total, 'State')}.{more}"


@command(app)
def show(session: Session, ref: RefArgument) -> None:
    """Show a State's provenance."""
    store = session.open()
    state = store.get(ref)
    session.show(state, _details(store, state))


def _details(store: "manifold.Store", state: "State") -> Iterator[str]:
    from manifold.storage import browse

    yield str(state)
    truncated = ", truncated by the engine" if state.truncated else ""
    facts = {
        "id": state.id,
        "space": state.space,
        "architecture": state.architecture,
        "tensor": f"[{state.rows}, {state.width}] {state.dtype}{truncated}",
        "policy": state.policy,
        "not searched": state.flag and f"its float32 vector is flagged: {state.flag}",
        "ancestry": state.ancestry,
        "conversation": state.conversation,
        "captured on": browse.excerpts(store.storage, [state.id]).get(state.id),
        "request": state.request_id,
        "session": state.session,
        "time": f"{_time(state)} UTC",
        "tier": state.tier,
        "source": state.source,
        "hash": state.hash,
        **_from_its_tensor(state),
    }
    listed = [*facts.items(), *run_facts(store, state)]
    yield from terminal.table((f"  {key}", fact) for key, fact in listed if fact)


def _from_its_tensor(state: "State") -> dict[str, object]:
    if state.rows == 1 and state.request_id:  # It has neither sinks nor a recipe.
        return {}
    try:
        sinks, metadata = state.sinks, state.metadata
    except manifold.Damaged as error:
        return {"DAMAGED": error}
    rows = ", ".join(map(str, sinks[:12])) + (", ..." if len(sinks) > 12 else "")
    recipe = re.sub(r"\b([0-9a-f]{8})[0-9a-f]{24}\b", r"\1", metadata.get("recipe", ""))
    return {
        "attention sinks": sinks and f"row {rows}: over ten times the median norm",
        "recipe": recipe if len(recipe) <= 200 else f"{recipe[:197]}...",
        "sink rows left out": metadata.get("rows_left_out"),
        "separation": metadata.get("separation"),
        **{f"metadata/{key}": text for key, text in metadata.items() if "reading" in metadata},
    }


def _time(state: "State") -> str:
    return f"{state.created_at:%Y-%m-%d %H:%M:%S}"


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
        list[str], typer.Argument(metavar="REF...", help="Refs, or patterns such as source/a.npz.")
    ],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove more than one State.")] = False,
    erase: Annotated[
        bool, typer.Option("--erase", help="Take its tensor and text off the disk for good.")
    ] = False,
) -> None:
    """Remove States, all or none. Their children become `broken`."""
    from manifold.schemas.responses import StateList

    store = session.open()
    if erase:
        if len(refs) > 1 or refs[0].startswith(tuple(f"{by}/" for by in get_args(SelectBy))):
            raise typer.BadParameter("--erase takes one ref, and no pattern.")
        done = store.erase(refs[0])
        told = f"Erased {done.state[:8]} and the text of {counted(done.turns, 'turn')}."
        session.show(done, [told, *(f"REMAINS: {each}" for each in done.remains), *done.notes])
        raise typer.Exit(1 if done.remains else 0)
    if yes:
        states = store.remove_many(refs)
        session.show(StateList(states=states), [f"Removed {_described(states)}."])
        return
    if len(states := store.select(refs)) > 1:
        raise manifold.InvalidInput(f"That would remove {_described(states)}. Add --yes to do it.")
    state = store.remove(states[0])
    session.show(state, [f"Removed {state} from {state.space}."])


def _described(states: "list[State]") -> str:
    def some(values: Iterable[str | None]) -> str:
        found = sorted(set(filter(None, values)))
        return ", ".join(found[:5]) + (f" and {len(found) - 5:,} more" if len(found) > 5 else "")

    facts = {
        "model": some(state.model for state in states),
        "layers": format_ranges(state.layer for state in states),
        "site": some(state.site for state in states),
        "policy": some(state.policy for state in states),
        "from": some(state.source for state in states),
        "named": some(state.name for state in states),
    }
    listed = "; ".join(f"{key} {fact}" for key, fact in facts.items() if fact)
    return f"{counted(len(states), 'State')} ({listed})"
