"""`crossfuse evaluate`"""

from dataclasses import dataclass
from pathlib import Path

from crossfuse.pipeline.data.dataset import open_dataset
from crossfuse.pipeline.data.scorecard import Scorecard
from crossfuse.pipeline.tracking.registry import open_model


@dataclass(frozen=True)
class EvaluateResult:
    rows: int
    metrics: dict[str, float | None]


def evaluate(model: str | Path, data: str | Path) -> EvaluateResult:
    """Measures a model on labelled Parquet. A metric that the rows leave undefined is None."""
    dataset = open_dataset(data)
    with open_model(model) as predictor:
        target = predictor.target.for_scoring(dataset)
        card = Scorecard(target)
        for file, raw, outputs in predictor.stream(dataset, list(target.roles)):
            with file.named_in_errors():
                card.update(outputs, target.all_labels(raw), target.weights(raw))
        return EvaluateResult(card.rows, card.metrics(predictor.network.threshold.tolist()))
