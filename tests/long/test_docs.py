"""The manual's commands. Each is parsed, and those that one machine can run are run, in order."""

import json
import re
import shlex
import subprocess
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.csv as csv
import pytest
from samples import clicks, reviews, write
from servers import free_port, serving
from typer.main import get_command
from typer.testing import CliRunner

import crossfuse
from crossfuse.jobs.cli.app import app
from crossfuse.jobs.demos.clicks import drifting_clicks, write_day
from crossfuse.pipeline.cluster.session import ray_session

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Other tests have these, which are slow or need a cluster, a crash, days or a package.
ELSEWHERE = re.compile(r"submit|bench|demo|ui$|s3://|RUN|my_towers|nightly clicks|airflow|kubectl")
FEWER = {"compare": ["--seeds", "1"], "tune": ["--trials", "2"]}
SHORT = "train: {max_epochs: 2}\n"


def examples(page):
    """Each shell command's line, and each whole block of Python."""
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL):
        lines = code.replace("\\\n", " ").splitlines() if language == "sh" else [code]
        yield from ((language, line) for line in lines if line)


def parse(command, words):
    context = command.make_context("crossfuse", list(words))
    if inner := getattr(command, "commands", None):
        parse(inner[words[0]], words[1:])
    elif command.name == "submit":
        parse(get_command(app), context.params["arguments"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_command_parses_and_each_link_leads_somewhere(page):
    for _, line in examples(page):
        if command := re.match(r"(ray job submit .* -- )?crossfuse (.*)", line):
            parse(get_command(app), shlex.split(command[2], comments=True))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def write_files(folder, page):
    """What the pages take for granted."""
    rows = reviews(clicks(900))
    plain = rows.select(["site", "user_id", "price", "click"])
    plain = plain.append_column("request_id", [[f"r{number}" for number in range(len(rows))]])
    with pa.output_stream(folder / "clicks.csv.gz") as stream:
        csv.write_csv(plain, stream)
    csv.write_csv(plain[:50], folder / "new.csv")
    ads = rows.select(["site", "user_id", "price", "click", "age", "bought"])
    ads = ads.rename_columns({"bought": "purchase"}).append_column("city", rows["site"][::-1])
    write(folder / "ads/rows.parquet", ads)
    write(folder / "new.parquet", ads[:50])
    write(folder / "held-out.parquet", plain)
    write(folder / "loans.parquet", rows.select(["age", "spend"]).rename_columns(["a", "int_rate"]))
    liked = rows.select(["review", "click"]).rename_columns({"click": "liked"})
    write(folder / "reviews.parquet", liked)
    yesterday = datetime.now(UTC).date() - timedelta(1)
    day = drifting_clicks(yesterday, yesterday, 6000).rename_columns({"time": "timestamp"})
    csv.write_csv(day, folder / "yesterday.csv")
    (folder / "docs").symlink_to(ROOT / "docs")
    if page == "nightly":
        write_day(folder / "clicks", yesterday, day)
    elif page == "commands":
        write(folder / "clicks/rows.parquet", plain)
    elif page != "tasks":
        crossfuse.init(folder / "ads", "click", folder / "ads.yaml")


@pytest.fixture(scope="module", autouse=True)
def own_home(tmp_path_factory):
    """One store, since later pages use the README's models."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as changes:
        changes.setenv("CROSSFUSE_HOME", str(home))
        yield home


@pytest.fixture(scope="module")
def ray():
    with ray_session(2):
        yield


def run_command(words):
    for config in Path().glob("*.yaml"):
        if not re.search("^train:", config.read_text(), re.MULTILINE):
            config.write_text(config.read_text() + SHORT)
    result = CliRunner().invoke(app, [*words, *FEWER.get(words[0], [])], catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    "page",
    "README convert config commands scoring export nightly sharding studies tasks serving".split(),  # noqa: SIM905
)
def test_the_page_s_commands_run(page, ray, own_home, tmp_path, monkeypatch):
    write_files(tmp_path, page)
    (tmp_path / ".crossfuse").symlink_to(own_home)
    monkeypatch.chdir(tmp_path)
    source, port = next(path for path in PAGES if path.stem == page), str(free_port())
    with ExitStack() as servers:
        for language, line in examples(source):
            if ELSEWHERE.search(line.partition("  #")[0].strip()):
                continue
            if language == "python":
                exec(line, {})
                continue
            program, *words = shlex.split(line.replace("5001", port), comments=True)
            if "serve" in words:
                servers.enter_context(serving([program, *words], f"http://127.0.0.1:{port}/ping"))
            elif program == "crossfuse":
                run_command(words)
            elif program == "export":
                monkeypatch.setenv(*words[0].split("="))
            elif program == "curl":
                (answer,) = json.loads(subprocess.check_output([program, *words]))["predictions"]
                assert 0 < answer["score"] < 1
            else:
                assert program in ("make", "pip", "source")
