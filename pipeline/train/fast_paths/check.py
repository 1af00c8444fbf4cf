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

from crossfuse.pipeline.system.heartbeat import ACTIVITY
from crossfuse.pipeline.train.events import PathVerdict
from crossfuse.pipeline.train.fast_paths.paths import Paths
from crossfuse.pipeline.train.training_setup import TrainingSetup

# A smaller gain is within the timing's noise.
LEAST_SPEEDUP = 1.02
PROBE_SECONDS = 600


class _ProbeError(Exception):
    """The probe's process has failed, or ended without an answer."""


def check(
    setup: TrainingSetup, device: torch.device, settled: Paths, wanted: list[str], workers: int = 1
) -> list[PathVerdict]:
    """Tries each `wanted` path on top of those taken. `setup` has one worker's batch size."""
    verdicts: dict[str, PathVerdict] = {}
    tried_with: dict[str, Paths] = {}
    # A step that waits for its host hides a faster kernel, and the reverse. So a path that was
    # no faster is tried again once others are taken. Compiling is too slow to do twice.
    repeatable = [path for path in wanted if path != "compile"]
    queue = repeatable * 2 + [path for path in wanted if path not in repeatable]
    with (
        tempfile.TemporaryDirectory(prefix="crossfuse-") as folder,
        ACTIVITY.task("checking fast paths"),
    ):
        probe, taken = _Probe(setup, device, Path(folder)), settled
        try:
            for path in queue:
                if path in verdicts and (
                    verdicts[path].outcome != "slower" or tried_with[path] == taken
                ):
                    continue
                probe.start(settled)
                verdicts[path], tried_with[path] = _judge(probe, taken, path, workers), taken
                taken |= {path} if verdicts[path].is_used else set()
        except _ProbeError as error:
            unchecked = (path for path in wanted if path not in verdicts)
            reason = f"the check can't run: {error}"
            verdicts |= {path: PathVerdict(path, "failed", reason) for path in unchecked}
        finally:
            probe.stop()
    return [verdicts[path] for path in wanted]


def _judge(probe: "_Probe", taken: Paths, path: str, workers: int) -> PathVerdict:
    try:
        difference, speedup = probe.ask(taken, path)
    except _ProbeError as error:
        return PathVerdict(path, "failed", str(error))
    if difference:
        return PathVerdict(path, "wrong", difference)
    if path == "overlap" and workers > 1:
        # The trial runs alone, so it has none of the collectives that this path hides.
        return PathVerdict(path, "used", "it agrees")
    return PathVerdict(
        path, "used" if speedup >= LEAST_SPEEDUP else "slower", f"{speedup:.2f}× as fast"
    )


class _Probe:
    """The process of probe.py. After a failure it is started anew, since CUDA's errors persist."""

    def __init__(self, setup: TrainingSetup, device: torch.device, folder: Path) -> None:
        self._task, self._log = folder / "task", folder / "log"
        self._task.write_bytes(pickle.dumps((setup, device, torch.get_num_threads())))
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, settled: Paths) -> None:
        """Starts the process unless it is running, and checks that the plain step works in it."""
        if self._process is not None:
            return
        command = [sys.executable, "-m", f"{__package__}.probe", str(self._task)]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=variables
            )
        self.ask(settled, None)

    def ask(self, taken: Paths, path: str | None) -> Any:
        process, deadline = self._process, time.monotonic() + PROBE_SECONDS
        assert process is not None and process.stdin is not None and process.stdout is not None
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps([sorted(taken), path]).encode() + b"\n")
        while not select.select([process.stdout], [], [], 1)[0] and process.poll() is None:
            if time.monotonic() > deadline:
                self.stop()
                raise _ProbeError(f"it took over {PROBE_SECONDS} s")
            ACTIVITY.beat()
        # A compiler that it started may hold the pipe open after its death.
        if select.select([process.stdout], [], [], 0)[0] and (line := process.stdout.readline()):
            answer = json.loads(line)
            if not isinstance(answer, str):
                return answer
            self.stop()
            raise _ProbeError(answer)
        status = process.wait()
        self.stop()
        if status < 0:
            raise _ProbeError(f"its process was killed by {signal.Signals(-status).name}")
        last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise _ProbeError(f"its process ended with status {status}: {last_line[:300]}")

    def stop(self) -> None:
        if self._process is not None:
            with self._process:
                self._process.kill()
        self._process = None
