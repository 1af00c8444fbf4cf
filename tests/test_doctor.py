from dataclasses import replace

import pytest

import crossfuse
from crossfuse.pipeline.stack import Stack

CPU = Stack("2.13.0+cpu", False, "1.8.0", "1.8.0", fbgemm_has_cuda=False, has_nvidia_driver=False)
GPU = Stack("2.11.0+cu130", True, "1.6.1", "1.6.0", fbgemm_has_cuda=True, has_nvidia_driver=True)


def test_this_environment_is_ready():
    diagnosis = crossfuse.doctor()
    assert diagnosis.problems == []
    assert all(diagnosis.versions.values())


def test_matched_stacks_have_no_problem():
    assert CPU.problems(use_gpu=False) == GPU.problems(use_gpu=True) == []


@pytest.mark.parametrize(
    ("stack", "fix"),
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
def test_a_mismatch_names_its_fix(stack, fix):
    (problem,) = stack.problems(use_gpu=stack.has_nvidia_driver)
    assert problem.endswith(fix)
