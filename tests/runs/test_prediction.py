import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import TensorDataset

from fcnn_lightning import InputError, train
from fcnn_lightning.data.appearance import Appearance
from fcnn_lightning.data.sources import load_source

from ..commands import call, python
from ..data.writers import as_text, idx_bytes, png, put, table


@pytest.fixture
def known(run, sample):
    images = sample.test.images[:200]
    return images.numpy(), run.model(images).argmax(1).tolist()


def labels(run, *inputs, **options):
    return [prediction.label for prediction in run.predict(inputs, **options)]


def test_pngs_and_unlabelled_tables_get_the_test_sets_predictions_in_order(run, known):
    images, expected = known
    for n, image in enumerate(images):
        put(f"pictures/{n}.png", png(image))
    put("rows.csv", as_text(row[1:] for row in table(images, expected)))
    put("t10k-images-idx3-ubyte", idx_bytes(images))
    np.savez("rows.npz", x_test=images)
    assert labels(run, "pictures", "rows.csv", "t10k-images-idx3-ubyte", "rows.npz") == expected * 4


def enlarged(image, resample=Image.Resampling.BICUBIC):
    return Image.fromarray(image).resize((224, 224), resample)


def on_white(image, path):
    ImageOps.invert(enlarged(image)).convert("RGB").save(path, "JPEG")


def turned(image, path):
    (exif := Image.Exif())[0x0112] = 6
    enlarged(image).rotate(90).save(path, "JPEG", exif=exif)


def cut_out(image, path):
    Image.merge("LA", [Image.new("L", (224, 224), 0), enlarged(image)]).save(path, "PNG")


def off_centre_on_grey(image, path):
    (sheet := Image.new("L", (500, 320), 255)).paste(ImageOps.invert(enlarged(image)), (40, 70))
    sheet.point(lambda value: value * 0.85).save(path, "PNG")


def badly_lit_with_a_speck_and_a_frame(image, path):
    (sheet := Image.new("L", (500, 320), 255)).paste(ImageOps.invert(enlarged(image)), (40, 70))
    pixels = np.array(sheet) * np.linspace(1, 0.8, 320)[:, None]
    pixels[20:22, 470:472] = 0
    ImageOps.expand(Image.fromarray(pixels.astype(np.uint8)), 1, 128).save(path, "PNG")


def sixteen_bits(image, path):
    Image.fromarray(image.astype(np.uint16) * 257).save(path, "PNG")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("save", "share"),
    [
        (on_white, 0.95),
        (turned, 0.95),
        (cut_out, 0.95),
        (off_centre_on_grey, 0.8),
        (badly_lit_with_a_speck_and_a_frame, 0.75),
        (sixteen_bits, 1),
    ],
)
def test_real_pictures_keep_their_predictions(save, share, run, known):
    for n, image in enumerate(known[0]):
        save(image, f"{n}.jpg")
    put("predictions.csv", "")
    assert np.mean(np.equal(labels(run, "."), known[1])) >= share


@pytest.mark.slow
@pytest.mark.full_data
def test_the_quick_recipe_keeps_its_predictions_of_enlarged_inverted_jpegs():
    run = train("cpu", {"data.download": False})
    images = load_source("fashion-mnist", download=False).test.images[:1000]
    for n, image in enumerate(images.numpy()):
        on_white(image, put(f"pictures/{n}.jpg", b""))
    assert np.mean(np.equal(labels(run, "pictures"), run.model(images).argmax(1).tolist())) >= 0.95


def test_evaluate_sees_pictures_as_predict_does(run, known):
    for n, (image, label) in enumerate(zip(*known)):
        on_white(image, put(f"classes/{label}/{n}.jpg", b""))
    assert run.evaluate("classes").accuracy >= 0.95


def test_inversion_is_announced_and_can_be_overridden(run, known, capsys):
    put("dark.png", png(255 - known[0][0]))
    put("light.png", png(known[0][0]))
    right = run.predict("light.png")[0].probability
    assert not capsys.readouterr().err
    assert run.predict("dark.png")[0].probability == right
    assert "inverted" in capsys.readouterr().err
    assert (
        run.predict("dark.png", invert=False)[0].probability
        == run.predict("light.png", invert=True)[0].probability
        != right
    )


def test_a_model_of_dark_subjects_inverts_the_other_way(known):
    appearance = Appearance.of(255 - known[0])
    assert appearance.needs_inverting(known[0][0]) and not appearance.needs_inverting(255 - known[0][0])


@pytest.mark.full_data
def test_no_test_image_is_taken_for_an_inverted_one():
    images = load_source("fashion-mnist", download=False).test.images.numpy()
    appearance = Appearance.of(images[:200])
    assert not any(map(appearance.needs_inverting, images))
    assert np.mean([appearance.needs_inverting(image) for image in 255 - images]) > 0.995


def test_unreadable_files_are_named_and_the_rest_predicted(run, known):
    put("=1+1.png", png(known[0][0]))
    put("broken.png", png(known[0][0])[:90])
    status, out, err = call("predict", run.path, "broken.png", "=1+1.png", "missing.png", "--top_k", 2)
    header, first, second = csv.reader(io.StringIO(out))
    assert status == 2 and "broken.png" in err and "missing.png" in err
    assert header == ["input", "label", "class", "probability"]
    assert first[:3] == ["'=1+1.png", str(known[1][0]), run.class_names[known[1][0]]]
    assert float(first[3]) >= float(second[3])
    assert json.loads(call("predict", run.path, "=1+1.png", "--json")[1])[0]["input"] == "=1+1.png"
    assert call("predict", run.path, "=1+1.png", "--top_k", 11)[:2] == (2, "")


@pytest.mark.slow
def test_predicting_does_not_import_lightning(run, known):
    done = python("-X", "importtime", "-m", "fcnn_lightning.predict", run.path, put("a.png", png(known[0][0])))
    assert done.returncode == 0 and Path("a.png").name in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "torch" in imported and not imported & {"lightning", "torchvision", "matplotlib", "scipy"}


def test_a_carriage_return_in_a_name_stays_in_its_cell(run, known):
    out = call("predict", run.path, put("a\rb.png", png(known[0][0])))[1]
    assert [row[0] for row in csv.reader(io.StringIO(out, newline=""))] == ["input", "a\rb.png"]


def test_images_in_memory_get_the_predictions_of_files(run, known):
    images, expected = known[0][:20], known[1][:20]
    tensor, pictures = torch.from_numpy(images), [Image.fromarray(255 - image).convert("RGB") for image in images]
    colour = np.repeat(images[..., None], 3, -1)
    for given in (images, images.reshape(20, -1), tensor[:, None] / 255, list(tensor), colour, pictures):
        assert [guess.label for guess in run.predict(given)] == expected
    for one in (images[0], images[0].flatten(), tensor[:1] / 255, colour[0], pictures[0]):
        assert [(guess.input, guess.label) for guess in run.predict(one)] == [("#0", expected[0])]
    for given in (
        (images, expected),
        (pictures, torch.tensor(expected)),
        TensorDataset(tensor / 255, torch.tensor(expected)),
    ):
        assert run.evaluate(given).accuracy == 1
    with pytest.raises(InputError, match="Leave Normalize out"):
        run.predict(tensor / 127.5 - 1)


def test_invert_takes_the_flags_words_and_an_inverted_array_gets_a_warning(run, sample, capsys):
    images = sample.test.images[:20].numpy()
    pictures = [Image.fromarray(image) for image in images]
    assert run.predict(pictures, invert="no") == run.predict(pictures, invert="auto") == run.predict(images)
    assert run.predict(~images, invert="yes") == run.predict(images) and not capsys.readouterr().err
    with pytest.raises(InputError, match="auto, yes or no"):
        run.predict(pictures, invert="never")
    run.predict(~images), run.evaluate((~images, sample.test.labels[:20]))
    assert capsys.readouterr().err.count("opposite background") == 2
