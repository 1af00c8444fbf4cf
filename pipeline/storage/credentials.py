"""The environment variables that point at services, and keeping their secrets out of text."""

import os
import re
from collections.abc import Iterable

# A group goes together: half of one side's settings and half of another's would match nothing.
S3_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
)
# A key file is a path on the client. A cluster's nodes need their own, or a service account.
GOOGLE_VARIABLES = ("STORAGE_EMULATOR_HOST", "GOOGLE_CLOUD_PROJECT")
AZURE_VARIABLES = (
    "AZURE_STORAGE_CONNECTION_STRING",
    "AZURE_STORAGE_ACCOUNT_NAME",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_SAS_TOKEN",
)
# With any of these, MLflow reaches its bucket otherwise than we reach the data's.
MLFLOW_S3_VARIABLES = (
    "MLFLOW_S3_ENDPOINT_URL",
    "MLFLOW_S3_UPLOAD_EXTRA_ARGS",
    "MLFLOW_S3_IGNORE_TLS",
    "MLFLOW_S3_EXPECTED_BUCKET_OWNER",
    "MLFLOW_BOTO_CLIENT_ADDRESSING_STYLE",
)
MLFLOW_FILE_VARIABLES = ("MLFLOW_TRACKING_SERVER_CERT_PATH", "MLFLOW_TRACKING_CLIENT_CERT_PATH")
EXPERIMENTS_VARIABLE = "CROSSFUSE_EXPERIMENTS"
MLFLOW_VARIABLES = (
    "MLFLOW_TRACKING_URI",
    "MLFLOW_REGISTRY_URI",
    "MLFLOW_WORKSPACE",
    "MLFLOW_TRACKING_USERNAME",
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
    "MLFLOW_TRACKING_AUTH",
    "MLFLOW_TRACKING_AWS_SIGV4",
    "MLFLOW_TRACKING_INSECURE_TLS",
    *MLFLOW_S3_VARIABLES,
    "DATABRICKS_HOST",
    "DATABRICKS_TOKEN",
    "DATABRICKS_CLIENT_ID",
    "DATABRICKS_CLIENT_SECRET",
    EXPERIMENTS_VARIABLE,
)
WEBHOOK_VARIABLE = "CROSSFUSE_WEBHOOK"
SERVICES = (S3_VARIABLES, GOOGLE_VARIABLES, AZURE_VARIABLES, MLFLOW_VARIABLES, (WEBHOOK_VARIABLE,))
# Lists further variables, by name and with commas between, that the driver hands to its workers.
FORWARDED = "CROSSFUSE_FORWARD"
_SECRET_NAME = re.compile("SECRET|PASSWORD|TOKEN$|KEY_ID|ACCOUNT_KEY|CONNECTION_STRING|WEBHOOK")
# Hiding a shorter value would garble ordinary words.
_SHORTEST_SECRET = 6


def values_of(names: Iterable[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def for_workers() -> dict[str, str]:
    stores = *S3_VARIABLES, *GOOGLE_VARIABLES, *AZURE_VARIABLES
    return values_of([*stores, *os.environ.get(FORWARDED, "").split(",")])


def redacted(text: str) -> str:
    """Hides secrets and URL passwords. Libraries quote those in errors, which end up in logs."""
    for value in values_of(filter(_SECRET_NAME.search, os.environ)).values():
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    return re.sub(r"(?<=://)[^/\s]*:[^/\s]*@", "", text)
