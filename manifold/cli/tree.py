"""A walk, drawn for a terminal. A chain runs straight down, and only a fork indents."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from manifold.schemas.lineage import Walk
    from manifold.schemas.states import State

_DEEPEST_INDENT = 60


def describe(state: "State") -> str:
    return "  ".join(filter(None, [str(state), state.request_id, f"[{state.ancestry}]"]))


def draw(walk: "Walk", *, upward: bool) -> Iterator[str]:
    arrow = "↑" if upward else "↓"
    states = {state.id: state for state in (walk.start, *walk.states)}
    # From each State: the text of each step, and the State that it leads to.
    steps: defaultdict[str, list[tuple[str, str | None]]] = defaultdict(list)
    for edge in walk.edges:
        near, far = (edge.child, edge.parent) if upward else (edge.parent, edge.child)
        space = f"  {states[far].space}" if edge.kind == "mapped" else ""
        steps[near].append((f"{arrow} {edge.kind}  {describe(states[far])}{space}", far))
    for gap in walk.gaps:
        steps[gap.state].append((f"{arrow} GAP  {gap.missing} {gap.reason}", None))

    shown: set[str | None] = set()
    pending: list[tuple[str, str, str | None]] = [(describe(walk.start), "", walk.start.id)]
    while pending:
        line, indent, node = pending.pop()
        yield f"{line}  (see above)" if node and node in shown else line
        if node is None or node in shown:
            continue
        shown.add(node)
        for number, (text, beyond) in enumerate(reversed(steps[node])):
            fork, below = ("└─", "  ") if number == 0 else ("├─", "│ ")
            if len(steps[node]) == 1:
                fork = below = ""
            pending.append((indent + fork + text, (indent + below)[-_DEEPEST_INDENT:], beyond))
