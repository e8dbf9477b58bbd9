"""Write the CSV sheet on which replies are rated blind, and read it back."""

import csv
import hashlib
import io
import json
import math
from collections.abc import Collection, Sequence

from manifold import validation
from manifold.codecs import text
from manifold.errors import InvalidInput
from manifold.lab.experiments.records import FrozenPlan, Trial


def reply_code(plan_hash: str, trial: Trial) -> str:
    """Return a reply's code. Equal replies to one prompt share it, so they are rated once."""
    digest = hashlib.sha256(json.dumps([plan_hash, trial.item, trial.text]).encode()).hexdigest()
    return f"r{digest[:12]}"  # The letter keeps a spreadsheet from reading the code as a number.


def blinded_sheet(plan_hash: str, plan: FrozenPlan, trials: Sequence[Trial]) -> str:
    """Write each distinct verified reply as a row, in the order of their codes."""
    items = {item.id: item for item in plan.design.items}
    replies = {reply_code(plan_hash, trial): trial for trial in trials if trial.unverified is None}
    writer = csv.writer(content := io.StringIO())
    writer.writerow(["code", "prompt", "target", "reply", "rating", "rubric"])
    for number, (code, trial) in enumerate(sorted(replies.items())):
        item, rubric = items[trial.item], None if number else plan.design.rubric
        writer.writerow([code, *map(_cell, (item.prompt, item.target, trial.text, None, rubric))])
    return content.getvalue()


def read(data: bytes, codes: Collection[str]) -> dict[str, float]:
    """Map each code of a filled-in sheet to its rating. A row with no rating is skipped."""
    ratings: dict[str, float] = {}
    for number, row in text.csv_records(text.decode(data), ("code", "rating")):
        code, rating = row.get("code", "").lower(), row.get("rating")
        if not rating or (code, rating.lower()) == ("code", "rating"):
            continue
        if code not in codes:
            raise InvalidInput(
                f"Row {number} has the code {validation.quoted(code)}, which is not of this "
                "experiment. Check which one the sheet is from."
            )
        if ratings.setdefault(code, value := _parse_rating(rating, number)) != value:
            raise InvalidInput(f"Row {number} rates {code} again, and otherwise. Keep one.")
    if not ratings:
        raise InvalidInput("The sheet has no rating. Put numbers in its `rating` column.")
    return ratings


def _parse_rating(rating: str, row: int) -> float:
    try:
        value = float(rating.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        value = math.nan
    if not abs(value) < 1e9:
        raise InvalidInput(f"Row {row} has the rating {validation.quoted(rating)}. Give a number.")
    return value


def _cell(value: str | None) -> str:
    """Make a NUL visible, since no text file holds one, and quote what a spreadsheet would run."""
    cell = (value or "").replace("\0", "\N{SYMBOL FOR NULL}")
    return f"'{cell}" if cell.lstrip().startswith(tuple("=+-@")) else cell
