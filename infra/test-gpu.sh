#!/bin/sh
# Runs tests/gpu, and writes to $RESULTS as it goes. docs/performance.md lists the variables.
set -eu
cd "$(dirname "$0")/.."

# Without a package index there can be no .venv, so a Python that has TorchRec serves as it is.
has_torchrec='from importlib.util import find_spec; raise SystemExit(not find_spec("torchrec"))'
python=${PYTHON:-python3}
if [ -e .venv/installed ] || ! "$python" -c "$has_torchrec"; then
    infra/setup.sh
    python=.venv/bin/python
fi

export TEST_DEVICE="${TEST_DEVICE:-cuda}" RESULTS="${RESULTS:-gpu-results}"
export PYTHONPATH="$PWD/infra/pkg${PYTHONPATH:+:$PYTHONPATH}"
mkdir -p "$RESULTS"
"$python" -m crossfuse doctor > "$RESULTS/doctor.txt" || { cat "$RESULTS/doctor.txt"; exit 1; }
exec "$python" -m pytest -v tests/gpu "$@"
