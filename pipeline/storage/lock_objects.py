"""One object in a bucket, written only if it is as last read. pyarrow has no such writes."""

from datetime import datetime
from email.utils import parsedate_to_datetime
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol
from urllib.parse import quote

from crossfuse.pipeline.errors import InputError, OutageError
from crossfuse.pipeline.storage.locations import store_errors
from crossfuse.pipeline.storage.stores import azure_account, gcs_emulator, s3_settings

# A 409 means that another conditional write was under way.
_LOST_RACE = (404, 409, 412)
REQUEST_SECONDS = 30


class Version(NamedTuple):
    """`age` is in seconds, by the store's own clock."""

    contents: bytes
    age: float
    tag: str


class LockObject(Protocol):
    def read(self) -> Version | None: ...

    def write(self, contents: bytes, tag: str | None) -> None:
        """Does nothing unless the object has that tag or, with None, is missing."""


def lock_object(location: str) -> LockObject:
    scheme, _, path = location.partition("://")
    bucket, _, key = path.partition("/")
    kind: Any = {"s3": _InS3, "gs": _InGoogleStorage, "abfs": _InAzure}[scheme]
    found: LockObject = kind(location, bucket, key)
    return found


def _check(location: str, status: int | None, cause: object, lacks_bucket: bool = False) -> None:
    """Raises for a failed request, unless it only lost a race. Without an answer, no `status`."""
    if status is None or status >= 500 or status in (408, 429):
        raise OutageError(f"The lock {location} can't be reached ({cause}).") from None
    if status not in _LOST_RACE or lacks_bucket:
        raise InputError(f"The lock {location} was refused ({cause}).") from None


def _age(headers: Any) -> float:
    now, written = (parsedate_to_datetime(headers[name]) for name in ("date", "last-modified"))
    return (now - written).total_seconds()


class _InS3:
    def __init__(self, location: str, bucket: str, key: str) -> None:
        import boto3

        with store_errors(location):
            region, endpoint = s3_settings(bucket)
        self._client = boto3.client("s3", region_name=region, endpoint_url=endpoint)
        self._location, self._place = location, {"Bucket": bucket, "Key": key}

    def read(self) -> Version | None:
        if (answer := self._request("get_object")) is None:
            return None
        age = _age(answer["ResponseMetadata"]["HTTPHeaders"])
        return Version(answer["Body"].read(), age, answer["ETag"])

    def write(self, contents: bytes, tag: str | None) -> None:
        condition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
        self._request("put_object", Body=contents, **condition)

    def _request(self, operation: str, **arguments: Any) -> Any:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            return getattr(self._client, operation)(**self._place, **arguments)
        except ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            _check(self._location, status, error, error.response["Error"]["Code"] == "NoSuchBucket")
        except BotoCoreError as error:
            _check(self._location, None, error)


class _InGoogleStorage:
    def __init__(self, location: str, bucket: str, key: str) -> None:
        import google.auth
        import requests
        from google.auth.transport.requests import AuthorizedSession

        self._location, self._bucket, self._key = location, bucket, key
        self._host, self._session = gcs_emulator(), requests.Session()
        if self._host is None:
            self._host, scope = "https://storage.googleapis.com", "devstorage.read_write"
            try:
                credentials, _ = google.auth.default([f"https://www.googleapis.com/auth/{scope}"])
            except google.auth.exceptions.GoogleAuthError as error:
                raise InputError(f"The lock {location} needs credentials: {error}") from None
            self._session = AuthorizedSession(credentials)

    def read(self) -> Version | None:
        path = f"storage/v1/b/{self._bucket}/o/{quote(self._key, '')}"
        while answer := self._request("GET", path, {}):
            described = answer.json()
            wanted = {"alt": "media", "ifGenerationMatch": described["generation"]}
            # It may have been written again between the two requests.
            if contents := self._request("GET", path, wanted):
                now = parsedate_to_datetime(answer.headers["date"])
                age = now - datetime.fromisoformat(described["updated"])
                return Version(contents.content, age.total_seconds(), described["generation"])
        return None

    def write(self, contents: bytes, tag: str | None) -> None:
        wanted = {"uploadType": "media", "name": self._key, "ifGenerationMatch": tag or "0"}
        self._request("POST", f"upload/storage/v1/b/{self._bucket}/o", wanted, contents)

    def _request(self, method: str, path: str, query: dict[str, str], body: Any = None) -> Any:
        from google.auth.exceptions import GoogleAuthError

        try:
            answer = self._session.request(
                method, f"{self._host}/{path}", params=query, data=body, timeout=REQUEST_SECONDS
            )
        except (OSError, GoogleAuthError) as error:
            return _check(self._location, None, error)
        if answer.ok:
            return answer
        lacks_bucket = (method, answer.status_code) == ("POST", 404)
        return _check(self._location, answer.status_code, answer.text[:200], lacks_bucket)


class _InAzure:
    def __init__(self, location: str, bucket: str, key: str) -> None:
        if not (find_spec("azure") and find_spec("azure.storage") and find_spec("azure.identity")):
            raise InputError(f"The lock {location} needs: pip install 'crossfuse[azure]'")
        from azure.identity import DefaultAzureCredential
        from azure.storage.blob import BlobClient

        account = azure_account(bucket)
        credential: Any = account.key and {"account_name": account.name, "account_key": account.key}
        credential = credential or account.sas_token or DefaultAzureCredential()
        self._location = location
        self._blob = BlobClient(
            account.endpoint, bucket.partition("@")[0], key, credential=credential, retry_total=2
        )

    def read(self) -> Version | None:
        answers: list[Any] = []
        if found := self._request(self._blob.download_blob, raw_response_hook=answers.append):
            age = _age(answers[-1].http_response.headers)
            return Version(found.readall(), age, found.properties.etag)
        return None

    def write(self, contents: bytes, tag: str | None) -> None:
        from azure.core import MatchConditions

        condition = {"etag": tag, "match_condition": MatchConditions.IfNotModified} if tag else {}
        self._request(self._blob.upload_blob, data=contents, overwrite=bool(tag), **condition)

    def _request(self, operation: Any, **arguments: Any) -> Any:
        from azure.core.exceptions import AzureError

        try:
            return operation(**arguments)
        except AzureError as error:
            lacks_bucket = getattr(error, "error_code", None) == "ContainerNotFound"
            cause = str(error).splitlines()[0]
            _check(self._location, getattr(error, "status_code", None), cause, lacks_bucket)
