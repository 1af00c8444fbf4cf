"""Decides from their scores on the same rows whether a candidate may replace the champion.

A candidate is rejected if it is clearly worse by more than the margin. One that can't be told from
the champion passes, since it has learnt newer rows. So that unseen harms don't add up, it is also
held against a baseline: the last champion that was clearly better than those before it.
"""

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

# With fewer groups or rows of a class than this, intervals are rough, and a slice is not judged.
FEW_ROWS = 30
# Nearly every shift of the mean score is significant. Within this of the positive rate, or of the
# champion's, it is no harm.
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
    groups: int | None = None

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
    beside_baseline: Comparison | None = None

    @property
    def is_clear_gain(self) -> bool:
        """Whether the candidate is to be the baseline from now on."""
        loss = self.beside_baseline or self.overall.loss[1]
        return loss.difference is None or (loss.difference.high < 0 and not self.caution)


def judge(
    rows: LabelledRows,
    candidate: np.ndarray,
    champion: np.ndarray | None,
    slices: Mapping[str, np.ndarray],
    config: GateConfig,
    other_labels: Mapping[str, Scored] | None = None,
    baseline: np.ndarray | None = None,
) -> Verdict:
    """Takes each model's outputs, and the places of each slice's rows by its name.

    A further label is judged as a slice is.
    """
    unjudged = Findings(len(rows.labels), rows.positives, {})
    caution = None
    if rows.evidence < FEW_ROWS:
        kind = "positives" if 2 * unjudged.positives <= unjudged.rows else "negatives"
        kind = "differing labels" if isinstance(rows, NumericLabels) else kind
        kind = kind if rows.groups is None else f"groups with {kind}"
        caution = (
            f"Too few {kind} to judge: {rows.evidence} in {unjudged.rows:,} rows. "
            "Only a gross fault would show."
        )
    if not np.isfinite(candidate).all():
        return Verdict(False, "The candidate diverged: a score is not finite.", None, unjudged, {})
    if not rows.rarer_class:
        return Verdict(False, "The gate's rows have only one label value.", caution, unjudged, {})

    overall = _compare(rows, candidate, champion, CONFIDENCE, config.margin)
    parts = {name: Scored(rows, candidate, champion).at(places) for name, places in slices.items()}
    parts |= {f"the label {label!r}": scored for label, scored in (other_labels or {}).items()}
    judged = [name for name, part in parts.items() if part.rows.evidence >= FEW_ROWS]
    # Bonferroni's correction: among many slices, some would show harm by chance.
    confidence = 1 - (1 - CONFIDENCE) / max(len(judged), 1)
    by_slice = {
        name: _compare(*part, confidence, config.margin)
        if name in judged
        else Findings(len(part.candidate), part.rows.positives, {})
        for name, part in parts.items()
    }
    objections = [*_floors(rows, candidate, overall, config)]
    if champion is not None:
        objections += _against_champion(overall, by_slice, config.require_gain, caution)
    beside = None
    if baseline is not None:
        beside = _comparison(rows.METRICS[0], rows, candidate, baseline, CONFIDENCE, config.margin)
        # Rejecting a clear gain over the champion would leave the worse of the two serving.
        gain = overall.loss[1].difference
        if beside and beside.is_harm and not (gain and gain.high < 0):
            objections.append(
                f"Small harms have added up: the {overall.loss[0]} is worse than that of the "
                f"baseline, an earlier champion: {_figures(beside)}. Try --full."
            )
    reason = objections[0] if objections else _approval(overall, caution, config.margin)
    return Verdict(not objections, reason, caution, overall, by_slice, beside)


def _compare(
    rows: LabelledRows,
    candidate: np.ndarray,
    champion: np.ndarray | None,
    confidence: float,
    margin: float,
) -> Findings:
    names = [name for name in rows.METRICS if rows.groups is not None or name not in GROUP_METRICS]
    found = {n: _comparison(n, rows, candidate, champion, confidence, margin) for n in names}
    groups = None if rows.groups is None else len(np.unique(rows.groups))
    return Findings(len(rows.labels), rows.positives, {n: c for n, c in found.items() if c}, groups)


def _comparison(
    name: str,
    rows: LabelledRows,
    candidate: np.ndarray,
    rival: np.ndarray | None,
    confidence: float,
    margin: float,
) -> Comparison | None:
    if (own := getattr(rows, name)(candidate)) is None:
        return None
    alone = own.interval(confidence).within(0, 1 if name in ("auc", *GROUP_METRICS) else np.inf)
    if rival is None:
        return Comparison(alone)
    other = getattr(rows, name)(rival)
    # The metrics beside the loss share one chance of a false alarm.
    among = 1 if name == rows.METRICS[0] else len(rows.METRICS) - 1
    # Within a group these take few values, so a few groups often agree by chance.
    can_tell = rows.mixed_groups >= FEW_ROWS if name in GROUP_METRICS else rows.evidence > 1
    is_harm = can_tell and _is_harm(name, own, other, 1 - (1 - confidence) / among, margin)
    return Comparison(alone, other.value, (own - other).interval(confidence), is_harm)


def _is_harm(name: str, own: Estimate, other: Estimate, confidence: float, margin: float) -> bool:
    difference = (own - other).interval(confidence)
    if name != "calibration":
        least_harm = difference.low if name in LOWER_IS_BETTER else -difference.high
        return least_harm > margin * other.value
    # It is further from 1 if the difference and the midpoint's error have one sign.
    alone, twice_midpoint = own.interval(confidence), (own + other).interval(confidence)
    slack = CALIBRATION_MARGIN
    too_high = alone.low > 1 + slack and difference.low > slack and twice_midpoint.low > 2
    too_low = alone.high < 1 - slack and difference.high < -slack and twice_midpoint.high < 2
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
    if rows.evidence > 1 and (rows.loss(logits) - constant).interval().low > 0:
        yield (
            f"The {title}, {loss.value:.4g}, is clearly worse than the {constant.value:.4g} of "
            "giving every row the same score."
        )


def _against_champion(
    overall: Findings, slices: Mapping[str, Findings], require_gain: bool, caution: str | None
) -> Iterator[str]:
    title, loss = overall.loss
    assert loss.difference is not None
    for place, findings in {"": overall, **{f" for {n}": f for n, f in slices.items()}}.items():
        for name, comparison in findings.metrics.items():
            if comparison.is_harm:
                figures = _figures(comparison)
                yield f"The {TITLES[name]}{place} is worse than the champion's: {figures}."
    if require_gain and (caution or loss.difference.high >= 0):
        yield f"gate.require_gain is set, and the gain in {title} is not clear: {_figures(loss)}."


def _approval(overall: Findings, caution: str | None, margin: float) -> str:
    (title, loss), auc = overall.loss, overall.metrics["auc"].candidate
    if loss.difference is None:
        return (
            f"There was no champion, and no floor is broken: {title} "
            f"{loss.candidate.value:.4f}, AUC {auc.value:.4f}."
        )
    assert loss.champion is not None
    standing = "can't be told from"
    if loss.difference.high <= margin * loss.champion and not caution:
        standing = "is better than" if loss.difference.high < 0 else "is no worse than"
    return f"The {title} {standing} the champion's, {_figures(loss)}, and nothing shows harm."


def _figures(comparison: Comparison) -> str:
    assert comparison.difference is not None
    return (
        f"{comparison.candidate.value:.4f} against {comparison.champion:.4f} "
        f"(difference {comparison.difference.low:+.2g} to {comparison.difference.high:+.2g})"
    )
