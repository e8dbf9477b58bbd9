"""The tools that Manifold's search is compared with. Each is handed unit vectors in float32."""

from collections.abc import Callable
from pathlib import Path

import faiss
import lancedb
import numpy as np
import pyarrow as pa
from lancedb.index import IvfSq

from benchmarks.measure import K, timed

Ask = Callable[[np.ndarray], np.ndarray]

_PANORAMA_LEVELS = 42
_PCA_SAMPLE = 20_000


def units(rows: np.ndarray) -> np.ndarray:
    vectors = rows.astype(np.float32)
    vectors /= np.sqrt(np.vecdot(vectors, vectors))[:, None]
    return vectors


def flat(vectors: np.ndarray) -> faiss.IndexFlatIP:
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    return index


def panorama(vectors: np.ndarray, queries: np.ndarray) -> tuple[float, Ask, np.ndarray]:
    """(seconds to build, ask, queries). Queries are rotated beforehand, which flatters it."""

    def build() -> tuple[faiss.Index, np.ndarray]:
        sample = vectors[:: max(1, len(vectors) // _PCA_SAMPLE)]
        centred = sample - sample.mean(axis=0)
        rotation = np.ascontiguousarray(np.linalg.eigh(centred.T @ centred)[1][:, ::-1])
        index = faiss.IndexFlatL2Panorama(vectors.shape[1], _PANORAMA_LEVELS)
        index.add(vectors @ rotation)
        return index, rotation

    seconds, (index, rotation) = timed(build)
    return seconds, lambda query: index.search(query[None], K)[1][0], queries @ rotation


def lance_index(vectors: np.ndarray, folder: Path) -> tuple[float, Callable[[int, int], Ask]]:
    """(seconds to index a table that is already written, an `ask` for given probes and refine)."""
    column = pa.FixedSizeListArray.from_arrays(pa.array(vectors.reshape(-1)), vectors.shape[1])
    records = pa.table({"row": np.arange(len(vectors)), "vector": column})
    table = lancedb.connect(folder).create_table("peer", records)
    config = IvfSq(distance_type="cosine", num_partitions=128)
    seconds, _ = timed(lambda: table.create_index("vector", config=config))

    def asking(probes: int, refine: int) -> Ask:
        def ask(query: np.ndarray) -> np.ndarray:
            search = table.search(query).distance_type("cosine").select(["row", "_distance"])
            found = search.nprobes(probes).refine_factor(refine).limit(K).to_arrow()
            return found["row"].to_numpy()

        return ask

    return seconds, asking
