"""Option values that several commands share."""

import re
from pathlib import Path
from typing import Annotated

import typer

import manifold

_NUMBERS = re.compile(r"\s*-?\d{1,10}\s*(,\s*-?\d{1,10}\s*)*")


def parse_numbers(text: str) -> list[int] | None:
    return [int(number) for number in text.split(",")] if _NUMBERS.fullmatch(text) else None


def parse_rows(text: str) -> list[int] | slice:
    if ends := re.fullmatch(r"(-?\d{1,10})?:(-?\d{1,10})?", text):
        return slice(*(int(end) if end else None for end in ends.groups()))
    if (listed := parse_numbers(text)) is None:
        raise typer.BadParameter("--rows takes numbers such as 0,2, or a range such as -10:.")
    return listed


# MERGED: Files that a command writes beside what it prints.


Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a file that exists.")]
HtmlFile = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Also write it as a page.")
]
FigureFile = Annotated[
    Path | None,
    typer.Option("-o", "--output", metavar="FIGURE", help="Also draw it: .svg, .pdf or .png."),
]


def require_writable(
    *,
    figure: Path | None = None,
    page: Path | None = None,
    file: Path | None = None,
    overwrite: bool,
) -> None:
    """Whatever would keep these from being written is found out now, and not after the work."""
    from manifold import extras, files
    from manifold.lab import figures

    if figure:
        figures.image_format(figure)
    if page:
        extras.require("plot", "A page", "jinja2", "matplotlib")
    for path in map(files.local_path, filter(None, (figure, page, file))):
        with files.disk_errors(path):
            files.require_free(path, overwrite=overwrite)
            if not path.absolute().parent.is_dir():
                raise manifold.NotFound(f"There is no folder {path.parent}. Make it first.")


def write_text(path: Path, text: str, *, overwrite: bool) -> None:
    from manifold import files

    with (
        files.disk_errors(path),
        files.write_new_file(files.local_path(path), overwrite=overwrite) as file,
    ):
        file.write(text.encode())
