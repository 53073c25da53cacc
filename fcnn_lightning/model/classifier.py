"""The LightningModule. It knows nothing of the fast path, and works under any Trainer."""

import math
from copy import deepcopy
from typing import Any, Literal, cast

import torch
from lightning import LightningModule
from torch.nn import functional as F
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

from ..errors import InputError
from .assembly import check_settings, make_preprocess, start_net
from .preprocess import FIT_ROWS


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
        check_settings(self.hparams)
        self.total_updates = math.inf
        self.logs_batches = True  # `fit` has a recorder of its own, which does not make the device wait
        self.build()

    def build(self) -> None:
        h = self.hparams
        self.preprocess = make_preprocess(h)
        self.net, self.locality = start_net(h)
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
            # It depends on the images alone, not on the seed, so runs in one process share it.
            device = self.trainer.strategy.root_device
            key = self.preprocess.pixel_power, self.preprocess.whitening, len(data.rows.train), device.type
            if key not in data.images.fitted:
                self.preprocess.fit(data.training_images(FIT_ROWS).to(device))
                data.images.fitted.clear()
                data.images.fitted[key] = deepcopy(self.preprocess.state_dict())
            self.preprocess.load_state_dict(data.images.fitted[key])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(images.device.type, enabled=False):  # whitening would magnify bf16's rounding
            inputs = self.preprocess(images)
        return self.net(inputs)

    def loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = F.cross_entropy(logits, labels, label_smoothing=self.hparams.label_smoothing)
        if self.locality and self.hparams.distance_decay:
            loss = loss + self.locality.penalty(self.first_layer.weight)
        return loss

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, torch.Tensor]:
        images, labels, *share = batch
        logits = self(images)
        loss = self.loss(logits, labels)
        # DDP averages over ranks, so a rank that got fewer rows of the batch must count for less.
        return {"loss": loss * share[0] if share else loss, "logits": logits.detach(), "labels": labels}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), **self.sgd_options())

    def sgd_options(self) -> dict[str, Any]:
        h = self.hparams
        options = {"lr": h.lr, "momentum": h.momentum, "weight_decay": h.weight_decay, "fused": h.fused or None}
        return options | {"nesterov": h.nesterov and h.momentum > 0}

    def learning_rate(self, update: int) -> float:
        h = self.hparams
        progress = min(1.0, (update + 0.5) / self.total_updates)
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
        self.set_rate()

    def set_rate(self) -> None:
        if not self.trainer.lr_scheduler_configs:  # such as the Tuner's, which then has the say
            self.trainer.optimizers[0].param_groups[0]["lr"] = self.learning_rate(self.global_step)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.set_rate()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.set_rate()  # a LearningRateMonitor looks before on_train_batch_start
        # Plain cross-entropy, as in validation. Not prog_bar=True, which would read it back every time.
        loss = F.cross_entropy(outputs["logits"].float(), outputs["labels"]) if "labels" in outputs else outputs["loss"]
        self.log("train/loss", loss, logger=None if self.logs_batches else False)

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
