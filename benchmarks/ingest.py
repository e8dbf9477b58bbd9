"""Ingest of 10,000 deposits, against 0.1.0 and a loop that only reads, hashes and appends them."""

import json
import os
import shutil
from collections import defaultdict
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import safetensors.numpy
import xxhash

import manifold
from benchmarks import data, versions
from benchmarks.measure import Report, timed

_FILES = 10_000
_BATCH = 2_000
_ROUNDS = 9


def deposits(report: Report, folder: Path) -> None:
    write_deposits(signals := folder / "signals")
    out = folder / "out"
    with versions.process(versions.released()) as released:
        contenders = {
            "Manifold": lambda: _ingest(signals, out, _FILES),
            "bare loop": lambda: timed(lambda: _bare_loop(signals, out))[0],
            "0.1.0": lambda: released.submit(_ingest, signals, out, _FILES).result(),
        }
        rounds = defaultdict(list)
        for _ in range(_ROUNDS):
            for name, seconds in contenders.items():
                rounds[name].append(_FILES / seconds())
                shutil.rmtree(out)
                os.sync()  # Or the next contender's first sync would pay for the deletion.
    rates = {name: np.median(own) for name, own in rounds.items()}
    listed = ", ".join(f"{name} {rate:,.0f}" for name, rate in rates.items())
    report.note(f"ingest of {_FILES:,} deposits, files/s", listed)
    for other in ("bare loop", "0.1.0"):
        report.note(
            f"ingest rate, Manifold over {other}", f"{rates['Manifold'] / rates[other]:.2f}x"
        )


def _ingest(signals: Path, out: Path, files: int) -> float:
    """Return the seconds that an ingest into a new store takes."""
    with manifold.open(out) as store:
        seconds, result = timed(lambda: store.ingest(signals))
    assert len(result.added) == files
    return seconds


def write_deposits(folder: Path) -> None:
    folder.mkdir()
    for number, row in enumerate(data.activations()[0][:_FILES]):
        request = f"chatcmpl-{xxhash.xxh3_64_hexdigest(str(number).encode())}-{number:08x}"
        tensors = {
            "residual": np.array(row[None]),
            "residual.index": np.float32([[81, 59]]),
            "logit": np.float32([[1.06, 2.89, 0.6]]),
            "logit.index": np.float32([[81]]),
        }
        metadata = {
            "format": "sigcap-v1",
            "engine": "vllm",
            "tier": "residual_raw",
            "token_reduce": "last",
            "layer_step": "1",
            "token_step": "1",
            "model": "/models/org/bench",
            "session": "",
            "request_id": request,
            "num_captured_positions": "85",
            "dtypes": "bfloat16,float32",
            "truncated": "false",
            "created_at": f"{1788032751.261 + number:.3f}",
        }
        path = folder / f"20260829T194551.261-{request}.safetensors"
        safetensors.numpy.save_file(tensors, path, metadata)
    os.sync()


def _bare_loop(signals: Path, table: Path) -> None:
    paths = sorted(signals.iterdir())
    for start in range(0, len(paths), _BATCH):
        ids, rows = [], []
        for path in paths[start : start + _BATCH]:
            content = path.read_bytes()
            body = 8 + int.from_bytes(content[:8], "little")
            first, last = json.loads(content[8:body])["residual"]["data_offsets"]
            rows.append(content[body + first : body + last])
            ids.append(xxhash.xxh3_128_hexdigest(rows[-1]))
        bits = np.left_shift(np.frombuffer(b"".join(rows), "<u2"), 16, dtype=np.uint32)
        vectors = pa.FixedSizeListArray.from_arrays(pa.array(bits.view(np.float32)), data.WIDTH)
        lance.write_dataset(
            pa.table({"id": ids, "vector": vectors}),
            table,
            mode="append" if start else "create",
            storage_options={"local_fsync": "true"},
        )
