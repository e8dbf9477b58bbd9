"""Programs depend on these names. Add to the pinned list; never take from it."""

import inspect
import re
from pathlib import Path

import pytest
import typer.main

import manifold
from manifold.api.middleware.guards import ApiKeys
from manifold.api.server.app import create_app
from manifold.cli import app
from manifold.schemas.filters import FILTERS
from manifold.store import Derive, Lineage
from tests.support import ROOT

PINNED = Path(__file__).with_name("public_surface.txt")
OWNERS = {"store": manifold.Store, "store.lineage": Lineage, "store.derive": Derive}


def bare(function, skip=0):
    """Its signature without annotations, or the address of a function that is a default."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    return re.sub(" at 0x[0-9a-f]+", "", text)


def methods(kind):
    found = inspect.getmembers(kind, inspect.isfunction)
    return {name: bare(function, 1) for name, function in found if not name.startswith("_")}


def commands(group=None, prefix="manifold"):
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def routes(store):
    paths = create_app(store, ApiKeys()).openapi()["paths"]
    return [f"{method.upper()} {path}" for path in paths for method in paths[path]]


def surface(store):
    for name in manifold.__all__:
        fields = getattr(getattr(manifold, name), "model_fields", ())
        yield " ".join([f"manifold.{name}", *fields])
    for prefix, kind in OWNERS.items():
        yield from (f"{prefix}.{name}{signature}" for name, signature in methods(kind).items())
    for kind in (manifold.Mount, manifold.TorchEngine, manifold.VllmEngine):
        yield f"{kind.__name__}{bare(kind)}"
    for part in ("experiments", "geometry", "maps", "adapters", "u24"):
        module = getattr(manifold, part)
        for name in module.__all__:
            yield f"{part}.{name}{bare(getattr(module, name))}"
    for name, command in commands():
        yield " ".join([name, *(opt for p in command.params for opt in p.opts + p.secondary_opts)])
    yield from routes(store)


def test_the_surface_is_the_pinned_one(local, tmp_path):
    found = "".join(f"{line}\n" for line in surface(local))
    (tmp_path / PINNED.name).write_text(found)
    assert found == PINNED.read_text(), f"If the change only adds, copy {tmp_path / PINNED.name}"


def test_the_remote_store_has_the_same_calls():
    shared = methods(manifold.Store)
    for local_only in ("push", "pull"):  # No route may take a bucket's URL.
        del shared[local_only]
    assert methods(manifold.RemoteStore) == shared


def public_calls():
    for kind in OWNERS.values():
        yield from (getattr(kind, name) for name in methods(kind))
    yield from (manifold.open, manifold.connect, manifold.extract_propositions)
    yield from (manifold.Mount, manifold.TorchEngine, manifold.VllmEngine)
    for module in (manifold.experiments, manifold.geometry, manifold.maps, manifold.adapters):
        yield from (getattr(module, name) for name in module.__all__)


@pytest.mark.parametrize("call", list(public_calls()), ids=lambda call: call.__qualname__)
def test_a_call_shows_and_documents_each_option(call):
    parameters = [p for p in inspect.signature(call).parameters.values() if p.name != "self"]
    assert [p.name for p in parameters if p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL)] == []
    documentation = inspect.getdoc(call)
    if inspect.isclass(call) and "Args:" not in documentation:
        documentation = inspect.getdoc(call.__init__)
    arguments = documentation.partition("Args:\n")[2].partition("\n\n")[0]
    assert re.findall(r"^    (\w+):", arguments, re.MULTILINE) == [p.name for p in parameters]


@pytest.mark.parametrize(
    "call", ["neighbors", "search", "search_many", "search_prompt", "mutual_neighbors"]
)
def test_each_search_takes_every_filter(call):
    assert FILTERS.keys() <= inspect.signature(getattr(manifold.Store, call)).parameters.keys()


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_in_the_manual_lead_somewhere():
    links = [
        (page.parent / file if file else page, anchor)
        for page in [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text())
    ]
    assert links and [target for target, _ in links if not target.exists()] == []
    assert [(target, at) for target, at in links if at and at not in anchors(target)] == []
