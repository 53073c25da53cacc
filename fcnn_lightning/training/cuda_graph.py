"""The CUDA calls behind replay. They are all here, so that tests can put a CPU model of a graph in their place."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch

Outputs = tuple[torch.Tensor, ...]


class Graph(Protocol):
    def warm_up(self, work: Callable[[], Outputs]) -> Outputs: ...
    def capture(self, work: Callable[[], Outputs]) -> Outputs: ...
    def replay(self) -> None: ...


class CudaGraph:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.graph = torch.cuda.CUDAGraph()

    @contextmanager
    def on_capture_stream(self) -> Iterator[None]:
        """Our own stream context, because torch.cuda.graph leaves its one open when a capture fails."""
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            yield
        torch.cuda.current_stream(self.device).wait_stream(self.stream)

    def warm_up(self, work: Callable[[], Outputs]) -> Outputs:
        """Run for real, so that cuBLAS sets itself up for this stream before the capture."""
        with self.on_capture_stream():
            return work()

    def capture(self, work: Callable[[], Outputs]) -> Outputs:
        generator = torch.cuda.default_generators[self.device.index]
        spare = generator.clone_state()
        collecting = gc.isenabled()
        gc.disable()  # collecting an older graph during a capture would ruin it
        try:
            # thread_local: a DataLoader's pinning thread may call CUDA meanwhile.
            with (
                self.on_capture_stream(),
                torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"),
            ):
                return work()
        except Exception:
            generator.graphsafe_set_state(spare)  # a failed capture leaves the generator in capture mode
            raise
        finally:
            if collecting:
                gc.enable()

    def replay(self) -> None:
        self.graph.replay()
