"""The MCP tools. Most offer one of `manifold.operations`, with a description for agents."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, Field, create_model

from manifold import limits, operations
from manifold.backend import Operation, Request
from manifold.errors import InvalidInput
from manifold.schemas import responses
from manifold.schemas.base import FailFastList, Record, validated
from manifold.schemas.literals import PropositionKind
from manifold.schemas.mounts import Receipt
from manifold.schemas.responses import BoundTurns
from manifold.schemas.states import State, ref_text
from manifold.schemas.turns import Turn
from manifold.store import BaseStore

_RECEIPTS_SHOWN = 20

RefText = Annotated[
    str,
    Field(description="A name, an id (8 digits or more) or a request id. REF@31 picks a layer."),
]
OneScope = Annotated[str | None, Field(description="Keep to this user's words.")]
Count = Annotated[int, Field(ge=1, le=limits.TOOL_ITEMS, strict=True)]
"""A number of results that fits in an agent's context."""


@dataclass(frozen=True)
class Tool:
    """A tool as the server lists and runs it."""

    name: str
    description: str
    arguments: type[BaseModel]
    result: type[BaseModel]
    run: Callable[..., BaseModel]
    """Takes the store, and the checked arguments by name."""
    read_only: bool = True
    destructive: bool = False
    idempotent: bool = True

    def bound_to(self, scope: str) -> "Tool":
        """Return the tool with its argument `scope` fixed, and out of an agent's reach."""
        fields: dict[str, Any] = {
            name: (field.annotation, field)
            for name, field in self.arguments.model_fields.items()
            if name != "scope"
        }
        arguments = create_model(self.name, __base__=Request, **fields)
        return replace(self, arguments=arguments, run=partial(self.run, scope=scope))


def from_operation(
    name: str,
    operation: Operation[..., Any],
    description: str,
    fields: Sequence[str] = (),
    overrides: Mapping[str, Any] = {},
    *,
    check: Callable[[Mapping[str, Any]], None] | None = None,
    destructive: bool = False,
) -> Tool:
    """Offer an operation as a tool.

    Args:
        name: The tool's name.
        operation: What it runs. A `ref` in its path is always an argument.
        description: What an agent reads.
        fields: The arguments that agents get just as the operation declares them.
        overrides: Arguments with a narrower `(type, default)` for agents.
        check: Raises if the arguments do not fit together.
        destructive: Whether it may overwrite something.
    """
    declared = operation.request.model_fields
    arguments: dict[str, Any] = {"ref": (RefText, ...)} if operation.has_ref_in_path else {}
    arguments |= {field: (declared[field].annotation, declared[field]) for field in fields}

    def run(store: BaseStore, **given: Any) -> BaseModel:
        if check:
            check(given)
        ref = {"ref": ref_text(given.pop("ref"))} if operation.has_ref_in_path else {}
        request = validated(operation.request, **given)
        result: BaseModel = store.backend.call(operation, **ref, **operation.arguments(request))
        return result

    model = create_model(name, __base__=Request, **arguments, **overrides)
    result = operation.signature.return_annotation
    text = inspect.cleandoc(description)
    return Tool(name, text, model, result, run, operation.read_only, destructive)


def from_function(function: Callable[..., BaseModel], *, read_only: bool = True) -> Tool:
    """Offer a function of the store as a tool, under its name and docstring."""
    signature, name = inspect.signature(function), function.__name__
    _, *parameters = signature.parameters.values()
    arguments: dict[str, Any] = {
        each.name: (each.annotation, ... if each.default is each.empty else each.default)
        for each in parameters
    }
    model = create_model(name, __base__=Request, **arguments)
    description = inspect.getdoc(function) or ""
    return Tool(name, description, model, signature.return_annotation, function, read_only)


def models(
    store: BaseStore,
    containing: Annotated[str, Field(description="Only models whose names hold this.")] = "",
) -> responses.ModelList:
    """List the models, with how many States each has at each layer. Start here.

    States compare only within one space: one model, layer and site.
    """
    part = containing.casefold()
    return responses.ModelList(models=[m for m in store.models() if part in m.name.casefold()])


class StateDetails(Record):
    """A State with its turns and receipts."""

    state: State
    turns: BoundTurns | None
    receipts: list[Receipt] = Field(description=f"The newest {_RECEIPTS_SHOWN}, oldest first.")


def show(
    store: BaseStore, ref: RefText, with_turns: bool = True, scope: OneScope = None
) -> StateDetails:
    """Get a State's provenance, the prompts and reply that it was captured on, and its receipts.

    A receipt records a mount of the State, or one that it was captured under. `verified` means
    that the engine's counter showed the write, not that it had any effect. `reported` means that
    the store was told so, and did not see the engine.
    """
    state = store.get(ref, scope=scope)
    turns = store.backend.call(operations.bound_turns, state.id) if with_turns else None
    receipts = store.receipts(state, limit=_RECEIPTS_SHOWN)
    if scope is not None and state.conversation is None:
        receipts = []  # Every scope may mount it, and its receipts name their requests.
    return StateDetails(state=state, turns=turns, receipts=receipts)


def remember(
    store: BaseStore,
    text: Annotated[str, Field(description="One statement, as the user would make it.")],
    scope: OneScope = None,
) -> Turn:
    """Store a statement, which `recall` and `search_text` find from now on.

    It counts as the user's own word, so store what you were told and never a guess. Write a whole
    sentence that names its subject. To correct one, state the new fact; no tool takes one back.
    """
    return store.remember(text, scope=scope or None)


def link(store: BaseStore, parent: RefText, child: RefText) -> responses.EdgeList:
    """Record that `child` came from `parent`, as a `declared` edge that later answers rely on.

    Declare only what you know to have happened, and never because two States are similar. No tool
    here takes an edge back.
    """
    return responses.EdgeList(edges=[store.lineage.link(parent, child, allow_missing=False)])


def _require_text_or_ref(arguments: Mapping[str, Any]) -> None:
    if arguments["text"] is None and arguments["ref"] is None:
        raise InvalidInput("There is nothing to recall by. Give `text`, `ref` or both.")


_TEXT_FILTERS = ("speaker", "conversation", "within", "scope", "where")
_TEXT_OVERRIDES = {
    "kind": (
        FailFastList[PropositionKind] | None,
        Field(None, description="Only sentences of these kinds."),
    ),
    "k": (Count, 5),
}

TOOLS = (
    from_function(models),
    from_operation(
        "states",
        operations.list_states,
        "List States in order of arrival or `newest_first`, a page at a time.",
        ("model", "layer", "site", "named_only", "where", "newest_first", "after"),
        {"limit": (Count, 20)},
    ),
    from_operation(
        "find_names",
        operations.find_names,
        "Find States by a part of their name, or by an id. For what was said, use search_text.",
        ("text",),
        {"limit": (Count, 20)},
    ),
    from_operation(
        "search_text",
        operations.search_text,
        """Find the turns of stored conversations that match some words, with their States.

        It matches words, so try other wordings. `score` orders the hits of one query and is no
        probability. `coverage` is the share of your words that the turn holds. A proposition is a
        sentence that somebody said, which may be false; mind `negated`.
        """,
        ("text", *_TEXT_FILTERS, "experiments"),
        _TEXT_OVERRIDES,
    ),
    from_operation(
        "recall",
        operations.recall,
        """Find what was said that answers the question `text`, or States near `ref`, or both.

        Each offer's `evidence` has the turn, and `superseded_by` if a later statement replaced it.
        Its `state` is null if the turn has none. It has a `mount` plan or else a `reason`. This
        mounts nothing, and a plan is no promise that the model would remember anything. Scores
        order the offers of one query and are no probabilities. A match is not descent: `within`
        keeps to a State's recorded ancestors, and is refused if its ancestry is `unknown` or
        `broken`.
        """,
        ("text", "ref", "model", "layer", "engine_kind", *_TEXT_FILTERS),
        _TEXT_OVERRIDES
        | {"stateless": (bool, Field(True, description="Also turns with no State."))},
        check=_require_text_or_ref,
    ),
    from_operation(
        "neighbors",
        operations.neighbors,
        """Find the States whose vectors are nearest to this one's, in the same space, exactly.

        A `score` says little alone: in some spaces unrelated States have a cosine of 0.99. Its
        `percentile` is the share of that space's pairs in general that score lower, and is null
        below 20 States. It is no probability or significance, and the nearest of many States is
        high by chance alone. Nearness shows neither descent nor that two texts agree.
        """,
        ("metric", "named_only", "conversation", "where", "experiments"),
        {"k": (Count, 10)},
    ),
    from_operation(
        "lineage",
        operations.nearest_relatives,
        """Get a State, which comes first, with its nearest recorded ancestors and descendants.

        Edges are recorded, never inferred from similarity, and a missing edge does not show that
        two States are unrelated. `gaps` are recorded relatives that cannot be followed. If
        `truncated`, there is more: ask again from a State at the rim. A State's `ancestry` is
        `root` (it has no parents), `recorded` (every line leads to a root), `partial` (a line ends
        in an unknown State), `broken` (a line has a gap) or `unknown` (nothing is recorded, which
        does not make it a root).
        """,
        overrides={"limit": (Count, 30)},
    ),
    from_function(show),
    from_operation(
        "name",
        operations.name_state,
        "Name a State, in place of any name that it has. Another State's name is refused.",
        overrides={"name": (str, ...)},
        destructive=True,
    ),
    from_function(link, read_only=False),
    replace(from_function(remember, read_only=False), idempotent=False),
)


def offered(*, allow_writes: bool, scope: str | None) -> list[Tool]:
    """List a server's tools. One that is bound to a scope lacks those that see the whole store."""
    tools = [tool for tool in TOOLS if tool.read_only or allow_writes]
    if scope is None:
        return tools
    return [tool.bound_to(scope) for tool in tools if "scope" in tool.arguments.model_fields]
