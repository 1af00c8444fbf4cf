import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

INSTALLED = Path(sys.prefix, "triton")
pytestmark = pytest.mark.skipif(
    not (find_spec("triton") or INSTALLED.exists()), reason="`make test-long` installs Triton"
)


def check(name, folder, is_run=True):
    variables = os.environ | {"TRITON_CACHE_DIR": str(folder)}
    if not find_spec("triton"):
        variables["PYTHONPATH"] = os.pathsep.join(
            [str(INSTALLED), os.environ.get("PYTHONPATH", "")]
        )
    if is_run:
        variables["TRITON_INTERPRET"] = "1"
    script = Path(__file__).parents[1] / "triton_checks.py"
    done = subprocess.run([sys.executable, script, name], env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]


def test_the_kernels_equal_the_textbook_in_value_and_gradient_on_odd_shapes(tmp_path):
    check("values", tmp_path)


def test_a_cin_on_the_kernels_compiles_to_one_graph(tmp_path):
    check("one_graph", tmp_path)


def test_the_kernels_build_for_an_h100_and_use_its_tensor_cores(tmp_path):
    check("machine_code", tmp_path, is_run=False)
