"""Tries each fast path in a process that may crash without harm, and judges the results."""

import json
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from crossfuse.pipeline.train.events import Verdict
from crossfuse.pipeline.train.fast_paths.paths import Paths
from crossfuse.pipeline.train.job import Job
from crossfuse.pipeline.train.pulse import PULSE

# A smaller gain is within the timing's noise.
LEAST_SPEEDUP = 1.02
TRIAL_SECONDS = 600


class _TrialError(Exception):
    """The trial's process has ended without an answer."""


def check(
    job: Job, device: torch.device, settled: Paths, wanted: list[str], workers: int = 1
) -> list[Verdict]:
    """Each path is added to those taken so far. `job` has the batch size of one of `workers`."""
    verdicts: dict[str, Verdict] = {}
    tried_with: dict[str, Paths] = {}
    # A step that waits for its host hides a faster kernel, and the reverse. So a path that was
    # no faster is tried again once others are taken. Compiling is too slow to do twice.
    repeatable = [path for path in wanted if path != "compile"]
    queue = repeatable * 2 + [path for path in wanted if path not in repeatable]
    with (
        tempfile.TemporaryDirectory(prefix="crossfuse-") as folder,
        PULSE.chore("checking fast paths"),
    ):
        trials, taken = _Trials(job, device, Path(folder)), settled
        try:
            for path in queue:
                if path in verdicts and (
                    verdicts[path].outcome != "slower" or tried_with[path] == taken
                ):
                    continue
                trials.start(settled)
                verdicts[path], tried_with[path] = _judge(trials, taken, path, workers), taken
                taken |= {path} if verdicts[path].is_used else set()
        except _TrialError as error:
            unchecked = (path for path in wanted if path not in verdicts)
            verdicts |= {
                p: Verdict(p, "failed", f"the check can't run: {error}") for p in unchecked
            }
        finally:
            trials.stop()
    return [verdicts[path] for path in wanted]


def _judge(trials: "_Trials", taken: Paths, path: str, workers: int) -> Verdict:
    try:
        difference, speedup = trials.ask(taken, path)
    except _TrialError as error:
        return Verdict(path, "failed", str(error))
    if difference:
        return Verdict(path, "wrong", difference)
    if path == "overlap" and workers > 1:
        # The trial runs alone, so it has none of the collectives that this path hides.
        return Verdict(path, "used", "it agrees")
    return Verdict(
        path, "used" if speedup >= LEAST_SPEEDUP else "slower", f"{speedup:.2f}× as fast"
    )


class _Trials:
    """The process of trial.py. After a failure it is started anew, since CUDA's errors persist."""

    def __init__(self, job: Job, device: torch.device, folder: Path) -> None:
        self._task, self._log = folder / "task", folder / "log"
        self._task.write_bytes(pickle.dumps((job, device, torch.get_num_threads())))
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, settled: Paths) -> None:
        """Unless it is running. It first shows that the step works with no path under trial."""
        if self._process is not None:
            return
        command = [sys.executable, "-m", f"{__package__}.trial", str(self._task)]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=variables
            )
        self.ask(settled, None)

    def ask(self, taken: Paths, path: str | None) -> Any:
        process, deadline = self._process, time.monotonic() + TRIAL_SECONDS
        assert process is not None and process.stdin is not None and process.stdout is not None
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps([sorted(taken), path]).encode() + b"\n")
        while not select.select([process.stdout], [], [], 1)[0] and process.poll() is None:
            if time.monotonic() > deadline:
                self.stop()
                raise _TrialError(f"it took over {TRIAL_SECONDS} s")
            PULSE.beat()
        # A compiler that it started may hold the pipe open after its death.
        if select.select([process.stdout], [], [], 0)[0] and (line := process.stdout.readline()):
            answer = json.loads(line)
            if not isinstance(answer, str):
                return answer
            self.stop()
            raise _TrialError(answer)
        status = process.wait()
        self.stop()
        if status < 0:
            raise _TrialError(f"its process was killed by {signal.Signals(-status).name}")
        last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise _TrialError(f"its process ended with status {status}: {last_line[:300]}")

    def stop(self) -> None:
        if self._process is not None:
            with self._process:
                self._process.kill()
        self._process = None
