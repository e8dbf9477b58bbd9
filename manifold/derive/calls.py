"""`store.derive`. It is the same on a local store and on a remote one."""

from collections.abc import Callable, Iterable, Mapping

from manifold import validation
from manifold.errors import InvalidInput
from manifold.schemas import recipes
from manifold.schemas.base import validated
from manifold.schemas.literals import Reduction
from manifold.schemas.recipes import Derivation, Derived, Recipe
from manifold.schemas.states import Ref, Refs, State, ref_list, ref_text, row_numbers


class Derive:
    """Each call stores a State whose parents are its inputs. Repeating it gives the same State.

    Where a call takes many States, give refs, or patterns such as `conversation/happy*@12`.
    """

    def __init__(self, get: Callable[[Ref], State], make: Callable[[Derivation], Derived]) -> None:
        self._get = get
        self._make = make

    def reduce(
        self,
        trace: Ref,
        to: Reduction = "mean",
        *,
        skip_sinks: bool = False,
        name: str | None = None,
    ) -> Derived:
        """One row for a trace: its mean, its last or its first."""
        fields = {"source": ref_text(trace), "to": to, "skip_sinks": skip_sinks}
        return self._run(validated(recipes.Reduce, **fields), name)

    def slice(
        self, trace: Ref, rows: int | slice | Iterable[int], *, name: str | None = None
    ) -> Derived:
        """Some rows of a trace, in the order given, with their bits unchanged."""
        source = self._get(trace)
        if not (chosen := row_numbers(source, rows)):
            raise InvalidInput(
                f"That picks no row of {source}. Pick some from 0 to {source.rows - 1}."
            )
        return self._run(validated(recipes.Slice, source=source.id, rows=chosen), name)

    def mean(self, states: Refs, *, skip_sinks: bool = False, name: str | None = None) -> Derived:
        """Each State counts once, and a trace by the mean of its rows."""
        recipe = validated(recipes.Mean, sources=ref_list(states), skip_sinks=skip_sinks)
        return self._run(recipe, name)

    def difference(
        self, plus: Refs, minus: Refs, *, skip_sinks: bool = False, name: str | None = None
    ) -> Derived:
        """The mean of `plus` less the mean of `minus`. Read its `separation` before you use it."""
        fields = {"plus": ref_list(plus), "minus": ref_list(minus), "skip_sinks": skip_sinks}
        return self._run(validated(recipes.Difference, **fields), name)

    def sum(
        self, weights: Mapping[Ref, float] | Iterable[tuple[Ref, float]], *, name: str | None = None
    ) -> Derived:
        """A weighted sum of States that have equally many rows."""
        pairs = validation.pairs(weights, "The weights", "{ref: weight}")
        fields = {"sources": [ref_text(ref) for ref, _ in pairs], "weights": [w for _, w in pairs]}
        return self._run(validated(recipes.Sum, **fields), name)

    def normalize(self, state: Ref, norm: float = 1.0, *, name: str | None = None) -> Derived:
        """Each row, scaled to this Euclidean length."""
        return self._run(validated(recipes.Normalize, source=ref_text(state), norm=norm), name)

    def project_out(self, state: Ref, directions: Refs, *, name: str | None = None) -> Derived:
        """Each row, without its part in the span of the directions' rows."""
        fields = {"source": ref_text(state), "directions": ref_list(directions)}
        return self._run(validated(recipes.ProjectOut, **fields), name)

    def _run(self, recipe: Recipe, name: str | None) -> Derived:
        return self._make(validated(Derivation, recipe=recipe, name=name))
