"""A shop's invoices as a ranking task: which of a customer's past items are in their next order?"""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from crossfuse.jobs.init import init
from crossfuse.jobs.load import load
from crossfuse.jobs.train import train
from crossfuse.pipeline.storage.local_files import atomic_output

INVOICES = Path(__file__).parent / "data" / "invoices.parquet"
CANDIDATES, HISTORY = 200, 50
CONTEXT = "time", "customer", "country", "past_orders", "days_since_order", "history"
# The demo takes one customer in this many, and shows the best few of at least so many candidates.
EVERY, SHOWN, FEWEST_CANDIDATES = 10, 5, 50

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankedItem:
    description: str
    score: float
    was_bought: bool


@dataclass(frozen=True)
class Ranking:
    """The `best` of a customer's `candidates`, of which the order really had `bought`.

    `group_auc` is the model's on its validation orders. `request` is a file to post to `/rank`.
    """

    model_uri: str
    group_auc: float | None
    request: str
    customer: int
    candidates: int
    bought: int
    best: list[RankedItem]


class _Order(NamedTuple):
    """`lines` has each item's price, and what was spent on it."""

    number: str
    time: datetime
    country: str
    lines: dict[str, tuple[float, float]]


def rank_an_order(folder: Path) -> Ranking:
    """Trains on the orders before one of the last, and ranks that one's candidates."""
    log.info("Data: Online Retail (Chen, Sain and Guo 2012). What will a customer buy again?")
    rows = order_rows(EVERY).drop_columns("spend")
    sizes = Counter(rows["order"].to_pylist())
    last = [order for order, size in sizes.items() if size >= FEWEST_CANDIDATES][-1]
    request = rows.filter(pc.field("order") == last)
    with atomic_output(data := folder / "orders.parquet") as scratch:
        pq.write_table(rows.filter(pc.field("time") < request["time"][0]), scratch)
    config = init(data, "bought", folder / "orders.yaml", time="time", group="order", force=True)
    run = train(config.config, ["cluster.device=cpu", "train.max_epochs=2"])
    (context,) = request.select(CONTEXT)[:1].to_pylist()
    candidates = request.drop_columns([*CONTEXT, "order", "bought"])
    best = load(run.model_uri).rank(context, candidates, top_k=SHOWN)
    with atomic_output(file := folder / "request.json") as scratch:
        body = {"context": context, "candidates": candidates.to_pylist(), "top_k": SHOWN}
        scratch.write_text(json.dumps(body, default=datetime.isoformat))
    invoices = pd.read_parquet(INVOICES, columns=["StockCode", "Description"]).dropna()
    names = invoices.drop_duplicates("StockCode").set_index("StockCode")["Description"]
    items = [
        RankedItem(names[row["item"]].strip().capitalize(), score, bool(row["bought"]))
        for row, score in zip(
            request.take(best["index"]).to_pylist(), best["score"].to_pylist(), strict=True
        )
    ]
    bought, auc = pc.sum(request["bought"]).as_py(), run.metrics["valid_group_auc"]
    return Ranking(run.model_uri, auc, str(file), context["customer"], len(request), bought, items)


def order_rows(every: int = 1) -> pa.Table:
    """For one customer in `every`, a row for each order and candidate, in time order."""
    lines = pd.read_parquet(INVOICES).query("Quantity > 0 and UnitPrice > 0")
    lines = lines[lines["CustomerID"] % every == 0]
    lines["InvoiceDate"] = lines.groupby("InvoiceNo")["InvoiceDate"].transform("min")
    customers: dict[int, dict[str, _Order]] = {}
    for line in lines.sort_values(["InvoiceDate", "InvoiceNo", "StockCode"]).itertuples():
        new = _Order(line.InvoiceNo, line.InvoiceDate, line.Country, {})
        order = customers.setdefault(int(line.CustomerID), {}).setdefault(line.InvoiceNo, new)
        _, spent = order.lines.get(line.StockCode, (0, 0))
        order.lines[line.StockCode] = line.UnitPrice, spent + line.Quantity * line.UnitPrice
    rows = (row for who, orders in customers.items() for row in _rows(who, [*orders.values()]))
    return pa.Table.from_pylist([*rows]).sort_by([("time", "ascending"), ("order", "ascending")])


def _rows(customer: int, orders: list[_Order]) -> Iterator[dict[str, Any]]:
    """An order's candidates and features come from the customer's orders on earlier days."""
    earlier: list[_Order] = []
    for day, group in groupby(orders, lambda order: order.time.date()):
        bought = [(item, order) for order in earlier for item in order.lines]
        counts, latest = Counter(item for item, _ in bought), dict(bought)
        candidates = sorted([*dict.fromkeys(item for item, _ in reversed(bought))][:CANDIDATES])
        history = [item for item, _ in bought[-HISTORY:]]
        for order in (today := [*group]):
            for item in candidates:
                yield {
                    "order": order.number,
                    "time": order.time,
                    "customer": customer,
                    "country": order.country,
                    "past_orders": len(earlier),
                    "days_since_order": (day - earlier[-1].time.date()).days,
                    "history": history,
                    "item": item,
                    "price": latest[item].lines[item][0],
                    "times_bought": counts[item],
                    "days_since_bought": (day - latest[item].time.date()).days,
                    "spend": round(order.lines.get(item, (0.0, 0.0))[1], 2),
                    "bought": int(item in order.lines),
                }
        earlier += today
