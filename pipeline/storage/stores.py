"""Connects to S3, Google Cloud Storage and Azure Blob Storage, from the environment."""

import os
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from urllib.parse import urlsplit

from pyarrow import fs

from crossfuse.pipeline.errors import InputError

# The pauses double from 50 ms, so a request outlasts an outage of about 50 seconds.
S3_RETRIES, RETRY_SECONDS = 11, 50


@dataclass(frozen=True)
class AzureAccount:
    """Without a key or a token, Azure's own chain of credentials is asked."""

    name: str
    endpoint: str
    key: str | None
    sas_token: str | None


def file_system(scheme: str, authority: str, waits_for_writes: bool = False) -> fs.FileSystem:
    """Unless it `waits_for_writes`, S3's queues whatever it is given faster than it can send."""
    if scheme == "gs":
        return _gcs(gcs_emulator())
    if scheme == "abfs":
        return _azure(azure_account(authority))
    return _s3(*s3_settings(authority), waits_for_writes)


def s3_settings(bucket: str) -> tuple[str, str | None]:
    """The bucket's region, and the endpoint."""
    given = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        return given or "us-east-1", endpoint
    return _own_region(bucket, given), None


@cache
def _own_region(bucket: str, given: str | None) -> str:
    """A node's `AWS_REGION` is where it runs, and Arrow doesn't follow a redirect from there."""
    try:
        return str(fs.resolve_s3_region(bucket))
    except OSError:
        # The global endpoint knows no bucket in China or GovCloud, and may be out of reach.
        if given is None:
            raise
        return given


def gcs_emulator() -> str | None:
    host = os.environ.get("STORAGE_EMULATOR_HOST")
    return f"http://{host}" if host and "://" not in host else host or None


def azure_account(authority: str) -> AzureAccount:
    """`authority` is a container, or CONTAINER@ACCOUNT.dfs.core.windows.net."""
    text = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "")
    given = {key: value for key, _, value in (part.partition("=") for part in text.split(";"))}
    known = given.get("AccountName") or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")
    name, _, domain = authority.partition("@")[2].partition(".")
    if not (name := name or known or ""):
        raise InputError(
            "An Azure location is abfs://CONTAINER@ACCOUNT.dfs.core.windows.net/PATH, unless "
            "AZURE_STORAGE_ACCOUNT_NAME or AZURE_STORAGE_CONNECTION_STRING names the account."
        )
    given = given if name == known else {}
    suffix = domain.partition(".")[2] or given.get("EndpointSuffix", "core.windows.net")
    return AzureAccount(
        name,
        given.get("BlobEndpoint", f"https://{name}.blob.{suffix}").rstrip("/"),
        given.get("AccountKey") or os.environ.get("AZURE_STORAGE_ACCOUNT_KEY"),
        given.get("SharedAccessSignature") or os.environ.get("AZURE_STORAGE_SAS_TOKEN"),
    )


def object_store_options(location: str) -> dict[str, str]:
    """The same settings, as the storage library inside `deltalake` names them."""
    scheme, authority = urlsplit(location)[:2]
    options: dict[str, str | None] = {}
    if scheme == "s3":
        region, endpoint = s3_settings(authority)
        options = {"aws_region": region, "aws_endpoint_url": endpoint}
    elif scheme == "gs" and (endpoint := gcs_emulator()):
        options = {"google_base_url": endpoint, "google_skip_signature": "true"}
    elif scheme == "abfs":
        account = azure_account(authority)
        options = {"account_name": account.name, "azure_endpoint": account.endpoint}
        options |= {"account_key": account.key, "sas_token": account.sas_token}
    if any(str(value).startswith("http://") for value in options.values()):
        options["allow_http"] = "true"
    return {name: value for name, value in options.items() if value}


@cache
def _s3(region: str, endpoint: str | None, waits: bool) -> fs.FileSystem:
    return fs.S3FileSystem(
        region=region,
        endpoint_override=endpoint,
        retry_strategy=fs.AwsDefaultS3RetryStrategy(S3_RETRIES),
        request_timeout=30,
        connect_timeout=5,
        allow_delayed_open=True,
        background_writes=not waits,
    )


@cache
def _gcs(emulator: str | None) -> fs.FileSystem:
    patience = timedelta(seconds=RETRY_SECONDS)
    if emulator is None:
        return fs.GcsFileSystem(retry_time_limit=patience)
    scheme, host = urlsplit(emulator)[:2]
    return fs.GcsFileSystem(
        anonymous=True, scheme=scheme, endpoint_override=host, retry_time_limit=patience
    )


@cache
def _azure(account: AzureAccount) -> fs.FileSystem:
    scheme, host = urlsplit(account.endpoint)[:2]
    # Arrow puts the account before a host that starts with a dot, and after any other.
    host = host.removeprefix(account.name) if host.startswith(f"{account.name}.") else host
    token = None if account.key or not account.sas_token else f"?{account.sas_token.lstrip('?')}"
    return fs.AzureFileSystem(
        account.name,
        account_key=account.key,
        sas_token=token,
        blob_storage_authority=host,
        blob_storage_scheme=scheme,
        dfs_storage_authority=host.replace(".blob.", ".dfs."),
        dfs_storage_scheme=scheme,
    )
