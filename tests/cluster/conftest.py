import shutil
import tempfile
from pathlib import Path

import pytest
from testbed import running_testbed
from workload import Workload


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=4, help="How many the fault drill makes.")


@pytest.fixture(scope="session")
def testbed(request):
    folder = Path(tempfile.mkdtemp(prefix="cf", dir="/tmp"))
    with running_testbed(folder) as running:
        yield running
    if request.session.testsfailed:
        print(f"The servers' logs are in {folder}")
    else:
        shutil.rmtree(folder)


@pytest.fixture(scope="session")
def workload(testbed):
    return Workload(testbed)


@pytest.fixture(scope="session")
def undisturbed(workload):
    job = workload.submit("name=undisturbed")
    assert job.wait() == 0, job.log
    return job
