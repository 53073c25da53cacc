"""Running some updates through a graph, which is trusted only after it has matched an eager run."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..console import notice
from .cuda_graph import Graph, Outputs

TOLERANCE = 0.05  # of the distance that the check's updates move a tensor
Work = Callable[..., Outputs]


class Graphed:
    """The first call warms up, the second captures and checks, and the rest replay. Without a graph, all are eager."""

    def __init__(self, graph: Graph | None) -> None:
        self.graph = graph
        self.warm = self.trusted = False
        self.inputs: list[Tensor] = []  # the tensors that the graph reads
        self.outputs: Outputs = ()  # and writes

    @property
    def settling(self) -> bool:
        return self.graph is not None and not self.trusted

    def __call__(self, work: Work, state: Callable[[], list[Tensor]], *inputs: Tensor) -> Outputs:
        if self.graph is None:
            return work(*inputs)
        if not self.warm:  # this also makes the optimizer's state, on a Python branch that a graph would freeze
            self.warm = True
            return self.graph.warm_up(lambda: work(*inputs))
        return self.replay(*inputs) if self.trusted else self.capture_and_check(work, state(), *inputs)

    def replay(self, *inputs: Tensor) -> Outputs:
        assert self.graph is not None
        for static, new in zip(self.inputs, inputs):
            static.copy_(new)
        self.graph.replay()
        return tuple(tensor.clone() for tensor in self.outputs)

    def capture_and_check(self, work: Work, state: list[Tensor], *inputs: Tensor) -> Outputs:
        """Capture, replay once, undo that, and do the same work eagerly."""
        assert self.graph is not None
        device, before = inputs[0].device, [tensor.clone() for tensor in state]
        self.inputs = [torch.zeros_like(tensor) for tensor in inputs]  # so that an input frozen by the capture shows
        replayed, problem = [], None
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                self.outputs = self.graph.capture(lambda: work(*self.inputs))
                self.replay(*inputs)
                replayed = [tensor.clone() for tensor in state]
        except Exception as error:
            problem = f"could not be captured ({root_cause(error)})"
        for tensor, saved in zip(state, before):
            tensor.copy_(saved)
        outputs = work(*inputs)
        if not problem and not all(map(agree, replayed, state, before)):
            problem = "gave other weights than an eager run"
        if problem:
            notice(f"The CUDA graph {problem}. Going on without it, which is slower but gives the same result.")
            self.drop()
        self.trusted = not problem
        return outputs

    def drop(self) -> None:
        self.graph, self.inputs, self.outputs = None, [], ()


def agree(replayed: Tensor, eager: Tensor, before: Tensor) -> bool:
    """Values that diverge in the eager run too are no fault of the graph's, and are left out."""
    if torch.equal(replayed, eager):
        return True
    error, moved = ((other.double() - eager.double())[eager.isfinite()].norm() for other in (replayed, before))
    return bool(error <= TOLERANCE * moved)


def root_cause(error: BaseException) -> str:
    """Ending a failed capture raises an error of its own, which hides the first one."""
    while error.__context__:
        error = error.__context__
    return str(error).strip().partition("\n")[0]
