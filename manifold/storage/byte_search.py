"""A script: which files under a folder hold any of the hex strings that it is sent as JSON."""

import json
import mmap
import sys
from pathlib import Path


def holds(path: Path, needles: list[bytes]) -> bool:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            return any(data.find(needle) >= 0 for needle in needles)
    except (FileNotFoundError, IsADirectoryError, ValueError):  # Gone, a folder, or empty.
        return False


if __name__ == "__main__":
    wanted = list(map(bytes.fromhex, json.load(sys.stdin)))
    json.dump(
        [str(p) for p in sorted(Path(sys.argv[1]).rglob("*")) if holds(p, wanted)], sys.stdout
    )
