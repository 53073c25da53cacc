"""The LightningModule. It knows nothing of the fast path, and works under any Trainer."""

import math
from typing import Any, Literal, cast

import torch
from lightning import LightningModule
from torch.nn import functional as F
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

from ..errors import InputError, check_range
from .locality import Locality
from .net import FCNN
from .preprocess import FIT_ROWS, Preprocess


class FCNNClassifier(LightningModule):
    hparams: Any

    def __init__(
        self,
        num_layers: int = 2,
        hidden_size: int = 1024,
        lr: float = 0.01,
        momentum: float = 0.9,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        schedule: Literal["constant", "linear"] = "constant",
        warmup: float = 0.0,
        label_smoothing: float = 0.0,
        dropout: float = 0.0,
        pixel_power: float = 1.0,
        whitening: float = 0.0,
        init_radius: float = 0.0,
        init_waves: bool = False,
        distance_decay: float = 0.0,
        fused: bool = False,
        image_shape: tuple[int, int] = (28, 28),
        num_classes: int = 10,
    ) -> None:
        """A fully connected net on raw 0-255 pixels, trained by SGD.

        Args:
            num_layers: Hidden layers; 0 is a linear model.
            hidden_size: The width of each hidden layer.
            lr: The learning rate at its peak.
            momentum: SGD's momentum.
            nesterov: Use Nesterov's momentum.
            weight_decay: The L2 penalty.
            schedule: After the warm-up the rate stays constant, or falls to 0 in a line.
            warmup: The share of the updates over which the rate rises from 0.
            label_smoothing: The share of each target that is spread over all classes.
            dropout: The share of hidden units dropped in training.
            pixel_power: Pixels are raised to this power; 0.5 brings out dark detail.
            whitening: The softness of ZCA whitening; 0 turns whitening off.
            init_radius: First-layer units start as patches of this radius, in pixels; 0 is torch's usual start.
            init_waves: With init_radius, the patches start as stripes, not noise, and the biases 0.3 lower.
            distance_decay: Extra weight decay on a first-layer unit's weights far from its patch.
            fused: Use the fused SGD kernel. The fast path always does.
            image_shape: Height and width; taken from the data module where there is one.
            num_classes: Likewise taken from the data module.
        """
        super().__init__()
        self.save_hyperparameters()
        for name in ("num_layers", "lr", "weight_decay", "whitening", "init_radius", "distance_decay"):
            check_range(f"model.{name}", self.hparams[name], 0, 1000)
        for name in ("momentum", "warmup", "label_smoothing", "dropout"):
            check_range(f"model.{name}", self.hparams[name], 0, 1, below=True)
        check_range("model.hidden_size", hidden_size, 1)
        check_range("model.pixel_power", pixel_power, 0.01, 4)
        if schedule not in ("constant", "linear"):
            raise InputError(f"model.schedule is {schedule!r}; it must be constant or linear")
        self.total_updates = math.inf
        self.build()

    def build(self) -> None:
        h = self.hparams
        pixels = math.prod(h.image_shape)
        self.preprocess = Preprocess(pixels, h.pixel_power, h.whitening)
        self.net = FCNN(h.num_layers, h.hidden_size, h.dropout, pixels, h.num_classes)
        if h.num_layers and (h.init_radius or h.distance_decay):
            self.locality = Locality(self.first_layer, h.image_shape, h.init_radius, h.init_waves, h.distance_decay)
        self.accuracy = MulticlassAccuracy(h.num_classes, average="micro", validate_args=False)
        self.mean_loss = MeanMetric(nan_strategy="disable")

    @property
    def first_layer(self) -> torch.nn.Linear:
        return cast(torch.nn.Linear, self.net.layers[0])

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if stage != "fit" or data is None or not hasattr(data, "training_images"):
            return
        found = {"image_shape": data.images.image_shape, "num_classes": len(data.images.class_names)}
        if found != {"image_shape": tuple(self.hparams.image_shape), "num_classes": self.hparams.num_classes}:
            self.hparams.update(found)
            self.build()
        if self.preprocess.needs_fit:
            self.preprocess.fit(data.training_images(FIT_ROWS).to(self.trainer.strategy.root_device))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(images.device.type, enabled=False):  # whitening would magnify bf16's rounding
            inputs = self.preprocess(images)
        return self.net(inputs)

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, torch.Tensor]:
        images, labels, *share = batch
        logits = self(images)
        loss = F.cross_entropy(logits, labels, label_smoothing=self.hparams.label_smoothing)
        if self.hparams.num_layers and self.hparams.distance_decay:
            loss = loss + self.locality.penalty(self.first_layer.weight)
        # DDP averages over ranks, so a rank that got fewer rows of the batch must count for less.
        return {"loss": loss * share[0] if share else loss, "logits": logits.detach()}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), **self.sgd_options())

    def sgd_options(self) -> dict[str, Any]:
        h = self.hparams
        options = {"lr": h.lr, "momentum": h.momentum, "weight_decay": h.weight_decay, "fused": h.fused or None}
        return options | {"nesterov": h.nesterov and h.momentum > 0}

    def learning_rate(self, update: int) -> float:
        h = self.hparams
        progress = (update + 0.5) / self.total_updates
        if progress < h.warmup:
            return h.lr * progress / h.warmup
        return h.lr * (1 - progress) / (1 - h.warmup) if h.schedule == "linear" else h.lr

    def on_train_start(self) -> None:
        if self.preprocess.needs_fit:
            raise InputError(
                "whitening is not fitted: pass the data module to fit(), or call model.preprocess.fit(images)"
            )
        self.total_updates = self.trainer.estimated_stepping_batches
        if self.total_updates == math.inf and (self.hparams.warmup or self.hparams.schedule != "constant"):
            raise InputError("a schedule needs to know the end: set trainer.max_epochs or trainer.max_steps")
        self.trainer.optimizers[0].param_groups[0].update(self.sgd_options())  # a resumed optimizer has the old ones

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if not self.trainer.lr_scheduler_configs:  # such as the Tuner's, which then has the say
            self.trainer.optimizers[0].param_groups[0]["lr"] = self.learning_rate(self.global_step)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.log("train/loss", outputs["loss"])  # not prog_bar=True, which would read it back every time

    def on_validation_epoch_start(self) -> None:
        self.accuracy.reset()
        self.mean_loss.reset()

    on_test_epoch_start = on_validation_epoch_start

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        images, labels = batch
        logits = self(images)
        self.accuracy.update(logits, labels)
        self.mean_loss.update(F.cross_entropy(logits, labels, reduction="none"))

    test_step = validation_step

    def predict_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return self(batch[0]).softmax(1)

    def on_validation_epoch_end(self) -> None:
        self.log_scores("val")

    def on_test_epoch_end(self) -> None:
        self.log_scores("test")

    def log_scores(self, stage: str) -> None:
        self.log(f"{stage}/acc", self.accuracy.compute(), prog_bar=True)
        self.log(f"{stage}/loss", self.mean_loss.compute())
        with self.mean_loss.sync_context():
            self.log(f"{stage}/count", self.mean_loss.metric_state["weight"], logger=False)  # type: ignore[arg-type]
