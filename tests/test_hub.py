"""Loads models from a mock of the hub on loopback."""

import hashlib
import http.server
import json
import threading
import time
import urllib.parse

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

from vlp_jax import hub
from vlp_jax.errors import UserError
from vlp_jax.train.checkpoint.loading import split_checkpoint
from vlp_jax.weights.convert import load_tokenizer
from vlp_jax.weights.sources import open_checkpoint
from vlp_jax.weights.torch_files import write_torch_file

NAME, OLD, NEW = "acme/tiny", "a" * 40, "b" * 40
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "!", "dog"]
TENSORS = {"one.weight": np.arange(6.0).reshape(2, 3), "two.weight": np.ones(4)}


def model_files(version):
    return {
        "config.json": json.dumps({"version": version}).encode(),
        "model.safetensors": safetensors.numpy.save({name: version * t for name, t in TENSORS.items()}),
        "vocab.txt": "\n".join(PIECES).encode(),
    }


class MockHub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {OLD: model_files(1), NEW: model_files(2)}
        self.refs = {"main": NEW, "v1.0": OLD, "refs/pr/1": OLD}
        self.faults = {}  # by file name: a status and the hub's error code, or None to drop the connection
        self.is_mirror = False  # which gives no error codes
        self.is_down = False
        self.requests = 0


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, parts = self.server, [urllib.parse.unquote(p) for p in self.path.partition("?")[0].split("/")[1:]]
        server.requests += 1
        if server.is_down or server.faults.get(parts[-1], ()) is None:
            return None
        if parts[0] == "api":
            return self.answer(200, json.dumps(self.listing(parts)).encode())
        revision, filename = parts[3:]
        if filename in server.faults:
            status, code = server.faults[filename]
            return self.answer(status, headers={"X-Error-Code": code})
        commit = server.refs.get(revision, revision)
        if commit not in server.commits:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        if filename not in server.commits[commit]:
            headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            return self.answer(404, headers={} if server.is_mirror else headers)
        content = server.commits[commit][filename]
        return self.answer(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()})

    do_HEAD = do_GET

    def listing(self, parts):
        files = self.server.commits[NEW]
        if "tree" not in parts:
            return {"id": NAME, "sha": NEW, "siblings": [{"rfilename": name} for name in files]}
        return [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in files.items()
        ]

    def answer(self, status, content=b"", headers=()):
        self.send_response(status)
        for key, value in (dict(headers) | {"Content-Length": len(content)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with MockHub() as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        mock.url = f"http://127.0.0.1:{mock.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", mock.url)
        template = mock.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # The client waits between its attempts.
        monkeypatch.setenv("VLP_JAX_CACHE", str(tmp_path / "ours"))
        monkeypatch.chdir(tmp_path)
        yield mock
        mock.shutdown()


def loaded(name=NAME):
    source = open_checkpoint(name)
    return source.config["version"], source.tensors["two.weight"][0], load_tokenizer(name).lowercase


def cache_with_us(server):
    loaded()


def cache_with_us_from_a_mirror(server):
    server.is_mirror = True
    loaded()


def cache_as_hf_download(server):
    huggingface_hub.snapshot_download(NAME, endpoint=server.url)


def cache_as_transformers(server):
    for filename in server.commits[NEW]:
        huggingface_hub.hf_hub_download(NAME, filename)
    for absent in ("tokenizer_config.json", "tokenizer.json"):
        with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download(NAME, absent)


@pytest.mark.parametrize("offline_mode", [True, False])
@pytest.mark.parametrize(
    "cache", [cache_with_us, cache_with_us_from_a_mirror, cache_as_hf_download, cache_as_transformers]
)
def test_a_cached_model_loads_without_the_hub(server, cache, offline_mode):
    cache(server)
    server.is_down, server.requests, constants.HF_HUB_OFFLINE = True, 0, offline_mode
    assert loaded() == (2, 2, True)
    assert server.requests == 0


@pytest.mark.parametrize("offline_mode", [True, False])
def test_a_copy_without_a_record_of_absent_files_loads_offline_but_not_after_one_failed_request(server, offline_mode):
    for filename in server.commits[NEW]:
        huggingface_hub.hf_hub_download(NAME, filename)
    server.is_down, constants.HF_HUB_OFFLINE = True, offline_mode
    assert loaded() == (2, 2, True)
    server.is_down, server.faults["tokenizer_config.json"], constants.HF_HUB_OFFLINE = False, None, False
    with pytest.raises(UserError, match=r"tokenizer_config\.json did not download"):
        loaded()


@pytest.mark.parametrize("fault", [None, (500, ""), (503, ""), (429, "")])
def test_a_network_fault_never_makes_a_file_look_absent(server, fault):
    server.commits[NEW]["tokenizer_config.json"] = b'{"do_lower_case": false}'
    server.faults["tokenizer_config.json"] = fault
    for constants.HF_HUB_OFFLINE in (False, True):
        with pytest.raises(hub.UnreachableError, match=r"tokenizer_config\.json"):
            loaded()
    server.faults, constants.HF_HUB_OFFLINE = {}, False
    assert loaded() == (2, 2, False)


def test_a_file_that_hf_download_listed_and_left_out_is_not_absent(server):
    server.commits[NEW]["tokenizer_config.json"] = b'{"do_lower_case": false}'
    huggingface_hub.snapshot_download(NAME, endpoint=server.url, ignore_patterns="tokenizer_config.json")
    constants.HF_HUB_OFFLINE = True
    with pytest.raises(UserError, match=r"tokenizer_config\.json is not in the Hugging Face cache"):
        loaded()


def test_another_cached_form_of_the_weights_or_the_vocabulary_serves(server, tmp_path):
    write_torch_file(tmp_path / "saved", TENSORS)
    vocab = {piece: number for number, piece in enumerate(PIECES)}
    server.commits[NEW]["pytorch_model.bin"] = (tmp_path / "saved").read_bytes()
    server.commits[NEW]["tokenizer.json"] = json.dumps({"model": {"type": "WordPiece", "vocab": vocab}}).encode()
    huggingface_hub.snapshot_download(NAME, endpoint=server.url, ignore_patterns=["*.safetensors", "vocab.txt"])
    server.is_down = True
    assert loaded() == (2, 1, True)


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/1", OLD])
def test_a_revision_is_pinned(server, revision):
    name = f"{NAME}@{revision}"
    assert split_checkpoint(name)[1] is None
    assert (loaded(name), loaded()) == ((1, 1, True), (2, 2, True))
    constants.HF_HUB_OFFLINE = True
    assert loaded(name) == (1, 1, True)


def test_all_files_come_from_one_commit_although_the_branch_moves(server):
    server.refs["main"] = OLD
    hub.fetch(NAME, "config.json")
    server.refs["main"] = NEW
    assert loaded() == (1, 1, True)


def test_a_workdirs_checkpoint_is_no_revision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    names = ("run@500", "run@best", "runs/gone@best", "runs/gone@last", "acme/tiny@500", "acme/tiny@main")
    assert [split_checkpoint(name)[1] for name in names] == ["500", "best", "best", "last", None, None]
    assert not hub.is_name("acme/tiny@../../other")


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        (NAME, (401, "GatedRepo"), "gated model. Accept its terms.*hf auth login"),
        (NAME, (403, "GatedRepo"), "gated model. Accept its terms.*hf auth login"),
        (NAME, (401, ""), "private or gated, log in with `hf auth login`"),
        (NAME, (404, "RepoNotFound"), "Check the name. If the model is private"),
        (f"{NAME}@v9", None, "has no revision v9"),
    ],
)
def test_a_refusal_has_its_remedy(server, name, fault, message):
    server.faults = {"model.safetensors": fault} if fault else {}
    with pytest.raises(UserError, match=message):
        open_checkpoint(name)


@pytest.mark.parametrize("whole", ["model.safetensors", "pytorch_model.bin"])
def test_shards_are_read_from_a_folder_and_from_the_hub(server, whole, tmp_path):
    folder = tmp_path / "sharded"
    folder.mkdir()
    places = {name: whole.replace(".", f"-0000{number}-of-00002.") for number, name in enumerate(TENSORS, 1)}
    for name, shard in places.items():
        if whole.endswith(".bin"):
            write_torch_file(folder / shard, {name: TENSORS[name]})
        else:
            safetensors.numpy.save_file({name: TENSORS[name]}, folder / shard)
    index = folder / f"{whole}.index.json"
    index.write_text(json.dumps({"weight_map": places}))
    server.commits[NEW] = {path.name: path.read_bytes() for path in folder.iterdir()}
    for name in (folder, index, NAME):
        np.testing.assert_equal(open_checkpoint(str(name)).tensors, TENSORS)

    (folder / places["two.weight"]).unlink()
    with pytest.raises(UserError, match=r"00002-of-00002\.\w+, which is missing"):
        open_checkpoint(str(folder))
    index.write_text(json.dumps({"weight_map": {"one.weight": "../elsewhere.bin"}}))
    with pytest.raises(UserError, match="has no weight_map"):
        open_checkpoint(str(folder))
