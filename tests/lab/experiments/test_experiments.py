"""Whole experiments, on a tiny real model."""

import csv
import io
import json
from dataclasses import replace
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import manifold
from manifold import Incompatible, InvalidInput
from manifold.engines.protocol import MountCount
from manifold.lab import experiments
from manifold.lab.experiments import ratings
from manifold.lab.experiments.records import Setting
from tests.support.engine_server import MODEL, engine_server
from tests.support.tiny_models import plain_pass, save_tiny_model, tiny_engine, tiny_model

TEXTS = """
max_tokens = 2
random_seeds = 2
items = [
    { source = "The key is red.", prompt = "The key is", target = "red" },
    { source = "The key is blue.", prompt = "The key is", target = "blue" },
]
"""
PREFIX = '[[sweep]]\nlayer = 1\npositions = "prefix"\n'


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def engine(model):
    return tiny_engine(model, name=MODEL)


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "trial.toml").write_text(text, encoding="utf-8")
        return tmp_path / "trial.toml"

    return write


@pytest.fixture
def planted(local, model, engine, file):
    """Each item's State is the very direction that the model reads its target from."""
    items = []
    for letter in "abcdefghijkl":
        [token] = engine.tokenize(letter)
        local.add(20 * model.lm_head.weight[token], MODEL, 3, name=f"Say {letter}")
        items.append({"state": f"Say {letter}", "prompt": f"<b>{ord(letter)}: ", "target": letter})
    (file("").parent / "items.jsonl").write_text("\n".join(map(json.dumps, items)))
    return lambda more="": file(
        f'items = "items.jsonl"\nmax_tokens = 1\nrandom_seeds = 1\n{more}\n'
        "[[sweep]]\nlayer = 3\nalpha = [0, 2]"
    )


def run_of(report, item, arm, setting=None):
    return next(r for r in report.runs if (r.item, r.arm, r.setting) == (item, arm, setting))


def test_the_three_verdicts_are_kept_apart(local, engine, planted):
    report = experiments.run(local, planted(), engine)
    idle, strong = report.settings
    assert dict(idle.verdicts) == {"applied": True, "changed": False, "specific": False}
    assert (
        dict(strong.verdicts) == dict(report.verdicts) == dict.fromkeys(dict(idle.verdicts), True)
    )
    assert [(arm.arm, arm.hit) for arm in strong.arms[:2]] == [("source", 1), ("unrelated", 0)]
    assert "no explicit-text arm" in report.limits[0] and "last block" in report.warnings[0]

    run = run_of(report, "1", "source", 1)
    [receipt] = local.receipts(run.receipts[0])
    assert (receipt.source, receipt.children) == (local.get("Say a").id, run.children)


def test_measures_equal_a_plain_forward_pass(local, engine, model, file):
    report = experiments.run(local, file(TEXTS + PREFIX), engine)
    prompt, target = [1, *engine.tokenize("The key is")], engine.tokenize(" red")
    source = local.get(run_of(report, "1", "source", 0).source).tensor
    edits = [
        (1, 1 + row, lambda _, row=row: torch.tensor(source[row])) for row in range(len(source))
    ]
    padded = [1, *engine.tokenize(" the")[-1:] * len(source), *prompt[1:]]
    explicit = [1, *engine.tokenize("The key is red. The key is")]

    def chances(tokens, edits=()):
        return plain_pass(model, tokens + target[:-1], edits)[0][-len(target) :].log_softmax(1)

    for run, expected in [
        (run_of(report, "1", "none"), chances(prompt)),
        (run_of(report, "1", "text"), chances(explicit)),
        (run_of(report, "1", "source", 0), chances(padded, edits)),
    ]:
        assert run.logprob == pytest.approx(expected[range(4), target].sum().item(), rel=1e-4)
        assert run.arm == "none" or expected[0].argmax() != chances(prompt)[0].argmax()
        kl = (expected[0].exp() * (expected[0] - chances(prompt)[0])).sum().item()
        assert run.kl == pytest.approx(kl, rel=1e-3)
    assert len(run.receipts) == 2  # Scoring the target is a mounted run of its own.
    assert "until max_tokens is raised" in report.limits[0] and "With 2 items" in report.limits[1]


def test_controls_match_the_source_in_all_but_meaning(local, engine, file):
    sweep = '[[sweep]]\nlayer = 2\npolicy = ["mean", "last"]\nalpha = 0.5\nrelative = true'
    report = experiments.run(local, file(TEXTS + PREFIX + sweep), engine)
    for setting in range(3):
        runs = [
            r for r in report.runs if (r.item, r.setting) == ("1", setting) and r.arm != "blank"
        ]
        source, unrelated, *randoms, shuffled = (local.get(run.source).tensor for run in runs)
        assert (
            unrelated.tobytes()
            == local.get(run_of(report, "2", "source", setting).source).tensor.tobytes()
        )
        for random in randoms:
            np.testing.assert_allclose(*(np.linalg.norm(t, axis=1) for t in (random, source)), 1e-5)
        assert len({t.tobytes() for t in (source, shuffled, *randoms)}) == 4
        assert sorted(shuffled.flat) == sorted(source.flat)

    residual = local.capture(engine, "The key is", 2)[0].states[0].tensor
    for run in runs:
        written = local.receipts(run.receipts[0])[0].alpha * local.get(run.source).tensor
        assert np.linalg.norm(written) == pytest.approx(0.5 * np.linalg.norm(residual), rel=1e-4)


@pytest.mark.parametrize("choose", ["last", "even", "pool", "rare", "outlying", "cued"])
def test_fewer_rows_keep_the_first_and_the_share(local, engine, file, choose):
    text = f'arms = ["none", "source"]{TEXTS}{PREFIX}keep = 0.25\nchoose = "{choose}"'
    report = experiments.run(local, file(text), engine)
    few = local.get(run_of(report, "1", "source", 0).source)
    [whole] = [local.get(each) for each in local.lineage.graph().predecessors(few.id)]
    assert (whole.rows, few.rows, few.tensor[0].tolist()) == (16, 4, whole.tensor[0].tolist())
    expected = {"last": whole.tensor[-3:], "pool": whole.tensor[1:].reshape(3, 5, -1).mean(axis=1)}
    if choose in expected:
        np.testing.assert_allclose(few.tensor[1:], expected[choose], atol=1e-5)
    assert "Add `unrelated` to the file's `arms`" in report.settings[0].why_not_specific


def test_it_resumes_and_repeats_bit_for_bit(local, engine, file, tmp_path):
    path = file(f"temperature = 1\nseed = 7{TEXTS}{PREFIX}")

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        experiments.run(local, path, engine, progress=interrupt)
    partial = experiments.report(local, "TRIAL")
    assert "Only 1 of 2 items" in partial.warnings[0]
    resumed, stored = experiments.run(local, path, engine), len(local)
    assert resumed.runs[: len(partial.runs)] == partial.runs
    assert experiments.run(local, path, engine) == resumed and len(local) == stored

    elsewhere = experiments.run(manifold.open(tmp_path / "other"), path, engine)
    assert elsewhere.results_hash == resumed.results_hash != partial.results_hash
    assert elsewhere.experiment.design_hash == resumed.experiment.design_hash
    assert elsewhere.settings == resumed.settings


def test_another_rubric_seed_or_weight_is_another_experiment(local, engine, file):
    small = f'arms = ["none", "source"]{TEXTS}{PREFIX}'
    for more in ("", "# Only a comment.\n", 'rubric = "Is it kind?"\n', "seed = 1\n"):
        experiments.run(local, file(more + small), engine)
    experiments.run(local, file(small), tiny_engine(tiny_model(seed=1), name=MODEL))
    assert len(experiments.ls(local)) == 4
    with pytest.raises(manifold.Conflict, match="4 experiments"):
        experiments.report(local, "trial")


def test_an_engine_that_counts_nothing_proves_nothing(local, engine, planted, monkeypatch):
    honest = engine.run

    def uncounted(job):
        return [replace(done, counts=[MountCount(0)] * len(done.counts)) for done in honest(job)]

    monkeypatch.setattr(engine, "run", uncounted)
    report = experiments.run(local, planted('arms = ["none", "repeat", "source"]'), engine)
    assert dict(report.verdicts) == dict.fromkeys(("applied", "changed", "specific"), False)
    assert len(report.unverified) == 24 and report.settings[1].arms[0].items == 0
    assert all("counted 0 of 1" in run.unverified and run.children for run in report.unverified)
    assert "Unverified runs" in experiments.html(report)


def test_placeholders_alone_are_no_change_by_the_source(local, engine, file):
    arms = 'arms = ["none", "repeat", "source", "blank"]'
    report = experiments.run(local, file(arms + TEXTS + PREFIX.replace("1", "[1, 3]")), engine)
    assert [each.verdicts.changed for each in report.settings] == [True, False]
    source, blank = report.settings[1].arms
    assert source.kl == blank.kl > 0.01 and (source.changed, blank.changed) == (0, 1)


def test_prompts_that_share_a_state_share_its_controls(local, engine, file):
    local.add(np.ones(32, np.float32), MODEL, 1, name="Shared")
    items = "".join(f'[[items]]\nprompt = "{number} "\n' for number in range(5))
    head = 'arms = ["none", "source", "random"]\nmax_tokens = 1\nrandom_seeds = 2\n'
    rest = '[defaults]\nstate = "Shared"\ntarget = "a"\n[[sweep]]\nlayer = 1'
    report = experiments.run(local, file(head + items + rest), engine)
    assert len({run.source for run in report.runs if run.arm == "random"}) == 2
    assert "until random_seeds is 19" in report.limits[0]
    assert report.settings[0].effects[-1].p_value >= 1 / 3


def test_a_control_that_already_answers_gets_a_ceiling_warning(local, model, file):
    engine = tiny_engine(model, name=MODEL)
    prompt, reply = next(
        (prompt, reply)
        for prompt in (f"{number} " for number in range(100))
        if (reply := local.generate(engine, prompt, max_tokens=1).text).isalpha()
    )
    item = f'[[items]]\nsource = "Some text."\nprompt = "{prompt}"\ntarget = "{reply}"\n'
    text = f'arms = ["none", "source"]\nmax_tokens = 1\n{item}{PREFIX}'
    assert experiments.run(local, file(text), engine).warnings[0].startswith("Ceiling")


def test_over_http_it_says_first_what_it_cannot_give(local, engine, planted, inbox):
    path, told = planted(), []
    path.write_text(f"{path.read_text()}\n{PREFIX}")
    with engine_server(inbox, engine=engine) as url, manifold.VllmEngine(url, inbox) as remote:
        report = experiments.run(
            local, path, remote, notify=lambda said: told.append((said, len(local.receipts())))
        )
        with pytest.raises(Incompatible, match="no logits"):
            experiments.run(local, planted('measure = "logprob"'), remote)
    assert "no logits" in told[0][0] and "cannot mount there: layer 1" in told[1][0]
    assert {mounts_so_far for _, mounts_so_far in told} == {0}
    assert (report.measure, len(report.settings), report.runs[0].kl) == ("hit", 2, None)
    assert [each.verdicts.specific for each in report.settings] == [False, True]


def test_blinded_ratings_come_back_to_their_arms(local, engine, planted, cli, tmp_path):
    path = planted('measure = "rating"\nrubric = "=1 if the reply is the target"')
    before = experiments.run(local, path, engine)
    assert not before.verdicts.specific and "not rated" in before.warnings[0]

    cli("experiment", "blind", "trial", "-o", sheet := tmp_path / "sheet.csv")
    with sheet.open(encoding="utf-8-sig", newline="") as content:
        rows = list(csv.DictReader(content))
    assert list(rows[0]) == ["code", "prompt", "target", "reply", "rating", "rubric"]
    assert rows[0]["rubric"].startswith("'=")
    assert len(rows) == len({(run.item, run.text) for run in before.runs})
    assert [row["target"] for row in rows] != sorted(row["target"] for row in rows)

    writer = csv.DictWriter(filled := io.StringIO(), rows[0], delimiter=";")
    writer.writeheader()
    writer.writerows(row | {"rating": f"{row['reply'] == row['target']:d},0"} for row in rows)
    sheet.write_text(f"My ratings\r\n\r\n{filled.getvalue()}", encoding="utf-16", newline="")
    assert f"Read {len(rows)} ratings" in cli("experiment", "rate", "trial", sheet)
    after = experiments.report(local, before.experiment.hash[:8])
    assert after.verdicts.specific and after.settings[1].arms[0].rating == 1

    experiments.rate(
        local,
        "trial",
        "".join(["code,rating\n", *(f"{r['code']},3\n" for r in rows)]).encode(),
        "second",
    )
    assert experiments.report(local, "trial").settings[1].arms[0].rating == 2
    experiments.rate(local, "trial", f"code,rating\n{rows[0]['code']},9".encode())
    told = experiments.report(local, "trial")
    assert [(r.name, r.changed) for r in told.raters] == [("rater", 1), ("second", 0)]
    assert "may not be blind" in told.warnings[0]
    for content, message in [(b"code,rating\nr0,1", "not of this"), (b"a,b\n1,2", "lacks a")]:
        with pytest.raises(InvalidInput, match=message):
            experiments.rate(local, "trial", content)


def test_the_command_prints_json_and_writes_a_page_where_text_stays_text(cli, file, tmp_path):
    folder = save_tiny_model(tmp_path / "org" / "tiny")
    path = file(f'title = "<script>x</script>"\nmodel = "{folder}"{TEXTS}{PREFIX}')
    report = cli("experiment", "run", path, "--json", "--html", page := tmp_path / "report.html")
    assert report["verdicts"] == {"applied": True, "changed": True, "specific": False}

    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed(page.read_text())
    assert tags.count("svg") == 4 and "script" not in tags
    assert "exists" in cli("experiment", "run", path, "--html", page, status=1)
    told = cli("experiment", "report", report["experiment"]["hash"][:8])
    assert told.count("Could not be tested: whether the effect is specific to the source.") == 1
    assert told.index("whether the source beats an unrelated State") < told.index("wrong way")
    assert "wrong way  The share of items on which the source did worse." in told
    assert "2 of 2" in cli("experiment", "ls")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("items = [", "not valid TOML"),
        (TEXTS, "no ..sweep"),
        (PREFIX, "no `items`"),
        (f"max_token = 1{TEXTS}{PREFIX}", "Did you mean `max_tokens`"),
        (f"{TEXTS}{PREFIX}alfa = 1", "A sweep: 'alfa' .* `alpha`"),
        (f"{TEXTS}{PREFIX}alpha = []", "from 1 to 1,000 settings"),
        (f"{TEXTS}{PREFIX}alpha = nan", "finite"),
        (f"{TEXTS}[[sweep]]\nlayer = 1\nkeep = 0.5", "`keep` needs a trace"),
        (f"{TEXTS}[[sweep]]\nlayer = 9", "from -1 to 3"),
        (f'{TEXTS}[[sweep]]\nlayer = 1\npositions = "ordered"', "never reaches"),
        (TEXTS.replace("blue.", "RED. ") + PREFIX, "Item 2 repeats 1"),
        (f'measure = "hit"{TEXTS}{PREFIX}', "no reply can hit it"),
        (f'arms = ["source"]{TEXTS}{PREFIX}', "lacks `none`"),
        (f'measure = "rating"{TEXTS}{PREFIX}', "needs a `rubric`"),
        (f'items = "gone.jsonl"\n{PREFIX}', "gone.jsonl: It cannot be read"),
        (f'[[items]]\nprompt = "p"\n{PREFIX}', "either a `source`"),
        (f'[[items]]\nprompt = "p"\nsource = "s"\n{PREFIX}', "no other in its group"),
        (f'{TEXTS}[defaults]\nid = "same"\n{PREFIX}', "2 items have the id"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_frozen(local, engine, file, text, message):
    with pytest.raises(InvalidInput, match=message):
        experiments.run(local, file(text), engine)
    assert experiments.ls(local) == local.receipts() == []


def test_a_file_for_another_model_is_refused(local, engine, file):
    with pytest.raises(Incompatible, match="for org/other, and the engine runs tiny/llama"):
        experiments.run(local, file(f'model = "org/other"{TEXTS}{PREFIX}'), engine)


@pytest.mark.parametrize("reply", ["a\0b", "x" * 200_000, ' "a",\r\n=1\r', "\ufeff\x1a"], ids=len)
def test_a_sheet_reads_back_whatever_the_model_replied(reply):
    item = SimpleNamespace(id="1", prompt="Say it.", target=None)
    plan = SimpleNamespace(design=SimpleNamespace(items=[item], rubric=None))
    trial = SimpleNamespace(item="1", text=reply, unverified=None)
    filled = ratings.blinded_sheet("plan", plan, [trial]).removesuffix(",\r\n") + "4,\r\n"
    code = ratings.reply_code("plan", trial)
    assert ratings.read(filled.encode(), [code]) == {code: 4}


def test_a_settings_mean_leaves_out_sinks_unless_told_not_to():
    settings = [{"policy": "mean"}, {"policy": "mean", "skip_sinks": False}, {"policy": "last"}]
    assert [Setting(layer=1, **each).skip_sinks for each in settings] == [True, False, False]
