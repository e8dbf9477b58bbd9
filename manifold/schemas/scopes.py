"""Scopes, which keep the words of an application's users apart."""

from typing import Annotated, NamedTuple

from pydantic import AfterValidator

from manifold import validation

Scope = Annotated[str, AfterValidator(lambda text: validation.label(text, "A scope"))]


class Viewer(NamedTuple):
    """A caller that sees only one scope, or with None only what has no scope.

    Where a function takes `Viewer | None`, None is the store's operator, who sees everything.
    """

    scope: str | None

    @classmethod
    def parse(cls, scope: str | None) -> "Viewer | None":
        """Read a filter in which None means every scope, and "" means only what has none."""
        if scope is None:
            return None
        return cls(None if scope == "" else validation.label(scope, "A scope"))
