"""A stack whose members are separate runs, each with its own seed, rate, weight decay and label smoothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .classifier import FCNNClassifier
from .optimizing import OPTIMIZERS, scheduled

MAY_DIFFER = ("lr", "weight_decay", "label_smoothing")


class Trials(FCNNClassifier):
    smoothings: Tensor

    def __init__(self, each: Sequence[Mapping[str, Any]], seeds: list[int]) -> None:
        self.each, self.seeds = each, seeds
        super().__init__(**each[0])
        self.register_buffer("smoothings", torch.tensor([[[h["label_smoothing"]]] for h in each]), persistent=False)
        self.share_rates = len({(h["lr"], h["weight_decay"]) for h in each}) == 1

    def member_seeds(self, first: int) -> list[int]:
        return self.seeds

    @property
    def _smoothing(self) -> Tensor:
        return self.smoothings

    def sgd_options(self) -> dict[str, Any]:
        return super().sgd_options() | ({} if self.share_rates else {"weight_decay": 0.0})

    def group_rates(self, update: int) -> list[Any]:
        if self.share_rates:
            return super().group_rates(update)
        rates = [scheduled(h, h["lr"], update, self.total_updates) for h in self.each]
        return [rates, [rate * self.hparams.output_lr for rate in rates]][: 1 + (self.hparams.output_lr != 1)]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """torch's fused optimizers take one rate, but their step is proportional to it.

        So one of them moves tensors of zeros at the rate 1, and each member then takes its own multiple of that move.
        """
        if self.share_rates:
            return super().configure_optimizers()
        groups, decoupled = self.parameter_groups(), self.hparams.optimizer == "adamw"
        moves = {weight: torch.zeros_like(weight) for group in groups for weight in group}
        optimizer: Any = OPTIMIZERS[self.hparams.optimizer](
            [{"params": [moves[weight] for weight in group]} for group in groups], **self.sgd_options()
        )
        optimizer.made_with, rates = self.sgd_options(), list[Tensor]()
        decays = torch.tensor([h["weight_decay"] for h in self.each], device=self.device)
        has_decay = any(h["weight_decay"] for h in self.each)

        def by_member(values: Tensor, like: Tensor) -> Tensor:
            return values.view(-1, *[1] * (like.ndim - 1))

        @torch.no_grad()
        def before(*_: Any) -> None:
            for weight, move in moves.items():
                move.grad, weight.grad = weight.grad, None
                if has_decay and not decoupled:
                    move.grad.addcmul_(weight, by_member(decays, weight))
            torch._foreach_zero_(list(moves.values()))
            rates[:] = [group["lr"].float() for group in optimizer.param_groups]
            for group in optimizer.param_groups:
                group["lr"] = 1.0

        @torch.no_grad()
        def after(*_: Any) -> None:
            for group, rate in zip(groups, rates):
                for weight in group:
                    if has_decay and decoupled:
                        moves[weight].addcmul_(weight, by_member(decays, weight), value=-1)
                    weight.addcmul_(moves[weight], by_member(rate, weight))

        optimizer.register_step_pre_hook(before)
        optimizer.register_step_post_hook(after)
        return optimizer
