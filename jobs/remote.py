"""Where a submitted job starts, on the cluster: `python -m crossfuse.jobs.remote ARGUMENTS`."""

import io
from contextlib import redirect_stdout
from pathlib import Path

from crossfuse.jobs import cli
from crossfuse.pipeline.cluster.submitted_job import OUTPUT_PREFIX, decrypt_variables


def main() -> None:
    decrypt_variables(Path.cwd())
    output = io.StringIO()
    try:
        with redirect_stdout(output):
            cli.main()
    finally:
        for line in output.getvalue().splitlines():
            print(OUTPUT_PREFIX + line)


if __name__ == "__main__":
    main()
