"""Sixty nights on real days, from an untouched config: their statuses, losses and times.

python tests/benchmarks/real_nights.py ORDERS [CASE]... [--beside RELEASE] [--set KEY=VALUE]...

ORDERS is the retail orders' folder of days. The case `curve` draws its plot at --plot, and `faults`
plants ten. The case `beside` times some nights here and in RELEASE, another checkout's `infra/pkg`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.metrics import log_loss

import crossfuse
from crossfuse.pipeline.cluster.session import ray_session
from crossfuse.pipeline.nightly.day_status import DayStatus
from crossfuse.pipeline.storage.checksummed import parse_checksummed
from crossfuse.pipeline.tracking.aliases import Registry

FIRST_DAY, FIRST_NIGHT, NIGHTS, TIMED_BESIDE = date(2011, 8, 1), date(2011, 9, 4), 60, 6
PLOT = Path(__file__).parents[2] / "docs/images/real-nights.png"


def rewritten(change):
    return lambda file: change(pd.read_parquet(file)).to_parquet(file)


def shuffled(column):
    return np.random.default_rng(0).permutation(column)


FAULTS = {
    "a truncated file": lambda file: file.write_bytes(file.read_bytes()[:2000]),
    "a file twice": lambda file: shutil.copy(file, file.with_name("copy.parquet")),
    "a lost column": rewritten(lambda rows: rows.drop(columns="price")),
    "a fiftieth of the rows": rewritten(lambda rows: rows[: len(rows) // 50]),
    "flipped labels": rewritten(lambda rows: rows.assign(bought=1 - rows["bought"])),
    "shuffled labels": rewritten(lambda rows: rows.assign(bought=shuffled(rows["bought"]))),
    "a null column": rewritten(lambda rows: rows.assign(times_bought=np.nan)),
    "new ids": rewritten(lambda rows: rows.assign(item="new-" + rows["item"])),
    "prices in pence": rewritten(lambda rows: rows.assign(price=100 * rows["price"])),
    "a stuck column": rewritten(lambda rows: rows.assign(days_since_bought=1)),
}


class Replay:
    """A copy of the days, with a config that `init` wrote on those up to the first night."""

    def __init__(self, options, folder, release=None):
        self.root, self.config, self.home = folder / "orders", folder / "c.yaml", folder / "home"
        self.variables = {"CROSSFUSE_HOME": str(self.home)}
        self.variables |= {"PYTHONPATH": release} if release else {}
        # Every version is scored at the end.
        self.overrides = [f"nightly.first_day={FIRST_DAY}", "nightly.keep_versions=999"]
        self.overrides += [] if release else options.set
        found = {date.fromisoformat(f.name[5:]): f for f in sorted(options.orders.glob("date=*"))}
        *self.nights, self.last = [day for day in found if day >= FIRST_NIGHT][: options.nights + 1]
        for day in (day for day in found if FIRST_DAY <= day <= self.last):
            shutil.copytree(found[day], self.folder(day))
            if day == FIRST_NIGHT:
                self.command(
                    "init", self.root, "--label=bought", "--ignore=spend", "-o", self.config
                )

    def folder(self, day):
        return self.root / f"date={day}"

    def command(self, *arguments):
        command = [sys.executable, "-m", "crossfuse", *map(str, arguments), "--json"]
        done = subprocess.run(command, env=os.environ | self.variables, stdout=subprocess.PIPE)
        return json.loads(done.stdout)

    def run(self, *options):
        return self.command("nightly", self.config, *self.overrides, *options)["nights"]

    def catch_up(self, count=None):
        """The last verdict of each night, and the mean seconds of those after the first."""
        days, nights = self.nights[:count], self.run("--date", FIRST_NIGHT)
        began = time.monotonic()
        nights += self.run("--since", days[1], "--date", days[-1])
        seconds = (time.monotonic() - began) / (len(days) - 1)
        return {date.fromisoformat(night["date"]): night for night in nights}, seconds

    def warned(self):
        files = [self.home / f"runs/orders/nightly/days/{day}.json" for day in self.nights]
        return sum(bool(parse_checksummed(f.read_bytes(), "", DayStatus).findings) for f in files)

    def loss(self, model_uri, day):
        rows = pd.read_parquet(self.folder(day))
        return log_loss(rows["bought"], crossfuse.load(model_uri).predict(rows)["score"])


def curve(options, folder):
    replay = Replay(options, folder)
    nights, seconds = replay.catch_up()
    statuses = dict(Counter(night["status"] for night in nights.values()))
    print(f"{statuses}, {replay.warned()} warned, {seconds:.1f} s a night", flush=True)
    os.environ.update(replay.variables)
    losses, champion, weekly, retrained = {}, None, None, date.min
    with ray_session(1):
        for night, following in zip(replay.nights, [*replay.nights[1:], replay.last], strict=True):
            if nights[night]["status"] == "promoted":
                champion = nights[night]["model_uri"]
            if (night - retrained).days >= 7:
                # Under a new name there is no champion, so it learns all the days so far.
                own = [*replay.overrides, f"name=weekly-{night}"]
                weekly = crossfuse.nightly(replay.config, own, date=night).nights[-1].model_uri
                retrained = night
            models = {"champion": champion, "weekly full retrain": weekly}
            models["first model"] = nights[FIRST_NIGHT]["model_uri"]
            losses[following] = {name: replay.loss(uri, following) for name, uri in models.items()}
            losses[following]["is fresh"] = retrained == night
    table = pd.DataFrame(losses).T.astype(float)
    is_fresh = table.pop("is fresh") > 0
    print(f"Log loss on the next day:\n{table.mean().round(4)}")
    print(f"On the days after a full retrain:\n{table[is_fresh].mean().round(4)}", flush=True)
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    gaps = table.drop(columns="first model").sub(table["first model"], axis=0)
    axes = gaps.plot(ax=figure.subplots(), ylabel="log loss, less the first model's", rot=30)
    axes.axhline(0, color="grey", linewidth=0.5)
    figure.savefig(options.plot, dpi=80)


def faults(options, folder):
    replay = Replay(options, folder)
    gap = (len(replay.nights) - 2) // len(FAULTS)
    planted = dict(zip(replay.nights[gap::gap], FAULTS, strict=False))
    for day, name in planted.items():
        FAULTS[name](next(replay.folder(day).glob("*.parquet")))
    nights, _ = replay.catch_up()
    os.environ.update(replay.variables)
    promoted = [v for v in Registry("orders").versions() if v.tags["verdict"] == "promoted"]
    learnt = {date.fromisoformat(day) for v in promoted for day in v.tags["days"].split(",")}
    for day, name in planted.items():
        print(f"{name}: {nights[day]['status']}, learnt: {day in learnt}. {nights[day]['reason']}")
    lost = [str(day) for day in replay.nights if day not in learnt and day not in planted]
    print(f"Good days that no champion learnt: {lost}", flush=True)


def beside(options, folder):
    for name, release in {"this": None, "beside": options.beside}.items():
        _, seconds = Replay(options, folder / name, release).catch_up(TIMED_BESIDE + 1)
        print(f"{name}: {seconds:.1f} s a night, over {TIMED_BESIDE} nights", flush=True)


def main():
    cases = {"curve": curve, "faults": faults, "beside": beside}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("orders", type=Path)
    parser.add_argument("cases", nargs="*", default=["curve", "faults"])
    parser.add_argument("--beside")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--nights", type=int, default=NIGHTS)
    parser.add_argument("--plot", default=PLOT)
    options = parser.parse_args()
    if ("beside" in options.cases) != bool(options.beside):
        parser.error("The case `beside` and --beside go together.")
    for name in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            cases[name](options, Path(folder))


if __name__ == "__main__":
    main()
