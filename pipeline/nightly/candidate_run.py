"""Takes one of a night's candidates through training and the gate, to the champion's alias."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from crossfuse.pipeline.driver import train_and_register
from crossfuse.pipeline.errors import DivergedError, InputError
from crossfuse.pipeline.nightly.candidate import Candidate, TooFewRowsError
from crossfuse.pipeline.nightly.gate import Verdict, judge
from crossfuse.pipeline.nightly.gate_rows import ScoredRows, score_rows, serving_fault
from crossfuse.pipeline.nightly.lineage import write_lineage
from crossfuse.pipeline.nightly.retention import prune
from crossfuse.pipeline.nightly.verdicts import VerdictLog
from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.tracking.aliases import ManualChoice, Registry
from crossfuse.pipeline.tracking.nights import Night
from crossfuse.pipeline.tracking.registry import local_copy, open_model
from crossfuse.pipeline.tracking.store import is_embedded
from crossfuse.pipeline.train.checkpoint.warm_start import DamagedStartError, WarmStart, stage_model
from crossfuse.pipeline.train.prepare import CheckedData
from crossfuse.pipeline.train.run_record import NightlyRun, StoredRun

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CandidateRunner:
    """Trains and judges candidates. Each step can be repeated, so a rerun goes on after a crash.

    `session` keeps one Ray and its workers for all of a catch-up's candidates.
    """

    registry: Registry
    verdicts: VerdictLog
    runs: Folder
    session: ExitStack
    confirm_lock: Callable[[], None]

    def run(self, candidate: Candidate, choice: ManualChoice | None) -> Night:
        """`choice` is the last manual promotion or rollback before the champion was read."""
        how = f"from the start, because {candidate.full}"
        if candidate.parent:
            how = f"from version {candidate.parent.version}"
        log.info(f"Night {candidate.night}: learning {len(candidate.days)} day(s) {how}")
        if candidate.full:
            from crossfuse.pipeline.cluster.launch import dismiss_idle

            # Preparing a whole window of days can use their cores.
            dismiss_idle()
        try:
            data = candidate.data()
            stored, start = self._train(candidate, data)
        except (DivergedError, TooFewRowsError) as error:
            night = self.verdicts.untried(candidate, str(error))
        else:
            night = self._decide(candidate, data, stored, start, choice)
        self.verdicts.announce(night)
        self.confirm_lock()
        prune(self.registry, self.runs, candidate.settings.nightly.keep_versions)
        return night

    def _train(self, candidate: Candidate, data: CheckedData) -> tuple[StoredRun, WarmStart | None]:
        if (parent := candidate.parent) is None:
            return self._train_from(candidate, data), None
        if start := candidate.kept_start():
            try:
                return self._train_from(candidate, replace(data, warm_start=start)), start
            except DamagedStartError as error:
                log.warning(str(error))
        log.info(f"Version {parent.version} has no checkpoint, so the optimizers start anew.")
        scratch = self.runs / "staged"
        start = stage_model(parent.predictor.path, scratch)
        return self._train_from(candidate, replace(data, warm_start=start)), start

    def _train_from(self, candidate: Candidate, data: CheckedData) -> StoredRun:
        from crossfuse.pipeline.cluster.launch import keeping_workers
        from crossfuse.pipeline.cluster.session import check_local_machine, ray_session

        root, config = self.runs / candidate.key, data.config
        try:
            stored, is_new = StoredRun.open(str(root)), False
        except InputError:
            root.remove()
            night = NightlyRun(str(candidate.night), candidate.version_tags)
            stored, is_new = StoredRun.create(data, not is_embedded(), root, night), True
        stored.adopt(data)
        if is_untrained := stored.record.outcome is None:
            check_local_machine(config)
            workers = config.cluster.workers or config.cluster.min_workers
            self.session.enter_context(ray_session(workers, config.model.type))
            self.session.enter_context(keeping_workers())
        patience = config.tracking.wait_seconds
        train_and_register(stored, data if is_untrained else None, patience, is_new)
        return stored

    def _decide(
        self,
        candidate: Candidate,
        data: CheckedData,
        stored: StoredRun,
        start: WarmStart | None,
        choice: ManualChoice | None,
    ) -> Night:
        """Judges and records the candidate. The alias moves last, after its lineage and report."""
        version = str(stored.record.model_uri).rpartition("/")[2]
        verdict, scored = _judge(candidate, data, stored)
        auc = verdict.overall.metrics.get("auc")
        lineage = replace(candidate.lineage(stored, start), auc=auc.candidate if auc else None)
        client = self.registry.client
        run = self.verdicts.nights.open(candidate.key, str(candidate.night))
        write_lineage(client, run, lineage)
        night = self.verdicts.judged(candidate, version, verdict, scored)
        if not verdict.passed:
            return night
        self.confirm_lock()
        rival = candidate.champion.version if candidate.champion else None
        if self.registry.promote(version, rival, choice):
            return night
        overruled = replace(verdict, passed=False, reason="Someone moved the champion meanwhile.")
        return self.verdicts.judged(candidate, version, overruled, scored)


def _judge(
    candidate: Candidate, data: CheckedData, stored: StoredRun
) -> tuple[Verdict, ScoredRows]:
    """Judges the registry's copy of the model, since that is what serving would get."""
    gate, outcome = data.config.gate, stored.record.outcome
    assert outcome is not None
    rivals = candidate.champion.rivals if candidate.champion else {}
    with local_copy(str(stored.record.model_uri)) as path, open_model(path) as model:
        scored = score_rows(data.splits["test"], model, rivals, gate)
        outputs = scored.rows, scored.candidate, scored.champion
        verdict = judge(*outputs, scored.slices, gate, scored.other_labels, scored.baseline)
        if verdict.passed and (
            fault := serving_fault(path, scored, outcome.metrics[f"test_{scored.rows.METRICS[0]}"])
        ):
            verdict = replace(verdict, passed=False, reason=fault)
    return verdict, scored
