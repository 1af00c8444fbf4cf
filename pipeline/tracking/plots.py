"""The plots that a run stores. They use no pyplot, so they need no display and no global state."""

import io
from collections.abc import Mapping

from matplotlib.figure import Figure

from crossfuse.pipeline.metrics import Curve
from crossfuse.pipeline.train.events import Evaluation


def roc_plot(evaluations: Mapping[str, Evaluation]) -> Figure:
    curves = {_label(name, "AUC", e.metrics["auc"]): e.roc for name, e in evaluations.items()}
    return _against_diagonal(curves, "ROC", "false positive rate", "true positive rate", "")


def calibration_plot(evaluations: Mapping[str, Evaluation]) -> Figure:
    curves = {
        _label(name, "mean score / positive rate", e.metrics["calibration"]): e.calibration
        for name, e in evaluations.items()
    }
    return _against_diagonal(curves, "Calibration by decile", "mean score", "positive rate", "o")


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
