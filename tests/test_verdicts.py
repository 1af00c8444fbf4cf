from dataclasses import replace

import numpy as np
import pytest
from experiments import DEEPENED, DEPTHS, Found
from verdicts import beside_baselines, claim, depth_claim

from crossfuse.pipeline.studies.statistics import Measure

# Against a model without noise, these give an interval of ±0.0098.
SEED_NOISE = [-0.01, -0.005, 0, 0.005, 0.01]


def scoring(value, noise=1):
    by_seed = {seed: value + noise * shift for seed, shift in enumerate(SEED_NOISE)}
    return Found(dict.fromkeys(["auc", "logloss"], Measure(by_seed, np.zeros(10))))


@pytest.mark.parametrize(
    ("metric", "rivals", "verdict"),
    [
        ("auc", [0.4, 0.45], "Shown"),
        ("auc", [0.4, 0.495], "Not shown"),
        ("auc", [0.4, 0.6], "Contradicted"),
        ("auc", [0.511], "Contradicted"),
        ("auc", [0.511, 0.4, 0.4, 0.4], "Not shown"),
        ("logloss", [0.6], "Shown"),
        ("logloss", [0.4], "Contradicted"),
    ],
)
def test_a_claim_needs_every_interval_and_falls_to_one_clear_one(metric, rivals, verdict):
    others = {f"rival {n}": scoring(value) for n, value in enumerate(rivals)}
    results = {"adult": others | {"ours": scoring(0.5, noise=0)}}
    assert claim(results, ["adult"], "ours", others, [metric])["verdict"] == verdict


@pytest.mark.parametrize(
    ("drim_loses", "others_lose", "verdict"),
    [(0, 0.1, "Shown"), (0, 0.005, "Not shown"), (0.05, 0.1, "Contradicted")],
)
def test_depth_must_cost_the_others_and_not_drim(drim_loses, others_lose, verdict):
    found = {f"{model} {DEPTHS[0]}": scoring(0.5, noise=0) for model in DEEPENED}
    found |= {f"{model} {DEPTHS[-1]}": scoring(0.5 + others_lose) for model in DEEPENED}
    found[f"drim {DEPTHS[-1]}"] = scoring(0.5 + drim_loses, noise=0.1)
    assert depth_claim(found)["verdict"] == verdict


def test_the_model_that_meets_the_baselines_is_not_picked_on_the_test_rows():
    found = {
        "untouched": replace(scoring(0.9), parameters=1),
        "lucky on test": replace(scoring(0.8), parameters=1, valid_loss=0.5),
        "best on validation": replace(scoring(0.7), parameters=1, valid_loss=0.4),
        "trees": scoring(0.75),
    }
    best, gaps = beside_baselines(found)
    assert best == "best on validation"
    assert {name: auc.value for name, (auc, _) in gaps.items()} == pytest.approx({"trees": -0.05})
