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

from .cuda_graph import Graph
from .feed import Feed
from .graphed import Graphed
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
        module, optimizer, size = self.lightning_module, self.optimizers[0], self.timetable.batch_size
        inputs, labels = self.feed(picks)
        seen = []
        optimizer.zero_grad()  # a failed capture may have left some
        for x, y, rate in zip(inputs.split(size), labels.split(size), rates):
            optimizer.param_groups[0]["lr"] = rate  # a tensor on the device: a graph would freeze a float
            with self.precision_plugin.train_step_context():  # the Trainer's autocast
                logits = module.net(x)
                loss = module.loss(logits, y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            seen.append(logits.detach())
        return loss.detach(), torch.cat(seen), labels

    def training_step(self, picks: Tensor, batch_idx: int) -> dict[str, Tensor]:
        module, count = self.lightning_module, len(self.timetable.batches_of(batch_idx))
        rates = torch.tensor([module.learning_rate(module.global_step + n) for n in range(count)])
        rates = rates.to(self.root_device, non_blocking=True)
        whole = self.timetable.stretch * self.timetable.batch_size
        results = [
            self.graphed(self.update, self.state, *stretch) if len(stretch[0]) == whole else self.update(*stretch)
            for stretch in zip(picks.split(whole), rates.split(self.timetable.stretch))
        ]
        losses, logits, labels = zip(*results)
        self.optimizers[0].param_groups[0]["lr"] = module.learning_rate(module.global_step + count - 1)
        self.count_updates(count - 1)
        return {"loss": losses[-1], "logits": torch.cat(logits), "labels": torch.cat(labels)}

    def count_updates(self, more: int) -> None:
        """Lightning counts a step as one update. Adding the rest keeps global_step and the loggers' axis true."""
        loop = self.lightning_module.trainer.fit_loop.epoch_loop
        loop._batches_that_stepped += more
        for _ in range(more):
            loop.automatic_optimization.optim_progress.optimizer.step.increment_ready()
            loop.automatic_optimization.optim_progress.optimizer.step.increment_completed()

    def state(self) -> list[Tensor]:
        """All that an update changes."""
        kept = [tensor for entry in self.optimizers[0].state.values() for tensor in entry.values()]
        return [*self.lightning_module.net.state_dict().values(), *kept]

    def on_train_start(self) -> None:
        """Runs after a checkpoint has been restored, which replaces the optimizer's settings."""
        module = self.lightning_module
        module.total_updates = self.timetable.updates  # Lightning has counted chunks
        module.set_rate()
        # One pass over memory, and the only kernel that reads its rate from the device.
        self.optimizers[0].param_groups[0]["fused"] = True
        self.feed = Feed(module, module.trainer.datamodule)

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return closure_loss  # done in `update`

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        return closure()  # likewise

    def teardown(self) -> None:
        self.graphed.drop()  # Lightning now moves the weights to the CPU, away from the addresses in the graph
        vars(self).pop("feed", None)
        super().teardown()
