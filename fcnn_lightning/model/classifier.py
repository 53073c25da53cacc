"""The LightningModule. It knows nothing of the fast path, and works under any Trainer."""

import math
from copy import deepcopy
from typing import Any, Literal

import torch
from lightning import LightningModule
from lightning.fabric.utilities import AttributeDict
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import CatMetric, MeanMetric
from torchmetrics.classification import MulticlassAccuracy

from ..errors import InputError
from .assembly import check_settings, make_preprocess, start_net
from .optimizing import OPTIMIZERS, cross_entropy, optimizer_options, scheduled
from .own_net import make_own
from .predicting import combined, image_scores, judge, views, warn_if_scaled
from .preprocess import FIT_ROWS
from .stack import Stack, normalising_one_row


class FCNNClassifier(LightningModule):
    hparams: Any
    net: Any

    def __init__(
        self,
        num_layers: int = 2,
        hidden_size: int = 1024,
        lr: float = 0.01,
        momentum: float = 0.9,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        schedule: Literal["constant", "linear", "cosine"] = "constant",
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
        *,
        hidden_sizes: list[int] | None = None,
        activation: Literal["relu", "leaky_relu", "gelu", "silu", "tanh", "sigmoid", "abs"] = "relu",
        batch_norm: bool = False,
        optimizer: Literal["sgd", "adam", "adamw"] = "sgd",
        output_lr: float = 1.0,
        patterns: int = 0,
        members: int = 1,
        mirror: bool = False,
        net: Any = None,
    ) -> None:
        """A fully connected net on raw 0-255 pixels, trained by SGD or Adam.

        Args:
            num_layers: Hidden layers; 0 is a linear model.
            hidden_size: The width of each hidden layer.
            lr: The learning rate at its peak.
            momentum: SGD's momentum.
            nesterov: Use Nesterov's momentum.
            weight_decay: The L2 penalty.
            schedule: After the warm-up the rate stays constant, or falls to 0 in a line or a cosine.
            warmup: The share of the updates over which the rate rises from 0.
            label_smoothing: The share of each target that is spread over all classes.
            dropout: The share of hidden units dropped in training.
            pixel_power: Pixels are raised to this power; 0.5 brings out dark detail.
            whitening: The softness of ZCA whitening; 0 turns whitening off.
            init_radius: First-layer units start as patches of this radius, in pixels; 0 is torch's usual start.
            init_waves: With init_radius, the patches start as stripes, not noise, and ReLU's biases 0.3 lower.
            distance_decay: Extra weight decay on a first-layer unit's weights far from its patch.
            fused: Use the optimizer's fused kernel. The fast path always does.
            image_shape: Height and width; taken from the data module where there is one.
            num_classes: Likewise taken from the data module.
            hidden_sizes: The width of each hidden layer in turn, in place of num_layers and hidden_size.
            activation: What follows each hidden layer.
            batch_norm: Put batch norm before each activation.
            optimizer: Adam and AdamW take neither momentum nor nesterov, and want a rate near 0.001.
            output_lr: The output layer's rate, as a multiple of lr.
            patterns: In place of pixels, show the net this many patterns down times as many across; 0 shows pixels.
            members: Train the nets of this many seeds together, and predict by their mean probability.
            mirror: Predict by the mean probability for an image and its mirror image.
            net: A net of your own, from floats (batch, 1, height, width) to logits, in place of the built-in one.
        """
        super().__init__()
        self.save_hyperparameters(ignore="net")
        given = locals()
        self._keywords = {name: given[name] for name in FCNNClassifier.__init__.__kwdefaults__ or ()}
        check_settings(self._settings)
        if net is not None and (members > 1 or patterns):
            raise InputError("model.members and model.patterns need the built-in net. For your own, sweep over seeds.")
        self.total_updates = math.inf
        self.batch_logging: dict[str, Any] | None = {}  # options of `log`, or None: `fit` has a recorder of its own
        self.member_sums = CatMetric(nan_strategy="disable")
        self._pixels_seen = False
        self._peaks: list[float] = []  # the rates of a subclass's own optimizer
        self.build()
        self._built = repr(self.net)

    @property
    def _settings(self) -> Any:
        """hparams, unless a subclass has an argument of its own by the name of one of our keywords."""
        return AttributeDict(self.hparams | self._keywords)

    def build(self) -> None:
        h = self._settings
        self.preprocess = make_preprocess(h)
        if h.net is None:
            self.net, self.locality = start_net(h, self.preprocess, self.member_seeds(torch.initial_seed()))
        else:
            self.net, self.locality = make_own(h.net, h.image_shape, h.num_classes), None
        self.accuracy = MulticlassAccuracy(h.num_classes, average="micro", validate_args=False)
        self.mean_loss = MeanMetric(nan_strategy="disable")

    def member_seeds(self, first: int) -> list[int] | None:
        return [first + n for n in range(self._settings.members)] if self._settings.members > 1 else None

    @property
    def first_layer(self) -> torch.nn.Linear:
        return self.net.layers[0]

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if stage != "fit" or data is None or not hasattr(data, "training_images"):
            return
        found = {"image_shape": data.images.image_shape, "num_classes": len(data.images.class_names)}
        if found != {"image_shape": tuple(self.hparams.image_shape), "num_classes": self.hparams.num_classes}:
            self.hparams.update(found)
            net, is_ours = self.net, repr(self.net) == self._built
            self.build()
            self._built = repr(self.net)
            self.net = self.net if is_ours else net  # a subclass's own
        data.member_seeds = self.member_seeds
        if self.preprocess.needs_fit:
            # It depends on the images alone, not on the seed, so runs in one process share it.
            device, p = self.trainer.strategy.root_device, self.preprocess
            key = self._settings.patterns, p.pixel_power, p.whitening, data.rows.train.tobytes(), device.type
            if key not in data.images.fitted:
                p.fit(data.training_images(FIT_ROWS).to("cpu" if self._settings.patterns else device))
                data.images.fitted.clear()
                data.images.fitted[key] = deepcopy(p.state_dict())
            p.load_state_dict(data.images.fitted[key])
            if self._settings.patterns and repr(self.net) == self._built:
                self.net = start_net(self._settings, p, self.member_seeds(torch.initial_seed()))[0]

    def forward(self, images: Tensor) -> Tensor:
        if not (self._pixels_seen and images.is_cuda):  # a look at every batch would make a GPU wait
            warn_if_scaled(images)
            self._pixels_seen = True
        shown = views(self.preprocess, images, self._settings, mirror=not self.training)
        return combined(judge(self.net, shown))

    def objective(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss = cross_entropy(logits, labels, self._smoothing)
        if self.hparams.distance_decay and self.locality:
            loss = loss + self.locality.penalty(self.first_layer.weight)
        return loss

    @property
    def _smoothing(self) -> Any:
        return self.hparams.label_smoothing

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        images, labels, *share = batch
        with normalising_one_row(self.net, labels.shape[-1]):
            if not isinstance(self.net, Stack):
                logits = self(images)
            else:  # each member has a batch of its own, or all share one
                warn_if_scaled(images)
                (inputs,) = views(self.preprocess, images.flatten(0, labels.ndim - 1), self._settings, mirror=False)
                logits = self.net(inputs.view(*labels.shape, -1))
        loss = self.objective(logits, labels)
        # DDP averages over ranks, so a rank that got fewer rows of the batch must count for less.
        return {"loss": loss * share[0] if share else loss, "logits": logits.detach(), "labels": labels}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = [{"params": group} for group in self.parameter_groups()]
        optimizer: Any = OPTIMIZERS[self._settings.optimizer](groups, **self.sgd_options())
        optimizer.made_with = self.sgd_options()
        return optimizer

    def parameter_groups(self) -> list[list[Any]]:
        if self._settings.output_lr == 1 or not hasattr(self.net, "layers"):
            return [list(self.parameters())]
        output = list(self.net.layers[-1].parameters())
        return [[p for p in self.parameters() if all(p is not q for q in output)], output]

    def sgd_options(self) -> dict[str, Any]:
        return optimizer_options(self._settings)

    def learning_rate(self, update: int) -> float:
        return scheduled(self.hparams, self.hparams.lr, update, self.total_updates)

    def group_rates(self, update: int) -> list[Any]:
        """One for each group of the optimizer. A subclass's own rates follow the schedule, if there is one."""
        rate, h = self.learning_rate(update), self._settings
        if not self._peaks:
            return [rate, rate * h.output_lr][: len(self.trainer.optimizers[0].param_groups)]
        is_scheduled = h.warmup or h.schedule != "constant" or rate != h.lr
        return [peak * rate / h.lr for peak in self._peaks] if is_scheduled and h.lr else []

    def set_rates(self, update: int) -> None:
        if not self.trainer.lr_scheduler_configs:  # such as the Tuner's, which then has the say
            for group, rate in zip(self.trainer.optimizers[0].param_groups, self.group_rates(update)):
                group["lr"] = rate

    def on_fit_start(self) -> None:
        optimizer = self.trainer.optimizers[0]  # as it was made: a checkpoint is not restored yet
        made_with = getattr(optimizer, "made_with", None)
        is_ours = made_with and all(group.items() >= made_with.items() for group in optimizer.param_groups)
        is_ours = is_ours and len(optimizer.param_groups) == len(self.parameter_groups())
        self._peaks = [] if is_ours else [group["lr"] for group in optimizer.param_groups]

    def on_train_start(self) -> None:
        if self.preprocess.needs_fit:
            raise InputError(
                "whitening is not fitted: pass the data module to fit(), or call model.preprocess.fit(images)"
            )
        self.total_updates = self.trainer.estimated_stepping_batches
        if self.total_updates == math.inf and (self.hparams.warmup or self.hparams.schedule != "constant"):
            raise InputError("a schedule needs to know the end: set trainer.max_epochs or trainer.max_steps")
        for group in [] if self._peaks else self.trainer.optimizers[0].param_groups:
            group.update(self.sgd_options())  # a resumed optimizer has the old ones
        self.set_rates(self.global_step)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.set_rates(self.global_step)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.set_rates(self.global_step)  # a LearningRateMonitor looks before on_train_batch_start
        if self.batch_logging is not None and "logits" in (outputs or {}):
            # Plain cross-entropy, as in validation. Not prog_bar=True, which would read it back every time.
            labels = outputs["labels"] if "labels" in outputs else batch[1]
            loss, accuracy = image_scores(outputs["logits"], labels).flatten(1).mean(1)
            self.log_dict({"train/loss": loss, "train/acc": accuracy}, **self.batch_logging)
        elif self.batch_logging is not None and outputs:
            self.log("train/loss", outputs["loss"], **self.batch_logging)

    def on_validation_epoch_start(self) -> None:
        for metric in (self.accuracy, self.mean_loss, self.member_sums):
            metric.reset()

    on_test_epoch_start = on_validation_epoch_start

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        images, labels = batch
        if isinstance(self.net, Stack):
            each = judge(self.net, views(self.preprocess, images, self._settings))
            self.member_sums.update(image_scores(each, labels).sum(2)[None])  # (1, loss and hits, members)
            logits = combined(each)
        else:
            logits = self(images)
        self.accuracy.update(logits, labels)
        self.mean_loss.update(F.cross_entropy(logits, labels, reduction="none"))

    test_step = validation_step

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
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

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if hasattr(data := self.trainer.datamodule, "training_images"):  # type: ignore[attr-defined]
            # Lightning leaves this out of a weights-only file, and names it after a subclass.
            checkpoint["FashionMNISTDataModule"] = checkpoint.get(type(data).__qualname__) or data.state_dict()
