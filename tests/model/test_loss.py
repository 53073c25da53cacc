"""Class weights and RMSprop, against torch."""

import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

from fcnn_lightning import FashionMNISTDataModule, FCNNClassifier, InputError, train
from fcnn_lightning.data.sources import from_memory
from fcnn_lightning.model.loss import balanced_weights, cross_entropy

from ..recipes import SMALL, weights

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.0, 0.5])
PLAIN = {"model.hidden_sizes": [16], "model.lr": 0.002, "data.batch_size": 32, "trainer.max_epochs": 2}


def batch(*members):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(*members, 9, 4, generator=generator, requires_grad=True)
    return logits, torch.randint(4, (*members, 9), generator=generator)


def assert_same_loss(ours, torchs, logits):
    torch.testing.assert_close(ours, torchs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (ours, torchs)))


@pytest.mark.parametrize("class_weights", [None, CLASS_WEIGHTS])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_loss_and_its_gradient_are_torchs(smoothing, class_weights):
    logits, labels = batch()
    torchs = F.cross_entropy(logits, labels, class_weights, label_smoothing=smoothing)
    assert_same_loss(cross_entropy(logits, labels, smoothing, class_weights), torchs, logits)


def test_each_member_of_a_stack_is_weighted_by_its_own_labels():
    logits, labels = batch(3)
    smoothings = torch.tensor([0.0, 0.1, 0.3])
    each = [
        F.cross_entropy(logits[n], labels[n], CLASS_WEIGHTS, label_smoothing=smoothings[n].item()) for n in range(3)
    ]
    assert_same_loss(cross_entropy(logits, labels, smoothings.view(3, 1, 1), CLASS_WEIGHTS), sum(each), logits)


def test_balanced_weights_are_scikit_learns():
    labels = torch.tensor([0] * 17 + [1] * 2 + [2] * 5)
    wanted = compute_class_weight("balanced", classes=labels.unique().numpy(), y=labels.numpy())
    assert balanced_weights(labels, 3).tolist() == pytest.approx(wanted)


def by_hand(data, class_weights, make_optimizer):
    torch.manual_seed(0)
    net = FCNNClassifier(hidden_sizes=[16], num_classes=3).net
    optimizer, batches = make_optimizer(net.parameters()), data.train_dataloader()
    for _ in range(2):
        for images, labels in batches:
            optimizer.zero_grad()
            F.cross_entropy(net(images / 127.5 - 1), labels, class_weights).backward()
            optimizer.step()
    return parameters_to_vector(net.parameters()).detach()


@pytest.fixture
def lopsided(sample):
    """Three classes, of which the last is rare. As arrays, and in a data module."""
    images, labels = sample.train.images, sample.train.labels
    keep = (labels < 2) | ((labels == 2) & (torch.arange(len(labels)) % 6 == 0))
    data = FashionMNISTDataModule(batch_size=32, seed=0)
    data.images = from_memory((images[keep], labels[keep]))
    return (images[keep], labels[keep]), data


@pytest.mark.parametrize("setting", ["balanced", [1, 2, 0.5]])
def test_a_run_with_class_weights_is_a_hand_written_loop(setting, lopsided):
    arrays, data = lopsided
    labels = data.images.train.labels[data.rows.train]
    class_weights = len(labels) / (3 * labels.bincount()) if setting == "balanced" else torch.tensor(setting)
    run = train(None, PLAIN | {"model.class_weights": setting, "trainer.accelerator": "cpu"}, data=arrays)
    wanted = by_hand(data, class_weights, lambda weights: torch.optim.SGD(weights, 0.002, 0.9))
    torch.testing.assert_close(weights(run.path), wanted)
    assert run.result["replayed_updates"] > run.result["updates"] / 2


def test_a_run_with_rmsprop_is_a_hand_written_loop_also_when_it_is_resumed(lopsided):
    arrays, data = lopsided
    settings = PLAIN | {"model.optimizer": "rmsprop", "model.weight_decay": 0.01, "trainer.accelerator": "cpu"}
    run = train(None, settings | {"trainer.max_epochs": 1}, data=arrays).extend(1)
    wanted = by_hand(data, None, lambda weights: torch.optim.RMSprop(weights, 0.002, weight_decay=0.01))
    torch.testing.assert_close(weights(run.path), wanted, atol=1e-4, rtol=0)
    assert run.result["replayed_updates"] > 0


@pytest.mark.parametrize(
    ("setting", "message"), [([1, 2], "has 2 numbers, but there are 10 classes"), ([1] * 9 + [-1], "class_weights")]
)
def test_wrong_class_weights_are_refused(setting, message):
    with pytest.raises(InputError, match=message):
        train("cpu", SMALL | {"model.class_weights": setting})
