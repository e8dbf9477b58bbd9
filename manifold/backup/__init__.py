"""Snapshots of a store in a bucket. docs/backup.md describes the format."""
