"""Files that a command writes beside what it prints."""

from pathlib import Path
from typing import Annotated

import typer

import manifold

Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a file that exists.")]
Page = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Also write it as a page.")
]
Figure = Annotated[
    Path | None,
    typer.Option("-o", "--output", metavar="FIGURE", help="Also draw it: .svg, .pdf or .png."),
]


def require_room(
    *,
    figure: Path | None = None,
    page: Path | None = None,
    file: Path | None = None,
    overwrite: bool,
) -> None:
    """Whatever would keep these from being written is found out now, and not after the work."""
    from manifold.export import files
    from manifold.lab import figures
    from manifold.schemas import extras

    if figure:
        figures.format_of(figure)
    if page:
        extras.require("plot", "A page", "jinja2", "matplotlib")
    for path in map(files.local_path, filter(None, (figure, page, file))):
        with files.disk_errors(path):
            files.require_free(path, overwrite=overwrite)
            if not path.absolute().parent.is_dir():
                raise manifold.NotFound(f"There is no folder {path.parent}. Make it first.")


def write(path: Path, text: str, *, overwrite: bool) -> None:
    from manifold.export import files

    with files.disk_errors(path), files.whole(files.local_path(path), overwrite=overwrite) as file:
        file.write(text.encode())
