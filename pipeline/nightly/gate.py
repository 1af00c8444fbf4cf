"""Decides from their scores on the same rows whether a candidate may replace the champion."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from crossfuse.pipeline.config.nightly import GateConfig
from crossfuse.pipeline.metrics.catalog import GROUP_METRICS, LOWER_IS_BETTER, TITLES, loss_name
from crossfuse.pipeline.metrics.intervals import (
    CONFIDENCE,
    Estimate,
    Interval,
    LabelledRows,
    NumericLabels,
)

# With fewer rows of a class than this, the intervals are rough, and a slice is not judged.
FEW_ROWS = 30
# On millions of rows every wobble of the mean score is significant. Within this it is no harm.
CALIBRATION_MARGIN = 0.05


@dataclass(frozen=True)
class Comparison:
    """`difference` is the candidate's less the champion's."""

    candidate: Interval
    champion: float | None = None
    difference: Interval | None = None
    is_harm: bool = False


@dataclass(frozen=True)
class Findings:
    """The comparisons on all rows, or on a slice. `metrics` is empty if there were too few."""

    rows: int
    positives: int
    metrics: dict[str, Comparison]

    @property
    def loss(self) -> tuple[str, Comparison]:
        name = loss_name(self.metrics)
        return TITLES[name], self.metrics[name]


class Scored(NamedTuple):
    """Some rows, and each model's outputs for them."""

    rows: LabelledRows
    candidate: np.ndarray
    champion: np.ndarray | None

    def at(self, places: np.ndarray) -> "Scored":
        champion = None if self.champion is None else self.champion[places]
        return Scored(self.rows[places], self.candidate[places], champion)


@dataclass(frozen=True)
class Verdict:
    """The gate's decision. `caution` is set if there were too few rows to show much."""

    passed: bool
    reason: str
    caution: str | None
    overall: Findings
    slices: dict[str, Findings]


def judge(
    rows: LabelledRows,
    candidate: np.ndarray,
    champion: np.ndarray | None,
    slices: Mapping[str, np.ndarray],
    config: GateConfig,
    other_labels: Mapping[str, Scored] | None = None,
) -> Verdict:
    """Takes each model's outputs, and the places of each slice's rows by its name.

    A further label is judged as a slice is.
    """
    unjudged = Findings(len(rows.labels), rows.positives, {})
    caution = None
    if rows.rarer_class < FEW_ROWS:
        kind = "positives" if 2 * unjudged.positives <= unjudged.rows else "negatives"
        kind = "differing labels" if isinstance(rows, NumericLabels) else kind
        caution = (
            f"Too few {kind} to judge: {rows.rarer_class} in {unjudged.rows:,} rows. "
            "Only a gross fault would show."
        )
    if not np.isfinite(candidate).all():
        return Verdict(False, "The candidate diverged: a score is not finite.", None, unjudged, {})
    if not rows.rarer_class:
        return Verdict(False, "The gate's rows have only one label value.", caution, unjudged, {})

    overall = _compare(rows, candidate, champion, CONFIDENCE)
    parts = {name: Scored(rows, candidate, champion).at(places) for name, places in slices.items()}
    parts |= {f"the label {label!r}": scored for label, scored in (other_labels or {}).items()}
    judged = [name for name, part in parts.items() if part.rows.rarer_class >= FEW_ROWS]
    # Bonferroni's correction: among many slices, some would show harm by chance.
    confidence = 1 - (1 - CONFIDENCE) / max(len(judged), 1)
    by_slice = {
        name: _compare(*part, confidence)
        if name in judged
        else Findings(len(part.candidate), part.rows.positives, {})
        for name, part in parts.items()
    }
    objections = [*_floors(rows, candidate, overall, config)]
    if champion is not None:
        objections += _against_champion(overall, by_slice, config.require_gain, caution)
    reason = objections[0] if objections else _approval(overall, caution)
    return Verdict(not objections, reason, caution, overall, by_slice)


def _compare(
    rows: LabelledRows, candidate: np.ndarray, champion: np.ndarray | None, confidence: float
) -> Findings:
    metrics = {}
    for name in rows.METRICS:
        if name in GROUP_METRICS and rows.groups is None:
            continue
        measure = getattr(rows, name)
        if (own := measure(candidate)) is None:
            continue
        metrics[name] = Comparison(own.interval(confidence))
        if champion is not None:
            other = measure(champion)
            difference = (own - other).interval(confidence)
            is_harm = _is_harm(name, own, other, confidence)
            metrics[name] = Comparison(own.interval(confidence), other.value, difference, is_harm)
    return Findings(len(rows.labels), rows.positives, metrics)


def _is_harm(name: str, own: Estimate, other: Estimate, confidence: float) -> bool:
    difference = (own - other).interval(confidence)
    if name != "calibration":
        return difference.low > 0 if name in LOWER_IS_BETTER else difference.high < 0
    # It is further from 1 if the difference and the midpoint's error have one sign.
    alone, twice_midpoint = own.interval(confidence), (own + other).interval(confidence)
    too_high = alone.low > 1 + CALIBRATION_MARGIN and difference.low > 0 and twice_midpoint.low > 2
    too_low = (
        alone.high < 1 - CALIBRATION_MARGIN and difference.high < 0 and twice_midpoint.high < 2
    )
    return too_high or too_low


def _floors(
    rows: LabelledRows, logits: np.ndarray, overall: Findings, config: GateConfig
) -> Iterator[str]:
    auc, title, loss = overall.metrics["auc"].candidate, overall.loss[0], overall.loss[1].candidate
    if config.min_auc is not None and auc.value < config.min_auc:
        yield f"The AUC, {auc.value:.4f}, is below gate.min_auc, {config.min_auc:g}."
    key = f"max_{rows.METRICS[0]}"
    if (limit := getattr(config, key)) is not None and loss.value > limit:
        yield f"The {title}, {loss.value:.4f}, is above gate.{key}, {limit:g}."
    if (limit := config.max_calibration_error) is not None:
        ratio = overall.metrics["calibration"].candidate.value
        if abs(ratio - 1) > limit:
            yield (
                f"The mean score is {ratio:.3f} times the positive rate, and "
                f"gate.max_calibration_error is {limit:g}."
            )
    constant = rows.constant_loss()
    if (rows.loss(logits) - constant).interval().low > 0:
        yield (
            f"The {title}, {loss.value:.4g}, is clearly worse than the {constant.value:.4g} of "
            "giving every row the same score."
        )


def _against_champion(
    overall: Findings, slices: Mapping[str, Findings], require_gain: bool, caution: str | None
) -> Iterator[str]:
    title, loss = overall.loss
    assert loss.difference is not None
    if loss.difference.value > 0:
        yield f"The {title} is worse than the champion's: {_figures(loss)}."
    for place, findings in {"": overall, **{f" for {n}": f for n, f in slices.items()}}.items():
        for name, comparison in findings.metrics.items():
            if comparison.is_harm:
                figures = _figures(comparison)
                yield f"The {TITLES[name]}{place} is worse than the champion's: {figures}."
    if require_gain and (caution or loss.difference.high >= 0):
        yield f"gate.require_gain is set, and the gain in {title} is not clear: {_figures(loss)}."


def _approval(overall: Findings, caution: str | None) -> str:
    (title, loss), auc = overall.loss, overall.metrics["auc"].candidate
    if loss.difference is None:
        return (
            f"There was no champion, and no floor is broken: {title} "
            f"{loss.candidate.value:.4f}, AUC {auc.value:.4f}."
        )
    standing = "better than" if loss.difference.high < 0 and not caution else "no worse than"
    return f"The {title} is {standing} the champion's, {_figures(loss)}, and nothing shows harm."


def _figures(comparison: Comparison) -> str:
    assert comparison.difference is not None
    return (
        f"{comparison.candidate.value:.4f} against {comparison.champion:.4f} "
        f"(difference {comparison.difference.low:+.2g} to {comparison.difference.high:+.2g})"
    )
