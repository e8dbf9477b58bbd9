"""An ingest whose reading, decoding and writing of tensors is spread over a Ray cluster."""

from manifold.ingest.cluster.driver import ingest

__all__ = ["ingest"]
