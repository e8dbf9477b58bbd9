"""The checkpoints guide runs as it is written, and prints what its comments say."""

import re
from pathlib import Path

from tests.docs import manual
from tests.support.tiny_models import CHAT_TEMPLATE, save_tiny_model

GUIDE = manual.guide("checkpoints")


def test_the_guide_prints_what_it_shows(local, cli, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("lab").symlink_to(local.path)
    sizes = {"head_dim": 64, "max_position_embeddings": 1024}
    save_tiny_model("HuggingFaceTB/SmolLM2-135M-Instruct", chat_template=CHAT_TEMPLATE, **sizes)
    code = "".join(manual.blocks(GUIDE.read_text(), "py"))
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)

    generated, saved, shrunk, listed, removed = (cli(*words) for words in manual.commands(GUIDE))
    assert "Resumed from the exact checkpoint" in generated and "Saved the exact" in saved
    assert "compact checkpoint Longer notes" in shrunk and "Trip notes" in listed
    assert "Removed the exact checkpoint" in removed and "checkpoints: all is sound" in cli(
        "verify"
    )
