"""What else a file says of each sample, such as its class or its prompt."""

import math
from collections.abc import Sequence

from manifold import limits, validation
from manifold.codecs import arrays, chat
from manifold.codecs.arrays import ArrayFile, LazyArray
from manifold.ingest.activations.plans import ArrayLayout, has_shape

_MOST = 32
# Manifold and sigcap give these keys a meaning, so such a label is kept as `file.<key>`.
_TAKEN = {"key", "place", "sample", "mask", "folder", "reading", "file_format", "recipe"}
_TAKEN |= {"separation", "rows_left_out", "tier", "token_reduce", "created_at", "exported_id"}


class Labels:
    def __init__(self, contents: ArrayFile, cuts: Sequence[ArrayLayout]) -> None:
        used = {a.key for cut in cuts for a in (cut.array, cut.mask, cut.token_ids) if a}
        used |= {*contents.notes, "layers"}
        widths = {cut.array.shape[-1:] for cut in cuts}
        # Other activations are for --key to choose.
        rest = [
            array
            for array in (*contents.arrays, *contents.columns)
            if array.key not in used and not (array.is_float and array.shape[-1:] in widths)
        ]
        self._is_a_table = bool(contents.columns)
        self._rows = len({cut.row for cut in cuts})
        self._is_a_list = {cut.row for cut in cuts} == set(range(self._rows))
        shapes = {self._shape(cut): cut for cut in cuts}.values()
        fitting = [a for a in rest if _is_plain(a) and any(self._fits(a, cut) for cut in shapes)]
        self._kept = [(array, _texts(array)) for array in fitting[:_MOST]]
        kept = {array.key for array, _ in self._kept}
        self.left_out = list({a.family: _why(a) for a in rest if a.key not in kept}.values())
        for array, texts in self._kept:
            if long := sum(len(text or "") > limits.LABEL_LENGTH for text in texts):
                self.left_out.append(
                    f"{validation.counted(long, 'value')} of {validation.quoted(array.key)} (over "
                    f"{limits.LABEL_LENGTH:,} characters)"
                )

    def of(self, cut: ArrayLayout, samples: Sequence[int]) -> dict[str, str]:
        found = {}
        for array, texts in self._kept:
            folder, _, name = array.key.rpartition("/")
            if folder and not cut.array.key.startswith(f"{folder}/"):
                if any(a.key.endswith(f"/{name}") for a, _ in self._kept if a is not array):
                    continue  # Each dict has its own.
                name = array.key
            if self._fits(array, cut):
                at = cut.row or 0
                for step, length in zip(samples, cut.samples, strict=True):
                    at = at * length + step if cut.row is None else at
                if (text := texts[at]) is not None and len(text) <= limits.LABEL_LENGTH:
                    is_taken = name in _TAKEN or name.startswith("manifold.")
                    found[f"file.{name}" if is_taken else name] = text
        return found

    def _shape(self, cut: ArrayLayout) -> tuple[int, ...]:
        return cut.samples if cut.row is None else (self._rows,)

    def _fits(self, array: LazyArray, cut: ArrayLayout) -> bool:
        if self._is_a_table:
            return len(array.shape) == 1
        if cut.row is not None and not (self._is_a_list and math.prod(cut.samples) == 1):
            return False
        return has_shape(array, self._shape(cut))


def _is_plain(array: LazyArray) -> bool:
    is_text = array.dtype == arrays.PLAIN or array.dtype.startswith(("str", "bytes"))
    is_small = 0 < math.prod(array.shape) <= limits.ROWS
    return is_small and (is_text or array.is_integer or array.is_float)


def _texts(array: LazyArray) -> list[str | None]:
    def text(value: object) -> str:
        shown = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
        return chat.escape_surrogates(shown[: limits.LABEL_LENGTH + 1])

    return [None if value is None else text(value) for value in array.read_all().ravel()]


def _why(array: LazyArray) -> str:
    form = f"{validation.quoted(list(array.shape))} {array.dtype}"
    if array.dtype == "object":
        return f"{validation.quoted(array.family)} (a pickle; save text as dtype=str)"
    why = f", not among {_MOST} with a value for each sample" if _is_plain(array) else ""
    return f"{validation.quoted(array.family)} ({form}{why})"
