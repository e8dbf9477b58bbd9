"""`manifold conversations`, `history`, `scope` and `remember`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from manifold.cli import terminal
from manifold.cli.session import Session, command
from manifold.validation import counted

if TYPE_CHECKING:
    from manifold.schemas.turns import Conversation

app = typer.Typer()

OneScope = Annotated[str | None, typer.Option(help="Only this scope's; '' for the unscoped.")]


@command(app)
def conversations(
    session: Session,
    scope: OneScope = None,
    limit: Annotated[int, typer.Option(help="How many to list.")] = 50,
    after: Annotated[str | None, typer.Option(help="Where the last listing stopped.")] = None,
) -> None:
    """List conversations, newest first."""
    from manifold import operations

    page = session.open().backend.call(operations.list_conversations, scope, after, limit)
    total = counted(page.total, "conversation")
    more = f"{len(page.conversations):,} of {total}. For the next, add --after {page.next}."
    session.show(page, [*table_lines(page.conversations), more if page.next else f"{total}."])


@command(app)
def history(
    session: Session,
    ref: Annotated[str, typer.Argument(help="A State, a reply's id, or a turn such as chat#4.")],
    scope: OneScope = None,
) -> None:
    """Show the messages that led to a State, across branches."""
    from manifold import operations
    from manifold.codecs import chat

    found = session.open().backend.call(operations.get_history, ref, scope)
    messages = chat.parse_messages(found.messages) if found.messages else []
    session.show(found, [f"{message.speaker}: {message.text}" for message in messages])


@command(app)
def scope(
    session: Session,
    names: Annotated[list[str], typer.Argument(metavar="CONVERSATION...", help="Their names.")],
    to: Annotated[str, typer.Option("--set", metavar="SCOPE", help="Whose they are.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="Also move those that have another scope.")
    ] = False,
) -> None:
    """Assign conversations, with their branches, to a scope."""
    from manifold.schemas.turns import ConversationList

    listed = session.open().set_scope(names, to, replace=replace)
    total = f"Assigned {counted(len(listed), 'conversation')}."
    session.show(ConversationList(conversations=listed), [*table_lines(listed), total])


@command(app)
def remember(
    session: Session,
    text: Annotated[str, typer.Argument(help="A statement, as the user would make it.")],
    scope: Annotated[str | None, typer.Option(help="Whose it is.")] = None,
) -> None:
    """Store a statement for recall to find."""
    with session.open(create=True) as store:
        turn = store.remember(text, scope=scope)
    session.show(turn, [f"Stored as the conversation {turn.conversation}."])


def table_lines(listed: list["Conversation"]) -> Iterator[str]:
    """Yield a table of conversations."""
    header = ("conversation", "scope", "turns", "States", "updated", "branched from", "begins")
    rows = [
        (c.name, c.scope, c.turns, c.states, c.updated, c.branched_from, _opening(c))
        for c in listed
    ]
    return terminal.table([header, *rows] if rows else [], right=(2, 3))


def _opening(conversation: "Conversation") -> str | None:
    from manifold.schemas.display import one_line

    if conversation.opening:
        return f'"{one_line(conversation.opening, 40)}"'
    return "erased" if conversation.erased else None
