"""Push snapshots of a store to a bucket, and pull them back. docs/backup.md has the format."""
