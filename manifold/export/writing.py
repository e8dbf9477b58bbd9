"""From a selection to a file. All that the catalog can tell is checked before a tensor is read."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from manifold.export import files, formats, reading
from manifold.export.formats import SIGCAP_SUFFIX, WRITERS
from manifold.export.reading import Holder
from manifold.schemas import checks, tensors
from manifold.schemas.errors import InvalidInput
from manifold.schemas.exports import Exported
from manifold.schemas.states import Refs, State
from manifold.schemas.words import Dtype, ExportFormat
from manifold.storage import selections


def export(
    store: Holder,
    selection: Refs,
    given: str | os.PathLike[str],
    format: str | None,
    asked: str | None,
    overwrite: bool,
) -> Exported:
    path = files.local_path(given)
    with files.disk_errors(path):
        is_folder = os.fspath(given).endswith(("/", os.sep)) or path.is_dir() or not path.suffix
        name = formats.named(format or ("sigcap" if is_folder else formats.of_path(path)))
        states = reading.selected(store, selection)
        dtype = _plan(name, states, asked)
        if name == "sigcap" and is_folder:
            _fill(path, store, states, overwrite)
        elif name == "sigcap" and len(states) > 1:
            raise InvalidInput(
                f"A sigcap file holds one State, and these are {len(states):,}. Give a folder, "
                "such as states/, to get a file for each."
            )
        else:
            with files.whole(path, overwrite=overwrite) as file:
                _write(file, store, name, states, dtype)
    return Exported(
        path=os.fsencode(path).decode(errors="replace"),
        format=name,
        dtype=dtype,
        states=[state.id for state in states],
        warnings=list(_warnings(name, states, dtype)),
    )


def encoded(store: Holder, state: State, name: ExportFormat, asked: str | None) -> bytes:
    """The file for one State, in memory."""
    file = io.BytesIO()
    _write(file, store, name, [state], _plan(name, [state], asked))
    return file.getvalue()


def _plan(name: ExportFormat, states: Sequence[State], asked: str | None) -> str | None:
    """The dtype to write. sigcap has none, since each State keeps its own."""
    if name != "sigcap":
        formats.require_fit(name, states)
        return formats.dtype_for(name, states, asked)
    if asked and {checks.one_of(asked, Dtype, "dtype")} != {state.dtype for state in states}:
        raise InvalidInput(
            "A sigcap file keeps a State's bits, on which its id depends, and the engine casts "
            "what it mounts. Leave --dtype out, or choose another format."
        )
    return None


def _write(
    file: BinaryIO, store: Holder, name: ExportFormat, states: Sequence[State], dtype: str | None
) -> None:
    if dtype is None:
        file.write(store._sigcap(states[0]))
    else:
        places = [reading.places_of(store, states)] if WRITERS[name].takes_places else []
        WRITERS[name].write(file, states, reading.tensors_of(store, states, dtype), dtype, *places)


def _fill(folder: Path, store: Holder, states: Sequence[State], overwrite: bool) -> None:
    """A failure takes back the files that are new, so that the same command can run again."""
    paths = [folder / f"{state.id}{SIGCAP_SUFFIX}" for state in states]
    for path in paths:
        files.require_free(path, overwrite=overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as undo:
        for state, path in zip(states, paths, strict=True):
            is_new = not os.path.lexists(path)
            with files.whole(path, overwrite=overwrite) as file:
                file.write(store._sigcap(state))
            if is_new:
                undo.callback(path.unlink, missing_ok=True)
        undo.pop_all()


def _warnings(name: ExportFormat, states: Sequence[State], dtype: str | None) -> Iterator[str]:
    if dtype is None:
        if odd := sum(state.layer < 0 or state.site != "residual" for state in states):
            yield (
                f"{checks.counted(odd, 'State')} from the embedding or after the final norm: "
                "another store reads that, but an engine knows only the outputs of blocks."
            )
        return
    if rounded := sum(not tensors.widens(state.dtype, dtype) for state in states):
        yield f"{checks.counted(rounded, 'State')} rounded to {dtype}."
    is_mixed = len({s.space for s in states}) > 1 or any(s.rows > 1 for s in states)
    if WRITERS[name].is_bare and len(states) > 1 and is_mixed:
        yield (
            "Rows of several spaces or traces follow each other unmarked, in the order of the "
            "selection. Parquet and Arrow label each row."
        )
    elif WRITERS[name].is_bare:
        yield from selections.mixed_policies(states)
