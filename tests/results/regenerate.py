"""Writes docs/results.md and its plots. Run it again to go on after an interruption.

python tests/results/regenerate.py --adult A --credit B --criteo C --lending D --sms E --hotels F

Each is one Parquet file, with the label that data_sets.py names.
"""

import argparse
import logging
import os
from pathlib import Path

import experiments
from data_sets import SOURCES, TABLES, TEXTS, DataSet
from experiments import ABLATED_ON, ABLATIONS, DEEPENED, DEPTHS, RIVALS, TEXT_MODELS, Found
from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure
from verdicts import beside_baselines, claim, depth_claim, gap

from crossfuse.pipeline.cluster.session import ray_session
from crossfuse.pipeline.reports.plots import comparison_plot

HERE = Path(__file__).parent


def save_plots(results, deep, folder):
    folder.mkdir(parents=True, exist_ok=True)
    names = [name for name in results[TABLES[0]] if all(name in results[t] for t in TABLES)]
    names.remove("boosted trees")
    gaps = {
        f"{SOURCES[name].title}: AUC less the trees'": [
            gap(results[name], model, "boosted trees", "auc") for model in names
        ]
        for name in TABLES
    }
    comparison_plot(names, gaps, {}).savefig(folder / "models.png", dpi=80)
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for model in DEEPENED:
        found = [gap(deep, f"{model} {d}", f"{model} {DEPTHS[0]}", "logloss") for d in DEPTHS]
        reaches = [interval.high - interval.value for interval in found]
        axes.errorbar(range(len(DEPTHS)), [i.value for i in found], reaches, label=model, capsize=3)
    axes.set_xticks(range(len(DEPTHS)), map(str, DEPTHS))
    axes.set(xlabel="layers or residual units", ylabel=f"log loss, less that at {DEPTHS[0]}")
    axes.legend()
    figure.savefig(folder / "depth.png", dpi=80)


def page(results, deep, sets, options):
    tuned = options.tune_on
    claims = {
        "dcn": claim(results, tuned, "dcn, tuned", ["dnn of dcn's size, tuned"], ["logloss"]),
        "drim": claim(
            results, tuned, "drim, tuned", [f"{m}, tuned" for m in RIVALS], ["auc", "logloss"]
        ),
        "towers": claim(
            results, ABLATED_ON, "drim", [f"drim, {name}" for name in ABLATIONS], ["logloss"]
        ),
        "text": claim(results, TEXTS, "drim", TEXT_MODELS[1:], ["precision", "recall", "f1"]),
    }
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["in_results"] = lambda name: list(results[name])
    template = environment.from_string((HERE / "results.md.jinja").read_text())
    return template.render(
        results=results,
        claims=claims,
        depth=depth_claim(deep),
        leaders={name: beside_baselines(results[name]) for name in tuned},
        sets=sets,
        tables=TABLES,
        texts=TEXTS,
        options=options,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in SOURCES:
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--tune-on", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--work", type=Path, default=Path(".crossfuse/results"))
    parser.add_argument("--docs", type=Path, default=HERE.parents[1] / "docs")
    options = parser.parse_args()
    logging.getLogger("crossfuse").addHandler(logging.StreamHandler())
    logging.getLogger("crossfuse").setLevel(logging.INFO)
    os.environ["CROSSFUSE_HOME"] = str(work := options.work.resolve())

    sets, seeds = (
        {name: DataSet(name, getattr(options, name), work) for name in SOURCES},
        options.seeds,
    )
    baselines = {name: data.baselines(seeds) for name, data in sets.items()}
    with ray_session(1):
        results = {
            name: experiments.tabular(sets[name], seeds, options.trials * (name in options.tune_on))
            for name in TABLES
        }
        deep = experiments.depths(sets["credit"], seeds)
        for name, models in {
            "lending": ["lr", "dcn", "drim"],
            **dict.fromkeys(TEXTS, TEXT_MODELS),
        }.items():
            results[name] = experiments.run(
                sets[name], experiments.by_type(sets[name], models), seeds
            )
    for name, found in results.items():
        found |= {title: Found(measures) for title, measures in baselines[name].items()}
    save_plots(results, deep, options.docs / "results")
    (options.docs / "results.md").write_text(page(results, deep, sets, options))


if __name__ == "__main__":
    main()
