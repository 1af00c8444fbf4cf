"""Test AUC in bfloat16 and in float32, from an untouched `init` config, seed by seed.

python tests/benchmarks/precision.py DATA.parquet --label COL [--ignore COL] [--seeds 5]

Without bfloat16 instructions, each such product is made in float32 from the rounded factors, and
rounded again. The hardware does the same, and torch's own stand-in is a hundred times slower.
"""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import crossfuse
from crossfuse.pipeline.bench.ours import join_group
from crossfuse.pipeline.bench.setting import Setting
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.driver import fitted_setup
from crossfuse.pipeline.system.hardware import multiplies_bfloat16
from crossfuse.pipeline.train.loop import run_training
from crossfuse.pipeline.train.prepare import check_data
from crossfuse.pipeline.train.run_record import StoredRun

aten = torch.ops.aten
_NAMES = "mm", "addmm", "bmm", "convolution", "convolution_backward"
PRODUCTS = {getattr(aten, name).default for name in _NAMES}


class RoundedProducts(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function is aten.addmm_.default:
            return arguments[0].copy_(self._product(aten.addmm.default, arguments))
        if function is aten.mm.out:
            return keywords["out"].copy_(self._product(aten.mm.default, arguments))
        if function in PRODUCTS:
            return self._product(function, arguments)
        return function(*arguments, **keywords or {})

    def _product(self, function, arguments):
        exact = function(*tree_map_only(torch.Tensor, torch.Tensor.float, arguments))
        return tree_map_only(torch.Tensor, lambda t: t.to(arguments[0].dtype), exact)


def write_splits(data, folder):
    """The split of docs/measurements.md."""
    rows, splits = pq.read_table(data), {"train": range(8), "valid": [8], "test": [9]}
    for split, places in splits.items():
        pq.write_table(rows.filter(np.isin(np.arange(len(rows)) % 10, places)), folder / split)
    return {split: folder / split for split in splits}


def auc_of(config, overrides, device):
    data, events = check_data(load_config(config, overrides)), []
    is_emulated = data.config.train.precision == "bfloat16" and not multiplies_bfloat16(device)
    with RoundedProducts() if is_emulated else nullcontext():
        run_training(fitted_setup(StoredRun.create(data, False), data), device, events.append)
    return events[-1].metrics["test_auc"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--label", required=True)
    parser.add_argument("--ignore", action="append", default=[])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--models", nargs="+", default=["dcn", "drim"])
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        paths, config = write_splits(options.data, Path(scratch)), Path(scratch, "config.yaml")
        crossfuse.init(paths["train"], options.label, config, ignore=options.ignore)
        device = join_group(Setting(scratch, 0, options.device, 1))
        shared = [f"data.{split}={paths[split]}" for split in ("valid", "test")]
        for model in options.models:
            aucs = {"float32": [], "bfloat16": []}
            for seed in range(options.seeds):
                for precision, found in aucs.items():
                    own = [
                        f"model.type={model}",
                        f"train.seed={seed}",
                        f"checkpoint.path={scratch}",
                    ]
                    found.append(
                        auc_of(config, [*shared, *own, f"train.precision={precision}"], device)
                    )
            means = ", ".join(f"{name} {np.mean(found):.4f}" for name, found in aucs.items())
            gaps = np.subtract(aucs["bfloat16"], aucs["float32"]).round(4)
            print(f"{model}: {means}; by seed {gaps}", flush=True)


if __name__ == "__main__":
    main()
