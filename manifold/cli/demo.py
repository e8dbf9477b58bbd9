"""`manifold demo`: the main job, on bundled captures."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from manifold.cli import ingest, lineage, recall, search, serve, terminal
from manifold.cli.session import Session, command, data_folder

app = typer.Typer()

SAMPLES = Path(__file__).parents[1] / "samples"
_MODEL = "HuggingFaceTB/SmolLM2-135M"
_NAME = "Manifold Ghost"
_QUESTION = "What was our code word?"


@command(app)
def demo(
    session: Session,
    then_serve: Annotated[
        bool, typer.Option("--serve/--no-serve", help="Serve at the end.")
    ] = True,
    port: serve.Port = 8750,
) -> None:
    """Try Manifold on sample captures, and then serve them."""
    # MANIFOLD_STORE is passed over on purpose: the samples must not land among real States.
    session = Session(session.store or data_folder() / "demo", session.as_json)
    with session.open(create=True) as store:
        report = store.ingest(SAMPLES / "captures", restore=True)
        hits, ancestors = store.neighbors(_NAME, k=5), store.lineage.ancestors(_NAME)
        store.declare_model(_MODEL, width=576, blocks=30, architecture="llama")
        offers = store.recall(_QUESTION, _MODEL, k=1)
    lines = [
        "Real activations of SmolLM2-135M, captured on ten short conversations.",
        *_step("ingest captures/", [next(ingest.summary(report))]),
        *_step(f"neighbors '{_NAME}' -k 5", search.ranking(hits)),
        *_step(f"ancestors '{_NAME}'", lineage.ancestor_lines(ancestors)),
        *_step(f"recall '{_QUESTION}' -k 1", recall.offer_lines(offers)),
        "",
        f"To go on from here: export MANIFOLD_STORE={shlex.quote(str(store.path))}",
    ]
    session.show(report, lines)
    if then_serve:
        terminal.show([""])
        serve.run(session, "127.0.0.1", port, _hints)


def _step(arguments: str, output: Iterable[str]) -> list[str]:
    return ["", f"$ manifold {arguments}", *output]


def _hints(url: str) -> list[str]:
    return [
        f"Open {url} in a browser, and search for {_NAME}.",
        f"Or try: curl '{url}/v1/states/{quote(_NAME)}/neighbors?k=3'",
        "Ctrl-C stops.",
    ]
