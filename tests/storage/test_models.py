import pytest

import manifold
from tests.support import ids, write_deposit

HUB = "/root/.cache/huggingface/hub/models--org--m/snapshots/0a1b2c"


@pytest.mark.parametrize("source", ["org/m", "/home/a/models/org/m/", HUB, r"D:\models\org\m"])
def test_host_paths_are_shortened(store, inbox, source):
    store.ingest(write_deposit(inbox, "a", model=source))
    assert store.get("a").model == "org/m"
    assert store.states("org/m") == store.states(source) == store.states()


def test_a_second_path_is_refused_until_it_is_aliased(store, inbox):
    write_deposit(inbox, "a", model="/home/a/org/m")
    write_deposit(inbox, "b", model="/home/b c/org/m")
    report = store.ingest(inbox)
    assert "`manifold model alias '/home/b c/org/m' org/m`" in report.failed[0].reason
    store.alias_model("/home/b c/org/m", "org/m")
    assert len(store.ingest(inbox).added) == 1
    assert [(model.name, model.states) for model in store.models()] == [("org/m", 2)]


def test_equal_width_does_not_mix_models_or_layers(store):
    places = [("Gemma", 1), ("gemma", 1), ("gemma", 2)]
    states = [store.add([1, 2], model=model, layer=layer) for model, layer in places]
    states.append(store.add([1, 2], model="gemma", layer=2, site="final_norm"))
    assert [store.neighbors(state).pool for state in states] == [0, 0, 0, 0]
    assert len({model.table.lower() for model in store.models()}) == 2
    with pytest.raises(manifold.Incompatible, match=r"gemma layer 1.*gemma layer 2"):
        store.compare(states[1], states[2])


def test_model_and_layer_only_fill_in(store, inbox):
    path = write_deposit(inbox, "a", model="/x/org/m")
    assert "--as-model" in store.ingest(path, model="org/other").failed[0].reason
    assert "--as-model" in store.ingest(path, model="/y/org/m").failed[0].reason
    assert "--layer says 4" in store.ingest(path, layer=4).failed[0].reason
    assert len(store.ingest(path, model="org/m", layer=3).added) == 1

    built = write_deposit(inbox, "", layers=(-1,), model="", token_reduce="built")
    assert "Give --model" in store.ingest(built).failed[0].reason
    assert "Give --layer" in store.ingest(built, model="org/m").failed[0].reason
    state = store.get(*store.ingest(built, model="org/m", layer=7).added)
    assert (state.layer, state.policy, state.request_id) == (7, "derived", None)


def test_as_model_overrides_and_keeps_the_id(store, inbox):
    path = write_deposit(inbox, "a")
    expected = store.ingest(path, dry_run=True).added
    assert store.ingest(path, as_model="org/m-lora").added == expected
    assert store.get("a").model == "org/m-lora"


def test_a_declared_model_checks_its_first_state(store, inbox):
    store.declare_model("org/m", 4, blocks=3, architecture="gemma4")
    assert "8 wide, but org/m is 4" in store.ingest(write_deposit(inbox, "a")).failed[0].reason
    with pytest.raises(manifold.Incompatible, match="no layer 3"):
        store.add([1, 2, 3, 4], model="org/m", layer=3)
    assert store.search([1, 2, 3, 4], model="org/m", layer=2) == []
    assert store.add([1, 2, 3, 4], model="/any/org/m", layer=2).architecture == "gemma4"
    for width, blocks in [(5, None), (4, 2)]:
        with pytest.raises(manifold.Incompatible):
            store.declare_model("org/m", width, blocks)


def test_renaming_keeps_ids_and_later_files_follow(store, inbox):
    before = store.ingest(write_deposit(inbox, "a", model="/x/org/m")).added
    store.rename_model("org/m", "gemma")
    write_deposit(inbox, "b", model="/x/org/m"), write_deposit(inbox, "c", model="org/m")
    write_deposit(inbox, "d", model="/y/org/m")
    report = store.ingest(inbox)
    assert ids(store.states("gemma")) == before + report.added
    assert (len(report.added), len(report.failed)) == (2, 1)


def test_a_file_without_a_model_is_one_state_under_any_of_the_models_names(store, inbox):
    built = write_deposit(inbox, "", model="", token_reduce="built")
    first = store.ingest(built, model="org/m")
    assert first.new_models == ["org/m"]
    store.rename_model("org/m", "gemma")
    assert store.ingest(built, model="gemma").added == []
    store.remove(*first.added)
    assert store.ingest(built, model="gemma").added == []
    assert store.ingest(built, model="gemma", restore=True).added == first.added


def test_a_wrong_width_or_alias_can_be_corrected(store, inbox):
    store.declare_model("a", 5), store.declare_model("b", 8)
    assert store.declare_model("a", 8).width == 8
    store.alias_model("/x/org/m", "b"), store.alias_model("/x/org/m", "a")
    path = write_deposit(inbox, "r", model="/x/org/m")
    assert store.get(*store.ingest(path).added).model == "a"
    assert "under a" in store.ingest(path, as_model="b").failed[0].reason


def test_models_are_never_merged(store):
    store.add([1], model="a", layer=0), store.add([1], model="b", layer=0)
    for merge in (store.alias_model, store.rename_model):
        with pytest.raises(manifold.Conflict, match="never merged"):
            merge("a", "b")


def test_removing_a_model(store, local, inbox):
    write_deposit(inbox, "a", layers=(3, 3), token_reduce="all")
    added = store.ingest(inbox).added
    assert store.remove_model("org/m").states == 1
    assert (len(store), store.models(), store.ingest(inbox).added) == (0, [], [])
    assert not [
        p for f in ("tables", "tensors") for p in (local.path / f).rglob("*") if p.is_file()
    ]
    assert store.ingest(inbox, restore=True).added == added
    assert store.get("a").tensor.shape == (2, 8)
    with pytest.raises(manifold.NotFound, match="The store has: org/m"):
        store.remove_model("org/n")
