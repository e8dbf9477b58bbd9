"""How a State is derived from others, and what comes of it."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, FiniteFloat

from manifold import limits
from manifold.schemas.base import FailFastList, Label, Record
from manifold.schemas.literals import Reduction
from manifold.schemas.states import State

Terms = Annotated[FailFastList[Label], Field(min_length=1, max_length=limits.SELECTED)]
"""Refs and patterns, which together are a selection."""


class _Recipe(Record):
    """As given, its inputs are refs and selections. As recorded, they are ids."""

    model_config = ConfigDict(extra="forbid", defer_build=False)


class Reduce(_Recipe):
    operation: Literal["reduce"] = "reduce"
    source: Label
    to: Reduction = "mean"
    skip_sinks: bool = False


class Slice(_Recipe):
    operation: Literal["slice"] = "slice"
    source: Label
    rows: Annotated[FailFastList[int], Field(min_length=1, max_length=limits.ROWS)]


class Mean(_Recipe):
    operation: Literal["mean"] = "mean"
    sources: Terms
    skip_sinks: bool = False


class Difference(_Recipe):
    operation: Literal["difference"] = "difference"
    plus: Terms
    minus: Terms
    skip_sinks: bool = False


class Sum(_Recipe):
    operation: Literal["sum"] = "sum"
    sources: Terms
    weights: FailFastList[FiniteFloat]


class Normalize(_Recipe):
    operation: Literal["normalize"] = "normalize"
    source: Label
    norm: Annotated[FiniteFloat, Field(gt=0)] = 1.0


class ProjectOut(_Recipe):
    operation: Literal["project_out"] = "project_out"
    source: Label
    directions: Terms


Recipe = Annotated[
    Reduce | Slice | Mean | Difference | Sum | Normalize | ProjectOut,
    Field(discriminator="operation"),
]


class Derivation(Record):
    model_config = ConfigDict(extra="forbid", defer_build=False)

    recipe: Recipe
    name: str | None = None


class Separation(Record):
    """How well the direction tells the two sides apart, on inputs that it was not made from."""

    accuracy: float = Field(
        description="Balanced, cutting midway between the means; chance is 0.5."
    )
    auc: float
    p_value: float = Field(description="Of that AUC, against shuffled sides.")
    held_out: tuple[int, int] = Field(description="How many units each side had.")
    unit: Literal["conversation", "sample", "State"]


class Derived(State):
    """A derived State, with what was found on the way."""

    recipe: Recipe
    rows_left_out: int
    separation: Separation | None
    warnings: list[str]
