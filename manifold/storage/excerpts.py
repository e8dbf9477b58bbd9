"""A line that tells what a State is about, for lists."""

from collections.abc import Sequence

from manifold.schemas import limits
from manifold.schemas.errors import TooLarge
from manifold.storage.storage import Storage

_LENGTH = 120


def of(storage: Storage, ids: Sequence[str]) -> dict[str, str]:
    """The start of each State's last prompt, or else of its reply. A State may have neither."""
    if len(ids) > limits.PAGE:
        raise TooLarge(f"That is over {limits.PAGE:,} States. Ask for the rest in another call.")
    with storage.read():
        # More than is shown, since runs of space shrink to one.
        openings = storage.turns.openings(ids, 8 * _LENGTH)
    return {state: line for state, text in openings.items() if (line := one_line(text, _LENGTH))}


def one_line(text: str, most: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else f"{line[: most - 1]}…"
