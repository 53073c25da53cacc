"""The fast path: several updates in one Lightning step, replayed as one CUDA graph on a GPU.

A Lightning step costs the host more time than an A100 needs for a whole update of this net, and so does launching
an update's kernels one by one. So a Lightning batch here is a chunk of several real batches, and the updates for
a chunk are recorded once and replayed by a single launch. Without a graph, the same loop runs eagerly.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.strategies import SingleDeviceStrategy

from ..console import notice
from .cuda_graph import Graph, Outputs

TOLERANCE = 0.05  # of the distance that the check's updates move the weights


class Replay(SingleDeviceStrategy):
    lightning_module: Any

    def __init__(
        self, device: torch.device, batch_size: int, chunk: int, make_graph: Callable[[torch.device], Graph] | None
    ) -> None:
        super().__init__(device)
        self.batch_size, self.chunk, self.make_graph = batch_size, chunk, make_graph
        self.replayed = False
        self.drop_graph()

    def drop_graph(self) -> None:
        self.graph: Graph | None = None
        self.static: tuple[list[torch.Tensor], Outputs] | None = None  # the tensors that the graph reads and writes

    def on_train_start(self) -> None:
        """Runs after a checkpoint has been restored, which replaces the optimizer's tensors."""
        trainer, optimizer = self.lightning_module.trainer, self.optimizers[0]
        group = optimizer.param_groups[0]
        group["fused"] = True  # one pass over memory, and the only SGD that reads its rate from the device
        for parameter in group["params"] if group["momentum"] else []:
            # SGD would create these in its first step, on a Python branch that a graph freezes.
            optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
        batches = math.ceil(len(trainer.datamodule.rows[0]) / self.batch_size)
        self.lightning_module.total_updates *= batches / trainer.num_training_batches  # Lightning counted chunks
        if self.lightning_module.total_updates < math.inf:
            self.lightning_module.total_updates = round(self.lightning_module.total_updates)

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, torch.Tensor]:
        module = self.lightning_module
        count = math.ceil(len(batch[1]) / self.batch_size)
        rates = torch.tensor([module.learning_rate(module.global_step + n) for n in range(count)])
        inputs = [*batch, rates.to(self.root_device, non_blocking=True)]
        if self.make_graph is None or len(batch[1]) < self.chunk * self.batch_size:
            losses, logits = self.update(*inputs)
        elif self.graph is None:
            self.graph = self.make_graph(self.root_device)
            losses, logits = self.graph.warm_up(lambda: self.update(*inputs))
        elif self.static is None:
            losses, logits = self.capture_and_check(inputs)
        else:
            losses, logits = self.replay(inputs)
        # Lightning adds 1 to global_step for this step. Adding the rest keeps it a count of real updates.
        steps = module.trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step
        for _ in range(count - 1):
            steps.increment_ready()
            steps.increment_completed()
        return {"loss": losses.mean(), "losses": losses, "logits": logits}

    def update(self, images: torch.Tensor, labels: torch.Tensor, rates: torch.Tensor) -> Outputs:
        """Ordinary SGD over a chunk. Nothing in here may read a value back to the host."""
        optimizer = self.optimizers[0]
        losses, logits = [], []
        for x, y, rate in zip(images.split(self.batch_size), labels.split(self.batch_size), rates):
            optimizer.param_groups[0]["lr"] = rate  # a tensor on the device: a graph would freeze a float
            outputs: Any = super().training_step(
                (x, y), 0
            )  # enters and leaves autocast, whose cache must not outlive it
            outputs["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(outputs["loss"].detach())
            logits.append(outputs["logits"])
        return torch.stack(losses), torch.cat(logits)

    def replay(self, inputs: list[torch.Tensor]) -> Outputs:
        assert self.graph is not None and self.static is not None
        for static, new in zip(self.static[0], inputs):
            static.copy_(new)
        self.graph.replay()
        losses, logits = self.static[1]
        return losses.clone(), logits.clone()

    def capture_and_check(self, inputs: list[torch.Tensor]) -> Outputs:
        """Capture, replay once, undo that, and run the chunk eagerly. The graph is kept only if the two agree."""
        assert self.graph is not None
        optimizer = self.optimizers[0]
        weights = [parameter.detach() for parameter in optimizer.param_groups[0]["params"]]
        state = weights + [tensor for entry in optimizer.state.values() for tensor in entry.values()]
        before = [tensor.clone() for tensor in state]
        replayed, problem = [], None
        try:
            with torch.random.fork_rng([self.root_device] if self.root_device.type == "cuda" else []):
                static = [inputs[0].clone(), inputs[1].clone(), torch.zeros_like(inputs[2])]  # a frozen rate would show
                self.static = static, self.graph.capture(lambda: self.update(*static))
                self.replay(inputs)
                replayed = [tensor.clone() for tensor in weights]
        except Exception as error:
            problem = f"could not be captured ({str(error).strip().partition(chr(10))[0]})"
        optimizer.zero_grad()
        for tensor, saved in zip(state, before):
            tensor.copy_(saved)
        outputs = self.update(*inputs)
        if not problem and not distance(replayed, weights) <= TOLERANCE * distance(before, weights):
            problem = "gave other weights than an eager run"
        if problem:
            notice(f"The CUDA graph {problem}. Going on without it, which is slower but gives the same result.")
            self.make_graph = None
            self.drop_graph()
        self.replayed = not problem
        return outputs

    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return closure_loss  # done in `update`

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        return closure()  # likewise

    def teardown(self) -> None:
        self.drop_graph()  # Lightning now moves the weights to the CPU, away from the addresses in the graph
        super().teardown()


def distance(ones: list[torch.Tensor], others: list[torch.Tensor]) -> float:
    return float(torch.stack([(a - b).norm() for a, b in zip(ones, others)]).norm())
