"""Whether the measures bear out a paper's claim."""

from data_sets import SOURCES
from experiments import DEEPENED, DEPTHS
from scipy.stats import norm

from crossfuse.pipeline.metrics.catalog import LOWER_IS_BETTER


def gap(found, first, second, metric):
    return (found[first].measures[metric] - found[second].measures[metric]).interval()


def standing(interval, metric, among=1):
    """1 if the whole interval of a difference favours its first term, -1 if the second, else 0.

    It is first widened for being one `among` several, by Bonferroni's rule.
    """
    reach = interval.reach * norm.isf(0.025 / among) / norm.isf(0.025)
    sign = int(interval.value > reach) - int(interval.value < -reach)
    return -sign if metric in LOWER_IS_BETTER else sign


def claim(results, sets, first, others, metrics):
    """That `first` beats each of the others. It is shown only if every interval says so."""
    rows = [
        (SOURCES[name].title, other, [(gap(results[name], first, other, m), m) for m in metrics])
        for name in sets
        for other in others
    ]
    signs = [standing(*cell) for _, _, cells in rows for cell in cells]
    verdict = "Shown" if min(signs) == 1 else "Not shown"
    if any(standing(*cell, len(signs)) == -1 for _, _, cells in rows for cell in cells):
        verdict = "Contradicted"
    counts = {"for": signs.count(1), "against": signs.count(-1), "open": signs.count(0)}
    return {"first": first, "metrics": metrics, "rows": rows, "verdict": verdict, "counts": counts}


def beside_baselines(found):
    """The tuned model that did best on validation, and its gaps from each baseline."""
    tuned = {name: own.valid_loss for name, own in found.items() if own.valid_loss is not None}
    best = min(tuned, key=tuned.get)
    baselines = [name for name, own in found.items() if own.parameters is None]
    return best, {
        name: [gap(found, best, name, m) for m in ("auc", "logloss")] for name in baselines
    }


def depth_claim(found):
    """It is shown if DRIM is not clearly worse for its depth, and each other loses clearly more."""
    losses = {
        model: found[f"{model} {DEPTHS[-1]}"].measures["logloss"]
        - found[f"{model} {DEPTHS[0]}"].measures["logloss"]
        for model in DEEPENED
    }
    gaps = {m: (losses[m].interval(), (losses[m] - losses["drim"]).interval()) for m in DEEPENED}
    rivals = [gaps[model] for model in DEEPENED[1:]]
    verdict = "Shown" if all(own.low > 0 and more.low > 0 for own, more in rivals) else "Not shown"
    if gaps["drim"][0].low > 0 or any(more.high < 0 for _, more in rivals):
        verdict = "Contradicted"
    return {"gaps": gaps, "verdict": verdict}
