"""Run the trials, and print a table by kind. Exits 1 if any of them fails."""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from functools import cache

import boto3

from tests.faults.plans import KINDS
from tests.faults.trials import Harness
from tests.support import s3

_COLUMNS = ("trials", "left rows", "missed", "failed")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("--trials", type=int, default=500, help="how many must hit their mark")
    parser.add_argument("--kind", choices=KINDS, action="append", help="only this kind")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seed", type=int, help="repeat this one plan, as often as --trials says")
    options = parser.parse_args()
    began, trials = time.monotonic(), []
    with tempfile.TemporaryDirectory() as folder, s3.s3_server(folder) as address:
        harness = Harness(_bucket(address))
        for trial in _trials(harness, options):
            trials.append(trial)
            if trial.failure:
                print(
                    f"FAILED: {trial.kind}, interrupted {trial.interrupted}: {trial.failure}\n"
                    f"Repeat its plan with: make faults ARGS='--seed {trial.seed} --trials 20'\n",
                    flush=True,
                )
    print(_table(trials))
    if missed := Counter(trial.interrupted for trial in trials if not trial.is_hit):
        print("\nMisses interrupted:", ", ".join(f"{kind} {n}" for kind, n in missed.most_common()))
    if harness.disk:
        print(f"The full disk was {harness.disk}.")
    print(f"It took {time.monotonic() - began:.0f} s.")
    return any(trial.failure for trial in trials)


def _bucket(address):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(s3.SETTINGS, AWS_ENDPOINT_URL=address)
    boto3.Session = cache(boto3.Session)  # Each new one takes longer than some trials.
    boto3.Session().client("s3").create_bucket(Bucket="faults")
    return "s3://faults"


def _trials(harness, options):
    if options.seed is not None:
        yield from (harness.run(options.seed) for _ in range(options.trials))
        return
    kinds = options.kind or KINDS
    for turn, kind in enumerate(kinds):
        wanted = len(range(turn, options.trials, len(kinds)))
        print(f"{wanted} trials of {kind}", file=sys.stderr, flush=True)
        yield from harness.hits(kind, wanted, options.first_seed)


def _table(trials):
    rows = {trial.kind: Counter() for trial in trials} | {"all": Counter()}
    for trial in trials:
        marks = ["missed"]
        if trial.is_hit:
            marks = ["trials", trial.outcome, *["left rows"] * trial.left_rows]
        for row in (trial.kind, "all"):
            rows[row].update(marks + ["failed"] * bool(trial.failure))
    lines = [f"{'fault':<14}{''.join(f'{column:>11}' for column in _COLUMNS)}  outcomes"]
    for kind, marks in rows.items():
        outcomes = sorted(
            f"{mark} {count}" for mark, count in marks.items() if mark not in _COLUMNS
        )
        counts = "".join(f"{marks[column]:>11}" for column in _COLUMNS)
        lines.append(f"{kind:<14}{counts}  {', '.join(outcomes)}")
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(main())
