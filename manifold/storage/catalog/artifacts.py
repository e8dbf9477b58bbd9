"""The catalog table for the lab's maps, adapters and studies."""

import time
from typing import Literal, NamedTuple

from manifold import limits, validation
from manifold.errors import Conflict, Damaged, NotFound, TooLarge
from manifold.schemas import hashing, names
from manifold.schemas.states import short_label
from manifold.storage.catalog.database import Database

ArtifactKind = Literal["map", "adapter", "study"]

_SELECT = "SELECT kind, id, name, made_at, record FROM artifacts"


class Artifact(NamedTuple):
    """A stored artifact without its content. `record` is JSON."""

    kind: ArtifactKind
    id: str
    name: str | None
    made_at: float
    record: str

    def __str__(self) -> str:
        return f"{self.kind} {short_label(self.id, self.name)}"


class Artifacts:
    """Artifacts by kind and id. Each has a JSON record, binary content and an optional name."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def all(self, kind: ArtifactKind) -> list[Artifact]:
        """Return the artifacts of a kind, oldest first."""
        return [Artifact(*r) for r in self._db.all(f"{_SELECT} WHERE kind = ? ORDER BY key", kind)]

    def find(self, kind: ArtifactKind, ref: str) -> Artifact:
        """Find one by name, or by 8 or more digits of its id. Raises NotFound or Conflict."""
        text, known = names.name_key(validation.label(ref, f"The {kind}")), self.all(kind)
        found = [
            each
            for each in known
            if text == names.name_key(each.name or each.id)
            or (len(text) >= 8 and each.id.startswith(text))
        ]
        if not found:
            others = [each.name or each.id[:8] for each in known]
            hint = (
                f"It has {validation.quoted(', '.join(others))}." if others else "It has none yet."
            )
            raise NotFound(
                f"The store has no {kind} called {validation.quoted(ref)}. {hint}", others
            )
        if len(found) > 1:
            raise Conflict("Several ids begin so. Give more digits.", [each.id for each in found])
        return found[0]

    def valid_name(self, kind: ArtifactKind, name: str | None, id: str | None = None) -> str | None:
        """Validate a name and return it. Raises Conflict if an artifact other than `id` has it.

        Call it before long work, so that a bad name fails early.
        """
        if name is None:
            return None
        name = names.valid_name(name)
        sql = f"{_SELECT} WHERE kind = ? AND name_key = ? AND id IS NOT ?"
        for row in self._db.all(sql, kind, names.name_key(name), id):
            owner = Artifact(*row)
            raise Conflict(f"The {owner} has that name. Choose another, or remove it.", [owner.id])
        return name

    def put(
        self, kind: ArtifactKind, id: str, name: str | None, record: str, content: bytes = b""
    ) -> Artifact:
        """Store an artifact. An existing id keeps its record, and takes the name if it has none."""
        if len(content) > limits.ARTIFACT_BYTES:
            raise TooLarge(
                f"That {kind} takes {len(content):,} bytes, and the limit is "
                f"{limits.ARTIFACT_BYTES:,}."
            )
        name = self.valid_name(kind, name, id)
        sql = f"{_SELECT} WHERE kind = ? AND id = ? AND name_key != ?"
        for row in self._db.all(sql, kind, id, name and names.name_key(name)):
            raise Conflict(
                f"That was made before, as the {Artifact(*row)}. Leave the name out, or remove "
                f"that {kind} first.",
                [id],
            )
        self._db.run(
            "INSERT INTO artifacts VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (kind, id) "
            "DO UPDATE SET name = coalesce(name, excluded.name), "
            "name_key = coalesce(name_key, excluded.name_key)",
            *(kind, id, name, name and names.name_key(name), time.time(), record),
            *(hashing.content_hash(content), content),
        )
        return Artifact(*self._db.all(f"{_SELECT} WHERE kind = ? AND id = ?", kind, id)[0])

    def content(self, artifact: Artifact) -> bytes:
        """Read an artifact's bytes. Raises Damaged if they do not match their hash."""
        sql = "SELECT hash, CAST(content AS BLOB) FROM artifacts WHERE kind = ? AND id = ?"
        for digest, content in self._db.all(sql, artifact.kind, artifact.id):
            if hashing.content_hash(content) != digest:
                raise Damaged(
                    f"The {artifact} does not match its hash. Run `manifold verify --repair`, or "
                    "remove it and make it again."
                )
            return bytes(content)
        raise NotFound(f"The {artifact} has just been removed.")

    def remove(self, artifact: Artifact) -> None:
        self._db.run("DELETE FROM artifacts WHERE kind = ? AND id = ?", artifact.kind, artifact.id)
