"""Flip single bits of a catalog, and check that none goes unnoticed or gives a raw error.

    python -m tests.health.flips --trials 1000

Each trial flips one bit in a copy of a store that has rows in every table. It then makes every
kind of public read, verifies, tries to push, repairs, and reads again.

A catalog this small is read whole when it is opened. `--as-large` leaves that out, and a flip in a
key or an index can then hide a row from an answer until `verify` finds it.
"""

import argparse
import json
import os
import random
import shutil
import sqlite3
import tempfile
from collections import Counter
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import boto3
import numpy as np

import manifold
from manifold.codecs.segments import Header, Identity, Segment
from manifold.schemas.checkpoints import CheckpointDraft
from manifold.schemas.exchanges import Exchange, Recording
from manifold.storage.catalog import database
from manifold.store import checkpoint_calls
from tests.formats import dumped
from tests.support import dialogue, write_transcript
from tests.support.s3 import SETTINGS, s3_server

ARCHIVE = Path(__file__).parents[1] / "formats" / "format-1.tar.xz"

DOSE = "The dose is 10 mg a day."

PASSING = ("harmless", "mended", "readdressed")
"""The outcomes that are no failure. The others are listed in `Subject.flip`."""


class Outcome(NamedTuple):
    kind: str
    detail: str = ""


def full_store(folder, url):
    """Make a store in `folder` that has rows in every table, and push it to `url`."""
    shutil.unpack_archive(ARCHIVE, folder / "archive", filter="data")
    root = (folder / "archive" / "store").rename(folder / "store")
    shutil.rmtree(root / "spool")
    with manifold.open(root) as store:
        for name, words in {"dose": DOSE, "gone": "Forget it.", "erased": "Erase it."}.items():
            store.ingest(
                write_transcript(folder / f"{name}.jsonl", dialogue(name, words, "Noted."))
            )
        recalling = Exchange(
            model="org/m",
            request_id="recalling",
            messages=[{"speaker": "user", "text": "How much?"}],
            reply="That much.",
            recalled={"spans": [(store.storage.turns.at("dose", 0).key, 0, 9)]},
            resumed={"method": "replay"},
        )
        store.backend.record_exchanges(Recording(exchanges=[recalling]), [])
        identity = Identity(weights="w", dtype="float32")
        header = Header(model="org/m", identity=identity, start=0, end=1, past="")
        calls = checkpoint_calls(store.backend)
        parts = calls.upload(Segment(header, {"tokens": np.int32([7])}).encode())
        turn = store.storage.turns.at("dose", 1).key
        calls.store(CheckpointDraft(turn=turn, model="org/m", parts=parts, name="Saved"))
        store.forget("gone")
        store.erase_conversation("erased")
        store.erase(store.add(np.arange(8.0), "org/m", 2))
        store.annotate(store.add(np.arange(8.0), "org/m", 2, text="A dose."), {"label": 1})
        store.search_text("dose")
        store.neighbors("Ghost")
        with store.storage.write():  # Rows that only a kill or a damaged backup leaves.
            store.storage.db.run("INSERT INTO pending_turns SELECT max(key) FROM turns")
            store.storage.db.run("INSERT INTO partial_pull VALUES ('s3://old/lab', 'a', 'b', '[]')")
        store.push(url)
    return root


def public_reads(store):
    """Return, by name, a call for each public read of this store. Each takes a store."""
    reads = {
        "count": len,
        "models": lambda s: dumped(s.models()),
        "states": lambda s: dumped(s.states()),
        "named": lambda s: dumped(s.states(named_only=True)),
        "graph": lambda s: sorted(s.lineage.graph().edges(data="kind")),
        "receipts": lambda s: dumped(s.receipts()),
        "recalled": lambda s: s.recalled("recalling").model_dump(),
        "checkpoints": lambda s: dumped(s.checkpoints()),
        "resumed": lambda s: s.resumed("recalling").model_dump(),
        "status": lambda s: s.status().model_dump(exclude={"last_contact"}),
        "propositions": lambda s: dumped(s.propositions()),
        "experiments": lambda s: dumped(manifold.experiments.ls(s)),
        "trials": lambda s: manifold.experiments.blind(s, "Trial"),
        "raters": lambda s: dumped(manifold.experiments.report(s, "Trial").raters),
        "maps": lambda s: dumped(manifold.maps.ls(s)),
        "adapter": lambda s: manifold.adapters.get(s, "Shift").weights.up.tolist(),
        "study": lambda s: manifold.geometry.get(s, "Hi").model_dump_json(),
        "selection": lambda s: dumped(s.select(["conversation/*", "name/*", "model/org/*"])),
        "neighbors": lambda s: dumped(s.neighbors("Ghost")),
        "search": lambda s: dumped(s.search(np.ones(4), "left", 0, k=50)),
        "removed": lambda s: s.get("d@1").id,
    }
    for word in ("hamburger", "dose", "kiln nobody noted"):
        reads[f"text {word}"] = partial(_search_text, word)
    for name in store.storage.turns.conversations():
        reads[f"turns {name}"] = partial(_turns, name)
    reads["ids"] = partial(_states, [state.id for state in store.states()])
    for state in store.states("org/m"):
        reads[f"state {state.id}"] = partial(_state, state.name or state.id)
    return reads


def _search_text(word, store):
    return dumped(store.search_text(word))


def _turns(name, store):
    turns = store.turns(name)
    return dumped(turns + [store.tokens(name, t.position) for t in turns if t.token_count])


def _states(ids, store):
    return dumped(store.select(ids))


def _state(ref, store):
    state = store.get(ref)
    walks = [_answer(walk, state) for walk in (store.lineage.ancestors, store.lineage.descendants)]
    return state.tensor.tobytes(), state.text, state.metadata, dumped(store.receipts(state)), walks


def _answer(read, argument):
    """Return a read's value, or its refusal. Damaged and raw errors pass through."""
    try:
        return read(argument)
    except manifold.Damaged:
        raise
    except manifold.ManifoldError as error:
        return type(error), str(error)


class Subject:
    """A closed store that has a backup, and what it reads as while it is sound."""

    def __init__(self, root):
        self._root = root
        self._work = root.with_name("flipped")
        self._catalog = (root / "catalog.sqlite").read_bytes()
        self._copy(self._catalog)
        with manifold.open(self._work) as store:
            self._url = store.storage.revisions.remotes()[0].url
            self._reads = public_reads(store)
            self._expected = {name: _answer(read, store) for name, read in self._reads.items()}

    def random_bit(self, seed, *, skip_zeros=False):
        """Choose a bit. Most of a small catalog is empty, and `skip_zeros` avoids that part."""
        generator = random.Random(seed)
        while True:
            bit = generator.randrange(8 * len(self._catalog))
            if not skip_zeros or any(self._catalog[max(0, bit // 8 - 2) : bit // 8 + 3]):
                return bit

    def offset_of(self, text, table=None):
        """Find some bytes in the catalog, or in the first page of a table or index."""
        return self._catalog.index(text, self.page_of(table) if table else 0)

    def page_of(self, table):
        """Return the offset of the first page of a table or index."""
        with closing(sqlite3.connect(self._root / "catalog.sqlite")) as db:
            sql = "SELECT rootpage FROM sqlite_master WHERE name = ?"
            return (db.execute(sql, (table,)).fetchone()[0] - 1) * database.PAGE_BYTES

    def flip(self, bit):
        """Run one trial, and return its outcome.

        harmless     no read changed, and verify found nothing
        mended       each read was right or Damaged, verify found it, and a repair put it all right
        readdressed  the same, but the backup's address was lost, and had to be given to a push
        silent       a read changed or was refused, and verify found nothing
        wrong        verify found it, but a read gave a wrong answer
        pushed       verify found it, but a push went through
        unmended     the repair left damage, or a wrong answer
        raw          something other than a ManifoldError was raised
        """
        catalog = bytearray(self._catalog)
        catalog[bit // 8] ^= 1 << bit % 8
        self._copy(catalog)
        try:
            with manifold.open(self._work, create=False) as store:
                return self._examine(store)
        except Exception as error:
            return Outcome("raw", repr(error))

    def _examine(self, store):
        wrong, refused = self._compare(store)
        if (report := store.verify()).is_sound:
            return (
                Outcome("silent", str(wrong + refused)) if wrong or refused else Outcome("harmless")
            )
        problem = report.damaged[0].problem
        try:
            if store.push().changed:
                return Outcome("pushed", problem)
        except manifold.Damaged:
            pass
        report = store.verify(repair=True)
        if lost_address := any("address was lost" in note for note in report.notes):
            store.push(self._url)
        if not report.is_sound or (changed := self._compare(store)) != ([], []):
            return Outcome("unmended", f"{problem} {report.damaged or changed} {report.notes}")
        if wrong:
            return Outcome("wrong", f"{problem} {wrong}")
        return Outcome("readdressed" if lost_address else "mended", problem)

    def _compare(self, store):
        """Return the names of the reads that were wrong, and of those that raised Damaged."""
        wrong, refused = [], []
        for name, read in self._reads.items():
            try:
                if _answer(read, store) != self._expected[name]:
                    wrong.append(name)
            except manifold.Damaged:
                refused.append(name)
        return wrong, refused

    def _copy(self, catalog):
        shutil.rmtree(self._work, ignore_errors=True)
        shutil.copytree(self._root, self._work)
        (self._work / "catalog.sqlite").write_bytes(catalog)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--skip-zeros", action="store_true", help="Flip no bit of empty space.")
    parser.add_argument(
        "--as-large", action="store_true", help="Open it as a large catalog, without reading it."
    )
    options = parser.parse_args()
    if options.as_large:
        database.INSPECTED_AT_OPEN = 0
    counts = Counter()
    with tempfile.TemporaryDirectory() as scratch, s3_server(scratch) as address:
        os.environ.update(SETTINGS, AWS_ENDPOINT_URL=address)
        boto3.Session = cache(boto3.Session)  # Each new one takes longer than a trial.
        boto3.client("s3").create_bucket(Bucket="flips")
        subject = Subject(full_store(Path(scratch), "s3://flips/lab"))
        for seed in range(options.first_seed, options.first_seed + options.trials):
            bit = subject.random_bit(seed, skip_zeros=options.skip_zeros)
            counts[(outcome := subject.flip(bit)).kind] += 1
            if outcome.kind not in PASSING:
                print(f"Seed {seed}, bit {bit}: {outcome.kind}. {outcome.detail[:500]}", flush=True)
    print(json.dumps(counts))
    raise SystemExit(bool(counts.keys() - PASSING))


if __name__ == "__main__":
    main()
