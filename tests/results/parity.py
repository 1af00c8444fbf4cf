"""Test AUC of our DCN and xDeepFM, beside FuxiCTR's. Run it again to go on.

python tests/results/parity.py --peers PYTHON --fuxictr CHECKOUT --adult A --credit B --criteo C

Any set may be left out. FuxiCTR gets the ids of our encoders, and our layers, dropout and batch
size, so that only the training differs. Each side picks its penalty on the tables from the same
five, on the validation rows. That is done with DCN, as FuxiCTR's xDeepFM is so slow.
"""

import argparse
import json
import os
import subprocess
from pathlib import Path
from statistics import mean

import experiments
import numpy as np
import pyarrow.parquet as pq
from data_sets import SOURCES, SPLITS, TABLES, DataSet

from crossfuse.pipeline.bench.setting import FUXICTR_MODELS
from crossfuse.pipeline.cluster.session import ray_session
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.train.prepare import check_data

NORM = "model.norm=batch"
PENALTIES = (0.001, 0.01, 0.1, 1, 10)
# Its CIN would spend most of its time getting the same pages from the kernel again.
KEEP_FREED_MEMORY = dict.fromkeys(
    ["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], str(1 << 31)
)


class FuxiCTR:
    def __init__(self, data, python, checkout):
        self._data, self._python, self._checkout = data, python, checkout
        self._folder = data.folder / "fuxictr"
        self._folder.mkdir(exist_ok=True)
        checked = check_data(load_config(data.config, data.overrides))
        encoders = checked.fit().encoders
        for split in SPLITS:
            rows = pq.read_table(data.folder / split)
            ids = encoders.encode({c: rows[c].combine_chunks() for c in encoders.roles})
            columns = {f"f{name}": ids[name].to_numpy() for name in ids.column_names}
            np.savez(self._folder / split, label=data.rows(split).labels, **columns)
        sizes = [lookup.table_rows for lookup in encoders.lookups]
        self._shared = {"sizes": sizes, "batch_size": checked.batch_size}

    def run(self, model, penalty, seed):
        """The metrics of each held-out split."""
        found = self._folder / f"{model}-{penalty}-{seed}.json"
        if not found.exists():
            options = load_config(self._data.config, [f"model.type={model}"]).model
            task = self._shared | vars(options) | {"penalty": penalty, "seed": seed}
            script = Path(__file__).with_name("fuxictr_fit.py")
            source = [self._checkout, FUXICTR_MODELS[model]]
            subprocess.run(
                [self._python, script, *source, found, json.dumps(task)],
                env=os.environ | KEEP_FREED_MEMORY,
                check=True,
            )
        return json.loads(found.read_text())

    def penalty(self):
        return min(PENALTIES, key=lambda penalty: self.run("dcn", penalty, 0)["valid"]["logloss"])

    def test_auc(self, model, seeds):
        return mean(self.run(model, self.penalty(), seed)["test"]["AUC"] for seed in range(seeds))


def our_penalty(data):
    """Without test rows, a run is measured on the validation rows."""
    configs = {p: (data.config, [NORM, "data.test=null", f"train.table_l2={p}"]) for p in PENALTIES}
    found = experiments.run(data, configs, 1)
    return min(PENALTIES, key=lambda penalty: found[penalty].measures["logloss"].by_seed[0])


def our_test_auc(data, seeds, *overrides):
    found = experiments.run(
        data, experiments.by_type(data, FUXICTR_MODELS, NORM, *overrides), seeds
    )
    return {model: own.measures["auc"].interval().value for model, own in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in (*TABLES, "peers", "fuxictr"):
        parser.add_argument(f"--{name}", required=name not in TABLES)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--work", type=Path, default=Path(".crossfuse/results"))
    options = parser.parse_args()
    os.environ["CROSSFUSE_HOME"] = str(work := options.work.resolve())
    with ray_session(1):
        for name in filter(vars(options).get, TABLES):
            data = DataSet(name, getattr(options, name), work)
            peer = FuxiCTR(data, options.peers, options.fuxictr)
            penalty = our_penalty(data)
            untouched = our_test_auc(data, options.seeds)
            penalised = our_test_auc(data, options.seeds, f"train.table_l2={penalty}")
            for model, auc in penalised.items():
                theirs = peer.test_auc(model, options.seeds)
                print(
                    f"{SOURCES[name].title}, {model}: {untouched[model]:.4f} untouched and "
                    f"{auc:.4f} with a penalty of {penalty}. FuxiCTR: {theirs:.4f} with "
                    f"{peer.penalty()}.",
                    flush=True,
                )


if __name__ == "__main__":
    main()
