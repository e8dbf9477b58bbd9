"""The explorer's routes, each against a computation of its own."""

import math
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import combinations, pairwise

import httpx
import matplotlib
import networkx as nx
import numpy as np
import pytest

import manifold
from manifold import limits
from manifold.api.middleware.guards import ApiKeys
from manifold.api.server.app import create_app, refuse_writes
from manifold.codecs import safetensors
from manifold.lab import figures, geometry
from manifold.lab.geometry import projections
from tests.support import chat, dialogue, ids, serving_app, write_deposit, write_transcript
from tests.support.tiny_reports import add_reports

M = "org/m"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """As a replica is served, and read with a read key."""
    with manifold.open(tmp_path_factory.mktemp("views") / "store") as store:
        refuse_writes(app := create_app(store, ApiKeys("write", "read")))
        key = {"Authorization": "Bearer read"}
        with serving_app(app) as url, httpx.Client(base_url=f"{url}/v1", headers=key) as http:
            http.timeout = 300
            yield store, http


@pytest.fixture
def lab(served):
    yield (store := served[0])
    for model in store.models():
        store.remove_model(model.name)


@pytest.fixture
def get(served):
    def ask(path, status=200, **query):
        response = served[1].get(path, params=query)
        assert response.status_code == status, response.text
        return response.json() if "json" in response.headers["content-type"] else response

    return ask


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def listed(document):
    return [state["id"] for state in document["states"]]


def pairs(document):
    return {(edge["parent"], edge["child"]) for edge in document["edges"]}


def test_a_page_keeps_to_a_layer_and_a_site(store):
    low, high = store.add_many(normal(3, 4), M, 0), store.add_many(normal(2, 4), M, 1)
    normed = store.add_many(normal(1, 4), M, 1, site="final_norm")
    other = store.add_many(normal(2, 5), "org/other", 0)
    first = store.page(layer=0, limit=4)
    assert ids(first.states + store.page(layer=0, after=first.next).states) == low + other
    assert first.total == 5 and store.page(M, layer=7).total == 0
    assert ids(store.page(M, layer=1).states) == high + normed
    assert ids(store.page(site="final_norm").states) == normed
    assert ids(store.states(M, layer=1, site="residual")) == high
    for wrong in ({"layer": 10**30}, {"site": "mlp"}):
        with pytest.raises(manifold.InvalidInput):
            store.page(**wrong)


@pytest.mark.parametrize("named_only", [False, True])
@pytest.mark.parametrize("where", [None, {"odd": True}])
def test_pages_from_the_newest_skip_and_repeat_nothing_as_states_come_and_go(
    local, named_only, where
):
    def add(n, model=M):
        name = f"{model[-1]}{99 - n}" if n % 3 else None
        return local.add(normal(4), model, 0, name, metadata={"odd": n % 2 == 1})

    added = [add(n, model) for n in range(14) for model in (M, "org/other")][::2]
    fitting = [
        s.id for n, s in enumerate(added) if (s.name or not named_only) and (n % 2 or not where)
    ]
    page = partial(local.page, M, named_only, where=where, limit=2)
    pages = [page(newest_first=True)]
    assert pages[0].total == len(fitting) and ids(page().states) == fitting[:2]
    while pages[-1].next:
        local.remove(pages[-1].states[-1])
        fresh = add(11 + 6 * len(pages))
        pages.append(page(newest_first=True, after=pages[-1].next))
    assert [state.id for each in pages for state in each.states] == fitting[::-1]
    assert page(newest_first=True).states[0] == fresh


def test_names_are_found_as_refs_and_then_by_a_part(lab, get, inbox):
    called = ["A ghost story", "Ghost Town", "GHOST", "100% sure", "Other"]
    story, town, ghost, sure, _ = (lab.add(normal(8), M, 3, name).id for name in called)
    assert listed(get("names", text=" \uff27host ")) == [ghost, town, story]
    assert listed(get("names", text="ghost", limit=2)) == [ghost, town]
    assert listed(get("names", text="ost_TOW")) == [town]
    assert listed(get("names", text="%")) == listed(get("names", text=sure[:8])) == [sure]
    city = lab.add(normal(8), M, 3, "Zoë in Łódź").id
    assert listed(get("names", text="zoe in lo\u00addz")) == [city]
    assert listed(get("names", text="öst town")) == [town]
    for nothing in ("", "-", "\u200b", "absent", "Ghost@9", "\0", "' OR 1 --"):
        assert get("names", text=nothing) == {"states": []}
    for suffix in ("0000000a", "0000000b"):
        write_deposit(inbox, suffix, request_id=f"twice-{suffix}")
    lab.ingest(inbox)
    assert sorted(listed(get("names", text="twice"))) == sorted(ids(lab.states()[-2:]))
    get("names", 422, text="a", limit=0)


def test_a_states_turns_are_its_prompts_and_its_reply(lab, get, inbox, monkeypatch):
    said = dialogue("talk", "Hello.", "Hi.", "The key is under the pot.", "We decided to move it.")
    said.insert(2, {"conversation": "talk", "speaker": "user", "text": "The door is red."})
    write_transcript(inbox / "talk.jsonl", said)
    write_deposit(inbox, "talk2")
    lab.ingest(inbox)
    turns = get("states/talk2/turns")["turns"]
    assert [each["turn"]["text"] for each in turns] == [turn["text"] for turn in said[2:]]
    found = [(each["turn"]["position"], p["text"]) for each in turns for p in each["propositions"]]
    assert found == [(p.position, p.text) for p in lab.propositions("talk") if p.position > 2] != []
    assert get(f"states/{lab.add(normal(8), M, 3).id}/turns")["turns"] == []
    monkeypatch.setattr(limits, "TURNS_SHOWN", 2)
    assert get("states/talk2/turns") == {"turns": turns[1:], "omitted": 1}
    get("states/nobody/turns", 404)


def test_norms_survive_large_values(lab, get, inbox):
    rows = np.float16([[60_000] * 8, [1] * 8, [2] * 8])
    write_deposit(inbox, "trace", rows, layers=(3, 3, 3), token_reduce="all")
    lab.ingest(inbox)
    found = get("states/trace/norms")
    assert found["norms"] == pytest.approx([math.hypot(*row) for row in rows.tolist()], 1e-14)
    assert (found["positions"], found["sinks"]) == ([0, 0, 0], [0])

    huge = lab.add(np.float64([[1e200] * 4, [1.7e308] * 4, [1e-200] * 4, [0] * 4]), "org/big", 0)
    found = get(f"states/{huge.id}/norms")
    assert huge.flag and found["positions"] is None
    assert found["norms"].pop(1) is None
    assert found["norms"] == pytest.approx([2e200, 2e-200, 0], rel=1e-14, abs=0)


@pytest.mark.parametrize("metric", ["cosine", "dot", "standardized"])
def test_the_background_is_that_of_the_percentiles(lab, get, metric):
    rows = normal(30, 6) + 1
    first = lab.add_many(rows[:19], M, 0)[0]
    zero = lab.add(np.zeros(6, np.float32), M, 0)
    assert get(f"states/{first}/background", metric=metric)["pairs"] == 0
    lab.add_many(rows[19:], M, 0)
    found = get(f"states/{zero.id}/background", metric=metric)

    rows = rows.astype(np.float64)
    rows = (rows - rows.mean(0)) / rows.std(0) if metric == "standardized" else rows
    rows = rows if metric == "dot" else rows / np.linalg.norm(rows, axis=1, keepdims=True)
    counts, edges = np.histogram([a @ b for a, b in combinations(rows, 2)], len(found["counts"]))
    assert (found["metric"], found["pairs"], found["counts"]) == (metric, 435, counts.tolist())
    np.testing.assert_allclose(found["edges"], edges, atol=1e-5)


def test_duplicates_have_a_background_and_a_plane(lab, get):
    first = lab.add_many(np.ones((20, 3), np.float32), M, 0)[0]
    found = get(f"states/{first}/background")
    assert max(found["counts"]) == 190 and found["edges"][0] < 1 < found["edges"][-1]
    plane = geometry.projection(lab)
    assert plane.explained == (0, 0) and {(p.x, p.y) for p in plane.points} == {(0, 0)}


def test_a_family_is_the_nearest_of_the_recorded_graph(lab, get):
    made, random = lab.add_many(normal(40, 4), M, 0), np.random.default_rng(0)
    graph = nx.DiGraph(pair for pair in combinations(made, 2) if random.random() < 0.12)
    lab.lineage.link_many(graph.edges)
    for start in list(graph)[::3]:
        sides = [nx.shortest_path_length(way, start) for way in (graph, graph.reverse())]
        relatives = {*sides[0], *sides[1]}
        for limit in (1, 7, len(relatives)):
            found = get(f"states/{start}/family", limit=limit)
            shown = listed(found)
            assert shown[0] == start and len({*shown} & relatives) == min(limit, len(relatives))
            assert pairs(found) == set(graph.subgraph(shown).edges)
            assert found["truncated"] == (limit < len(relatives))
            for distance in sides:
                furthest = max(distance[node] for node in shown if node in distance)
                assert all(node in shown for node in distance if distance[node] < furthest)


def test_a_hubs_children_leave_room_for_its_ancestors(lab, get, monkeypatch):
    made = lab.add_many(normal(100, 4), M, 0)
    line, hub = made[:4], made[3]
    lab.lineage.link_many([*pairwise(line), *((hub, child) for child in made[4:]), line[::2]])
    monkeypatch.setattr(limits, "EDGES_SHOWN", 9)
    found = get(f"states/{hub}/family", limit=10)
    assert found["truncated"] and set(line) < set(listed(found)) and len(found["edges"]) == 9
    assert nx.is_weakly_connected(graph := nx.DiGraph(pairs(found))) and len(graph) == 10


def test_a_family_shows_its_gaps(lab, get, inbox):
    write_transcript(inbox / "t.jsonl", chat("gaps", "g1", "g2", "g3", "g4"))
    for request in ("g1", "g2", "g3"):
        write_deposit(inbox, request)
    lab.ingest(inbox)
    gone, second, third = lab.remove("g1"), lab.get("g2"), lab.get("g3")
    found = get("states/g3/family")
    assert listed(found) == [third.id, second.id] and not found["truncated"]
    above, below = found["gaps"]
    assert (above["state"], above["missing"]) == (second.id, gone.id)
    assert (above["relation"], below["relation"]) == ("parent", "child")
    assert "removed" in above["reason"] and third.ancestry == "broken"
    assert [below] == [gap.model_dump() for gap in lab.lineage.descendants(third).gaps]

    alone = lab.add(normal(8), M, 3).id
    assert listed(get(f"states/{alone}/family")) == [alone]
    with pytest.warns(UserWarning, match="40 edges lack their parent"):
        lab.lineage.link_many((f"{number:032x}", alone) for number in range(40))
    found = get(f"states/{alone}/family", limit=3)
    assert found["truncated"] and len(found["gaps"]) == 3


def by_svd(rows):
    centred = rows - rows.mean(axis=0, dtype=np.float64)
    _, sizes, axes = np.linalg.svd(centred, full_matrices=False)
    axes = np.array([axis * np.sign(max(axis, key=abs)) for axis in axes[:2]])
    return centred @ axes.T, sizes[:2] ** 2 / (sizes**2).sum()


@pytest.mark.parametrize("kind", ["noise", "narrow", "few distinct", "huge mean"])
def test_the_quick_components_are_the_exact_ones(kind):
    rows = {
        "noise": normal(700, 400),
        "narrow": normal(700, 2),
        "few distinct": np.tile(normal(4, 50), (175, 1)),
        "huge mean": (normal(700, 50) + 1e4) * np.float32(1e30),
    }[kind]
    for found, expected in zip(projections.pca_2d(rows), by_svd(rows), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-7 * np.abs(expected).max())


def test_a_projection_is_the_pca_of_the_search_vectors(lab, get):
    rows, trace = normal(12, 6), normal(3, 6)
    made = [*lab.add_many(rows, M, 0), lab.add(trace, M, 0, "Trace").id]
    zero, elsewhere = lab.add(np.zeros(6, np.float32), M, 0), lab.add(rows[0], M, 1)
    lab.lineage.link_many([made[:2], (zero.id, made[2])])
    found = get("geometry/projection", model=M, layer=0)
    assert found == geometry.projection(lab, include="trace").model_dump(mode="json")
    plane, shares = by_svd(np.vstack([rows, trace.mean(axis=0)]))
    assert [point["state"] for point in found["points"]] == made
    np.testing.assert_allclose([(p["x"], p["y"]) for p in found["points"]], plane, atol=1e-6)
    np.testing.assert_allclose(found["explained"], shares, atol=1e-6)
    assert found["states"] == 14 and pairs(found) == {tuple(made[:2])}
    assert found["warnings"] == ["Left out 1 State: zero or overflowing."]
    assert "no point" in get("geometry/projection", include=zero.id)["warnings"][1]

    assert "Several spaces" in get("geometry/projection", 422)["error"]["message"]
    get("geometry/projection", 409, layer=0, include=elsewhere.id)
    get("geometry/projection", 404, layer=5)
    assert [(p.x, p.y) for p in geometry.projection(lab, layer=1).points] == [(0, 0)]
    lab.add(rows[1], M, 1)
    a, b = (two := geometry.projection(lab, layer=1)).points
    assert (abs(a.x - b.x), a.y, b.y) == pytest.approx((math.dist(*rows[:2].tolist()), 0, 0))
    assert two.explained == pytest.approx((1, 0))
    lab.add(np.zeros(6, np.float32), M, 2)
    assert geometry.projection(lab, layer=2).points == []


def test_a_sample_keeps_names_conversations_and_the_state_asked_for(lab, inbox, monkeypatch):
    talks = {f"c{n}": [f"c{n}r{step}" for step in range(3)] for n in range(25)}
    write_transcript(inbox / "t.jsonl", [t for c, steps in talks.items() for t in chat(c, *steps)])
    for steps in talks.values():
        for request in steps:
            write_deposit(inbox, request)
    lab.ingest(inbox)
    last = max(ids(lab.states()))
    lab.name(last, "Wanted")
    monkeypatch.setattr(limits, "PLANE_POINTS", 31)
    found = geometry.projection(lab)
    shown, kept = {p.state for p in found.points}, {p.conversation for p in found.points}
    assert last in shown and (len(shown), len(kept), len(found.edges)) == (30, 10, 20)
    assert found.states == 75 and "sample: 30 of the 75" in found.warnings[0]
    outside = next(state for state in lab.states() if state.id not in shown)
    again = geometry.projection(lab, include=outside)
    assert {point.state for point in again.points} > shown | {outside.id}


def assert_inert(response, media_type):
    assert response.headers["content-type"].startswith(media_type)
    assert response.headers["content-security-policy"].startswith("sandbox; default-src 'none'")
    assert response.headers["x-content-type-options"] == "nosniff"


def test_the_labs_routes_give_what_its_commands_do(lab, get, cli, tmp_path, monkeypatch):
    title = "<b>a/b"
    settings = "max_tokens = 1\nrandom_seeds = 1"
    add_reports(lab, tmp_path, title=title, settings=settings, prompts="hi <b>\nhello\n")
    x, y = normal(60, 4), normal(60, 4) * 2 + 1
    sides = zip(lab.add_many(x, M, 0), lab.add_many(y, M, 1), strict=True)
    manifold.maps.fit(lab, pairs=list(sides), strength=0)
    taught = manifold.adapters.pairs_from_arrays(x, y, M, layer=0, group=np.arange(60))
    manifold.adapters.fit(lab, taught, "Double", rank=1)

    for path, *command in (
        ("experiments", "experiment", "ls"),
        (f"experiments/{title}", "experiment", "report", title),
        ("studies", "geometry", "ls"),
        ("studies/hi", "geometry", "report", "hi"),
        ("maps", "map", "ls"),
        ("adapters", "adapter", "ls"),
    ):
        assert get(path) == cli(*command, "--store", lab.path, "--json")
        assert next(iter(get(path).values()))
    pages = f"experiments/{title}/page", "studies/hi/page"
    for page in map(get, pages):
        assert_inert(page, "text/html")
        assert "<svg" in page.text and "&lt;b&gt;" in page.text
    assert_inert(get("geometry/dimension.svg", model=M, layer=0), "image/svg+xml")
    get("experiments/absent/page", 404)

    for package in ("jinja2", "matplotlib"):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, package, None)
            assert all("'.[plot]'" in get(page, 503)["error"]["message"] for page in pages)


def test_figures_can_be_saved_from_many_threads():
    def draw(_):
        (drawn := figures.new_figure(1, 1)).text(0, 0, "words")
        return figures.to_svg(drawn)

    before = dict(matplotlib.rcParams.find_all("svg"))
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(draw, range(48))) == {draw(0)}
    assert dict(matplotlib.rcParams.find_all("svg")) == before


def test_excerpts_are_the_last_prompts_and_else_the_replies(lab, get, inbox):
    asked = chat("asked", "x1", text="First")
    asked.insert(1, {"conversation": "asked", "speaker": "user", "text": "Why\n  so? " * 30})
    write_transcript(inbox / "t.jsonl", [*asked, chat("told", "x2")[1]])
    for request in ("x1", "x2", "x3"):
        write_deposit(inbox, request)
    lab.ingest(inbox)
    first, second, bare = (lab.get(request).id for request in ("x1", "x2", "x3"))
    assert get("excerpts", state=[first, second, bare, "nobody"])["excerpts"] == {
        first: ("Why so? " * 15)[:119] + "…",
        second: "Reply 1.",
    }


def test_lists_show_text_and_labels_cut_short_and_a_states_page_shows_them_whole(lab, get):
    labels = {"note": "long\n" * 99, "id": 2**63 - 1, "ok": True, "a=b": 1}
    state = lab.add(normal(4), M, 0, text="A fine\n meal. " * 20, metadata=labels).id
    shown = {"id": "9223372036854775807", "ok": "true", "a=b": "1"}
    assert get("excerpts", state=[state, lab.add(normal(4), M, 0).id]) == {
        "excerpts": {state: ("A fine meal. " * 20)[:119] + "…"},
        "labels": {state: {"note": ("long " * 99)[:119] + "…", **shown}},
    }
    whole = get(f"states/{state}/labels")
    assert whole["text"] == "A fine\n meal. " * 20
    assert [list(label.values()) for label in whole["labels"]] == [
        ["note", labels["note"], None],
        ["id", shown["id"], f"id={shown['id']}"],
        ["ok", "true", "ok=true"],
        ["a=b", "1", None],
    ]


def test_each_suggested_term_keeps_the_states_that_it_counts(lab, get):
    def suggested(text, **query):
        found = get("labels/suggestions", text=text, **query)
        return {each["term"]: each["states"] for each in found["terms"]}

    awkward = ["1", True, "true", " padded ", "", "=x", '"quoted"', "a,b", "{", "two\nlines", 0.5]
    rows = [{"odd": awkward[n % 11], "Score": n / 7, "half": n // 22} for n in range(44)]
    lab.add_many(normal(22, 4), M, 0, metadata=rows[:22])
    lab.add_many(normal(22, 4), M, 1, metadata=rows[22:])
    terms = suggested("odd=")
    assert len(terms) == len(awkward)
    for term, count in terms.items():
        assert count == lab.page(where=term).total == (8 if term == "odd=true" else 4), term
    assert suggested("odd=LIN", where=["half=1", "odd=true"]) == {"odd=two\nlines": 2}

    bounds = {"Score<1.4": 10, "Score<3.0": 21, "Score>=3.0": 23, "Score>=4.6": 11}
    assert suggested("Score=") == bounds and list(suggested("Score>")) == [
        f"Score>{bound}" for bound in (1.4, 3.0, 4.6)
    ]
    assert get("labels/suggestions", text="Score=")["range"] == ["0.0", str(43 / 7)]
    some = get("labels/suggestions", text="Score=4")
    assert len(some["terms"]) + some["omitted"] == sum("4" in str(n / 7) for n in range(44)) > 12
    assert "Did you mean 'odd'" in get("labels/suggestions", 404, text="od=")["error"]["message"]


def test_suggested_keys_follow_the_store_and_leave_out_the_reserved(lab, get, inbox):
    def keys(**query):
        return list(get("labels/suggestions", **query)["keys"])

    lab.ingest(write_deposit(inbox, "x1"))
    assert keys() == []
    first = lab.add(normal(4), "org/a", 0, metadata={"b": 1, "Cab": 1})
    assert keys() == ["b", "Cab"] and keys(text="cA") == ["Cab"]
    lab.add(normal(4), "org/a", 0, metadata={"a": 1})
    assert keys() == ["a", "b", "Cab"] and keys(model="org/a", layer=1) == []
    lab.annotate(first, {"b": None, "d": 1})
    assert keys() == ["a", "Cab", "d"]
    lab.remove(first)
    lab.add(normal(4), "org/b", 0, metadata={"p>q": 1})
    assert get("labels/suggestions")["keys"] == {"a": "a=", "p>q": None}


def test_the_replies_over_http_name_a_parent_that_is_missing(local, url):
    absent, child = "f" * 32, local.add(normal(4), M, 0).id
    linked = httpx.post(f"{url}/v1/edges", json={"edges": [{"parent": absent, "child": child}]})
    query = {"model": M, "layer": 0, "parents": [absent, child]}
    file = safetensors.encode({"tensor": normal(1, 4)})
    for reply in (linked, httpx.post(f"{url}/v1/tensors", params=query, content=file)):
        (warning,) = reply.json()["warnings"]
        assert absent in warning
