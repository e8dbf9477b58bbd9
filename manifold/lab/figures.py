"""matplotlib, without pyplot's global state."""

import io
from typing import TYPE_CHECKING

from manifold.schemas.errors import Unavailable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figure(width: float, height: float) -> "Figure":
    """Sizes are in inches."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise Unavailable(
            f"Plots need matplotlib, from the `plot` extra ({error}). In Manifold's clone, run: "
            "pip install '.[plot]'"
        ) from None
    return Figure((width, height), layout="constrained")


def svg(drawn: "Figure") -> str:
    """An element to put in a page. The same figure gives the same text."""
    import matplotlib

    with matplotlib.rc_context({"svg.hashsalt": "manifold", "svg.fonttype": "none"}):
        drawn.savefig(content := io.StringIO(), format="svg", metadata={"Date": None})
    return "<svg" + content.getvalue().partition("<svg")[2]
