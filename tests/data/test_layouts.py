"""Layouts of public data sets and common scripts: each is read right, or refused for its true cause."""

import gzip
import io
import shutil
import struct
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from fcnn_lightning import InputError, Run, train
from fcnn_lightning.data.sources import from_memory, load_source

from ..recipes import SMALL, weights
from .writers import as_text, idx_bytes, png, put, table, write_parquet, write_pictures

NAMES = ("train", "test")


@pytest.fixture
def splits(sample):
    parts = [part[part.labels.argsort(stable=True)] for part in (sample.train[:60], sample.test[:30])]
    return [(part.images.numpy(), part.labels.numpy()) for part in parts]


def save(path, *unnamed, **named):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.save(path, *unnamed) if path.endswith(".npy") else np.savez(path, *unnamed, **named)


def parquet(path, columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


def encoded(array, kind):
    Image.fromarray(array).save(content := io.BytesIO(), kind)
    return content.getvalue()


def drawn(draw, kind="PNG"):
    return lambda name, x, y: [put(f"d/{name}/{y[n]}/{n}.{kind}", encoded(draw(x[n]), kind)) for n in range(len(x))]


def flat(name, x, y, folder=None, prefix=""):
    return [put(f"d/{folder or name}/{prefix}{n}.png", png(image)) for n, image in enumerate(x)]


def listing(path, y, cell="{}", header=(("id", "label"),)):
    put(path, as_text([*header, *((cell.format(n), str(label)) for n, label in enumerate(y))]))


def qmnist(name, x, y):
    put(f"d/qmnist-{name}-images-idx3-ubyte.gz", gzip.compress(idx_bytes(x)))
    columns = np.c_[y, np.ones((len(y), 7))].astype(">i4")
    put(f"d/qmnist-{name}-labels-idx2-int", bytes([0, 0, 12, 2]) + struct.pack(">2I", len(y), 8) + columns.tobytes())


def halves(x, y):
    return enumerate([(x[:20], y[:20]), (x[20:], y[20:])])


LAYOUTS = {
    "longer folder names": lambda name, x, y: write_pictures(f"d/seg_{name}/{name}ing_set", x, y),
    "classes above splits": lambda name, x, y: [put(f"d/{y[n]}/{name}/{n}.png", png(x[n])) for n in range(len(x))],
    "a table a split": lambda name, x, y: (flat(name, x, y), listing(f"d/{name}Labels.csv", y)),
    "tables give the split": lambda name, x, y: (
        flat(name, x, y, "images", name),
        listing(f"d/{name}.csv", y, name + "{}.png", ()),
    ),
    "tables in the folders": lambda name, x, y: (
        flat(name, x, y, f"{name}/images"),
        listing(f"d/{name}/labels.csv", y, "images/{}.png"),
    ),
    "float tiff": drawn(lambda a: a.astype(np.float32) / 255, "TIFF"),
    "float tiff to 255": drawn(lambda a: a.astype(np.float32), "TIFF"),
    "10 bits in 16": drawn(lambda a: a.astype(np.uint16) * 4),
    "12 bits in 16": drawn(lambda a: (a / 255 * 4095).round().astype(np.uint16)),
    "cut-outs": drawn(lambda a: np.dstack([a, a, a, (a > 0).astype(np.uint8) * 255])),
    "numbered shards": lambda name, x, y: [
        write_parquet(f"d/{name}/000{n}.parquet", *part) for n, part in halves(x, y)
    ],
    "a picture column": lambda name, x, y: parquet(
        f"d/{name}.pq", {"id": range(len(y)), "img": list(map(png, x)), "kind": y}
    ),
    "pixel columns": lambda name, x, y: parquet(
        f"d/{name}.pq", {f"pixel{n}": c for n, c in enumerate(x.reshape(-1, 784).T)} | {"class": y.astype(str)}
    ),
    "pixel lists": lambda name, x, y: parquet(f"d/{name}.parquet", {"pixels": x.tolist(), "label": y}),
    "colour": lambda name, x, y: save(f"d/{name}.npz", images=np.repeat(x[..., None], 3, -1), labels=y[:, None]),
    "channels first": lambda name, x, y: save(
        f"d/{name}.npz", data=np.repeat(x[:, None], 3, 1) / 255, target=y, ids=y * 7
    ),
    "npy": lambda name, x, y: (save(f"d/X_{name}.npy", x), save(f"d/y_{name}.npy", np.eye(10)[y])),
    "npy in folders": lambda name, x, y: (save(f"d/{name}/images.npy", x), save(f"d/{name}/labels.npy", y)),
    "four npz": lambda name, x, y: (save(f"d/k49-{name}-imgs.npz", x), save(f"d/k49-{name}-labels.npz", y)),
    "unnamed arrays": lambda name, x, y: save(f"d/{name}_data.npz", y, x),
    "npz shards": lambda name, x, y: [save(f"d/{name}_{n + 1}.npz", x=a, y=b) for n, (a, b) in halves(x, y)],
    "qmnist": qmnist,
}


def assert_read(found, splits):
    for split, (images, labels) in zip((found.train, found.test), splits):
        np.testing.assert_array_equal(split.images, images)
        np.testing.assert_array_equal(split.labels, labels)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("packed", ["", "gztar", "zip"])
def test_each_layout_gives_the_same_tensors(layout, packed, splits):
    for name, split in zip(NAMES, splits):
        LAYOUTS[layout](name, *split)
    assert_read(load_source(shutil.make_archive("archive", packed, ".", "d") if packed else "d"), splits)


@pytest.mark.parametrize(
    "names",
    ["train_images train_labels test_images test_labels", "trainX trainY testX testY", "xtrain ytrain xtest ytest"],
)
def test_arrays_are_known_by_their_usual_names(names, splits):
    save("set.npz", **dict(zip(names.split(), [*splits[0], *splits[1]])), class_names=np.array(["a", "b"]))
    assert_read(load_source("set.npz"), splits)


def test_one_file_finds_its_partners_whose_names_differ_by_more_than_the_split(splits):
    for name, split in zip(("mnist_train_small", "mnist_test"), splits):
        put(f"d/{name}.csv", as_text(table(*split)))
    for name, split in zip(NAMES, splits):
        put(f"d/housing_{name}.csv", "a,b\n1,2\n")
        LAYOUTS["four npz"](name, *split)
    assert_read(load_source("d/mnist_train_small.csv"), splits)
    assert_read(load_source("d/k49-train-imgs.npz"), splits)


def test_a_run_from_before_its_test_file_was_found_keeps_its_own_split(splits):
    put("mnist_train_small.csv", as_text(table(*splits[0])))
    run = train("cpu", settings := SMALL | {"data.source": "mnist_train_small.csv"}, run_dir="run")
    put("mnist_test.csv", as_text(table(*splits[1])))
    assert Run.open("run").evaluate().count == 9 and train("cpu", settings, run_dir="run").result == run.result


@pytest.mark.parametrize(
    "folders", [NAMES, ("train_images", "test_images"), ("cats_train", "cats_test"), ("train", "test", "extra")]
)
def test_a_splits_folder_is_never_a_class(folders, splits):
    for folder in folders:
        flat(folder, *splits[1])
    listing("d/sample_submission.csv", splits[1][1])
    with pytest.raises(InputError, match="a folder of its own, as in train/cat"):
        load_source("d")


def test_a_train_can_be_a_class_and_a_competitions_test_pictures_take_no_training_labels(splits):
    write_pictures("vehicles", splits[0][0], ["train", "car", "test_tube"] * 20)
    assert load_source("vehicles").class_names == ("car", "test_tube", "train")
    for name, split in zip(NAMES, splits):
        flat(name, *split)
    listing("d/trainLabels.csv", splits[0][1])
    assert (len((found := load_source("d")).train), len(found.test)) == (51, 9)


def test_empty_pictures_are_skipped_and_named_together(splits, capsys):
    for name, split in zip(NAMES, splits):
        write_pictures(f"d/{name}", *split)
        put(f"d/{name}/0/blank.png", b"")
    assert_read(load_source("d"), splits)
    assert capsys.readouterr().err.count("blank.png") == 2


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda x, y: put("d/fer.csv", "emotion,pixels\n1," + " ".join(["7"] * 784)), "separated by spaces"),
        (lambda x, y: put("d/set.h5", "x"), r"set\.h5 is in none of the forms"),
        (
            lambda x, y: [write_parquet(f"d/train-0000{n}-of-00003.parquet", x, y) for n in (0, 2)],
            "number 1 is missing",
        ),
        (lambda x, y: save("d/set.npz", foo=x, ids=np.arange(60)), "has no labels"),
        (lambda x, y: save("d/set.npz", foo=x, bar=x, y=y), "cannot choose between"),
        (lambda x, y: (flat("train", x, y), listing("d/train.csv", y[:-1])), r"59\.png: the label is missing"),
        (lambda x, y: (flat("train", x, y), flat("test", x, y), listing("d/labels.csv", y)), "may be"),
        (lambda x, y: drawn(lambda a: a.astype(np.float32) / 127.5 - 1, "TIFF")("train", x, y), "pixel value -1"),
    ],
)
def test_what_is_not_read_is_refused_for_its_true_cause(write, message, splits):
    write(*splits[0])
    with pytest.raises(InputError, match=message):
        load_source("d")


@pytest.mark.parametrize("layout", ["12 bits in 16", "cut-outs"])
def test_one_dark_picture_gets_the_pixel_range_and_the_background_of_the_training_set(layout, splits):
    for name, split in zip(NAMES, splits):
        LAYOUTS[layout](name, *split)
    run, dark = train("cpu", SMALL | {"data.source": "d"}), splits[1][0][:1] // 5
    LAYOUTS[layout]("new", dark, [0])
    assert run.predict("d/new/0/0.PNG")[0].probability == run.predict(dark)[0].probability
    assert run.evaluate("d/new").loss == run.evaluate((dark, [0])).loss


def test_upright_pictures_are_turned_for_a_model_of_emnist(sample, capsys):
    for name, part in zip(NAMES, (sample.train[:600], sample.test[:100])):
        put(f"d/emnist-letters-{name}-images-idx3-ubyte", idx_bytes(part.images.mT.numpy()))
        put(f"d/emnist-letters-{name}-labels-idx1-ubyte", idx_bytes(part.labels.numpy() + 1))
    write_pictures("upright", part.images.numpy(), (part.labels + 1).tolist())
    run = train("cpu", SMALL | {"data.source": "d"})
    assert "stored transposed" in capsys.readouterr().err
    guesses = run.predict("upright")
    hits = sum(Path(guess.input).parent.name == str(guess.label) for guess in guesses)
    assert hits / 100 == run.evaluate("upright").accuracy == run.result["test_accuracy"] > 0.3


def test_copies_of_training_images_are_counted(run, sample, capsys):
    images, labels = torch.cat([sample.train.images[:25], sample.test.images[:75]]), torch.arange(100) % 10
    assert run.evaluate((images[25:], labels[25:])).copies == 0 and "copies" not in capsys.readouterr().err
    assert run.evaluate((images, labels)).copies == 25 and "25 of the 100 test images" in capsys.readouterr().err
    from_memory(((sample.train.images, sample.train.labels), (images, labels)))
    assert "25 of the 100 test images" in capsys.readouterr().err


def test_data_in_memory_is_read_as_files_are(splits):
    datasets = [TensorDataset(torch.from_numpy(x)[:, None] / 255, torch.from_numpy(y)) for x, y in splits]
    pictures = [(list(map(Image.fromarray, x)), y.tolist()) for x, y in splits]
    for data in (splits, datasets, pictures):
        assert_read(from_memory(data), splits)
    assert from_memory(splits[0]).fingerprint == from_memory(datasets[0]).fingerprint
    x, y = splits[0]
    for data, message in (
        ((x, y[:5]), "60 images but 5 labels"),
        (DataLoader(datasets[0]), r"its \.dataset"),
        ((x / 99 - 1, y), "Normalize"),
    ):
        with pytest.raises(InputError, match=message):
            from_memory(data)


def test_a_run_on_data_in_memory_is_a_whole_run(splits):
    save("set.npz", x_train=splits[0][0], y_train=splits[0][1], x_test=splits[1][0], y_test=splits[1][1])
    run = train("cpu", SMALL, data=splits, run_dir="run")
    assert torch.equal(weights("run"), weights(train("cpu", SMALL | {"data.source": "set.npz"}).path))
    Path("run/test.npz").write_bytes(b"")
    train("cpu", SMALL, data=splits, run_dir="run")
    assert Run.open("run").evaluate().accuracy == run.result["test_accuracy"]
    assert Run.open("run").evaluate(splits[0]).copies == 60 and run.extend(1).result["epochs"] == 3
    with pytest.raises(InputError, match=r"data=\.\.\."):
        train("run/config.yaml")


@pytest.mark.parametrize("folders", [("train", "holdout"), ("train", "eval"), ("mytrain", "mytest")])
def test_folders_that_only_seem_splits_are_no_classes_either(folders, splits):
    for folder, (x, y) in zip(folders, splits):
        flat(folder, x, y)
    with pytest.raises(InputError, match="a split's folder is not a class"):
        load_source("d")


def test_an_unused_table_missing_pictures_and_missing_shards_are_named(splits, capsys):
    x, y = splits[0]
    flat("a", x[:30], y), flat("b", x[30:], y, prefix="b"), listing("d/labels.csv", y)
    load_source("d")
    assert "labels.csv aside: folders give the classes" in capsys.readouterr().err
    shutil.rmtree("d/b")
    load_source("d")
    assert "lists 30 picture(s) that are not there, such as '30'" in capsys.readouterr().err
    for n, (images, labels) in halves(x, y):
        parquet(f"e/train-0000{n}-of-00003.parquet", {"image": [png(image) for image in images], "label": labels})
    load_source("e")
    assert "one of 3 shards, of which only 2" in capsys.readouterr().err


def test_names_beside_the_labels_are_passed_over_and_unnamed_arrays_are_no_shards(splits):
    (x, y), test = splits
    save("a.npz", images=x, labels=y, label_names=np.array(list("abcdefghij")), image_ids=np.arange(60))
    assert len(load_source("a.npz").train) == 51
    save("b.npz", x, y, *test)
    with pytest.raises(InputError, match="Save only x_train"):
        load_source("b.npz")


def test_one_outlier_that_darkens_a_wide_set_gets_a_notice(splits, capsys):
    drawn(lambda image: image.astype(np.uint16) * 4)("train", *splits[0])
    put("d/train/0/hot.png", encoded(np.full((28, 28), 65535, np.uint16), "PNG"))
    load_source("d")
    assert "white is 65535 in their set: they are dark" in capsys.readouterr().err


def test_evaluate_takes_a_val_split_and_turns_emnists_files(run, splits):
    (x, y), (xt, yt) = splits
    save("a.npz", x_train=x, y_train=y, x_val=xt, y_val=yt)
    put("e/emnist-digits-test-images-idx3-ubyte", idx_bytes(xt.swapaxes(1, 2).copy()))
    put("e/emnist-digits-test-labels-idx1-ubyte", idx_bytes(yt.astype(np.uint8)))
    assert run.evaluate("a.npz").accuracy == run.evaluate("e").accuracy == run.evaluate((xt, yt)).accuracy
    assert [p.label for p in run.predict("e")] == [p.label for p in run.predict(xt)]


def test_training_pictures_are_known_for_copies_though_they_were_resized(splits, capsys):
    sides = iter([30, 30, 40] * 30)
    for name, (x, y) in zip(NAMES, splits):
        drawn(lambda image: np.array(Image.fromarray(image).resize((next(sides),) * 2)))(name, x, y)
    train("cpu", SMALL | {"data.source": "d"}).evaluate("d/train")
    assert "60 of the 60 test images" in capsys.readouterr().err
