"""The generated reference leaves out nothing of the pinned public surface."""

import re

from docs.hooks import http_page, limits_page, python_page, shell_page
from manifold import limits
from tests.support import ROOT

SURFACE = (ROOT / "tests" / "public_surface.txt").read_text().splitlines()
COMMANDS = [line for line in SURFACE if line.startswith("manifold ")]
ROUTES = [line for line in SURFACE if re.match("[A-Z]+ /", line)]


def sections(page):
    """The text under each heading of the third level."""
    _, *parts = re.split(r"^### `?([^`\n]+).*", "\n".join(page.generate()), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def test_it_has_every_python_name():
    page = "\n".join(python_page.generate())
    shown = re.findall(r'(?:"heading": "|^## )([\w.]+)', page, re.MULTILINE)
    for name in re.findall(r"^::: .*\.([A-Z]\w+)$", page, re.MULTILINE):
        shown += [name, f"manifold.{name}"]
    wanted = {re.match(r"[\w.]+", line)[0] for line in SURFACE if line not in COMMANDS + ROUTES}
    assert wanted - set(shown) == set()


def test_it_has_every_command_and_option():
    shown = sections(shell_page)
    for line in COMMANDS:
        name = max((each for each in shown if line.startswith(f"{each} ")), key=len)
        flags = {word for word in line.split() if word.startswith("-")} - {"--store", "--json"}
        assert flags <= set(re.findall(r"-[\w-]+", shown[name])), line


def test_it_has_every_route_with_its_parameters_body_and_answer():
    shown = sections(http_page)
    assert ROUTES and set(ROUTES) - shown.keys() == set()
    assert "| `k` | integer |" in shown["GET /v1/states/{ref}/neighbors"]
    assert "| `vector` | list of number | **Required.**" in shown["POST /v1/search"]
    assert "The answer is [State](#object-State)." in shown["GET /v1/states/{ref}"]


def test_it_has_every_limit():
    page = "\n".join(limits_page.generate())
    assert re.findall(r"`(\w+)` \|$", page, re.MULTILINE) == list(filter(str.isupper, vars(limits)))
    assert "| 256&nbsp;MiB | `BODY_BYTES` |" in page
