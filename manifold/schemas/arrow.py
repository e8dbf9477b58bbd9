"""The Arrow record of a State, as plain LanceDB sees it."""

import pyarrow as pa


def state_schema(width: int) -> pa.Schema:
    """What never changes about a State. Names and lineage do change, and live in the catalog."""
    return pa.schema(
        [
            pa.field("id", pa.string(), nullable=False),
            pa.field("seq", pa.int64(), nullable=False),
            pa.field("model", pa.string(), nullable=False),
            pa.field("layer", pa.int32(), nullable=False),
            pa.field("site", pa.string(), nullable=False),
            pa.field("policy", pa.string(), nullable=False),
            pa.field("dtype", pa.string(), nullable=False),
            pa.field("rows", pa.int32(), nullable=False),
            pa.field("origin", pa.string(), nullable=False),
            pa.field("request_id", pa.string()),
            pa.field("session", pa.string()),
            pa.field("created_at", pa.float64(), nullable=False),
            pa.field("tier", pa.string()),
            pa.field("hash", pa.string(), nullable=False),
            # float32 holds BF16 and F16 exactly, and unlike them LanceDB can search it safely.
            pa.field("vector", pa.list_(pa.float32(), width), nullable=False),
        ]
    )
