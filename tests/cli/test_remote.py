"""`--store URL`: a command prints what it would on the folder, or says that it needs the folder."""

import base64
import json
import re
import shlex
import shutil

import httpx
import numpy as np
import pytest
import safetensors.numpy
from typer.testing import CliRunner

import manifold
from manifold.api.middleware.guards import ApiKeys
from manifold.cli import app
from manifold.codecs.safetensors import decode
from manifold.ingest.watch import watch
from manifold.schemas.ingest import IngestOptions
from tests.support import chat, serving, write_deposit, write_transcript
from tests.support.tiny_models import save_tiny_model
from tests.test_public_surface import commands

pytestmark = pytest.mark.slow

# These run in order, on a folder and on a server that has a copy of it. `!` marks a refusal.
ON_BOTH = """
    ingest ../inbox
    ls --limit 450
    ls --named-only --json
    show steered
    show trace
    ! show nobody
    name a Alpha
    annotate Alpha label=1 --remove draft
    ! annotate Alpha recipe=1
    neighbors Alpha -k 3
    mutual --model org/a
    compare Alpha b
    positions trace -k 2
    find reply
    recall reply --model org/m
    turns chat
    history b
    conversations
    recalled steered
    receipts
    propositions export
    propositions extract
    ! propositions import ../pairs.csv
    link Alpha c
    ancestors c
    descendants Alpha
    path Alpha c
    common b c
    unlink Alpha c
    root c
    derive reduce trace
    derive slice trace --rows 0,1
    derive mean Alpha b
    derive difference --plus Alpha --minus b
    derive sum Alpha=1 b=2
    derive normalize Alpha
    derive project-out Alpha b
    export Alpha b -o two.parquet
    geometry divergence --model org/a --layers 3 -o divergence.svg
    geometry trajectories trace
    geometry dimension --model org/a -k 5
    geometry health model/org/b@5
    geometry lens steered --model ../org/tiny -k 2
    geometry ls
    geometry report Study
    geometry rm Study
    map fit model/org/a@3 model/org/b@5 --in-order --held-out 40 --name Bridge
    map fit --pairs ../pairs.csv --strength 0.1
    map apply Bridge First
    map report Bridge -o map.svg
    map ls
    map rm Bridge
    adapter pairs --model org/traced --layer 1 --kind derived -o lineage.safetensors
    adapter pairs --x Alpha --x c --y b --y Alpha -o chosen.safetensors
    ! adapter pairs --x First --y trace -o none.safetensors
    ! adapter fit ../old.safetensors --name shift
    adapter fit ../old.safetensors --name Other --rank 2
    adapter ls
    adapter report Shift
    adapter eval Shift --pairs ../new.safetensors
    adapter export Shift -o shift.safetensors
    adapter rm Shift
    experiment run ../plan.toml
    experiment ls
    experiment blind Trial/1 -o sheet.csv
    experiment rate Trial/1 ../rated.csv
    experiment rm Trial/1
    experiment report Trial/1
    model declare wide --width 9
    model alias /models/b org/b
    model rename wide broad
    model ls
    ! model rm /models/b
    model rm /models/b --yes
    scope chat --set ana
    forget chat
    rm c
    rm b --erase
    ! rm --until 2100
    ! prune --keep 0
    capture Hi --model ../org/tiny --name Greeting
    generate Hi --model ../org/tiny --mount Greeting --max-tokens 2
    checkpoints
    ! checkpoint nobody --model ../org/tiny
    ! compact nobody --model ../org/tiny
    remember 'My PIN is 1234.'
    merge ../other
    verify
    status
"""
NEED_THE_FOLDER = """
    serve
    demo
    gateway --model m
    push
    pull
    snapshots
    ingest . --watch --push s3://bucket/lab
"""
OPEN_NO_STORE = ["engine serve", "engine reset", "eval"]
TESTED_ELSEWHERE = ["mcp", "geometry run"]

EXPERIMENT = """
title = "Trial/1"
model = "{model}"
max_tokens = 2
items = [{{source = "One.", prompt = "A", target = "x"}}, {{source = "Two.", prompt = "B", target = "y"}}]
[[sweep]]
layer = 1
"""  # noqa: E501
# What is new in each run: the ids of requests, and that a server only has a client's word.
FRESH = re.compile(r"\b[0-9a-f]{8,32}\b|, reported")


def lines(script):
    return [line.strip() for line in script.strip().splitlines()]


def run(line, store, **environment):
    words = ["--store", str(store), *shlex.split(line)]
    return CliRunner().invoke(app, words, env=environment, catch_exceptions=False)


def test_every_command_either_works_on_a_server_or_says_that_it_cannot():
    listed = [*lines(ON_BOTH), *lines(NEED_THE_FOLDER), *OPEN_NO_STORE, *TESTED_ELSEWHERE]
    typed = [f"manifold {line.removeprefix('! ')} " for line in listed]
    unlisted = [name for name, _ in commands() if not any(t.startswith(f"{name} ") for t in typed)]
    assert unlisted == [], "Add a line to ON_BOTH, or else to NEED_THE_FOLDER."


def fill(store, folder):
    """Give a store something of every kind, and write the files that the commands read."""
    random = np.random.default_rng(0)
    x = np.float32(random.normal(size=(240, 6)))
    a, b = store.add_many(x[:200], "org/a", 3), store.add_many(x[:200, :4] * 2, "org/b", 5)
    store.name(a[0], "First")
    store.add(x[:9], "org/traced", 1, "trace")
    (folder / "pairs.csv").write_text("source,target\n" + "".join(map("{},{}\n".format, a, b)))
    for name, rows in {"old": x[:200], "new": x[200:]}.items():
        pairs = manifold.adapters.pairs_from_arrays(rows, rows + 1, "org/a", layer=3)
        manifold.adapters.write_pairs(pairs, folder / f"{name}.safetensors")
    manifold.adapters.fit(store, manifold.adapters.read_pairs(folder / "old.safetensors"), "Shift")

    model = save_tiny_model(folder / "org" / "tiny")
    engine = manifold.TorchEngine(model)
    source = store.capture(engine, "A source.")[0].states[0]
    said = [{"role": "user", "content": "Go on."}]
    store.generate(engine, said, source, name="steered", max_tokens=2, layers=1)
    (folder / "stem.txt").write_text("One.\nTwo.\nThree.\n")
    manifold.geometry.run(store, [folder / "stem.txt"], model, name="Study", max_tokens=0)
    (folder / "plan.toml").write_text(EXPERIMENT.format(model=model))
    manifold.experiments.run(store, folder / "plan.toml", engine)
    code = re.findall(r"r[0-9a-f]{12}", manifold.experiments.blind(store, "Trial/1"))[0]
    (folder / "rated.csv").write_text(f"code,rating\n{code},3\n")


def test_a_server_gives_the_output_of_its_folder(local, inbox, tmp_path, monkeypatch):
    for request in "abc":
        write_deposit(inbox, request)
    write_transcript(inbox / "chat.jsonl", chat("chat", "a", "b"))
    fill(local, tmp_path)
    manifold.open(tmp_path / "other").add(np.ones(6, "f4"), "org/a", 3, "Merged")
    local.close()
    copy = manifold.open(shutil.copytree(local.path, tmp_path / "copy"))
    here, there = tmp_path / "here", tmp_path / "there"

    def output(line, store, folder):
        folder.mkdir(exist_ok=True)
        monkeypatch.chdir(folder)
        result = run(line.removeprefix("! "), store, MANIFOLD_API_KEY="s3cret")
        assert result.exit_code == line.startswith("!"), f"{line}: {result.output}"
        text = result.output.replace(str(folder), ".")
        return FRESH.sub("", text) if line.startswith(("capture", "generate", "remember")) else text

    with copy, serving(copy, ApiKeys("s3cret")) as url:
        for line in lines(ON_BOTH):
            assert output(line, url, there) == output(line, local.path, here), line
    for name in ("two.parquet", "sheet.csv"):
        assert (there / name).read_bytes() == (here / name).read_bytes()
    shifts = (safetensors.numpy.load_file(each / "shift.safetensors") for each in (here, there))
    np.testing.assert_equal(*shifts)
    for name in ("lineage.safetensors", "chosen.safetensors"):
        np.testing.assert_equal(*(decode((each / name).read_bytes()) for each in (here, there)))


def test_a_study_on_a_server_has_the_figures_of_one_in_a_folder(url, tmp_path):
    (tmp_path / "stem.txt").write_text("One.\nTwo.\nThree.\n")
    model = save_tiny_model(tmp_path / "org" / "tiny")
    line = f"geometry run {tmp_path}/stem.txt --model {model} --max-tokens 4 --name Study --json"
    here, there = (json.loads(run(line, at).stdout)["arms"][0] for at in (tmp_path / "lab", url))
    assert there["replies"] == here["replies"] and len(there["trajectories"]) > 0
    assert FRESH.sub("", str(there["divergence"])) == FRESH.sub("", str(here["divergence"]))
    assert "has that name" in run(line, url).output


def test_a_server_keeps_no_adapter_that_a_fit_could_not_give(local, url):
    x = np.float32(np.random.default_rng(0).normal(size=(40, 6)))
    manifold.adapters.fit(local, manifold.adapters.pairs_from_arrays(x, x * 2, "m", layer=1), "A")
    found = httpx.get(f"{url}/v1/adapters/A").json()
    card, (arrays, _) = found["card"], decode(base64.b64decode(found["arrays"]))
    manifold.adapters.remove(local, "A")

    def post(in_card, in_arrays):
        body = safetensors.numpy.save(arrays | in_arrays, {"card": json.dumps(card | in_card)})
        return httpx.post(f"{url}/v1/adapters", content=body).status_code

    no_scores = card["held_out"] | {"error": []}
    for change in ({"name": "B"}, {"rank": 3}, {"norm": np.nan}, {"held_out": no_scores}):
        assert post(change, {}) == 422, change
    for change in ({"more": x}, {"keys": x}, {"offset.up": x}, {"shuffled.offset": x[0] * np.inf}):
        assert post({}, change) == 422, change
    assert manifold.adapters.ls(local) == [] and post({}, {}) == 200


def test_a_command_that_needs_the_folder_says_so_and_makes_nothing(url, inbox, monkeypatch):
    monkeypatch.chdir(inbox)
    for line in lines(NEED_THE_FOLDER):
        result = run(line, url)
        assert result.exit_code == 1, line
        assert "needs the store's own disk" in result.output and "--store FOLDER" in result.output
    assert list(inbox.iterdir()) == []


def test_the_key_comes_from_the_environment_and_is_never_shown(local):
    with serving(local, ApiKeys("s3cret", "s3cret-to-read")) as url:
        variables = {"MANIFOLD_STORE": url, "MANIFOLD_API_KEY": "s3cret-to-read\n"}
        assert CliRunner().invoke(app, ["ls"], env=variables).output == "0 States.\n"
        for line, store, key, said in [
            ("ls", url, "", "MANIFOLD_API_KEY"),
            ("ls", url, "s3cret-but-wrong", "MANIFOLD_API_KEY"),
            ("ls", url, "s3cret-é", "non-ASCII"),
            ("remember Hi", url, "s3cret-to-read", "may only read"),
            ("ls --json", url.replace("//", "//me:s3cret@"), "", "MANIFOLD_API_KEY"),
            ("ls", f"{url}?key=s3cret", "", "MANIFOLD_API_KEY"),
        ]:
            result = run(line, store, MANIFOLD_API_KEY=key)
            assert result.exit_code == 1 and said in result.output and "s3cret" not in result.output


@pytest.mark.parametrize("path", ["/v1", "/v1/", "/docs"])
def test_a_url_with_a_path_says_what_to_leave_out(url, path):
    for line in ("ls", "show First", "remember Hi"):
        result = run(line, url + path)
        assert result.exit_code == 1 and "Leave that out" in result.output
        assert path.rstrip("/") in result.output


def test_a_watch_uploads_each_new_file_once(local, url, inbox):
    scans = watch(manifold.connect(url), [str(inbox)], IngestOptions(), interval=0)
    write_deposit(inbox, "a")
    assert len(next(scans).added) == 1
    write_deposit(inbox, "b")
    second = next(scans)
    assert (len(second.added), second.skipped, len(local)) == (1, [], 2)
