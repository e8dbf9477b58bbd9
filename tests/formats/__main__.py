"""Write the archive of the current format: `python -m tests.formats`."""

import csv
import io
import json
import os
import shutil
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import boto3
import numpy as np

import manifold
from manifold.storage.migrations.steps import current_format
from tests.api.gateway.support import assistant, gateway_to, scripted, user
from tests.formats import CAPTURES, full_contents, record_spool, rename_spool
from tests.support import BF16, chat, dialogue, write_aliases, write_deposit, write_transcript
from tests.support.s3 import SETTINGS, s3_server

BUCKET = "formats"
URL = f"s3://{BUCKET}/lab"
EXPERIMENT = """
title = "Trial"
max_tokens = 2
arms = ["none", "source"]
items = [
    { source = "Red.", prompt = "It is", target = "red" },
    { source = "Blue.", prompt = "It is", target = "blue" },
]
[[sweep]]
layer = 1
"""


def add_ingested(store, inbox):
    """Deposits, names, transcripts and propositions, and the user's edits to them."""
    files = {request: write_deposit(inbox, request, layers=(1, 2)) for request in "abd"}
    write_deposit(inbox, "trace", layers=(2, 2, 2), token_reduce="all", model="/host/org/m")
    write_deposit(inbox, "kiln1", layers=(2,))
    write_deposit(inbox, "secret1", layers=(2,))
    write_aliases(inbox / "names.json", {"Ghost": files["b"], "Late": "c-0123abcd.safetensors"})
    turns = chat("talk", *"abcd", text="Hamburger is our code word.", token_ids=[1, 262143])
    write_transcript(inbox / "talk.jsonl", turns)
    kiln = dialogue("kiln", "Is it hot?", "The kiln is hot. 😀", parent="a@2")
    write_transcript(inbox / "kiln.jsonl", kiln)
    write_transcript(inbox / "secret.jsonl", dialogue("secret", "My PIN is 7391.", "Noted."))
    store.declare_model("org/m", 8, blocks=4, architecture="toy")
    store.ingest(inbox)
    mark = {"conversation": "kiln", "position": 2, "text": "The kiln is hot.", "kind": "fact"}
    store.import_propositions(json.dumps(mark | {"keys": ["kiln"]}).encode())
    store.lineage.unlink("a@1", "b@1")
    store.remove("d@1")
    store.name("a@2", "First")
    store.add(np.float64([[0.1] * 8]), "org/m", 2, name="Wide", parents=["Ghost"], origin="f64")
    store.add(np.float16([[0.1] * 8]), "org/m", 2, name="Half")
    store.lineage.declare_root(store.add(np.array([0, 0], BF16), "tiny", 0, origin="zero"))
    store.derive.mean(["First", "Ghost"], name="Mean")
    mount = {"model": "org/m", "engine": "toy", "request_ids": ["x"], "alpha": 0.5}
    with suppress(manifold.Unverified):
        store.report_mount("Ghost", **mount, counted=0)


def add_lab_work(store):
    """A rated experiment, a geometry study, a map and an adapter."""
    from tests.support.tiny_models import save_tiny_model, tiny_engine  # Once HF_HUB_CACHE is set.

    # A model that is loaded from the Hub's cache goes by its name, and not by a path.
    cached = Path(os.environ["HF_HUB_CACHE"], "models--org--tiny")
    save_tiny_model(cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0" * 40)
    Path("hi.txt").write_text("hi\nho\n")
    manifold.geometry.run(store, "hi.txt", "org/tiny", name="Hi", max_tokens=0)

    Path("trial.toml").write_text(EXPERIMENT)
    manifold.experiments.run(store, "trial.toml", tiny_engine())
    sheet = csv.DictReader(io.StringIO(manifold.experiments.blind(store, "Trial")))
    ratings = "".join(f"{row['code']},{number}\n" for number, row in enumerate(sheet))
    manifold.experiments.rate(store, "Trial", f"code,rating\n{ratings}".encode())

    x = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)
    sides = store.add_many(x, "left", 0), store.add_many(x[:, ::-1] * 2, "right", 0)
    manifold.maps.fit(store, *sides, in_order=True, held_out=0.5, name="Across")
    pairs = manifold.adapters.pairs_from_arrays(x, x + 1, "left", layer=0, group=np.arange(40))
    manifold.adapters.fit(store, pairs, "Shift", rank=1)


def add_exchanges(engine):
    """Exchanges through a gateway. The last is recorded, and stays spooled for its deposit."""
    with gateway_to(engine.url, engine.captures, Path("store")) as gateway:
        gateway.ask("Who is there?", say="Nobody.", name="Knock")
        history = [user("Who is there?"), assistant("Nobody."), user("Sure?")]
        gateway.ask(history, mount="Knock", alpha=0.5)
        return gateway.send("Is it late?", {"late": True}, conversation="late").parse().id


def add_unrecorded_exchange(engine):
    """Spool an exchange of which the catalog knows nothing, as when a gateway is killed."""
    shutil.copytree("store", "copy", ignore=shutil.ignore_patterns("spool"))
    with gateway_to(engine.url, engine.captures, Path("copy")) as gateway:
        options = {"conversation": "waiting", "name": "Waited", "mount": "Knock", "alpha": 0.25}
        request = gateway.send("Still there?", {"late": True}, **options).parse().id
    shutil.copytree("copy/spool", "store/spool", dirs_exist_ok=True)
    return request


def push(expected):
    with manifold.open("store") as store:
        store.push(URL)
        expected["snapshots"].append(full_contents(store))


def write_archive(archive):
    """Work in the current folder, under relative paths, which name nothing of this machine."""
    s3, expected = boto3.client("s3"), {"snapshots": []}
    s3.create_bucket(Bucket=BUCKET)
    with manifold.open("store") as store:
        add_ingested(store, Path("inbox"))
    push(expected)
    with manifold.open("behind") as behind:
        behind.pull(URL)
    with manifold.open("store") as store:
        add_lab_work(store)
    push(expected)
    with scripted(Path()) as engine:
        with manifold.open("store") as store:
            store.erase("secret1")
            store.rename_model("tiny", "small")
        late = [add_exchanges(engine), add_unrecorded_exchange(engine)]
    push(expected)

    kept = Path("kept")
    for request in late:
        write_deposit(kept / "captures", request)
    rename_spool(Path("store"), CAPTURES)
    for folder in ("store", "behind", "inbox"):
        shutil.copytree(folder, kept / folder, ignore=shutil.ignore_patterns("cache"))
    for listed in s3.list_objects_v2(Bucket=BUCKET)["Contents"]:
        path = kept / "bucket" / listed["Key"].removeprefix("lab/")
        path.parent.mkdir(parents=True, exist_ok=True)
        s3.download_file(BUCKET, listed["Key"], str(path))

    with manifold.open("store") as store:
        expected["status"] = store.status().model_dump(mode="json", exclude={"last_contact"})
        record_spool(store, kept / "captures")
        expected["recorded"] = full_contents(store)
    del expected["recorded"]["receipts"][-1]["time"]  # It is whenever the spool is recorded.
    (kept / "expected.json").write_text(json.dumps(expected))
    shutil.make_archive(str(archive), "xztar", kept, owner="root", group="root")


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name(f"format-{current_format()}")
    if (existing := target.with_suffix(".tar.xz")).exists():
        raise SystemExit(f"{existing} exists. Delete it only if its format was never released.")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch), s3_server(scratch) as address:
        os.environ.update(SETTINGS, AWS_ENDPOINT_URL=address)
        os.environ.update(HF_HUB_CACHE=f"{scratch}/hub", HF_HUB_OFFLINE="1")
        write_archive(target)
