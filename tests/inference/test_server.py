"""The API of `vlp-jax serve`, over HTTP on loopback."""

import io
import json
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from PIL import Image

import vlp_jax
from tests.made_up_clip import write_clip
from tests.published import jpeg, write_hub_parquet
from vlp_jax import cli
from vlp_jax.errors import UserError
from vlp_jax.inference.server import app
from vlp_jax.inference.server.access import Access

TOKEN = "a-token-for-this-test"


def client_of(address):
    return httpx.Client(base_url=address, trust_env=False, timeout=60)


@pytest.fixture(scope="module")
def client(serving, collection):
    with serving(collection / "index") as address, client_of(address) as client:
        yield client


def ids_by_name(client):
    return {hit["image"]: hit["id"] for hit in client.get("/api/images?top=1000").json()}


def test_a_search_gives_the_list_of_the_command(client, collection, capsys):
    assert cli.main(["search", str(collection / "index"), "a red dog", "--top=7", "--json"]) == 0
    expected = json.loads(capsys.readouterr().out)
    hits = client.get("/api/search", params={"q": "a red dog", "top": 7}).json()
    assert [{name: hit[name] for name in expected[0]} for hit in hits] == expected
    assert client.get("/api/search", params={"q": "a red dog", "top": 4, "offset": 3}).json() == hits[3:]


def test_pictures_as_queries(client):
    by_id = client.get("/api/search", params={"like": ids_by_name(client)["7.jpg"]}).json()
    uploaded = client.post("/api/search", content=jpeg(7)).json()
    assert by_id[0]["image"] == "7.jpg"
    assert [hit["image"] for hit in uploaded] == [hit["image"] for hit in by_id]


def test_vectors_and_health(client, siglip):
    texts = client.post("/api/embed", json={"texts": ["a dog", "a cat"]}).json()["vectors"]
    np.testing.assert_allclose(texts, siglip.embed_texts(["a dog", "a cat"]), atol=1e-6)
    picture = client.post("/api/embed", content=jpeg(3)).json()["vectors"]
    np.testing.assert_allclose(picture, siglip.embed_images([jpeg(3)]), atol=1e-6)
    assert client.get("/api/health").json() == {"status": "ok"}
    assert client.get("/api/index").json() == {"name": "index", "images": 99, "width": 32}


def test_a_video_is_served_in_ranges(client, collection):
    ids = ids_by_name(client)
    response = client.get(f"/api/images/{ids['farm.mp4#t=8,16']}/video", headers={"Range": "bytes=10-29"})
    assert (response.status_code, response.content) == (206, (collection / "photos" / "farm.mp4").read_bytes()[10:30])
    assert client.get(f"/api/images/{ids['farm.mp4#t=8,16']}/thumbnail").headers["content-type"] == "image/jpeg"
    assert client.get(f"/api/images/{ids['0.jpg']}/video").status_code == 404


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "reason"),
    [
        ("GET", "/api/search", None, 400, "Give one query"),
        ("GET", "/api/search?q=+", None, 400, "The query is empty"),
        ("GET", "/api/search?q=a&like=b", None, 400, "Give one query"),
        ("GET", "/api/search?q=a&top=0", None, 400, "top must be a whole number from 1 to 1,000"),
        ("GET", "/api/search?q=a&top=many", None, 400, "top must be"),
        ("GET", "/api/search?q=a&offset=9991", None, 400, "offset must be a whole number from 0 to 9,990"),
        pytest.param("GET", f"/api/search?q={'a' * 2001}", None, 400, "Shorten it to 2,000", id="long"),
        ("GET", "/api/search?like=0.jpg", None, 404, "no image with that id"),
        ("GET", "/api/images/ffffffffffffffff/thumbnail", None, 404, "no image with that id"),
        ("GET", "/api/images/..%2Findex%2Findex.json/video", None, 404, "Not Found"),
        ("GET", "/index.json", None, 404, "Not Found"),
        ("DELETE", "/api/images", None, 405, "Method Not Allowed"),
        ("POST", "/api/search", b"%!PS-Adobe-3.0 EPSF-3.0", 415, "not a picture"),
        ("POST", "/api/search", b"\x89PNG and nothing", 400, "cannot be read"),
        ("POST", "/api/embed", b'{"texts": "a dog"}', 400, "Send JSON such as"),
        ("POST", "/api/embed", b'{"texts": [1]}', 400, "Send JSON such as"),
        pytest.param("POST", "/api/embed", b"[" * 100_000, 400, "Send JSON such as", id="deep"),
        pytest.param("POST", "/api/embed", json.dumps({"texts": ["a"] * 65}), 400, "1 to 64 texts", id="many"),
    ],
)
def test_a_bad_request_is_told_why(method, path, body, status, reason, client):
    response = client.request(method, path, content=body)
    assert response.status_code == status
    assert reason in response.json()["error"]


def test_limits_on_uploads_and_on_waiting(client, monkeypatch):
    monkeypatch.setattr(app, "MAX_UPLOAD_BYTES", 2000)
    assert client.post("/api/search", content=jpeg(0) + bytes(2000)).status_code == 413
    assert client.post("/api/search", content=iter([jpeg(0), bytes(2000)])).status_code == 413  # of no stated length
    monkeypatch.setattr(app, "MAX_WAITING", 0)
    assert client.get("/api/search?q=a").status_code == 503
    assert client.get("/api/health").status_code == 200


def test_other_names_and_other_sites_are_refused(client):
    def status(**headers):
        return client.get("/api/images", headers={key.replace("_", "-"): value for key, value in headers.items()})

    for host in ("localhost:1", "LOCALHOST", "[::1]:8000"):
        assert status(host=host).status_code == 200
    for host in ("example.org", "localhost.example.org", "127.0.0.1.example.org", "localhost@example.org", "192.0.2.1"):
        assert status(host=host).status_code == 400
    assert client.get("/", headers={"host": "example.org"}).status_code == 400
    assert status(origin=str(client.base_url)).status_code == 200
    for headers in ({"origin": "https://example.org"}, {"origin": "null"}, {"sec_fetch_site": "cross-site"}):
        assert status(**headers).status_code == 403
    assert "default-src 'self'" in client.get("/").headers["content-security-policy"]


def test_any_other_address_needs_a_token(collection, monkeypatch, capsys):
    for arguments in (["0.0.0.0"], ["::"], ["photos.example.org"], ["127.0.0.1", ["photos.example.org"]]):
        with pytest.raises(UserError, match="needs a token"):
            Access(*arguments)
    with pytest.raises(UserError, match="16 or more"):
        Access("0.0.0.0", token="short")
    with pytest.raises(UserError, match="a name or an address"):
        Access("", token=TOKEN)
    monkeypatch.delenv("VLP_JAX_TOKEN", raising=False)
    assert cli.main(["serve", str(collection / "index"), "--allow-host=photos.example.org"]) == 2
    assert "VLP_JAX_TOKEN" in capsys.readouterr().err


def test_the_token_guards_all_of_the_index(client, serving, collection):
    image = ids_by_name(client)["farm.mp4#t=0,8"]
    paths = ["index", "images", "search?q=a", *(f"images/{image}/{form}" for form in ("thumbnail", "preview", "video"))]
    access = Access("0.0.0.0", ["photos.example.org"], TOKEN)  # The rules of an open server, on loopback.
    with serving(collection / "index", access) as address, client_of(address) as guest:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Cookie": f"{access.cookie_name}=wrong"}):
            assert {guest.get(f"/api/{path}", headers=headers).status_code for path in paths} == {401}
            assert {guest.post(f"/api/{path}", headers=headers).status_code for path in ("embed", "session")} == {401}
        statuses = [guest.get("/api/health", headers={"host": h}).status_code for h in ("192.0.2.1", "example.org")]
        assert statuses == [200, 400]
        session = guest.post("/api/session", headers={"Authorization": f"Bearer {TOKEN}"})
        assert TOKEN not in session.headers["set-cookie"]
        assert {guest.get(f"/api/{path}").status_code for path in paths} == {200}


def test_it_follows_an_update_and_serves_only_what_is_indexed(siglip, serving, collection, tmp_path):
    photos = shutil.copytree(collection / "photos", tmp_path / "photos")
    place = Image.Exif()
    place[0x010E] = "at our secret lake"
    Image.open(io.BytesIO(jpeg(1))).save(photos / "1.jpg", exif=place)
    siglip.index(photos, tmp_path / "index")
    with serving(tmp_path / "index") as address, client_of(address) as client, ThreadPoolExecutor(4) as pool:
        before = ids_by_name(client)
        assert b"secret" not in client.get(f"/api/images/{before['1.jpg']}/preview").content
        (photos / "0.jpg").unlink()
        (photos / "new.jpg").write_bytes(jpeg(200))
        meanwhile = pool.map(lambda _: client.get("/api/search?q=a+dog").status_code, range(200))
        siglip.index(photos, tmp_path / "index")
        assert set(meanwhile) == {200}
        assert client.post("/api/search", content=jpeg(200)).json()[0]["image"] == "new.jpg"
        assert ids_by_name(client)["5.jpg"] == before["5.jpg"]

        (photos / "0.jpg").write_bytes(jpeg(0))
        for name in ("2.jpg", "farm.mp4"):
            (photos / name).write_text("a password")
        for name, form in (("0.jpg", "thumbnail"), ("2.jpg", "preview"), ("farm.mp4#t=0,8", "video")):
            assert client.get(f"/api/images/{before[name]}/{form}").status_code == 404

        shutil.rmtree(tmp_path / "index")
        assert client.get("/api/search?q=a+dog").status_code == 200
        vlp_jax.load(write_clip(tmp_path / "clip")).index(photos, tmp_path / "index")
        assert len(client.post("/api/embed", json={"texts": ["a dog"]}).json()["vectors"][0]) == 24


def test_pictures_come_from_shards_and_from_data_sets(siglip, serving, tmp_path):
    source = write_hub_parquet(tmp_path / "all.parquet", range(12))
    data = vlp_jax.prepare(source, tmp_path / "data", detector="none", verbose=False)
    for name, indexed in {"of-shard": source, "of-data": data}.items():
        siglip.index(indexed, tmp_path / name)
        if indexed == data:
            source.unlink()
        with serving(tmp_path / name) as address, client_of(address) as client:
            shown = client.get(f"/api/images/{ids_by_name(client)['all.parquet/5/5.jpg']}/thumbnail").content
            assert client.post("/api/search", content=shown).json()[0]["image"] == "all.parquet/5/5.jpg"


def test_the_command_serves_until_it_is_stopped(collection, monkeypatch, capsys):
    words = ["serve", str(collection / "index")]
    command = [sys.executable, "-m", "vlp_jax.cli", *words, "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address, port = re.search(r"(http://127\.0\.0\.1:(\d+))/", process.stdout.readline()).groups()
            with client_of(address) as client:
                assert len(client.get("/api/search?q=a+dog&top=3").json()) == 3
            assert cli.main([*words, f"--port={port}"]) == 2
            assert "Choose another --port" in capsys.readouterr().err
            process.send_signal(signal.SIGTERM)
            assert process.wait(30) in (0, -signal.SIGTERM)
        finally:
            process.kill()
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert cli.main(words) == 2
    assert "-m pip install 'vlp-jax[serve]'" in capsys.readouterr().err
