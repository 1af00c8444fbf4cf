"""Times contenders in turns, so that a change in the machine's speed falls on them all."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import crossfuse
from crossfuse.pipeline.bench.setting import Setting
from crossfuse.pipeline.errors import RunError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Contender:
    """`function`, in `module` of this package, builds its work from a setting and `arguments`.

    It takes the fast paths of our `model`, if it names one.
    """

    name: str
    module: str
    function: str
    arguments: tuple[Any, ...] = ()
    python: str = sys.executable
    model: str | None = None


@dataclass(frozen=True)
class Laps:
    rates: list[float]
    peak_bytes: int
    operations_per_row: float


def time_in_turns(contenders: Sequence[Contender], setting: Setting, repeats: int) -> list[Laps]:
    """Each contender's laps. Each has a process of its own, and so its own peak memory."""
    with ExitStack() as stack:
        running, operations = [], []
        for contender in contenders:
            log.info(f"  warming up {contender.name}")
            running.append(stack.enter_context(_started(contender, setting)))
            operations.append(running[-1].answer())
        rounds = [[process.lap() for process in running] for _ in range(repeats)]
    return [
        Laps([rate for rate, _ in laps], laps[-1][1], count)
        for laps, count in zip(zip(*rounds, strict=True), operations, strict=True)
    ]


@dataclass(frozen=True)
class _Running:
    name: str
    process: "subprocess.Popen[bytes]"
    log: Path

    def lap(self) -> Any:
        assert self.process.stdin is not None
        self.process.stdin.write(b"\n")
        return self.answer()

    def answer(self) -> Any:
        assert self.process.stdout is not None
        if line := self.process.stdout.readline():
            return json.loads(line)
        status, lines = self.process.wait(), self.log.read_text(errors="replace").splitlines()
        cause = "It was killed, perhaps for memory." if status < 0 else "\n".join(lines[-6:])
        raise RunError(f"{self.name} failed:\n{cause}")


@contextmanager
def _started(contender: Contender, setting: Setting) -> Iterator[_Running]:
    folder = Path(setting.folder)
    # A peer's environment must find our package, and nothing else that is installed beside it.
    if not (link := folder / "crossfuse").exists():
        link.symlink_to(crossfuse.__path__[0])
    task = [contender.module, contender.function, contender.arguments, asdict(setting)]
    command = [contender.python, "-m", "crossfuse.pipeline.bench.contender", json.dumps(task)]
    # The job must not reach the user's MLflow or cluster.
    services = ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "RAY_ADDRESS")
    variables = {name: value for name, value in os.environ.items() if name not in services}
    paths = [str(folder), *(sys.path if contender.python == sys.executable else [])]
    variables |= {"CROSSFUSE_HOME": str(folder / "home"), "PYTHONPATH": os.pathsep.join(paths)}
    path, pipe = folder / f"{contender.name}.log", subprocess.PIPE
    with (
        path.open("wb") as output,
        subprocess.Popen(
            command, 0, stdin=pipe, stdout=pipe, stderr=output, cwd=folder, env=variables
        ) as process,
    ):
        yield _Running(contender.name, process, path)
