"""`manifold --help`, by task."""

from typing import Any

from typer.core import TyperGroup

SECTIONS = {
    "Start here": ("demo", "serve"),
    "Store States": ("ingest", "ls", "show", "name", "rm", "model", "derive", "export"),
    "Find them by their tensors": ("neighbors", "mutual", "positions", "compare"),
    "Find them by what was said": ("recall", "find", "turns", "forget", "propositions", "eval"),
    "Lineage": ("ancestors", "descendants", "path", "common", "link", "unlink", "root"),
    "Run a model": ("capture", "generate", "receipts", "engine", "gateway"),
    "Study it": ("experiment", "geometry", "map", "adapter"),
    "Keep them safe": ("push", "pull", "status", "snapshots", "verify"),
    "For agents": ("mcp",),
}


class InSections(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        widest = max(map(len, self.commands))
        room = formatter.width - widest - 4
        for title, names in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(n.ljust(widest), self.commands[n].get_short_help_str(room)) for n in names]
                )
