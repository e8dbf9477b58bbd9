"""The SQLite catalog, with a module for each group of tables.

It holds whatever is relational or mutable, and its commit is the moment at which a write exists.
Methods that change it must be called inside `Storage.write()`.

Names and lineage are here, and not in Lance, because a Lance commit covers only one table.

Every row has a checksum, and code that goes through `Database` need do nothing for that. But:

- Give a new table a primary key or a unique one, and let `OR REPLACE` conflict on no other, or the
  row that it replaces leaves its checksum behind.
- Write `FROM main.states` only where a query counts rows, or picks them for a later query to read,
  since it goes unchecked.
- Add a row of a new table to `full_store` in tests/health/flips.py. A test changes every column of
  every table, and fails on an empty one.
"""
