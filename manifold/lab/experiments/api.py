"""The public calls of `manifold.experiments`."""

import os
from collections.abc import Callable
from pathlib import Path

from pydantic import TypeAdapter

from manifold import validation
from manifold.engines.protocol import Engine
from manifold.errors import Conflict, NotFound
from manifold.ingest import sources
from manifold.lab.experiments import analysis, design_file, planning, ratings, rendering
from manifold.lab.experiments.records import Experiment, ExperimentReport, FrozenPlan, Rater, Trial
from manifold.lab.experiments.trials import run_item
from manifold.schemas import names
from manifold.storage import Storage
from manifold.store import Store, local_storage


def run(
    store: Store,
    file: str | os.PathLike[str],
    engine: Engine | None = None,
    *,
    notify: Callable[[str], None] = lambda sentence: None,
    progress: Callable[[int, int], None] | None = None,
) -> ExperimentReport:
    """Freeze a file's experiment and run it. One that was interrupted goes on where it stopped.

    Args:
        store: A local store, from `manifold.open`. The sources, controls and runs all stay in it.
        file: The experiment's TOML file, as docs/experiments.md describes it.
        engine: The engine to run on. By default the file's `model` is loaded in this process.
        notify: Called before anything runs, with a sentence for each thing that the engine or the
            file cannot give, and then with one that names the frozen plan.
        progress: Called with the number of items done, and their total.

    Returns:
        The verdicts, with the figures and trials behind them. A trial whose mount was not
        verified raises nothing: it is listed in `unverified`, and left out of the figures.

    Raises:
        Incompatible: The engine runs another model than the file names, cannot give its
            `measure`, or can run none of its settings.
        InvalidInput: The file is not a valid experiment, or names no model when there is no engine.
        NotFound: The file, or a State that it names, does not exist.
        TooLarge: The experiment has too many items or runs.
    """
    storage, design = local_storage(store), design_file.read(Path(file).expanduser())
    engine = engine or planning.load_engine(design)
    experiment = planning.freeze(store, engine, design, notify)
    plan = _read_plan(storage, experiment)
    for index in range(experiment.items):
        if not storage.experiments.is_done(experiment.hash, index):
            trials = TypeAdapter(list[Trial]).dump_json(run_item(store, engine, plan, index))
            with storage.write():
                storage.experiments.put_trials(experiment.hash, index, trials.decode())
        if progress:
            progress(index + 1, experiment.items)
    return report(store, experiment.hash)


def ls(store: Store) -> list[Experiment]:
    """List the store's experiments, finished or not.

    Args:
        store: A local store, from `manifold.open`.

    Returns:
        Each experiment's title, hashes and progress, oldest first.
    """
    return [Experiment(**row._asdict()) for row in local_storage(store).experiments.all()]


def report(store: Store, ref: str) -> ExperimentReport:
    """Analyse an experiment's stored trials, with any ratings that it has by now.

    Args:
        store: A local store, from `manifold.open`.
        ref: The experiment's title, or 8 or more digits of its hash.

    Returns:
        The verdicts, with the figures and trials behind them.

    Raises:
        Conflict: Several experiments fit `ref`.
        NotFound: None does.
    """
    storage = local_storage(store)
    with storage.read():
        experiment = _find(store, ref)
        return analysis.analyse(
            experiment,
            _read_plan(storage, experiment),
            _read_trials(storage, experiment),
            storage.experiments.mean_ratings(experiment.hash),
            [Rater(**row._asdict()) for row in storage.experiments.raters(experiment.hash)],
        )


def html(report: ExperimentReport) -> str:
    """Render a report with its tables and plots.

    Args:
        report: What `run` or `report` returned.

    Returns:
        One HTML page, which needs no network.

    Raises:
        Unavailable: The `plot` extra is not installed.
    """
    return rendering.report_page(report)


def blind(store: Store, ref: str) -> str:
    """Make a sheet on which an experiment's replies can be rated without knowing their arms.

    Args:
        store: A local store, from `manifold.open`.
        ref: The experiment's title, or 8 or more digits of its hash.

    Returns:
        CSV text with each distinct reply once, under a code and in an order that tell nothing of
        its arm. Fill in the `rating` column, and pass the sheet to `rate`.

    Raises:
        Conflict: Several experiments fit `ref`.
        NotFound: None does.
    """
    storage, experiment = local_storage(store), _find(store, ref)
    plan, trials = _read_plan(storage, experiment), _read_trials(storage, experiment)
    return ratings.blinded_sheet(experiment.hash, plan, trials)


def rate(
    store: Store, ref: str, sheet: str | os.PathLike[str] | bytes, rater: str = "rater"
) -> int:
    """Store the ratings of a filled-in sheet. They replace that rater's earlier ones.

    Args:
        store: A local store, from `manifold.open`.
        ref: The experiment's title, or 8 or more digits of its hash.
        sheet: The path or the bytes of a sheet from `blind`. A row with no rating is skipped.
        rater: Who gave the ratings. Several raters are averaged.

    Returns:
        The number of ratings that were read.

    Raises:
        Conflict: Several experiments fit `ref`.
        InvalidInput: The sheet has no rating, one that is not a number, two that disagree, or a
            code from another experiment.
        NotFound: There is no such experiment or file.
    """
    storage, experiment = local_storage(store), _find(store, ref)
    trials = _read_trials(storage, experiment)
    codes = {ratings.reply_code(experiment.hash, trial) for trial in trials}
    given = ratings.read(sources.read_bytes(sheet, any_size=True), codes)
    rater = validation.label(rater, "The rater")
    with storage.write():
        storage.experiments.put_ratings(experiment.hash, rater, given)
    return len(given)


def _find(store: Store, ref: str) -> Experiment:
    key, experiments = names.name_key(validation.label(ref, "An experiment")), ls(store)
    matches = [
        each
        for each in experiments
        if key == names.name_key(each.title) or (len(key) >= 8 and each.hash.startswith(key))
    ]
    if not matches:
        raise NotFound(
            f"No experiment is called {validation.quoted(ref)}. `manifold experiment ls` has them.",
            [each.title for each in experiments],
        )
    if len(matches) > 1:
        hashes = [each.hash[:8] for each in matches]
        raise Conflict(
            f"That fits {len(matches)} experiments: {', '.join(hashes)}. Give one.", hashes
        )
    return matches[0]


def _read_plan(storage: Storage, experiment: Experiment) -> FrozenPlan:
    return FrozenPlan.model_validate_json(storage.experiments.plan(experiment.hash))


def _read_trials(storage: Storage, experiment: Experiment) -> list[Trial]:
    parse = TypeAdapter(list[Trial]).validate_json
    return [trial for item in storage.experiments.trials(experiment.hash) for trial in parse(item)]
