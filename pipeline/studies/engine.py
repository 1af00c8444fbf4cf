"""Runs a study's trials on Ray Tune, several at a time, in processes that are used again."""

import io
import logging
import pickle
import signal
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from crossfuse.pipeline.cluster import session
from crossfuse.pipeline.cluster.capacity import Workers, live_nodes, scale_up, wanted_workers
from crossfuse.pipeline.cluster.shared_paths import check_nodes
from crossfuse.pipeline.errors import RunError
from crossfuse.pipeline.storage.credentials import for_workers
from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.studies.study import Study, Trial
from crossfuse.pipeline.studies.trainable import attempt
from crossfuse.pipeline.studies.trial_run import TrialRun
from crossfuse.pipeline.system.memory import host_memory
from crossfuse.pipeline.system.process import environment, keeping_handler
from crossfuse.pipeline.tables.description import check_device_options
from crossfuse.pipeline.train.checkpoint.run_folder import RunFolder
from crossfuse.pipeline.train.training_setup import local_paths

MOST_PARALLEL, BYTES_PER_TRIAL = 4, 4 << 30
# From this epoch on, and at each double of it, the worse half of the trials is stopped.
GRACE_EPOCHS = 3
_QUIET_TUNE = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "1",
}

log = logging.getLogger(__name__)


def run_trials(
    study: Study, trials: Sequence[Trial], parallel: int | None, minutes: float | None = None
) -> None:
    """Runs the trials and sets each one's result, but starts none after `minutes`."""
    first: dict[Folder, Trial] = {}
    waiting = [t for t in trials if t.result is None and first.setdefault(t.folder, t) is t]
    for trial in waiting:
        session.check_local_machine(trial.data.config)
    if done := sum(trial.result is not None for trial in trials):
        log.info(f"{done} of the {len(trials)} runs had already ended.")
    if waiting:
        cluster, types = study.config.cluster, {t.data.config.model.type for t in waiting}
        with session.ray_session(cluster.workers or cluster.min_workers, *types):
            scale_up(cluster, min(parallel or len(waiting), len(waiting)))
            workers, parallel = _places(wanted_workers(cluster), parallel, len(waiting))
            _tune(study, waiting, workers, parallel, minutes)
    for trial in trials:
        trial.result = trial.result or first[trial.folder].result


def _places(workers: Workers, parallel: int | None, trials: int) -> tuple[Workers, int]:
    """Each trial's workers, and how many trials run at once."""
    nodes = live_nodes()
    room = sum(map(replace(workers, cpus_each=1).room_on, nodes)) // workers.count
    if parallel is None and not workers.use_gpu:
        parallel = min(MOST_PARALLEL, host_memory()[1] // BYTES_PER_TRIAL) * len(nodes)
        parallel = parallel if workers.count == 1 else 1
    parallel = max(min(parallel or room, room, trials), 1)
    everyone = replace(workers, count=workers.count * parallel).sized_for(nodes)
    return replace(workers, cpus_each=everyone.cpus_each), parallel


def _tune(
    study: Study, trials: list[Trial], workers: Workers, parallel: int, minutes: float | None
) -> None:
    for trial in trials:
        check_device_options(trial.data.config, workers.use_gpu)
    paths = local_paths(RunFolder(study.folder, ""), study.data.splits)
    check_nodes(paths, "GPU" if workers.use_gpu else "CPU")
    log.info(f"{len(trials)} run(s), {parallel} at a time, on {workers.cpus_each} core(s) a worker")
    # A trial with several workers only drives them.
    resources = workers.bundle if workers.count == 1 else {"memory": 1e6}
    trainable = tune.with_parameters(attempt, workers=workers, variables=for_workers())
    driver = _Driver(study, trials, workers, minutes)
    scheduler = _Halving("epoch", "loss", "min", 1 << 20, GRACE_EPOCHS, 2)
    with tempfile.TemporaryDirectory(prefix="crossfuse-") as scratch, _quietly():
        tuner = tune.Tuner(
            tune.with_resources(trainable, tune.PlacementGroupFactory([resources])),
            tune_config=tune.TuneConfig(
                search_alg=driver,
                scheduler=scheduler,
                num_samples=len(trials),
                max_concurrent_trials=parallel,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=scratch,
                verbose=0,
                callbacks=[driver],
                failure_config=tune.FailureConfig(study.config.cluster.max_restarts),
            ),
        )
        try:
            tuner.fit()
        except BaseException as error:
            while driver.running:
                driver.running.popitem()[1].fail(KeyboardInterrupt())
            # Tune would leave its processes running, and holding their cores.
            if scheduler.controller is not None:
                scheduler.controller.cleanup()
            raise driver.error or error from None


class _Driver(Searcher, tune.Callback):
    """Prepares each trial only when Tune has room for it, and follows it to its end."""

    def __init__(
        self, study: Study, trials: list[Trial], workers: Workers, minutes: float | None
    ) -> None:
        super().__init__("loss", "min")
        self._study, self._waiting, self._workers = study, trials[::-1], workers
        self._deadline = time.monotonic() + 60 * (minutes or float("inf"))
        self.running: dict[str, TrialRun] = {}
        self.error: Exception | None = None

    def suggest(self, trial_id: str) -> Any:
        is_late = time.monotonic() > self._deadline
        if not self._waiting or (is_late and not self._waiting[-1].runs_to_end):
            return Searcher.FINISHED
        trial = self._waiting.pop()
        with self._keeping_errors():
            stored, setup = self._study.start(trial, self._workers.count, self._workers.use_gpu)
            self.running[trial_id] = TrialRun(trial, stored, setup)
        return {"setup": pickle.dumps(setup), "runs_to_end": trial.runs_to_end}

    def on_trial_result(self, *_: Any, trial: Any = None, result: Any = None, **__: Any) -> None:
        """Tune calls this as the searcher's too, without a `trial`."""
        if trial is not None and trial.trial_id in self.running:
            with self._keeping_errors():
                for event in pickle.loads(result["events"]):
                    self.running[trial.trial_id].on_event(event)

    def on_trial_complete(self, *_: Any, trial: Any = None, **__: Any) -> None:
        running = self.running.pop(trial.trial_id, None) if trial is not None else None
        if running is not None and running.trial.result is None:
            with self._keeping_errors():
                running.stop()

    def on_trial_error(self, *_: Any, trial: Any = None, **__: Any) -> None:
        trace = str(trial.get_error() or "Its process died.").strip()
        error = RunError(trace.splitlines()[-1])
        error.add_note(trace)
        self.running.pop(trial.trial_id).fail(error)

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        """Keeps an error in `self.error`, since Tune would wrap it in one of its own."""
        try:
            yield
        except Exception as error:
            self.error = error
            raise

    def get_state(self) -> Any:
        """The study's folder has all that a rerun needs, so Tune stores nothing of ours."""

    def save(self, checkpoint_path: str) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Halving(ASHAScheduler):
    controller: Any = None

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self.controller = tune_controller
        super().on_trial_add(tune_controller, trial)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        decision = super().on_trial_result(tune_controller, trial, result)
        return self.CONTINUE if trial.config["runs_to_end"] else decision


@contextmanager
def _quietly() -> Iterator[None]:
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with (
            environment(_QUIET_TUNE),
            keeping_handler(signal.SIGUSR1),
            warnings.catch_warnings(),
            redirect_stdout(io.StringIO()),
        ):
            warnings.filterwarnings("ignore", module="ray")
            yield
    finally:
        logger.setLevel(level)
