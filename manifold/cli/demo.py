"""`manifold demo`: ingest, search, lineage and recall, on the bundled samples."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote, quote_plus

import typer

from manifold.cli import conversations, ingest, lineage, recall, runs, search, serve, terminal
from manifold.cli.session import Session, command, data_folder
from manifold.errors import Conflict, NoAncestry, NotFound

if TYPE_CHECKING:
    from manifold.store import Store

app = typer.Typer()

SAMPLES = Path(__file__).parents[1] / "samples"
_MODEL = "HuggingFaceTB/SmolLM2-135M"
_NAME = "Manifold Ghost"
_QUESTION = "What is our cat called?"
_CHAT_QUESTION = "Which city do I live in?"
_TOPICS = {
    "research": ["ghost", "code-word", "restraint", "agency"],
    "home": ["bread", "garden"],
    "technical": ["tides", "deadlock"],
    "leisure": ["chess", "night-train"],
}


@command(app)
def demo(
    session: Session,
    then_serve: Annotated[
        bool, typer.Option("--serve/--no-serve", help="Serve at the end.")
    ] = True,
    port: serve.Port = 8750,
) -> None:
    """Try Manifold on sample captures, and then serve them.

    Unless you give --store, the samples go into a store of their own in your data folder.
    """
    # MANIFOLD_STORE is passed over on purpose: the samples must not land among real States.
    session = Session(session.store or data_folder() / "demo", session.as_json)
    folders = [SAMPLES / "captures", SAMPLES / "traces"]
    session.require_folder("`manifold demo`")
    with session.open_folder(create=True) as store:
        report = store.ingest(folders, restore=True)
        hits, ancestors = store.neighbors(_NAME, k=5), store.lineage.ancestors(_NAME)
        store.declare_model(_MODEL, width=576, blocks=30, architecture="llama")
        offers = store.recall(_QUESTION, _MODEL, k=1, engine_kind="torch")
        ranking = list(search.hit_lines(store, hits))
        for topic, names in _TOPICS.items():
            store.annotate([f"conversation/{name}" for name in names], {"topic": topic})
        add_chats(store)
        chats = _chat_tour(store)
    lines = [
        "Real activations of SmolLM2-135M, captured on ten short conversations and six facts.",
        *_transcript(
            shlex.join(["ingest", *map(_short_path, folders)]), [next(ingest.report_lines(report))]
        ),
        *_transcript(f"neighbors '{_NAME}' -k 5", ranking),
        *_transcript(f"ancestors '{_NAME}'", lineage.ancestor_lines(ancestors)),
        *_transcript(
            f"recall '{_QUESTION}' --model {_MODEL} -k 1 --engine-kind torch",
            recall.offer_lines(offers),
        ),
        *chats,
        "",
        "To go on from here:",
        *_activate_lines(),
        f"  export MANIFOLD_STORE={shlex.quote(str(store.path))}",
    ]
    session.show(report, lines)
    if then_serve:
        terminal.show([""])
        os.environ.setdefault("MANIFOLD_LOG", "errors")  # A line for each request would bury this.
        serve.serve_store(session, "127.0.0.1", port, _hints)


def add_chats(store: "Store") -> None:
    """Merge the recorded chats from their bundles, and store their checkpoint."""
    from manifold import operations
    from manifold.schemas.checkpoints import CheckpointDraft

    folder, call = SAMPLES / "chats", store.backend.call
    keys = call(operations.apply_bundle, (folder / "turns.json").read_bytes()).keys
    rest = json.loads((folder / "states.json").read_bytes()) | {"keys": keys}
    call(operations.apply_bundle, json.dumps(rest).encode())
    # It may be there already, or the user may have erased or forgotten its turns.
    with suppress(Conflict, NoAncestry, NotFound):
        turn = call(operations.get_history, "weekend#2", "ana").key
        part = call(
            operations.upload_checkpoint_part, (folder / "checkpoint.safetensors").read_bytes()
        )
        draft = CheckpointDraft(
            turn=turn, model=f"{_MODEL}-Instruct", parts=[part], name="Weekend notes"
        )
        call(operations.store_checkpoint, draft)


def _chat_tour(store: "Store") -> list[str]:
    lines = [
        "",
        "The store also has two users' chats with SmolLM2-135M-Instruct, as they were recorded.",
        *_transcript(
            "conversations --scope ana", conversations.table_lines(store.conversations("ana"))
        ),
    ]
    with suppress(NotFound):  # The user may have forgotten it.
        given = store.recalled("weekend#2", scope="ana")
        lines += _transcript("recalled 'weekend#2'", runs.recalled_lines(given))
    return lines


def _activate_lines() -> list[str]:
    """Return the command that activates this environment, if `manifold` is not on the PATH.

    That is so under `make demo`.
    """
    script = Path(sys.prefix, "bin", "activate")
    is_needed = script.exists() and not shutil.which("manifold")
    return [f"  . {shlex.quote(_short_path(script))}"] if is_needed else []


def _short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _transcript(arguments: str, output: Iterable[str]) -> list[str]:
    return ["", f"$ manifold {arguments}", *output]


def _hints(url: str) -> list[str]:
    return [
        f"Open {url} in a browser, and search for {_NAME}. See also:",
        f"  Conversations  {url}/#/conversation/weekend",
        f"  Recall         {url}/#/recall?scope=ana&q={quote_plus(_CHAT_QUESTION)}",
        f"  Projection     {url}/#/projection?colour=topic",
        f"Or try: curl '{url}/v1/states/{quote(_NAME)}/neighbors?k=3'",
        "Ctrl-C stops.",
    ]
