import gzip
import hashlib
import http.server
import threading
import types

import numpy as np
import pytest

from jsc import datasets
from jsc.datasets import named
from tests.datasets.writers import assert_is_idx_set, idx_files, tar, write


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Serves `files` on loopback, in place of every named set's address."""
    state = types.SimpleNamespace(files=idx_files(), requests=[], missing_bytes=0)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(name := self.path[1:])
            if name not in state.files:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(state.files[name]) + state.missing_bytes))
            self.end_headers()
            self.wfile.write(state.files[name])

    sums = {name: hashlib.sha256(content).hexdigest() for name, content in state.files.items()}
    monkeypatch.delenv("JSC_DATA_DIR", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache" / name)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        for name, source in named.SOURCES.items():
            source = source._replace(url=f"http://127.0.0.1:{httpd.server_port}/")
            source = source._replace(checksums=sums) if "mnist" in name else source
            monkeypatch.setitem(named.SOURCES, name, source)
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        yield state
        httpd.shutdown()


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist"])
def test_downloads_once(server, tmp_path, name):
    for _ in range(2):
        assert_is_idx_set(datasets.load(name))
    assert sorted(server.requests) == sorted(server.files)
    assert {path.name for path in (tmp_path / "cache/jsc" / name).iterdir()} == set(server.files)


@pytest.mark.parametrize("fault", ["dropped", "short", "absent"])
def test_failed_download_leaves_nothing_and_can_be_repeated(server, tmp_path, fault):
    name = "train-images-idx3-ubyte.gz"
    server.files[name] = server.files[name][:-10]
    server.missing_bytes = 10 * (fault == "dropped")
    if fault == "absent":
        del server.files[name]
    with pytest.raises(datasets.DownloadError, match=rf"(?s){name}.*JSC_DATA_DIR"):
        datasets.load("mnist", tmp_path)
    assert not list((tmp_path / "mnist").iterdir())
    server.files, server.missing_bytes = idx_files(), 0
    assert_is_idx_set(datasets.load("mnist", tmp_path))


def test_local_copies_need_no_download_or_checksum(server, tmp_path, monkeypatch):
    recompressed = {n: gzip.compress(gzip.decompress(c), 1) for n, c in idx_files().items()}
    write(tmp_path / "mnist", recompressed)
    write(tmp_path / "fashion-mnist", {n[:-3]: gzip.decompress(c) for n, c in idx_files().items()})
    monkeypatch.setenv("JSC_DATA_DIR", str(tmp_path))
    assert_is_idx_set(datasets.load("mnist"))
    assert_is_idx_set(datasets.load("fashion_mnist"))
    monkeypatch.setenv("JSC_DATA_DIR", str(tmp_path / "elsewhere"))
    assert_is_idx_set(datasets.load("mnist", data_dir=tmp_path))
    assert_is_idx_set(datasets.load("mnist", data_dir=tmp_path / "mnist"))
    assert not server.requests


def test_one_set_never_stands_in_for_another(server, tmp_path):
    server.files = {}
    with pytest.raises(datasets.DownloadError):
        datasets.load("fashion_mnist", write(tmp_path / "mnist", idx_files()))


def test_unknown_name_lists_the_choices():
    with pytest.raises(FileNotFoundError, match=r"'minst'.*mnist, fashion_mnist, cifar10"):
        datasets.load("minst")


def test_cifar10(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), dtype=np.uint8)
    names = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
    batches = {
        f"cifar-10-batches-bin/{names[i]}.bin": bytes([i])
        + b"".join(images[i, :, :, colour].tobytes() for colour in range(3))
        for i in (3, 0, 5, 2, 1, 4)
    }
    archive = tmp_path / "cifar10/cifar-10-binary.tar.gz"
    write(archive.parent, {archive.name: tar(batches | {"../readme.html": b"hello"})})
    for data in (datasets.load("cifar10", tmp_path), datasets.load(archive)):
        np.testing.assert_allclose(data.x_train, images[:5] / 255, rtol=1e-7)
        np.testing.assert_allclose(data.x_test, images[5:] / 255, rtol=1e-7)
        assert (data.y_train.tolist(), data.y_test.tolist()) == ([0, 1, 2, 3, 4], [5])
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [archive]

    for content, message in [
        (tar(batches)[:-4], "truncated"),
        (tar(batches)[:5000], "truncated"),
        (tar({"cifar-10-batches-py/data_batch_1": b"a pickle"}), "binary version"),
    ]:
        archive.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            datasets.load(archive)
