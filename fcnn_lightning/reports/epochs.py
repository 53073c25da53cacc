"""Reading a run's curves by epoch, and finding its best one. Epochs are counted from 1 here, as people count them."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..runs.folder import Point
from ..runs.state import State

CLEARLY_WORSE = 0.005  # about one standard error of an accuracy that is measured on 5,000 images


def is_full_validation(point: Point) -> bool:
    return "val/acc" in point and "val/part" not in point


def updates_per_epoch(points: Sequence[Point]) -> float | None:
    """None until the curves reach the end of the first epoch."""
    first_epoch = [point for point in points if point["epoch"] == 0]
    if first_epoch and (points[-1]["epoch"] > 0 or any(map(is_full_validation, first_epoch))):
        return first_epoch[-1]["step"]
    return None


def validation_by_epoch(points: Sequence[Point]) -> dict[int, Point]:
    """For each epoch that was validated, its best score on all validation images. Most epochs have only one."""
    found: dict[int, Point] = {}
    for point in filter(is_full_validation, points):
        epoch = int(point["epoch"]) + 1
        if epoch not in found or point["val/acc"] > found[epoch]["val/acc"]:
            found[epoch] = point
    return found


def best_epoch(points: Sequence[Point], result: Mapping[str, Any] | None) -> int | None:
    """The one that `final_weights: best` kept, or else the first with the highest validation accuracy."""
    if result and result.get("best_epoch"):
        return result["best_epoch"]
    validated = validation_by_epoch(points)
    return max(validated, key=lambda epoch: validated[epoch]["val/acc"], default=None)


def training_accuracy(points: Sequence[Point], epoch: int) -> float | None:
    """Over that epoch's batches, each as it was trained on: with dropout and augmentation, and changing weights."""
    logged = [point for point in points if point["epoch"] == epoch - 1 and "train/acc" in point]
    counts = [point.get("train/images", 1) for point in logged]  # the first release did not store them
    return sum(count * point["train/acc"] for count, point in zip(counts, logged)) / sum(counts) if logged else None


def stopped_early(result: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    """Whether a finished run ended before both of its limits, as EarlyStopping makes it do. -1 is no limit."""
    max_epochs, max_steps = config.get("trainer.max_epochs"), config.get("trainer.max_steps", -1)
    if max_epochs is None or config.get("trainer.fast_dev_run"):
        return False
    return not (0 <= max_epochs <= result["epochs"] or 0 <= max_steps <= result["updates"])


def keeps_best(state: State) -> bool:
    """Whether the model has the best epoch's weights. Without validation there is no best epoch."""
    settings = state.config | (state.identity or {})
    return settings.get("final_weights") == "best" and best_epoch(state.points, state.result) is not None


def model_epoch(state: State) -> int:
    """The epoch whose weights a finished run's model has."""
    assert state.result is not None
    best = best_epoch(state.points, state.result)
    return best if best and keeps_best(state) else state.result["epochs"]


def which_epoch(state: State) -> str | None:
    """Which epoch a finished run's scores belong to. None if it ran to its end, and that was about its best."""
    result = state.result
    assert result is not None
    last, best = result["epochs"], best_epoch(state.points, result)
    peak = validation_by_epoch(state.points).get(best or 0, {}).get("val/acc")
    is_early = stopped_early(result, state.config)
    sentences = []
    if is_early:
        limit = state.config["trainer.max_epochs"]
        sentences.append(f"It stopped early, after epoch {last}{f' of {limit}' if limit > 0 else ''}.")
    if keeps_best(state):
        sentences.append(which_was_kept(state.points, result))
    elif peak is not None and result["val_accuracy"] is not None:
        shortfall = peak - result["val_accuracy"]
        if shortfall >= CLEARLY_WORSE or (is_early and shortfall > 0):
            when = "An earlier point of the last epoch" if best == last else f"Epoch {best}"
            sentences.append(
                f"{when} was the best on validation, at {peak:.2%}, but the model and its scores are those of "
                f"epoch {last}, at {result['val_accuracy']:.2%}. To keep the best epoch, set final_weights to best."
            )
        elif is_early:
            sentences.append("No earlier epoch was better on validation, so final_weights: best would gain nothing.")
    return " ".join(sentences) or None


def which_was_kept(points: Sequence[Point], result: Mapping[str, Any]) -> str:
    """A run that went on from another's checkpoint has that one's curves too, but of its weights only the last."""
    kept, highest = best_epoch(points, result), best_epoch(points, None)
    peak = validation_by_epoch(points)[highest]["val/acc"] if highest else 0
    if peak <= result["val_accuracy"]:
        return f"The model and its scores are those of epoch {kept}, the best of {result['epochs']} on validation."
    return (
        f"The model and its scores are those of epoch {kept}. Epoch {highest} was better on validation, at {peak:.2%}, "
        "but final_weights was not yet set to best, so its weights were not kept."
    )
