"""A CPU model of a CUDA graph, for tests.

Like a real graph, it freezes Python numbers and tensor addresses, changes nothing while it
records, and runs no model code on replay. It knows nothing of streams or memory pools, and it
cannot tell a CPU learning-rate tensor (frozen by a real graph) from a CUDA one.
"""

from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fcnn_lightning.training.replay import Replay

HOST_READS = {"_local_scalar_dense", "nonzero", "bincount", "_unique2", "masked_select", "equal", "lift_fresh"}


def pinned(tree):
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def indexes_by_mask(name, args):
    masks = (isinstance(t, torch.Tensor) and t.dtype == torch.bool for t in tree_leaves(args[1:2]))
    return name.startswith("index") and any(masks)


class Tape(TorchDispatchMode):
    def __enter__(self):
        self.calls, self.undo, self.rng = [], {}, torch.get_rng_state()
        return super().__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace not in ("aten", "mkldnn"):
            return op(*args, **kwargs)
        name = op.overloadpacket.__name__
        if name in HOST_READS or indexes_by_mask(name, args):
            raise RuntimeError(f"not capturable: {op}")
        for n, spec in enumerate(op._schema.arguments):
            # Batch norm's schema does not own up to writing its running figures.
            if (spec.alias_info and spec.alias_info.is_write) or spec.name in ("running_mean", "running_var"):
                for t in tree_leaves(args[n] if n < len(args) else kwargs.get(spec.name)):
                    if t is not None and address(t) not in self.undo:
                        self.undo[address(t)] = (t.untyped_storage(), t.untyped_storage().clone())
        inputs = pinned(args), pinned(kwargs)
        result = op(*args, **kwargs)
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            self.calls.append((op, *inputs, pinned(result)))
        return result

    def __exit__(self, *error):
        super().__exit__(*error)
        for live, before in self.undo.values():
            live.copy_(before)
        torch.set_rng_state(self.rng)

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, result in self.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs))):
                    if isinstance(old, torch.Tensor) and address(old) != address(new):
                        old.copy_(new)


class TapeGraph:
    """Stands in for CudaGraph."""

    def __init__(self, device):
        self.replays = 0

    def warm_up(self, work):
        return work()

    def capture(self, work):
        with Tape() as self.tape:
            return work()

    def replay(self):
        self.replays += 1
        self.tape.replay()


def taping(graph=TapeGraph):
    """While this is entered, `train` replays on the CPU as it would on a GPU."""
    return patch(
        "fcnn_lightning.training.sitting.Replay", lambda device, timetable, _: Replay(device, timetable, graph)
    )
