"""`crossfuse serve` on loopback, with a real MLflow server behind it."""

import json
import os
import shutil
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import jsonschema
import psutil
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families
from samples import request_config
from samples import requests as ranking_log
from servers import free_port, mlflow_server, start, wait_until
from untrained import untrained

import crossfuse
from crossfuse.pipeline.tracking.store import connect

TOKEN = "s3cret"
WITHOUT_TRAINING = """
import sys
sys.modules.update(ray=None, torchrec=None, fbgemm_gpu=None)
"""
ROWS = ranking_log(1, 7, size=30).select(["user", "visits", "item", "price"]).to_pylist()
CONTEXT = {"user": ROWS[0]["user"], "visits": ROWS[0]["visits"]}
REQUEST = {
    "context": CONTEXT,
    "candidates": [{"item": r["item"], "price": r["price"]} for r in ROWS],
}


class Server(requests.Session):
    def __init__(self, port, process, log):
        super().__init__()
        self.port, self.process, self.log = port, process, log
        self.headers["Authorization"] = f"Bearer {TOKEN}"

    def request(self, method, path, **options):
        url = f"http://127.0.0.1:{self.port}{path}"
        return super().request(method, url, timeout=60, **options)

    def is_ready(self):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(requests.ConnectionError):
            return self.get("/ready").ok

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        own = [s for s in samples if s.name == f"crossfuse_{name}"]
        return sum(s.value for s in own if s.labels.items() >= labels.items())

    def workers(self):
        return [p for p in self.process.children() if "spawn_main" in " ".join(p.cmdline())]

    @contextmanager
    def half_sent(self):
        """A request that holds its place. The function sends the rest, and gives the status."""
        body = json.dumps(REQUEST).encode()
        head = f"POST /rank HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"
        head += f"Content-Length: {len(body)}\r\nExpect: 100-continue\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.port), 60) as connection:
            connection.sendall(head.encode())
            assert b" 100 " in connection.recv(1000)
            yield lambda: connection.sendall(body) or int(connection.recv(1000).split()[1])


@contextmanager
def served(folder, model, *options):
    for name in ("scratch", "site"):
        (folder / name).mkdir()
    (folder / "site/sitecustomize.py").write_text(WITHOUT_TRAINING)
    port, log = free_port(), folder / "log"
    command = ["env", f"TMPDIR={folder}/scratch", f"PYTHONPATH={folder}/site"]
    command += [f"CROSSFUSE_SERVE_TOKEN={TOKEN}\n", sys.executable, "-m", "crossfuse", "serve"]
    with log.open("w") as output:
        process = start([*command, model, "--port", port, *options], stderr=output)
    try:
        wait_until((server := Server(port, process, log)).is_ready)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def scores(answer):
    return [row["score"] for row in answer["predictions"]]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    found = []
    for kind in ("dcn", "drim"):
        config = request_config(tmp_path_factory.mktemp("<b>"), label="click")
        path = untrained(config, f"model.type={kind}")
        expected = [row["score"] for row in crossfuse.load(path).predict(ROWS)]
        found.append(SimpleNamespace(path=path, scores=pytest.approx(expected, abs=1e-5)))
    return found


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    limits = ["--workers=1", "--max-bytes=20000", "--max-rows=30", "--max-queue=2"]
    with served(tmp_path_factory.mktemp("server"), models[0].path, *limits) as running:
        yield running


def test_it_scores_as_in_process_on_loopback_alone(server, models):
    ranked = server.post("/rank", json=REQUEST).json()
    assert (ranked["model_uri"], scores(ranked)) == (str(models[0].path), models[0].scores)
    assert scores(server.post("/invocations", json={"instances": ROWS}).json()) == models[0].scores
    best = server.post("/rank", json=REQUEST | {"top_k": 2}).json()
    assert scores(best) == sorted(scores(ranked))[:-3:-1]
    assert scores(best) == [scores(ranked)[row["index"]] for row in best["predictions"]]
    lines = [f'{r["user"]},"{r["visits"]}",{r["item"]},{r["price"]}' for r in ROWS]
    text, kind = "\n".join(["user,visits,item,price", *lines]), "Text/CSV; charset=utf-8"
    answer = server.post("/invocations", data=text, headers={"Content-Type": kind})
    assert scores(answer.json()) == models[0].scores
    bound = {c.laddr.ip for c in server.process.net_connections() if c.status == "LISTEN"}
    assert bound == {"127.0.0.1"}


def test_each_refusal_has_its_status_and_its_cause(server):
    twice = REQUEST | {"candidates": 2 * REQUEST["candidates"]}
    cases = [
        ("/rank", {"data": "{"}, 400, "not JSON"),
        ("/rank", {"json": REQUEST | {"topk": 1}}, 400, "Did you mean 'top_k'"),
        ("/rank", {"json": REQUEST | {"context": {"user": "1"}}}, 400, "have 'visits'"),
        ("/rank?top_k=1", {"json": REQUEST}, 400, "in the body"),
        ("/invocations", {"json": REQUEST}, 400, "for /rank"),
        ("/rank", {"json": twice}, 413, "60 rows"),
        ("/rank", {"data": b" " * 5_000_000}, 413, "20,000 bytes"),
        ("/rank", {"data": iter([b" " * 9000] * 3)}, 413, "20,000 bytes"),
        ("/invocations", {"headers": {"Content-Type": "image/png"}}, 415, "text/csv"),
        ("/score", {}, 404, "Not Found"),
    ]
    for path, options, status, cause in cases:
        answer = server.post(path, **options)
        assert (answer.status_code, cause in answer.json()["message"]) == (status, True), cause
        assert "model_uri" in answer.json()
    assert server.metric("requests_total", path="/rank", status="413") == 3


@pytest.mark.parametrize("header", [None, "Bearer s3cre", f"Basic {TOKEN}", "Bearer é"])
def test_only_the_probes_answer_without_the_token(server, header):
    headers = {"Authorization": header}
    answers = [
        server.post(path, json=REQUEST, headers=headers) for path in ("/rank", "/invocations")
    ]
    answers += [
        server.get(path, headers=headers) for path in ("/metrics", "/docs", "/openapi.json")
    ]
    assert [answer.status_code for answer in answers] == [401] * 5
    probes = [server.get(path, headers=headers) for path in ("/health", "/ready", "/ping")]
    assert all(probe.ok for probe in probes)
    assert not any("model_uri" in answer.text for answer in answers + probes)


def test_unseen_ids_are_counted_by_column(server):
    def counts():
        return [server.metric(name, column="item") for name in ("unseen_ids_total", "ids_total")]

    before = counts()
    candidates = [{"item": item, "price": 1} for item in ("i1", "new", "newer")]
    server.post("/rank", json=REQUEST | {"candidates": candidates})
    assert counts() == [before[0] + 2, before[1] + 3]
    assert server.metric("ids_total", column="visits") > 0
    assert server.metric("request_seconds_count") == server.metric("requests_total", status="200")


def test_the_description_fits_the_requests_and_its_page_keeps_text_as_text(server, models):
    described = server.get("/openapi.json").json()
    assert described["components"]["schemas"]["Columns"]["properties"].keys() == ROWS[0].keys()
    post = described["paths"]["/rank"]["post"]

    def fits(value, part):
        schema = part["content"]["application/json"]["schema"]
        whole = schema | {"components": described["components"]}
        return jsonschema.Draft202012Validator(whole).is_valid(value)

    assert fits(REQUEST, post["requestBody"])
    assert not fits(REQUEST | {"context": {"visits": 3}}, post["requestBody"])
    assert fits(server.post("/rank", json=REQUEST).json(), post["responses"]["200"])
    page = server.get("/docs").text
    assert "visits" in page and "&lt;b&gt;" in page and "<b>" not in page


def test_a_full_queue_gets_a_503_and_the_probes_still_answer(server):
    with server.half_sent() as finish, server.half_sent():
        answer = server.post("/rank", json=REQUEST)
        assert (answer.status_code, answer.headers["Retry-After"]) == (503, "1")
        assert server.get("/ready").ok
        assert finish() == 200
        assert server.post("/rank", json=REQUEST).ok


def test_only_a_busy_worker_has_its_clients_reconnect(server):
    def closings():
        answers = [server.post("/rank", json=REQUEST) for _ in range(40)]
        assert all(answer.ok for answer in answers)
        return sum(answer.headers.get("Connection") == "close" for answer in answers)

    with server.half_sent() as finish:
        refusals = [server.post("/rank", data=b" " * 5_000_000) for _ in range(20)]
        assert not any("Connection" in refusal.headers for refusal in refusals)
        assert (closings(), finish()) == (2, 200)
    assert closings() == 0


def test_a_port_in_use_and_an_empty_token_are_refused(server, models, monkeypatch):
    with pytest.raises(crossfuse.InputError, match="Try another --port"):
        crossfuse.serve(models[0].path, port=server.port)
    monkeypatch.setenv("CROSSFUSE_SERVE_TOKEN", " ")
    with pytest.raises(crossfuse.InputError, match="is empty"):
        crossfuse.serve(models[0].path, port=0)


def test_a_port_that_is_taken_while_the_model_loads_ends_the_server(models):
    with socket.socket() as other:
        other.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        other.bind(("127.0.0.1", 0))
        command = ["crossfuse", "serve", models[0].path, "--port", other.getsockname()[1]]
        process = start([*command, "--workers=1"])
        try:
            wait_until(process.children)
            other.listen()
            assert process.wait(120) == 1
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_a_worker_that_dies_is_replaced_and_none_outlives_the_supervisor(server):
    (worker,) = server.workers()
    worker.suspend()
    # Until the supervisor waits for its answer to a ping.
    time.sleep(1)
    worker.kill()
    wait_until(server.is_ready)
    (worker,) = server.workers()
    server.process.kill()

    def has_ended():
        with suppress(psutil.NoSuchProcess):
            return worker.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(has_ended)


def test_it_follows_the_alias_through_a_broken_version_and_an_outage(models, tmp_path, monkeypatch):
    broken = shutil.copytree(models[0].path, tmp_path / "broken")
    (broken / "tables-0.safetensors").write_bytes(b"half")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{(port := free_port())}")
    expected = {"models:/ads/1": models[0].scores, "models:/ads/2": models[1].scores}
    answers, ending = [], threading.Event()

    def keep_asking():
        while not ending.wait(0.02):
            # Without a session, each request may reach either worker.
            url = f"http://127.0.0.1:{server.port}/rank"
            answers.append(requests.post(url, json=REQUEST, headers=server.headers, timeout=60))

    def move_to(version):
        client.set_registered_model_alias("ads", "champion", version)
        wait_until(lambda: {a.json()["model_uri"][-1] for a in answers[-20:]} == {version})

    with mlflow_server(tmp_path, port) as registry:
        client = connect()
        client.create_registered_model("ads")
        for path in (models[0].path, models[1].path, broken):
            run = client.create_run("0").info
            client.log_artifacts(run.run_id, path, "model")
            client.create_model_version("ads", f"{run.artifact_uri}/model", run.run_id)
        client.set_registered_model_alias("ads", "champion", "1")
        options = "models:/ads@champion", "--workers=2", "--drain-seconds=2"
        with served(tmp_path, *options) as server, ThreadPoolExecutor(1) as pool:
            asking = pool.submit(keep_asking)
            try:
                move_to("2")
                client.set_registered_model_alias("ads", "champion", "3")
                wait_until(lambda: server.metric("model_is_current") == 0)
                assert server.metric("model_info", model_uri="models:/ads/2") == 1
                assert server.metric("registry_up") == server.metric("update_failures_total") == 1
                move_to("1")
                assert server.metric("model_is_current") == 1
                assert len([*(tmp_path / "scratch").rglob("towers.safetensors")]) == 1
                os.killpg(registry.pid, signal.SIGKILL)
                wait_until(lambda: server.metric("registry_up") == 0)
            finally:
                ending.set()
            asking.result()
            with server.half_sent() as finish:
                server.process.terminate()
                wait_until(lambda: server.get("/ready").status_code == 503)
                assert server.post("/rank", json=REQUEST).ok
                assert finish() == 200
            assert server.process.wait(60) == 0
    for answer in map(requests.Response.json, answers):
        assert scores(answer) == expected[answer["model_uri"]]
    log = server.log.read_text()
    assert "models:/ads/3 can't be served" in log and "doesn't answer. Still serving" in log
    assert not [*(tmp_path / "scratch").glob("crossfuse-*")]
