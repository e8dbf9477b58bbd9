"""Receipts. Each keeps its verdict, and outlives its source and its children."""

from collections.abc import Iterable
from typing import NamedTuple

from manifold.schemas import names
from manifold.schemas.mounts import Receipt
from manifold.storage.catalog.database import EACH, Database, each

_ALL = -1  # As a LIMIT.
_ADAPTER = "json_extract(document, '$.adapter')"


class MountedRequest(NamedTuple):
    request: str
    source: str
    verified: bool


class Receipts:
    """The receipts that come from here have no children filled in."""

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
        for receipt in self.by_source_or_requests(None, [old], _ALL):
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
        """Those that mounted this State, or that one of these requests ran under."""
        under = f"key IN (SELECT receipt FROM receipt_requests WHERE request IN {EACH})"
        return self._newest(f"source = ? OR {under}", limit, source, each(requests))

    def of_adapter(self, ref: str, limit: int) -> list[Receipt]:
        """By its name or 8 or more digits of its id, also after it was removed."""
        known = self._db.all(f"SELECT DISTINCT source, {_ADAPTER} FROM receipts")
        key = names.name_key(ref)
        ids = [
            source
            for source, name in known
            if name and (key == names.name_key(name) or (len(key) >= 8 and source.startswith(key)))
        ]
        return self._newest(f"source IN {EACH}", limit, each(ids))

    def for_request(self, request_id: str | None) -> list[Receipt]:
        """Those that a State's request ran under."""
        return (
            self.by_source_or_requests(None, names.request_id_forms(request_id), _ALL)
            if request_id
            else []
        )

    def mounted_requests(self, requests: Iterable[str]) -> list[MountedRequest]:
        """A verified adapter is none of them: it is part of the model, and no parent."""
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
