"""The public calls of `manifold.experiments`, and the operations behind them."""

import os
from collections.abc import Callable
from pathlib import Path

from manifold import validation
from manifold.backend import LocalBackend
from manifold.engines.protocol import Engine
from manifold.errors import Conflict, NotFound
from manifold.ingest import sources
from manifold.lab.experiments import analysis, design_file, planning, ratings, removal, rendering
from manifold.lab.experiments.operations import count_trials, put_trials
from manifold.lab.experiments.records import (
    Experiment,
    ExperimentList,
    ExperimentReport,
    FrozenPlan,
    ItemTrials,
    Rater,
    RatingSheet,
    Trial,
)
from manifold.lab.experiments.trials import run_item
from manifold.operations import File, operation
from manifold.schemas import names
from manifold.schemas.responses import Count
from manifold.storage import Storage
from manifold.storage.catalog.experiments import running
from manifold.store import BaseStore


def run(
    store: BaseStore,
    file: str | os.PathLike[str],
    engine: Engine | None = None,
    *,
    notify: Callable[[str], None] = lambda sentence: None,
    progress: Callable[[int, int], None] | None = None,
) -> ExperimentReport:
    """Freeze a file's experiment and run it. One that was interrupted goes on where it stopped.

    The file needs `items` and a `sweep`. These keys may stand at its top level.

    - `title` names the experiment. The default is the file's name.
    - `model`, `adapter` and `dtype` say what to load, as for `TorchEngine`.
    - `items` is a list of tables, or the name of a JSON Lines file beside this one.
    - `defaults` is a table that fills in the keys that an item omits.
    - `sweep` is a list of tables, each of which gives every combination of its lists.
    - `arms` must hold `none` and `source`. By default it also holds `repeat`, `text`, `unrelated`,
      `random`, `shuffled` and `blank`. Nothing is called specific without `unrelated` and `random`.
    - `random_seeds` (3) is the number of random controls for each source.
    - `seed` (0) fixes the controls and the sampling.
    - `max_tokens` (8), `min_tokens` (0) and `temperature` (0) are as for `store.generate`.
    - `chat` (false) sends each text as a user's message.
    - `measure` is what `specific` is judged on: `logprob`, `hit` or `rating`. The default is the
      first that the engine and the items allow.
    - `rubric` tells raters what to judge, and `rating` needs it.
    - `level` (0.05) is the significance level.

    An item needs a `prompt`, and either a `source` or a `state`.

    - `source` is a text to capture, and `state` is the ref of a stored State that has no scope.
    - `target` is what the reply should begin with. Either every item has one, or none has.
    - `id` labels the item. The default is its number.
    - `text` is what the `text` arm puts before the prompt. The default is the `source`.
    - `unrelated` is a text for the `unrelated` arm, and `unrelated_state` is a ref for it. The
      default is the source of the next item in the same `group` that does not hold the target.

    A table of the sweep needs a `layer`.

    - `layer` is where the source is captured and written. A stored State that has no twin at that
      layer is written there as it is.
    - `positions`, `mode` and `alpha` are as for a `Mount`. A list of numbers is one choice of
      positions.
    - `relative` (false) makes alpha a share of the residual's norm at the prompt's last token.
    - `policy` is the capture's. The default is `all` for `prefix` and `ordered`, and otherwise
      `last`. By default a stored State is taken as it is.
    - `skip_sinks` leaves attention sinks out of `mean`, `first` or `last`. It is on for `mean`.
    - `keep` (1) is the largest share of a trace's rows to mount. The first row always stays.
    - `choose` picks the other rows: the `last` (the default), `even` ones, the means of equal
      stretches (`pool`), those of `rare` tokens, `outlying` ones, or those that follow a token
      which the prompt also has (`cued`).

    Args:
        store: A local or a remote store. Searches leave out what the run stores there.
        file: The experiment's TOML file.
        engine: The engine to run on. By default the file's `model` is loaded in this process.
        notify: Called before anything runs, with a sentence for each thing that the engine or the
            file cannot give, and then with one that names the frozen plan.
        progress: Called with the number of items done, and their total.

    Returns:
        The verdicts, with the figures and trials behind them. A trial whose mount was not
        verified raises nothing: it is listed in `unverified`, and left out of the figures.

    Raises:
        Conflict: The experiment is unfinished, and States that it mounts have been removed.
        Incompatible: The engine runs another model than the file names, cannot give its
            `measure`, or can run none of its settings.
        InvalidInput: The file is not a valid experiment, or names no model when there is no engine.
        NotFound: The file, or a State that it names, does not exist.
        TooLarge: The experiment has too many items or runs.
    """
    design = design_file.read(Path(file).expanduser())
    engine = engine or planning.load_engine(design)
    frozen = planning.freeze(store, engine, design, notify)
    experiment, call = frozen.experiment, store.backend.call
    if experiment.items_done < experiment.items and frozen.lacks_states:
        raise Conflict(
            f"The experiment {experiment.hash[:8]} cannot go on, as States that it mounts were "
            "removed. Its report has the finished items. To start anew, change the file's `title`."
        )
    for index in range(experiment.items):
        if not call(count_trials, experiment.hash, index).count:
            with running(experiment.design_hash):
                trials = ItemTrials(run_item(store, engine, frozen.plan, index))
            call(put_trials, trials.model_dump_json().encode(), experiment.hash, index)
        if progress:
            progress(index + 1, experiment.items)
    return report(store, experiment.hash)


def ls(store: BaseStore) -> list[Experiment]:
    """List the store's experiments, finished or not.

    Args:
        store: A local or a remote store.

    Returns:
        Each experiment's title, hashes and progress, oldest first.
    """
    return store.backend.call(list_experiments).experiments


def report(store: BaseStore, ref: str) -> ExperimentReport:
    """Analyse an experiment's stored trials, with any ratings that it has by now.

    Args:
        store: A local or a remote store.
        ref: The experiment's title, or 8 or more digits of its hash.

    Returns:
        The verdicts, with the figures and trials behind them.

    Raises:
        Conflict: Several experiments fit `ref`.
        NotFound: None does.
    """
    return store.backend.call(experiment_report, validation.label(ref, "An experiment"))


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


def blind(store: BaseStore, ref: str) -> str:
    """Make a sheet on which an experiment's replies can be rated without knowing their arms.

    Args:
        store: A local or a remote store.
        ref: The experiment's title, or 8 or more digits of its hash.

    Returns:
        CSV text with each distinct reply once, under a code and in an order that tell nothing of
        its arm. Fill in the `rating` column, and pass the sheet to `rate`.

    Raises:
        Conflict: Several experiments fit `ref`.
        NotFound: None does.
    """
    return store.backend.call(rating_sheet, ref).csv


def rate(
    store: BaseStore, ref: str, sheet: str | os.PathLike[str] | bytes, rater: str = "rater"
) -> int:
    """Store the ratings of a filled-in sheet. They replace that rater's earlier ones.

    Ratings are numbers, and higher is better. They decide `specific` only if the frozen `measure`
    is `rating`, so that a measure cannot be picked after the results are in.

    Args:
        store: A local or a remote store.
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
    data = sources.read_bytes(sheet, any_size=True)
    return store.backend.call(put_ratings, data, ref, rater).count


def remove(store: BaseStore, ref: str) -> int:
    """Remove the States that an experiment made. Its plan, its report and its ratings stay.

    So do the stored States that its file names, those of its own that you have named, and those
    that another experiment mounts.

    An unfinished experiment cannot go on afterwards. Running a finished one again only gives its
    report, so change its `title` to repeat the runs.

    Args:
        store: A local or a remote store.
        ref: The experiment's title, or 8 or more digits of its hash.

    Returns:
        How many States were removed.

    Raises:
        Conflict: Several experiments fit `ref`.
        NotFound: None does.
    """
    return store.backend.call(remove_experiment, validation.label(ref, "An experiment")).count


@operation("GET", "/v1/experiments", "lab")
def list_experiments(local: LocalBackend) -> ExperimentList:
    """List the experiments, finished or not, oldest first."""
    return ExperimentList(experiments=_all(local.storage))


@operation("GET", "/v1/experiments/{ref}", "lab", queue="reports")
def experiment_report(local: LocalBackend, ref: str) -> ExperimentReport:
    """Get an experiment's report. `ref` is a title, or the start of a hash."""
    storage = local.storage
    with storage.read():
        experiment = _find(storage, ref)
        return analysis.analyse(
            experiment,
            _read_plan(storage, experiment),
            _read_trials(storage, experiment),
            storage.experiments.mean_ratings(experiment.hash),
            [Rater(**row._asdict()) for row in storage.experiments.raters(experiment.hash)],
        )


@operation("DELETE", "/v1/experiments/{ref}/states", "lab")
def remove_experiment(local: LocalBackend, ref: str) -> Count:
    """Remove the States that an experiment made, and count them. Its plan and its report stay."""
    return Count(count=removal.remove_states(local.storage, _find(local.storage, ref).design_hash))


@operation("GET", "/v1/ratings/sheet", "lab", queue="reports")
def rating_sheet(local: LocalBackend, experiment: str) -> RatingSheet:
    """Get the sheet on which an experiment's replies are rated without their arms."""
    found = _find(local.storage, experiment)
    plan, trials = _read_plan(local.storage, found), _read_trials(local.storage, found)
    return RatingSheet(csv=ratings.blinded_sheet(found.hash, plan, trials))


@operation("POST", "/v1/ratings", "lab", queue="reports")
def put_ratings(local: LocalBackend, sheet: File, experiment: str, rater: str = "rater") -> Count:
    """Store the ratings of a filled-in sheet, in place of that rater's earlier ones."""
    storage, found = local.storage, _find(local.storage, experiment)
    codes = {ratings.reply_code(found.hash, trial) for trial in _read_trials(storage, found)}
    given, rater = ratings.read(sheet, codes), validation.label(rater, "The rater")
    with storage.write():
        storage.experiments.put_ratings(found.hash, rater, given)
    return Count(count=len(given))


def _all(storage: Storage) -> list[Experiment]:
    return [Experiment(**row._asdict()) for row in storage.experiments.all()]


def _find(storage: Storage, ref: str) -> Experiment:
    key, experiments = names.name_key(validation.label(ref, "An experiment")), _all(storage)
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
    items = map(ItemTrials.model_validate_json, storage.experiments.trials(experiment.hash))
    return [trial for item in items for trial in item.root]
