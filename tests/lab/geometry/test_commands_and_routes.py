"""The commands, the routes and the figures."""

import sys
from xml.etree import ElementTree

import httpx
import numpy as np
import pytest

import manifold
from manifold.lab import geometry

ODD = "_$\\frac{<b>&$"
"""matplotlib would hide it from a legend, and fail to read it as maths."""


@pytest.fixture
def filled(local):
    random = np.random.default_rng(0)
    for layer in (0, 1):
        local.add_many(5 + random.normal(size=(8, 16)) * (1 + 3 * layer), ODD, layer)
        local.add_many(5 + random.normal(size=(8, 16)), "base", layer)
    for number in range(6):
        trace = random.normal(size=(4, 16)) + 3 * (number % 2)
        local.add(trace, ODD, 2, name=f"{ODD}{number}", session=str(number % 2))
    return local


def test_every_face_gives_the_same(filled, cli, url):
    groups = {f"{ODD}\x01": "session/0", "b": "session/1"}
    terms = [f"{name}={selection}" for name, selection in groups.items()]
    space = {"model": ODD, "layer": 1}
    for name, options, found, told in [
        (
            "divergence",
            {"model": ODD, "against": "base", "stem": "model/*"},
            geometry.divergence(filled, ODD, "base", stems=["model/*"]),
            "above 1 at layer 1",
        ),
        ("trajectories", {"group": terms}, geometry.trajectories(filled, groups=groups), "named"),
        ("dimension", space, geometry.dimension(filled, **space), "8 distinct points"),
        ("health", space, geometry.health(filled, **space), "none of the 8 States"),
    ]:
        words = [f"--{key}={each}" for key, own in options.items() for each in np.atleast_1d(own)]
        route = f"{url}/v1/geometry/{name}"
        assert httpx.get(route, params=options, timeout=120).json() == found.model_dump(mode="json")
        assert cli("geometry", name, *words, "--json") == found.model_dump(mode="json")
        assert told in cli("geometry", name, *words)
        drawn = httpx.get(f"{route}.svg", params=options, timeout=120)
        assert drawn.headers["content-type"] == "image/svg+xml"
        assert ODD in "".join(ElementTree.fromstring(drawn.text).itertext())
    for query in ("health?layer=7", "health?k=3", "dimension.svg?k=2", "trajectories?group=a"):
        assert httpx.get(f"{url}/v1/geometry/{query}").status_code in (404, 422)
    # No request has left indexes of its own, which would build the caches a second time.
    assert filled.storage.on_arrival.__self__ is filled.backend.searcher.indexes


def test_a_figure_replaces_no_file_unasked(filled, cli, tmp_path):
    words = ["geometry", "divergence", "--model", "base", "--layers", "1", "-o"]
    cli(*words, tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "exists" in cli(*words, tmp_path / "a.png", status=1)
    assert ".svg, .pdf" in cli(*words, tmp_path / "a.doc", status=1)


def test_degenerate_findings_can_be_drawn(local):
    for model, rows in {"a": np.ones((5, 3)), "b": np.ones((5, 3)), "z": np.zeros((2, 3))}.items():
        local.add_many(rows, model, 0)
    for found in (
        geometry.divergence(local, "a", "b"),
        geometry.health(local, model="a"),
        geometry.health(local, model="z"),
    ):
        drawn = geometry.figure(found)
        drawn.draw_without_rendering()
        assert all(np.isfinite(axes.get_ylim()).all() for axes in drawn.axes)
    with pytest.raises(manifold.InvalidInput, match="has no figure"):
        geometry.figure({})


def test_only_figures_and_projections_need_the_extra(filled, monkeypatch):
    for package in ("matplotlib", "sklearn", "scipy", "umap"):
        for module in [package, *(m for m in sys.modules if m.startswith(f"{package}."))]:
            monkeypatch.setitem(sys.modules, module, None)
    assert geometry.divergence(filled, ODD, "base").bands
    assert geometry.dimension(filled, model="base", layer=0).points
    found = geometry.health(filled, model="base", layer=0)
    for call in (lambda: geometry.figure(found), lambda: geometry.trajectories(filled)):
        with pytest.raises(manifold.Unavailable, match="`plot` extra"):
            call()
