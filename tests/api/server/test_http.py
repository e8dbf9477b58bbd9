"""What only shows on the wire. The store's behaviour over HTTP is in every other test file."""

import http.client
import io
import json
import tarfile

import httpx
import numpy as np
import pytest
import safetensors.numpy

import manifold
from manifold.api.middleware.guards import ApiKeys
from tests.support import BF16, output_of, python, serving, write_deposit


@pytest.fixture
def web(url):
    with httpx.Client(base_url=url, timeout=60) as client:
        yield client


def refusal(reply):
    return reply.status_code, reply.json()["error"]["code"]


@pytest.mark.slow
def test_a_running_server_sees_what_the_command_line_ingests(local, inbox):
    process = python("-m", "manifold", "serve", "--port", "0", "--store", local.path)
    try:
        address = process.stdout.readline().split(" at ")[1].split()[0]
        assert address.startswith("http://127.0.0.1:")
        remote = manifold.connect(address)
        for count, request in enumerate("abc"):
            path = write_deposit(inbox, request)
            output_of(python("-m", "manifold", "ingest", path, "--store", local.path))
            assert remote.neighbors("a").pool == count
    finally:
        process.terminate()
    log = process.communicate(timeout=60)[1]
    assert [json.loads(line)["status"] for line in log.splitlines()] == [200] * 3
    with pytest.raises(manifold.Unavailable, match="manifold serve"):
        len(remote)


def test_errors_have_one_shape(web, local):
    local.add([1, 2], model="m", layer=0, name="Alone")
    as_json = {"Content-Type": "application/json"}
    nan = '{"vector": [NaN, 1], "model": "m", "layer": 0}'
    assert refusal(web.get("/v1/states/nobody")) == (404, "not_found")
    assert refusal(web.get("/v1/states/nobody/neighbors")) == (404, "not_found")
    assert refusal(web.get("/v2")) == (404, "not_found")
    assert refusal(web.get("/v1/states/Alone/ancestors")) == (409, "no_ancestry")
    assert refusal(web.get("/v1/states/Alone/neighbors?k=ten")) == (422, "invalid_input")
    assert refusal(web.get("/v1/states/Alone/neighbors?sesion=a")) == (422, "invalid_input")
    assert refusal(web.delete("/v1/states/Alone?layer=9")) == (422, "invalid_input")
    assert "Content-Type" in web.post("/v1/search", data={"model": "m"}).text
    assert "--data-binary" in web.post("/v1/states", files={"file": b"x"}).text
    assert refusal(web.get("/v1/states?after=x")) == (422, "invalid_input")
    assert refusal(web.post("/v1/search", content=nan, headers=as_json)) == (422, "invalid_input")
    assert refusal(web.post("/v1/search", content="{", headers=as_json)) == (422, "invalid_input")
    assert refusal(web.post("/v1/states", content=b"junk")) == (422, "invalid_input")


def test_a_deposit_goes_up_and_comes_down(web, inbox, tmp_path):
    rows = np.array([[1, 70144]], BF16)
    data = write_deposit(inbox, "a", rows).read_bytes()
    (added,) = web.post("/v1/states", content=data).json()["added"]
    assert web.post("/v1/states", content=data).json()["added"] == []
    narrow = write_deposit(inbox, "b", rows[:, :1]).read_bytes()
    assert refusal(web.post("/v1/states", content=narrow)) == (409, "incompatible")

    (tmp_path / "down").write_bytes(web.get("/v1/states/a/tensor").content)
    file = safetensors.numpy.load_file(tmp_path / "down")
    assert (file["residual"].tobytes(), file["residual.index"].tolist()) == (
        rows.tobytes(),
        [[0, 3]],
    )
    assert manifold.open(tmp_path / "elsewhere").ingest(tmp_path / "down").added == [added]


def test_an_added_state_keeps_its_id_through_a_download(web, local, tmp_path):
    state = local.add(np.float64([[1, 2], [3, 4]]), model="m", layer=-1, site="final_norm")
    (tmp_path / "down").write_bytes(web.get(f"/v1/states/{state.id}/tensor").content)
    assert manifold.open(tmp_path / "elsewhere").ingest(tmp_path / "down").added == [state.id]


def test_an_archive_cannot_point_at_the_servers_disk(web, inbox):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        link = tarfile.TarInfo("link.safetensors")
        link.type, link.linkname = tarfile.SYMTYPE, str(write_deposit(inbox, "a"))
        archive.addfile(link)
    assert web.post("/v1/ingest", content=buffer.getvalue()).json()["added"] == []


def test_a_web_page_cannot_reach_a_server_without_a_key(web, url):
    assert web.get("/healthz", headers={"Origin": url}).json()["status"] == "ok"
    for header in ({"Host": "rebound.example"}, {"Origin": "https://page.example"}):
        for path in ("/v1/models", "/v1/states/a/neighbors"):
            assert refusal(web.get(path, headers=header)) == (403, "forbidden")


def test_keys(local):
    with serving(local, ApiKeys(write="pen", read="glasses")) as address:
        manifold.connect(address, "pen").add([1, 2], model="m", layer=0)
        reader = manifold.connect(address, api_key="glasses")
        assert len(reader.search([1, 2], model="m", layer=0)) == 1
        with pytest.raises(manifold.Forbidden):
            reader.remove_model("m")
        for key in (None, "wrong"):
            with pytest.raises(manifold.Unauthorized):
                manifold.connect(address, key).neighbors("a")
        assert httpx.get(f"{address}/healthz").status_code == 200


def test_an_oversized_body_is_refused_before_it_is_read(web, url):
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    connection.request("POST", "/v1/states", headers={"Content-Length": str(2**40)})
    assert connection.getresponse().status == 413
    connection.close()
    chunked = (b" " * 2**20 for _ in range(17))
    assert refusal(web.post("/v1/search", content=chunked)) == (413, "too_large")
