"""Trains what the claims need. Every run is a study's, so a rerun skips those that have ended."""

from dataclasses import dataclass, fields, replace

import crossfuse
from crossfuse.models.catalog import CATALOG
from crossfuse.models.field_axes import empty_network
from crossfuse.models.options import SequenceOptions
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.studies.engine import run_trials
from crossfuse.pipeline.studies.statistics import measures
from crossfuse.pipeline.studies.study import Study
from crossfuse.pipeline.studies.trees import TREES, as_trees, run_trees

TABULAR = [model for model, options in CATALOG.items() if not issubclass(options, SequenceOptions)]
ON_EVERY_SET = ["dcn", "drim"]
ABLATED_ON = ("credit",)
RIVALS = ["fnn", "pnn", "deepfm", "wide_deep", "dcn"]
SAME_SIZE = "dnn of dcn's size"
DEPTHS, DEPTH_WIDTH = (2, 4, 8, 16), 128
DEEPENED = ["drim", "dcn", "pnn", "deepfm"]
ABLATIONS = {
    "CIN alone": "model.towers=explicit",
    "residual units alone": "model.towers=implicit",
    "plain units": "model.residual_unit=plain",
}
TEXT_MODELS = ["drim", "lr", "textcnn", "lstm"]


@dataclass(frozen=True)
class Found:
    """`parameters` is None for a baseline. Only a tuned model has a `valid_loss`."""

    measures: dict
    parameters: int | None = None
    valid_loss: float | None = None


def run(data, configs, seeds, with_trees=False):
    """`configs` has each name's file and overrides."""
    study = Study("compare", load_config(data.config, data.overrides), restart=False)
    trials = {
        name: [
            study.trial(
                f"{name}, seed {seed}",
                load_config(path, [*data.overrides, *own, f"train.seed={seed}"]),
            )
            for seed in range(seeds)
        ]
        for name, (path, own) in configs.items()
    }
    with study.tracked():
        run_trials(study, networks := [trial for own in trials.values() for trial in own], None)
        for seed in range(seeds if with_trees else 0):
            seeded = load_config(data.config, [*data.overrides, f"train.seed={seed}"])
            trees = study.trial(f"{TREES}, seed {seed}", as_trees(seeded))
            run_trees(study, trees, networks[0])
            trials.setdefault(TREES, []).append(trees)
    for trial in (trial for own in trials.values() for trial in own):
        if trial.result.status != "finished":
            raise SystemExit(f"{data.name}, {trial.title}: {trial.result.reason}")
    return {name: Found(measures(own), own[0].result.parameters) for name, own in trials.items()}


def by_type(data, models, *overrides):
    return {model: (data.config, [f"model.type={model}", *overrides]) for model in models}


def tabular(data, seeds, trials):
    """The whole catalog runs on one set, and the ablations on one, to save time."""
    configs = by_type(data, TABULAR if data.name == "adult" else ON_EVERY_SET)
    searches = tuned(data, trials) if trials else {}
    configs |= {name: (search.config, []) for name, search in searches.items()}
    configs |= ablations(data) if data.name in ABLATED_ON else {}
    found = run(data, configs, seeds)
    return found | {
        name: replace(found[name], valid_loss=s.best.score) for name, s in searches.items()
    }


def ablations(data):
    return {
        f"drim, {name}": (data.config, ["model.type=drim", key]) for name, key in ABLATIONS.items()
    }


def untuned(data, seeds):
    """The claims' models on a log, which is too large to tune each of them on."""
    layers = matching_layers(load_config(data.config, data.overrides))
    configs = by_type(data, ["lr", "drim", *RIVALS]) | ablations(data)
    configs[SAME_SIZE] = data.config, ["model.type=dnn", f"model.hidden_layers={layers}"]
    return run(data, configs, seeds, with_trees=True)


def tuned(data, trials):
    def search(model, *held):
        overrides = [*data.overrides, f"model.type={model}", *held]
        return crossfuse.tune(
            data.config, overrides, output=data.folder / f"{model}.yaml", trials=trials
        )

    searches = {f"{model}, tuned": search(model) for model in ["drim", *RIVALS]}
    dcn = load_config(searches["dcn, tuned"].config)
    held = [
        f"model.embedding_dim={dcn.model.embedding_dim}",
        f"model.hidden_layers={matching_layers(dcn)}",
    ]
    return searches | {f"{SAME_SIZE}, tuned": search("dnn", *held)}


def matching_layers(config):
    """The DCN's hidden layers, the first widened until a DNN has at least as many parameters."""
    shape = Study("compare", config, restart=False).data.fit().shape
    keys = {f.name: getattr(config.model, f.name) for f in fields(CATALOG["dnn"])} | {"type": "dnn"}

    def size(options):
        return sum(parameter.numel() for parameter in empty_network(shape, options).parameters())

    layers = list(config.model.hidden_layers)
    while size(CATALOG["dnn"](**keys | {"hidden_layers": tuple(layers)})) < size(config.model):
        layers[0] += 1
    return layers


def depths(data, seeds, counts=DEPTHS):
    """Without dropout, which DRIM has once and the others after every layer."""
    configs = {
        f"{model} {depth}": (
            data.config,
            [
                f"model.type={model}",
                "model.dropout=0",
                f"model.hidden_layers={[DEPTH_WIDTH] * depth}",
            ],
        )
        for model in DEEPENED
        for depth in counts
    }
    return run(data, configs, seeds)
