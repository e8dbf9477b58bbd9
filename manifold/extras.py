"""The packages that the base install leaves out."""

from importlib import import_module
from typing import Literal

from manifold.errors import Unavailable

Extra = Literal["torch", "embed", "plot", "ray", "mcp"]


def require(extra: Extra, purpose: str, *packages: str) -> None:
    """`purpose` opens the sentence: "Running a model"."""
    for package in packages:
        try:
            import_module(package)
        except ImportError as error:
            raise missing(extra, purpose, package, str(error)) from None


def missing(extra: Extra, purpose: str, needed: str, problem: str) -> Unavailable:
    return Unavailable(
        f"{purpose} needs {needed}, from the `{extra}` extra ({problem}). In Manifold's clone, "
        f"run: pip install '.[{extra}]' (for a wheel, put its path in place of the dot)"
    )
