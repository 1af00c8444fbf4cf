"""Writes docs/results.md and its plots. Run it again to go on after an interruption.

python tests/results/regenerate.py --adult A --credit B --criteo C --lending D --sms E --hotels F
    --retail G

Each is one Parquet file, with the label that data_sets.py names. G is the folder of days that
write_orders.py makes.
"""

import argparse
import logging
import os
from pathlib import Path

import experiments
from data_sets import LOGS, SOURCES, TABLES, TEXTS, DataSet, Log
from experiments import (
    ABLATED_ON,
    ABLATIONS,
    DEEPENED,
    DEPTHS,
    RIVALS,
    SAME_SIZE,
    TEXT_MODELS,
    Found,
)
from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure
from verdicts import beside_baselines, claim, depth_claim, gap

from crossfuse.pipeline.cluster.session import ray_session
from crossfuse.pipeline.reports.plots import comparison_plot

HERE = Path(__file__).parent
RANKING = ["auc", "logloss", "group_auc", "ndcg"]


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
    (folder / "models.png").write_bytes(comparison_plot(names, gaps, {}))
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
    ablated = [f"drim, {name}" for name in ABLATIONS]
    claims = {
        "dcn on logs": claim(results, LOGS, "dcn", [SAME_SIZE], ["logloss"]),
        "drim on logs": claim(results, LOGS, "drim", RIVALS, ["auc", "logloss"]),
        "towers on logs": claim(results, LOGS, "drim", ablated, ["logloss"]),
        "dcn": claim(results, tuned, "dcn, tuned", [f"{SAME_SIZE}, tuned"], ["logloss"]),
        "drim": claim(
            results, tuned, "drim, tuned", [f"{m}, tuned" for m in RIVALS], ["auc", "logloss"]
        ),
        "towers": claim(results, ABLATED_ON, "drim", ablated, ["logloss"]),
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
        depths={name: depth_claim(found) for name, found in deep.items()},
        beside_trees={
            model: [gap(results["retail"], model, "trees", metric) for metric in RANKING]
            for model in experiments.ON_EVERY_SET
        },
        ranking=RANKING,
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
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--tune-on", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--work", type=Path, default=Path(".crossfuse/results"))
    parser.add_argument("--docs", type=Path, default=HERE.parents[1] / "docs")
    options = parser.parse_args()
    logging.getLogger("crossfuse").addHandler(logging.StreamHandler())
    logging.getLogger("crossfuse").setLevel(logging.INFO)
    os.environ["CROSSFUSE_HOME"] = str(work := options.work.resolve())

    sets = {n: (Log if n in LOGS else DataSet)(n, getattr(options, n), work) for n in SOURCES}
    seeds = options.seeds
    baselines = {name: data.baselines(seeds) for name, data in sets.items() if name not in LOGS}
    with ray_session(1):
        results = {name: experiments.untuned(sets[name], seeds) for name in LOGS}
        results |= {
            name: experiments.tabular(sets[name], seeds, options.trials * (name in options.tune_on))
            for name in TABLES
        }
        deep = {"credit": experiments.depths(sets["credit"], seeds)}
        for name, models in {
            "lending": ["lr", "dcn", "drim"],
            **dict.fromkeys(TEXTS, TEXT_MODELS),
        }.items():
            results[name] = experiments.run(
                sets[name], experiments.by_type(sets[name], models), seeds
            )
        deep["retail"] = experiments.depths(sets["retail"], seeds, (DEPTHS[0], DEPTHS[-1]))
    for name, own in baselines.items():
        results[name] |= {title: Found(measures) for title, measures in own.items()}
    save_plots(results, deep["credit"], options.docs / "results")
    (options.docs / "results.md").write_text(page(results, deep, sets, options))


if __name__ == "__main__":
    main()
