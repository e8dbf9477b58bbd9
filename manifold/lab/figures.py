"""Create and save matplotlib figures without pyplot's global state, and render HTML pages."""

import io
import os
import re
import textwrap
import threading
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from manifold import extras, files, validation
from manifold.errors import InvalidInput

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
"""Okabe and Ito's palette, which readers with any colour vision can tell apart."""

# Without a date, the same figure gives the same bytes.
_METADATA: dict[str, dict[str, Any]] = {
    "svg": {"Date": None},
    "pdf": {"CreationDate": None},
    "png": {},
}
_MISSING_GLYPH = r"Glyph \d+ .*missing from|Matplotlib currently does not support"
_RC_LOCK = threading.Lock()
"""matplotlib's settings belong to the whole process."""


def new_figure(width: float, height: float) -> "Figure":
    """Create an empty figure, with its size in inches."""
    extras.require("plot", "A figure", "matplotlib")
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def add_caption(figure: "Figure", sentences: Iterable[object]) -> None:
    """Put sentences under a figure, which grows to hold them, so that they travel with it."""
    width, height = figure.get_size_inches()
    texts = (validation.escape(str(each)).replace("`", "") for each in sentences)
    if lines := [line for text in texts for line in textwrap.wrap(text, int(17 * width))]:
        figure.set_size_inches(width, height + 0.1 + 0.135 * len(lines))
        figure.supxlabel("\n".join(lines), x=0.01, ha="left", size=7, parse_math=False)


def to_svg(figure: "Figure") -> str:
    """Render a figure as an `<svg>` element to put in a page."""
    return "<svg" + _encode(figure, "svg").decode().partition("<svg")[2]


def image_format(path: str | os.PathLike[str]) -> str:
    """Return the format that a path's suffix names: `svg`, `pdf` or `png`.

    Call it before long work, so that a bad name or a missing extra is refused first.
    """
    extras.require("plot", "A figure", "matplotlib")
    suffix = files.local_path(path).suffix.lower().removeprefix(".")
    if suffix not in _METADATA:
        raise InvalidInput(
            f"{validation.quoted(os.fspath(path))} names no kind of figure. End it in .svg, .pdf "
            "or .png."
        )
    return suffix


def save(figure: "Figure", path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a figure to a file, in the format that its suffix names."""
    content, target = _encode(figure, image_format(path)), files.local_path(path)
    with files.disk_errors(target), files.write_new_file(target, overwrite=overwrite) as file:
        file.write(content)


def render_page(template: Path, context: Mapping[str, object]) -> str:
    """Fill in a Jinja template, escaping every value that it does not mark as safe."""
    extras.require("plot", "A page", "jinja2")
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),  # For report.html, the shared parts.
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.from_string(template.read_text(encoding="utf-8")).render(context)


def _encode(figure: "Figure", suffix: str) -> bytes:
    import matplotlib

    # Text stays text, which journals ask for.
    with (
        _RC_LOCK,
        warnings.catch_warnings(record=True) as caught,
        matplotlib.rc_context(
            {"svg.hashsalt": "manifold", "svg.fonttype": "none", "pdf.fonttype": 42}
        ),
    ):
        warnings.filterwarnings("always", _MISSING_GLYPH)
        figure.savefig(content := io.BytesIO(), format=suffix, dpi=200, metadata=_METADATA[suffix])
    others = [each for each in caught if not re.match(_MISSING_GLYPH, str(each.message))]
    for each in others:
        warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    # An SVG's text is drawn in its reader's fonts.
    if len(others) < len(caught) and suffix != "svg":
        warnings.warn(
            f"The font lacks some characters, which are boxes in this {suffix.upper()}. Save it "
            "as .svg, or set matplotlib's font.family to a font that has them.",
            stacklevel=3,
        )
    return content.getvalue()
