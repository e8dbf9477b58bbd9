"""Shorten the start and exit of each Python that a test starts, which finds this on PYTHONPATH."""

import atexit
import gc
import sys
import traceback


class NoTorchForSpacy:
    """spaCy's thinc imports torch if it can. Let it find none, as in an install without extras."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name == "torch":
            importers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
            if "thinc.compat" in importers:
                raise ModuleNotFoundError(name=name)


sys.meta_path.insert(0, NoTorchForSpacy)
# As `manifold.cli.main` does, for Ray, Schemathesis and the tests' own scripts.
gc.set_threshold(*gc.get_threshold()[:2], 100)
atexit.register(gc.freeze)
