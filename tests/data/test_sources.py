import gzip
import os
import re
import shutil
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.datasets.mnist import read_image_file

from fcnn_lightning import InputError, train
from fcnn_lightning.data.sources import SAMPLE, load_source

from ..recipes import FULL_SET, SMALL
from .writers import as_text, idx_bytes, png, put, table, write_idx, write_parquet, write_pictures


@pytest.fixture
def splits(sample):
    """Sorted by class, which is the only order that folders of pictures can keep."""
    parts = (sample.train[:60], sample.test[:30])
    parts = [part[part.labels.argsort(stable=True)] for part in parts]
    return [(part.images.numpy(), part.labels.numpy()) for part in parts]


def write_csv(train, test):
    put("d/fashion-mnist_train.csv", as_text(table(*train)))
    put("d/fashion-mnist_test.csv", as_text(table(*test)))


def zipped(write):
    def write_zip(train, test):
        write(train, test)
        shutil.make_archive("archive", "zip", "d")
        shutil.rmtree("d")
        put("d/archive.zip", Path("archive.zip").read_bytes())

    return write_zip


def write_npz(train, test, convert=lambda x: x):
    Path("d").mkdir()
    np.savez("d/data.npz", x_train=convert(train[0]), y_train=train[1], x_test=convert(test[0]), y_test=test[1])


def write_shards(train, test):
    write_parquet("d/data/train-00000-of-00002.parquet", train[0][:25], train[1][:25])
    write_parquet("d/data/train-00001-of-00002.parquet", train[0][25:], train[1][25:])
    write_parquet("d/data/test-00000-of-00001.parquet", *test)


def write_folders(train, test):
    write_pictures("d/train", *train)
    write_pictures("d/test", *test)
    put("d/train/0/.DS_Store", "junk")


FORMS = {
    "idx": (lambda *s: write_idx("d", *s), "d"),
    "idx by one file": (lambda *s: write_idx("d", *s), "d/train-images-idx3-ubyte.gz"),
    "idx with dots": (lambda *s: write_idx("d", *s, dot=".", suffix=""), "d"),
    "torchvision": (lambda *s: [write_idx("d/FashionMNIST/raw", *s, suffix=end) for end in ("", ".gz")], "d"),
    "keras": (lambda *s: write_idx("d/datasets/fashion-mnist", *s), "d"),
    "csv": (write_csv, "d"),
    "csv by one file": (write_csv, "d/fashion-mnist_train.csv"),
    "zip": (zipped(write_csv), "d/archive.zip"),
    "zip in a folder": (zipped(write_csv), "d"),
    "zip beside its content": (lambda *s: (zipped(write_csv)(*s), write_csv(*s)), "d"),
    "npz": (write_npz, "d/data.npz"),
    "npz of flat floats": (lambda *s: write_npz(*s, lambda x: x.reshape(-1, 784) / 255), "d"),
    "parquet": (write_shards, "d"),
    "pictures": (write_folders, "d"),
    "zipped pictures": (zipped(write_folders), "d/archive.zip"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tensors(form, splits):
    write, source = FORMS[form]
    write(*splits)
    found = load_source(source)
    for split, (images, labels) in zip((found.train, found.test), splits):
        np.testing.assert_array_equal(split.images, images)
        np.testing.assert_array_equal(split.labels, labels)
    assert f"{os.sep}d{os.sep}" in found.origin


def test_two_forms_are_not_mixed(splits, capsys):
    write_idx("d", *splits)
    for path in Path("d").glob("t10k*"):
        path.unlink()
    write_csv(splits[0], splits[0])
    found = load_source("d")
    assert "ubyte" not in found.origin
    assert "leaving IDX aside" in capsys.readouterr().err


def test_two_sets_of_one_form_are_not_guessed_between(splits):
    write_idx("d/KMNIST/raw", *splits)
    write_idx("d/MNIST/raw", *splits)
    with pytest.raises(InputError, match="cannot choose between"):
        load_source("d")


def test_other_data_is_not_called_fashion_mnist_and_is_refused_by_an_old_folder(splits):
    write_idx("fashion-mnist", *splits)
    settings = SMALL | {"data.source": "./fashion-mnist"}
    run = train("cpu", settings, run_dir="run")
    assert run.result["dataset"] == str(Path("fashion-mnist").absolute())
    assert run.class_names == list("0123456789")
    write_idx("fashion-mnist", splits[0], splits[0])
    with pytest.raises(InputError, match="other images"):
        train("cpu", settings, run_dir="run")
    with pytest.raises(InputError, match="no longer holds"):
        run.evaluate()


def test_words_mixed_sizes_and_a_missing_test_split(capsys):
    for n in range(40):
        put(f"d/{'cat' if n % 2 else 'Dog'}/{n}.png", png(np.full((10, 6) if n else (30, 30), n, np.uint8)))
    found = load_source("d")
    assert (found.class_names, found.image_shape, len(found.test)) == (("Dog", "cat"), (10, 6), 6)
    assert (found.train.labels == found.train.images[:, 5, 3] % 2).all()
    assert "no test split" in capsys.readouterr().err
    assert load_source("d").fingerprint == found.fingerprint


def test_a_competitions_layout_trains_on_its_labelled_file(splits):
    put("d/classes.csv", "0,shirt")
    put("d/data/TrainData.csv", as_text(table(*splits[0])))
    put("d/data/TestData.csv", as_text(row[1:] for row in table(*splits[1])))
    assert (len((found := load_source("d")).train), len(found.test)) == (51, 9)


def test_photos_are_shrunk_as_they_are_read():
    write_pictures("d", np.zeros((4, 600, 300), np.uint8), "abab")
    assert load_source("d").image_shape == (64, 32)


def test_a_test_label_that_training_lacks_is_named(splits):
    write_csv(splits[0], (splits[1][0], splits[1][1] + 1))
    with pytest.raises(InputError, match=r"_test\.csv: the label 10"):
        load_source("d")


HUGE = bytes([0, 0, 8, 3]) + struct.pack(">3I", 2_000_000, 28, 28)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda good: good[: len(good) // 2], "cut off"),
        (lambda good: b"", "empty"),
        (lambda good: b"<!DOCTYPE html><html>403", "web page"),
        (lambda good: gzip.compress(idx_bytes(np.zeros((59, 28, 28)))), "59 images"),
        (lambda good: gzip.compress(HUGE + b"abc"), "holds 3"),
        (lambda good: bytes([0, 0, 8, 3]) + b"\xff" * 12, "the limit"),
        (lambda good: gzip.decompress(good) + b"x", "holds more"),
    ],
)
def test_a_broken_file_is_named_without_allocating_what_it_claims(damage, message, splits):
    write_idx("d", *splits)
    file = Path("d/train-images-idx3-ubyte.gz")
    file.write_bytes(damage(file.read_bytes()))
    tracemalloc.start()
    with pytest.raises(InputError, match=f"{re.escape(str(file))}.*{message}"):
        load_source("d")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


@pytest.mark.parametrize("name", ["x.npz", "x.parquet", "x.zip", "x.csv", "a/x.png"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 not really", b"<html>"])
def test_junk_under_any_name_is_named(name, content):
    put(f"d/{name}", content)
    with pytest.raises(InputError, match=re.escape(str(Path(name)))):
        load_source("d")


def test_an_npz_may_neither_lie_nor_hold_objects():
    np.savez("objects.npz", x_train=np.array([{}]), y_train=[0])
    with pytest.raises(InputError, match=r"x_train\.npy cannot be read"):
        load_source("objects.npz")
    with zipfile.ZipFile("lying.npz", "w") as archive, archive.open("x_train.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (10**6, 28, 28)})
    with pytest.raises(InputError, match="more than it holds"):
        load_source("lying.npz")


def test_a_file_past_the_limit_is_refused_unread():
    with open("huge.csv", "wb") as file:
        file.truncate(9 * 2**30)
    with pytest.raises(InputError, match="the limit is"):
        load_source("huge.csv")


@pytest.mark.full_data
def test_the_full_set_is_recognised_by_content_and_holds_the_sample(sample):
    found = load_source(str(FULL_SET))
    assert (found.name, found.class_names[9]) == ("fashion-mnist", "Ankle boot")
    raw = put("images", gzip.decompress((FULL_SET / "t10k-images-idx3-ubyte.gz").read_bytes()))
    assert torch.equal(found.test.images, read_image_file(str(raw)))
    assert torch.equal(found.test.images[:500], sample.test.images[:500])
    assert SAMPLE.stat().st_size < 2e6
