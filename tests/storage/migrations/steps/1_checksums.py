"""A step in Python: a column that Python fills in, new tables, and a table that is rebuilt."""

import zlib


def migrate(migration):
    db = migration.db
    db.run_script(
        """
        ALTER TABLE receipts ADD COLUMN crc INTEGER;
        CREATE TABLE stickers (state TEXT PRIMARY KEY, sticker TEXT NOT NULL);
        CREATE TABLE derived_sizes (state TEXT PRIMARY KEY, bytes INTEGER NOT NULL);
        """
    )
    receipts = db.all("SELECT key, document FROM receipts")
    db.run_many(
        "UPDATE receipts SET crc = ? WHERE key = ?",
        [(zlib.crc32(document.encode()), key) for key, document in receipts],
    )
    tensors = migration.tensors(db.column("SELECT id FROM states"))
    db.run_many("INSERT INTO derived_sizes VALUES (?, ?)", [(i, t.nbytes) for i, t in tensors])

    # SQLite's way to change a column's constraints.
    table, *indexes = db.column(
        "SELECT sql FROM sqlite_master WHERE tbl_name = 'states' AND sql NOT NULL "
        "ORDER BY type != 'table'"
    )
    db.run(f"CREATE TABLE new_states ({table.partition('(')[2]}")
    db.run_script(
        """
        INSERT INTO new_states SELECT * FROM states;
        DROP TABLE states;
        ALTER TABLE new_states RENAME TO states;
        """
    )
    for index in indexes:
        db.run(index)
