"""A backup in a plain folder: what only a disk can do wrong."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import manifold
from manifold.backup.folder import Folder
from manifold.backup.replication import open_replica
from tests.backup.support import rows, seen


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "disk").mkdir()
    return tmp_path / "disk"


@pytest.fixture(params=["ext4", "exFAT"])
def any_file_system(request, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links")

    if request.param == "exFAT":
        monkeypatch.setattr(Path, "hardlink_to", refuse)


def test_an_object_is_written_once_and_whole(disk, any_file_system, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    folder = Folder(disk)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "link", die)
        patch.setattr(Path, "replace", die)
        folder.create("packs/a", b"killed")
    assert list(folder.list("packs/")) == []
    etag = folder.create("packs/a", b"first")
    assert folder.create("packs/a", b"first") == etag and not folder.create("packs/a", b"second")
    assert folder.get_with_etag("packs/a", range(1, 3)) == (b"ir", etag)
    assert list(folder.list("packs/")) == [("packs/a", 5, etag)]


def test_a_manifest_appears_only_after_its_packs_are_synced(local, disk, monkeypatch):
    synced, fsync, link = set(), os.fsync, os.link

    def checked_link(draft, path, **options):
        needed = [Path(draft), *disk.glob("packs/*")]
        if "snapshots" in str(path):
            needed.append(disk / "packs")
        assert {each.stat().st_ino for each in needed} <= synced
        synced.discard(Path(path).parent.stat().st_ino)
        link(draft, path, **options)

    monkeypatch.setattr(os, "fsync", lambda fd: synced.add(os.fstat(fd).st_ino) or fsync(fd))
    monkeypatch.setattr(os, "link", checked_link)
    local.add(rows(1), "m", 0)
    local.push(disk)
    assert {each.stat().st_ino for each in (disk, disk / "snapshots")} <= synced


def test_the_commands_and_a_replica_take_a_folder(cli, local, disk, tmp_path, monkeypatch):
    local.add_many(rows(3), "m", 0)
    monkeypatch.chdir(disk)
    assert f"Pushed snapshot 1 (3 States, 0 turns) to {disk}/lab:" in cli("push", "lab/")
    monkeypatch.chdir(tmp_path)
    assert "Nothing new" in cli("push") and "all is sound" in cli("verify", "--backup")
    assert "is a backup" in cli("ingest", disk, "--store", disk / "lab", status=1)
    assert "no backup at" in cli("pull", disk / "typo", "--store", "new", status=1)
    assert not Path("new").exists() and [each.name for each in disk.iterdir()] == ["lab"]
    shutil.move(disk / "lab", "moved")
    assert "Pulled snapshot 1" in cli("pull", "moved", "--store", "new")
    with manifold.open("new") as new, open_replica(tmp_path / "cache", "moved", None) as replica:
        assert seen(new) == seen(local) == seen(manifold.Store(replica))


@pytest.mark.parametrize("within", ["", "lab"])
def test_an_unplugged_disk_is_not_an_empty_backup(local, disk, within):
    local.add(rows(1), "m", 0)
    local.push(disk / within)
    away = disk.rename(disk.with_name("away"))
    disk.mkdir()  # The mount point stays.
    for call in (local.push, local.pull, lambda: local.verify(backup=True)):
        with pytest.raises(manifold.Unavailable, match="Plug in"):
            call()
    assert list(disk.iterdir()) == [] and local.status().backed_up
    away.replace(disk)
    assert not local.push().changed


def test_a_disk_that_goes_during_a_push_is_not_made_anew(local, disk):
    local.add(rows(1), "m", 0)
    with pytest.raises(manifold.Unavailable, match="Plug in"):
        local.push(disk / "lab", progress=lambda *_: shutil.rmtree(disk / "lab"))
    assert list(disk.iterdir()) == [] and not local.status().backed_up


def test_only_a_new_or_an_empty_folder_becomes_a_backup(local, other, disk):
    (disk / "thesis.tex").touch()
    for path, problem in [
        (disk / "typo" / "lab", "There is no folder"),
        (disk, "holds other things"),
        (disk / "thesis.tex", "holds other things"),
        (other.path, "is a store"),
        (local.path / "backup", "is a store"),
        ("https://example.invalid/lab", "not a bucket's URL"),
        ("", "not a path"),
    ]:
        with pytest.raises(manifold.InvalidInput, match=problem):
            local.push(path)
    with pytest.raises(manifold.InvalidInput, match="has no endpoint"):
        local.push(disk / "lab", endpoint_url="http://127.0.0.1:1")
    assert local.status().url is None and len(list(disk.iterdir())) == 1
    (disk / "thesis.tex").rename(disk / ".DS_Store")
    (disk / "lost+found").mkdir()
    assert local.push(disk).changed
