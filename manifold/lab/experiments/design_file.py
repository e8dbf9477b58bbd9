"""Parse and validate an experiment's TOML file."""

import difflib
import itertools
import math
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from manifold import limits, validation
from manifold.codecs import text
from manifold.errors import InvalidInput, TooLarge
from manifold.ingest import sources
from manifold.lab.experiments.records import Design, ExperimentItem, Setting
from manifold.schemas.base import validated
from manifold.schemas.mounts import DEFAULT_ALPHA

M = TypeVar("M", bound=BaseModel)


def read(path: Path) -> Design:
    """Read an experiment's file. An error's message starts with the path."""
    try:
        return parse(sources.read_bytes(path), path)
    except InvalidInput as error:
        raise type(error)(f"{path}: {error}") from None


def parse(data: bytes, path: Path) -> Design:
    """Parse a file's bytes. Its `path` gives the default title, and the folder of its items."""
    try:
        document = tomllib.loads(text.decode(data))
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"It is not valid TOML ({error}). Mend it.") from None
    _reject_unknown_keys(document, {*Design.model_fields, "defaults", "sweep"} - {"settings"})
    defaults = next(iter(_as_tables(document.pop("defaults", {}), "defaults")), {})
    items = [
        _validate(ExperimentItem, {"id": str(number), **defaults, **fields}, f"Item {number}")
        for number, fields in enumerate(_item_tables(document.pop("items", None), path.parent), 1)
    ]
    settings = {str(each): each for table in _pop_sweeps(document) for each in _expand_sweep(table)}
    document = {"title": path.stem, **document, "items": items, "settings": list(settings.values())}
    design = validated(Design, **document)
    check_design(design)
    return design


def normalize_text(words: str) -> str:
    """Fold case and spacing, which do not make a text a different one."""
    return " ".join(words.casefold().split())


def _pop_sweeps(document: dict[str, Any]) -> list[dict[str, Any]]:
    if tables := _as_tables(document.pop("sweep", []), "sweep"):
        return tables
    raise InvalidInput("It has no [[sweep]]. Add one, with at least a `layer`.")


def _item_tables(items: object, folder: Path) -> list[dict[str, Any]]:
    """Return the items, which are either in the file or in a JSON Lines file that it names."""
    if not items:
        raise InvalidInput("It has no `items`. Add [[items]] tables, or name a JSON Lines file.")
    if isinstance(items, str):
        try:
            content = text.decode(sources.read_bytes(folder / validation.label(items, "A file")))
            items = [record for _, record in text.json_records(content)]
        except InvalidInput as error:
            raise type(error)(f"In its items, {items}: {error}") from None
    if len(tables := _as_tables(items, "items")) > limits.ITEMS:
        raise TooLarge(f"It has over {limits.ITEMS:,} items. Split it.")
    return tables


def _as_tables(value: object, name: str) -> list[dict[str, Any]]:
    listed: list[Any] = value if isinstance(value, list) else [value]
    if invalid := [each for each in listed if not isinstance(each, dict)]:
        raise InvalidInput(
            f"`{name}` holds {validation.quoted(invalid[0])}. Give keys and their values."
        )
    return listed


def _expand_sweep(table: dict[str, Any]) -> Iterator[Setting]:
    """Yield every combination of a table's lists. Numbers in `positions` are one value."""
    axes = {key: value if isinstance(value, list) else [value] for key, value in table.items()}
    if any(isinstance(position, int) for position in axes.get("positions", ())):
        axes["positions"] = [axes["positions"]]
    if not 0 < math.prod(map(len, axes.values())) <= limits.SETTINGS:
        raise InvalidInput(f"A sweep has from 1 to {limits.SETTINGS:,} settings. Mend its lists.")
    for values in itertools.product(*axes.values()):
        setting = _validate(Setting, dict(zip(axes, values, strict=True)), "A sweep")
        mode = setting.mode or ("replace" if setting.positions == "prefix" else "add")
        alpha = DEFAULT_ALPHA[mode] if setting.alpha is None else setting.alpha
        choose = None if setting.keep == 1 else setting.choose or "last"
        yield setting.model_copy(update={"mode": mode, "alpha": alpha, "choose": choose})


def _validate(kind: type[M], fields: dict[str, Any], where: str) -> M:
    try:
        _reject_unknown_keys(fields, set(kind.model_fields))
        return validated(kind, **fields)
    except InvalidInput as error:
        raise type(error)(f"{where}: {error}") from None


def _reject_unknown_keys(fields: dict[str, Any], known: set[str]) -> None:
    for key in sorted(fields.keys() - known):
        close = difflib.get_close_matches(key, known, n=1)
        advice = f"Did you mean `{close[0]}`?" if close else f"Use: {', '.join(sorted(known))}."
        raise InvalidInput(f"{validation.quoted(key)} means nothing here. {advice}")


def check_design(design: Design) -> None:
    """Refuse a design whose fields are each valid, but do not fit together."""
    if not {"none", "source"} <= set(design.arms):
        raise InvalidInput("`arms` lacks `none` or `source`, which all else is compared with.")
    if design.min_tokens > design.max_tokens:
        raise InvalidInput("min_tokens is above max_tokens. Raise that.")
    if len(design.items) * len(design.settings) * (3 + design.random_seeds) > limits.TRIALS:
        raise TooLarge(f"It has over {limits.TRIALS:,} runs. Use fewer items or settings.")
    [(name, count)] = Counter(item.id for item in design.items).most_common(1)
    if count > 1:
        raise InvalidInput(f"{count} items have the id {name!r}. Give each its own.")
    first_id: dict[tuple[str, ...], str] = {}
    for item in design.items:
        content = tuple(
            normalize_text(words) for words in (item.source or str(item.state), item.prompt)
        )
        if (first := first_id.setdefault(content, item.id)) != item.id:
            raise InvalidInput(f"Item {item.id} repeats {first}, and would count twice. Drop it.")
        if (item.source is None) == (item.state is None):
            raise InvalidInput(f"Item {item.id} needs either a `source` text or a stored `state`.")
        if item.target is not None and not re.search(r"\S", item.target):
            raise InvalidInput(f"The target of item {item.id} is blank. Give some text.")
    untargeted = [item.id for item in design.items if item.target is None]
    if untargeted and (len(untargeted) < len(design.items) or design.measure in ("logprob", "hit")):
        raise InvalidInput(f"Item {untargeted[0]} has no `target` to be measured by. Add one.")
    if design.measure == "rating" and design.rubric is None:
        raise InvalidInput("A rating needs a `rubric`, which is frozen with the rest. Add one.")
    for setting in design.settings:
        is_trace = setting.policy in (None, "all") and setting.takes_a_trace
        if setting.keep < 1 and not is_trace:
            raise InvalidInput(f"`keep` needs a trace as `prefix` or `ordered`, unlike: {setting}.")
        if setting.skip_sinks and setting.policy in (None, "all"):
            raise InvalidInput("`skip_sinks` needs the policy `mean`, `first` or `last`. Give one.")
