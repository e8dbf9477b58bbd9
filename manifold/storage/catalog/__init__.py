"""The SQLite catalog: what is relational or changes. Its commit is when a write exists."""
