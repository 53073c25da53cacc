import pytest
import torch

from fcnn_lightning.diagnosis.losses import is_summed


@pytest.mark.parametrize(
    ("batch_size", "loss_of", "expected"),
    [
        (4, lambda out: 0.5 * out.square().sum(), True),
        (4, lambda out: out.square().sum() / 2, True),
        (4, lambda out: -out.log_softmax(1).sum(), True),
        (4, lambda out: 0.5 * out.square().mean(), False),
        (1, lambda out: out.square().sum(), True),
        (1, lambda out: out.square().sum() / len(out), False),
        (2, lambda out: out.square().sum() / len(out), False),
    ],
)
def test_a_summed_loss_is_told_from_a_mean_since_it_needs_another_learning_rate(batch_size, loss_of, expected):
    loss = loss_of(torch.ones(batch_size, 3, requires_grad=True))
    assert is_summed(loss, batch_size, under_lightning=False) == expected
