"""Carries the training setup to the workers, and their events and heartbeats to the driver."""

import pickle
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

import ray

from crossfuse.pipeline.system.heartbeat import Heartbeat

IDLE_SECONDS = 0.1


class _Queue:
    """The actor. It holds pickled bytes, so that its process never imports torch."""

    def __init__(self) -> None:
        self._number, self._payload = 0, b""
        self._events: list[bytes] = []
        self._heard: dict[int, tuple[Heartbeat, float]] = {}
        self._workers: list[Any] = []
        self._must_save = False

    def check_in(self, worker: Any) -> None:
        self._workers.append(worker)

    def submit(self, payload: bytes) -> None:
        self._number, self._payload = self._number + 1, payload

    def payload(self, number: int) -> bytes | None:
        return self._payload if number <= self._number else None

    def hear(self, heartbeat: Heartbeat) -> bool:
        self._heard[heartbeat.rank] = heartbeat, time.monotonic()
        return self._must_save

    def ask_to_save(self) -> None:
        self._must_save = True

    def add(self, event: bytes) -> None:
        self._events.append(event)

    def take(self) -> tuple[list[bytes], dict[Heartbeat, float]]:
        events, self._events = self._events, []
        return events, {beat: time.monotonic() - when for beat, when in self._heard.values()}

    def kill_workers(self) -> None:
        for worker in self._workers:
            ray.kill(worker)


class EventChannel:
    """A queue between the driver and its workers. `ray.train.report` never reaches the driver.

    A payload may hold secrets. A trainer's config can't, since Ray's dashboard shows it.
    """

    def __init__(self) -> None:
        driver = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        events: Any = ray.remote(_Queue).options(num_cpus=0, label_selector=driver)
        self._actor = events.remote()

    def submit(self, payload: bytes) -> None:
        """Gives the workers their next training. An empty payload dismisses them."""
        self._actor.submit.remote(payload)

    def payloads(self) -> Iterator[bytes]:
        ray.get(self._actor.check_in.remote(ray.get_runtime_context().current_actor))
        for number in count(1):
            while (payload := ray.get(self._actor.payload.remote(number))) is None:
                time.sleep(IDLE_SECONDS)
            if not payload:
                return
            yield payload

    def post(self, event: object) -> None:
        ray.get(self._actor.add.remote(pickle.dumps(event)))

    def send_heartbeat(self, heartbeat: Heartbeat) -> bool:
        """Whether the driver has asked for a checkpoint."""
        return ray.get(self._actor.hear.remote(heartbeat))

    def ask_to_save(self) -> None:
        ray.get(self._actor.ask_to_save.remote())

    def collect(self) -> tuple[list[Any], dict[Heartbeat, float]]:
        """The new events, and each worker's last heartbeat with its age in seconds."""
        events, heartbeats = ray.get(self._actor.take.remote())
        return [pickle.loads(event) for event in events], heartbeats

    def kill_workers(self) -> None:
        ray.get(self._actor.kill_workers.remote())

    def close(self) -> None:
        ray.kill(self._actor)
