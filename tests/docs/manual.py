"""The examples in the README and the manual."""

import re
import shlex

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def guide(name):
    return ROOT / "docs/guides" / f"{name}.md"


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(page):
    """The arguments of each `manifold` line, up to any pipe, with the page's variables put in."""
    script = "".join(blocks(page.read_text(), "(?:sh|console)")).replace("\\\n", "")
    for name, value in re.findall(r"^(\w+)=(\S+)$", script, re.MULTILINE):
        script = script.replace(f"${name}", value)
    for line in re.findall(r"^(?:\$ )?manifold (.*)", script, re.MULTILINE):
        yield shlex.split(re.split(r" [|>&]", line)[0], comments=True)
