import pytest

from crossfuse.pipeline.cluster.watchdog import START_SECONDS, Watchdog
from crossfuse.pipeline.system.heartbeat import Heartbeat


def heard(beats=5, task=None, age=0.1):
    """The first worker is well, and the second is as described."""
    return {Heartbeat(0, "a", 10, 5, None): 0.1, Heartbeat(1, "b", 11, beats, task): age}


@pytest.fixture
def watchdog():
    watchdog = Watchdog(30, now=0)
    watchdog.has_started = True
    assert watchdog.stuck(heard(), now=1) is None
    return watchdog


def test_any_worker_s_progress_keeps_it_quiet(watchdog):
    assert [watchdog.stuck(heard(beats=5 + n), now=29 * n) for n in range(1, 5)] == [None] * 4


@pytest.mark.parametrize(
    ("second", "blame"),
    [
        ({"age": 25}, "worker 1 (process 11 on b) has stopped answering"),
        ({"task": "reading data"}, "worker 1 (process 11 on b) is stuck reading data"),
        ({}, "no step is finishing on worker 0 (process 10 on a), worker 1 (process 11 on b)"),
    ],
)
def test_the_stuck_worker_is_named_and_not_those_that_wait_for_it(watchdog, second, blame):
    assert watchdog.stuck(heard(**second), now=30) is None
    assert watchdog.stuck(heard(**second), now=31) == f"No progress for 30 s: {blame}"


def test_starting_may_take_longer_than_a_step():
    watchdog = Watchdog(30, now=0)
    assert watchdog.stuck({}, now=START_SECONDS - 1) is None
    assert "any worker" in watchdog.stuck({}, now=START_SECONDS)
