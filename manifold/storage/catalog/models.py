"""Catalog tables for models, their aliases and their spaces. Models are never merged by guess."""

import difflib
import re
import shlex
from collections.abc import Collection
from typing import NamedTuple

from manifold import limits, validation
from manifold.errors import Conflict, Incompatible, NotFound
from manifold.schemas import hashing, names
from manifold.schemas.literals import MEMORY_TIER
from manifold.schemas.states import LayerCount, Model, Space
from manifold.storage.catalog.database import EACH, Database, each
from manifold.storage.catalog.experiments import MARKED


class ModelRow(NamedTuple):
    """A model. `table_version` is the Lance version known to hold exactly its States."""

    key: int
    name: str
    width: int
    blocks: int | None
    architecture: str | None
    table_name: str
    table_version: int

    def require_fit(self, width: int, layer: int | None = None) -> None:
        """Raise Incompatible unless a tensor of this width and layer can belong to the model."""
        if width != self.width:
            raise Incompatible(
                f"The tensor is {width} wide, but {self.name} is {self.width} wide. If it is from "
                "another model, ingest just that file with --as-model. If the model got the wrong "
                "width from its first file, remove it and declare it (`manifold model`)."
            )
        if layer is not None and self.blocks is not None and layer >= self.blocks:
            raise Incompatible(
                f"{self.name} has {self.blocks} blocks, so it has no layer {layer}. Layers count "
                "from 0; check the number, or correct it with `manifold model declare`."
            )


class SpaceRow(NamedTuple):
    """A space's key and counters, which tell a search cache in one read whether it is current."""

    key: int
    size: int
    last_seq: int
    removals: int
    renames: int

    @property
    def edits(self) -> int:
        """A number that rises when a State of the space is edited or removed."""
        return self.removals + self.renames


class Models:
    """The store's models, and the spaces (model, layer, site) that their States are in."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def find(self, model: str) -> ModelRow | None:
        """Return the model that a name or path means, or None if it would be a new one.

        Raises Conflict for a path that shares its short name with another known path.
        """
        if row := self._by_name_or_alias(model):
            return row
        short = names.short_model_name(model)
        row = self._by_name_or_alias(short) if short != model else None
        if row is None:
            return None
        for path in self._aliases(row.key):
            if names.is_host_path(path) and names.short_model_name(path) == short:
                raise Conflict(
                    f"The path {model!r} has the same short name as {path!r}, but may be another "
                    "model. If it is another, declare that model and alias the path to it. If it "
                    "is the same, "
                    f"run `manifold model alias {shlex.quote(model)} {shlex.quote(row.name)}`"
                )
        return row

    def get(self, model: str) -> ModelRow:
        """Like `find`, but raise NotFound, with similar names, if there is no such model."""
        if row := self.find(names.model_string(model)):
            return row
        known = self._db.column("SELECT name FROM models ORDER BY name")
        close = difflib.get_close_matches(model, known, n=5, cutoff=0)
        hint = f"The store has: {', '.join(close)}." if close else "The store has no models yet."
        raise NotFound(f"There is no model {validation.quoted(model)}. {hint}", close)

    def canonical_name(self, model: str) -> str:
        """Return the name that a model string has in this store, or would get."""
        row = self._by_name_or_alias(model) or self._by_name_or_alias(names.short_model_name(model))
        return row.name if row else names.short_model_name(model)

    def all_names(self, model: str) -> list[str]:
        """Return the name and aliases of the model that a string means, if there is one."""
        row = self._by_name_or_alias(self.canonical_name(model))
        return [row.name, *self._aliases(row.key)] if row else []

    def get_or_create(self, model: str, width: int, layer: int | None = None) -> ModelRow:
        """Return the model for a tensor of this width and layer, creating it if it is new.

        The string is remembered as an alias. Raises Incompatible if the tensor does not fit.
        """
        row = self.find(model) or self._create(names.short_model_name(model), width)
        row.require_fit(width, layer)
        if model != row.name:
            self._db.run("INSERT OR IGNORE INTO model_aliases VALUES (?, ?)", model, row.key)
        return row

    def declare(
        self, model: str, width: int, blocks: int | None, architecture: str | None
    ) -> Model:
        """Create a model ahead of its States, or add to what is known of one."""
        width = validation.whole_number(width, "The width", 1, limits.WIDTH)
        row = self.get_or_create(names.model_string(model), self._correct_width(model, width))
        if blocks is not None:
            blocks = validation.whole_number(blocks, "The block count", 1, limits.LAYER)
            deepest = self._db.value(
                "SELECT max(layer) FROM spaces WHERE model = ? AND size > 0", row.key
            )
            if deepest is not None and deepest >= blocks:
                raise Incompatible(
                    f"{row.name} has States at layer {deepest}, so it has more than {blocks} "
                    "blocks. Layers count from 0; check the block count."
                )
            self._db.run("UPDATE models SET blocks = ? WHERE key = ?", blocks, row.key)
        if architecture is not None:
            validation.label(architecture, "The architecture")
            self._db.run("UPDATE models SET architecture = ? WHERE key = ?", architecture, row.key)
        return self.describe(self.by_key(row.key))

    def alias(self, alias: str, model: str) -> Model:
        """Make `alias` mean this model, even if it was an alias of another."""
        row, alias = self.get(model), names.model_string(alias)
        self._db.run("DELETE FROM model_aliases WHERE alias = ?", alias)  # It may be repointed.
        self._require_free(alias, row)
        if alias != row.name:
            self._db.run("INSERT OR IGNORE INTO model_aliases VALUES (?, ?)", alias, row.key)
        return self.describe(self.by_key(row.key))

    def rename(self, model: str, name: str) -> Model:
        """Rename a model. The old name stays as an alias, so that the same files still find it."""
        row, name = self.get(model), names.short_model_name(names.model_string(name))
        self._require_free(name, row)
        self._db.run("INSERT OR IGNORE INTO model_aliases VALUES (?, ?)", row.name, row.key)
        self._db.run("DELETE FROM model_aliases WHERE alias = ?", name)
        self._db.run("UPDATE models SET name = ? WHERE key = ?", name, row.key)
        return self.describe(self.by_key(row.key))

    def delete(self, row: ModelRow) -> None:
        self._db.run("DELETE FROM model_aliases WHERE model = ?", row.key)
        self._db.run(f"DELETE FROM derived_edits WHERE space IN {EACH}", each(self.space_keys(row)))
        self._db.run("DELETE FROM spaces WHERE model = ?", row.key)
        self._db.run("DELETE FROM models WHERE key = ?", row.key)

    def describe(self, row: ModelRow) -> Model:
        """Build the public record of a model, with its State count at each layer."""
        layers = [
            LayerCount(layer=layer, site=site, states=size)
            for layer, site, size in self._db.all(
                "SELECT layer, site, size FROM spaces WHERE model = ? AND size > 0 "
                "ORDER BY layer, site DESC",
                row.key,
            )
        ]
        return Model(
            name=row.name,
            width=row.width,
            blocks=row.blocks,
            architecture=row.architecture,
            aliases=self._aliases(row.key),
            table=row.table_name,
            states=sum(layer.states for layer in layers),
            layers=layers,
        )

    def all(self) -> list[ModelRow]:
        return [ModelRow(*row) for row in self._db.all("SELECT * FROM models ORDER BY name")]

    def by_key(self, key: int) -> ModelRow:
        return ModelRow(*self._db.all("SELECT * FROM models WHERE key = ?", key)[0])

    def set_table_version(self, key: int, version: int) -> None:
        self._db.run("UPDATE models SET table_version = ? WHERE key = ?", version, key)

    def space(self, model: ModelRow, layer: int, site: str) -> SpaceRow | None:
        rows = self._db.all(
            "SELECT key, size, last_seq, removals, renames FROM spaces "
            "WHERE model = ? AND layer = ? AND site = ?",
            model.key,
            layer,
            site,
        )
        return SpaceRow(*rows[0]) if rows else None

    def space_rows(self, keys: Collection[int] | None) -> list[SpaceRow]:
        """Return the spaces with these keys, or for None all of them."""
        sql = f"SELECT {', '.join(SpaceRow._fields)} FROM spaces"
        rows = (
            self._db.all(sql)
            if keys is None
            else self._db.all(f"{sql} WHERE key IN {EACH}", each(keys))
        )
        return [SpaceRow(*row) for row in rows]

    def large_spaces(self, rows: int, values: int) -> list[tuple[ModelRow, int]]:
        """Return the model and the key of each space with at least so many rows, or values."""
        found = self._db.all(
            "SELECT model, p.key FROM main.spaces p JOIN main.models m ON m.key = model "
            "WHERE size >= ? OR size * width >= ?",
            *(rows, values),
        )
        return [(self.by_key(model), key) for model, key in found]

    def space_keys(self, model: ModelRow) -> list[int]:
        return self._db.column("SELECT key FROM spaces WHERE model = ?", model.key)

    def space_keys_at(self, model: int | None, layer: int | None, site: str | None) -> list[int]:
        """Return the keys of the spaces that match. None matches any model, layer or site."""
        tests = " AND ".join(f"{c} = coalesce(?, {c})" for c in ("model", "layer", "site"))
        return self._db.column(f"SELECT key FROM spaces WHERE {tests}", model, layer, site)

    def occupied_spaces(self) -> list[Space]:
        rows = self._db.all(
            "SELECT name, layer, site FROM spaces JOIN models ON models.key = spaces.model "
            "WHERE size > 0 ORDER BY name, layer, site DESC"
        )
        return [Space(*row) for row in rows]

    def default_spaces(self, spaces: Collection[Space]) -> list[Space]:
        """Drop the spaces that hold only memory traces and experiments' States, unless all do.

        A caller who leaves the layer out means the States that were asked for.
        """
        sql = (
            "SELECT 1 FROM models m CROSS JOIN spaces p ON p.model = m.key "
            "CROSS JOIN main.states s ON s.space = p.key "
            "WHERE m.name = ? AND p.layer = ? AND p.site = ? AND s.tier IS NOT ? "
            f"AND s.id NOT IN {MARKED} LIMIT 1"
        )
        kept = [
            space
            for space in spaces
            if len(spaces) > 1 and self._db.value(sql, *space, MEMORY_TIER)
        ]
        return kept or list(spaces)

    def default_models(self) -> list[str]:
        """Return the models that have States, without those that only experiments ran."""
        names = sorted({space.model for space in self.occupied_spaces()})
        sql = (
            "SELECT 1 FROM models m CROSS JOIN spaces p ON p.model = m.key CROSS JOIN "
            f"main.states s ON s.space = p.key WHERE m.name = ? AND s.id NOT IN {MARKED} LIMIT 1"
        )
        return [name for name in names if len(names) > 1 and self._db.value(sql, name)] or names

    def ensure_space(self, model: ModelRow, layer: int, site: str) -> int:
        """Return a space's key, creating the space if it is new."""
        if row := self.space(model, layer, site):
            return row.key
        self._db.run(
            "INSERT INTO spaces (model, layer, site) VALUES (?, ?, ?)", model.key, layer, site
        )
        return self.ensure_space(model, layer, site)

    def _by_name_or_alias(self, model: str) -> ModelRow | None:
        rows = self._db.all(
            "SELECT * FROM models "
            "WHERE name = ? OR key = (SELECT model FROM model_aliases WHERE alias = ?)",
            model,
            model,
        )
        return ModelRow(*rows[0]) if rows else None

    def _aliases(self, key: int) -> list[str]:
        return self._db.column("SELECT alias FROM model_aliases WHERE model = ? ORDER BY 1", key)

    def _correct_width(self, model: str, width: int) -> int:
        """Change a declared model's width, which is allowed until its first State arrives."""
        row = self.find(names.model_string(model))
        if row is not None and row.width != width:
            if self.space_keys(row):
                raise Incompatible(
                    f"{row.name} has held States that are {row.width} wide, not {width}. To start "
                    f"it afresh, run `manifold model rm {shlex.quote(row.name)}` first."
                )
            sql = "UPDATE models SET width = ?, table_name = ? WHERE key = ?"
            self._db.run(sql, width, _table_name(row.name, width), row.key)
        return width

    def _require_free(self, text: str, row: ModelRow) -> None:
        other = self._by_name_or_alias(text)
        if other is not None and other.key != row.key:
            raise Conflict(
                f"{text!r} already means the model {other.name}, and models are never merged. "
                "Choose another name, or remove that model first."
            )

    def _create(self, name: str, width: int) -> ModelRow:
        sql = "INSERT INTO models (name, width, table_name) VALUES (?, ?, ?)"
        self._db.run(sql, name, width, _table_name(name, width))
        return self.get(name)


def _table_name(model: str, width: int) -> str:
    """Name a table by slug and hash: LanceDB allows few characters, and a disk may ignore case."""
    slug = re.sub(r"[^a-z0-9]+", "-", model.lower()).strip("-")[:80] or "model"
    return f"{slug}-{hashing.content_hash(f'{width} {model}'.encode())[:12]}"
