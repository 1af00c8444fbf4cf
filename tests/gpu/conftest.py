import pytest
from card import RESULTS, WORKERS, seconds_left

# The most important first, since the time may run out.
FILES = ["test_kernels", "test_job", "test_benchmark", "test_cards"]
LONGEST_TEST_SECONDS = 60
LOG = RESULTS / "tests.txt"


def pytest_collection_modifyitems(items):
    if not WORKERS:
        pytest.exit("Torch sees no GPU. Run `make test-gpu`, with TEST_DEVICE=cpu to rehearse.", 1)
    items.sort(key=lambda item: FILES.index(item.path.stem))
    RESULTS.mkdir(parents=True, exist_ok=True)
    LOG.write_text("")


def pytest_runtest_setup():
    if seconds_left() < LONGEST_TEST_SECONDS:
        pytest.skip("out of time: MINUTES=60 allows more")


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        with LOG.open("a") as log:
            print(f"{report.outcome} {report.nodeid} {report.duration:.0f} s", file=log)
            if not report.passed:
                print(report.longreprtext, file=log)
