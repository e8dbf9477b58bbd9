"""What an experiment makes stays out of pools, and can be removed."""

import shutil

import numpy as np
import pytest

import manifold
from manifold import Conflict, InvalidInput, NotFound
from manifold.lab import experiments, geometry
from manifold.storage.migrations.format_002 import experiments as step
from tests.support import ids
from tests.support.tiny_models import tiny_engine

PLAN = """
title = "Keys"
max_tokens = 1
random_seeds = 1
items = [
    { source = "The key is red.", prompt = "The key is", target = "red", unrelated = "A hat." },
    { state = "Mine", text = "The key is blue.", prompt = "My key is", target = "blue" },
]
[[sweep]]
layer = 1
relative = true
policy = "mean"
[[sweep]]
layer = 2
positions = "prefix"
keep = 0.5
choose = "pool"
"""
OWN = ["The key is blue.", "The key is", *(f"Note {n} is on a key." for n in range(20))]


@pytest.fixture(scope="module")
def engine():
    return tiny_engine(name="org/tiny")


def pools(store):
    """Everything that draws on a whole space, or on all the turns."""
    mine = store.get("Mine@1")
    return [
        *(store.neighbors(mine, 50, metric) for metric in ("cosine", "standardized")),
        store.neighbors(mine, 50, approximate=True),
        store.mutual_neighbors(layer=1),
        store.search_positions(mine, k=50),
        store.search_text("key red", 50),
        store.recall("What colour is the key?"),
        store.recall(ref=mine, k=50),
        store.select(["model/*", "conversation/*"]),
        geometry.projection(store, layer=1),
        geometry.health(store, layer=1),
        geometry.divergence(store),
    ]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, engine):
    folder = tmp_path_factory.mktemp("experiment")
    (folder / "plan.toml").write_text(PLAN)
    with manifold.open(folder / "store") as store:
        store.capture(engine, OWN, [1, 2], "all", names=["Mine"] + [None] * 21)
        own, before = ids(store.states()), pools(store)
        report = experiments.run(store, folder / "plan.toml", engine)
    return folder, own, before, report


@pytest.fixture
def local(finished, tmp_path):
    with manifold.open(shutil.copytree(finished[0] / "store", tmp_path / "store")) as store:
        yield store


def test_no_pool_changes_unless_it_is_asked_to(local, finished):
    _, own, before, report = finished
    assert pools(local) == before
    made = [state for state in local.states() if state.id not in own]
    assert local.select("experiment/keys") == local.select("experiment/*") == made
    at_1 = {state.id for state in local.states(layer=1)}
    assert local.neighbors("Mine@1", experiments=True).pool == len(at_1) - 1 > 22
    assert {p.state for p in geometry.projection(local, layer=1, experiments=True).points} == at_1
    assert "red" in local.search_text("red", experiments=True)[0].turn.text
    assert local.neighbors(report.runs[-1].source, session="experiment control").pool
    assert local.search_text("key", conversation=made[0].conversation)


def test_what_the_user_names_derives_or_says_again_is_theirs(local, finished, engine):
    control = next(run.source for run in finished[3].runs if run.arm == "random")
    assert local.neighbors("Mine@1").pool == 21
    local.name(control, "Noise")
    mean = local.derive.reduce("Mine@1", "mean", skip_sinks=True)
    assert mean.id in {run.source for run in finished[3].runs}
    assert local.neighbors("Mine@1").pool == 23
    local.capture(engine, "The key is red.", 2)
    assert local.search_text("red")
    experiments.remove(local, "Keys")
    assert ids(local.select([control, mean])) == [control, mean.id]


def test_removal_keeps_the_report_and_the_users_states(store, local, finished, engine):
    folder, own, before, report = finished
    count = len(local) - len(own)
    assert experiments.remove(store, "Keys") == count and experiments.remove(store, "Keys") == 0
    assert ids(store.states()) == own and pools(local) == before
    assert experiments.report(store, "Keys") == report and experiments.blind(store, "Keys")
    assert experiments.run(local, folder / "plan.toml", engine) == report
    assert local.verify().is_sound


def test_shared_controls_pass_on_and_a_removed_experiment_repeats(
    local, finished, engine, tmp_path
):
    def stop(done, total):
        raise KeyboardInterrupt

    _, own, _, report = finished
    for title in ("Second", "Third"):
        (tmp_path / f"{title}.toml").write_text(PLAN.replace("Keys", title))
    with pytest.raises(KeyboardInterrupt):
        experiments.run(local, tmp_path / "Second.toml", engine, progress=stop)
    experiments.remove(local, "Keys")
    assert experiments.run(local, tmp_path / "Second.toml", engine).verdicts.applied
    experiments.remove(local, "Second")
    assert ids(local.states()) == own

    again = experiments.run(local, tmp_path / "Third.toml", engine)
    assert again.results_hash == report.results_hash and local.neighbors("Mine@1").pool == 21


def test_one_that_is_removed_midway_or_refused_leaves_nothing(local, finished, engine, tmp_path):
    def remove(done, total):
        experiments.remove(local, "Other")
        raise KeyboardInterrupt

    count, plan = len(local), tmp_path / "plan.toml"
    plan.write_text(PLAN.replace("Keys", "Other"))
    with pytest.raises(KeyboardInterrupt):
        experiments.run(local, plan, engine, progress=remove)
    with pytest.raises(Conflict, match="cannot go on"):
        experiments.run(local, plan, engine)
    local.add(np.ones(local.get("Mine").width), "org/tiny", 1, name="Flat")
    plan.write_text(PLAN.replace("Mine", "Flat"))
    with pytest.raises(InvalidInput, match="cannot give mean"):
        experiments.run(local, plan, engine)
    assert len(local) == count + 1
    with pytest.raises(NotFound, match="experiment ls"):
        local.select("experiment/Other")


def test_the_migration_finds_from_plan_and_trials_what_a_run_marks(local):
    db, tables = local.storage.db, ("experiment_states", "experiment_turns")
    marked = [db.all(f"SELECT * FROM {table} ORDER BY 1") for table in tables]
    with db.migrating():
        db.run_script("".join(f"DROP TABLE {table};" for table in tables))
        step.migrate(local.storage)
    assert [db.all(f"SELECT * FROM {table} ORDER BY 1") for table in tables] == marked
