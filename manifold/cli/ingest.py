"""`manifold ingest` and `forget`."""

import contextlib
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, get_args

import typer

import manifold
from manifold.cli import backup, terminal
from manifold.cli.options import Whose
from manifold.cli.session import Session, command
from manifold.schemas.literals import LayerNumbering, Policy, Site
from manifold.validation import counted, format_ranges

if TYPE_CHECKING:
    from manifold.schemas.ingest import IngestOptions, IngestReport, Notice
    from manifold.store import BaseStore

app = typer.Typer()

_SHOWN_IN_A_GROUP = 3
_FILES_SHOWN = 12
_WATCH_SECONDS = 1.0
_BUCKET_WATCH_SECONDS = 30.0  # Each page of each listing is billed.
# What differs between two refusals of one kind: their numbers, names and file names.
_DETAILS = re.compile(
    r"(?<=name )'[^']*'|(?<=`manifold ingest )\S+|\S+\.safetensors|\b[0-9a-f]{64}\b|\b[\d,.]*\d\b"
)


def _array_option(help: str) -> object:
    return typer.Option(help=help, rich_help_panel="What a file of arrays does not say")


@command(app)
def ingest(
    session: Session,
    paths: Annotated[list[str], typer.Argument(help="Files, folders or s3:// URLs.")],
    model: Annotated[str | None, typer.Option(help="For files that name no model.")] = None,
    layer: Annotated[
        str | None, typer.Option(metavar="INTEGER", help="For files that name no layer.")
    ] = None,
    as_model: Annotated[str | None, typer.Option(help="Override the files' model.")] = None,
    scope: Annotated[str | None, typer.Option(help="The scope of its conversations.")] = None,
    conversation_prefix: Annotated[
        str, typer.Option(help="Put this before each conversation's name.")
    ] = "",
    restore: Annotated[
        bool, typer.Option("--restore", help="Revive what was removed, erased, cut or renamed.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Report, and store nothing.")] = False,
    key: Annotated[str | None, _array_option("Which arrays to take; * is any text.")] = None,
    axes: Annotated[str | None, _array_option("Such as sample,layer,position,width.")] = None,
    layers: Annotated[str | None, _array_option("Along the layer axis, such as 0-3,15.")] = None,
    numbering: Annotated[
        str | None, _array_option(f"Whose layer numbers: {', '.join(get_args(LayerNumbering))}.")
    ] = None,
    blocks: Annotated[str | None, _array_option("How many blocks the model has.")] = None,
    policy: Annotated[
        Policy | None, _array_option("Reduce the positions, or say how they were reduced.")
    ] = None,
    mask: Annotated[str | None, _array_option("The key of the padding mask, or none.")] = None,
    site: Annotated[Site | None, _array_option("Before or after the final norm.")] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Look again every second, or 30 for a bucket.")
    ] = False,
    endpoint_url: Annotated[
        str | None, typer.Option(metavar="URL", help="The S3 server, such as R2's.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Spread the work over a Ray cluster.")
    ] = None,
    push: backup.Push = None,
) -> None:
    """Read activations, alias files and transcripts. Safe to repeat.

    One bad file never stops the rest, and makes the command exit with 1. Files that an engine is
    still writing are skipped.

    With --watch --push, stop the engine before this command, since a deposit that arrives after its
    last look is not seen.
    """
    from manifold.ingest.find import is_url
    from manifold.schemas.base import validated
    from manifold.schemas.ingest import IngestOptions

    options = validated(
        IngestOptions,
        model=model,
        layer=layer,
        as_model=as_model,
        scope=scope,
        conversation_prefix=conversation_prefix,
        restore=restore,
        dry_run=dry_run,
        key=key,
        axes=axes,
        layers=layers,
        numbering=numbering,
        blocks=blocks,
        policy=policy,
        mask=mask,
        site=site,
    )
    if watch and (dry_run or restore or ray is not None):
        raise typer.BadParameter("--watch cannot go with --dry-run, --restore or --ray.")
    if push is not None and not watch:
        raise typer.BadParameter("--push goes with --watch. Run `manifold push` after the ingest.")
    if push is not None:
        session.require_folder("--push", "Or give --push to that server.")
    if watch:
        return _watch(session, paths, options, endpoint_url, push)
    writes = not dry_run and any(is_url(path) or _exists(path) for path in paths)
    with open_target(session, create=writes) as store, terminal.progress("Ingesting") as progress:
        report = store.ingest(
            paths, **dict(options), endpoint_url=endpoint_url, ray=ray, progress=progress
        )
    session.show(report, report_lines(report, dry_run=dry_run))
    raise typer.Exit(1 if report.failed else 0)


@command(app)
def forget(
    session: Session,
    conversation: Annotated[str, typer.Argument(help="Its name.")],
    scope: Whose = None,
) -> None:
    """Drop a conversation's turns, to ingest it afresh. Its States stay."""
    from manifold import operations

    done = session.open().backend.call(operations.forget, conversation, scope)
    whose = f" in the scope {done.scope}" if done.scope else ""
    saved = f" and {counted(done.checkpoints, 'checkpoint')}" if done.checkpoints else ""
    session.show(
        done, [f"Forgot {counted(done.count, 'turn')}{saved} of {done.conversation}{whose}."]
    )


def _exists(path: str) -> bool:
    """Unlike Path's methods, never raise: the ingest itself reports a path that is shut."""
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


@contextlib.contextmanager
def open_target(session: Session, *, create: bool) -> Iterator["BaseStore"]:
    """Open the store. If there is none and nothing will be written, use a temporary one."""
    with contextlib.ExitStack() as stack:
        try:
            store = session.open(create=create)
        except manifold.NotFound:
            store = manifold.open(stack.enter_context(tempfile.TemporaryDirectory()))
        yield stack.enter_context(store)


def _watch(
    session: Session,
    paths: list[str],
    options: "IngestOptions",
    endpoint_url: str | None,
    push: str | None,
) -> None:
    """Ingest new files until stopped. With `push`, scan once more before the last push."""
    from manifold.ingest.find import is_url
    from manifold.ingest.watch import FileStamp, final_scan, unfinished_files, watch

    seconds = _BUCKET_WATCH_SECONDS if any(map(is_url, paths)) else _WATCH_SECONDS
    settled: dict[str, FileStamp | None] = {}
    with session.open(create=True) as store, backup.background_push(store, push, endpoint_url):
        with terminal.stop_on_signal():
            terminal.warn(f"Watching {', '.join(paths)}. Ctrl-C stops.")
            for report in watch(store, paths, options, seconds, endpoint_url, settled):
                needs_options = any(notice.code == "unexplained" for notice in report.skipped)
                if report.added or report.turns or report.named or report.failed or needs_options:
                    session.show(report, report_lines(report))
        if push is None:
            return
        last = final_scan(store, paths, options, endpoint_url, settled)
        session.show(last, report_lines(last))
    unfinished = unfinished_files(last)
    if last.failed or unfinished:
        terminal.warn(
            f"The store is pushed, but some files are not in it: {len(last.failed):,} refused, "
            f"{len(unfinished):,} unfinished. Ingest those and push again, or keep a copy."
        )
        raise typer.Exit(1)


def report_lines(report: "IngestReport", *, dry_run: bool = False) -> Iterator[str]:
    """Yield the totals of an ingest, and then its notices, with similar ones grouped."""
    yield (
        f"{'Would add' if dry_run else 'Added'} {counted(len(report.added), 'State')}, "
        f"{counted(report.turns, 'turn')} and {counted(len(report.named), 'name')}; "
        f"{len(report.skipped):,} skipped, {len(report.failed):,} refused."
    )
    for model in report.new_models:
        yield f"  new model {model}"
    for each in report.placed[:_FILES_SHOWN]:
        yield (
            f"  {each.path}: {counted(each.states, 'State')} of {each.model} at "
            f"layer{'s' * (len(each.layers) > 1)} {format_ranges(each.layers)}, site {each.site}, "
            f"policy {each.policy}"
        )
    if len(report.placed) > _FILES_SHOWN:
        yield f"  and {len(report.placed) - _FILES_SHOWN:,} more like that; --json lists all."
    for group in (warned := _group_alike(report.warnings))[:_FILES_SHOWN]:
        more = f" (and {len(group) - 1:,} more like it)" if len(group) > 1 else ""
        yield f"  WARNING {group[0].path}{more}: {group[0].reason}"
    if unshown := sum(map(len, warned[_FILES_SHOWN:])):
        yield f"  and {counted(unshown, 'more warning')}; --json lists all."
    if report.restored_edges:
        yield f"  {counted(report.restored_edges, 'cut edge')} restored"
    for group in _group_alike(report.skipped):
        more = f" (and {len(group) - 1:,} more like it)" if len(group) > 1 else ""
        yield f"  skipped {group[0].path}{more}: {group[0].reason}"
    for group in _group_alike(report.failed):
        for notice in group[:_SHOWN_IN_A_GROUP]:
            yield f"  REFUSED {notice.path}: {notice.reason}"
        if len(group) > _SHOWN_IN_A_GROUP:
            yield f"  REFUSED {len(group) - _SHOWN_IN_A_GROUP:,} more like that; --json lists all."


def _group_alike(notices: "list[Notice]") -> "list[list[Notice]]":
    groups: defaultdict[str, list[Notice]] = defaultdict(list)
    for notice in notices:
        groups[_DETAILS.sub("", notice.reason)].append(notice)
    return list(groups.values())
