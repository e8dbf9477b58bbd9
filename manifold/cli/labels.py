"""`manifold annotate`."""

from typing import Annotated, get_args

import typer

from manifold.cli.options import Where
from manifold.cli.session import Session, command
from manifold.schemas.literals import SelectBy
from manifold.validation import counted

_PATTERNS = tuple(f"{field}/" for field in get_args(SelectBy))

app = typer.Typer()


@command(app)
def annotate(
    session: Session,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SELECTION... KEY=VALUE...",
            help="Refs and patterns, and the labels to set. 1, 0.5 and true are not text.",
        ),
    ] = None,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="A label to remove; repeat for more.")
    ] = None,
    where: Where = None,
) -> None:
    """Set or remove labels of States."""
    from manifold.schemas.metadata import parse_pair
    from manifold.schemas.responses import Count

    words = words or []
    pairs = [word for word in words if "=" in word and not word.startswith(_PATTERNS)]
    selection = [word for word in words if word not in pairs]
    changes = [*map(parse_pair, pairs), *((key, None) for key in remove or ())]
    if not ((selection or where) and changes):
        raise typer.BadParameter("Give a selection or --where, and then KEY=VALUE or --remove KEY.")
    if len(dict(changes)) < len(changes):
        raise typer.BadParameter("Give each key once. A label has one value.")
    count = session.open().annotate(selection or None, dict(changes), where=where)
    session.show(Count(count=count), [f"Changed {counted(count, 'State')}."])
