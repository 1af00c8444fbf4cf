"""The record of the nights: an MLflow run for each verdict."""

import time
from dataclasses import dataclass, field
from typing import Any, Literal

from crossfuse.pipeline.storage.credentials import redacted
from crossfuse.pipeline.tracking import store

Status = Literal["promoted", "rejected", "up_to_date", "waiting", "bad_data"]
EXIT_STATUSES = {"promoted": 0, "up_to_date": 0, "rejected": 3, "bad_data": 4, "waiting": 5}
RECENT_NIGHTS = 400
_TAGGED = ("date", "status", "reason", "start", "model_uri", "report")


@dataclass(frozen=True)
class Night:
    """A night's verdict. `start` is `warm` or `full` if it trained. `metrics` are the gate's."""

    date: str
    status: Status
    reason: str
    start: str | None = None
    model_uri: str | None = None
    report: str | None = None
    run_id: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)


class Nights:
    def __init__(self, client: store.Client, name: str) -> None:
        self._client, self._experiment = client, store.experiment_id(client, name)

    def recent(self) -> list[Night]:
        """The latest nights by date, and within a date in the order of their verdicts."""
        runs = self._client.search_runs(
            [self._experiment],
            "tags.`night.status` LIKE '%'",
            max_results=RECENT_NIGHTS,
            order_by=["tags.`night.date` DESC", "attributes.end_time DESC"],
        )
        return [_night(run) for run in reversed(runs)]

    def last_date(self) -> str:
        """The date of the latest night that has begun, with or without a verdict."""
        tag = f"tags.`{store.NIGHT_TAG}`"
        runs = self._client.search_runs(
            [self._experiment], f"{tag} LIKE '%'", max_results=1, order_by=[f"{tag} DESC"]
        )
        return str(runs[0].data.tags[store.NIGHT_TAG]) if runs else ""

    def find(self, key: str) -> Night | None:
        run = store.find_run(self._client, self._experiment, key)
        return _night(run) if run and "night.status" in run.data.tags else None

    def open(self, key: str, date: str) -> store.RunInfo:
        """The run that trained the candidate, or a new one for a night that trained none."""
        run = store.find_run(self._client, self._experiment, key)
        tags = {store.KEY_TAG: key}
        return (run or self._client.create_run(self._experiment, None, tags, f"night {date}")).info

    def record(self, night: Night) -> None:
        from mlflow.entities import Metric, RunTag

        assert night.run_id is not None
        run, now = self._client.get_run(night.run_id), int(time.time() * 1000)
        named = {f"gate_{name}": value for name, value in night.metrics.items()}
        metrics = [Metric(k, v, now, 0) for k, v in named.items() if k not in run.data.metrics]
        texts = {name: text for name in _TAGGED if (text := getattr(night, name))}
        tags = [RunTag(f"night.{n}", redacted(texts[n])[: store.MAX_TEXT_LENGTH]) for n in texts]
        if run.info.status == "RUNNING":
            self._client.set_terminated(night.run_id)
        self._client.log_batch(night.run_id, metrics, tags=tags)


def _night(run: store.Run) -> Night:
    metrics = run.data.metrics.items()
    texts: dict[str, Any] = {name: run.data.tags.get(f"night.{name}") for name in _TAGGED}
    gate = {key.removeprefix("gate_"): v for key, v in metrics if key.startswith("gate_")}
    return Night(**texts, run_id=run.info.run_id, metrics=gate)
