"""The `@command` decorator, and the `Session` that it hands to every command."""

import functools
import inspect
import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import manifold
from manifold.cli import terminal

if TYPE_CHECKING:
    from pydantic import BaseModel

    from manifold.store import BaseStore

StoreOption = Annotated[
    str | None,  # A Path would take a slash out of s3://.
    typer.Option(
        "--store",
        metavar="FOLDER|URL",
        help="A store, or its server. Default: $MANIFOLD_STORE, else your data folder.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
RefArgument = Annotated[
    str,
    typer.Argument(help="A name, an id (8 digits or more) or a request id; REF@31 for a layer."),
]

Command = Callable[..., None]

_REPLY_SECONDS = 24 * 3600  # Verifying a large store takes long, and Ctrl-C is at hand.


def data_folder() -> Path:
    """Return the user's data folder for Manifold, which holds the default store."""
    import platformdirs

    return platformdirs.user_data_path("manifold", appauthor=False)


def env_key(variable: str) -> str | None:
    """Read a key from the environment, less the line break that a file may have left on it."""
    return os.environ.get(variable, "").strip() or None


@dataclass(frozen=True)
class Session:
    """The global options of one run of a command: `--store` and `--json`."""

    store: Path | str | None
    as_json: bool

    @property
    def store_path(self) -> str:
        """The store that `--store` names, else MANIFOLD_STORE, else the default one."""
        return str(self.store or os.environ.get("MANIFOLD_STORE") or data_folder() / "store")

    @property
    def is_remote(self) -> bool:
        return self.store_path.strip().lower().startswith(("http://", "https://"))

    def open(self, *, create: bool = False) -> "BaseStore":
        """Connect to the store's server, or else `open_folder`."""
        if self.is_remote:
            key = env_key("MANIFOLD_API_KEY")
            return manifold.connect(self.store_path, key, timeout=_REPLY_SECONDS)
        return self.open_folder(create=create)

    def require_folder(self, what: str = "That", other_cure: str = "") -> None:
        """Raise InvalidInput if the store is a server, which `what` cannot work with."""
        if self.is_remote:
            raise manifold.InvalidInput(
                f"{what} needs the store's own disk, and the store is given as a server's URL. "
                f"Run it on that server's machine, with --store FOLDER. {other_cure}".rstrip()
            )

    def open_folder(self, *, create: bool = False) -> "manifold.Store":
        """Open the store's folder. Raises NotFound if there is none, unless `create` is true."""
        self.require_folder()
        return manifold.open(self.store_path, create=create)

    def show(self, document: "BaseModel", lines: Iterable[str]) -> None:
        """Print the document under --json, else the lines."""
        if self.as_json:
            print(json.dumps(document.model_dump(mode="json"), allow_nan=False), flush=True)
        else:
            terminal.show(lines)

    def fail(self, error: manifold.ManifoldError) -> None:
        """Print an error, as JSON too under --json, and exit with status 1."""
        from manifold.schemas.responses import ErrorResponse

        self.show(ErrorResponse.of(error), [])
        terminal.warn(str(error))
        raise typer.Exit(1)


def command(
    app: typer.Typer,
    name: str | None = None,
    *,
    slow: str | None = None,
    needs_folder: bool = False,
) -> Callable[[Command], Command]:
    """Register a function as a command. Its first parameter takes the Session.

    The command gains --store and --json, so that they work after its name as well as before it. A
    ManifoldError ends it with a message, and no traceback.

    Args:
        app: The group that it joins.
        name: Its name, if that is not the function's.
        slow: What to tell the user if it takes long.
        needs_folder: It calls `open_folder`, so refuse a server before any slow work.
    """

    def register(function: Command) -> Command:
        def run(
            context: typer.Context,
            *,
            store: StoreOption = None,
            as_json: JsonOption = False,
            **arguments: Any,
        ) -> None:
            session = Session(store or context.obj.store, as_json or context.obj.as_json)
            try:
                if needs_folder:
                    session.require_folder(f"`{context.command_path}`")
                with terminal.explaining_delay(slow):
                    function(session, **arguments)
            except manifold.ManifoldError as error:
                session.fail(error)

        # Typer reads options from a signature, so `run` gets the function's and the shared ones.
        context, *shared, _ = inspect.signature(run).parameters.values()
        _, *own = inspect.signature(function).parameters.values()
        functools.update_wrapper(run, function, assigned=("__name__", "__doc__"))
        run.__signature__ = inspect.Signature([context, *own, *shared])  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in (context, *own, *shared)}
        app.command(name)(run)
        return function

    return register
