"""`crossfuse evaluate`"""

from dataclasses import dataclass
from pathlib import Path

from crossfuse.pipeline.data.dataset import open_dataset
from crossfuse.pipeline.metrics import Scores
from crossfuse.pipeline.tracking.registry import open_model


@dataclass(frozen=True)
class EvaluateResult:
    rows: int
    metrics: dict[str, float | None]


def evaluate(model: str | Path, data: str | Path) -> EvaluateResult:
    """Measures a model on labelled Parquet. A metric that the rows leave undefined is None."""
    dataset = open_dataset(data)
    scores = Scores()
    with open_model(model) as predictor:
        target = predictor.target.for_scoring(dataset)
        for file, raw, logits in predictor.stream(dataset, list(target.roles)):
            with file.named_in_errors():
                scores.update(logits, target.labels(raw), target.weights(raw))
    return EvaluateResult(scores.rows, scores.metrics())
