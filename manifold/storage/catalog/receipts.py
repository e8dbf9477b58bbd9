"""Catalog tables for mount receipts. A receipt outlives its source and its children."""

from collections.abc import Iterable
from typing import NamedTuple

from manifold.schemas import names
from manifold.schemas.mounts import Receipt
from manifold.storage.catalog.database import EACH, Database, each

_NO_LIMIT = -1
_ADAPTER = "json_extract(document, '$.adapter')"


class MountedRequest(NamedTuple):
    """A request that ran under a mount of `source`."""

    request: str
    source: str
    verified: bool


class Receipts:
    """Stored receipts, without their `children`.

    A query with a `limit` returns the newest that many, oldest first.
    """

    def __init__(self, db: Database) -> None:
        self._db = db

    def put(self, receipt: Receipt) -> None:
        key = self._db.value(
            "INSERT INTO receipts (id, source, verified, document) VALUES (?, ?, ?, ?) "
            "RETURNING key",
            *(receipt.id, receipt.source, receipt.verified, receipt.model_dump_json()),
        )
        self._db.run_many(
            "INSERT INTO receipt_requests VALUES (?, ?)",
            [(request, key) for request in receipt.request_ids],
        )

    def rename_request(self, old: str, new: str) -> None:
        """Replace a request id in every receipt that lists it."""
        for receipt in self.by_source_or_requests(None, [old], _NO_LIMIT):
            requests = [new if request == old else request for request in receipt.request_ids]
            document = receipt.model_copy(update={"request_ids": requests}).model_dump_json()
            self._db.run("UPDATE receipts SET document = ? WHERE id = ?", document, receipt.id)
        sql = "UPDATE OR REPLACE receipt_requests SET request = ? WHERE request = ?"
        self._db.run(sql, new, old)

    def by_id(self, receipt_id: str) -> Receipt | None:
        return next(iter(self._newest("id = ?", 1, receipt_id)), None)

    def by_prefix(self, prefix: str, limit: int) -> list[Receipt]:
        return self._newest("id >= ? AND id < ?", limit, prefix, f"{prefix}g")

    def all(self, limit: int) -> list[Receipt]:
        return self._newest("1", limit)

    def by_source_or_requests(
        self, source: str | None, requests: Iterable[str], limit: int
    ) -> list[Receipt]:
        """Return the receipts that mounted `source`, or that one of these requests ran under."""
        of_requests = f"key IN (SELECT receipt FROM receipt_requests WHERE request IN {EACH})"
        return self._newest(f"source = ? OR {of_requests}", limit, source, each(requests))

    def of_adapter(self, ref: str, limit: int) -> list[Receipt]:
        """Return an adapter's receipts, by its name or 8 or more digits of its id.

        The adapter itself may have been removed.
        """
        known = self._db.all(f"SELECT DISTINCT source, {_ADAPTER} FROM receipts")
        key = names.name_key(ref)
        ids = [
            source
            for source, name in known
            if name and (key == names.name_key(name) or (len(key) >= 8 and source.startswith(key)))
        ]
        return self._newest(f"source IN {EACH}", limit, each(ids))

    def for_request(self, request_id: str | None) -> list[Receipt]:
        """Return the receipts that a State's request ran under."""
        return (
            self.by_source_or_requests(None, names.request_id_forms(request_id), _NO_LIMIT)
            if request_id
            else []
        )

    def mounted_requests(self, requests: Iterable[str]) -> list[MountedRequest]:
        """Return the mounts that these requests ran under.

        A verified adapter is left out, because it is part of the model and not a parent.
        """
        rows = self._db.all(
            "SELECT request, source, verified FROM receipt_requests "
            f"CROSS JOIN receipts ON key = receipt WHERE request IN {EACH} "
            f"AND NOT (verified AND {_ADAPTER} NOT NULL)",
            each(requests),
        )
        return [MountedRequest(*row) for row in rows]

    def _newest(self, where: str, limit: int, *parameters: object) -> list[Receipt]:
        sql = f"SELECT document FROM receipts WHERE {where} ORDER BY key DESC LIMIT ?"
        documents = self._db.column(sql, *parameters, limit)
        return [Receipt.model_validate_json(document) for document in reversed(documents)]
