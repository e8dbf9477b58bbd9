"""The checks on what a VllmEngine is given."""

import os
from pathlib import Path

from manifold.schemas import checks
from manifold.schemas.errors import InvalidInput

Folder = str | os.PathLike[str]

_LONGEST_WAIT = 10**6


def folder(given: Folder) -> Path:
    return Path(os.path.abspath(Path(given).expanduser()))  # noqa: PTH100 - keeps symlinks as given


def far_path(given: Folder) -> str:
    """A path on the engine's machine, which expands no `~` and has its own working folder."""
    if not str(given).startswith("/"):
        raise InvalidInput(
            f"The path map leads to {checks.quoted(str(given))}. Give the folder's absolute path "
            "on the engine's machine."
        )
    return str(given)


def seconds(given: float, name: str) -> float:
    if not isinstance(given, int | float) or not 0 < given <= _LONGEST_WAIT:
        raise InvalidInput(
            f"{name} is {checks.quoted(given)}. Give seconds, above 0 and up to {_LONGEST_WAIT:,}."
        )
    return given
