"""The recipes by which a State is derived from others, and the result of a derivation."""

import math
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, FiniteFloat, computed_field

from manifold import limits
from manifold.schemas.base import FailFastList, Label, Record
from manifold.schemas.findings import Finding, format_p, not_shown, shown, untestable
from manifold.schemas.literals import Reduction
from manifold.schemas.states import State
from manifold.schemas.where import Where

Terms = Annotated[FailFastList[Label], Field(min_length=1, max_length=limits.SELECTED)]
"""Refs and patterns, which together are a selection."""

FOLDS = 5
"""Of the cross-validation that tests a difference."""
_LEVEL = 0.05
_SEPARATES = "the direction tells the sides apart"
_ENOUGH = "Six on each side are enough."
_SkipSinks = Annotated[
    bool | None,
    Field(
        description="By default a mean leaves out each trace's attention sinks. True also leaves "
        "out rows that are outsized among all the inputs, and false keeps every row."
    ),
]


class _Recipe(Record):
    """A request names its inputs by refs and patterns. A stored recipe names them by ids."""

    model_config = ConfigDict(extra="forbid", defer_build=False)


class Reduce(_Recipe):
    """One row for a trace."""

    operation: Literal["reduce"] = "reduce"
    source: Label = Field(description="The trace.")
    to: Reduction = Field(default="mean", description="Its mean, its last row or its first.")
    skip_sinks: _SkipSinks = None


class Slice(_Recipe):
    """Some rows of a trace, with their bits unchanged."""

    operation: Literal["slice"] = "slice"
    source: Label = Field(description="The trace.")
    rows: FailFastList[int] = Field(
        min_length=1, max_length=limits.ROWS, description="In order; negative ones count back."
    )


class Mean(_Recipe):
    """The mean of some States. Each counts once, and a trace by the mean of its rows."""

    operation: Literal["mean"] = "mean"
    sources: Terms = Field(description="The States, as refs or patterns.")
    skip_sinks: _SkipSinks = None


class Difference(_Recipe):
    """The mean of one selection less the mean of another."""

    operation: Literal["difference"] = "difference"
    plus: Terms = Field(description="The States that the direction points towards.")
    minus: Terms = Field(description="The States that it points away from.")
    skip_sinks: _SkipSinks = None


class Sum(_Recipe):
    """A weighted sum of States that have equally many rows."""

    operation: Literal["sum"] = "sum"
    sources: Terms = Field(description="A ref for each term.")
    weights: FailFastList[FiniteFloat] = Field(description="A weight for each term.")


class Normalize(_Recipe):
    """A State with each row scaled to one length."""

    operation: Literal["normalize"] = "normalize"
    source: Label = Field(description="The State.")
    norm: FiniteFloat = Field(default=1.0, gt=0, description="The Euclidean length of each row.")


class ProjectOut(_Recipe):
    """A State with each row's part in the span of some directions removed."""

    operation: Literal["project_out"] = "project_out"
    source: Label = Field(description="The State.")
    directions: Terms = Field(description="States, each row of which is a direction.")


Recipe = Annotated[
    Reduce | Slice | Mean | Difference | Sum | Normalize | ProjectOut,
    Field(discriminator="operation"),
]


class Derivation(Record):
    """A request to derive a State."""

    model_config = ConfigDict(extra="forbid", defer_build=False)

    recipe: Recipe
    name: str | None = Field(default=None, description="A name for the result.")
    where: Where = None
    """Narrows the selections of a mean, a difference or a projection."""


class Separation(Record):
    """How well the direction tells the two sides apart, on inputs that it was not made from.

    States that share a sample, a request, their values or an input of their recipes are averaged
    and held out as one unit. So are a conversation's, if each side has three conversations. The
    test takes at most 500 units a side and makes 999 shuffles, while the direction itself uses
    every input. The store cannot know that two files, or two samples of one, came from the same
    prompt.
    """

    accuracy: float = Field(
        description="Balanced, cutting midway between the means; chance is 0.5."
    )
    auc: float = Field(description="The chance that a `plus` unit scores above a `minus` unit.")
    p_value: float = Field(description="Of that AUC, against shuffled sides.")
    held_out: tuple[int, int] = Field(description="How many units each side had.")
    unit: Literal["conversation", "sample", "State"] = Field(description="What was held out whole.")

    @property
    def finding(self) -> Finding:
        """Whether the direction is shown to tell the sides apart."""
        plus, minus = self.held_out
        sides = f"{plus:,} against {minus:,} {self.unit}s"
        if (least := self._least_p()) > _LEVEL:
            reason = f"With {sides}, even a perfect separation has p = {least:.2g}. {_ENOUGH}"
            return untestable("separation", _SEPARATES, reason)
        reason = (
            f"Held out, {sides}: accuracy {self.accuracy:.2f} and AUC {self.auc:.2f}, where chance "
            f"gives 0.5 ({format_p(self.p_value, _LEVEL)})."
        )
        if self.p_value <= _LEVEL:
            return shown("separation", _SEPARATES, reason)
        return not_shown("separation", _SEPARATES, f"{reason} More inputs might show it.")

    def _least_p(self) -> float:
        """Return the share of the shuffles, which stay within folds, that tie with the truth."""
        plus, minus = self.held_out
        count = min(FOLDS, plus, minus)
        folds = [(len(range(n, plus, count)), len(range(n, minus, count))) for n in range(count)]
        # With equal sides, swapping them turns the direction round and scores the same.
        return (1 + (plus == minus)) / math.prod(math.comb(a + b, a) for a, b in folds)


class Derived(State):
    """A derived State, with what was found on the way."""

    recipe: Recipe = Field(description="How it was made, with the ids of its inputs.")
    rows_left_out: int = Field(description="The number of sink rows that were skipped.")
    separation: Separation | None = Field(description="For a difference that could be tested.")
    warnings: list[str] = Field(description="Why the result may not mean what was intended.")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def findings(self) -> list[Finding]:
        """For a difference, whether it is shown to tell held-out inputs apart. Otherwise empty."""
        if self.separation:
            return [self.separation.finding]
        reason = f"A side has too few independent States to hold any out. {_ENOUGH}"
        is_difference = isinstance(self.recipe, Difference)
        return [untestable("separation", _SEPARATES, reason)] if is_difference else []
