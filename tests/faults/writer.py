"""The process that is killed, runs out of room or forks. It tells a pipe what it begins and ends.

A fork server imports this module once, so that a trial starts quickly.
"""

import importlib
import multiprocessing
import os
import pkgutil
import threading
import time
import traceback
import warnings
from contextlib import contextmanager, suppress

from lance.dataset import DatasetOptimizer, LanceDataset

import manifold
from manifold import buckets
from manifold.storage import lance_table
from tests.faults.client import Client, conversations_of

_KIND_OF = {"add_many": "add", "unlink": "link", "remove_model": "remove"}


def _preload_lazy_imports():
    """Once, in the fork server, so that no trial pays for it."""
    names = ["filelock", "ml_dtypes", "numpy.ma", "numpy.random", "manifold.store"]
    for package in ("backup", "health", "lineage", "propositions", "storage"):
        home = importlib.import_module(f"manifold.{package}")
        names += [each.name for each in pkgutil.walk_packages(home.__path__, f"{home.__name__}.")]
    for name in names:
        importlib.import_module(name)
    warnings.filterwarnings("ignore", "lance is not fork-safe")


_preload_lazy_imports()


class Journal:
    """Events are (what, about, time). The last "begin" with no "end" is what a kill cut short."""

    def __init__(self, pipe):
        self._pipe, self._awaited = pipe, None

    def note(self, what, about=None):
        self._pipe.send((what, about, time.monotonic()))

    def take(self, number, step, call):
        kind = _KIND_OF.get(step.verb, step.verb)
        self.note("step", number)
        if kind in ("push", "pull"):
            self._awaited = kind  # Setting up boto3 is slow, and as harmless as an import.
        else:
            self.note("begin", kind)
        call()
        self.note("acknowledged", number)
        self.note("end", kind)

    def watch(self):
        """Have optimizes, imports and the first request to a bucket show in the journal."""
        self._span(DatasetOptimizer, "compact_files", "optimize")
        self._span(LanceDataset, "cleanup_old_versions", "optimize")
        self._span(importlib._bootstrap, "_find_and_load", "import")
        send = buckets.send

        def noted_send(*arguments, **fields):
            kind, self._awaited = self._awaited, None
            if kind:
                self.note("begin", kind)
            return send(*arguments, **fields)

        buckets.send = noted_send

    def _span(self, owner, name, kind):
        function = getattr(owner, name)

        def noted(*arguments, **options):
            self.note("begin", kind)
            try:
                return function(*arguments, **options)
            finally:
                self.note("end", kind)

        setattr(owner, name, noted)


def write_until_killed(pipe, settings, plan, client):
    with _reporting(pipe, settings) as journal:
        journal.watch()
        for number, step in enumerate(plan.steps):
            call = client.call_for(step)
            if step.verb == "erase":
                journal.note("ids", client.ids)  # To repeat it takes an id that is listed no more.
            journal.take(number, step, call)
        journal.note("idle")
        pipe.poll(None)


def write_until_full(pipe, settings, plan, client, disk):
    """Read while there is no room, and then write again through the same handles."""
    with _reporting(pipe, settings) as journal:
        for number, step in enumerate(plan.steps[: plan.fault_step]):
            journal.take(number, step, lambda step=step: client.take(step))
        with disk.filled(plan.share):
            for number, step in enumerate(plan.steps[plan.fault_step :], plan.fault_step):
                try:
                    journal.take(number, step, lambda step=step: client.take(step))
                except manifold.Unavailable as error:
                    journal.note("refused", str(error))
                    break
            else:
                return
            if plan.seed % 2:
                client.close()  # The reader is then the next command, which has to open the store.
            disk.top_up()
            journal.note("read", client.read("store", conversations_of(plan.steps)))
        journal.note("left", client.read(step.place, conversations_of(plan.steps)))
        client.take(step)
        journal.note("acknowledged", number)


def write_across_a_fork(pipe, settings, plan, client):
    """Fork beside a reading thread, let the child take the other steps, and close meanwhile."""
    with _reporting(pipe, settings) as journal:
        for step in plan.steps[: plan.fault_step]:
            client.take(step)
        store, forked = client.store("store"), threading.Event()

        def keep_reading():
            while not forked.is_set():
                store.neighbors(store.states()[0])

        client.read("store", ())
        (reader := threading.Thread(target=keep_reading)).start()
        parent_end, child_end = multiprocessing.Pipe()
        if not (child := os.fork()):
            _continue_in_child(journal, child_end, plan, client)
        child_end.close()
        forked.set()
        reader.join()
        parent_end.send("stopped reading")
        with suppress(EOFError):  # The child has crashed, and has said so.
            parent_end.recv()
            client.close()
            parent_end.send("closed")
        journal.note("child ended", os.waitpid(child, 0)[1])


def _continue_in_child(journal, parent, plan, client):
    """Take the other steps, and end as a worker does: without closing anything."""
    try:
        if plan.seed % 2:  # Open the folder anew, and leave the inherited store alone.
            client = Client(client.folder, client.inbox, client.url)
        parent.recv()
        steps = plan.steps[plan.fault_step :]
        for number, step in enumerate(steps):
            client.take(step)
            if number == int(plan.share * (len(steps) - 1)):
                parent.send("close now")
                parent.recv()
    except Exception:
        journal.note("crashed", traceback.format_exc())
    finally:
        os._exit(0)


@contextmanager
def _reporting(pipe, settings):
    os.environ.clear()
    os.environ.update(settings)
    lance_table._COMMITS_BETWEEN_OPTIMIZES = 6  # In place of 32, so that tiny stores optimize.
    journal = Journal(pipe)
    try:
        yield journal
    except Exception:
        journal.note("crashed", traceback.format_exc())
