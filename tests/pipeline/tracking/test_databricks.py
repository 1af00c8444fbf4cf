"""What is sent to Databricks, by the rules in its docs. No workspace is reached."""

import pytest

from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.tracking import store


@pytest.fixture(autouse=True)
def databricks(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks://ads")


def test_the_registry_is_unity_catalog_unless_another_is_named(monkeypatch):
    assert store.registry_uri() == "databricks-uc://ads"
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "databricks")
    assert not store.is_unity_catalog()
    assert store.registry_tags({"model.type": "dcn"}) == {"model.type": "dcn"}


def test_tags_and_names_meet_unity_catalog_s_rules():
    assert store.registry_tags({"model.type": "x" * 2000}) == {"model_type": "x" * 255}
    with pytest.raises(InputError, match=r"CATALOG\.SCHEMA\.MODEL"):
        store.create_model(None, "clicks")
