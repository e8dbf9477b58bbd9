"""Decide which of a store's models a source's model is, and never by guess."""

import shlex

from manifold.errors import Conflict, Incompatible
from manifold.schemas.states import Model
from manifold.storage import Storage
from manifold.storage.catalog.models import ModelRow


def resolve(storage: Storage, theirs: Model, as_model: str | None) -> ModelRow:
    """Return the model that a source's is here, creating it if it is new. Call it inside a write.

    The two are one if they share a name or an alias, or if the user says so with `as_model`.

    Raises:
        Conflict, Incompatible: That is in doubt, or they differ in width, blocks or architecture.
    """
    models = storage.models
    spellings = [as_model] if as_model else [theirs.name, *theirs.aliases]
    cure = f"merge with --as-model {shlex.quote(f'{theirs.name}=NAME')}"
    try:
        found = {row.key: row for row in map(models.find, spellings) if row}
    except Conflict as doubt:
        raise Conflict(f"Its States did not come. {doubt}, or {cure}.") from None
    if len(found) > 1:
        known = " and ".join(row.name for row in found.values())
        raise Conflict(
            f"Its names mean {known} here, so its States did not come. To choose, {cure}."
        )
    ours = next(iter(found.values()), None) or models.get_or_create(spellings[0], theirs.width)
    for what in ("width", "blocks", "architecture"):
        here, there = getattr(ours, what), getattr(theirs, what)
        if None not in (here, there) and here != there:
            raise Incompatible(
                f"Its {what} is {there} in the source, and that of {ours.name} here is {here}, so "
                f"its States did not come. To keep it as another model, {cure}."
            )
    if (ours.blocks, ours.architecture) != (theirs.blocks, theirs.architecture):
        models.declare(ours.name, ours.width, theirs.blocks, theirs.architecture)
    for alias in set(spellings).difference(models.all_names(ours.name)):
        models.alias(alias, ours.name)
    return models.by_key(ours.key)
