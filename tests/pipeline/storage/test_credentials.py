import os

import pytest

from crossfuse.pipeline.cluster.submitted_job import decrypt_variables, encrypt_variables
from crossfuse.pipeline.storage.credentials import S3_VARIABLES, for_workers, redacted

CLIENT = {"AWS_ACCESS_KEY_ID": "client-id", "AWS_SECRET_ACCESS_KEY": "client-secret"}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(
        os, "environ", {k: v for k, v in os.environ.items() if k not in S3_VARIABLES}
    )


def arrive(folder, standard, chosen):
    visible = encrypt_variables(folder, standard, chosen)
    shipped = repr([visible, *(path.read_bytes() for path in folder.iterdir())])
    assert not any(value in shipped for value in (standard | chosen).values())
    os.environ.update(visible)
    decrypt_variables(folder)
    return for_workers()


def test_the_client_s_variables_reach_the_workers(tmp_path):
    os.environ["AWS_REGION"] = "eu-west-1"
    chosen = {"NCCL_DEBUG": "VERSION"}
    assert arrive(tmp_path, CLIENT, chosen) == CLIENT | chosen | {"AWS_REGION": "eu-west-1"}


def test_a_cluster_s_own_store_gets_none_of_the_client_s_keys(tmp_path):
    os.environ["AWS_ENDPOINT_URL"] = "http://theirs"
    assert arrive(tmp_path, CLIENT, {}) == {"AWS_ENDPOINT_URL": "http://theirs"}


def test_secrets_are_cut_from_messages():
    os.environ.update(CLIENT)
    text = "client-id signed with client-secret for postgresql://me:p@ss@db:5432/mlflow"
    assert redacted(text) == "*** signed with *** for postgresql://db:5432/mlflow"
