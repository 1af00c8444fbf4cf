"""Every plot, as a PNG. They use no pyplot, so they need no display and no global state."""

import io
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, ParamSpec

import numpy as np

from crossfuse.pipeline.metrics.intervals import Interval
from crossfuse.pipeline.metrics.mergeable import Curve
from crossfuse.pipeline.train.events import Evaluation

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Arguments = ParamSpec("Arguments")

log = logging.getLogger(__name__)


def _as_png(draw: Callable[Arguments, "Figure"]) -> Callable[Arguments, bytes | None]:
    """A plot that fails gives a warning and None: no model or report is lost for a picture."""

    def png(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> bytes | None:
        try:
            draw(*arguments, **keywords).savefig(file := io.BytesIO(), format="png")
        except Exception as error:
            log.warning(f"A plot is left out: {type(error).__name__}: {error!s:.200}")
            return None
        return file.getvalue()

    return png


def _figure(width: float, height: float) -> "Figure":
    # Even this import can fail, on a backend that the environment names.
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


@_as_png
def roc_plot(evaluations: Mapping[str, Evaluation]) -> "Figure":
    curves = {_label(name, "AUC", e.metrics["auc"]): e.roc for name, e in evaluations.items()}
    return _against_diagonal(curves, "ROC", "false positive rate", "true positive rate", "")


def calibration_plot(evaluations: Mapping[str, Evaluation]) -> bytes | None:
    curves = {
        _label(name, "mean score / positive rate", e.metrics["calibration"]): e.calibration
        for name, e in evaluations.items()
    }
    return calibration_curves(curves)


@_as_png
def calibration_curves(curves: Mapping[str, Curve]) -> "Figure":
    return _against_diagonal(curves, "Calibration by decile", "mean score", "positive rate", "o")


@_as_png
def trend_plot(days: Sequence[str], metrics: Sequence[Mapping[str, float]]) -> "Figure":
    figure = _figure(9.5, 3.2)
    dates = np.array(days, "datetime64[D]")
    loss = ("rmse", "RMSE") if "rmse" in metrics[-1] else ("logloss", "Log loss")
    for axes, (metric, title) in zip(figure.subplots(1, 2), [loss, ("auc", "AUC")], strict=True):
        for label, key in (("candidate", metric), ("champion", f"champion_{metric}")):
            values = [own.get(key, np.nan) for own in metrics]
            axes.plot(dates, values, marker="o", label=label)
        ticks = np.unique(dates)[:: len(dates) // 7 + 1]
        axes.set_xticks(ticks, [str(tick)[5:] for tick in ticks])
        axes.set_title(title)
        axes.legend()
    return figure


def _label(split: str, metric: str, value: float | None) -> str:
    return split if value is None else f"{split}: {metric} {value:.4f}"


def _against_diagonal(
    curves: Mapping[str, Curve], title: str, x_label: str, y_label: str, marker: str
) -> "Figure":
    figure = _figure(5, 5)
    axes = figure.subplots()
    for label, (x, y) in curves.items():
        axes.plot(x, y, marker=marker, label=label)
    axes.axline((0, 0), slope=1, color="grey", linestyle=":")
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    axes.legend(loc="lower right")
    return figure


@_as_png
def comparison_plot(
    names: Sequence[str],
    intervals: Mapping[str, Sequence[Interval]],
    sizes: Mapping[str, Sequence[float]],
) -> "Figure":
    """A row for each name, and a panel for each title."""
    panels, rows = len(intervals) + len(sizes), range(len(names))
    figure = _figure(2 + 2.6 * panels, 1.2 + 0.32 * len(names))
    every = figure.subplots(1, panels, sharey=True, squeeze=False)[0]
    for axes, (title, found) in zip(every, intervals.items(), strict=False):
        reaches = [[i.value - i.low for i in found], [i.high - i.value for i in found]]
        axes.errorbar([interval.value for interval in found], rows, xerr=reaches, fmt="o")
        axes.locator_params("x", nbins=4)
        axes.set_title(title, fontsize="medium")
        if min(i.low for i in found) <= 0 <= max(i.high for i in found):
            axes.axvline(0, color="grey", linestyle=":")
    for axes, (title, values) in zip(every[len(intervals) :], sizes.items(), strict=True):
        bars = axes.barh(rows, values, color="lightgrey")
        axes.bar_label(bars, [f"{value:,.0f}" for value in values], padding=3, fontsize="small")
        axes.set(xticks=[], xlim=(0, 1.5 * max(values)))
        axes.set_title(title, fontsize="medium")
    every[0].set_yticks(rows, names, parse_math=False)
    every[0].invert_yaxis()
    return figure
