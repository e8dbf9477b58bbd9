import gc
import json
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings
from typer.testing import CliRunner

import manifold
from manifold.cli import app
from tests.support import ROOT, serving

pytest_plugins = ["tests.support.s3"]

SHARED_DATA = ROOT.parent / "shared" / "data"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    folders = [str(ROOT / "tests/support/startup"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    # With torch and transformers loaded, a full collection takes a second, so do fewer.
    gc.set_threshold(*gc.get_threshold()[:2], 100)


def pytest_collection_finish():
    gc.freeze()  # What the test modules have imported lives to the end.


# Started last, one of these would keep a worker busy long after the others are done.
LONGEST = ("test_ray.py", "test_compiled.py", "test_lineage.py", "test_openapi.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI a skipped test is a failed one, unless it needs a GPU or data that is absent."""
    report = yield
    lacks_data = "shared_data" in item.fixturenames and not SHARED_DATA.is_dir()
    if report.skipped and os.environ.get("CI") and "gpu" not in item.keywords and not lacks_data:
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True)
def own_home(tmp_path_factory, monkeypatch):
    """No test may find, or make, the store of whoever runs it."""
    monkeypatch.setattr("platformdirs.user_data_path", lambda *_, **__: home / "manifold")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: home / "cache")
    home = tmp_path_factory.mktemp("home")
    for name in ("MANIFOLD_STORE", "MANIFOLD_API_KEY", "MANIFOLD_READ_KEY", "MANIFOLD_ENGINE_KEY"):
        monkeypatch.delenv(name, raising=False)
    return home


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the evaluation data in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="session")
def blank_store(tmp_path_factory):
    """The folder of a new store, which is quicker to copy than to make."""
    with manifold.open(tmp_path_factory.mktemp("blank") / "store") as store:
        return store.path


@pytest.fixture
def local(tmp_path, blank_store):
    if not (folder := tmp_path / "store").exists():
        shutil.copytree(blank_store, folder)
    with manifold.open(folder) as store:
        yield store


@pytest.fixture
def url(local):
    with serving(local) as address:
        yield address


@pytest.fixture(scope="module")
def shared_server():
    """A function that turns the module's one server to a store, and returns its URL."""
    served = object.__new__(manifold.Store)
    with serving(served) as address:

        def turn_to(store):
            served.__dict__ = vars(store)
            return address

        yield turn_to


@pytest.fixture(params=["local", pytest.param("remote", marks=pytest.mark.slow)])
def store(request, local):
    """Each test that takes this runs twice: in process, and through a real server."""
    if request.param == "local":
        yield local
    else:
        with manifold.connect(request.getfixturevalue("shared_server")(local)) as remote:
            yield remote


@pytest.fixture
def sketched(monkeypatch):
    """Have even small spaces searched through the sketch, on several threads."""
    monkeypatch.setattr("manifold.search.index._VALUES_WORTH_A_SKETCH", 0)
    monkeypatch.setattr("manifold.search.index._VALUES_FOR_ONE_QUERY", 0)
    monkeypatch.setattr("manifold.search.index._kernels_loaded.is_set", lambda: True)
    monkeypatch.setattr("manifold.search.sketch.kernels.BYTES_WORTH_A_THREAD", 2**15)
    monkeypatch.setattr("manifold.search.sketch.encoding._PREFIXES", (8, 24))


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


@pytest.fixture
def cli(tmp_path):
    """Run a command on the `local` store's folder, and require its exit status."""

    def run(*arguments, status=0):
        words = ["--store", tmp_path / "store", *arguments]
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run
