"""Large fp32 layers through oneDNN, on CPUs where torch's default library, MKL, leaves AVX-512 unused: AMD's."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from ..hardware import device_name
from .plan import Plan

LEAST_WEIGHTS, LEAST_BATCH = 2**18, 64  # a smaller product does not repay oneDNN's set-up


@cache
def beats_mkl() -> bool:
    is_there = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return (
        is_there and torch.backends.cpu.get_cpu_capability() == "AVX512" and "AMD" in device_name(torch.device("cpu"))
    )


def onednn_pays(plan: Plan, layer_weights: Sequence[int]) -> bool:
    is_large = max(layer_weights) >= LEAST_WEIGHTS and plan.timetable.batch_size >= LEAST_BATCH
    is_plain = plan.hardware.device.type == "cpu" and plan.hardware.precision == "32-true" and plan.settings.net is None
    return is_large and is_plain and beats_mkl()


def times_transposed(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a, b, bias, "none", [], "")


class Linear(torch.autograd.Function):
    """torch has oneDNN's product for plain tensors, but no gradient for it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
        ctx.save_for_backward(weight, x)
        return times_transposed(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, x = ctx.saved_tensors
        of_x = times_transposed(gradient, weight.T) if ctx.needs_input_grad[2] else None
        return times_transposed(gradient.T, x.T), gradient.sum(0), of_x


class OneDnn(Callback):
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for layer in pl_module.modules():
            if isinstance(layer, nn.Linear) and layer.weight.numel() >= LEAST_WEIGHTS:
                layer.forward = partial(Linear.apply, layer.weight, layer.bias)  # type: ignore[method-assign]
