"""Tensors inside tuples, lists and dicts: taking them out, and putting others in their place.

torch's pytree does this too, but takes several times as long, and this runs for every update.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
Layout = tuple[Any, ...]  # a value without its tensors; it can be compared and hashed


class Held:
    """Any other object. It equals only itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Held) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def take_apart(value: Any, tensors: list[Tensor]) -> Layout:
    """Append the tensors in `value` to `tensors`, and return the rest."""
    kind = type(value)
    if isinstance(value, Tensor):
        tensors.append(value)
        return (Tensor,)
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return (kind, *[take_apart(item, tensors) for item in value])
    if kind is dict or kind is OrderedDict:
        return (kind, tuple(value), *[take_apart(item, tensors) for item in value.values()])
    if isinstance(value, PLAIN):
        return (None, value, kind)  # with its type, since 1 == 1.0 == True
    return (Held, Held(value))


def put_together(layout: Layout, tensors: Iterator[Tensor]) -> Any:
    kind = layout[0]
    if kind is Tensor:
        return next(tensors)
    if kind is None:
        return layout[1]
    if kind is Held:
        return layout[1].value
    if kind is dict or kind is OrderedDict:
        entries = {key: put_together(item, tensors) for key, item in zip(layout[1], layout[2:])}
        return entries if kind is dict else OrderedDict(entries)
    items = [put_together(item, tensors) for item in layout[1:]]
    return kind(items) if kind is tuple or kind is list else kind(*items)


def tensors_in(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    take_apart(value, tensors)
    return tensors


def objects_in(layout: Layout) -> list[Any]:
    """What is neither a tensor nor a plain value."""
    if layout[0] is Held:
        return [layout[1].value]
    if layout[0] is Tensor or layout[0] is None:
        return []
    items = layout[2:] if layout[0] in (dict, OrderedDict) else layout[1:]
    return [found for item in items for found in objects_in(item)]
