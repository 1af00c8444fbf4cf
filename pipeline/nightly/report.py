"""The page that a person reads in the morning. It has no script, and loads nothing."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date

from crossfuse.pipeline.metrics.catalog import TITLES, loss_name
from crossfuse.pipeline.metrics.mergeable import BinaryMetrics
from crossfuse.pipeline.nightly.candidate import Candidate
from crossfuse.pipeline.nightly.day_status import DayStatus
from crossfuse.pipeline.nightly.gate import FEW_ROWS, Verdict
from crossfuse.pipeline.nightly.gate_rows import ScoredRows
from crossfuse.pipeline.reports.pages import render
from crossfuse.pipeline.reports.plots import calibration_curves, trend_plot
from crossfuse.pipeline.storage.credentials import redacted
from crossfuse.pipeline.tracking.nights import Night

TREND_NIGHTS = 30


@dataclass(frozen=True)
class Report:
    name: str
    night: Night
    checks: Mapping[date, DayStatus]
    candidate: Candidate | None = None
    verdict: Verdict | None = None
    scored: ScoredRows | None = None

    def html(self, earlier: Sequence[Night]) -> str:
        nights = [*earlier, self.night][-TREND_NIGHTS:]
        page = render(
            "night.html.jinja",
            **vars(self),
            nights=nights,
            metric_names=TITLES,
            few_rows=FEW_ROWS,
            loss=loss_name({name for night in nights for name in night.metrics}),
            calibration=self._calibration(),
            trend=_trend(nights),
        )
        return redacted(page)

    def _calibration(self) -> str | None:
        if not (self.scored and self.verdict and "calibration" in self.verdict.overall.metrics):
            return None
        curves, rows = {}, self.scored.rows
        for name in ("candidate", "champion"):
            if (logits := getattr(self.scored, name)) is not None:
                scores = BinaryMetrics()
                scores.update(logits, rows.labels, rows.weights)
                curves[name] = scores.calibration_curve()
        return _image(calibration_curves(curves))


def _trend(nights: Sequence[Night]) -> str | None:
    judged = [night for night in nights if "auc" in night.metrics]
    if len(judged) < 2:
        return None
    return _image(trend_plot([n.date for n in judged], [n.metrics for n in judged]))


def _image(png: bytes | None) -> str | None:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}" if png else None
