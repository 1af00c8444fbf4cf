"""What `submit` and its job on the cluster agree on: the secrets' file, and marks in the log.

Ray shows a job's environment to whoever lists the jobs, and keeps its files on every node. So the
secrets travel in a file, encrypted, and only the key to that file is in the environment.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from cryptography.fernet import Fernet

from crossfuse.pipeline.storage.credentials import (
    FORWARDED,
    MLFLOW_S3_VARIABLES,
    SERVICES,
    values_of,
)

KEY_VARIABLE = "CROSSFUSE_JOB_KEY"
SECRETS_FILE = "environment.encrypted"
# Ray merges a job's two streams. This marks the lines of its standard output.
OUTPUT_PREFIX = "output| "
# `train` logs this once every node is found to see its paths. `submit --detach` waits for it.
ACCEPTED = "Checkpoints: "


def encrypt_variables(
    folder: Path, standard: Mapping[str, str], chosen: Mapping[str, str]
) -> dict[str, str]:
    """Writes the variables into the job's folder, and gives the job's visible environment."""
    key = Fernet.generate_key()
    secrets = json.dumps([standard, chosen]).encode()
    (folder / SECRETS_FILE).write_bytes(Fernet(key).encrypt(secrets))
    return {KEY_VARIABLE: key.decode()}


def decrypt_variables(folder: Path) -> None:
    """Sets the job's variables. The cluster's own win, unless the user named one with --env."""
    encrypted = (folder / SECRETS_FILE).read_bytes()
    standard, chosen = json.loads(Fernet(os.environ.pop(KEY_VARIABLE)).decrypt(encrypted))
    for group in SERVICES:
        # A region or a way to upload says nothing about which service or whose keys.
        if all("REGION" in name or name in MLFLOW_S3_VARIABLES for name in values_of(group)):
            os.environ.update({name: standard[name] for name in group if name in standard})
    os.environ.update(chosen)
    os.environ[FORWARDED] = ",".join([*chosen, os.environ.get(FORWARDED, "")])
