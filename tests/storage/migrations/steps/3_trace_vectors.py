"""A step that gives every trace a new search vector, in the catalog and in the Lance tables."""

import numpy as np
import pyarrow as pa

from manifold.schemas import hashing, tensors


def migrate(migration):
    db = migration.db
    traces = migration.tensors(db.column("SELECT id FROM states WHERE rows > 1"))
    vectors = {state_id: tensors.search_vector(tensor)[0] for state_id, tensor in traces}
    db.run_many(
        "UPDATE states SET vector_checksum = ? WHERE id = ?",
        [(hashing.checksum(vector.tobytes()), state_id) for state_id, vector in vectors.items()],
    )

    def convert(batch):
        field = batch.schema.field("vector")
        width = field.type.list_size
        matrix = np.array(batch["vector"].flatten()).reshape(-1, width)
        for row, state_id in enumerate(batch["id"].to_pylist()):
            matrix[row] = vectors.get(state_id, matrix[row])
        column = pa.FixedSizeListArray.from_arrays(matrix.ravel(), width)
        return batch.set_column(batch.schema.get_field_index("vector"), field, column)

    migration.rewrite_tables(convert)
