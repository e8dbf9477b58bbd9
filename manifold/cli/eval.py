"""`manifold eval`."""

import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from manifold.cli import terminal
from manifold.cli.session import Session, command
from manifold.errors import InvalidInput
from manifold.validation import quoted

if TYPE_CHECKING:
    from manifold.propositions.evaluation import Extractor, ExtractorEvaluation

app = typer.Typer()


@command(app, "eval")
def evaluate(
    session: Session,
    file: Annotated[
        Path, typer.Argument(help="JSON Lines with text, kind, negated and, optionally, origin.")
    ],
    extractor: Annotated[
        str,
        typer.Option(
            metavar="MODULE:FUNCTION",
            help="The extractor to score. Default: Manifold's rules.",
            show_default=False,
        ),
    ] = "manifold.propositions.extractor:extract_propositions",
) -> None:
    """Score a proposition extractor on labelled sentences."""
    from manifold.propositions import evaluation

    rows = evaluation.read_rows(file)
    result = evaluation.evaluate(_load(extractor), rows)
    session.show(result, _report(result))


def _load(name: str) -> "Extractor":
    cure = "Give module:function, with the module installed or in this folder."
    # A console script does not look in the working folder. Last, it can shadow nothing.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        raise InvalidInput(
            f"The extractor {quoted(name)} cannot be loaded ({type(error).__name__}: {error}). "
            f"{cure}"
        ) from error
    if not callable(found):
        raise InvalidInput(f"The extractor {quoted(name)} is not a function. {cure}")
    return cast("Extractor", found)


def _report(result: "ExtractorEvaluation") -> Iterator[str]:
    groups = {name: scores for name, scores in result if scores}
    columns = groups.values()
    return terminal.table(
        [
            ("", *groups),
            ("rows", *(f"{scores.rows:,}" for scores in columns)),
            ("macro-F1", *(_figure(scores.macro_f1) for scores in columns)),
            *(
                (f"  {label}", *(_figure(scores.f1[label]) for scores in columns))
                for label in result.all.f1
            ),
            ("negation F1", *(_figure(scores.negation_f1) for scores in columns)),
        ],
        right=(1, 2, 3),
    )


def _figure(score: float | None) -> str | None:
    return None if score is None else f"{score:.3f}"
