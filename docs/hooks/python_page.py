"""List every public call, and every type that those take or give, for mkdocstrings to render."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import griffe

import manifold
from docs.hooks.record_fields import fields

_ENGINES = ("TorchEngine", "VllmEngine")
_MODULES = ("experiments", "geometry", "maps", "adapters", "u24")
_PRIVATE = ("api", "backend", "codecs.segments", "codecs.wire", "engines.vllm", "storage")
"""Modules whose types a user never handles, though a public signature may name one."""


@cache
def package() -> griffe.Module:
    return griffe.load("manifold", search_paths=[Path(manifold.__file__).parents[1]])


def generate() -> Iterator[str]:
    shown = []
    for title, entries in sections().items():
        yield f"## {title}"
        for name, entry in entries.items():
            shown.append(entry)
            yield _directive(entry, heading=name, toc_label=name)

    public = [package()[name].final_target for name in manifold.__all__]
    errors = [each for each in public if each.module.name == "errors"]
    rest = [each for each in public if each.is_class and each not in (*shown, *errors)]
    types = sorted(_types_reached(shown, rest), key=lambda each: each.name)
    yield "## Records"
    for each in types:
        if each.is_class:
            yield _directive(each, members=list(_methods(each)))
    yield "## Type aliases"
    yield from (_directive(each) for each in types if each.is_attribute)
    yield "## Errors"
    for each in sorted(errors, key=lambda each: each.lineno):
        is_base = each.name == "ManifoldError"
        yield _directive(each, show_bases=not is_base, show_docstring_attributes=is_base)


def sections() -> dict[str, dict[str, griffe.Object]]:
    """Return the public calls by topic, each under the name by which a user reaches it."""
    root = package()

    def exported(*names: str) -> dict[str, griffe.Object]:
        return {f"manifold.{name}": root[name].final_target for name in names}

    found = {"Opening a store": exported("open", "connect", "open_sharded", "Store", "RemoteStore")}
    topic, store = "Opening a store", root["store.BaseStore"]
    found[topic]["BaseStore"] = store
    # The comments that divide the store's class give the topics.
    methods = _methods(store)
    for heading, name in re.findall(r"^    (?:# (.+)|def ([a-z]\w*))", store.source, re.MULTILINE):
        topic = heading or topic
        if name:
            found.setdefault(topic, {})[f"store.{name}"] = methods[name]
    found["Backups"] = _prefixed("store", _methods(root["store.Store"]))
    for title, name in (("Lineage", "lineage"), ("Deriving States", "derive")):
        owner, prefix = root["store"][name.title()], f"store.{name}"
        found[title] = {prefix: owner} | _prefixed(prefix, _methods(owner))
    found["Engines"] = {}
    for name in _ENGINES:
        found["Engines"] |= exported(name) | _prefixed(name, _methods(root[name].final_target))
    for name in _MODULES:
        module = root[name].final_target
        calls = {each: module[each] for each in getattr(manifold, name).__all__}
        found[f"manifold.{name}"] = _prefixed(name, calls)
    found["Propositions"] = exported("extract_propositions")
    return found


def _directive(entry: griffe.Object, **options: object) -> str:
    if entry.is_class and _takes_arguments(entry):
        options["merge_init_into_class"] = True
    return f"::: {entry.path}\n    options: {json.dumps(options)}"


def _takes_arguments(cls: griffe.Class) -> bool:
    """Say whether users make this class themselves, so that its constructor is public."""
    return bool(cls.docstring) and "Args:" in cls.docstring.value


def _prefixed(prefix: str, calls: dict[str, griffe.Object]) -> dict[str, griffe.Object]:
    return {f"{prefix}.{name}": _resolved(call) for name, call in calls.items()}


def _resolved(entry: griffe.Object | griffe.Alias) -> griffe.Object:
    return entry.final_target if entry.is_alias else entry


def _methods(cls: griffe.Class) -> dict[str, griffe.Function]:
    """Return the documented methods of an instance."""
    return {
        name: member
        for name, member in cls.members.items()
        if not member.is_alias and member.is_function and member.docstring
        if not name.startswith(("_", "model_")) and not member.decorators
    }


def _types_reached(shown: list[griffe.Object], rest: list[griffe.Object]) -> list[griffe.Object]:
    """Return `rest`, and every class and alias that an annotation leads to from either list."""
    queue = [*shown, *rest]
    for entry in queue:
        for path in _paths_in(_annotations(entry)):
            top, _, inner = path.partition(".")
            if top == "manifold" and not inner.startswith(_PRIVATE):
                found = _resolved(package()[inner])
                if found not in queue and found.name[0].isupper() and not found.name.isupper():
                    queue.append(found)
    return queue[len(shown) :]


def _annotations(entry: griffe.Object) -> list[object]:
    if entry.is_function:
        return [entry.returns, *(each.annotation for each in entry.parameters)]
    if entry.is_class:
        arguments = entry.parameters if _takes_arguments(entry) else ()
        return [each.annotation for each in (*fields(entry).values(), *arguments)]
    return [entry.value]


def _paths_in(annotations: Iterable[object]) -> Iterator[str]:
    for annotation in annotations:
        if isinstance(annotation, griffe.Expr):
            names = annotation.iterate(flat=True)
            yield from (each.canonical_path for each in names if isinstance(each, griffe.ExprName))
