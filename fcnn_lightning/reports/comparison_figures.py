"""The pictures of a comparison."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from matplotlib import colormaps
from matplotlib.ticker import NullFormatter

from .figures import BLUE, GREY, ORANGE, Picture, literal, tidy
from .statistics import Group, margin, ranking, shown_value

MAX_ROWS, MAX_CURVES = 20, 10


def overview(groups: Sequence[Group]) -> Picture:
    """A row's colour is its curves' too, so the upper chart is the legend of the lower ones."""
    best = ranking(groups)
    shown = list(groups) if len(groups) <= MAX_ROWS else best[:MAX_ROWS]
    drawn = [g for g in shown if any(g is other for other in best[:MAX_CURVES])]
    colours = {id(g): colormaps["tab10"](n) for n, g in enumerate(drawn)}
    figure = Picture(10, (height := 0.8 + 0.32 * len(shown)) + 3.8)
    top, bottom = figure.subfigures(2, height_ratios=[height, 3.8], squeeze=False)[:, 0]
    axes = top.subplots()
    for n, g in enumerate(shown):
        if values := [100 * value for value in g.values("val_accuracy")]:
            axes.plot(values, [n + 0.25] * len(values), ".", color=GREY, markersize=4)
            axes.errorbar(fmean(values), n, xerr=margin(values) or 0, fmt="o", color=colours.get(id(g), GREY))
    axes.set_yticks(
        range(len(shown)), [literal(g.name, 60) + " (diverged)" * bool(g.missing["diverged"]) for g in shown]
    )
    part = f"the best {len(shown)} of {len(groups)}; " * (len(shown) < len(groups))
    tidy(
        axes,
        ylim=(max(len(shown), 1) - 0.4, -0.6),
        xlabel=f"validation accuracy, %: {part}mean, 95% interval, and seeds in grey",
    )
    for axes, tag, scale, title in zip(
        bottom.subplots(1, 2), ("val/acc", "val/loss"), (100, 1), ("accuracy, %", "loss")
    ):
        for g in drawn:
            epochs, values = mean_curve(g, tag)
            axes.plot(
                epochs, [scale * value for value in values], ".-", color=colours[id(g)], label=literal(g.name, 30)
            )
        tidy(axes, title=f"Validation {title}, mean over seeds", xlabel="epochs")
    if drawn:
        axes.legend(frameon=False, fontsize=8)
    return figure


def mean_curve(group: Group, tag: str) -> tuple[list[float], list[float]]:
    """Against epochs, since an update means another thing at another batch size."""
    found = defaultdict(list)
    for run in group.runs:
        ends = {point["epoch"]: point["step"] for point in run.points}
        per_epoch = ends[0] if len(ends) > 1 and 0 in ends else run.result["updates"] / run.result["epochs"]
        for point in run.points:
            if tag in point:
                found[point["step"] / per_epoch].append(point[tag])
    return sorted(found), [fmean(found[epochs]) for epochs in sorted(found)]


def against_settings(groups: Sequence[Group], space: dict[str, Any]) -> Picture:
    """For a search: validation accuracy against each setting."""
    ranked, columns = ranking(groups), min(3, len(space))
    figure = Picture(3.6 * columns + 0.5, 3.1 * (rows := -(-len(space) // columns)))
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
            axes.xaxis.set(
                major_formatter="{x:g}",
                **({"minor_formatter": NullFormatter()} if spec["high"] > 20 * spec["low"] else {}),
            )
        tidy(axes, xlabel=key, ylabel="validation accuracy, %" * (n % columns == 1 % columns))
    return figure
