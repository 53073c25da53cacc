"""The optimizers that `model.optimizer` can name, and the settings that each of them takes."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from torch import optim

Settings = Mapping[str, Any]


class Choice(NamedTuple):
    make: Callable[..., optim.Optimizer]
    options: Callable[[Settings], dict[str, Any]]  # besides the learning rate and the weight decay
    decouples_decay: bool = False  # its weight decay shrinks the weights directly, and is not added to the gradient


def sgd_options(settings: Settings) -> dict[str, Any]:
    nesterov = settings["nesterov"] and settings["momentum"] > 0
    return {"momentum": settings["momentum"], "nesterov": nesterov, "fused": settings["fused"] or None}


def adam_options(settings: Settings) -> dict[str, Any]:
    return {"fused": settings["fused"] or None}


OPTIMIZERS = {
    "sgd": Choice(optim.SGD, sgd_options),
    "adam": Choice(optim.Adam, adam_options),
    "adamw": Choice(optim.AdamW, adam_options, decouples_decay=True),
    "rmsprop": Choice(optim.RMSprop, lambda settings: {}),
}
if TYPE_CHECKING:
    OptimizerName = str
else:
    OptimizerName = Literal[tuple(OPTIMIZERS)]  # so that --help lists them


def optimizer_options(settings: Settings) -> dict[str, Any]:
    common = {"lr": settings["lr"], "weight_decay": settings["weight_decay"]}
    return common | OPTIMIZERS[settings["optimizer"]].options(settings)


def apply_changed_options(groups: list[dict[str, Any]], old: dict[str, Any], new: dict[str, Any]) -> None:
    """A checkpoint's parameter groups hold the options that it was trained with. Put in those that have changed."""
    for group in groups:
        for name, value in new.items():
            if name != "lr" and name in group and group[name] == old.get(name):
                group[name] = value
        if group.get("capturable"):  # it was trained on a GPU, and may now go on without one
            group["capturable"] = False
