#!/bin/sh
# Runs the cluster tests, in namespaces with no route outside. Arguments go to pytest.
# The servers come from conda-forge, npm and PyPI. Everything that is started ends with the namespaces.
set -eu
cd "$(dirname "$0")/.."

if [ "$(id -u)" != 0 ]; then
    echo "The cluster tests create network namespaces, and so need root." >&2
    exit 2
fi
for program in ip unshare micromamba npm; do
    command -v $program >/dev/null || { echo "The cluster tests need $program." >&2; exit 2; }
done

servers=$PWD/.venv/servers
if [ ! -e "$servers/installed-2" ]; then
    echo "Installing PostgreSQL, SeaweedFS, Docker Compose and two emulators into $servers"
    rm -rf "$servers"
    micromamba create -qy -p "$servers" --override-channels -c conda-forge \
        postgresql seaweedfs=4.18 docker-compose
    npm install --silent --no-audit --no-fund --prefix "$servers/azurite" azurite@3.35.0
    .venv/bin/python -m venv "$servers/gcs"
    "$servers/gcs/bin/pip" install -q gcp-storage-emulator==2026.7.19
    ln -s ../azurite/node_modules/.bin/azurite-blob ../gcs/bin/gcp-storage-emulator "$servers/bin"
    touch "$servers/installed-2"
fi

PATH=$PWD/.venv/bin:$servers/bin:$PATH
on_a_testbed() {
    unshare --net --pid --mount-proc --kill-child sh -c 'pytest tests/cluster "$@"' - "$@"
}

if [ $# != 0 ]; then
    on_a_testbed "$@"
    exit
fi
# Most of a job's time goes on starting one process after another, so two testbeds share the cores.
faults="test_drill or test_outages"
export OMP_WAIT_POLICY=PASSIVE
TESTBED=1 on_a_testbed -k "$faults" &
status=0
on_a_testbed -k "not ($faults)" || status=$?
wait $! && exit $status
