"""Damage of each kind: it is named, never handed out, and mended where a copy exists."""

import shutil

import lancedb
import numpy as np
import pytest

import manifold
from tests.support import BF16, ids

WIDTH = 96


@pytest.fixture
def tensors(local):
    """A State of each way of storing, in a commit each."""
    random = np.random.default_rng(0)
    shapes = [(1, BF16), (1, np.float32), (1, np.float16), (3, BF16), (1, np.float64), (1, BF16)]
    made = [random.normal(size=(rows, WIDTH)).astype(dtype) for rows, dtype in shapes]
    return {local.add(tensor, "m", 0).id: tensor for tensor in made}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def files_with(store, tensor):
    """The files that hold a tensor: its own, or the table's."""
    data = (tensor if len(tensor) > 1 else tensor.astype(np.float32)).tobytes()[40:104]
    found = files_in(store.path / "tables") | files_in(store.path / "tensors")
    return {path: data for path, content in found.items() if data in content}


def zero(store, tensor):
    for path, piece in files_with(store, tensor).items():
        path.write_bytes(path.read_bytes().replace(piece, bytes(len(piece))))


def assert_whole(store, tensors):
    store = manifold.open(store.path)
    assert store.verify().is_sound
    for state_id, tensor in tensors.items():
        assert store.get(state_id).tensor.tobytes() == tensor.tobytes()
    assert len(store.neighbors(next(iter(tensors)))) == len(tensors) - 1
    table = lancedb.connect(store.path / "tables").open_table(store.models()[0].table)
    assert sorted(table.to_arrow()["id"].to_pylist()) == sorted(tensors)
    assert not any((store.path / "damaged").glob("*"))


def test_a_sound_store_is_left_untouched(store, local, tensors, cli):
    store.remove(next(iter(tensors)))
    before = files_in(local.path / "tables")
    report = store.verify(repair=True)
    assert (report.states, report.damaged, report.mended) == (5, [], [])
    assert files_in(local.path / "tables") == before
    assert "Read 5 States: all is sound." in cli("verify")


@pytest.mark.parametrize("which", [0, 1, 2], ids=["bf16", "f32", "f16"])
def test_a_silently_changed_vector_is_named_and_mended_from_the_cache(local, tensors, cli, which):
    victim = list(tensors)[which]
    local.neighbors(victim)
    zero(local, tensors[victim])
    assert f"DAMAGED {victim}" in cli("verify", status=1)
    assert [fault.state for fault in local.verify().damaged] == [victim]
    assert f"Mended {victim} from the cache." in cli("verify", "--repair")
    assert_whole(local, tensors)

    # This handle was open all along, on the table that has been replaced.
    added = np.ones((1, WIDTH), np.float32)
    assert_whole(local, tensors | {local.add(added, "m", 0).id: added})


def test_an_optimized_file_is_mended_from_the_version_before(local, tensors):
    table = lancedb.connect(local.path / "tables").open_table(local.models()[0].table)
    old = set(files_in(local.path / "tables"))
    table.optimize()
    [merged] = [p for p in files_in(local.path / "tables").keys() - old if p.suffix == ".lance"]
    merged.write_bytes(merged.read_bytes()[:-100])

    report = local.verify()
    assert report.damaged[0].file == str(merged.relative_to(local.path))
    assert {fault.state for fault in report.damaged[1:]} == tensors.keys()
    assert {f.mended_from for f in local.verify(repair=True).mended[1:]} == {"table", "file"}
    assert_whole(local, tensors)


def test_a_broken_manifest_loses_nothing(local, tensors):
    newest = min((local.path / "tables").rglob("*.manifest"))
    newest.write_bytes(b"")
    assert local.verify().damaged[0].file == str(newest.relative_to(local.path))
    assert local.verify(repair=True).is_sound
    assert_whole(local, tensors)


def test_what_has_no_copy_here_comes_from_the_backup(store, local, tensors, bucket):
    local.push(bucket)
    for folder in ("tables", "tensors"):
        shutil.rmtree(local.path / folder)
    assert {fault.state for fault in store.verify().damaged} >= tensors.keys()
    report = store.verify(repair=True)
    assert {fault.mended_from for fault in report.mended if fault.state} == {"backup"}
    assert_whole(local, tensors)


def test_what_cannot_be_mended_is_kept_and_the_rest_reads_again(local, tensors, cli):
    lost, *others = tensors
    [file] = files_with(local, tensors[lost])
    cut = file.read_bytes()[:-50]
    file.write_bytes(cut)
    with pytest.raises(manifold.Damaged, match="verify --repair"):
        manifold.open(local.path).get(others[0]).tensor.sum()

    told = cli("verify", "--repair", status=1)
    assert f"DAMAGED {lost}" in told and "--restore" in told
    assert ids(local.states()) == list(tensors)
    assert cut in files_in(local.path / "damaged").values()
    assert local.get(others[0]).tensor.tobytes() == tensors[others[0]].tobytes()
    local.remove(lost)
    assert str(next(local.path.glob("damaged/*"))) in cli("verify")


def test_a_repair_waits_for_a_backup_that_is_out_of_reach(local, tensors, cli, bucket, faulty):
    local.push(bucket)
    zero(local, next(iter(tensors.values())))
    faulty.fault = lambda method, path: 503
    told = cli("verify", "--repair", status=1)
    assert "Remove nothing yet" in told and "manifold rm" not in told and "/damaged/" in told
    faulty.fault = lambda method, path: None
    assert "/damaged/" not in cli("verify", "--repair")
    assert_whole(local, tensors)
    assert local.erase(list(tensors)[1]).remains == []


def test_a_damaged_trace_is_never_overwritten_with_less(local, tensors, bucket, faulty):
    local.push(bucket)
    trace = list(tensors)[3]
    zero(local, tensors[trace])
    before = files_in(local.path / "tensors") | files_in(local.path / "tables")
    faulty.fault = lambda method, path: 503
    report = local.verify(repair=True)
    assert [fault.state for fault in report.damaged] == [trace]
    assert "The backup could not be read" in report.notes[0]
    assert files_in(local.path / "tensors") | files_in(local.path / "tables") == before

    faulty.fault = lambda method, path: None
    assert [fault.mended_from for fault in local.verify(repair=True).mended] == ["backup"]
    assert_whole(local, tensors)


def test_a_record_that_was_changed_before_it_had_a_checksum_is_found(local, tensors):
    with local.storage.write():
        local.storage.db.run("UPDATE details SET origin = 'elsewhere' WHERE seq = 2")
    [fault] = local.verify(repair=True).damaged
    assert fault.state == list(tensors)[1] and "no longer gives its id" in fault.problem


@pytest.mark.parametrize("seed", range(12))
def test_random_damage_never_gives_a_wrong_tensor(local, tensors, seed):
    local.neighbors(next(iter(tensors)))
    random = np.random.default_rng(seed)
    files = sorted((local.path / "tables").rglob("data/*"), key=lambda f: f.stat().st_mtime_ns)
    file = files[random.integers(len(files))]
    content = bytearray(file.read_bytes())
    start = random.integers(len(content) - 64)
    content[start : start + 64] = bytes(64)
    file.write_bytes(content)

    reader, refused = manifold.open(local.path), False
    for state_id, tensor in tensors.items():
        try:
            assert reader.get(state_id).tensor.tobytes() == tensor.tobytes()
        except manifold.Damaged:
            refused = True
    assert not (refused and reader.verify().is_sound)
    assert reader.verify(repair=True).is_sound
    assert_whole(local, tensors)
