import json
import shutil
import tempfile
from pathlib import Path

import manifold
from manifold.storage.migrations.runner import FORMAT
from tests.formats import contents, fill

with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    with manifold.open(folder / "store") as store:
        fill(store, folder / "inbox")
        (folder / "contents.json").write_text(json.dumps(contents(store), indent=1))
    shutil.rmtree(folder / "store" / "cache")
    shutil.make_archive(str(Path(__file__).with_name(f"format-{FORMAT}")), "zip", folder)
