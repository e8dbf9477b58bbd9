"""A finding: one claim, whether the data show it, and the sentence that every face prints."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

from pydantic import Field, computed_field

from manifold.schemas.base import Record

Answer = Literal["shown", "not shown", "could not be tested"]
"""`not shown` means that a test which could have passed did not. It refutes nothing. `could not
be tested` means that no result could have shown the claim, as with too few items."""

_OPENINGS: dict[Answer, str] = {
    "shown": "Shown:",
    "not shown": "Not shown: that",
    "could not be tested": "Could not be tested: whether",
}


class Finding(Record):
    """A claim, and whether it is shown, is not shown, or could not be tested."""

    topic: str = Field(description="What it is about, such as `specific`, `random` or `basins`.")
    answer: Answer = Field(description="`not shown` does not mean that the claim is false.")
    claim: str = Field(description="As a clause, such as `the traces fall into basins`.")
    reason: str = Field(
        description="The evidence; or why there could be no test, and what would allow one."
    )

    @property
    def headline(self) -> str:
        """The answer and the claim, without the reason."""
        return f"{_OPENINGS[self.answer]} {self.claim}."

    @computed_field  # type: ignore[prop-decorator]
    @property
    def sentence(self) -> str:
        """All of it in words, as the terminal, the reports and the explorer print it."""
        return f"{self.headline} {self.reason}".rstrip()

    def __str__(self) -> str:
        return self.sentence


def shown(topic: str, claim: str, reason: str = "") -> Finding:
    return Finding(topic=topic, answer="shown", claim=claim, reason=reason)


def not_shown(topic: str, claim: str, reason: str) -> Finding:
    return Finding(topic=topic, answer="not shown", claim=claim, reason=reason)


def untestable(topic: str, claim: str, reason: str) -> Finding:
    return Finding(topic=topic, answer="could not be tested", claim=claim, reason=reason)


def answer_to_all(findings: Iterable[Finding]) -> Answer:
    """Return the answer to a claim that needs every one of these to be shown."""
    answers = {finding.answer for finding in findings}
    weakest_first: list[Answer] = ["could not be tested", "not shown"]
    return next((answer for answer in weakest_first if answer in answers), "shown")


def unsaid(warnings: Iterable[str], findings: Sequence[Finding]) -> list[str]:
    """Return each warning once, less those that a finding already gives as its reason."""
    return [w for w in dict.fromkeys(warnings) if not any(w in f.sentence for f in findings)]


def units_needed(level: float) -> int:
    """Return how many independent units a sign-flip test needs before it can reach `level`."""
    return math.ceil(-math.log2(level))


def format_p(p_value: float, level: float) -> str:
    """Format a p-value, with enough digits to tell which side of `level` it is on."""
    digits = next(
        n for n in range(2, 18) if (float(f"{p_value:.{n}g}") > level) == (p_value > level)
    )
    return f"p = {p_value:.{digits}g}"
