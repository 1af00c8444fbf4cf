"""The Compose file, as Docker Compose reads it. That needs no Docker engine."""

import json
import os
import subprocess
from pathlib import Path

import pytest

FILE = Path(__file__).parents[2] / "infra/services/compose.yaml"
SECRETS = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key", "POSTGRES_PASSWORD": "p@ss/:"}


def compose_config(variables):
    command = ["docker-compose", "-f", FILE, "--env-file", os.devnull, "config", "--format", "json"]
    environment = {"PATH": os.environ["PATH"]} | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_it_is_valid_and_bound_to_localhost():
    read = compose_config(SECRETS)
    assert read.returncode == 0, read.stderr
    services = json.loads(read.stdout)["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 2
    assert services["mlflow"]["environment"]["PGPASSWORD"] == SECRETS["POSTGRES_PASSWORD"]


def test_mlflow_answers_to_the_names_that_it_is_given():
    from mlflow.server.security_utils import is_allowed_host_header

    read = compose_config(SECRETS | {"MLFLOW_HOSTS": "mlflow.example.org"})
    *_, option = json.loads(read.stdout)["services"]["mlflow"]["command"]
    allowed = option.removeprefix("--allowed-hosts=").split(",")
    hosts = "127.0.0.1:5000", "localhost:5000", "mlflow.example.org", "other.example.org"
    assert [is_allowed_host_header(allowed, host) for host in hosts] == [True, True, True, False]


@pytest.mark.parametrize("unset", SECRETS)
def test_no_secret_has_a_default(unset):
    read = compose_config({name: value for name, value in SECRETS.items() if name != unset})
    assert read.returncode != 0
    assert unset in read.stderr
