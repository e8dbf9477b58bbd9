"""Run fault trials: start a writer, inject a fault, and check what it left.

A writer tells a pipe what it begins and what was acknowledged, and gets SIGKILL at a random share
of the time that such a call last took. A trial counts only if the intended operation was in flight.
A miss is checked all the same. A seed fixes the plan but not the scheduler, so repeat it to meet a
failure again: `make faults ARGS="--seed 96 --trials 20"`.

Few kills land after the commit of an add, a push or a pull, which is near their end. No trial has
several writers at once, a killed store's server or a network file system, and a kill leaves the
kernel's cache intact, as a power cut would not.
"""

import multiprocessing
import os
import signal
import tempfile
import time
import traceback
import uuid
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path

import numpy as np

from tests.faults import bucket_trial, checks, disks, gateway_trial, plans, writer
from tests.faults.checks import Inspection, require
from tests.faults.client import Client
from tests.faults.plans import BUCKET_FLIP, CATALOG_FLIP, FORK, FULL_DISK, GATEWAY, KINDS
from tests.health import flips
from tests.support import dialogue, safetensors_bytes, write_transcript

_TIMEOUT = 120
_TRIES_FOR_A_HIT = 25


@dataclass
class Trial:
    seed: int
    kind: str
    interrupted: str = "nothing"
    """What the writer was really doing, by its own journal."""
    outcome: str | None = None
    """Of the step in flight: absent, whole, or for an ingest, part. Or what a flipped bit did."""
    left_rows: bool = False
    """The fault left rows in a table that the catalog does not know."""
    failure: str | None = None

    @property
    def is_hit(self):
        return self.interrupted == self.kind


class Harness:
    """`bucket` is the URL of a prefix on the server that the environment points to."""

    def __init__(self, bucket, *, client=Client, may_mount=True):
        self._bucket, self._client, self._may_mount = bucket, client, may_mount
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload([writer.__name__, gateway_trial.__name__])
        self._seconds = {}  # How long each kind of operation last took.
        self._injectors = {
            FULL_DISK: self._fill,
            FORK: self._fork,
            GATEWAY: self._kill_gateway,
            BUCKET_FLIP: bucket_trial.run,
            CATALOG_FLIP: self._flip_catalog,
        }
        self.disk = None

    def hits(self, kind, wanted, first_seed=0):
        """Trials of one kind, misses too, until `wanted` of them count."""
        seeds = (seed for seed in count(first_seed) if KINDS[seed % len(KINDS)] == kind)
        for _ in range(wanted):
            for _ in range(_TRIES_FOR_A_HIT):
                yield (trial := self.run(next(seeds)))
                if trial.is_hit or trial.failure:
                    break
            else:
                raise RuntimeError(f"{_TRIES_FOR_A_HIT} faults in a row missed {kind}.")

    def run(self, seed):
        plan = plans.plan(seed)
        trial = Trial(seed, plan.kind)
        with tempfile.TemporaryDirectory(prefix="manifold-faults-") as scratch:
            folder, inbox = Path(scratch, "stores"), Path(scratch, "inbox")
            _write_inputs(plan.steps, inbox)
            client = self._client(folder, inbox, f"{self._bucket}/{uuid.uuid4().hex}")
            try:
                self._injectors.get(plan.kind, self._kill)(plan, client, trial)
            except checks.Violation as violation:
                trial.failure = str(violation)
            except Exception:
                trial.failure = traceback.format_exc()
        return trial

    def _kill(self, plan, client, trial):
        with self._writer(writer.write_until_killed, plan, client) as (process, journal):
            for what, about in journal:
                if what == "idle":
                    break
                if (what, about) == ("begin", plan.kind) and journal.step >= plan.fault_step:
                    time.sleep(plan.share * self._seconds.get(plan.kind, 0.01))
                    break
            process.kill()
            journal.read_to_end()
        require(process.exitcode == -signal.SIGKILL, f"the writer ended with {process.exitcode}")
        in_flight = plan.steps[journal.step] if journal.step == journal.acknowledged else None
        if in_flight and journal.open_spans:
            trial.interrupted = journal.open_spans[-1][0]
            if trial.interrupted == "optimize" and plan.kind == "erase":
                trial.interrupted = "erase"  # An erasure is mostly an optimize.
        client.ids = journal.ids
        _inspect(plan, client, journal.acknowledged, in_flight, trial)

    def _kill_gateway(self, plan, client, trial):
        gateway_trial.run(self._processes, plan.seed, client.folder, trial)

    def _flip_catalog(self, plan, client, trial):
        outcome = self._subject.flip(self._subject.random_bit(plan.seed, skip_zeros=True))
        trial.interrupted, trial.outcome = CATALOG_FLIP, outcome.kind
        require(outcome.kind in flips.PASSING, f"{outcome.kind}: {outcome.detail}")

    @cached_property
    def _subject(self):
        """A store with rows in every table, of which each flip damages a copy."""
        self._subject_folder = tempfile.TemporaryDirectory(prefix="manifold-faults-")
        url = f"{self._bucket}/{uuid.uuid4().hex}"
        return flips.Subject(flips.full_store(Path(self._subject_folder.name), url))

    def _fill(self, plan, client, trial):
        with disks.small_disk(client.folder, may_mount=self._may_mount) as disk:
            self.disk = disk.name
            with self._writer(writer.write_until_full, plan, client, disk) as (process, journal):
                reported = dict(journal)
            require(process.exitcode == 0, f"the writer ended with {process.exitcode}")
            if "refused" in reported:
                trial.interrupted = FULL_DISK
                trial.outcome = checks.check_refusal(
                    plan.steps[: journal.step + 1], reported["read"], reported["left"]
                )
            _inspect(plan, client, journal.step + 1, None, trial)

    def _fork(self, plan, client, trial):
        with self._writer(writer.write_across_a_fork, plan, client) as (_, journal):
            status = dict(journal).get("child ended")
        require(status == 0, f"the forked child ended with {status}")
        trial.interrupted, trial.outcome = FORK, "whole"
        _inspect(plan, client, len(plan.steps), None, trial)

    @contextmanager
    def _writer(self, work, *arguments):
        ours, theirs = self._processes.Pipe()
        process = self._processes.Process(
            target=work, name="writer", args=(theirs, dict(os.environ), *arguments)
        )
        with ours:
            with theirs:
                process.start()
            try:
                yield process, _JournalReader(ours, self._seconds)
                process.join(_TIMEOUT)
            finally:
                process.kill()
                process.join()


class _JournalReader:
    """The far end of a writer's journal."""

    def __init__(self, pipe, seconds):
        self._pipe, self._seconds = pipe, seconds
        self.step, self.acknowledged, self.open_spans, self.ids = -1, 0, [], {}

    def __iter__(self):
        while True:
            require(self._pipe.poll(_TIMEOUT), f"the writer hangs in step {self.step}")
            try:
                what, about, now = self._pipe.recv()
            except (EOFError, OSError):
                return
            require(what != "crashed", f"the writer crashed in step {self.step}:\n{about}")
            if what == "step":
                self.step = about
            elif what == "acknowledged":
                self.acknowledged = about + 1
            elif what == "ids":
                self.ids = about
            elif what == "begin":
                self.open_spans.append((about, now))
            elif what == "end" and self.open_spans:
                kind, began = self.open_spans.pop()
                self._seconds[kind] = now - began
            yield what, about

    def read_to_end(self):
        for _ in self:
            pass


def _inspect(plan, client, acknowledged, in_flight, trial):
    with closing(client):
        inspection = Inspection(client, plan, acknowledged)
        if outcome := inspection.check_contents(in_flight):
            trial.outcome = outcome
            trial.left_rows = inspection.stray_rows(in_flight.place) > 0
        # An erasure that reads as whole may still have bytes to clear, so it is always repeated.
        inspection.check_recovery(
            None if outcome == "whole" and in_flight.verb != "erase" else in_flight
        )


def _write_inputs(steps, inbox):
    for step in steps:
        if step.verb == "ingest":
            conversation, deposits, texts = step.arguments
            (folder := inbox / conversation).mkdir(parents=True)
            for number, items in enumerate(deposits, 1):
                deposit = _deposit(f"{conversation}-{number}", items)
                (folder / f"{number}.safetensors").write_bytes(deposit)
            if texts:
                turns = dialogue(f"{conversation}-", *texts)
                write_transcript(
                    folder / "chat.jsonl", [turn | {"conversation": conversation} for turn in turns]
                )


def _deposit(request, items):
    index = [[token, item.layer] for item in items for token in range(item.shape[0])]
    tensors = {
        "residual": np.concatenate([item.tensor for item in items]),
        "residual.index": np.float32(index),
    }
    metadata = {
        "format": "sigcap-v1",
        "tier": "residual_raw",
        "token_reduce": "last" if items[0].shape[0] == 1 else "all",
        "model": items[0].model,
        "session": items[0].session,
        "request_id": f"{request}-0123abcd",
    }
    return safetensors_bytes(tensors, metadata)
