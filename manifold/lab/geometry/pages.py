"""A lens or a study as one HTML file, which needs no network."""

from pathlib import Path

from manifold.lab import figures
from manifold.lab.geometry import drawing, wording
from manifold.schemas import checks, extras
from manifold.schemas.errors import InvalidInput
from manifold.schemas.studies import Lens, Study


def html(found: Lens | Study) -> str:
    """A lens as a coloured table, or a study with its figures. It needs the `plot` extra."""
    if not isinstance(found, Lens | Study):
        raise InvalidInput(f"{checks.quoted(found)} has no page. Give a lens or a study.")
    extras.require("plot", "A page", "jinja2")
    import jinja2

    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return pages.get_template("page.html").render(
        found=found,
        is_study=isinstance(found, Study),
        wording=wording,
        svg=lambda finding: figures.svg(drawing.figure(finding)),
    )
