"""The plots that a run stores. They use no pyplot, so they need no display and no global state."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from crossfuse.pipeline.metrics import Curve
from crossfuse.pipeline.tracking.nights import Night
from crossfuse.pipeline.train.events import Evaluation


def roc_plot(evaluations: Mapping[str, Evaluation]) -> Figure:
    curves = {_label(name, "AUC", e.metrics["auc"]): e.roc for name, e in evaluations.items()}
    return _against_diagonal(curves, "ROC", "false positive rate", "true positive rate", "")


def calibration_plot(evaluations: Mapping[str, Evaluation]) -> Figure:
    curves = {
        _label(name, "mean score / positive rate", e.metrics["calibration"]): e.calibration
        for name, e in evaluations.items()
    }
    return calibration_curves(curves)


def calibration_curves(curves: Mapping[str, Curve]) -> Figure:
    return _against_diagonal(curves, "Calibration by decile", "mean score", "positive rate", "o")


def trend_plot(nights: Sequence[Night]) -> Figure:
    figure = Figure(figsize=(9.5, 3.2), layout="constrained")
    dates = np.array([night.date for night in nights], "datetime64[D]")
    loss = ("rmse", "RMSE") if "rmse" in nights[-1].metrics else ("logloss", "Log loss")
    for axes, (metric, title) in zip(figure.subplots(1, 2), [loss, ("auc", "AUC")], strict=True):
        for label, key in (("candidate", metric), ("champion", f"champion_{metric}")):
            values = [night.metrics.get(key, np.nan) for night in nights]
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
) -> Figure:
    figure = Figure(figsize=(5, 5), layout="constrained")
    axes = figure.subplots()
    for label, (x, y) in curves.items():
        axes.plot(x, y, marker=marker, label=label)
    axes.axline((0, 0), slope=1, color="grey", linestyle=":")
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    axes.legend(loc="lower right")
    return figure


def as_png(figure: Figure) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()
