"""The blinded sheet, on its way out and back."""

import csv
import hashlib
import io
import json
import math
from collections.abc import Collection, Sequence

from manifold import validation
from manifold.codecs import text
from manifold.errors import InvalidInput
from manifold.schemas.experiments import FrozenPlan, Trial


def code(digest: str, trial: Trial) -> str:
    """Equal replies to one prompt share a code, so they are rated once and alike."""
    # The letter keeps a spreadsheet from reading the code as a number.
    return (
        "r" + hashlib.sha256(json.dumps([digest, trial.item, trial.text]).encode()).hexdigest()[:12]
    )


def sheet(digest: str, plan: FrozenPlan, trials: Sequence[Trial]) -> str:
    items = {item.id: item for item in plan.design.items}
    replies = {code(digest, trial): trial for trial in trials if trial.unverified is None}
    writer = csv.writer(content := io.StringIO())
    writer.writerow(["code", "prompt", "target", "reply", "rating", "rubric"])
    for number, (own, trial) in enumerate(sorted(replies.items())):
        item, rubric = items[trial.item], None if number else plan.design.rubric
        writer.writerow([own, *map(_as_text, (item.prompt, item.target, trial.text, None, rubric))])
    return content.getvalue()


def read(data: bytes, codes: Collection[str]) -> dict[str, float]:
    """A row with no rating is passed over."""
    found: dict[str, float] = {}
    for number, row in text.csv_records(text.decode(data), ("code", "rating")):
        own, rating = row.get("code", "").lower(), row.get("rating")
        if not rating or (own, rating.lower()) == ("code", "rating"):
            continue
        if own not in codes:
            raise InvalidInput(
                f"Row {number} has the code {validation.quoted(own)}, which is not of this experiment. "
                "Check which one the sheet is from."
            )
        if found.setdefault(own, value := _number(rating, number)) != value:
            raise InvalidInput(f"Row {number} rates {own} again, and otherwise. Keep one.")
    if not found:
        raise InvalidInput("The sheet has no rating. Put numbers in its `rating` column.")
    return found


def _number(rating: str, row: int) -> float:
    try:
        value = float(rating.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        value = math.nan
    if not abs(value) < 1e9:
        raise InvalidInput(f"Row {row} has the rating {validation.quoted(rating)}. Give a number.")
    return value


def _as_text(cell: str | None) -> str:
    """A spreadsheet would run a model's reply that looks like a formula."""
    return f"'{cell}" if cell and cell.lstrip()[:1] in tuple("=+-@") else cell or ""
