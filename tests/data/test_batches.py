import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchvision.transforms import functional as transforms

from fcnn_lightning import FashionMNISTDataModule
from fcnn_lightning.data.augment import Augmentation
from fcnn_lightning.data.steps import EvaluationSteps, TrainingSteps


def test_both_paths_give_the_same_augmented_batches():
    options = {"source": "sample", "flip": 0.5, "shift": 2, "num_workers": 1}
    resident, loader = (FashionMNISTDataModule(resident=r, **options).train_dataloader() for r in ("auto", False))
    assert isinstance(loader, DataLoader) and loader.persistent_workers
    assert not isinstance(resident, DataLoader)
    for ours, theirs in zip(resident, loader, strict=True):
        assert torch.equal(ours[0], theirs[0]) and torch.equal(ours[1], theirs[1])
    plain = next(iter(FashionMNISTDataModule("sample").train_dataloader()))[0]
    assert (
        0.1
        < (next(iter(FashionMNISTDataModule(**options).train_dataloader()))[0] == plain)
        .flatten(1)
        .all(1)
        .float()
        .mean()
        < 0.45
    )


def test_flips_and_shifts_are_torchvisions(sample):
    augmentation, images = Augmentation(flip=0.5, shift=3, shift_share=0.8), sample.train.images[:40, :20]
    choices = augmentation.draw(40, np.random.RandomState(0))
    for image, found, (flip, down, right) in zip(images, augmentation.apply(images, torch.tensor(choices)), choices):
        expected = transforms.crop(transforms.hflip(image) if flip else image, down, right, 20, 28)
        assert torch.equal(found, expected)


def test_the_validation_rows_are_fixed_and_apart():
    (train, val), (_, other) = (FashionMNISTDataModule("sample", seed=seed).rows for seed in (0, 1))
    assert val.tolist() == other.tolist()
    assert sorted([*train, *val]) == list(range(3000))


@given(st.integers(1, 60), st.integers(1, 20), st.integers(1, 4))
def test_ranks_share_each_batch_and_weigh_each_row_once(count, size, world):
    def steps(rank, of):
        return list(TrainingSteps(np.arange(count), size, Augmentation(), 0, (rank, of), None))

    for whole, *parts in zip(steps(0, 1), *(steps(rank, world) for rank in range(world)), strict=True):
        shares = [1 if part.share is None else part.share for part in parts]
        assert sorted(row for part, share in zip(parts, shares) if share for row in part.rows) == sorted(whole.rows)
        assert np.mean([part.rows.mean() * share for part, share in zip(parts, shares)]) == pytest.approx(
            whole.rows.mean()
        )
    scored = [
        row
        for rank in range(world)
        for step in EvaluationSteps(np.arange(count), size, (rank, world))
        for row in step.rows
    ]
    assert sorted(scored) == list(range(count))


def test_a_plain_loop_gets_a_new_order_each_epoch():
    data = FashionMNISTDataModule("sample", batch_size=2750)
    kept = data.train_dataloader()
    orders = [tuple(next(iter(loader))[1].tolist()) for loader in (kept, kept, data.train_dataloader())]
    assert len(set(orders)) == 3 and len({tuple(sorted(order)) for order in orders}) == 1
    kept.steps.set_epoch(1)
    assert tuple(next(iter(kept))[1].tolist()) == orders[1]
