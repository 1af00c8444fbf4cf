"""`crossfuse submit`"""

import logging
import os
import re
import shlex
import tempfile
import uuid
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import yaml

import crossfuse
from crossfuse.jobs.arguments import split_overrides
from crossfuse.jobs.job import JobResult, connect, follow, ray_errors, stop_job
from crossfuse.pipeline.cluster.submitted_job import ACCEPTED, encrypt_variables
from crossfuse.pipeline.errors import InputError, did_you_mean
from crossfuse.pipeline.storage.credentials import MLFLOW_FILE_VARIABLES, SERVICES, values_of

COMMANDS = ("train", "nightly", "compare", "tune", "plan", "evaluate", "predict", "doctor")
_FLAGS = (
    "--json",
    "--no-data",
    "--full",
    "--exit-zero",
    "--profile",
    "--restart",
    "--debug",
    "--help",
)
# Ray would otherwise kill a stopped job after 3 seconds, before it has marked its run.
STOP_SECONDS = 60

log = logging.getLogger(__name__)


def submit(
    arguments: Sequence[str],
    address: str | None = None,
    *,
    detach: bool = False,
    env: Sequence[str] = (),
    credentials: bool = True,
    stop_on_interrupt: bool = False,
) -> JobResult:
    """Runs a crossfuse command on a Ray cluster, with this package and the command's config.

    It waits for the job's end or, with `detach`, until the cluster has accepted its input.
    The job gets the variables named in `env` and, with `credentials`, those of its services.
    After Ctrl-C the job goes on, unless `stop_on_interrupt`.
    """
    if not arguments or arguments[0] not in COMMANDS:
        hint = did_you_mean(arguments[0], COMMANDS) if arguments else ""
        raise InputError(f"After `--`, give a command: {', '.join(COMMANDS)}.{hint}")
    for name in env:
        if name not in os.environ:
            problem = "takes a name, not a value" if "=" in name else "is unset"
            raise InputError(f"--env {name.partition('=')[0]} {problem}.")
    standard = values_of(chain(*SERVICES) if credentials else [])
    chosen = {name: os.environ[name] for name in env}

    if "AWS_SESSION_TOKEN" in standard:
        log.warning(
            "Your AWS keys are temporary, and a job that uses them stops when they expire. If the "
            "cluster has a role of its own, add --no-credentials."
        )

    for name in sorted(values_of(MLFLOW_FILE_VARIABLES).keys() - chosen.keys()):
        log.warning(f"{name} names a file here, so it isn't sent. The nodes need their own.")

    job_id = f"crossfuse-{uuid.uuid4().hex[:12]}"
    with tempfile.TemporaryDirectory() as folder:
        command, code = _with_config_in(Path(folder), list(arguments))
        client = connect(address)
        variables = encrypt_variables(Path(folder), standard, chosen)
        with ray_errors():
            client.submit_job(
                submission_id=job_id,
                entrypoint=shlex.join(["exec", "python", "-m", "crossfuse.jobs.remote", *command]),
                runtime_env={
                    "working_dir": folder,
                    "py_modules": code,
                    "env_vars": variables | {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)},
                },
            )
    sent = f", with {', '.join(standard | chosen)}" if standard or chosen else ""
    log.info(f"Submitted job {job_id}{sent}")
    try:
        accepted = ACCEPTED if command[0] == "train" else ""
        return follow(client, job_id, lambda line: detach and line.startswith(accepted), True)
    except KeyboardInterrupt:
        if stop_on_interrupt:
            log.info(f"Stopping the job {job_id}")
            stop_job(job_id, address)
            raise
        log.info(f"The job goes on. See it with `crossfuse job follow {job_id}`, or `job stop` it.")
        raise


def _with_config_in(folder: Path, arguments: list[str]) -> tuple[list[str], list[str]]:
    """Checks the config here, and ships it with its overrides applied and its paths absolute.

    Gives the command to run there, and the code that it needs.
    """
    command, *rest = arguments
    options: list[str] = []
    positional: list[str] = []
    for before, word in zip(arguments, rest, strict=False):
        is_value = before.startswith("-") and "=" not in before and before not in _FLAGS
        (options if word.startswith("-") or is_value else positional).append(word)
    config, overrides = split_overrides(positional)
    if command in ("evaluate", "predict", "doctor") or config is None:
        return arguments, [str(Path(crossfuse.__file__).parent)]
    from crossfuse.models.catalog import code_to_ship
    from crossfuse.pipeline.config.defaults import FIRST_NIGHTS
    from crossfuse.pipeline.config.file import load_config, overridden_tree

    is_study = command in ("compare", "tune")
    settings = load_config(config, overrides, drops_foreign_keys=command == "compare")
    # What the user left out must stay so: its default follows the model, the workers or a champion.
    as_written, tree = overridden_tree(config, overrides), settings.resolved()
    tree |= {key: as_written.get(key) for key in ("defaults", "features", "model", "train")}
    for column, feature in (settings.features or {}).items():
        if feature.pretrained:
            tree["features"][column] = tree["features"][column] | {"pretrained": feature.pretrained}
    for section, keys in {"data": ("lanes", "shuffle_rows"), **FIRST_NIGHTS}.items():
        for key in set(keys) - set(as_written.get(section) or ()):
            del tree[section][key]
    (folder / "config.yaml").write_text(yaml.safe_dump(tree, sort_keys=False))
    held = [word for word in overrides if is_study and word.startswith(("model.", "train."))]
    listed = re.findall(r"--models[ =](\S+)", " ".join(options))
    models = [settings.model.type, *",".join(listed).split(",")]
    return [command, "config.yaml", *held, *options], code_to_ship(models)
