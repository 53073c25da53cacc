from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from fcnn_lightning import InputError, train
from fcnn_lightning.data.images import FASHION_CLASSES
from fcnn_lightning.data.sources import from_memory

from ..recipes import SMALL
from .writers import write_pictures

ANIMALS = ("ant", "bee", "cat")


class HubDataset:
    """Like Hugging Face's: no torch Dataset, with dicts for rows, a shape, and names in its features."""

    def __init__(self, **columns):
        self.columns, self.shape = columns, (len(next(iter(columns.values()))), len(columns))
        self.features = {
            name: SimpleNamespace(names=FASHION_CLASSES) if "label" in name else object() for name in columns
        }

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, row):
        return {name: column[row] for name, column in self.columns.items()}


@pytest.fixture
def splits(sample):
    return [(part.images.numpy(), part.labels.numpy()) for part in (sample.train[:60], sample.test[:30])]


DICT_ROWS = {
    "pictures": lambda x, y: HubDataset(image=list(map(Image.fromarray, x)), label=y.tolist()),
    "nested lists": lambda x, y: HubDataset(id=range(len(y)), img=x.tolist(), box=[[0, 9]] * len(y), labels=y),
    "tensors": lambda x, y: HubDataset(pixel_values=torch.tensor(x[:, None] / 255), fine_label=torch.tensor(y)),
}


@pytest.mark.parametrize("form", DICT_ROWS)
def test_dict_rows_give_the_same_images_and_their_class_names(form, splits, run):
    train, test = (DICT_ROWS[form](*split) for split in splits)
    for data in ((train, test), {"test": test, "train": train}):
        found = from_memory(data)
        assert (found.fingerprint, found.class_names) == (from_memory(splits).fingerprint, FASHION_CLASSES)
    assert from_memory([train[row] for row in range(60)]).fingerprint == from_memory(splits[0]).fingerprint
    assert run.evaluate(test).loss == run.evaluate(splits[1]).loss
    assert run.predict(test) == run.predict(splits[1][0])


def test_rows_without_labels_can_be_classified_but_are_no_test_set(splits, run, capsys):
    x, _ = splits[1]
    assert run.predict(HubDataset(image=x)) == run.predict(x)
    assert len(from_memory({"train": splits[0], "test": HubDataset(image=x, label=[-1] * 30)}).test) == 9
    assert "it has no labels" in capsys.readouterr().err


def test_columns_are_not_guessed_between(splits):
    x, y = splits[0]
    with pytest.raises(InputError, match="labels in fine_label, coarse_label"):
        from_memory(HubDataset(img=x, fine_label=y, coarse_label=y // 2))
    with pytest.raises(InputError, match="images in image, pixel_values"):
        from_memory(HubDataset(image=x, pixel_values=x / 255, label=y))


def without(folder, name):
    delattr(folder, name)
    return folder


def with_labels(folder, relabel, targets_too=True):
    folder.samples = [(path, relabel(label)) for path, label in folder.samples]
    if targets_too:
        folder.targets = [label for _, label in folder.samples]
    return folder


class Swapped(Subset):
    def __getitem__(self, row):
        picture, label = self.dataset[self.indices[row]]
        return picture, 2 - label

    def __getitems__(self, rows):
        return [self[row] for row in rows]


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: ImageFolder("d"), ANIMALS),
        (lambda: ImageFolder("d", target_transform=torch.tensor), ANIMALS),
        (lambda: Subset(Subset(ImageFolder("d"), range(59, -1, -1)), range(20, 60)), ANIMALS[:2]),
        (lambda: without(ImageFolder("d"), "targets"), ANIMALS),
        (lambda: ImageFolder("d", target_transform=lambda label: 2 - label), ("0", "1", "2")),
        (lambda: without(ImageFolder("d", target_transform=lambda label: 2 - label), "targets"), ("0", "1", "2")),
        (lambda: Swapped(ImageFolder("d"), range(60)), ("0", "1", "2")),
        (lambda: with_labels(ImageFolder("d"), lambda label: 2 - label, targets_too=False), ("0", "1", "2")),
        (lambda: with_labels(ImageFolder("d"), lambda label: int(label == 2)), ("0", "1")),
        (lambda: Subset(without(with_labels(ImageFolder("d"), lambda n: n // 2), "targets"), range(60)), ("0", "1")),
        (lambda: with_labels(ImageFolder("d"), lambda label: label + 1), ("1", "2", "3")),
    ],
)
def test_class_names_are_used_only_for_the_labels_that_they_were_given_for(make, names, splits, capsys):
    write_pictures("d", splits[0][0], np.repeat(ANIMALS, 20))
    assert from_memory(make()).class_names == names
    assert ("class names are not used" in capsys.readouterr().err) == names[0].isdecimal()


def test_a_test_set_that_numbers_its_classes_otherwise_is_matched_by_name(splits):
    (x, _), (x_test, _) = splits
    write_pictures("all", x, np.repeat(ANIMALS, 20))
    write_pictures("no-ants", x_test, ["bee"] * 10 + ["cat"] * 20)
    write_pictures("with-bats", x_test, np.repeat(["ant", "bat", "bee"], 10))
    data = ImageFolder("all"), ImageFolder("no-ants")
    assert from_memory(data).test.labels.tolist() == [1] * 10 + [2] * 20
    run = train("cpu", SMALL | {"data.val_size": 6}, data=data, verbose=False)
    assert [each["count"] for each in run.evaluate(ImageFolder("no-ants")).classes] == [0, 10, 20]
    with pytest.raises(InputError, match="'bat' is none of the training classes"):
        from_memory((ImageFolder("all"), ImageFolder("with-bats")))
