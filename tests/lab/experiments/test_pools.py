"""What an experiment makes stays out of pools, and can be removed."""

import json
import shutil

import httpx
import numpy as np
import pytest

import manifold
from manifold import Conflict, InvalidInput, NotFound
from manifold.lab import experiments, geometry
from manifold.storage.migrations.format_002 import experiments as step
from tests.support import ids, serving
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


def test_one_that_is_removed_midway_or_refused_leaves_nothing(store, local, engine, tmp_path):
    def remove(done, total):
        experiments.remove(store, "Other")
        raise KeyboardInterrupt

    count, plan = len(local), tmp_path / "plan.toml"
    plan.write_text(PLAN.replace("Keys", "Other"))
    with pytest.raises(KeyboardInterrupt):
        experiments.run(store, plan, engine, progress=remove)
    with pytest.raises(Conflict, match="cannot go on"):
        experiments.run(store, plan, engine)
    local.add(np.ones(local.get("Mine").width), "org/tiny", 1, name="Flat")
    plan.write_text(PLAN.replace("Mine", "Flat"))
    with pytest.raises(InvalidInput, match="cannot give mean"):
        experiments.run(store, plan, engine)
    assert len(local) == count + 1
    with pytest.raises(NotFound, match="experiment ls"):
        local.select("experiment/Other")


@pytest.mark.slow
def test_a_run_through_a_server_resumes_and_gives_what_the_folder_did(finished, engine, tmp_path):
    def stop(done, total):
        assert pools(local) == before
        raise KeyboardInterrupt

    plan, expected = finished[0] / "plan.toml", finished[3]
    with manifold.open(tmp_path / "new") as local, serving(local) as url:
        local.capture(engine, OWN, [1, 2], "all", names=["Mine"] + [None] * 21)
        remote, own, before = manifold.connect(url), ids(local.states()), pools(local)
        with pytest.raises(KeyboardInterrupt):
            experiments.run(remote, plan, engine, progress=stop)
        first = experiments.report(remote, "Keys").runs
        report = experiments.run(remote, plan, engine)
        assert report.runs[: len(first)] == first != report.runs
        assert (report.results_hash, report.settings) == (expected.results_hash, expected.settings)
        assert pools(local) == before
        experiments.remove(remote, "Keys")
        assert ids(local.states()) == own
        remote.capture(engine, "Mine again.", 1)
        assert local.neighbors("Mine@1").pool == 22


@pytest.mark.slow
def test_a_server_keeps_no_plan_or_trials_that_it_could_not_report_on(url, finished):
    def post(path, document, **query):
        return httpx.post(f"{url}/v1/{path}", params=query, content=json.dumps(document))

    query = {"design": finished[3].experiment.design_hash}
    plan = httpx.get(f"{url}/v1/plans", params=query).json()["plans"][0]["plan"]
    design = plan["design"] | {"title": 7}
    for change in (
        {"units": []},
        {"sources": [[], []]},
        {"design": None},
        {"design": design | {"arms": ["text"]}},
        {"design": design | {"settings": [{"layer": 1}] * 2}},
    ):
        assert post("plans", plan | change, design="a" * 64).status_code == 422, change
    (frozen,) = post("plans", plan | {"design": design}, design="a" * 64).json()["plans"]
    trial, query = finished[3].runs[0].model_dump(), {"experiment": frozen["experiment"]["hash"]}
    for change in ({"item": "2"}, {"arm": "text"}, {"setting": 2}, {"kl": "much"}):
        assert post("trials", [trial | change], item=0, **query).status_code == 422, change
    assert post("trials", [], item=0, **query).status_code == 422
    assert post("trials", [trial], item=2, **query).status_code == 404
    assert httpx.get(f"{url}/v1/experiments/7").json()["runs"] == []
    assert post("trials", [trial], item=0, **query).json() == {"count": 1}
    assert httpx.get(f"{url}/v1/experiments/7").json()["runs"] == [trial]
    odd = httpx.post(f"{url}/v1/turns", json={"text": "Hi"}, headers={"X-Manifold-Experiment": "7"})
    assert odd.status_code == 422


def test_the_migration_finds_from_plan_and_trials_what_a_run_marks(local):
    db, tables = local.storage.db, ("experiment_states", "experiment_turns")
    marked = [db.all(f"SELECT * FROM {table} ORDER BY 1") for table in tables]
    with db.migrating():
        db.run_script("".join(f"DROP TABLE {table};" for table in tables))
        step.migrate(local.storage)
    assert [db.all(f"SELECT * FROM {table} ORDER BY 1") for table in tables] == marked
