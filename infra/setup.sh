#!/bin/sh
# Builds .venv from the pinned lists, unless it already matches them.
# PYTHON picks the interpreter; REQUIREMENTS=cpu or cuda overrides the choice of list.
set -eu
cd "$(dirname "$0")/.."

if [ "$(uname -s)" != Linux ]; then
    echo "crossfuse trains on Linux. On Windows use WSL 2; on macOS, a Linux container." >&2
    exit 2
fi
if [ -z "${REQUIREMENTS:-}" ]; then
    if nvidia-smi -L >/dev/null 2>&1; then REQUIREMENTS=cuda; else REQUIREMENTS=cpu; fi
fi

common=infra/requirements/common.txt
list=infra/requirements/$REQUIREMENTS.txt
wanted="$PWD $(cat "$common" "$list" pyproject.toml | cksum)"
[ "$(cat .venv/installed 2>/dev/null)" = "$wanted" ] && exit 0

python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "crossfuse needs Python 3.11 or later. Name one: make setup PYTHON=python3.11" >&2
    exit 2
fi

echo "Installing $list into .venv. This takes a few minutes, once."
# FBGEMM's two builds fill the same folder, so one must be gone before the other arrives.
"$python" -m venv .venv
.venv/bin/python -m pip uninstall -qqy fbgemm-gpu fbgemm-gpu-cpu
# torch comes with its dependencies, which differ between its builds.
.venv/bin/python -m pip install -q -c "$common" torch
# The rest comes without: TorchRec would pull in FBGEMM's CUDA build on any machine.
.venv/bin/python -m pip install -q --no-deps -r "$list"
.venv/bin/python -m pip install -q --no-deps --no-build-isolation -e .
echo "$wanted" > .venv/installed
