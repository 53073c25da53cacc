"""`histograms: true`: weights, gradients and dead units for TensorBoard, at the validation points."""

from typing import Any

import torch
from torch import Tensor, nn

from ..model.stack import StackedLinear
from ..speed.randomness import keeping_random_state
from .following import Follower
from .logger import FolderLogger
from .recorder import Recorder
from .timetable import LEAST_VALIDATED
from .validation_points import logits_for

BINS = 64


class Histograms(Follower):
    def __init__(self, recorder: Recorder, logger: FolderLogger) -> None:
        self.timetable, self.stopwatch, self.writer = recorder.timetable, recorder.stopwatch, logger.experiment

    def after_batch(self, trainer: Any, outputs: Any, batch_idx: int) -> None:
        """Right after the update, when the gradients are still those of this batch."""
        done, update = batch_idx + 1, trainer.global_step
        if done not in (*self.timetable.val_points, self.timetable.batches) and update != self.timetable.updates:
            return
        with self.stopwatch.paused():
            for name, weight in trainer.lightning_module.net.named_parameters():
                name = name.removeprefix("own.")
                self.add(f"weights/{name}", weight, update)
                self.add(f"gradients/{name}", weight.grad, update)
            for number, share in enumerate(dead_shares(trainer), 1):
                self.writer.add_scalar(f"dead_units/hidden_{number}", share, update)

    def add(self, tag: str, values: Tensor | None, update: int) -> None:
        if values is None or nn.parameter.is_lazy(values):
            return
        values = values.detach().to_dense().float()
        values = values[values.isfinite()]
        if values.numel():
            self.writer.add_histogram(tag, values.double().cpu(), update, bins=BINS)


def dead_shares(trainer: Any) -> list[float]:
    """For each hidden layer, the share of its units that give one and the same value for every image tried.

    For ReLU that value is 0. A hidden layer's output is the input of a linear layer other than the net's first layer.
    """
    shares: list[float] = []

    def note_dead_inputs(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0] if isinstance(layer, StackedLinear) else inputs[0].flatten(0, -2)  # (..., images, units)
        low, high = torch.aminmax(x, dim=-2)
        shares.append((low == high).float().mean().item())

    with_weights = [layer for layer in trainer.lightning_module.net.modules() if list(layer.parameters(recurse=False))]
    layers = [layer for layer in with_weights[1:] if isinstance(layer, nn.Linear | StackedLinear)]
    handles = [layer.register_forward_pre_hook(note_dead_inputs) for layer in layers]
    try:
        with keeping_random_state():
            logits_for(trainer.datamodule.validation_part(4 * LEAST_VALIDATED), trainer)
    finally:
        for handle in handles:
            handle.remove()
    return shares[: len(layers)]  # with model.mirror, the net is called twice
