"""The catalog's table of token chunks, which turns share. `token_trees` explains their form."""

from collections.abc import Iterable

from manifold.errors import Damaged
from manifold.schemas import hashing
from manifold.storage import token_trees
from manifold.storage.catalog.database import EACH, Database, each


class TokenChunks:
    """Token sequences as U24, each given by the key of its tree's root."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def put(self, tokens: bytes) -> int:
        """Store what is new in a sequence, and return its root."""
        return token_trees.build(tokens, self._write)

    def read(self, root: int, count: int) -> bytes:
        """Return a sequence of `count` tokens. Call it inside a read."""
        tokens = self.read_end(root, count + 1)
        if len(tokens) != count * token_trees.TOKEN_BYTES:
            raise _damaged()
        return tokens

    def read_end(self, root: int, count: int) -> bytes:
        """Return the last `count` tokens of a sequence, or all if it has fewer."""
        chunks = self._checked([root])
        for _ in range(token_trees.level(chunks[0])):
            keys = [key for chunk in chunks for key in token_trees.children(chunk)]
            chunks = self._checked(keys[-count:])  # Each leads to a token at least.
        return b"".join(map(token_trees.tokens, chunks))[-count * token_trees.TOKEN_BYTES :]

    def branches(self) -> dict[int, list[int]]:
        """Return the children of every chunk that a turn reaches and that has any."""
        found: dict[int, list[int]] = {}
        keys = self._roots()
        while keys:
            chunks = dict(zip(keys, self._checked(keys), strict=True))
            found |= {k: token_trees.children(c) for k, c in chunks.items() if token_trees.level(c)}
            upper = (key for key, chunk in chunks.items() if token_trees.level(chunk) > 1)
            keys = list({child for key in upper for child in found[key] if child not in found})
        return found

    def delete_unused(self) -> None:
        """Delete the chunks that no turn reaches."""
        used = set(self._roots()).union(*self.branches().values())
        self._db.run(f"DELETE FROM token_chunks WHERE key NOT IN {EACH}", each(used))

    def _roots(self) -> list[int]:
        return self._db.column("SELECT DISTINCT token_root FROM turns WHERE token_root NOT NULL")

    def _write(self, chunks: list[bytes]) -> list[int]:
        digests = {chunk: hashing.checksum(chunk) for chunk in chunks}
        sql = f"SELECT content, key FROM token_chunks WHERE digest IN {EACH}"
        keys: dict[bytes, int] = dict(self._db.all(sql, each(digests.values())))
        for chunk, digest in digests.items():
            if chunk not in keys:
                sql = "INSERT INTO token_chunks (digest, content) VALUES (?, ?) RETURNING key"
                keys[chunk] = self._db.value(sql, digest, chunk)
        return [keys[chunk] for chunk in chunks]

    def _checked(self, keys: Iterable[int]) -> list[bytes]:
        """Return these chunks in order. Raises Damaged if one is missing or has changed."""
        rows = self._db.all(
            "SELECT digest, CAST(content AS BLOB) FROM json_each(?) j "
            "LEFT JOIN token_chunks c ON c.key = j.value ORDER BY j.key",
            each(keys),
        )
        if any(not chunk or hashing.checksum(chunk) != digest for digest, chunk in rows):
            raise _damaged()
        return [chunk for _, chunk in rows]


def _damaged() -> Damaged:
    return Damaged(
        "Some of a turn's tokens are missing from the catalog or no longer match their checksum. "
        "Run `manifold verify --repair`."
    )
