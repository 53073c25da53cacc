"""The benchmark's figures as tables, a chart and JSON."""

from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.ticker import NullFormatter

from ..console import text_table
from ..reports.figures import BLUE, GREY, Picture, tidy
from ..storage import write_atomically, write_json
from .contenders import OURS


@dataclass(frozen=True, repr=False)
class Benchmark:
    figures: dict[str, Any]  # bench.json

    def write(self, folder: Path) -> None:
        write_json(folder / "bench.json", self.figures)
        write_atomically(folder / "ladder.png", self.plot()._repr_png_())

    def plot(self) -> Picture:
        entries = self.figures["epochs"]
        axes = (figure := Picture(9, 4.4)).subplots()
        medians = [entry["median"] for entry in entries if entry["median"]]
        left = min(medians) / 3
        for n, entry in enumerate(entries):
            if entry["not_run"]:
                axes.text(left * 1.05, n, f"not run: {entry['not_run']}", va="center", color="dimgrey", style="italic")
                continue
            axes.barh(n, entry["median"], color=BLUE if entry["group"] == "ladder" else GREY)
            axes.plot([min(entry["seconds"]), max(entry["seconds"])], [n, n], color="black", linewidth=1)
            label = f"{entry['median']:.3g} s" + " (extrapolated)" * entry["extrapolated"]
            axes.text(max(entry["seconds"]) * 1.06, n, label, va="center")
        axes.set_yticks(range(len(entries)), [entry["name"] for entry in entries])
        title = f"This package's ladder (blue) and its peers on {self.figures['hardware']['name']}"
        xlabel = f"seconds for {self.figures['epoch_images']:,} images: median and range, log scale"
        tidy(axes, xscale="log", xlim=(left, max(medians) * 6), ylim=(len(entries) - 0.4, -0.6), xlabel=xlabel)
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
        figure.suptitle(title)
        return figure

    def __repr__(self) -> str:
        f = self.figures
        software = ", ".join(f"{name} {version}" for name, version in f["versions"].items())
        head = f"{f['hardware']['name']}; {f['dataset']}; {f['mode']} mode\n{software}"
        sizes = [
            [b["batch_size"], f"{b['images_per_second']:,.0f}", f"{b['peak_memory_bytes'] / 1e6:,.0f}"]
            for b in f["batch_sizes"]
        ]
        return "\n\n".join(
            [head, epoch_table(f), accuracy_table(f), text_table([["batch size", "images/s", "peak MB"], *sizes], 0)]
        )


def epoch_table(figures: dict[str, Any]) -> str:
    ours = next(entry["median"] for entry in figures["epochs"] if entry["name"] == OURS)
    rows = [[f"An epoch of {figures['epoch_images']:,} images", "median s", "range", "ratio", ""]]
    for entry in figures["epochs"]:
        name = f"{entry['group']}: {entry['name']}"
        if entry["not_run"]:
            rows.append([name, "not run", "", "", entry["not_run"]])
        else:
            spread = f"{min(entry['seconds']):.3g}-{max(entry['seconds']):.3g}"
            ratio = f"{entry['median'] / ours:.2f}" if ours else ""
            rows.append([name, f"{entry['median']:.3g}", spread, ratio, "extrapolated" * entry["extrapolated"]])
    return text_table(rows)


def accuracy_table(figures: dict[str, Any]) -> str:
    rows: list[list[object]] = [
        ["Time to accuracy", "runs", "epochs", "test", "reaches 90%", "train s", "cold process s"]
    ]
    for run in figures["time_to_accuracy"]:
        accuracy, times = (
            run["mean_test_accuracy"],
            (f"{median(run[key]):.1f}" for key in ("train_seconds", "process_seconds")),
        )
        rows.append(
            [
                run["preset"],
                len(run["seeds"]),
                run["epochs"],
                f"{accuracy:.2%}",
                "yes" if accuracy >= 0.9 else "no",
                *times,
            ]
        )
    quick, *baseline = (median(run["train_seconds"]) for run in figures["time_to_accuracy"])
    if not baseline:
        return text_table(rows) + "\nbaseline's 15 epochs are only run in full mode."
    return text_table(rows) + f"\n{rows[1][0]} finishes {baseline[0] / quick:.1f} times sooner than baseline."
