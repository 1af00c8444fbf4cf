"""A Ray head, two worker hosts, PostgreSQL, MLflow and S3, on a network with no way out.

It must run as root in network and mount namespaces of its own: infra/test-cluster.sh does that. The
caller plays the client, outside the cluster. Each host has its own network, name, processes and
scratch folder.
"""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import psutil
import requests
from servers import wait_until

CLIENT = "10.77.0.1"
ADDRESSES = {"head": "10.77.0.10", "host-a": "10.77.0.11", "host-b": "10.77.0.12"}
DASHBOARD = f"http://{ADDRESSES['head']}:8265"
MLFLOW = f"http://{CLIENT}:5000"
# SeaweedFS names its sockets in /tmp after its ports, so testbeds that run together need their own.
PORTS = 8300 + 10 * int(os.environ.get("TESTBED", 0))
S3 = f"http://{CLIENT}:{PORTS}"
BUCKET = "clicks"
# In the command lines of the processes that the tests kill.
WORKER, DRIVER = "ray::RayTrainWorker", "-m crossfuse.jobs.remote"
# PostgreSQL refuses to run as root. This shows it another user, with root's access to files.
AS_USER = ["unshare", "--user", "--map-user=65534", "--map-group=65534"]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, **options)


def answers(url):
    with suppress(requests.RequestException):
        return requests.get(url, timeout=10).status_code < 500


class Testbed:
    __test__ = False

    def __init__(self, folder):
        self.folder = folder
        self.scratch = folder / "scratch"
        self.token, self.secret = secrets.token_hex(32), secrets.token_hex(20)
        self.services = {
            "AWS_ACCESS_KEY_ID": secrets.token_hex(10),
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_ENDPOINT_URL": S3,
            "MLFLOW_TRACKING_URI": MLFLOW,
        }
        self._processes = {}
        self._links = 0

    def start(self):
        links = json.loads(run("ip", "-json", "link").stdout)
        assert {link["ifname"] for link in links if "UP" in link["flags"]} <= {"lo"}, (
            "Use `make test-cluster`: this needs a network namespace of its own."
        )
        self.scratch.mkdir(parents=True)
        run("ip", "link", "set", "lo", "up")
        run("ip", "link", "add", "lan", "type", "bridge")
        run("ip", "address", "add", f"{CLIENT}/24", "dev", "lan")
        run("ip", "link", "set", "lan", "up")
        # The hosts get none of the services' settings: those must arrive with each job.
        self._base = self._environment(self.folder / "home")
        os.environ.update(self._base | self.services | {"RAY_AUTH_TOKEN": self.token})
        self._start_postgres()
        self.start_s3()
        boto3.client("s3", region_name="us-east-1").create_bucket(Bucket=BUCKET)
        self.start_mlflow()
        self.start_ray()

    def _environment(self, home):
        home.mkdir(parents=True, exist_ok=True)
        # Without this file, Ray asks cloud metadata addresses where it is.
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        return {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(home),
            "AWS_EC2_METADATA_DISABLED": "true",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_MODEL_CATALOG_URI": "",
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        }

    def _spawn(self, name, command, environment):
        with (self.folder / f"{name}.log").open("a") as log:
            self._processes[name] = psutil.Popen(
                list(map(str, command)),
                env=environment,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return self._processes[name]

    def _await(self, name, condition):
        def is_ready():
            log = (self.folder / f"{name}.log").read_text()
            assert self._processes[name].poll() is None, f"{name} stopped:\n{log[-3000:]}"
            return condition()

        wait_until(is_ready, 180)

    def _start_postgres(self):
        data = self.folder / "postgres"
        run(*AS_USER, "initdb", "-D", data, "-U", "mlflow", "--auth=trust", "--no-sync")
        settings = ["-c", "unix_socket_directories=", "-c", "listen_addresses=127.0.0.1"]
        self._spawn("postgres", [*AS_USER, "postgres", "-D", data, *settings], self._base)
        ready = ["pg_isready", "-q", "-h", "127.0.0.1", "-U", "mlflow"]
        self._await("postgres", lambda: subprocess.call(ready) == 0)

    def start_s3(self):
        data = self.folder / "s3"
        data.mkdir(exist_ok=True)
        keys = {"accessKey": self.services["AWS_ACCESS_KEY_ID"], "secretKey": self.secret}
        user = {"name": "trainer", "credentials": [keys], "actions": ["Admin", "Read", "Write"]}
        (data / "users.json").write_text(json.dumps({"identities": [user]}))
        command = ["weed", "server", f"-dir={data}", f"-ip={CLIENT}", "-s3", "-volume.max=100"]
        command += [f"-s3.config={data}/users.json", "-master.volumeSizeLimitMB=256"]
        servers = "s3", "master", "volume", "filer"
        command += [f"-{server}.port={PORTS + n}" for n, server in enumerate(servers)]
        # Without its gRPC port spelt out, 4.18 reconnects to itself for ever, on a whole core.
        command += [f"-master.peers={CLIENT}:{PORTS + 1}.{PORTS + 10_001}"]
        self._spawn("s3", [*command, "-master.telemetry=false"], self._base)
        self._await("s3", lambda: answers(S3))

    def start_mlflow(self):
        command = ["mlflow", "server", "--host", CLIENT, "--workers", 1]
        command += ["--backend-store-uri", "postgresql+psycopg2://mlflow@127.0.0.1/postgres"]
        command += ["--default-artifact-root", f"s3://{BUCKET}/artifacts", "--no-serve-artifacts"]
        settings = self._base | self.services | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self._spawn("mlflow", command, settings)
        self._await("mlflow", lambda: answers(f"{MLFLOW}/health"))

    def start_ray(self):
        self.start_host("head")
        self._await("head", lambda: answers(f"{DASHBOARD}/api/version"))
        self.start_host("host-a")
        self.start_host("host-b")
        self._await("host-b", lambda: self.live_nodes() == len(ADDRESSES))

    def start_host(self, name):
        """A new machine, with an empty disk. Only the workers have a core to offer."""
        disk = self.folder / name
        shutil.rmtree(disk, ignore_errors=True)
        self._environment(disk)
        ray = (
            f"ray start --block --node-ip-address {ADDRESSES[name]} --object-store-memory 100000000"
        )
        if name == "head":
            ray += " --head --num-cpus 0 --dashboard-host 0.0.0.0 --disable-usage-stats"
        else:
            ray += f" --address {ADDRESSES['head']}:6379 --num-cpus 1"
        boot = f"""
            mount --bind "$0" "$1" && mount -t tmpfs tmpfs /dev/shm && hostname {name}
            until ip link show eth0 >/dev/null 2>&1; do sleep 0.1; done
            ip address add {ADDRESSES[name]}/24 dev eth0 && ip link set eth0 up && ip link set lo up
            exec {ray}
        """
        # The path is short, since Ray puts sockets under it.
        own = dict.fromkeys(["HOME", "TMPDIR", "RAY_TMPDIR"], str(self.scratch))
        own |= {"RAY_AUTH_TOKEN": self.token, "RAY_enable_worker_prestart": "0"}
        isolate = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        host = self._spawn(
            name, [*isolate, "sh", "-ec", boot, disk, self.scratch], self._base | own
        )
        wait_until(host.children)
        self._links += 1
        link = f"wire{self._links}"
        run("ip", "link", "add", link, "type", "veth", "peer", "name", "eth0", "netns", host.pid)
        run("ip", "link", "set", link, "master", "lan", "up")

    def live_nodes(self):
        return len(self._node_ids())

    def drain(self, name):
        """The notice that a cloud gives before it takes a machine back."""
        notice = ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "spot"]
        node = ["--address", f"{ADDRESSES['head']}:6379", "--node-id"]
        run("ray", "drain-node", *node, self._node_ids()[ADDRESSES[name]], *notice)

    def _node_ids(self):
        headers = {"Authorization": f"Bearer {self.token}"}
        answer = requests.get(f"{DASHBOARD}/api/v0/nodes", headers=headers, timeout=60).json()
        nodes = answer["data"]["result"]["result"]
        return {node["node_ip"]: node["node_id"] for node in nodes if node["state"] == "ALIVE"}

    def find(self, name, title):
        """The processes on a host whose command line has `title`."""
        found = []
        for process in self._processes[name].children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def kill(self, name):
        """Ends a host or a service at once, as a power cut would."""
        process = self._processes.pop(name)
        family = [process, *process.children(recursive=True)]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGKILL)
        process.wait()
        psutil.wait_procs(family, timeout=5)

    def stop(self):
        for name in reversed(list(self._processes)):
            self.kill(name)


@contextmanager
def running_testbed(folder):
    testbed = Testbed(folder)
    try:
        testbed.start()
        yield testbed
    finally:
        testbed.stop()
