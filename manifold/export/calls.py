"""The calls that hand States on. They are the same on a local store and on a remote one."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from manifold.schemas.literals import Dtype, ExportFormat
from manifold.schemas.states import Refs

if TYPE_CHECKING:
    from manifold.export.batches import ExportSource, TrainingBatch
    from manifold.schemas.exports import Exported


class ExportCalls:
    def export(
        self: "ExportSource",
        selection: Refs,
        path: str | os.PathLike[str],
        format: ExportFormat | None = None,
        *,
        dtype: Dtype | None = None,
        overwrite: bool = False,
    ) -> "Exported":
        """Write States to a file on this machine, in the format that its suffix means.

        A folder gets a sigcap file for each. A `dtype` that a value would overflow is refused.
        """
        from manifold.export import writer

        return writer.export(self, selection, path, format, dtype, overwrite)

    def batches(
        self: "ExportSource", selection: Refs, size: int = 1024, *, dtype: Dtype | None = None
    ) -> "Iterator[TrainingBatch]":
        """(States, matrix) for `size` rows of one space at a time, in the selection's order.

        Row i is from State i, so a trace is listed once for each of its rows. The matrix is
        float32, or float64 if a State is.
        """
        from manifold.export import batches

        return batches.batches(self, selection, size, dtype)
