"""Recall's four behaviours, on the cases in `cases/`. Only scores are printed, never a case.

`python -m benchmarks.recall_cases SET...` scores other sets than the held-out one.
"""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import manifold
from benchmarks.measure import Report
from tests.support import write_deposit, write_transcript

CASES = Path(__file__).with_name("cases")
WAYS = {"default": {}, "attend": {"attend": True}, "semantic": {"semantic": True}}


def load(name: str) -> list[dict]:
    return [json.loads(line) for line in (CASES / f"recall-{name}.jsonl").read_text().splitlines()]


def record(store: manifold.Store, cases: list[dict], inbox: Path) -> list[str]:
    """Store each case as a line of States of its own, and return each line's last request id."""
    turns, ends = [], []
    for number, case in enumerate(cases):
        request = None
        for part, chat in enumerate(case["chats"]):
            for place, (speaker, text) in enumerate(chat):
                turn = {"conversation": f"{number}.{part}", "speaker": speaker, "text": text}
                if request and not place:
                    turn["parent"] = request
                if speaker == "assistant":
                    request = turn["request_id"] = f"r{len(turns)}"
                    write_deposit(inbox, request)
                turns.append(turn)
        ends.append(request)
    write_transcript(inbox / "transcript.jsonl", turns)
    assert not store.ingest(inbox).failed
    return ends


def is_right(case: dict, offers: list[manifold.Offer]) -> bool:
    if case["answer"] is None or not offers:
        return case["answer"] is None and not offers
    text = offers[0].evidence.turn.text
    return case["answer"] in text and not any(wrong in text for wrong in case["wrong"])


def behaviours(report: Report, folder: Path, name: str = "heldout") -> None:
    cases = load(name)
    with manifold.open(folder / "store") as store:
        ends = record(store, cases, folder / "inbox")
        for way, options in WAYS.items():
            results = defaultdict(list)
            for case, end in zip(cases, ends, strict=True):
                offers = store.recall(case["question"], within=end, **options)
                results[case["behaviour"]].append(is_right(case, offers))
            for behaviour, right in results.items():
                what = f"{name}, {way}: {behaviour} ({sum(right)} of {len(right)})"
                report.figure(what, 100 * sum(right) / len(right), "%")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            behaviours(Report(), Path(folder), name)
