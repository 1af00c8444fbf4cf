"""Carries the job to the workers, and their events and heartbeats to the driver."""

import pickle
import time
from dataclasses import dataclass
from typing import Any

import ray


@dataclass(frozen=True)
class Heartbeat:
    """`beats` rises while the worker gets on. `chore` is what it is doing alone, if anything."""

    rank: int
    host: str
    pid: int
    beats: int
    chore: str | None

    def __str__(self) -> str:
        return f"worker {self.rank} (process {self.pid} on {self.host})"


class _Letters:
    """Holds bytes, so that its process never imports torch to read a job or an event."""

    def __init__(self, parcel: bytes) -> None:
        self._parcel = parcel
        self._letters: list[bytes] = []
        self._heard: dict[int, tuple[Heartbeat, float]] = {}
        self._workers: list[Any] = []

    def check_in(self, worker: Any) -> bytes:
        self._workers.append(worker)
        return self._parcel

    def hear(self, heartbeat: Heartbeat) -> None:
        self._heard[heartbeat.rank] = heartbeat, time.monotonic()

    def add(self, letter: bytes) -> None:
        self._letters.append(letter)

    def take(self) -> tuple[list[bytes], dict[Heartbeat, float]]:
        letters, self._letters = self._letters, []
        return letters, {beat: time.monotonic() - when for beat, when in self._heard.values()}

    def kill_workers(self) -> None:
        for worker in self._workers:
            ray.kill(worker)


class Mailbox:
    """`ray.train.report` can't do this job: it blocks the workers, and never reaches the driver.

    `parcel` may hold secrets. A trainer's config can't: Ray's dashboard shows that.
    """

    def __init__(self, parcel: bytes) -> None:
        driver = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        letters: Any = ray.remote(_Letters).options(num_cpus=0, label_selector=driver)
        self._actor = letters.remote(parcel)

    def check_in(self) -> bytes:
        return ray.get(self._actor.check_in.remote(ray.get_runtime_context().current_actor))

    def post(self, event: object) -> None:
        ray.get(self._actor.add.remote(pickle.dumps(event)))

    def send_heartbeat(self, heartbeat: Heartbeat) -> None:
        ray.get(self._actor.hear.remote(heartbeat))

    def collect(self) -> tuple[list[Any], dict[Heartbeat, float]]:
        """The new events, and each worker's last heartbeat with its age in seconds."""
        letters, heartbeats = ray.get(self._actor.take.remote())
        return [pickle.loads(letter) for letter in letters], heartbeats

    def kill_workers(self) -> None:
        ray.get(self._actor.kill_workers.remote())

    def close(self) -> None:
        ray.kill(self._actor)
