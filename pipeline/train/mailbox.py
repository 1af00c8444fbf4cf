"""Carries events from a worker to the driver."""

import pickle
from typing import Any

import ray


class _Letters:
    """Holds bytes, so that its process never imports torch to read an event."""

    def __init__(self) -> None:
        self._letters: list[bytes] = []

    def add(self, letter: bytes) -> None:
        self._letters.append(letter)

    def take(self) -> list[bytes]:
        letters, self._letters = self._letters, []
        return letters


class Mailbox:
    """`ray.train.report` can't do this job: it blocks the workers, and never reaches the driver."""

    def __init__(self) -> None:
        driver = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._actor: Any = ray.remote(_Letters).options(num_cpus=0, label_selector=driver).remote()

    def post(self, event: object) -> None:
        ray.get(self._actor.add.remote(pickle.dumps(event)))

    def collect(self) -> list[Any]:
        return [pickle.loads(letter) for letter in ray.get(self._actor.take.remote())]

    def close(self) -> None:
        ray.kill(self._actor)
