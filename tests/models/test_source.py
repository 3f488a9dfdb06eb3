"""Finding a model's files: on a hub of our own, and in folders that lack them."""

import errno
import hashlib
import http.server
import json
import os
import threading
import urllib.parse
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
from huggingface_hub import constants, file_download

from jaxkernels import models
from jaxkernels.models._formats import hub as client
from tests.models.model_files import DATA, edited_copy

COMMIT = "c" * 40
HELLO = [{"role": "user", "content": "hello"}]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"


class Hub(http.server.ThreadingHTTPServer):
    """Serves `files` as owner/name, unless it is `silent` or has a `refusal`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {path.name: path.read_bytes() for path in (DATA / "qwen3").iterdir()}
        self.silent, self.refusal, self.requests = False, None, 0
        self.closing = threading.Event()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.unquote(self.path.partition("?")[0])
        hub.requests += 1
        if hub.silent:
            hub.closing.wait()
        elif hub.refusal and hub.refusal[0] in path:
            self.reply(hub.refusal[1], b"", {"X-Error-Code": hub.refusal[2]})
        elif "/resolve/" in path:
            data = hub.files[path.split("/", 5)[5]]
            self.reply(200, data, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()})
        else:
            tree = [dict(type="file", path=n, size=len(d), oid="0") for n, d in hub.files.items()]
            info = dict(id="owner/name", sha=COMMIT, siblings=[{"rfilename": n} for n in hub.files])
            self.reply(200, json.dumps(tree if "/tree/" in path else info).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, data, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        address = f"http://127.0.0.1:{server.server_port}"
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        settings = dict(ENDPOINT=address, HUGGINGFACE_CO_URL_TEMPLATE=files, HF_HUB_OFFLINE=False)
        settings |= dict(HF_HUB_CACHE=str(tmp_path), HF_HUB_DISABLE_IMPLICIT_TOKEN=True)
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        # Older versions of the hub's client keep their own copy.
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", files, raising=False)
        monkeypatch.setattr(client, "_silent_until", {})
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


def fall_silent(hub, monkeypatch):
    hub.silent, hub.requests = True, 0
    monkeypatch.setattr(client, "_SHORT_WAIT", 0.3)
    monkeypatch.setattr(client, "_LONG_WAIT", 0.3)


def test_a_silent_hub_is_waited_for_once_and_then_the_cache_serves(hub, monkeypatch):
    hub.files["additional_chat_templates/tool_use.jinja"] = b"tools"
    config, _ = models.load("owner/name").config, models.load_tokenizer("owner/name")
    fall_silent(hub, monkeypatch)
    assert models.load("owner/name").config == config
    tokenizer = models.load_tokenizer("owner/name")
    assert tokenizer.decode(tokenizer.chat(HELLO, tools=[])) == "tools"
    assert hub.requests <= 1


@pytest.mark.parametrize("status", [401, 500])
def test_the_cache_serves_when_the_hub_fails(hub, status):
    config = models.load("owner/name").config
    hub.refusal = ("/", status, "Failed")
    assert models.load("owner/name").config == config


def test_shards_are_fetched_by_the_names_in_their_index(hub):
    weights = hub.files.pop("model.safetensors")
    index = {"weight_map": {"model.norm.weight": "parts/w[1].safetensors"}}
    hub.files["model.safetensors.index.json"] = json.dumps(index).encode()
    hub.files |= {"parts/w[1].safetensors": weights, "consolidated.safetensors": weights}
    assert models.load("owner/name").config.num_layers == 2
    assert not list(Path(constants.HF_HUB_CACHE).rglob("consolidated*"))


def test_an_adapter_on_the_hub(hub):
    hub.files = {path.name: path.read_bytes() for path in (DATA / "qwen3-adapter").iterdir()}
    fetched, local = (
        jax.tree.leaves(models.load(DATA / "qwen3", adapter=adapter))
        for adapter in ("owner/name", DATA / "qwen3-adapter")
    )
    jax.tree.map(np.testing.assert_array_equal, fetched, local)


def test_a_silent_hub_and_no_cache(hub, monkeypatch):
    fall_silent(hub, monkeypatch)
    with pytest.raises(OSError, match=r"not in the cache.*127.0.0.1.*timed out.*check the network"):
        models.load("owner/name")
    hub.silent = False
    monkeypatch.setattr(client, "_LONG_WAIT", 20)
    assert models.load_tokenizer("owner/name").chat_template


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        (("/resolve/", 401, "GatedRepo"), r"gated: ask for access at .*/owner/name.*HF_TOKEN"),
        (("/", 403, "GatedRepo"), "gated"),
        (("/", 401, "RepoNotFound"), r"not found.*spelling.*HF_TOKEN"),
        (("/resolve/", 403, "Forbidden"), r"refused access \(HTTP 403\).*HF_TOKEN"),
    ],
)
def test_a_refusal_gets_its_cause_and_remedy(hub, refusal, message):
    hub.refusal = refusal
    with pytest.raises(OSError, match=message):
        models.load("owner/name")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, "full"), "disk of .* is full"),
        (RuntimeError(f"I/O error: {os.strerror(errno.ENOSPC)} (os error 28)"), "is full"),
        (OSError(errno.EROFS, "read-only"), "no permission to write"),
    ],
)
def test_a_cache_that_cannot_be_written(hub, monkeypatch, error, message):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(file_download, "http_get", fail)
    with pytest.raises(OSError, match=f"{message}.*HF_HUB_CACHE"):
        models.load("owner/name")


def test_offline_mode_is_named(hub, monkeypatch):
    def offline(*_, **__):
        raise huggingface_hub.errors.OfflineModeIsEnabled

    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", offline)
    with pytest.raises(OSError, match="HF_HUB_OFFLINE"):
        models.load("owner/name")


@pytest.mark.parametrize("load", [models.load, models.load_tokenizer])
def test_a_folder_of_only_gguf_files(hub, tmp_path, load):
    hub.files = {"config.json": b"{}", "a[1].gguf": b"", "Q8_0/b.gguf": b""}
    (folder := tmp_path / "local").joinpath("Q8_0").mkdir(parents=True)
    for name, data in hub.files.items():
        (folder / name).write_bytes(data)
    for source in (folder, "owner/name"):
        with pytest.raises(FileNotFoundError, match=rf"as in {source}/Q8_0/b.gguf \(or a\[1\]"):
            load(source)
    with pytest.raises(ValueError, match="not a GGUF file"):  # so it was fetched
        load("owner/name/a[1].gguf")


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "tokenizer.json", "chat_template.jinja", "m.gguf"]
)
def test_a_git_lfs_pointer(tmp_path, name):
    path = edited_copy("qwen3", tmp_path) / name
    path.write_text(POINTER)
    source = path if name == "m.gguf" else path.parent
    with pytest.raises(ValueError, match=f"{name}: this is a git-LFS pointer.*git lfs pull"):
        models.load_tokenizer(source)
        models.load(source)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "m.gguf"])
def test_a_web_page_saved_in_place_of_a_file(tmp_path, name):
    path = edited_copy("qwen3", tmp_path) / name
    path.write_text('<!doctype html>\n<html class="">\n<head></head></html>')
    with pytest.raises(ValueError, match=f"{name}: this is a web page.*/resolve/"):
        models.load(path if name == "m.gguf" else path.parent)


@pytest.mark.parametrize("name", ["model.safetensors", "generation_config.json"])
def test_a_broken_link_is_not_taken_for_a_missing_file(tmp_path, name):
    folder = edited_copy("qwen3", tmp_path)
    (folder / name).unlink()
    for link in (name, "README.md"):
        (folder / link).symlink_to("../../blobs/0")
    with pytest.raises(FileNotFoundError, match=f"{name}: this is a link.*cp -L"):
        models.load(folder)


@pytest.mark.parametrize("inner", [".", "snapshots"])
def test_the_folder_above_a_model(tmp_path, inner):
    folder = edited_copy("qwen3", tmp_path / inner)
    with pytest.raises(FileNotFoundError, match=f"config.json is missing; did you mean {folder}"):
        models.load(tmp_path)
