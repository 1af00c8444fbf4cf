"""Where a submitted job starts, on the cluster: `python -m crossfuse.jobs.remote ARGUMENTS`.

Ray shows a job's environment to whoever lists the jobs, and keeps its files on every node. So the
secrets travel in a file, encrypted, and only the key to that file is in the environment.
"""

import io
import json
import os
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path

from cryptography.fernet import Fernet

from crossfuse.pipeline.credentials import FORWARDED, SERVICES, values_of

KEY_VARIABLE = "CROSSFUSE_JOB_KEY"
SEALED_FILE = "environment.sealed"
# Ray merges a job's two streams. This marks the lines of its standard output.
OUTPUT_PREFIX = "output| "


def seal(folder: Path, standard: Mapping[str, str], chosen: Mapping[str, str]) -> dict[str, str]:
    """Writes the variables into the job's folder, and gives the job's visible environment."""
    key = Fernet.generate_key()
    (folder / SEALED_FILE).write_bytes(Fernet(key).encrypt(json.dumps([standard, chosen]).encode()))
    return {KEY_VARIABLE: key.decode()}


def unseal(folder: Path) -> None:
    """A cluster's own settings for a service win, except over those that the user named."""
    sealed = (folder / SEALED_FILE).read_bytes()
    standard, chosen = json.loads(Fernet(os.environ.pop(KEY_VARIABLE)).decrypt(sealed))
    for group in SERVICES:
        # A region alone says nothing about which store or whose keys.
        if all("REGION" in name for name in values_of(group)):
            os.environ.update({name: standard[name] for name in group if name in standard})
    os.environ.update(chosen)
    os.environ[FORWARDED] = ",".join([*chosen, os.environ.get(FORWARDED, "")])


def main() -> None:
    from crossfuse.jobs import cli

    unseal(Path.cwd())
    output = io.StringIO()
    try:
        with redirect_stdout(output):
            cli.main()
    finally:
        for line in output.getvalue().splitlines():
            print(OUTPUT_PREFIX + line)


if __name__ == "__main__":
    main()
