"""Google's and Azure's stores, on emulators. No credential is looked up."""

import base64
import os
import secrets
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import requests
from samples import clicks
from servers import free_port, start, wait_until
from testbed import answers

from crossfuse.pipeline.data.sources.dataset import open_dataset
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.storage.locations import Folder, absolute
from crossfuse.pipeline.storage.lock import LockHeldError, locked
from crossfuse.pipeline.storage.mapped_files import LARGE_BYTES
from crossfuse.pipeline.storage.outputs import kind_of, publish


@pytest.fixture(scope="module", params=["gs", "abfs"])
def root(request, tmp_path_factory):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    port, key = free_port(), base64.b64encode(secrets.token_bytes(32)).decode()
    address = f"http://127.0.0.1:{port}"
    command = [
        "gcp-storage-emulator",
        "start",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--in-memory",
    ]
    if request.param == "abfs":
        command = ["azurite-blob", "--blobPort", port, "--inMemoryPersistence", "--silent"]
        command += ["--disableTelemetry", "--skipApiVersionCheck"]
    with pytest.MonkeyPatch.context() as patch:
        connection = f"AccountName=ads;AccountKey={key};BlobEndpoint={address}/ads"
        patch.setenv("AZURITE_ACCOUNTS", f"ads:{key}")
        patch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
        patch.setenv("STORAGE_EMULATOR_HOST", address)
        server = start(command, cwd=tmp_path_factory.mktemp("store"), stdout=subprocess.DEVNULL)
        try:
            wait_until(lambda: answers(address), 60)
            if request.param == "gs":
                requests.post(f"{address}/storage/v1/b", json={"name": "lake"}, timeout=10)
                yield "gs://lake"
            else:
                from azure.storage.blob import BlobServiceClient

                BlobServiceClient.from_connection_string(connection).create_container("lake")
                yield absolute("abfss://lake@ads.dfs.core.windows.net")
        finally:
            server.kill()


def as_parquet(rows):
    pq.write_table(rows, sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def test_a_data_set_is_listed_and_read(root):
    large = pa.table({"n": [secrets.token_hex(16) for _ in range(100_000)]})
    Folder(f"{root}/data").write("day=1/part", as_parquet(pa.table({"n": ["a"]})))
    Folder(f"{root}/data").write("day=2/part", as_parquet(large))
    Folder(f"{root}/data").write("day=2/_SUCCESS", b"")
    for location in (f"{root}/data", f"{root}/data/day=*/p*"):
        found = pa.Table.from_batches(raw for _, raw in open_dataset(location).chunks(["n", "day"]))
        assert found["n"].to_pylist() == ["a", *large["n"].to_pylist()]
        assert found["day"].unique().to_pylist() == ["1", "2"]
    with pytest.raises(InputError, match="no such file"):
        open_dataset(f"{root}/nothing")


def test_a_run_s_folder_and_an_output_are_written_and_removed(root, tmp_path):
    folder = Folder(f"{root}/runs/one")
    assert folder.names() == []
    for contents in (b"first", b"second"):
        (folder / "step-1").write("file", contents)
    assert (folder.names(), folder.read("step-1/file")) == (["step-1"], b"second")
    with pytest.raises(FileNotFoundError):
        folder.read("other")
    folder.remove()
    assert kind_of(str(folder)) is None
    (tmp_path / "scores").write_bytes(as_parquet(clicks(10)))
    publish(tmp_path / "scores", f"{root}/out/scores.parquet")
    assert open_dataset(f"{root}/out/scores.parquet").rows == 10


def test_a_large_file_is_mapped_through_a_local_copy(root):
    folder, contents = Folder(root) / "large", memoryview(os.urandom(LARGE_BYTES))
    folder.write("file", contents)
    assert isinstance(found := folder.map("file"), memoryview)
    assert bytes(found) == bytes(contents)


def test_the_lock_has_one_holder_at_a_time(root):
    folder = Folder(f"{root}/nightly")
    for _ in range(2):
        with locked(folder, 60) as confirm:
            confirm()
            with pytest.raises(LockHeldError), locked(folder, 60):
                pass
