"""Records each verdict: its report, its run's and version's tags, and the webhook."""

import logging
import zlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import date

from crossfuse.pipeline.nightly.candidate import Candidate
from crossfuse.pipeline.nightly.day_status import DayStatus
from crossfuse.pipeline.nightly.gate import Verdict
from crossfuse.pipeline.nightly.gate_rows import ScoredRows
from crossfuse.pipeline.nightly.report import Report
from crossfuse.pipeline.nightly.webhook import notify
from crossfuse.pipeline.tracking import artifacts
from crossfuse.pipeline.tracking.aliases import BASELINE_TAG, CHAMPION, Registry
from crossfuse.pipeline.tracking.nights import Night, Nights

REPORT_FILE = "report.html"
SHOWN_STOPS = 3

log = logging.getLogger(__name__)


class VerdictLog:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.nights = Nights(registry.client, registry.name)

    def bad_day(self, day: date, status: DayStatus) -> Night:
        """A day that stays bad in the same way is recorded and announced once."""
        stops = [stop.text for stop in status.stops]
        more = ["The report has more."] if len(stops) > SHOWN_STOPS else []
        reason = " ".join(stops[:SHOWN_STOPS] + more)
        kinds = [(stop.check, stop.column) for stop in status.stops]
        key = f"{day}-bad-{zlib.crc32(f'{status.stamp} {kinds}'.encode()):08x}"
        if night := self.nights.find(key):
            return night
        night = Night(str(day), "bad_data", reason)
        night = self._record(key, Report(self._registry.name, night, {day: status}))
        self.announce(night)
        return night

    def untried(self, candidate: Candidate, reason: str) -> Night:
        """Records the rejection of a candidate that never reached the gate."""
        night = Night(str(candidate.night), "rejected", reason, candidate.start)
        return self._record(candidate.key, self._report(candidate, night))

    def judged(
        self, candidate: Candidate, version: str, verdict: Verdict, scored: ScoredRows
    ) -> Night:
        night = Night(
            str(candidate.night),
            "promoted" if verdict.passed else "rejected",
            " ".join(filter(None, [verdict.reason, verdict.caution])),
            candidate.start,
            self._registry.uri(version),
            metrics=_metrics(verdict),
        )
        tags = {"verdict": night.status, "reason": night.reason}
        if verdict.passed and candidate.champion and not verdict.is_clear_gain:
            champion = candidate.champion
            tags[BASELINE_TAG] = champion.baseline if verdict.beside_baseline else champion.version
        self._registry.tag(version, tags)
        report = replace(self._report(candidate, night), verdict=verdict, scored=scored)
        return self._record(candidate.key, report)

    def announce(self, night: Night) -> None:
        registry = self._registry
        champion = registry.aliases().get(CHAMPION)
        fields = {"name": registry.name, "champion": champion and registry.uri(champion)}
        text = f"{registry.name} {night.date}: {night.status}. {night.reason}"
        log.info(text)
        notify(text, fields | asdict(night))

    def _report(self, candidate: Candidate, night: Night) -> Report:
        days: Sequence[date] = sorted({*candidate.days, candidate.gate_day})
        checks = {day: candidate.statuses[day] for day in days}
        return Report(self._registry.name, night, checks, candidate)

    def _record(self, key: str, report: Report) -> Night:
        run = self.nights.open(key, report.night.date)
        night = replace(report.night, run_id=run.run_id, report=f"{run.artifact_uri}/{REPORT_FILE}")
        others = [n for n in self.nights.recent() if n.run_id != run.run_id]
        earlier = [n for n in others if n.date <= night.date]
        artifacts.put(self._registry.client, run, REPORT_FILE, report.html(earlier).encode())
        self.nights.record(night)
        return night


def _metrics(verdict: Verdict) -> dict[str, float]:
    overall = verdict.overall
    metrics: dict[str, float] = {"rows": overall.rows, "positives": overall.positives}
    metrics |= {} if overall.groups is None else {"groups": overall.groups}
    for name, comparison in overall.metrics.items():
        metrics[name] = comparison.candidate.value
        if comparison.champion is not None:
            metrics[f"champion_{name}"] = comparison.champion
    return metrics
