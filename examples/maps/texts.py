"""Texts for the study of a map: those that come with every Python, or those of a transcript."""

import ast
import json
import random
import re
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

Said = tuple[str, str]
"""A conversation, and a text of it."""

_NOT_PROSE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_SHORT_SENTENCE = re.compile(r"[A-Z][a-z]*(,? [A-Za-z][A-Za-z'-]*){3,11}\.(?= |$)")


def docstrings() -> Iterator[Said]:
    """The short first sentences of the standard library. A top-level module is a conversation."""
    root = Path(sysconfig.get_path("stdlib"))
    for path in sorted(root.rglob("*.py")):
        parts = path.relative_to(root).with_suffix("").parts
        if _NOT_PROSE.intersection(parts):
            continue
        try:
            tree = ast.parse(path.read_bytes())
        except SyntaxError:
            continue
        for node in ast.walk(tree):
            if isinstance(node, _DOCUMENTED):
                text = " ".join((ast.get_docstring(node) or "").split())
                if sentence := _SHORT_SENTENCE.match(text):
                    yield parts[0], sentence.group()


def transcript(path: Path) -> Iterator[Said]:
    for line in path.read_text(encoding="utf-8").splitlines():
        if line.strip():
            turn = json.loads(line)
            yield turn["conversation"], turn["text"]


def split(
    said: Iterable[Said], training: int, held_out: int, most_each: int
) -> tuple[list[Said], list[Said]]:
    """No text comes twice, and no conversation is on both sides."""
    said = list(said)
    random.Random(0).shuffle(said)
    distinct = {" ".join(text.casefold().split()): (name, text) for name, text in said}
    conversations: dict[str, list[Said]] = {}
    taken: Counter[str] = Counter()
    for words, (name, text) in distinct.items():
        if words and taken[name] < most_each:
            taken[name] += 1
            conversations.setdefault(name, []).append((name, text))

    names = sorted(conversations)
    random.Random(0).shuffle(names)
    held: list[Said] = []
    while names and len(held) < held_out:
        held += conversations[names.pop()][: held_out - len(held)]
    rest = [each for name in names for each in conversations[name]][:training]
    if len(rest) < held_out:
        raise SystemExit(f"{len(held) + len(rest)} texts are too few to hold {held_out} out.")
    return rest, held
