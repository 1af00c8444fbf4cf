import os

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
# It would draw on the literals of whichever of our modules are loaded, and so vary with the run.
providers._get_local_constants = lambda: providers._local_constants

# No test may reach the services of whoever runs it.
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "RAY_ADDRESS", "CROSSFUSE_WEBHOOK"):
    os.environ.pop(name, None)
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="")
# Otherwise importing FBGEMM starts CUDA in the fork server, and its children can't use a card.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# Only the GPU tests' own commands set this. The other tests count on CPU workers.
if "TEST_DEVICE" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSFUSE_HOME", str(tmp_path / "home"))
