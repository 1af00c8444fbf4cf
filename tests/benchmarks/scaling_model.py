"""Computes how a step would scale over GPUs, from one worker's rate and the bytes that it sends.

python tests/benchmarks/scaling_model.py MODEL ROWS_PER_SECOND [--cards-per-host 8] ...

The bytes are counted on two CPU workers, at the benchmark's shape. Every worker keeps its batch of
4,096, the tables are taken to be spread evenly, and nothing overlaps.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist

from crossfuse.pipeline.bench.clicks import write_clicks
from crossfuse.pipeline.bench.setting import Setting
from crossfuse.pipeline.bench.workload import config_tree
from crossfuse.pipeline.config.file import parse_config
from crossfuse.pipeline.driver import fitted_setup
from crossfuse.pipeline.serve.model_spec import ModelSpec
from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.train.learner import Learner
from crossfuse.pipeline.train.loop import training_reader
from crossfuse.pipeline.train.prepare import check_data
from crossfuse.pipeline.train.run_record import StoredRun

sys.path.append(str(Path(__file__).parents[1]))
from process_group import on_ranks

ROWS, COUNTED_ROWS = 4096, 256


def count_step(setup):
    """The bytes that this worker hands to each kind of collective in a step, and the calls."""
    spec = ModelSpec.read(setup.folder.spec)
    learner, sizes, calls = Learner(setup, spec, torch.device("cpu")), Counter(), Counter()
    learner.tables.initialise()

    def counting(name, place, keyword):
        collective = getattr(dist, name)

        def call(*arguments, **keywords):
            sizes[name] += (keywords[keyword] if keyword in keywords else arguments[place]).nbytes
            calls[name] += 1
            return collective(*arguments, **keywords)

        setattr(dist, name, call)

    counting("all_to_all_single", 1, "input")
    counting("all_reduce", 0, "tensor")
    batch = next(training_reader(setup, spec.encoders).batches())
    learner.step(next(learner.input_pipeline([batch])), 1, 1.0)
    return sizes["all_to_all_single"], sizes["all_reduce"], calls.total()


def counted(model):
    with tempfile.TemporaryDirectory() as folder:
        setting = Setting(folder, 2 * COUNTED_ROWS, "cpu", 1)
        for split in ("train", "valid"):
            write_clicks(setting.clicks(split), 10_000)
        data = check_data(
            parse_config(config_tree(setting, model), ["cluster.sharding=table_wise"], "")
        )
        run = StoredRun.create(data, False, Folder(folder) / "run")
        first, second = on_ranks(2, count_step, fitted_setup(run, data))
    return (first[0] + second[0]) / 2 * ROWS / COUNTED_ROWS, first[1], first[2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("rows_per_second", type=float, help="One card's, from `crossfuse bench`.")
    parser.add_argument("--cards-per-host", type=int, default=8)
    parser.add_argument("--inside-gbs", type=float, default=300, help="A card's, in a host.")
    parser.add_argument("--between-gbs", type=float, default=40, help="A card's, between hosts.")
    parser.add_argument("--call-us", type=float, nargs=2, default=[20, 60], help="Inside, between.")
    options = parser.parse_args()
    exchanged, reduced, calls = counted(options.model)
    print(f"{exchanged / 1e6:.1f} MB all-to-all, {reduced / 1e6:.1f} MB all-reduce, {calls} calls")
    compute, inside, between = (
        ROWS / options.rows_per_second,
        options.inside_gbs,
        options.between_gbs,
    )
    for cards in (8, 64):
        near = min(cards, options.cards_per_host)
        hosts = cards // near
        seconds = exchanged / cards * ((near - 1) / inside + (cards - near) / between)
        # Reduced inside each host first, so a card sends only its slice to the other hosts.
        seconds += 2 * reduced * ((1 - 1 / near) / inside + (1 - 1 / hosts) / near / between)
        talk = seconds / 1e9 + calls * options.call_us[hosts > 1] / 1e6
        print(
            f"{cards} cards: compute {1e3 * compute:.2f} ms, communication {1e3 * talk:.2f} ms, "
            f"{cards * ROWS / (compute + talk):,.0f} rows/s, "
            f"{compute / (compute + talk):.0%} of ideal"
        )


if __name__ == "__main__":
    main()
