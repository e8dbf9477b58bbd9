"""`manifold propositions`, and `manifold eval`, which scores an extractor."""

import json
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from manifold.cli import terminal
from manifold.cli.session import Session, command
from manifold.errors import InvalidInput
from manifold.validation import counted, quoted

if TYPE_CHECKING:
    from manifold.propositions.evaluation import Extractor, ExtractorEvaluation

app = typer.Typer(help="Export, import and re-extract propositions.", no_args_is_help=True)
eval_app = typer.Typer()  # `eval` stands at the top level, outside the group.


@command(app)
def export(
    session: Session,
    conversation: Annotated[str | None, typer.Option(help="Only this conversation.")] = None,
) -> None:
    """Print the stored propositions as JSON Lines."""
    from manifold.schemas.responses import PropositionList

    propositions = session.open().propositions(conversation)
    lines = (json.dumps(proposition.model_dump()) for proposition in propositions)
    session.show(PropositionList(propositions=propositions), lines)


@command(app, "import")
def import_file(
    session: Session, file: Annotated[Path, typer.Argument(help="JSON Lines, as exported.")]
) -> None:
    """Replace the propositions of the turns that a file names."""
    from manifold.schemas.responses import Count

    try:
        count = session.open().import_propositions(file)
    except InvalidInput as error:
        raise type(error)(f"{file}: {error}") from None
    session.show(Count(count=count), [f"Imported {counted(count, 'proposition')}."])


@command(app, slow="Extracting; this takes about a minute for 100,000 turns...")
def extract(
    session: Session,
    replace_imported: Annotated[
        bool, typer.Option("--replace-imported", help="Even where they were imported.")
    ] = False,
) -> None:
    """Extract every turn's propositions again."""
    from manifold.schemas.responses import Count

    count = session.open().extract_again(replace_imported=replace_imported)
    session.show(Count(count=count), [f"Indexed {counted(count, 'turn')}."])


@command(eval_app, "eval")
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
    """Score a proposition extractor on labelled sentences.

    Each line's `kind` is a proposition's kind, or `none` for filler. Rows whose `origin` is
    `written` are also scored apart from the others.

    An extractor is a function from text to objects with `.kind` and `.negated`. The first of them
    counts, and returning nothing means `none`. A label that is neither in the file nor predicted is
    left out of the macro-F1.
    """
    from manifold.propositions import evaluation

    rows = evaluation.read_rows(file)
    result = evaluation.evaluate(_load_extractor(extractor), rows)
    session.show(result, _score_lines(result))


def _load_extractor(name: str) -> "Extractor":
    advice = "Give module:function, with the module installed or in this folder."
    # A console script does not look in the working folder. Added last, it shadows nothing.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        extractor = pkgutil.resolve_name(name)
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        raise InvalidInput(
            f"The extractor {quoted(name)} cannot be loaded ({type(error).__name__}: {error}). "
            f"{advice}"
        ) from error
    if not callable(extractor):
        raise InvalidInput(f"The extractor {quoted(name)} is not a function. {advice}")
    return cast("Extractor", extractor)


def _score_lines(result: "ExtractorEvaluation") -> Iterator[str]:
    groups = {name: scores for name, scores in result if scores}
    columns = groups.values()
    return terminal.table(
        [
            ("", *groups),
            ("rows", *(f"{scores.rows:,}" for scores in columns)),
            ("macro-F1", *(_format_score(scores.macro_f1) for scores in columns)),
            *(
                (f"  {label}", *(_format_score(scores.f1[label]) for scores in columns))
                for label in result.all.f1
            ),
            ("negation F1", *(_format_score(scores.negation_f1) for scores in columns)),
        ],
        right=(1, 2, 3),
    )


def _format_score(score: float | None) -> str | None:
    return None if score is None else f"{score:.3f}"
