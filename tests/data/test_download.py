import gzip
import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from fcnn_lightning import InputError, train
from fcnn_lightning.data.reading import cache, catalog, download
from fcnn_lightning.data.sources import load_source

from ..recipes import SMALL, snapshot
from .writers import idx_bytes, put, write_idx

IMAGES, LABELS = np.random.RandomState(0).randint(256, size=(20, 28, 28)), np.arange(20) % 10
CONTENT = dict(zip(catalog.FILES, map(idx_bytes, (IMAGES, LABELS, IMAGES[:10], LABELS[:10]))))


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    """A loopback server, where the first part of the path says how it misbehaves."""
    requests, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            _, manner, name = self.path.split("/")
            body = gzip.compress(CONTENT[name.removesuffix(".gz")], mtime=0)
            body = {"html": b"<html>Sign in</html>", "wrong": gzip.compress(idx_bytes(IMAGES[::-1]))}.get(manner, body)
            self.send_response(403 if manner == "forbidden" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:20] if manner in ("cut", "stall") else body)
            if manner == "stall":
                over.wait(30)

        def log_message(self, *args):
            pass

    checksums = [hashlib.sha256(content).hexdigest() for content in CONTENT.values()]
    monkeypatch.setattr(catalog, "FASHION_MNIST", replace(catalog.FASHION_MNIST, checksums=checksums, mirrors=()))
    monkeypatch.setattr(cache, "SYSTEM_FOLDER", tmp_path / "system")
    monkeypatch.setattr(download, "STALL_SECONDS", 2)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def address(manner):
            return f"http://127.0.0.1:{server.server_port}/{manner}"

        address.requests = requests
        yield address
        over.set()
        server.shutdown()


@pytest.mark.parametrize("manner", ["forbidden", "cut", "stall", "html", "wrong"])
def test_a_bad_mirror_is_tried_once_and_the_download_is_cached(mirror, manner):
    found = load_source("fashion-mnist", "root", mirrors=[mirror(manner), mirror("good")])
    np.testing.assert_array_equal(found.train.images, IMAGES)
    assert sorted(path.name for path in snapshot("root")) == sorted(f"{name}.gz" for name in CONTENT)
    assert load_source("fashion-mnist", "root", mirrors=[mirror("good")]).name == "fashion-mnist"
    assert len(mirror.requests) == 5


def test_a_broken_cached_file_is_fetched_again(mirror):
    load_source("fashion-mnist", "root", mirrors=[mirror("good")])
    good = snapshot("root")
    put("root/FashionMNIST/raw/t10k-images-idx3-ubyte.gz", b"\x1f\x8b half")
    load_source("fashion-mnist", "root", mirrors=[mirror("good")])
    assert snapshot("root") == good


def test_other_data_under_the_same_names_is_not_overwritten(mirror):
    write_idx("root/FashionMNIST/raw", (IMAGES[::-1], LABELS[::-1]), (IMAGES, LABELS))
    theirs = snapshot("root")
    np.testing.assert_array_equal(load_source("fashion-mnist", "root", mirrors=[mirror("good")]).train.images, IMAGES)
    assert snapshot("root/FashionMNIST/raw") == theirs
    assert load_source("fashion-mnist", "root", download=False).name == "fashion-mnist"


def test_two_first_starts_at_once(mirror):
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda _: load_source("fashion-mnist", "root", mirrors=[mirror("good")]), range(2)))
    assert [images.name for images in found] == ["fashion-mnist"] * 2
    assert len(snapshot("root")) == 4


def test_the_sample_stands_in_loudly(mirror, capsys):
    run = train("cpu", SMALL | {"data.source": "fashion-mnist", "data.mirrors": [mirror("forbidden")]})
    out, err = capsys.readouterr()
    assert run.result["dataset"] == "sample"
    assert "403" in err and "SAMPLE" in err and "SAMPLE" in out
    assert not Path("cache").exists()


def test_kmnist_is_checked_against_torchvisions_sums_and_has_no_stand_in(mirror, monkeypatch):
    with pytest.raises(InputError, match="wrong checksum"):
        load_source("kmnist", "root", mirrors=[mirror("good")])
    sums = [(f"{name}.gz", hashlib.md5(gzip.compress(c, mtime=0)).hexdigest()) for name, c in CONTENT.items()]
    monkeypatch.setattr("torchvision.datasets.KMNIST.resources", sums)
    monkeypatch.setattr(catalog, "FASHION_MNIST", replace(catalog.FASHION_MNIST, checksums=["other"] * 4))
    found = load_source("kmnist", "root", mirrors=[mirror("good")])
    assert (found.name, found.class_names[0]) == ("kmnist", "o")
