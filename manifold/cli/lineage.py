"""`manifold ancestors`, `descendants`, `path`, `common`, `link`, `unlink` and `root`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from manifold.cli import terminal
from manifold.cli.session import RefArgument, Session, command
from manifold.codecs import graphs
from manifold.errors import NoAncestry
from manifold.validation import counted

if TYPE_CHECKING:
    from manifold.schemas.lineage import Walk
    from manifold.schemas.states import State

app = typer.Typer()

_MAX_INDENT = 60

Format = Literal["tree", "dot", "graphml"]
FormatOption = Annotated[Format, typer.Option("--format", help="How to print it.")]
Kinds = Annotated[
    list[str] | None,
    typer.Option("--kind", help="Only declared, turn, mount, recalled, derived or mapped edges."),
]


@command(app)
def link(
    session: Session,
    parent: RefArgument,
    child: RefArgument,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Do not ask if PARENT is not in the store yet.")
    ] = False,
) -> None:
    """Declare that CHILD came from PARENT.

    PARENT may arrive later if it is a full id.
    """
    from manifold import operations

    store, edges = session.open(), [operations.Link(parent=parent, child=child)]
    try:
        made = store.backend.call(operations.link, edges, yes or not terminal.can_ask())
        for warning in made.warnings:
            terminal.warn(warning)
    except NoAncestry as missing:
        terminal.warn(str(missing))
        typer.confirm("Link it anyway?", abort=True, err=True)
        made = store.backend.call(operations.link, edges)
    (edge,) = made.edges
    state = store.get(edge.child)
    line = f"Linked {edge.parent[:8]} to {state}, whose ancestry is now {state.ancestry}."
    session.show(made, [line])


@command(app)
def unlink(session: Session, parent: RefArgument, child: RefArgument) -> None:
    """Cut the edges from PARENT to CHILD."""
    state = session.open().lineage.unlink(parent, child)
    session.show(state, [f"Unlinked. The ancestry of {state} is now {state.ancestry}."])


@command(app)
def root(session: Session, ref: RefArgument) -> None:
    """Declare that a State has no parents."""
    state = session.open().lineage.declare_root(ref)
    session.show(state, [f"{state} is a root."])


@command(app)
def ancestors(
    session: Session, ref: RefArgument, kinds: Kinds = None, form: FormatOption = "tree"
) -> None:
    """Walk up a State's recorded lineage."""
    walk = session.open().lineage.ancestors(ref, kinds or None)
    _show(session, walk, form, ancestor_lines(walk))


@command(app)
def descendants(
    session: Session, ref: RefArgument, kinds: Kinds = None, form: FormatOption = "tree"
) -> None:
    """Walk down a State's recorded lineage."""
    walk = session.open().lineage.descendants(ref, kinds or None)
    total = _total_line(walk, "descendant", "some recorded child is not in the store")
    _show(session, walk, form, [*_tree_lines(walk, upward=False), total])


@command(app)
def path(session: Session, a: RefArgument, b: RefArgument, form: FormatOption = "tree") -> None:
    """Show the recorded edges that join two States."""
    walk = session.open().lineage.path(a, b)
    steps = {(edge.child, edge.parent): f"↑ {edge.kind}" for edge in walk.edges}
    steps |= {(edge.parent, edge.child): f"↓ {edge.kind}" for edge in walk.edges}
    lines = [
        f"{steps[before.id, state.id]}  {_state_line(state)}"
        for before, state in zip(walk.states, walk.states[1:], strict=False)
    ]
    _show(session, walk, form, [_state_line(walk.start), *lines])


@command(app)
def common(session: Session, a: RefArgument, b: RefArgument) -> None:
    """List the ancestors that two States share."""
    walk = session.open().lineage.common_ancestors(a, b)
    total = _total_line(
        walk, "common ancestor", "some path ends at a State whose origin is unknown"
    )
    session.show(walk, [*map(_state_line, walk.states), total])


def _show(session: Session, walk: "Walk", form: Format, lines: Iterable[str]) -> None:
    if form != "tree":
        if session.as_json:
            raise typer.BadParameter("Give --json or --format, not both.")
        lines = (graphs.to_dot if form == "dot" else graphs.to_graphml)(walk.graph()).split("\n")
    session.show(walk, lines)


def ancestor_lines(walk: "Walk") -> Iterator[str]:
    """Yield a walk up the lineage as a tree, and then its total."""
    yield from _tree_lines(walk, upward=True)
    yield _total_line(walk, "ancestor", "some path ends at a State whose origin is unknown")


def _tree_lines(walk: "Walk", *, upward: bool) -> Iterator[str]:
    """Draw a walk as a tree. A chain runs straight down, and only a fork indents."""
    arrow = "↑" if upward else "↓"
    states = {state.id: state for state in (walk.start, *walk.states)}
    # From each State: the text of each step, and the State that it leads to.
    steps: defaultdict[str, list[tuple[str, str | None]]] = defaultdict(list)
    for edge in walk.edges:
        near, far = (edge.child, edge.parent) if upward else (edge.parent, edge.child)
        space = f"  {states[far].space}" if edge.kind == "mapped" else ""
        steps[near].append((f"{arrow} {edge.kind}  {_state_line(states[far])}{space}", far))
    for gap in walk.gaps:
        steps[gap.state].append((f"{arrow} GAP  {gap.missing} {gap.reason}", None))

    shown: set[str | None] = set()
    pending: list[tuple[str, str, str | None]] = [(_state_line(walk.start), "", walk.start.id)]
    while pending:
        line, indent, node = pending.pop()
        yield f"{line}  (see above)" if node and node in shown else line
        if node is None or node in shown:
            continue
        shown.add(node)
        for number, (text, beyond) in enumerate(reversed(steps[node])):
            fork, below = ("└─", "  ") if number == 0 else ("├─", "│ ")
            if len(steps[node]) == 1:
                fork = below = ""
            pending.append((indent + fork + text, (indent + below)[-_MAX_INDENT:], beyond))


def _state_line(state: "State") -> str:
    return "  ".join(filter(None, [str(state), state.request_id, f"[{state.ancestry}]"]))


def _total_line(walk: "Walk", noun: str, why_incomplete: str) -> str:
    total = counted(len(walk.states), noun)
    return f"{total}." if walk.complete else f"{total}, but incomplete: {why_incomplete}."
