"""The `manifold` command. Each subcommand parses its options, calls the library and prints.

A command's docstring is its help text. Commands import the library only when they run, which keeps
`--help` quick.
"""

import atexit
import gc
import io
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import manifold
from manifold.cli import (
    adapters,
    backup,
    checkpoints,
    conversations,
    demo,
    derive,
    engine,
    experiments,
    gateway,
    geometry,
    ingest,
    labels,
    lineage,
    maps,
    merge,
    models,
    propositions,
    recall,
    runs,
    search,
    serve,
    states,
    studies,
    verify,
)
from manifold.cli.session import JsonOption, Session, StoreOption

# `manifold --help` lists only the commands that are named here.
SECTIONS = {
    "Start here": ("demo", "serve"),
    "Store States": ("ingest", "ls", "show", "name", "annotate", "rm", "model", "derive", "export"),
    "Find them by their tensors": ("neighbors", "mutual", "positions", "compare"),
    "Find them by what was said": ("recall", "find", "turns", "forget", "propositions", "eval"),
    "Conversations": ("conversations", "history", "scope", "remember"),
    "Lineage": ("ancestors", "descendants", "path", "common", "link", "unlink", "root"),
    "Run a model": ("capture", "generate", "recalled", "receipts", "engine", "gateway"),
    "Checkpoints": ("checkpoint", "compact", "checkpoints"),
    "Study it": ("experiment", "geometry", "map", "adapter"),
    "Keep them safe": ("push", "pull", "merge", "status", "snapshots", "prune", "verify"),
    "For agents": ("mcp",),
}


class _SectionedHelp(TyperGroup):
    """Lists the commands by task, under the headings of `SECTIONS`."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        widest = max(map(len, self.commands))
        room = formatter.width - widest - 4
        for title, names in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(n.ljust(widest), self.commands[n].get_short_help_str(room)) for n in names]
                )


app = typer.Typer(
    cls=_SectionedHelp,
    help="Store, search and trace a transformer's residual-stream activations (States).",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for module in (backup, demo, ingest, lineage, recall, runs, search, serve, states, verify):
    app.add_typer(module.app)
app.add_typer(checkpoints.app)
app.add_typer(conversations.app)
app.add_typer(gateway.app)
app.add_typer(merge.app)
app.add_typer(labels.app)
app.add_typer(propositions.eval_app)
app.add_typer(adapters.app, name="adapter")
app.add_typer(derive.app, name="derive")
app.add_typer(engine.app, name="engine")
app.add_typer(experiments.app, name="experiment")
geometry.app.add_typer(studies.app)
app.add_typer(geometry.app, name="geometry")
app.add_typer(maps.app, name="map")
app.add_typer(models.app, name="model")
app.add_typer(propositions.app, name="propositions")


def _print_version(requested: bool) -> None:
    if requested:
        print(f"manifold {manifold.__version__}")
        raise typer.Exit


@app.callback()
def _shared_options(
    context: typer.Context,
    store: StoreOption = None,
    as_json: JsonOption = False,
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    context.obj = Session(store, as_json)


def main() -> None:
    """Run the command line. This is the console script's entry point."""
    # Lance would print its own log beside the sentence that explains the failure.
    os.environ.setdefault("LANCE_LOG", "error")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Importing torch makes a million objects that live to the end, and each full collection walks
    # them all. Make those rarer, and skip the ones at exit. Young garbage goes as soon as ever.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(gc.freeze)
    app(prog_name="manifold")
