"""Push snapshots to a bucket, and pull them back. docs/reference/storage.md has the format."""
