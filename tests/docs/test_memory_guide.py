"""The memory guide and its short form in the README run as they are written, on a real model."""

import contextlib
import io
import os
import re
import shlex
from pathlib import Path

import httpx
import pytest

from tests.docs.manual import blocks, guide
from tests.support import ROOT, python

GUIDE = guide("memory").read_text()


@pytest.mark.slow
def test_the_guide_prints_what_it_shows(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (_, install), (_, start), *steps = re.findall(r"```(\w+)\n(.*?)```", GUIDE, re.DOTALL)
    assert "pip install" in install
    store = {"MANIFOLD_STORE": os.fspath(tmp_path / "store"), "MANIFOLD_LOG": "errors"}
    with python("-m", *shlex.split(start), "--port", "0", env=os.environ | store) as gateway:
        try:
            url = re.search(r"Use (\S+)/v1 ", gateway.stdout.readline())[1]
            names, printed = {}, io.StringIO()
            for language, code in steps:
                if language == "py":
                    with contextlib.redirect_stdout(printed := io.StringIO()):
                        exec(code.replace("http://127.0.0.1:8751", url), names)
                elif language == "sh":
                    for line in code.splitlines():
                        cli(*shlex.split(line, comments=True)[1:], status=int("exits 1" in line))
                elif language == "text":
                    assert printed.getvalue() == code
            names["client"].close()
            (short_form,) = blocks((ROOT / "README.md").read_text(), "py")
            exec(short_form.replace("http://127.0.0.1:8751", url), names)
            assert "Pepper" in names["reply"].choices[0].message.content
            names["client"].close()
            require_a_locked_engine(gateway.pid, url)
        finally:
            gateway.terminate()
            log = gateway.communicate(timeout=90)[1]
    assert gateway.returncode == 0 and "Traceback" not in log, log


def require_a_locked_engine(pid, url):
    """Find the one other port that the process listens on, and try it without a key."""
    # Unlike readlink, resolve lets a file close meanwhile.
    sockets = {path.resolve().name for path in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()]
    own = [row[1] for row in rows[1:] if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    (port,) = {int(address[-4:], 16) for address in own} - {httpx.URL(url).port}
    for route in ("manifold", "models"):
        assert httpx.get(f"http://127.0.0.1:{port}/v1/{route}", trust_env=False).status_code == 401
