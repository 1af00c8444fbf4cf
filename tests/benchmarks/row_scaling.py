"""Time and peak memory of `convert` and `predict`, for 1M and for 10M rows.

python tests/benchmarks/row_scaling.py
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.csv as csv
import pyarrow.parquet as pq
from row_memory import write_file

sys.path.insert(0, str(Path(__file__).parents[1]))
from untrained import untrained

import crossfuse

# A process would otherwise start with the peak of the one that made the data.
MEASURED = """
import re, sys
from crossfuse.jobs.cli.app import main
try:
    main()
finally:
    print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


def measured(*arguments):
    """Seconds and megabytes."""
    began = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", MEASURED, *map(str, arguments)])
    return time.perf_counter() - began, int(printed.split()[-1]) / 1024


def main():
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for seed in range(10):
            write_file("rows.parquet", seed)
            options = csv.WriteOptions(include_header=seed == 0)
            with Path("10.csv").open("ab") as text:
                csv.write_csv(pq.read_table("rows.parquet"), text, options)
            if seed == 0:
                shutil.copy("10.csv", "1.csv")
        crossfuse.init("rows.parquet", "click", "config.yaml")
        model = untrained(Path(scratch, "config.yaml"))
        for command, arguments in {
            "convert": lambda n: [f"{n}.csv", f"{n}/"],
            "predict": lambda n: [model, f"{n}/", "-o", f"{n}.parquet", "--keep", "id0"],
        }.items():
            small, large = (measured(command, *arguments(millions)) for millions in (1, 10))
            print(
                f"{command}: {small[0]:.1f} s and {small[1]:.0f} MB, then {large[0]:.1f} s and "
                f"{large[1]:.0f} MB: {large[0] / small[0]:.1f} times as long, and "
                f"{large[1] / small[1] - 1:+.1%} memory",
                flush=True,
            )


if __name__ == "__main__":
    main()
