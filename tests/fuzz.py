"""Coverage-guided fuzzing of each parser in tests/codecs/parsers.py, one at a time: `make fuzz`.

A find is an exception that the parser does not document, a hang or a large allocation.
"""

import argparse
import contextlib
import inspect
import random
import re
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import atheris

# Only code that reads input is instrumented: numba could not compile the rest afterwards.
_READERS = ["codecs", "schemas", "ingest", "storage.refs", "propositions.exchange", "api.gateway"]
_LARGE_ALLOCATION = 64 * 2**20  # An input has at most 16 KiB.
_FINDS = Path(tempfile.gettempdir(), "manifold-finds")


@contextlib.contextmanager
def _parsers():
    import manifold
    from tests.codecs.parsers import parsers

    with tempfile.TemporaryDirectory() as folder, manifold.open(Path(folder, "store")) as store:
        yield parsers(store, Path(folder))


def _instrument():
    """After the seeds have been read, so that whatever they import is covered too."""
    prefixes = tuple(f"manifold.{part}" for part in _READERS)
    for name, module in list(sys.modules.items()):
        if name.startswith(prefixes):
            owners = [module, *(v for v in vars(module).values() if isinstance(v, type))]
            for function in [each for owner in owners for each in vars(owner).values()]:
                if inspect.isfunction(function) and function.__module__ == name:
                    atheris.instrument_func(function)


def fuzz(parser, name, seconds, corpus):
    from tests.codecs.parsers import ODD, values_in

    def mutate(data, most, seed):
        chance = random.Random(seed)
        if chance.random() < 0.4 and (spans := values_in(data)):
            start, end = chance.choice(spans)
            data = data[:start] + chance.choice(ODD).encode() + data[end:]
        else:
            data = atheris.Mutate(data, most)
        return (parser.mend(data) if chance.random() < 0.8 else data)[:most]

    def attempt(data):
        tracemalloc.clear_traces()
        with contextlib.suppress(parser.raises):
            parser.read(data)
        assert tracemalloc.get_traced_memory()[1] < _LARGE_ALLOCATION

    for number, seed in enumerate(parser.seeds):
        parser.read(seed)
        Path(corpus, str(number)).write_bytes(seed)
    _instrument()
    tracemalloc.start()
    options = [f"-max_total_time={seconds}", "-max_len=16384", "-timeout=5", "-rss_limit_mb=2048"]
    options.append(f"-artifact_prefix={_FINDS}/{name}-")
    atheris.Setup([name, corpus, *options], attempt, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    command = argparse.ArgumentParser(description=__doc__)
    command.add_argument("names", nargs="*", help="Default: every parser.")
    command.add_argument("--seconds", type=int, default=20)
    command.add_argument("--inside", help=argparse.SUPPRESS)
    given = command.parse_args()
    _FINDS.mkdir(exist_ok=True)
    if given.inside:  # libFuzzer ends its process, so each parser gets one, and a folder.
        tempfile.tempdir = given.inside
        with _parsers() as known:
            return fuzz(known[given.names[0]], given.names[0], given.seconds, tempfile.mkdtemp())
    with _parsers() as known:
        if unknown := set(given.names) - known.keys():
            command.error(f"there is no {min(unknown)}; choose from {', '.join(known)}")
    failed = False
    for name in given.names or known:
        with tempfile.TemporaryDirectory() as folder:
            words = ["-m", "tests.fuzz", name, f"--seconds={given.seconds}", f"--inside={folder}"]
            done = subprocess.run([sys.executable, *words], capture_output=True, errors="replace")
        if done.returncode == 0:
            print(f"{name}: {re.search(r'Done .*', done.stderr)[0]}", flush=True)
        else:
            print(f"{name}: FOUND\n{done.stdout[-3000:]}{done.stderr[-1500:]}", flush=True)
            failed = True
    return sys.exit(failed)


if __name__ == "__main__":
    main()
