import hashlib
import json
import signal
import threading
from urllib.parse import unquote

import numpy as np
import pytest

import manifold
from manifold.ingest.find import FileFinder
from manifold.ingest.watch import watch
from manifold.schemas.ingest import IngestOptions, IngestReport
from tests.support import (
    chat,
    output_of,
    python,
    requests,
    write_aliases,
    write_deposit,
    write_transcript,
)

DAY = "2026-08-29"


class Uploader:
    """Fills a prefix as the engine's own uploader does."""

    def __init__(self, s3, url, scratch):
        self.s3, self.url, self.scratch, self.rows = s3, url, scratch, []
        self.name, self.prefix = url.removeprefix("s3://").split("/")

    def put(self, key, data):
        self.s3.put_object(Bucket=self.name, Key=f"{self.prefix}/{key}", Body=data)
        return f"{self.url}/{key}"

    def deposit(self, request, *, row=True, harm=False, **fields):
        path = write_deposit(self.scratch, request, **fields)
        key, data = f"m/default/{DAY}/{path.name}", path.read_bytes()
        if row:
            digest = hashlib.sha256(data).hexdigest()
            self.rows.append({"key": f"{self.prefix}/{key}", "sha256": digest, "model": "wrong"})
            self.put(f"_catalog/{DAY}.jsonl", "\n".join(map(json.dumps, self.rows)))
        # The lowest bit of the first value: still a valid deposit.
        return self.put(key, data[:-24] + bytes([data[-24] ^ 1]) + data[-23:] if harm else data)


@pytest.fixture
def uploader(s3, bucket, tmp_path):
    return Uploader(s3, bucket, tmp_path / "scratch")


def paths_and_codes(notices):
    return [(notice.path, notice.code) for notice in notices]


def downloads(proxy):
    return [unquote(path) for _, path, _ in proxy.seen if "list-type" not in path]


def test_a_bucket_reads_as_the_same_folder_does(store, uploader, inbox, tmp_path):
    first = write_deposit(inbox / "m" / "a é+%20" / DAY, "a", layers=(3, 5))
    write_deposit(inbox / "m" / "default" / DAY, "b", layers=(5,))
    write_deposit(inbox / "m" / "default" / DAY, "nan", np.float32([[np.nan] * 8]))
    write_deposit(inbox / "m-2", "c", model="org/other")
    write_deposit(inbox, "z", file_name="z.safetensors")
    write_deposit(inbox, "late", file_name="late.safetensors.partial")
    write_deposit(inbox / ".manifold", "own")
    write_aliases(inbox / "residuals.json", {"Ghost": first})
    write_transcript(inbox / "chat.jsonl", chat("talk", "a", "b"))
    (inbox / "notes.txt").write_text("Nothing to see.")
    (inbox / "empty").touch()
    for path in inbox.rglob("*"):
        key = path.relative_to(inbox)
        uploader.put(f"{key}/", b"") if path.is_dir() else uploader.put(key, path.read_bytes())
    uploader.s3.put_object(
        Bucket=uploader.name, Key="lab-old/x.safetensors", Body=b"Not under the prefix."
    )

    report = store.ingest(uploader.url)
    with manifold.open(tmp_path / "from-disk") as twin:
        expected = twin.ingest(inbox).model_dump_json().replace(str(inbox), uploader.url)
        assert report.model_dump_json() == expected
        assert store.states() == twin.states()
    assert (len(report.added), report.turns, report.named) == (5, 4, ["Ghost"])
    assert (len(report.failed), len(report.skipped)) == (1, 3)
    assert store.ingest(f"{uploader.url}/").added == []


def test_the_listing_says_what_exists_and_the_catalog_what_it_held(store, uploader):
    uploader.deposit("listed")
    uploader.deposit("unlisted", row=False)
    uploader.rows += [
        uploader.rows[0],
        {"key": f"lab/m/default/{DAY}/gone.safetensors", "sha256": "0" * 64},
    ]
    harmed = uploader.deposit("harmed", harm=True)
    shard = uploader.put(
        "_catalog/2026-08-30.jsonl", b'[]\n{"key": 1, "sha256": ""}\n\xff{"key": "la'
    )

    report = store.ingest(uploader.url)
    assert requests(store.states()) == ["listed", "unlisted"]
    assert paths_and_codes(report.failed) == [(harmed, "damaged")]
    assert uploader.rows[-1]["sha256"] in report.failed[0].reason
    assert paths_and_codes(report.skipped) == [(shard, "unchecked")]
    for below_the_catalog in (harmed, f"{uploader.url}/m/default"):
        assert paths_and_codes(store.ingest(below_the_catalog).failed) == [(harmed, "damaged")]


def test_a_catalog_still_checks_deposits_that_were_copied_to_another_prefix(local, uploader):
    harmed = uploader.deposit("harmed", harm=True)
    moved = {**uploader.rows[0], "key": uploader.rows[0]["key"].replace("lab/", "old/signals/")}
    uploader.put(f"_catalog/{DAY}.jsonl", json.dumps(moved))
    assert paths_and_codes(local.ingest(f"s3://{uploader.name}").failed) == [(harmed, "damaged")]


def test_the_model_never_comes_from_the_key(local, uploader):
    uploader.deposit("named", model="org/real")
    unnamed = uploader.deposit("unnamed", model="")
    report = local.ingest(uploader.url)
    assert (report.new_models, paths_and_codes(report.failed)) == (
        ["org/real"],
        [(unnamed, "invalid_input")],
    )


def test_objects_and_paths_mix_in_the_order_given(store, uploader, inbox):
    b, notes = uploader.deposit("b"), uploader.put("notes.txt", b"Nothing to see.")
    uploader.deposit("not-asked-for")
    wrong = [b[:-1], "s3://no-such-bucket-here/x", "s3://", "s3://a b/c", notes]
    report = store.ingest([write_deposit(inbox, "c"), b, *wrong, write_deposit(inbox, "a")])
    assert requests(store.states()) == ["c", "b", "a"]
    assert paths_and_codes(report.failed) == [
        (b[:-1], "not_found"),
        *((u, "invalid_input") for u in wrong[1:]),
    ]


def test_what_is_too_large_or_foreign_is_not_downloaded(local, uploader, faulty, monkeypatch):
    monkeypatch.setattr("manifold.limits.FILE_BYTES", 2**20)
    large = uploader.deposit("large", rows=np.ones((1, 2**18), np.float32), row=False)
    archive = uploader.put("weights.tar", b"x" * (2**20 + 1))
    report = local.ingest(uploader.url)
    assert (paths_and_codes(report.failed), paths_and_codes(report.skipped)) == (
        [(large, "too_large")],
        [(archive, "unknown_kind")],
    )
    assert downloads(faulty) == [archive.removeprefix("s3:/")]  # Only its start.


@pytest.mark.parametrize(("limit", "value"), [("_OBJECTS_AHEAD", 3), ("_BYTES_AHEAD", 1000)])
def test_downloads_overlap_but_keep_near_the_reader(uploader, faulty, monkeypatch, limit, value):
    urls = [uploader.deposit(f"r{n}", row=False) for n in range(6)]
    assert 1000 / 3 < next(uploader.scratch.iterdir()).stat().st_size < 1000 / 2
    monkeypatch.setattr(f"manifold.ingest.s3.{limit}", value)
    inputs, report = FileFinder(), IngestReport()
    found = iter(inputs.find(uploader.url, report))
    together = threading.Barrier(3, timeout=20)  # Each is answered only once three are asked for.
    faulty.fault = lambda *_: None if together.wait() >= 0 else 500
    reading = inputs.read(found, report)
    assert next(reading).path == urls[0]
    assert len(downloads(faulty)) == 3
    assert [file.path for file in found] == urls[3:]  # The rest have not even been looked at.


def test_bad_objects_and_passing_faults_stop_nothing(local, uploader, faulty):
    urls = {
        name: uploader.deposit(name) for name in ("busy", "cut", "dead", "gone", "secret", "whole")
    }
    once = {"-busy-": 429, "-cut-": "cut"}
    always = {"-dead-": 500, "-gone-": 404, "-secret-": 403}

    def fault(_, path):
        word = next((word for word in [*once, *always] if word in path), None)
        return once.pop(word, None) or always.get(word)

    faulty.fault = fault
    report = local.ingest(uploader.url)
    assert requests(local.states()) == ["busy", "cut", "whole"]
    assert paths_and_codes(report.failed) == [
        (urls["dead"], "unavailable"),
        (urls["secret"], "forbidden"),
    ]
    assert paths_and_codes(report.skipped) == [(urls["gone"], "vanished")]


def test_an_outage_keeps_what_came_before_it(store, uploader, faulty, monkeypatch):
    monkeypatch.setattr("manifold.ingest.s3._OBJECTS_AHEAD", 2)
    uploader.deposit("a")
    rest = [uploader.deposit(f"r{n:02}", row=False) for n in range(16)]
    faulty.fault = lambda _, path: 503 if "-r" in path.rpartition("/")[2] else None
    report = store.ingest(uploader.url)
    assert requests(store.states()) == ["a"]
    assert paths_and_codes(report.failed) == [(url, "unavailable") for url in rest]
    assert not any("-r15-" in path for path in downloads(faulty))

    faulty.fault = lambda *_: None
    assert len(store.ingest(uploader.url).added) == 16


def test_deposits_are_not_taken_unchecked_while_their_catalog_is_out(local, uploader, faulty):
    uploader.deposit("harmed", harm=True)
    faulty.fault = lambda _, path: 503 if path.endswith(".jsonl") else None
    assert (paths_and_codes(local.ingest(uploader.url).failed), len(local)) == (
        [(uploader.url, "unavailable")],
        0,
    )


def test_watch_reads_each_object_once_and_outlasts_an_outage(local, uploader, faulty):
    looks = watch(local, [uploader.url], IngestOptions(), interval=0)
    assert next(looks).failed == []  # Nothing is there yet.
    uploader.deposit("m")
    assert len(next(looks).added) == 1

    earlier = uploader.deposit("a", row=False)
    for down in ("list-type", "-a-"):
        faulty.fault = lambda _, path, down=down: 503 if down in path else None
        failures = [notice.code for _ in range(4) for notice in next(looks).failed]
        assert failures == ["unavailable"]
    faulty.fault = lambda *_: None
    faulty.seen.clear()
    assert [len(next(looks).added) for _ in range(2)] == [1, 0]
    assert downloads(faulty) == [earlier.removeprefix("s3:/")]

    uploader.put("residuals.json", json.dumps({"aliases": {"Ghost": earlier}}))
    assert next(looks).named == ["Ghost"]
    uploader.put("residuals.json", json.dumps({"aliases": {"Other": uploader.rows[0]["key"]}}))
    assert next(looks).named == ["Other"]


def test_a_backup_gets_a_hint_and_is_not_downloaded(local, uploader, faulty):
    uploader.put("safe/snapshots/000001.json", b"{}")
    uploader.put("safe/packs/0123", b"x")
    (hint,) = local.ingest(uploader.url).failed
    assert f"`manifold pull {uploader.url}/safe`" in hint.reason
    assert downloads(faulty) == []

    uploader.deposit("a")
    report = local.ingest(uploader.url)
    assert (len(report.added), paths_and_codes(report.skipped)) == (
        1,
        [(f"{uploader.url}/safe", "backup")],
    )


def test_the_command(cli, uploader, s3_endpoint, faulty, tmp_path):
    uploader.deposit("a")
    faulty.fault = lambda *_: 500  # The environment's server, which the option overrides.
    command = ("ingest", uploader.url, "--endpoint-url", s3_endpoint)
    assert "Would add 1 State" in cli(*command, "--dry-run")
    assert not (tmp_path / "store").exists()
    assert "Added 1 State" in cli(*command)
    assert "is not a URL" in cli("ingest", uploader.url, "--endpoint-url", "r2", status=1)

    process = python("-m", "manifold", *command, "--watch", "--store", tmp_path / "watched")
    assert "Added 1 State" in process.stdout.readline()
    process.send_signal(signal.SIGINT)
    output_of(process)


def test_a_local_ingest_imports_neither_boto3_nor_ray(local, inbox):
    script = (
        "import sys, manifold; report = manifold.open(sys.argv[1]).ingest(sys.argv[2]);"
        "print(len(report.added), {'boto3', 'botocore', 'ray'} & set(sys.modules))"
    )
    deposit = write_deposit(inbox, "a")
    assert output_of(python("-c", script, local.path, deposit)) == "1 set()\n"
