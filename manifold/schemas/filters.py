"""The one table of search filters. SQL, the search cache, HTTP and the shell all read it.

`where`, the filter on metadata, has its own module.

The command line imports this module at start-up, so it must stay light.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from manifold import validation
from manifold.schemas.literals import Policy


class Filter(NamedTuple):
    """A comparison between a column of a State and a value that the caller gives."""

    column: str
    """The column's name, in the catalog's `states` table, the Lance table and the search cache."""
    operator: Literal["=", ">=", "<"]
    value_type: Any
    """The type that HTTP accepts. The shell takes it too, or text if there is a `metavar`."""
    parse: Callable[[Any, str], str | float]
    """Checks a value, given the filter's name for messages, and returns it as it is stored."""
    help: str
    metavar: str | None = None


_TIME = "ISO 8601 (UTC if it has no zone) or Unix seconds."
EXPERIMENTS_HELP = "Also take what experiments made."

FILTERS: Mapping[str, Filter] = {
    "policy": Filter(
        column="policy",
        operator="=",
        value_type=Policy,
        parse=lambda value, name: validation.one_of(value, Policy, name),
        help="Only this token policy.",
    ),
    "session": Filter(
        column="session",
        operator="=",
        value_type=str,
        parse=lambda value, name: validation.text(value, f"The {name}"),
        help="Only this session label.",
    ),
    "since": Filter(
        column="created_at",
        operator=">=",
        value_type=float | str,
        parse=validation.unix_seconds,
        help=f"Captured at or after this time: {_TIME}",
        metavar="TIME",
    ),
    "until": Filter(
        column="created_at",
        operator="<",
        value_type=float | str,
        parse=validation.unix_seconds,
        help=f"Captured before this time: {_TIME}",
        metavar="TIME",
    ),
}


def parse_filters(given: Mapping[str, object]) -> dict[str, str | float]:
    """Check the values of filters, by name. A filter that is None is left out."""
    return {
        name: FILTERS[name].parse(value, name) for name, value in given.items() if value is not None
    }
