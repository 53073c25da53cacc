"""Trials that train together. On disk there is no stack, only their ordinary checkpoints: split, and joined again."""

from collections.abc import Sequence
from typing import Any

import torch

from ..data.datamodule import EVALUATION_BATCH
from ..data.images import ImageSet
from ..hardware import free_memory
from ..model.assembly import layer_weights, widths
from ..model.trials import MAY_DIFFER
from ..runs.folder import CHECKPOINT, RUN_KEY, checksum, read_checkpoint, write_checkpoint
from .checkpoints import AtomicIO
from .home import Home
from .logbook import Logbook
from .onednn import onednn_pays
from .plan import Plan

MAX_STACK = 128  # each member holds a lock, which is an open file
CPU_WEIGHTS = 2**21  # a CPU gains from a stack while its weights stay in the cache
OWN_SETTINGS = {"seed_everything", "run_dir", *(f"model.{name}" for name in MAY_DIFFER)}
STACKED = ("net.", "locality.")


def can_stack(plan: Plan) -> bool:
    settings = plan.settings
    is_for_one_run = any(plan.options.get(name) for name in ("callbacks", "logger", "max_time"))
    is_own = settings.net is not None or settings.module is not None
    is_built_in = not is_own and settings["model.members"] == 1 and not settings["ckpt_path"]
    # Dropout's masks come from one random stream, so a member would not get those that it gets alone.
    return is_built_in and not (plan.stock_reason or is_for_one_run or settings["model.dropout"])


def largest_stack(plan: Plan, images: ImageSet, most: int | None) -> int:
    h = plan.settings.for_model(images)
    weights, units, device = sum(layer_weights(h)), sum(widths(h)) + h["num_classes"], plan.hardware.device
    batch = plan.timetable.stretch * plan.timetable.batch_size * images.train.images[0].numel()
    # Weights, gradients, the optimizer's state and the graph check's copies; then activations; then the epoch's order.
    each = 4 * (12 * weights + 3 * units * max(EVALUATION_BATCH, plan.timetable.batch_size) + 3 * batch)
    fitting = min(
        free_memory(device) / 2 / each, free_memory(torch.device("cpu")) / 2 / (20 * weights + 64 * plan.timetable.rows)
    )
    paying = most or (CPU_WEIGHTS // weights if device.type == "cpu" else MAX_STACK)
    if not most and onednn_pays(plan, layer_weights(h)):  # a stack's batched products cannot use it
        return 1
    return max(1, min(int(fitting), paying, MAX_STACK))


def member_of(weights: dict[str, Any], n: int, prefixes: Any = "") -> dict[str, Any]:
    return {name: t[n].clone() if name.startswith(prefixes) and t.ndim else t for name, t in weights.items()}


class StackIO(AtomicIO):
    def __init__(self, homes: Sequence[Home], logbooks: Sequence[Logbook]) -> None:
        self.members = list(zip(homes, logbooks))

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        (optimizer,) = checkpoint["optimizer_states"]
        for n, (home, logbook) in enumerate(self.members):
            if logbook.failure:
                continue
            weights, h = member_of(checkpoint["state_dict"], n, STACKED), home.settings.for_model(home.images)
            record = checkpoint[RUN_KEY] | {"identity": home.identity}
            if record["finished"]:
                record["checksum"] = checksum({name: t for name, t in weights.items() if name.startswith("net.")})
            groups = [group | {"lr": h["lr"], "weight_decay": h["weight_decay"]} for group in optimizer["param_groups"]]
            state = {index: member_of(entry, n) for index, entry in optimizer["state"].items()}
            seed = {"seed": home.settings["seed_everything"]}
            own = {
                "state_dict": weights,
                "optimizer_states": [{"state": state, "param_groups": groups}],
                "hyper_parameters": h,
                "datamodule_hyper_parameters": checkpoint["datamodule_hyper_parameters"] | seed,
                "callbacks": {"Recorder": checkpoint["callbacks"]["Recorder"] | logbook.state_dict()},
                RUN_KEY: record,
            }
            write_checkpoint(home.folder / CHECKPOINT, checkpoint | own)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        def joined(each: list[dict[str, Any]], prefixes: Any = "") -> dict[str, Any]:
            stacked = [name for name in each[0] if name.startswith(prefixes) and name != "step"]
            return each[0] | {name: torch.stack([one[name] for one in each]) for name in stacked}

        each = [read_checkpoint(home.folder / CHECKPOINT) for home, _ in self.members]
        for one, (_, logbook) in zip(each, self.members):
            logbook.load_state_dict(one["callbacks"]["Recorder"])
        optimizers = [one["optimizer_states"][0] for one in each]
        state = {
            index: joined([optimizer["state"][index] for optimizer in optimizers]) for index in optimizers[0]["state"]
        }
        weights = joined([one["state_dict"] for one in each], STACKED)
        return each[0] | {"state_dict": weights, "optimizer_states": [optimizers[0] | {"state": state}]}
