"""`crossfuse job follow`, `status` and `stop`: a submitted job, through Ray's Jobs API."""

import logging
import os
import re
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from crossfuse.pipeline.cluster.submitted_job import ACCEPTED, OUTPUT_PREFIX
from crossfuse.pipeline.errors import InputError, OutageError, RunError
from crossfuse.pipeline.storage.credentials import redacted
from crossfuse.pipeline.tracking.nights import EXIT_STATUSES
from crossfuse.pipeline.tracking.store import RUN_ANNOUNCEMENT

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient

POLL_SECONDS = 1.0
# How long to go on following a job when its cluster stops answering.
PATIENCE_SECONDS = 300.0
SUBMITTED_ID = re.compile("crossfuse-[0-9a-f]{12}")

log = logging.getLogger(__name__)


class _UnknownJobError(InputError):
    """A head forgets its jobs when it is replaced."""


@dataclass(frozen=True)
class JobResult:
    """`status` is Ray's. `exit_status` is None until the job ends. `output` is what it printed."""

    job_id: str
    status: str
    exit_status: int | None
    mlflow_url: str | None
    output: str


def job_status(job_id: str, address: str | None = None) -> JobResult:
    """The job as it is now."""
    return _look(connect(address), job_id)[0]


def follow_job(job_id: str, address: str | None = None) -> JobResult:
    """Logs the job's lines, from its first, until it ends."""
    # Only `submit` makes such an id, so a head that lacks the job has lost it.
    return follow(connect(address), job_id, has_existed=bool(SUBMITTED_ID.fullmatch(job_id)))


def stop_job(job_id: str, address: str | None = None) -> JobResult:
    """Stops the job, and waits until it has. Its checkpoints are kept."""
    client = connect(address)
    with ray_errors():
        client.stop_job(job_id)
    while (result := _look(client, job_id)[0]).exit_status is None:
        time.sleep(POLL_SECONDS)
    return result


def connect(address: str | None) -> "JobSubmissionClient":
    address = address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")
    if not address or not address.startswith(("http://", "https://")):
        raise InputError("Give --address, the URL of Ray's dashboard, such as http://head:8265.")
    from crossfuse.pipeline.cluster.ray_private import JobsClient

    # It would announce each upload.
    logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.WARNING)
    with ray_errors():
        return JobsClient(address)


def follow(
    client: "JobSubmissionClient",
    job_id: str,
    until: Callable[[str], bool] = lambda line: False,
    has_existed: bool = False,
) -> JobResult:
    """Returns when the job ends, or after a line that meets `until`."""
    shown, heard_at = 0, time.monotonic()
    while True:
        try:
            result, lines = _look(client, job_id)
        except _UnknownJobError:
            if not has_existed:
                raise
            raise RunError(
                f"The cluster no longer knows the job {job_id}, so its head was lost. Submit a "
                "night again, or go on with a training by `train --resume`."
            ) from None
        except OutageError as error:
            if time.monotonic() - heard_at > PATIENCE_SECONDS:
                raise RunError(f"{error} The job {job_id} may still be running.") from None
        else:
            for line in lines[shown:]:
                log.info(line)
            if result.exit_status is not None or any(map(until, lines[shown:])):
                return result
            shown, heard_at, has_existed = max(shown, len(lines)), time.monotonic(), True
        time.sleep(POLL_SECONDS)


def _look(client: "JobSubmissionClient", job_id: str) -> tuple[JobResult, list[str]]:
    """The job's state, and the finished lines of its log."""
    with ray_errors():
        # In this order, so that a job that has ended comes with all of its lines.
        info = client.get_job_info(job_id)
        logs = "" if info.status == "PENDING" else client.get_job_logs(job_id)
    lines, output, link = [], [], None
    for line in logs.split("\n")[:-1]:
        if line.startswith(OUTPUT_PREFIX):
            output.append(line.removeprefix(OUTPUT_PREFIX))
            continue
        lines.append(line)
        if line.startswith(f"{RUN_ANNOUNCEMENT}http"):
            link = line.removeprefix(RUN_ANNOUNCEMENT)
    code = info.driver_exit_code
    if info.status == "FAILED" and code not in (1, 2, *EXIT_STATUSES.values()):
        cause = (info.message or "the job failed").partition(", last available logs")[0]
        folders = [line.removeprefix(ACCEPTED) for line in lines if line.startswith(ACCEPTED)]
        lines.append(f"Ray: {cause.splitlines()[0]}")
        # The driver died without a word, so it hasn't said this itself.
        if ".remote nightly " in info.entrypoint:
            lines.append("To go on, submit the same command again.")
        else:
            lines += [f"To go on, submit: train --resume {shlex.quote(f)}" for f in folders]
    statuses = {"SUCCEEDED": 0, "STOPPED": 130, "FAILED": code if code and code > 0 else 1}
    status = info.status.value
    return JobResult(job_id, status, statuses.get(status), link, "\n".join(output)), lines


@contextmanager
def ray_errors() -> Iterator[None]:
    from ray.exceptions import AuthenticationError

    try:
        yield
    except AuthenticationError:
        raise InputError(
            "The cluster refused the request: its token is missing or wrong. Set RAY_AUTH_TOKEN "
            "to it, or save it as ~/.ray/auth_token. If the cluster has authentication off, set "
            "RAY_AUTH_MODE=disabled here too."
        ) from None
    except OSError as error:
        raise OutageError(f"Ray's Jobs API doesn't answer: {redacted(str(error))}") from None
    except RuntimeError as error:
        kind = _UnknownJobError if "status code 404" in str(error) else OutageError
        raise kind(f"Ray's Jobs API answered: {error}") from None
