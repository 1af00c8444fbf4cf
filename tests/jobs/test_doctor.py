from dataclasses import replace

import pytest

import crossfuse
from crossfuse.jobs import doctor
from crossfuse.pipeline.system.cuda_kernels import Target
from crossfuse.pipeline.system.versions import Versions

CPU = Versions(
    "2.13.0+cpu", False, "1.8.0", "1.8.0", fbgemm_has_cuda=False, has_nvidia_driver=False
)
GPU = Versions("2.11.0+cu130", True, "1.6.1", "1.6.0", fbgemm_has_cuda=True, has_nvidia_driver=True)


def test_this_environment_is_ready_even_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    diagnosis = crossfuse.doctor()
    assert diagnosis.problems == []
    assert "Without a C compiler, training lacks the fused CIN" in diagnosis.notes[0]
    assert all(diagnosis.versions.values())


def test_matched_stacks_have_no_problem():
    assert CPU.problems(use_gpu=False) == GPU.problems(use_gpu=True) == []


@pytest.mark.parametrize(
    ("installed", "fix"),
    [
        (replace(CPU, torch="2.9.1"), "pip install 'torch==2.13.*'"),
        (replace(CPU, torchrec="1.9.0"), "'torchrec==1.8.*'"),
        (replace(CPU, torchrec=None), "'torchrec==1.8.*'"),
        (replace(CPU, fbgemm="1.7.0"), "'fbgemm-gpu-cpu==1.8.*'"),
        (replace(CPU, fbgemm_has_cuda=True), "'fbgemm-gpu-cpu==1.8.*'"),
        (replace(GPU, has_nvidia_driver=False), "'fbgemm-gpu-cpu==1.6.*'"),
        (replace(GPU, fbgemm_has_cuda=False), "'fbgemm-gpu==1.6.*'"),
    ],
)
def test_a_mismatch_names_its_fix(installed, fix):
    (problem,) = installed.problems(use_gpu=installed.has_nvidia_driver)
    assert problem.endswith(fix)


@pytest.mark.parametrize(
    ("capability", "runs"),
    [(75, False), (80, True), (89, True), (90, True), (103, False), (120, False)],
)
def test_a_card_without_kernels_is_named(capability, runs):
    targets = frozenset([Target(80), Target(90, is_exact=True), Target(100, is_exact=True)])
    installed = replace(GPU, cards=(("X1", capability),) * 2, fbgemm_targets=targets)
    expected = (
        f"FBGEMM has no kernels for the X1 (sm_{capability}), only for sm_80, sm_90a, sm_100a"
    )
    assert [p.partition(".")[0] for p in installed.problems(use_gpu=True)] == [expected] * (
        not runs
    )
    assert installed.problems(use_gpu=False) == []


def test_a_head_node_keeps_the_workers_build(monkeypatch):
    monkeypatch.setattr(doctor, "installed_versions", lambda: replace(GPU, has_nvidia_driver=False))
    assert "keep it and set RAY_ADDRESS" in crossfuse.doctor().problems[0]
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    diagnosis = crossfuse.doctor()
    assert diagnosis.problems == [] and "cluster's workers" in diagnosis.notes[0]
