"""What a report says about one run."""

from pathlib import Path
from typing import Any

import numpy as np

from ..console import counted
from ..data.sources import SAMPLE_WARNING
from ..model.assembly import widths
from ..model.own_net import BUILT_IN_SETTINGS, OwnNet
from ..runs.stored import StoredRun
from . import figures
from .page import Page


def write_page(run: StoredRun, path: Path) -> Path:
    page = Page(path, f"Run {run.path.resolve().name}")
    describe_run(page, run)
    return page.write()


def describe_run(page: Page, run: StoredRun) -> None:
    result, config, scores = run.result, run.config, run.evaluate()
    low, high = scores.interval
    net = net_in_words(run.trained.model)
    page.text(
        f"{net} classifies {scores.accuracy:.2%} of the {scores.count:,} test images of {scores.dataset} correctly "
        f"(95% interval {low:.1%} to {high:.1%}), "
        f"after {counted(result['epochs'], 'epoch')} in {result['train_seconds']:.1f} seconds.",
        "lead",
    )
    copies = f"{scores.copies:,} of the test images are exact copies of training images." if scores.copies else None
    for warning in filter(None, [result["dataset"] == "sample" and SAMPLE_WARNING, result.get("warning"), copies]):
        page.text(warning, "warning")
    if members := result.get("member_test_accuracies"):
        page.text(f"Its members alone score {', '.join(f'{accuracy:.2%}' for accuracy in members)}.")

    page.heading("Training")
    page.figure("curves", figures.curves(run.metrics))
    if parts := {int(point["val/part"]) for point in run.metrics if "val/part" in point}:
        page.text(f"Validation points within an epoch (hollow) use a fixed {max(parts):,} of the validation images.")

    page.heading("Accuracy by class")
    page.figure("class-accuracy", figures.class_accuracy(scores))
    page.table(scores.class_table())

    page.heading("Confusion matrix")
    errors = np.array(scores.confusion_matrix)
    np.fill_diagonal(errors, 0)
    if errors.any():
        true, said = (run.class_names[n] for n in np.unravel_index(errors.argmax(), errors.shape))
        page.text(f"The commonest mistake is {true} taken for {said}: {errors.max():,} of {errors.sum():,} mistakes.")
    page.figure("confusion-matrix", figures.confusion(scores))

    if scores.mistakes:
        page.heading("The most confident mistakes")
        page.text("Above each image: the prediction with its probability, then the label in the data.")
        page.figure("mistakes", figures.mistakes(scores))

    if weights := figures.first_layer(run.trained.model, run.trained.image_shape):
        page.heading("What the first layer looks for")
        page.text("Each square is one unit's weights on the preprocessed image: red adds, and blue subtracts.")
        page.figure("first-layer", weights)

    page.heading("Settings")
    shown = [
        key for key in config if key.startswith(("model.", "data.", "trainer.", "seed")) and config[key] is not None
    ]
    unused = BUILT_IN_SETTINGS if config.get("net") else ("num_layers", "hidden_size") * ("model.hidden_sizes" in shown)
    shown = [key for key in shown if key.removeprefix("model.") not in unused]
    page.table([["setting", "value"], *([key, config[key]] for key in shown)])

    page.heading("Hardware and software")
    facts = {
        "device": f"{result['device']} ({result['device_name']})",
        "processes": result["processes"],
        "precision": result["precision"],
        "execution": result["execution"],
        "parameters": f"{result['parameters']:,}",
        "images a second": f"{result['images_per_second']:,.0f}",
        "peak memory": f"{result['peak_memory_bytes'] / 1e6:,.0f} MB",
    }
    page.table([["item", "value"], *facts.items(), *result["versions"].items()])


def net_in_words(model: Any) -> str:
    if isinstance(model.net, OwnNet):
        return f"The net {type(model.net.own).__name__}"
    sizes, members = widths(model.h), model.h["members"]
    units = sizes[0] if len(set(sizes)) == 1 else "-".join(map(str, sizes))
    layers = f"{counted(len(sizes), 'hidden layer')} of {units} units" if sizes else "no hidden layer"
    return f"An ensemble of {members} nets with {layers}" if members > 1 else f"A net with {layers}"
