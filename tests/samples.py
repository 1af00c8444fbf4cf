"""Seeded data and configs for the tests."""

from dataclasses import fields

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.config.model import model_options_class
from crossfuse.pipeline.driver import fitted_setup
from crossfuse.pipeline.train.prepare import check_data
from crossfuse.pipeline.train.run_record import StoredRun

FEATURES = {
    "site": "id",
    "user_id": {"kind": "id", "encoding": "hash", "size": 500},
    "tags": "ids",
    "price": "number",
    "age": {"kind": "number", "encoding": "standard"},
    "views": {"kind": "number", "encoding": "log"},
}


def clicks(rows, seed=0, sites=20):
    """Every kind of feature, each with nulls and each with a bearing on the click."""
    random = np.random.default_rng(seed)
    site, user = random.integers(sites, size=rows), random.integers(200, size=rows)
    tags = [random.integers(12, size=count).tolist() for count in random.integers(4, size=rows)]
    price, age = random.lognormal(size=rows), random.normal(40, 10, rows)
    views = random.integers(1000, size=rows)
    logit = 2 * (site % 2) + (user % 2) + np.log(price) + (age - 40) / 10 - 2.5
    logit += np.array([3 in row for row in tags]) + np.log1p(views) - 6
    columns = {
        "site": [f"site-{n}" for n in site],
        "user_id": user,
        "tags": tags,
        "price": price,
        "age": age,
        "views": views,
    }
    table = {name: pa.array(v, mask=random.random(rows) < 0.05) for name, v in columns.items()}
    return pa.table(table | {"click": (random.logistic(size=rows) < logit).astype(int)})


def write(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), path, **options)
    return path


def write_config(folder, features=FEATURES, **data):
    data = {"train": folder / "train", "label": "click"} | data
    config = {
        "name": "clicks",
        "data": {key: str(value) for key, value in data.items()},
        "features": features,
        "model": {"embedding_dim": 6, "hidden_layers": [32, 32]},
        # Runs are compared across workers and plans, which bfloat16 would round apart.
        "train": {"precision": "float32"},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return folder / "config.yaml"


def click_config(folder, rows=2000, features=FEATURES, sites=20):
    write(folder / "train/part-0.parquet", clicks(rows, 0, sites), row_group_size=300)
    valid = write(folder / "valid.parquet", clicks(400, 1, sites))
    # More sites than training saw, so that some are unseen.
    test = write(folder / "test.parquet", clicks(500, 2, sites + 5))
    return write_config(folder, features, valid=valid, test=test)


def reviews(table, seed=0):
    """Adds a text that bears on the click, an amount, and a second class."""
    random, clicked = np.random.default_rng(seed), table["click"].to_numpy()
    moods = np.where(clicked ^ (random.random(len(table)) < 0.1), "Great 很好", "awful 很差")
    fillers = ["", "the room", "we stayed, and would say: ", "房间"]
    texts = [f"{random.choice(fillers)} {mood}{'!' * random.integers(3)}" for mood in moods]
    age = table["age"].fill_null(40).to_numpy()
    added = {
        "review": pa.array(texts, mask=random.random(len(table)) < 0.05),
        "spend": 1000 + 20 * age + 100 * random.normal(size=len(table)),
        "bought": np.where(age + 3 * random.normal(size=len(table)) > 48, "yes", "no"),
    }
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | added)


def catalog_config(folder, model, rows=600, **data):
    """Every kind of feature, for any model, with its layers made small."""
    for seed, (split, count) in enumerate({"train": rows, "valid": 200, "test": 200}.items()):
        data[split] = str(
            write(folder / split, reviews(clicks(count, seed), seed), row_group_size=250)
        )
    small = {"embedding_dim": 5, "hidden_layers": [32, 16], "cin_layers": [6, 5, 4], "filters": 7}
    small |= {"state_dim": 7, "second_layers": [16], "crosses": [["site", "price"]]}
    keys = {field.name for field in fields(model_options_class(model))}
    config = {
        "name": "clicks",
        "data": {"label": "click"} | data,
        "features": FEATURES | {"review": {"kind": "text", "ngrams": 2}},
        "model": {"type": model} | {key: value for key, value in small.items() if key in keys},
        "train": {"precision": "float32"},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return folder / "config.yaml"


def requests(count, seed=0, items=40, size=8):
    """A ranking log, a request an hour. A click is likelier if the last visit is like the item.

    `bought` follows a click and is null without one, and `spend` is mostly zero.
    """
    random, rows = np.random.default_rng(seed), count * size
    request = np.arange(count).repeat(size)
    visits = [random.integers(items, size=length) for length in random.integers(1, 9, size=count)]
    item, price = random.integers(items, size=rows), random.lognormal(size=rows)
    is_alike = np.array([own[-1] for own in visits])[request] % 4 == item % 4
    click = random.logistic(size=rows) < 3 * is_alike - np.log(price) - 1.5
    bought = click & (random.logistic(size=rows) < 2 * (item % 2) - 1)
    return pa.table(
        {
            "request_id": [f"{seed}-{n}" for n in request],
            "time": pa.array(1_767_225_600 + 3600 * request, pa.timestamp("s")),
            "user": random.integers(30, size=count)[request].astype(str),
            "visits": [[f"i{n}" for n in visits[own]] for own in request],
            "item": [f"i{n}" for n in item],
            "price": price,
            "click": click,
            "bought": pa.array(bought, mask=~click),
            "spend": bought * price * random.lognormal(size=rows),
        }
    )


def request_config(folder, count=200, **data):
    features = {"user": "id", "item": "id", "price": "number"}
    features["visits"] = {"kind": "sequence", "target": "item", "length": 6}
    for seed, (split, size) in enumerate({"train": count, "valid": 60, "test": 60}.items()):
        data.setdefault(split, write(folder / split, requests(size, seed), row_group_size=250))
    data = {key: value for key, value in data.items() if value is not None}
    return write_config(folder, features, group="request_id", **data)


def make_setup(config, *overrides):
    data = check_data(load_config(config, [f"checkpoint.path={config.parent}/runs", *overrides]))
    return fitted_setup(StoredRun.create(data, uses_mlflow_server=False), data)
