"""An MLflow server with logins, and a user who may edit a model but not manage it."""

import pytest
from samples import click_config
from servers import free_port, serving

import crossfuse
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.nightly.retention import prune
from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.tracking import artifacts
from crossfuse.pipeline.tracking.aliases import Registry
from crossfuse.pipeline.tracking.store import experiment_id

PASSWORD = "a-test-password"


@pytest.fixture(scope="module")
def log_in(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("logins"), f"http://127.0.0.1:{(port := free_port())}"
    command = ["mlflow", "server", "--app-name", "basic-auth", "--port", port, "--workers", 1]
    variables = {"MLFLOW_FLASK_SERVER_SECRET_KEY": "key", "MLFLOW_AUTH_ADMIN_PASSWORD": PASSWORD}
    variables |= {"MLFLOW_TRACKING_PASSWORD": PASSWORD, "MLFLOW_TRACKING_USERNAME": "admin"}
    variables |= {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "CROSSFUSE_HOME": str(folder)}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, value in variables.items():
            patch.setenv(name, value)
        with serving([*command, "--backend-store-uri", "sqlite:///mlflow.db"], f"{address}/health"):
            from mlflow.server.auth.client import AuthServiceClient

            patch.setenv("MLFLOW_TRACKING_URI", address)
            users = AuthServiceClient(address)

            def with_a_model(name, on_model, on_experiment):
                """Registers three versions, of which 2 is the champion, and logs a user in."""
                patch.setenv("MLFLOW_TRACKING_USERNAME", "admin")
                client = (registry := Registry(name)).client
                experiment = experiment_id(client, name)
                client.create_registered_model(name)
                for _ in range(3):
                    run = client.create_run(experiment).info
                    artifacts.put(client, run, "model/weights", b"1")
                    source = f"{run.artifact_uri}/model"
                    client.create_model_version(name, source, run.run_id, {"days": "2026-01-01"})
                registry.promote_by_hand("1", "")
                registry.promote_by_hand("2", "")
                users.create_user(name, PASSWORD)
                users.grant_user_permission(name, "registered_model", name, on_model)
                users.grant_user_permission(name, "experiment", experiment, on_experiment)
                patch.setenv("MLFLOW_TRACKING_USERNAME", name)
                return Registry(name)

            yield with_a_model


def test_a_rollback_is_whole_without_manage(log_in):
    log_in("rolled", "EDIT", "EDIT")
    aliases = crossfuse.rollback("rolled")
    assert (aliases.champion, aliases.previous) == ("models:/rolled/1", None)
    with pytest.raises(InputError, match="no champion before version 1"):
        crossfuse.rollback("rolled")


@pytest.mark.parametrize("rights", [("EDIT", "MANAGE"), ("MANAGE", "EDIT"), ("MANAGE", "MANAGE")])
def test_retention_deletes_a_version_with_its_files_or_not_at_all(log_in, rights, tmp_path, caplog):
    registry = log_in("-".join(rights), *rights)
    registry.promote_by_hand("3", "")
    oldest = registry.version("1").run_id
    prune(registry, Folder(str(tmp_path)), keep_versions=1)
    is_kept = "EDIT" in rights
    assert len(registry.versions()) == 2 + is_kept
    assert bool(registry.client.list_artifacts(oldest, "model")) == is_kept
    assert ("MANAGE permission" in caplog.text) == is_kept


def test_a_user_who_may_not_register_is_refused_before_training(log_in, tmp_path):
    log_in("locked", "READ", "EDIT")
    with pytest.raises(InputError, match=r"could not be registered as locked.*Permission denied"):
        crossfuse.train(click_config(tmp_path), ["name=locked"])
