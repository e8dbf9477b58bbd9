"""`manifold model`: list, declare, alias, rename and remove models."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

import manifold
from manifold.cli.session import Session, command
from manifold.validation import counted, escape, format_ranges

if TYPE_CHECKING:
    from manifold.schemas.states import Model

app = typer.Typer(help="List, declare, alias, rename and remove models.", no_args_is_help=True)

ModelArgument = Annotated[str, typer.Argument(help="The model's name, or an alias of it.")]


@command(app)
def ls(session: Session) -> None:
    """List models, with their States per layer."""
    from manifold.schemas.responses import ModelList

    models = session.open().models()
    lines = [line for model in models for line in _model_lines(model)]
    session.show(ModelList(models=models), lines or ["No models yet."])


@command(app)
def declare(
    session: Session,
    model: ModelArgument,
    width: Annotated[int, typer.Option(help="The residual stream's width.")],
    blocks: Annotated[int | None, typer.Option(help="How many decoder blocks.")] = None,
    architecture: Annotated[str | None, typer.Option(help="Such as gemma4.")] = None,
) -> None:
    """Fix a model's width ahead, or record its blocks and architecture."""
    declared = session.open(create=True).declare_model(model, width, blocks, architecture)
    session.show(declared, _model_lines(declared))


@command(app)
def alias(
    session: Session,
    alias: Annotated[str, typer.Argument(help="A path on another host, or another name.")],
    model: ModelArgument,
) -> None:
    """Say that ALIAS means MODEL. No id changes."""
    changed = session.open().alias_model(alias, model)
    session.show(changed, _model_lines(changed))


@command(app)
def rename(
    session: Session,
    model: ModelArgument,
    name: Annotated[str, typer.Argument(help="The new name.")],
) -> None:
    """Rename a model. The old name stays as an alias."""
    changed = session.open().rename_model(model, name)
    session.show(changed, _model_lines(changed))


@command(app)
def rm(
    session: Session,
    model: ModelArgument,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Remove a model and every State of it."""
    from manifold import operations

    store = session.open()
    target = store.backend.call(operations.get_model, model)
    if target.states and not yes:
        loss = f"This removes {target.name} and its {counted(target.states, 'State')}."
        if not sys.stdin.isatty():
            raise manifold.Conflict(f"{loss} Add --yes to go ahead.")
        typer.confirm(escape(f"{loss} Go ahead?"), abort=True, err=True)
    removed = store.remove_model(model)
    session.show(removed, [f"Removed {removed.name} and {counted(removed.states, 'State')}."])


def _model_lines(model: "Model") -> Iterator[str]:
    facts = [
        f"{model.width} wide",
        model.blocks and counted(model.blocks, "block"),
        model.architecture,
        counted(model.states, "State"),
    ]
    yield f"{model.name}: {', '.join(str(fact) for fact in facts if fact)}"
    for alias in model.aliases:
        yield f"  also {alias}"
    layers_by_count: dict[tuple[str, int], list[int]] = {}
    for count in model.layers:
        layers_by_count.setdefault((count.site, count.states), []).append(count.layer)
    for (site, states), layers in layers_by_count.items():
        where = format_ranges(layers) + ("" if site == "residual" else f" ({site})")
        yield f"  layers {where}: {states:,} each" if layers[1:] else f"  layer {where}: {states:,}"
