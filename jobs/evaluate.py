"""`crossfuse evaluate`"""

from dataclasses import dataclass
from pathlib import Path

from crossfuse.pipeline.data.features.column_types import for_model, with_types
from crossfuse.pipeline.data.sources.dataset import open_dataset
from crossfuse.pipeline.metrics.grouped import GroupMetrics
from crossfuse.pipeline.metrics.scorecard import Scorecard
from crossfuse.pipeline.serve.batch_scoring import SliceScorer, slices_of
from crossfuse.pipeline.serve.unseen import UnseenIds
from crossfuse.pipeline.tracking.registry import open_model


@dataclass(frozen=True)
class EvaluateResult:
    rows: int
    metrics: dict[str, float | None]


def evaluate(model: str | Path, data: str | Path) -> EvaluateResult:
    """Measures a model on labelled Parquet. A metric that the rows leave undefined is None."""
    dataset = open_dataset(data)
    with open_model(model) as predictor:
        dataset = with_types(dataset, predictor.target.roles)
        target = predictor.target.for_scoring(dataset)
        dataset = for_model(dataset, predictor.encoders.roles, predictor.encoders.spellings)
        grouped = GroupMetrics(dataset.rows) if target.has_group_metrics else None
        card, unseen = Scorecard(target.tasks, grouped), UnseenIds(predictor.encoders)
        scorer = SliceScorer(predictor, list(target.roles))
        for row_slice in slices_of(dataset):
            with row_slice.file.named_in_errors():
                for raw, outputs in scorer.scored(row_slice, unseen):
                    labels, weights = target.all_labels(raw), target.weights(raw)
                    card.update(outputs, labels, weights, target.groups(raw))
        unseen.warn()
        return EvaluateResult(card.rows, card.metrics(predictor.network.threshold.tolist()))
