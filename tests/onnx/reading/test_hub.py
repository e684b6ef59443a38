"""Models from the hub: the layouts of its cache, and downloads from a stand-in on this machine."""

import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants, hf_hub_download

import anydnn
from anydnn.images import labels_of
from tests.support.external_data import WEIGHTS, X, with_external_data
from tests.support.onnx_helpers import assert_same

COMMIT, LATER = "a" * 40, "b" * 40


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


@pytest.fixture
def contents(tmp_path):
    (folder := tmp_path / "source").mkdir()
    with_external_data(folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def cached(cache, contents, shared=()):
    """As huggingface_hub lays it out. The names in `shared` are those that came by Xet."""
    repository = cache / "models--owner--repo"
    for name, data in contents.items():
        digest = hashlib.sha256(data).hexdigest()
        own = repository / "blobs" / digest
        blob = cache / "blobs" / digest[:2] / digest if name in shared else own
        blob.parent.mkdir(parents=True, exist_ok=True)
        blob.write_bytes(data)
        if blob != own:
            link(own, blob)
        link(repository / "snapshots" / COMMIT / "onnx" / name, own)
    where = {"revision": COMMIT, "cache_dir": cache, "local_files_only": True}
    return hf_hub_download("owner/repo", "onnx/model.onnx", **where)


@pytest.mark.parametrize(
    "shared", [(), ["weights.bin"], ["model.onnx"], ["model.onnx", "weights.bin"]], ids=str
)
def test_external_data_is_found_in_the_cache(contents, shared, device, tmp_path):
    (tmp_path / "disk").mkdir()
    link(tmp_path / "cache", tmp_path / "disk")
    model = anydnn.load(cached(tmp_path / "cache", contents, shared), device=device)
    assert_same([model(X)[1]], [X @ WEIGHTS])


@pytest.mark.parametrize(
    "target", ["token", "cache/token", "cache/blobs/notes", "cache/models--a--b/blobs/0"]
)
def test_a_link_in_the_cache_reaches_only_its_blobs(contents, target, tmp_path):
    (private := tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
    private.write_bytes(contents.pop("weights.bin"))
    path = tmp_path / cached(tmp_path / "cache", contents, ["model.onnx"])
    link(path.with_name("weights.bin"), private)
    with pytest.raises(anydnn.ModelError, match="outside the model's folder"):
        anydnn.load(path)


def test_a_folder_that_only_looks_like_a_cache_reaches_nothing(contents, tmp_path):
    (private := tmp_path / "private" / "ab").mkdir(parents=True)
    (private / "key").write_bytes(contents.pop("weights.bin"))
    path = tmp_path / cached(tmp_path / "unpacked", contents)
    link(tmp_path / "unpacked" / "blobs", private.parent)
    link(path.with_name("weights.bin"), tmp_path / "unpacked" / "blobs" / "ab" / "key")
    with pytest.raises(anydnn.ModelError, match="outside the model's folder"):
        anydnn.load(path)


class Hub(BaseHTTPRequestHandler):
    """It serves `server.files`. Each branch moves on as soon as the model has been fetched."""

    def do_HEAD(self):
        repository, _, rest = self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        self.server.asked.append((repository, unquote(revision), name))
        is_current = revision == COMMIT or name.endswith(".onnx")
        data = self.server.files.get(name) if is_current else bytes(WEIGHTS.nbytes)
        self.send_response(404 if data is None else 200)
        self.send_header("X-Repo-Commit", COMMIT if is_current else LATER)
        if data is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("ETag", hashlib.sha256(data or b"").hexdigest())
        self.send_header("Content-Length", str(len(data or b"")))
        self.end_headers()
        return b"" if name == self.server.broken else data or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(contents, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {f"onnx/{name}": data for name, data in contents.items()}
        server.asked, server.broken = [], None
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the hub's retries
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("address", "repository", "revision"),
    [
        ("owner/repo", "/owner/repo", "main"),
        ("models/owner/repo", "/owner/repo", "main"),
        ("owner/repo@refs/pr/1", "/owner/repo", "refs/pr/1"),
        ("owner/repo@new%2Fhead", "/owner/repo", "new/head"),
        ("datasets/owner/repo@v1", "/datasets/owner/repo", "v1"),
    ],
)
def test_an_address_gives_a_model_and_data_of_one_commit(
    hub, address, repository, revision, device
):
    model = anydnn.load(f"hf://{address}/onnx/model.onnx", device=device)
    assert hub.asked[0] == (repository, revision, "onnx/model.onnx")
    assert_same([model(X)[1]], [X @ WEIGHTS])


@pytest.mark.parametrize("name", ["onnx/model.onnx", "onnx/weights.bin", "config.json"])
def test_a_download_that_breaks_off_is_named_and_can_be_repeated(hub, name):
    hub.files["config.json"], hub.broken = b'{"id2label": {"0": "cat"}}', name
    with pytest.raises(anydnn.ModelError, match=f"{name} cannot be downloaded"):
        labels_of(anydnn.load("hf://owner/repo/onnx/model.onnx"))
    hub.broken = None
    assert labels_of(anydnn.load("hf://owner/repo/onnx/model.onnx"))[0] == ["cat"]


@pytest.mark.filterwarnings("error:.*cannot be reached")
def test_a_model_that_was_only_loaded_has_its_configs_offline(hub, monkeypatch):
    hub.files["config.json"] = b'{"id2label": {"0": "cat"}}'
    anydnn.load("hf://owner/repo/onnx/model.onnx")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = anydnn.load("hf://owner/repo/onnx/model.onnx")
    assert (labels_of(model)[0], model.origin.beside("preprocessor_config.json")) == (["cat"], None)


@pytest.mark.parametrize("address", ["", "model.onnx", "buckets/a/b/model.onnx", "a/b@/model.onnx"])
def test_a_malformed_address_is_refused(hub, address):
    with pytest.raises(anydnn.InputError, match="must have the form"):
        anydnn.load(f"hf://{address}")
    assert not hub.asked
