"""Files of activations that other tools made. docs/formats.md describes them.

A codec opens a file, `plans` settles what each array means, `cutting` makes the drafts, with
their `labels`, and `files` takes them to the store.
"""

from manifold.ingest.activations.files import decode, store

__all__ = ["decode", "store"]
