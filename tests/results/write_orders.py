"""Writes the retail orders, a million rows, as a folder for each day.

python tests/results/write_orders.py FOLDER
"""

import sys
from pathlib import Path

import pyarrow.compute as pc

from crossfuse.jobs.demos.clicks import write_day
from crossfuse.jobs.demos.orders import order_rows

if __name__ == "__main__":
    rows = order_rows()
    days = rows["time"].cast("date32")
    for day in days.unique():
        write_day(Path(sys.argv[1]), day.as_py(), rows.filter(pc.equal(days, day)))
