"""Score any proposition extractor on a file of labelled sentences, for `manifold eval`."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from pydantic import Field

from manifold import limits, validation
from manifold.codecs.text import decode, json_records
from manifold.errors import InvalidInput, NotFound
from manifold.schemas.base import Record
from manifold.schemas.literals import PropositionKind

Label = Literal[PropositionKind, "none"]
LABELS: tuple[str, ...] = get_args(Label)
Extractor = Callable[[str], Iterable[Any] | None]
"""From text to objects with `.kind` and `.negated`. Returning none of them means `none`."""

_BOOLEANS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}
_EXAMPLE = '{"text": "It failed.", "kind": "fact", "negated": false}'


class LabelledSentence(NamedTuple):
    """One row of the file, with its line number."""

    line: int
    text: str
    kind: str
    negated: bool
    origin: str | None


class Prediction(NamedTuple):
    kind: str
    negated: bool


class F1Scores(Record):
    """An extractor's scores on one group of rows."""

    rows: int
    macro_f1: float = Field(description="The mean of `f1`, leaving out its nulls.")
    f1: dict[str, float | None] = Field(description="Null for a label neither given nor predicted.")
    negation_f1: float | None = Field(description="Null if nothing is negated, or said to be.")


class ExtractorEvaluation(Record):
    """An extractor's scores on all rows, and apart on real and written ones where there are any."""

    all: F1Scores
    real: F1Scores | None = Field(description="The rows with an `origin` other than `written`.")
    written: F1Scores | None


def evaluate(extract: Extractor, rows: Sequence[LabelledSentence]) -> ExtractorEvaluation:
    """Run an extractor on each row and score it. Raises `InvalidInput` if the extractor fails."""
    pairs = [(row, _predict(extract, row)) for row in rows]
    real = [pair for pair in pairs if pair[0].origin not in (None, "written")]
    written = [pair for pair in pairs if pair[0].origin == "written"]
    return ExtractorEvaluation(
        all=_scores(pairs),
        real=_scores(real) if real else None,
        written=_scores(written) if written else None,
    )


def _predict(extract: Extractor, row: LabelledSentence) -> Prediction:
    """Run the extractor on one sentence. Of several propositions, the first counts."""
    try:
        first = next(iter(extract(row.text) or ()), None)
        if first is None:
            return Prediction("none", False)
        return Prediction(validation.one_of(first.kind, Label, "kind"), bool(first.negated))
    except Exception as error:  # The extractor is the user's code, and may raise anything.
        raise InvalidInput(
            f"The extractor failed on line {row.line} ({type(error).__name__}: {error}). It must "
            "take text and return a list of objects with .kind and .negated."
        ) from error


def _scores(pairs: Sequence[tuple[LabelledSentence, Prediction]]) -> F1Scores:
    f1 = {
        label: _f1([(row.kind == label, prediction.kind == label) for row, prediction in pairs])
        for label in LABELS
    }
    defined = [score for score in f1.values() if score is not None]
    return F1Scores(
        rows=len(pairs),
        macro_f1=sum(defined) / len(defined),
        f1=f1,
        negation_f1=_f1([(row.negated, prediction.negated) for row, prediction in pairs]),
    )


def _f1(outcomes: Sequence[tuple[bool, bool]]) -> float | None:
    hits = sum(given and predicted for given, predicted in outcomes)
    claims = sum(given + predicted for given, predicted in outcomes)
    return 2 * hits / claims if claims else None


def read_rows(path: Path) -> list[LabelledSentence]:
    """Read a JSON Lines file with `text`, `kind`, `negated` and, optionally, `origin`."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise NotFound(
            f"There is no file {validation.quoted(str(path))}. Check the path."
        ) from None
    except OSError as error:
        shown = validation.quoted(str(path))
        raise InvalidInput(
            f"{shown} cannot be read ({error.strerror}). Give a readable file."
        ) from None
    rows = [_parse_row(line, record) for line, record in json_records(decode(data))]
    if not rows:
        raise InvalidInput(f"The file holds no rows. Write one a line, such as {_EXAMPLE}.")
    return rows


def _parse_row(line: int, record: object) -> LabelledSentence:
    if not isinstance(record, dict):
        raise InvalidInput(f"Line {line} is not a JSON object. Write it like {_EXAMPLE}.")
    fields = {_normalize_label(key): value for key, value in record.items() if value is not None}
    for name in ("text", "kind", "negated"):
        if name not in fields:
            raise InvalidInput(f"Line {line} has no `{name}`. Write it like {_EXAMPLE}.")
    negated = _BOOLEANS.get(_normalize_label(fields["negated"]))
    if negated is None:
        shown = validation.quoted(fields["negated"])
        raise InvalidInput(f"Line {line}: `negated` must be true or false, not {shown}.")
    try:
        text = validation.text(fields["text"], "`text`", limits.TEXT_LENGTH)
        kind = validation.one_of(_normalize_label(fields["kind"]), Label, "kind")
    except InvalidInput as error:
        raise InvalidInput(f"Line {line}: {error}") from None
    return LabelledSentence(
        line, text, kind, negated, _normalize_label(fields.get("origin", "")) or None
    )


def _normalize_label(value: object) -> str:
    """Normalise a label that was typed by hand: "Unresolved question" is `unresolved_question`."""
    typed = unicodedata.normalize("NFKC", str(value)).strip().removesuffix(".")
    return re.sub(r"[\s-]+", "_", typed.lower())
