"""Check for the optional dependencies, and say how to install one that is missing."""

from importlib import import_module
from typing import Literal

from manifold.errors import Unavailable

Extra = Literal["torch", "embed", "plot", "ray", "mcp"]


def require(extra: Extra, purpose: str, *packages: str) -> None:
    """Import the packages, or raise `Unavailable` with the command that installs their extra.

    `purpose` opens the message, as in "Running a model".
    """
    for package in packages:
        try:
            import_module(package)
        except ImportError as error:
            raise missing(extra, purpose, package, str(error)) from None


def missing(extra: Extra, purpose: str, needed: str, problem: str) -> Unavailable:
    """Build the error that says that `purpose` needs the package `needed`, and how to get it."""
    return Unavailable(
        f"{purpose} needs {needed}, from the `{extra}` extra ({problem}). In Manifold's clone, "
        f"run: pip install '.[{extra}]' (for a wheel, put its path in place of the dot)"
    )
