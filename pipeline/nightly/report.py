"""The page that a person reads in the morning. It has no script, and loads nothing."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING

from crossfuse.pipeline.credentials import redacted
from crossfuse.pipeline.metrics import Scores, loss_name
from crossfuse.pipeline.nightly.candidate import Candidate
from crossfuse.pipeline.nightly.gate import FEW_ROWS, NAMES, Verdict
from crossfuse.pipeline.nightly.gate_rows import ScoredRows
from crossfuse.pipeline.nightly.ledger import Checked
from crossfuse.pipeline.pages import render
from crossfuse.pipeline.tracking.nights import Night

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TREND_NIGHTS = 30


@dataclass(frozen=True)
class Report:
    name: str
    night: Night
    checks: Mapping[date, Checked]
    candidate: Candidate | None = None
    verdict: Verdict | None = None
    scored: ScoredRows | None = None

    def html(self, earlier: Sequence[Night]) -> str:
        nights = [*earlier, self.night][-TREND_NIGHTS:]
        page = render(
            __package__,
            "report.html.jinja",
            **vars(self),
            nights=nights,
            metric_names=NAMES,
            few_rows=FEW_ROWS,
            loss=loss_name({name for night in nights for name in night.metrics}),
            calibration=self._calibration(),
            trend=_trend(nights),
        )
        return redacted(page)

    def _calibration(self) -> str | None:
        if not (self.scored and self.verdict and "calibration" in self.verdict.overall.metrics):
            return None
        from crossfuse.pipeline.tracking.plots import calibration_curves

        curves, rows = {}, self.scored.rows
        for name in ("candidate", "champion"):
            if (logits := getattr(self.scored, name)) is not None:
                scores = Scores()
                scores.update(logits, rows.labels, rows.weights)
                curves[name] = scores.calibration_curve()
        return _image(calibration_curves(curves))


def _trend(nights: Sequence[Night]) -> str | None:
    judged = [night for night in nights if "auc" in night.metrics]
    if len(judged) < 2:
        return None
    from crossfuse.pipeline.tracking.plots import trend_plot

    return _image(trend_plot(judged))


def _image(figure: "Figure") -> str:
    from crossfuse.pipeline.tracking.plots import as_png

    return f"data:image/png;base64,{base64.b64encode(as_png(figure)).decode()}"
