"""Data that is not a set of grey pictures with classes gets a word, or a refusal that names the way."""

import numpy as np
import pytest
from PIL import Image

from fcnn_lightning import InputError, train
from fcnn_lightning.data.sources import from_memory, load_source
from fcnn_lightning.training.advice import after_training

from ..recipes import SMALL
from .writers import as_text, put, table, write_pictures

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.random((120, 25))


@pytest.fixture
def pictures(sample):
    return sample.train.images[:120].numpy(), sample.train.labels[:120].numpy()


def tinted(x, tint=(1, 0.9, 0.9)):
    return (x[..., None] * np.array(tint)).astype(np.uint8)


DOUBTFUL = {
    "colour": (lambda x, y: (tinted(x), y), "made grey"),
    "colour as floats, channels first": (lambda x, y: (tinted(x).transpose(0, 3, 1, 2) / 255, y), "made grey"),
    "a palette": (lambda x, y: ([Image.fromarray(one).quantize() for one in tinted(x)], y), "made grey"),
    "one coloured picture": (lambda x, y: (np.r_[tinted(x[1:], (1, 1, 1)), tinted(x[:1])], y), "made grey"),
    "measurements": (lambda x, y: (TABLE, y), "rounded to 256 levels"),
    "small measurements": (lambda x, y: (np.where(TABLE > 0.5, 1, TABLE / 1e4), y), "rounded to 256 levels"),
    "counts": (lambda x, y: ((TABLE * 200).astype(int), y), "5x5 picture, but neighbouring pixels are unrelated"),
    "divided twice": (lambda x, y: (x / 255 / 255, y), "only from 0 to 1 of 255"),
    "four bits": (lambda x, y: (x // 16, y), "only from 0 to 15 of 255"),
    "washed out": (lambda x, y: (240 + x // 17, y), "only from 240 to 255"),
    "only the test images divided twice": (lambda x, y: ((x[:60], y[:60]), (x[60:] / 255**2, y[60:])), "usual test"),
    "prices": (lambda x, y: (x, np.arange(120) // 2 * 50), "look like regression targets"),
}
SOUND = {
    "bytes": lambda x, y: (x, y),
    "flat fractions": lambda x, y: (x.reshape(-1, 784) / 255, y),
    "half floats": lambda x, y: ((x / 255).astype(np.float16), y),
    "three decimals": lambda x, y: ((x / 255).round(3), y),
    "black and white": lambda x, y: (x > 100, y),
    "grey in three channels": lambda x, y: (tinted(x, (1, 1, 1)), y),
    "small": lambda x, y: (x[:, 2::4, 2::4], y),
}


@pytest.mark.parametrize("case", DOUBTFUL)
def test_doubtful_data_gets_a_word_before_training_and_after_a_useless_result(case, pictures, capsys):
    make, words = DOUBTFUL[case]
    images = from_memory(make(*pictures))
    said = capsys.readouterr().err
    assert said.count(words) == 1 and "FastTrainer" in said
    unsteady = [{"step": 1, "train/loss": 1.0}, {"step": 2, "train/loss": 99.0}]
    for warning in (after_training([], 0.0, images), after_training(unsteady, 1.0, images)):
        assert warning.index(words) < warning.index("FastTrainer") < warning.index("model.lr")


@pytest.mark.parametrize("case", SOUND)
def test_grey_pictures_get_none(case, pictures, capsys):
    assert from_memory(SOUND[case](*pictures)).doubts == ()
    assert "WARNING" not in capsys.readouterr().err


def test_files_are_doubted_as_arrays_are(pictures):
    x, y = pictures
    write_pictures("colour", tinted(x), y)
    put("table.csv", as_text(table(TABLE, y)))
    assert "made grey" in load_source("colour").doubts[0] and "256 levels" in load_source("table.csv").doubts[0]


def test_a_useless_run_on_a_table_keeps_the_cause_in_its_result():
    run = train("baseline", SMALL | {"data.resident": True}, data=(TABLE, np.arange(120) % 20 == 0), verbose=False)
    assert "as in a table" in run.result["warning"]


@pytest.mark.parametrize(
    "make",
    [
        lambda x, y: (TABLE[:, :24], y),
        lambda x, y: (TABLE * 7, y),
        lambda x, y: (TABLE - 0.5, y),
        lambda x, y: (TABLE.astype(str), y),
        lambda x, y: (x.astype(np.uint16) * 257, y),
        lambda x, y: (x, TABLE[:, 0]),
        lambda x, y: (x, TABLE[:, :3]),
        lambda x, y: (x, x),
        lambda x, y: [{"age": 3, "height": 1.5, "label": 0}] * 9,
    ],
)
def test_what_cannot_be_pictures_with_classes_is_pointed_to_fast_trainer(make, pictures):
    with pytest.raises(InputError, match="FastTrainer"):
        from_memory(make(*pictures))
