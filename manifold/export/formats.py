"""Which format a path means, and whether it can hold a selection."""

from collections.abc import Sequence
from pathlib import Path

from manifold.codecs import formats
from manifold.export import dtypes
from manifold.schemas import checks
from manifold.schemas.errors import Incompatible, InvalidInput
from manifold.schemas.states import State
from manifold.schemas.words import Dtype, ExportFormat

SIGCAP_SUFFIX = ".safetensors"
WRITERS = {each.name.lower(): each.writer for each in formats.FORMATS if each.writer}


def named(name: str) -> ExportFormat:
    found: ExportFormat = checks.one_of(name, ExportFormat, "format")
    return found


def of_path(path: Path) -> ExportFormat:
    suffixes = {suffix: name for name, form in WRITERS.items() for suffix in form.suffixes}
    if (found := (suffixes | {SIGCAP_SUFFIX: "sigcap"}).get(path.suffix.lower())) is None:
        raise InvalidInput(
            f"No format has the suffix {checks.quoted(path.suffix)}. Use {SIGCAP_SUFFIX}, "
            f"{', '.join(suffixes)}, or give --format."
        )
    return named(found)


def suffix_of(name: ExportFormat) -> str:
    return SIGCAP_SUFFIX if name == "sigcap" else WRITERS[name].suffixes[0]


def dtype_for(name: ExportFormat, states: Sequence[State], asked: str | None) -> str:
    offered = WRITERS[name].dtypes
    if asked is None:
        return dtypes.exact(states, offered) or offered[-1]
    if checks.one_of(asked, Dtype, "dtype") not in offered:
        raise InvalidInput(f"The {name} format has no {asked}. Use {' or '.join(offered)}.")
    return asked


def require_fit(name: ExportFormat, states: Sequence[State]) -> None:
    first = states[0]
    if (lowest := WRITERS[name].steers_from) is not None:
        _require_steering(name, states, lowest)
    elif other := next((state for state in states if state.width != first.width), None):
        raise Incompatible(
            f"{first} is {first.width:,} wide and {other} is {other.width:,}, and a {name} file "
            "has one width. Export each model to a file of its own."
        )


def _require_steering(name: str, states: Sequence[State], lowest: int) -> None:
    by_layer: dict[int, State] = {}
    for state in states:
        if state.model != states[0].model:
            raise Incompatible(
                f"{states[0]} is from {states[0].model} and {state} from {state.model}, and a "
                f"{name} file steers one model. Export each to a file of its own."
            )
        if state.site != "residual":
            raise InvalidInput(
                f"{state} was taken after the final norm, and a {name} vector is added before it. "
                "Export a State of the residual stream."
            )
        if state.layer < lowest:
            where = "the embedding" if state.layer < 0 else f"block {state.layer}"
            raise InvalidInput(
                f"{state} is from {where}, and a {name} vector can be added only to the output of "
                f"block {lowest} or later. Export a State of such a layer."
            )
        if state.rows > 1:
            raise InvalidInput(
                f"{state} is a trace of {state.rows:,} rows, and a {name} vector is one row, added "
                "at every position. Make one with `manifold derive reduce`."
            )
        if (rival := by_layer.setdefault(state.layer, state)) is not state:
            raise InvalidInput(
                f"{rival} and {state} are both at layer {state.layer}, and a {name} file has one "
                "vector for a layer. Combine them with `manifold derive sum` or `mean`."
            )
