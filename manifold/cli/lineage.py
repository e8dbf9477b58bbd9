"""The lineage commands."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from manifold.cli import tree
from manifold.cli.session import RefArgument, Session, command
from manifold.codecs import graphs
from manifold.validation import counted

if TYPE_CHECKING:
    from manifold.schemas.lineage import Walk

app = typer.Typer()

Format = Literal["tree", "dot", "graphml"]
FormatOption = Annotated[Format, typer.Option("--format", help="How to print it.")]
Kinds = Annotated[
    list[str] | None,
    typer.Option("--kind", help="Follow only declared, turn, mount, derived or mapped edges."),
]


@command(app)
def link(session: Session, parent: RefArgument, child: RefArgument) -> None:
    """Declare that CHILD came from PARENT."""
    from manifold.schemas.responses import EdgeList

    store = session.open()
    edge = store.lineage.link(parent, child)
    state = store.get(edge.child)
    line = f"Linked {edge.parent[:8]} to {state}, whose ancestry is now {state.ancestry}."
    session.show(EdgeList(edges=[edge]), [line])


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


def ancestor_lines(walk: "Walk") -> Iterator[str]:
    yield from tree.draw(walk, upward=True)
    yield _count(walk, "ancestor", "some path ends at a State whose origin is unknown")


@command(app)
def descendants(
    session: Session, ref: RefArgument, kinds: Kinds = None, form: FormatOption = "tree"
) -> None:
    """Walk down a State's recorded lineage."""
    walk = session.open().lineage.descendants(ref, kinds or None)
    total = _count(walk, "descendant", "some recorded child is not in the store")
    _show(session, walk, form, [*tree.draw(walk, upward=False), total])


@command(app)
def path(session: Session, a: RefArgument, b: RefArgument, form: FormatOption = "tree") -> None:
    """Show the recorded edges that join two States."""
    walk = session.open().lineage.path(a, b)
    steps = {(edge.child, edge.parent): f"↑ {edge.kind}" for edge in walk.edges}
    steps |= {(edge.parent, edge.child): f"↓ {edge.kind}" for edge in walk.edges}
    lines = [
        f"{steps[before.id, state.id]}  {tree.describe(state)}"
        for before, state in zip(walk.states, walk.states[1:], strict=False)
    ]
    _show(session, walk, form, [tree.describe(walk.start), *lines])


@command(app)
def common(session: Session, a: RefArgument, b: RefArgument) -> None:
    """List the ancestors that two States share."""
    walk = session.open().lineage.common_ancestors(a, b)
    total = _count(walk, "common ancestor", "some path ends at a State whose origin is unknown")
    session.show(walk, [*map(tree.describe, walk.states), total])


def _count(walk: "Walk", noun: str, shortfall: str) -> str:
    total = counted(len(walk.states), noun)
    return f"{total}." if walk.complete else f"{total}, but incomplete: {shortfall}."


def _show(session: Session, walk: "Walk", form: Format, lines: Iterable[str]) -> None:
    if form != "tree":
        if session.as_json:
            raise typer.BadParameter("Give --json or --format, not both.")
        lines = (graphs.to_dot if form == "dot" else graphs.to_graphml)(walk.graph()).split("\n")
    session.show(walk, lines)
