import json
import subprocess

import pytest
from servers import start

from crossfuse.pipeline.tracking.nights import EXIT_STATUSES


class Scheduler:
    """Starts each night as a new process with its own Ray, as cron would."""

    def __init__(self, config):
        self.config = config

    def start(self, day, *arguments, program=("crossfuse",)):
        # In float32, so that a close verdict falls the same way on every processor.
        command = [*program, "nightly", self.config, "train.precision=float32", "--date", day]
        command += [*arguments, "--json"]
        return start(command, stdout=subprocess.PIPE)

    def finish(self, process):
        result = json.loads(process.communicate(timeout=900)[0])
        assert process.returncode == EXIT_STATUSES[result["status"]]
        print(result["date"], result["status"], result["reason"])
        return result

    def run(self, day, *arguments):
        return self.finish(self.start(day, *arguments))


@pytest.fixture
def scheduler(tmp_path):
    return Scheduler(tmp_path / "config.yaml")
