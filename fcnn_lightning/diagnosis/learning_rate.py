"""The learning rate and momentum that go with a larger batch."""

from dataclasses import dataclass

from .measurements import Measurements

ADAPTIVE = ("Adam", "AdamW", "NAdam", "RAdam", "Adamax", "RMSprop")
MOMENTUM = 0.9
MAX_ADAPTIVE_RATE = 0.003


@dataclass(frozen=True)
class Rate:
    lr: float
    momentum: float
    reason: str
    unlimited: float  # what the rule alone would give


def rate_for(m: Measurements, batch_size: int) -> Rate | None:
    """None for an optimizer for which no rule is known."""
    if m.accumulation > 1:
        if m.optimizer == "SGD" and not (m.loss_is_divided or m.loss_is_summed):
            lr = float(f"{m.lr * m.accumulation:.6g}")
            return Rate(lr, m.momentum, "the gradients were added up, and are now averaged", lr)
        return Rate(m.lr, m.momentum, "an update sees the same samples as before", m.lr)
    times, momentum = batch_size / m.batch_size, m.momentum
    if not m.lr:
        return None
    if m.optimizer in ADAPTIVE:
        lr, reason = m.lr * times**0.5, "with the root of the batch size"
        limit = max(MAX_ADAPTIVE_RATE, m.lr)
    elif m.optimizer == "SGD":
        lr, reason = m.lr * times, "in step with the batch size"
        if m.loss_is_summed:
            lr, reason = m.lr, "a summed loss grows with the batch"
        limit = max(min(0.2, 1 - momentum), m.lr)
        if not momentum and m.groups == 1:  # plain SGD is unstable at the rates that a large batch needs
            lr, momentum, limit = lr * (1 - MOMENTUM), MOMENTUM, 1 - MOMENTUM
            reason += ", and a tenth of that for the momentum"
        if m.loss_is_summed:
            limit = max(limit, m.lr * m.batch_size) / batch_size
    else:
        return None
    if lr > limit:
        reason += ", up to what is usually stable"
    return Rate(float(f"{min(lr, limit):.2g}"), momentum, reason, lr)


def lags_behind(m: Measurements, batch_size: int) -> bool:
    """Whether the highest stable rate is far below what this batch size would need."""
    rate = rate_for(m, batch_size)
    return rate is not None and rate.unlimited > 1.5 * rate.lr
