"""Each private call into Ray still does what we count on. Run these before raising Ray's cap."""

import os
import socket
import subprocess
import sys

import pytest
import ray

import crossfuse
from crossfuse.pipeline.cluster import ray_private
from crossfuse.pipeline.cluster.session import ray_session
from crossfuse.pipeline.errors import OutageError


def test_a_private_ray_s_free_resources_address_and_priority():
    with ray_session(3):
        (before,) = ray_private.free_resources()
        assert before["CPU"] == max(ray_private.usable_cpus(), 3)
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        assert not (ray_private.draining_nodes() or ray_private.has_autoscaler())
        niceness = ray.remote(lambda: os.getpriority(os.PRIO_PROCESS, 0))
        assert ray.get(niceness.remote()) == os.getpriority(os.PRIO_PROCESS, 0)


def test_a_head_that_accepts_and_never_answers_is_an_outage(monkeypatch):
    monkeypatch.setattr(ray_private, "REQUEST_SECONDS", 0.2)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 64)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(OutageError):
        crossfuse.job_status("job", f"http://127.0.0.1:{silent.getsockname()[1]}")


def test_usable_cpus_are_some_of_the_machine_s():
    assert 1 <= ray_private.usable_cpus() <= os.cpu_count()


def test_loopback_only_holds_for_its_block(monkeypatch):
    from ray._private import ray_constants, services

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    with ray_private.loopback_only():
        assert services.get_node_ip_address() == "127.0.0.1"
    assert ray_constants.ENABLE_RAY_CLUSTER


def test_the_token_is_made_in_the_home_folder(tmp_path):
    script = f"from {ray_private.__name__} import *; create_auth_token()"
    variables = {k: v for k, v in os.environ.items() if not k.startswith("RAY_AUTH")}
    subprocess.run(
        [sys.executable, "-c", script], env=variables | {"HOME": str(tmp_path)}, check=True
    )
    assert (tmp_path / ".ray/auth_token").read_text()
