"""Write the archive of the current format: `python -m tests.formats`."""

import csv
import io
import json
import os
import shutil
import tempfile
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path

import boto3
import numpy as np

import manifold
from manifold.storage.migrations.steps import current_format
from manifold.storage.spool import Spool
from tests.api.gateway.support import assistant, gateway_to, scripted, user
from tests.formats import CAPTURES, CHAT_MODEL, full_contents, record_spool, rename_spool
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


def cache_tiny_model(name, **options):
    """Put a model in the Hub's cache, from which it goes by its name and not by a path."""
    from tests.support.tiny_models import save_tiny_model  # Only once HF_HUB_CACHE is set.

    cached = Path(os.environ["HF_HUB_CACHE"], f"models--{name.replace('/', '--')}")
    (cached / "refs").mkdir(parents=True)
    (cached / "refs" / "main").write_text("0" * 40)
    return save_tiny_model(cached / "snapshots" / ("0" * 40), **options)


def add_lab_work(store):
    """A rated experiment, a geometry study, a map and an adapter."""
    from tests.support.tiny_models import tiny_engine

    cache_tiny_model("org/tiny")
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


def add_memories(store, folder):
    """Scoped chats with a branch, recall and checkpoints, by a model that is kept in `folder`."""
    from tests.support.tiny_models import CHAT_TEMPLATE

    sizes = {"num_hidden_layers": 2, "head_dim": 16}
    shutil.copytree(cache_tiny_model(CHAT_MODEL, chat_template=CHAT_TEMPLATE, **sizes), folder)
    engine = manifold.TorchEngine(CHAT_MODEL)
    say = partial(store.generate, engine, scope="ana", max_tokens=3)
    first = say("My locker is 42.", conversation="locker", checkpoint=True)
    second = say("My locker is 99 now.", conversation="locker", checkpoint=True)
    say("Thank you.", resume=first.request_id, checkpoint=True)
    store.compact(engine, second.request_id, ratio=2, name="Notes", scope="ana")
    say("Go on.", resume="Notes", checkpoint=True)
    for deliver in ("state", "text"):
        say("What is my locker?", recall=True, deliver=deliver)
    store.remember("My bike is red.", scope="bo")

    for name in ("assigned", "forgotten", "erased"):
        say(f"This chat is to be {name}, as the archive needs.", conversation=name, scope=None)
    store.set_scope(["assigned"], "bo")
    store.forget("forgotten")
    store.erase_conversation("erased")


def add_labels(store):
    """Texts and labels of each type, an edit to them, and an erased State."""
    labels = [{"label": "pos", "score": 0.5, "fold": 1, "test": True}, {"label": "neg"}, {}]
    texts = ["A fine meal.", "Cold soup.", "Off the record."]
    fine, _, private = store.add_many(np.eye(3), "reviews", 0, texts=texts, metadata=labels)
    store.annotate(fine, {"fold": None, "split": "dev"})
    store.erase(private)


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
    stalled_recorder = Spool(Path("copy"), str(engine.captures.resolve())).worker_lock()
    with gateway_to(engine.url, engine.captures, Path("copy")) as gateway, stalled_recorder:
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
        add_memories(store, Path("kept/model"))
        add_labels(store)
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

    shutil.copytree(kept / "bucket", kept / "pruned")
    with manifold.open("pruner") as pruner:
        pruner.pull(kept / "pruned")
        pruner.prune(keep=1)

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
