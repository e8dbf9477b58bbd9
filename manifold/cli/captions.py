"""What a table says that each State was captured on."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import manifold

if TYPE_CHECKING:
    from manifold.schemas.states import State


def of(store: "manifold.Store", states: "Iterable[State]", most: int = 48) -> dict[str, str | None]:
    """Its prompt, in quotes. Where no text is stored, its request or its file."""
    from manifold.storage import excerpts

    listed = list(states)
    said = excerpts.of(store._storage, [state.id for state in listed])
    quoted = {state_id: f'"{excerpts.one_line(text, most)}"' for state_id, text in said.items()}
    return {state.id: quoted.get(state.id) or state.request_id or state.source for state in listed}
