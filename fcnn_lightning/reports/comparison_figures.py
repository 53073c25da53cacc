"""The pictures of a comparison."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.ticker import NullFormatter

from .figures import BLUE, GREY, ORANGE, Picture, literal, tidy
from .statistics import Group, ranking, shown_value
from .trend import Trend

MAX_ROWS, MAX_CURVES, MAX_TICKS = 20, 10, 10
TREND_HEIGHT = 3.8


def overview(groups: Sequence[Group], trend: Trend | None = None) -> Picture:
    """A row's colour is its curves' too, so the chart of the rows is the legend of those below it."""
    best = ranking(groups)
    shown = list(groups) if len(groups) <= MAX_ROWS else best[:MAX_ROWS]
    drawn = [g for g in shown if any(g is other for other in best[:MAX_CURVES])]
    colours = {id(g): colormaps["tab10"](n) for n, g in enumerate(drawn)}
    heights = ([TREND_HEIGHT] if trend else []) + [0.8 + 0.32 * len(shown), 3.8]
    figure = Picture(10, sum(heights))
    *above, top, bottom = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    has_folds = any(g.is_cross_validated for g in groups)
    repeats, bars = ("folds", "standard deviation") if has_folds else ("seeds", "95% interval")
    axes = top.subplots()
    for n, g in enumerate(shown):
        if values := [100 * value for value in g.values("val_accuracy")]:
            axes.plot(values, [n + 0.25] * len(values), ".", color=GREY, markersize=4)
            axes.errorbar(
                fmean(values), n, xerr=100 * g.error_bar("val_accuracy"), fmt="o", color=colours.get(id(g), GREY)
            )
    labels = [literal(g.name, 60) + (" (diverged)" if g.missing["diverged"] else "") for g in shown]
    axes.set_yticks(range(len(shown)), labels)
    part = f"the best {len(shown)} of {len(groups)}; " if len(shown) < len(groups) else ""
    tidy(
        axes,
        ylim=(max(len(shown), 1) - 0.4, -0.6),
        xlabel=f"validation accuracy, %: {part}mean, {bars}, and {repeats} in grey",
    )
    unit = unit_of_curves(drawn)
    for axes, tag, scale, title in zip(
        bottom.subplots(1, 2), ("val/acc", "val/loss"), (100, 1), ("accuracy, %", "loss")
    ):
        for g in drawn:
            places, values = mean_curve(g, tag, unit)
            axes.plot(
                places, [scale * value for value in values], ".-", color=colours[id(g)], label=literal(g.name, 30)
            )
        tidy(axes, title=f"Validation {title}, mean over {repeats}", xlabel=unit)
    if drawn:
        axes.legend(frameon=False, fontsize=8)
    if trend:
        draw_trend(above[0].subplots(), trend)
    return figure


def against_setting(trend: Trend) -> Picture:
    figure = Picture(8, TREND_HEIGHT)
    draw_trend(figure.subplots(), trend)
    return figure


def draw_trend(axes: Any, trend: Trend) -> None:
    """A single line gets its training accuracy too. Against the number of training images, that is a learning curve."""

    def draw(line: list[tuple[float, Group]], key: str, **style: Any) -> None:
        known = [(value, 100 * fmean(g.values(key)), 100 * g.error_bar(key)) for value, g in line if g.values(key)]
        if known:
            values, means, bars = zip(*known)
            axes.errorbar(values, means, bars if key == "val_accuracy" else None, marker="o", markersize=4, **style)

    if len(trend.lines) == 1:
        (line,) = trend.lines.values()
        draw(line, "train_accuracy", label="training", color=BLUE)
        draw(line, "val_accuracy", label="validation", color=ORANGE)
    else:
        for n, (name, line) in enumerate(trend.lines.items()):
            draw(line, "val_accuracy", label=literal(name, 40), color=colormaps["Dark2"](n))
    scale_for(axes, trend.values)
    axes.legend(handles=axes.containers, frameon=False)
    what = "accuracy" if len(trend.lines) == 1 else "validation accuracy"
    tidy(axes, xlabel=literal(trend.label, 80), ylabel=f"{what}, %")


def scale_for(axes: Any, values: list[float]) -> None:
    """Logarithmic for values that grow by factors, as learning rates do. A 0 among them keeps its place at the left."""
    positive = [value for value in values if value > 0]
    if values[0] >= 0 and len(positive) > 1 and positive[-1] >= 8 * positive[0] and not is_evenly_spaced(values):
        if values[0] == 0:
            axes.set_xscale("symlog", linthresh=positive[0])
            axes.set_xlim(-0.2 * positive[0], 1.5 * positive[-1])
        else:
            axes.set_xscale("log")
        axes.minorticks_off()
    axes.xaxis.set_major_formatter("{x:,g}")
    if len(values) <= MAX_TICKS:
        axes.set_xticks(values)


def is_evenly_spaced(values: list[float]) -> bool:
    gaps = np.diff(values)
    return bool(gaps.max() < 2 * gaps.min())


def unit_of_curves(groups: Sequence[Group]) -> str:
    """Epochs, since an update means another thing at another batch size. Updates, if the runs have those in common."""
    runs = [run for group in groups for run in group.runs]
    same_updates = len({run.result["updates"] for run in runs}) == 1
    same_epochs = len({run.result["epochs"] for run in runs}) == 1
    return "updates" if same_updates and not same_epochs else "epochs"


def mean_curve(group: Group, tag: str, unit: str) -> tuple[list[float], list[float]]:
    found = defaultdict(list)
    for run in group.runs:
        updates_a_unit = run.updates_per_epoch if unit == "epochs" else 1
        for point in run.points:
            if tag in point:
                found[point["step"] / updates_a_unit].append(point[tag])
    return sorted(found), [fmean(found[place]) for place in sorted(found)]


def against_settings(groups: Sequence[Group], space: dict[str, Any]) -> Picture:
    """For a search: validation accuracy against each setting."""
    ranked, columns = ranking(groups), min(3, len(space))
    rows = math.ceil(len(space) / columns)
    figure = Picture(3.6 * columns + 0.5, 3.1 * rows)
    for n, (key, spec) in enumerate(space.items(), 1):
        axes = figure.add_subplot(rows, columns, n)
        places = [spec.index(g.point[key]) if isinstance(spec, list) else g.point[key] for g in ranked]
        colours = [BLUE if rank else ORANGE for rank in range(len(ranked))]
        axes.scatter(places, [100 * fmean(g.values("val_accuracy")) for g in ranked], c=colours, s=22, alpha=0.8)
        if isinstance(spec, list):
            axes.set_xticks(range(len(spec)), [literal(shown_value(choice), 12) for choice in spec])
            axes.set_xlim(-0.5, len(spec) - 0.5)
        elif spec.get("log") and ranked:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            if spec["high"] > 20 * spec["low"]:
                axes.xaxis.set_minor_formatter(NullFormatter())
        starts_a_row = (n - 1) % columns == 0
        tidy(axes, xlabel=key, ylabel="validation accuracy, %" if starts_a_row else "")
    return figure
