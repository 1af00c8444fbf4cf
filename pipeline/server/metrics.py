"""The Prometheus metrics. The workers count in files, so that any of them can report for all."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from crossfuse.pipeline.data.features.encoders import Encoders, VocabularyEncoder
from crossfuse.pipeline.serve.unseen import UnseenIds
from crossfuse.pipeline.server.served import ServedModel

_SECONDS = 0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.02, 0.03, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10


class Metrics(Collector):
    def __init__(self, model: ServedModel) -> None:
        self._model, self._registry = model, CollectorRegistry()
        MultiProcessCollector(self._registry)
        self._registry.register(self)
        self._requests = Counter("crossfuse_requests", "Requests to score.", ["path", "status"])
        self._seconds = Histogram(
            "crossfuse_request_seconds", "The time to a good answer.", ["path"], buckets=_SECONDS
        )
        self._rows = Counter("crossfuse_rows", "Rows scored.")
        self._ids = Counter("crossfuse_ids", "Ids looked up.", ["column"])
        self._unseen = Counter("crossfuse_unseen_ids", "Ids that the model lacks.", ["column"])

    def count_request(self, path: str, status: int, seconds: float) -> None:
        self._requests.labels(path, status).inc()
        if status == 200:
            self._seconds.labels(path).observe(seconds)

    def count_rows(self, rows: int, encoders: Encoders, unseen: UnseenIds) -> None:
        self._rows.inc(rows)
        # The numbers' fields come last, and have no ids.
        fields = zip(encoders.lookups, encoders.shape.named, unseen.counts.tolist(), strict=False)
        for encoder, field, (new, ids) in fields:
            # A hashed id has a row, whether or not it was seen.
            if isinstance(getattr(encoder, "owner", encoder), VocabularyEncoder):
                self._ids.labels(field.source).inc(ids)
                self._unseen.labels(field.source).inc(new)

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        state, uri = self._model.state, self._model.version.model_uri
        info = GaugeMetricFamily("crossfuse_model_info", "What is served.", labels=["model_uri"])
        info.add_metric([uri], 1)
        yield info
        is_current = state.is_current and state.model_uri == uri
        yield GaugeMetricFamily("crossfuse_model_is_current", "It is the alias's.", is_current)
        yield GaugeMetricFamily("crossfuse_registry_up", "MLflow answers.", state.is_registry_up)
        yield CounterMetricFamily(
            "crossfuse_update_failures", "Failed attempts to follow the alias.", state.failures
        )
