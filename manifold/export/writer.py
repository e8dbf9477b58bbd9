"""Export States to a file, in the format that its suffix means.

Everything that the catalog can tell is checked before a tensor is read.
"""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from manifold import files, limits, validation
from manifold.codecs import array_formats
from manifold.errors import Incompatible, InvalidInput, TooLarge
from manifold.export import reader
from manifold.export.reader import ExportSource
from manifold.schemas import tensors
from manifold.schemas.exports import Exported
from manifold.schemas.literals import Dtype, ExportFormat
from manifold.schemas.states import Refs, State
from manifold.schemas.where import Where
from manifold.storage import refs

_SIGCAP_SUFFIX = ".safetensors"
_STEERING_VALUE_BYTES = 6  # A float32 in base64, rounded up.
_WRITERS = {each.name.lower(): each.writer for each in array_formats.FORMATS if each.writer}


def export(
    store: ExportSource,
    selection: Refs | None,
    where: Where,
    destination: str | os.PathLike[str],
    format: str | None,
    dtype: str | None,
    overwrite: bool,
) -> Exported:
    """Write a selection to one file, or to a folder of sigcap files. See `Store.export`."""
    path = files.local_path(destination)
    with files.disk_errors(path):
        has_slash = os.fspath(destination).endswith(("/", os.sep))
        is_folder = has_slash or path.is_dir() or not path.suffix
        format = format or ("sigcap" if is_folder else _format_for_suffix(path.suffix))
        name: ExportFormat = validation.one_of(format, ExportFormat, "format")
        states = reader.select_some(store, selection, where)
        dtype = _check_and_choose_dtype(name, states, dtype)
        if name == "sigcap" and is_folder:
            _write_folder(path, store, states, overwrite)
        elif name == "sigcap" and len(states) > 1:
            raise InvalidInput(
                f"A sigcap file holds one State, and these are {len(states):,}. Give a folder, "
                "such as states/, to get a file for each."
            )
        else:
            with files.write_new_file(path, overwrite=overwrite) as file:
                _write(file, store, name, states, dtype)
    return Exported(
        path=os.fsencode(path).decode(errors="replace"),
        format=name,
        dtype=dtype,
        states=[state.id for state in states],
        warnings=list(_warnings(name, states, dtype)),
    )


def encode_state(store: ExportSource, state: State, name: ExportFormat, dtype: str | None) -> bytes:
    """Return the contents of the file that `export` would write for one State."""
    file = io.BytesIO()
    _write(file, store, name, [state], _check_and_choose_dtype(name, [state], dtype))
    return file.getvalue()


def suffix_of(name: ExportFormat) -> str:
    """Return a format's usual file suffix."""
    return _SIGCAP_SUFFIX if name == "sigcap" else _WRITERS[name].suffixes[0]


def _format_for_suffix(suffix: str) -> str:
    suffixes = {each: name for name, writer in _WRITERS.items() for each in writer.suffixes}
    if (found := (suffixes | {_SIGCAP_SUFFIX: "sigcap"}).get(suffix.lower())) is None:
        raise InvalidInput(
            f"No format has the suffix {validation.quoted(suffix)}. Use {_SIGCAP_SUFFIX}, "
            f"{', '.join(suffixes)}, or give --format."
        )
    return found


def _check_and_choose_dtype(
    name: ExportFormat, states: Sequence[State], requested: str | None
) -> str | None:
    """Check that a format can hold these States, and return the dtype to write them in.

    For sigcap that is None, since each State keeps its own.
    """
    if name != "sigcap":
        _require_format_holds(name, states)
        return _choose_dtype(name, states, requested)
    dtypes = {state.dtype for state in states}
    if requested and dtypes != {validation.one_of(requested, Dtype, "dtype")}:
        raise InvalidInput(
            "A sigcap file keeps a State's bits, on which its id depends, and the engine casts "
            "what it mounts. Leave --dtype out, or choose another format."
        )
    return None


def _choose_dtype(name: ExportFormat, states: Sequence[State], requested: str | None) -> str:
    offered = _WRITERS[name].dtypes
    if requested is None:
        return reader.lossless_dtype(states, offered) or offered[-1]
    if validation.one_of(requested, Dtype, "dtype") not in offered:
        raise InvalidInput(f"The {name} format has no {requested}. Use {' or '.join(offered)}.")
    return requested


def _require_format_holds(name: ExportFormat, states: Sequence[State]) -> None:
    first = states[0]
    if (lowest := _WRITERS[name].steers_from) is not None:
        _require_steering_vectors(name, states, lowest)
    elif other := next((state for state in states if state.width != first.width), None):
        raise Incompatible(
            f"{first} is {first.width:,} wide and {other} is {other.width:,}, and a {name} file "
            "has one width. Export each model to a file of its own."
        )


def _require_steering_vectors(name: str, states: Sequence[State], lowest: int) -> None:
    """Raise unless the States are one residual row for each of some layers of one model."""
    if sum(state.width for state in states) * _STEERING_VALUE_BYTES > limits.FILE_BYTES:
        raise TooLarge(f"A {name} file of those would be too large to read. Export fewer layers.")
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


def _write(
    file: BinaryIO,
    store: ExportSource,
    name: ExportFormat,
    states: Sequence[State],
    dtype: str | None,
) -> None:
    if dtype is None:
        file.write(store.backend.read_deposit(states[0]))
    else:
        places = [reader.iter_places(store, states)] if _WRITERS[name].takes_places else []
        _WRITERS[name].write(
            file, states, reader.iter_tensors(store, states, dtype), dtype, *places
        )


def _write_folder(
    folder: Path, store: ExportSource, states: Sequence[State], overwrite: bool
) -> None:
    """Write a sigcap file for each State.

    A failure removes the files that are new, so that the same command can run again.
    """
    paths = [folder / f"{state.id}{_SIGCAP_SUFFIX}" for state in states]
    for path in paths:
        files.require_free(path, overwrite=overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as undo:
        for state, path in zip(states, paths, strict=True):
            is_new = not os.path.lexists(path)
            with files.write_new_file(path, overwrite=overwrite) as file:
                file.write(store.backend.read_deposit(state))
            if is_new:
                undo.callback(path.unlink, missing_ok=True)
        undo.pop_all()


def _warnings(name: ExportFormat, states: Sequence[State], dtype: str | None) -> Iterator[str]:
    if dtype is None:
        if odd := sum(state.layer < 0 or state.site != "residual" for state in states):
            yield (
                f"{validation.counted(odd, 'State')} from the embedding or after the final norm: "
                "another store reads that, but an engine knows only the outputs of blocks."
            )
        return
    if rounded := sum(not tensors.widens(state.dtype, dtype) for state in states):
        yield f"{validation.counted(rounded, 'State')} rounded to {dtype}."
    is_mixed = len({s.space for s in states}) > 1 or any(s.rows > 1 for s in states)
    if _WRITERS[name].is_bare and len(states) > 1 and is_mixed:
        yield (
            "Rows of several spaces or traces follow each other unmarked, in the order of the "
            "selection. Parquet and Arrow label each row."
        )
    elif _WRITERS[name].is_bare:
        yield from refs.mixed_policy_warnings(states)
