"""Spreads the reading of footers, the counting and the fitting over a Ray cluster's free cores."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from crossfuse.pipeline.cluster.running_ray import has_cluster
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.data.sources.answers import Answers
from crossfuse.pipeline.data.sources.file_bytes import LocalCopies, keeping_copies
from crossfuse.pipeline.data.sources.scans import Task, preparing
from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.storage.credentials import for_workers
from crossfuse.pipeline.storage.local_files import home
from crossfuse.pipeline.storage.locations import Folder, is_remote
from crossfuse.pipeline.system.read_ahead import read_ahead

ANSWERS_FOLDER = ".known-files"
# Fewer tasks are done before Ray's processes would have started.
LEAST_TASKS = 12
TASKS_AHEAD, RETRIES, WAIT_SECONDS = 2, 5, 10

log = logging.getLogger(__name__)


@contextmanager
def prepared_on_cluster(config: Config) -> Iterator[None]:
    """Scans in this block remember their answers, and large ones use the cluster if there is one.

    Ray is imported only then, and stays connected to the end of the block.
    """
    folder = Folder(config.checkpoint.path or str(home() / "runs")) / ANSWERS_FOLDER / config.name
    with ExitStack() as session, preparing(Answers(folder), _Actors(config, session)):
        yield


class _Reader:
    """The actor. A file's passes all come to the same one, which keeps a copy between them."""

    def __init__(self, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        self._copies = LocalCopies()

    def run(self, function: Callable[[Any], Any], pieces: list[Any]) -> Any:
        with keeping_copies(self._copies):
            return function(pieces)

    def close(self) -> None:
        self._copies.clear()


class _Actors:
    def __init__(self, config: Config, session: ExitStack) -> None:
        self._config, self._session = config, session
        self._actors: list[Any] = []

    def run(self, function: Callable[[Any], Any], tasks: Sequence[Task]) -> Iterator[Any] | None:
        if len(tasks) < LEAST_TASKS or not has_cluster():
            return None
        self._actors = self._actors or self._start(tasks)
        return self._results(function, tasks) if self._actors else None

    def release(self) -> None:
        if actors := self._actors:
            import ray

            self._actors = []
            closed = [actor.close.remote() for actor in actors]
            ray.wait(closed, num_returns=len(closed), timeout=WAIT_SECONDS)
            for actor in actors:
                ray.kill(actor)

    def _start(self, tasks: Sequence[Task]) -> list[Any]:
        """An actor for each free core, unless the driver's threads would do as well."""
        import ray

        from crossfuse.pipeline.cluster.session import ray_session
        from crossfuse.pipeline.cluster.shared_paths import check_nodes

        self._session.enter_context(ray_session(None, self._config.model.type))
        here = ray.get_runtime_context().get_node_id()
        others = [n for n in ray.nodes() if n["Alive"] and n["NodeID"] != here]
        count = min(int(ray.available_resources().get("CPU", 0)), len(tasks))
        if not count or not any(node["Resources"].get("CPU") for node in others):
            return []
        if not is_remote(path := tasks[0].pieces[0].stored.path):
            check_nodes({path: "data.train"}, "CPU")
        log.info(f"Preparing the data on {count} of the cluster's cores")
        remote: Any = ray.remote(num_cpus=1, max_restarts=RETRIES, max_task_retries=RETRIES)(
            _Reader
        )
        actors = [remote.remote(for_workers()) for _ in range(count)]
        # Another job may have taken some of the cores meanwhile.
        asked = {actor.close.remote(): actor for actor in actors}
        ready, late = ray.wait([*asked], num_returns=count, timeout=6 * WAIT_SECONDS)
        for answer in late:
            ray.kill(asked[answer])
        return [asked[answer] for answer in ready]

    def _results(self, function: Callable[[Any], Any], tasks: Sequence[Task]) -> Iterator[Any]:
        import ray

        actors, sent = self._actors, ray.put(function)
        calls = (actors[task.place % len(actors)].run.remote(sent, task.pieces) for task in tasks)
        try:
            yield from read_ahead((call.future() for call in calls), TASKS_AHEAD * len(actors))
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), InputError | RunError):
                raise cause from None
            last_line = str(error).strip().splitlines()[-1]
            raise RunError(f"Preparing the data failed on a node: {last_line}") from None
