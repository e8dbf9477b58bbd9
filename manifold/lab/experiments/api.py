"""What a user does with experiments. Each call needs a local store."""

import os
from collections.abc import Callable
from pathlib import Path

from manifold import extras, validation
from manifold.engines.protocol import Engine
from manifold.errors import Conflict, NotFound
from manifold.ingest import sources
from manifold.lab.experiments import analysis, design_file, planning, ratings
from manifold.lab.experiments.records import ExperimentReport
from manifold.lab.experiments.trials import run_item
from manifold.lab.local import storage_of
from manifold.schemas import names
from manifold.schemas.experiments import Experiment
from manifold.store import Store


def run(
    store: Store,
    file: str | os.PathLike[str],
    engine: Engine | None = None,
    *,
    notify: Callable[[str], None] = lambda sentence: None,
    progress: Callable[[int, int], None] | None = None,
) -> ExperimentReport:
    """Freeze the file's experiment, or take it up where it stopped, and run it to the end.

    Without an `engine`, the file's model runs here. `notify` is told, before anything runs, what
    the engine cannot give.
    """
    storage, design = storage_of(store), design_file.read(Path(file).expanduser())
    engine = engine or planning.load_engine(design)
    experiment = planning.freeze(store, engine, design, notify)
    plan = storage.experiments.plan(experiment.hash)
    for number in range(experiment.items):
        if not storage.experiments.is_done(experiment.hash, number):
            trials = run_item(store, engine, plan, number)
            with storage.write():
                storage.experiments.put_trials(experiment.hash, number, trials)
        if progress:
            progress(number + 1, experiment.items)
    return report(store, experiment.hash)


def ls(store: Store) -> list[Experiment]:
    """Every experiment of the store, finished or not, oldest first."""
    return storage_of(store).experiments.all()


def report(store: Store, ref: str) -> ExperimentReport:
    """`ref` is an experiment's title, or the start of its hash."""
    storage = storage_of(store)
    with storage.read():
        experiment, kept = _find(store, ref), storage.experiments
        plan, trials = kept.plan(experiment.hash), kept.trials(experiment.hash)
        rated, raters = kept.ratings(experiment.hash), kept.raters(experiment.hash)
        return analysis.analyse(experiment, plan, trials, rated, raters)


def html(report: ExperimentReport) -> str:
    """The report as one page with its plots. It needs the `plot` extra."""
    extras.require("plot", "A page", "jinja2")
    from manifold.lab.experiments import page

    return page.render(report)


def blind(store: Store, ref: str) -> str:
    """A CSV sheet of the replies, in an order and under codes that tell nothing of their arms."""
    kept, experiment = storage_of(store).experiments, _find(store, ref)
    return ratings.sheet(experiment.hash, kept.plan(experiment.hash), kept.trials(experiment.hash))


def rate(
    store: Store, ref: str, sheet: str | os.PathLike[str] | bytes, rater: str = "rater"
) -> int:
    """Read a filled-in sheet, and count its ratings. They replace that rater's earlier ones."""
    storage, experiment = storage_of(store), _find(store, ref)
    codes = {ratings.code(experiment.hash, t) for t in storage.experiments.trials(experiment.hash)}
    given = ratings.read(sources.read_bytes(sheet), codes)
    with storage.write():
        storage.experiments.rate(experiment.hash, validation.label(rater, "The rater"), given)
    return len(given)


def _find(store: Store, ref: str) -> Experiment:
    text, known = names.name_key(validation.label(ref, "An experiment")), ls(store)
    found = [
        each
        for each in known
        if text == names.name_key(each.title) or (len(text) >= 8 and each.hash.startswith(text))
    ]
    if not found:
        raise NotFound(
            f"No experiment is called {validation.quoted(ref)}. `manifold experiment ls` has them.",
            [each.title for each in known],
        )
    if len(found) > 1:
        hashes = [each.hash[:8] for each in found]
        raise Conflict(
            f"That fits {len(found)} experiments: {', '.join(hashes)}. Give one.", hashes
        )
    return found[0]
