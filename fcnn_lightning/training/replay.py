"""The fast path: a chunk of updates in one Lightning step, replayed as CUDA graphs on a GPU.

A Lightning step costs the host more time than a GPU needs for a whole update of this net, and so does launching
an update's kernels one by one. So a Lightning batch here is only the row numbers of several real batches, and
`update` is recorded once and replayed by a single launch. Without a graph, the same loop runs eagerly.
"""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor

from ..data.resident import to_device
from ..model.stack import normalising_one_row
from .cuda_graph import Graph
from .feed import Feed
from .graphed import Graphed
from .half import HalfCopy
from .timetable import Timetable


class Replay(SingleDeviceStrategy):
    lightning_module: Any

    def __init__(
        self, device: torch.device, timetable: Timetable, make_graph: Callable[[torch.device], Graph] | None
    ) -> None:
        super().__init__(device)
        self.timetable = timetable
        self.graphed = Graphed(make_graph(device) if make_graph else None)

    def update(self, picks: Tensor, rates: Tensor) -> tuple[Tensor, ...]:
        """An ordinary training loop over a stretch of batches. Nothing in here may read a value back to the host."""
        module, optimizer = self.lightning_module, self.optimizers[0]
        net, seen = self.half or module.net, []
        for (x, y), rate in zip(self.feed(picks), rates):
            for group, value in zip(optimizer.param_groups, rate):
                group["lr"] = value  # a tensor on the device: a graph would freeze a float
            for weight in self.weights:
                weight.grad = None
            with self.precision_plugin.train_step_context(), normalising_one_row(module.net, y.shape[-1]):
                logits = net(x)
                loss = module.objective(logits, y)
            loss.backward()
            if self.half:
                self.half.hand_back()
            optimizer.step()
            seen.append(logits.detach())
        return loss.detach(), torch.cat(seen, -2)

    def training_step(self, picks: Tensor, batch_idx: int) -> dict[str, Tensor]:
        module, timetable = self.lightning_module, self.timetable
        updates = range(module.global_step, module.global_step + len(timetable.batches_of(batch_idx)))
        exact = torch.float64 if self.root_device.type == "cpu" else torch.float32  # what the kernels read
        rates = to_device(torch.tensor([module.group_rates(n) for n in updates], dtype=exact), self.root_device)
        whole, results = timetable.stretch * timetable.batch_size, []
        for stretch in zip(picks.split(whole, -2), rates.split(timetable.stretch)):
            is_whole = stretch[0].shape[-2] == whole
            results.append(self.graphed(self.update, self.state, *stretch) if is_whole else self.update(*stretch))
        module.set_rates(updates[-1])
        self.count_updates(len(updates) - 1)
        losses, logits = zip(*results)
        return {"loss": losses[-1], "logits": torch.cat(logits, -2), "labels": self.feed.labels(picks)}

    def count_updates(self, more: int) -> None:
        """Lightning counts a step as one update. Adding the rest keeps global_step and the loggers' axis true."""
        loop = self.lightning_module.trainer.fit_loop.epoch_loop
        loop._batches_that_stepped += more
        for _ in range(more):
            loop.automatic_optimization.optim_progress.optimizer.step.increment_ready()
            loop.automatic_optimization.optim_progress.optimizer.step.increment_completed()

    def state(self) -> list[Tensor]:
        """All that an update changes."""
        net = self.lightning_module.net
        kept = [tensor for entry in self.optimizers[0].state.values() for tensor in entry.values()]
        return [tensor.detach() for tensor in (*net.parameters(), *net.buffers(), *kept) if tensor is not None]

    def on_train_start(self) -> None:
        """Runs after a checkpoint has been restored, which replaces the optimizer's settings."""
        module, optimizer = self.lightning_module, self.optimizers[0]
        module.total_updates = self.timetable.updates  # Lightning has counted chunks
        module.set_rates(module.global_step)
        for group in optimizer.param_groups:
            group["fused"] = True  # one pass over memory, and the only kernel that reads its rate from the device
            if "capturable" in group:
                group["capturable"] = self.root_device.type == "cuda"
        for entry in optimizer.state.values():
            if "step" in entry:  # Adam's count, which the stock path keeps on the host
                entry["step"] = entry["step"].to(self.root_device)
        self.weights = list(module.parameters())
        self.half = HalfCopy(module.net) if HalfCopy.suits(module) else None
        self.feed = Feed(module, self.timetable, torch.bfloat16 if self.half else torch.float32)

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return closure_loss  # done in `update`

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        return closure()  # likewise

    def teardown(self) -> None:
        self.graphed.drop()  # Lightning now moves the weights to the CPU, away from the addresses in the graph
        for name in ("feed", "half", "weights"):
            vars(self).pop(name, None)
        super().teardown()
